"""Finds the arrays in torch.save files."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.serialization import get_unsafe_globals_in_checkpoint

from gradsan.cli.pickled import HARMLESS, Placeholder, legacy_globals, load
from gradsan.diagnose.nesting import leaves

Arrays = Iterator[tuple[str, Iterable[Any]]]  # each array's name, and the pieces that it comes in

_NUMPY_ARRAY = ("numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct")


def read_archive(path: Path, mapped: bool) -> Arrays:
    # Given a path, torch.load goes by its suffix; given an open file, it cannot map it.
    mapped = mapped and path.suffix != ".safetensors"
    with path.open("rb") as file:
        root = load(file, get_unsafe_globals_in_checkpoint, path if mapped else None)
    return _arrays(root, "", path.stem)


def read_legacy(path: Path) -> Arrays:
    # torch.save may be called again and again on one open file, and torch.load reads one object a call.
    with path.open("rb") as file:
        for count in itertools.count():
            yield from _arrays(load(file, legacy_globals), f"{path.stem}.{count}" if count else "", path.stem)
            if not file.peek(1):
                return


def _arrays(root: object, prefix: str, fallback_name: str) -> Arrays:
    pending, calls = [(prefix, root)], set()
    opened = set()  # an object may refer to itself
    for place, contents in pending:
        for name, leaf in leaves([(place, contents)]):
            label = name or fallback_name
            if isinstance(leaf, torch.Tensor) and not _is_unset_score(name, leaf):
                yield label, _values_of(leaf)
            elif isinstance(leaf, Placeholder) and leaf not in opened:
                opened.add(leaf)
                if leaf.name in _NUMPY_ARRAY and isinstance(leaf.state[-1], bytes):
                    yield label, _numpy_values(leaf, label)
                    continue
                if leaf.called and leaf.name not in HARMLESS:
                    calls.add(leaf.name)
                pending.append((name, leaf.contents()))
    if calls:
        raise ValueError(
            f"a part of it is made by pickled code, which is never run: {', '.join(sorted(calls))}"
        )


def _values_of(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if tensor.is_nested:
        yield from tensor.unbind()
    else:
        yield tensor.dequantize() if tensor.is_quantized else tensor


def _is_unset_score(name: str, tensor: torch.Tensor) -> bool:
    """Lightning's callbacks keep "no best score yet" as a tensor of Inf, in every healthy checkpoint."""
    is_score = name.startswith("callbacks.") and name.endswith((".kth_value", ".best_score"))
    return is_score and tensor.ndim == 0 and bool(tensor.isinf())


def _numpy_values(array: Placeholder, name: str) -> Iterator[Any]:
    *_, dtype, _is_fortran, data = array.state
    code, byte_order = dtype.arguments[0], dtype.state[1]
    if not code.startswith(tuple("biuSUmM")):  # these, such as a random state, need no NumPy
        from gradsan.cli.numpy_files import from_pickled

        yield from from_pickled(code, byte_order, data, name)
