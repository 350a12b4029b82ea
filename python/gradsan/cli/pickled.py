"""Loads what torch.save wrote, without importing or calling anything that it names.

Torch's restricted unpickler does the reading. Each class or function that it does not know is replaced
by a Placeholder, which only keeps what it is given, so that the tensors inside are still found.
"""

import importlib
import logging
import pickle
import pickletools
import re
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any, ClassVar

import torch
from torch.serialization import get_safe_globals, safe_globals

from gradsan.diagnose.nesting import leaves

_DTENSOR = "torch.distributed.tensor.DTensor"
# Calls whose result is known to hold no array beyond what they are given.
HARMLESS = {
    f"{module}.{name}"
    for module, names in {
        "argparse": "Namespace",
        "builtins": "bytes frozenset getattr range slice",
        "collections": "defaultdict deque",
        "datetime": "date datetime time timedelta timezone",
        "decimal": "Decimal",
        "functools": "partial",
        "logging": "getLogger",
        "numpy": "dtype ndarray",
        "numpy.core.multiarray": "_reconstruct scalar",
        "numpy._core.multiarray": "_reconstruct scalar",
        "numpy.random._pickle": "__bit_generator_ctor __generator_ctor __randomstate_ctor",
        "numpy.random.bit_generator": "__pyx_unpickle_SeedSequence",
        "pathlib": "PosixPath PurePosixPath PureWindowsPath WindowsPath",
        "pathlib._local": "PosixPath PurePosixPath PureWindowsPath WindowsPath",
        "re": "_compile",
        "torch._C": "Generator",
        "types": "SimpleNamespace",
    }.items()
    for name in names.split()
}


class Placeholder:
    """Stands in for an instance of the class, or a result of the function, called `name`."""

    name: ClassVar[str]
    as_container: ClassVar[Callable[[tuple[Any, ...]], Any] | None] = None  # for a kind of dict or list
    arguments: tuple[Any, ...]
    called = False
    state: Any = None

    def __new__(cls, *arguments: Any) -> Any:
        if cls.as_container:
            return cls.as_container(arguments)
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __init__(self, *_: Any) -> None:
        self.called = True  # pickle makes an ordinary instance with __new__ alone

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def contents(self) -> object:
        if not isinstance(self.state, dict):
            return [*self.arguments, self.state]
        # Leaving out a Module's own tables gives its tensors the names that its state_dict has.
        tables = [self.state.get(key) for key in ("_parameters", "_buffers", "_modules")]
        rest = {key: item for key, item in self.state.items() if not any(item is table for table in tables)}
        for table in tables:
            rest |= table if isinstance(table, dict) else {}
        return {**dict(enumerate(self.arguments)), **rest}


def _as_dict(arguments: tuple[Any, ...]) -> dict[str, Any]:
    items: dict[str, Any] = OrderedDict(__args__=arguments)  # unlike a plain dict, it takes attributes
    items["__dict__"] = vars(items)
    return items


def _as_list(arguments: tuple[Any, ...]) -> list[Any]:
    return [leaf for _, leaf in leaves([("", arguments)])]


def load(
    file: IO[bytes], unknown_globals: Callable[[IO[bytes]], Iterable[str]], map_from: Path | None = None
) -> object:
    """The object at the file's position. `unknown_globals` lists what may need a Placeholder."""
    start = file.tell()
    try:
        stand_ins = _stand_ins(set(unknown_globals(file)))
        with warnings.catch_warnings(), safe_globals([(kind, kind.name) for kind in stand_ins]):
            warnings.simplefilter("ignore")
            while True:
                file.seek(start)
                torch._utils._sparse_tensors_to_validate.clear()  # a load that failed leaves its own there
                try:
                    return torch.load(map_from or file, "cpu", weights_only=True, mmap=bool(map_from))
                except pickle.UnpicklingError as error:
                    if not _turn_into_container(stand_ins, str(error)):
                        raise
    except pickle.UnpicklingError as error:
        raise ValueError(_why_refused(str(error))) from None
    except (TypeError, RuntimeError) as error:
        if "Tensor subclass" not in str(error):
            raise
        raise ValueError(
            "it holds a subclass of Tensor, whose code is never run; save plain tensors"
        ) from None


def _stand_ins(unknown: set[str]) -> list[type[Placeholder]]:
    if _DTENSOR in unknown:
        importlib.import_module("torch.distributed.tensor")  # which teaches the unpickler its classes
        logging.getLogger("torch.distributed.device_mesh").setLevel(logging.ERROR)  # it misses its ranks
        unknown -= {
            f"{kind.__module__}.{kind.__qualname__}" for kind in get_safe_globals() if isinstance(kind, type)
        }
    return [type(name, (Placeholder,), {"name": name}) for name in unknown | HARMLESS]


def _turn_into_container(stand_ins: list[type[Placeholder]], refusal: str) -> bool:
    """The unpickler adds items to plain dicts and lists only, and names any other class that needs it."""
    for kind in stand_ins:
        if f"but got {kind}" in refusal and not kind.as_container:
            kind.as_container = _as_dict if "SETITEM" in refusal else _as_list
            return True
    return False


def legacy_globals(file: IO[bytes]) -> Iterator[str]:
    """Such a file starts with four pickles: a magic number, a version, facts of the system, the object."""
    try:
        for code, argument, _ in (op for _ in range(4) for op in pickletools.genops(file)):
            if code.name == "GLOBAL":
                yield str(argument).replace("__builtin__ ", "builtins ").replace(" ", ".")
    except ValueError as error:
        raise EOFError(error) from None


def _why_refused(message: str) -> str:
    """Torch's own message runs to many lines, and suggests loading the file unsafely."""
    if named := re.search(r"GLOBAL (\S+)", message):
        return f"it is made by pickled code, which is never run: {named[1]}"
    if "Unsupported operand" in message:
        return "it is damaged, or was saved with a pickle_protocol above 3, which torch cannot load safely"
    return "it holds objects that cannot be loaded without running pickled code; save a state_dict()"
