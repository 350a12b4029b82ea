"""`gradsan doctor`: what is installed, and whether each device gives the right answers."""

import importlib.util
import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from typing import Any, NamedTuple

import torch

from gradsan import _native
from gradsan.diagnose.environment import environment
from gradsan.ops import clip_grad_norm_, sanitize, scan
from gradsan.text import printable

_OPTIONAL = {
    "cuda-bindings": "cuda",
    "numpy": "cli",
    "tqdm": "cli",
    "matplotlib": "plot",
}
_REPEATS = 50_001  # enough values for several chunks, with a ragged end
_MENDS = {
    "cpu": "Try GRADSAN_CPU_LEVEL=baseline, which avoids the wider instruction sets, and reinstall gradsan.",
    "cuda": "See that nvidia-smi shows a driver as new as torch's CUDA, and install gradsan's `cuda` extra, "
    "or `cuda12` if the driver is for CUDA 12.",
    "portable": "These are torch's own operations: try another release of torch.",
}


class Place(NamedTuple):
    label: str
    backend: str  # the one that should serve it
    put: Callable[[torch.Tensor], Any]
    formats: tuple[str, ...] = _native.FORMATS


def doctor() -> int:
    """Returns 0 if every device passes, else 1."""
    facts = environment()
    facts["instructions"] = f"{_native.cpu_level()} (this CPU has {', '.join(_native.cpu_levels())})"
    facts["threads"] = str(torch.get_num_threads())
    facts["CUDA"] = _cuda_state()
    facts |= {package: _version(package, extra) for package, extra in _OPTIONAL.items()}
    for name, value in facts.items():
        print(f"{name:<15}{value}")
    print()
    failed = False
    for place in _places():
        if fault := _fault_of(place):
            failed = True
            print(f"{place.label}: FAILED: {printable(fault)}\n  {_MENDS[place.backend]}")
        else:
            print(f"{place.label}: ok, the {place.backend} backend gave the known answers")
    return int(failed)


def _version(package: str, extra: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return f"not installed; it comes with gradsan's `{extra}` extra"


def _cuda_state() -> str:
    if torch.version.cuda is None:
        return "this torch was built without it"
    if not torch.cuda.is_available():
        return (
            f"{torch.version.cuda}, but no device; if there is one, see nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
    return torch.version.cuda


def _places() -> Iterator[Place]:
    yield Place("cpu", "cpu", torch.clone)
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        label = f"cuda:{index} ({torch.cuda.get_device_name(index)})"
        put = partial(torch.Tensor.to, device=f"cuda:{index}")
        yield Place(label, "portable" if torch.version.hip else "cuda", put)
        if importlib.util.find_spec("cupy") and not torch.version.hip:
            yield Place(f"cupy:{index}", "cuda", partial(_to_cupy, index), ("float32",))
    other = torch.accelerator.current_accelerator(check_available=True)
    if other is not None and other.type != "cuda":
        yield Place(other.type, "portable", partial(torch.Tensor.to, device=other), ("float32", "float16"))


def _to_cupy(index: int, tensor: torch.Tensor) -> Any:
    import cupy

    with cupy.cuda.Device(index):
        return cupy.asarray(tensor.numpy())


def _fault_of(place: Place) -> str | None:
    try:
        with warnings.catch_warnings():
            # A fallback's warning gives its cause.
            warnings.filterwarnings("error", "gradsan", RuntimeWarning)
            for name in place.formats:
                _check_answers(place, name)
    except Exception as error:
        return str(error) or type(error).__name__
    return None


def _check_answers(place: Place, format_name: str) -> None:
    def expect(what: str, found: object, right: object) -> None:
        close = (
            isinstance(found, float) and isinstance(right, float) and math.isclose(found, right, rel_tol=1e-6)
        )
        if found != right and not close:
            raise ArithmeticError(f"in {format_name}, {what} was {found}, not {right}")

    pattern = torch.tensor([3.0, math.nan, -4.0]).to(getattr(torch, format_name))
    values = place.put(pattern.repeat(_REPEATS))
    found = sanitize(values, nan=12)
    expect("the backend", found.backend, place.backend)
    expect("the count of NaN", found.nan, _REPEATS)
    expect("the norm", found.norm, 5 * math.sqrt(_REPEATS))
    expect("the norm after a repair", scan(values).norm, 13 * math.sqrt(_REPEATS))
    if format_name != "float32":
        return
    # On a GPU, many arrays take another kernel, and their results another way to the host.
    expect("the last of many norms", scan([values[:3]] * 300)[-1].norm, 13.0)
    if isinstance(values, torch.Tensor):
        weight = torch.zeros_like(values, requires_grad=True)
        weight.grad = values
        clip_grad_norm_(weight, 1.0)
        expect("the norm after a clip", scan(values).norm, 1.0)
