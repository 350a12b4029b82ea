"""Loads a pickle without importing or calling anything that it names.

Every class and function, torch's too, is replaced by a Placeholder, which only keeps what it is given.
"""

import functools
import pickle
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, ClassVar

from gradsan.cli.entries import NotACheckpoint
from gradsan.cli.streams import Stream, part_of, view_of

_MAX_INSTRUCTIONS = 10**7  # bounds time and memory; a tensor takes about 30, whatever its size
_COPIED_BYTES = 2**21  # longer runs of bytes are not copied, but viewed in the mapped file
_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}  # which torch.save's protocol uses


class Placeholder:
    """Stands in for an instance of the class, or a result of the function, called `name`."""

    name: ClassVar[str]
    arguments: tuple[Any, ...]
    items: dict[Any, Any]  # of a kind of dict, list or set
    called = False
    state: Any = None

    def __new__(cls, /, *arguments: Any, **keywords: Any) -> "Placeholder":
        self = super().__new__(cls)
        self.arguments, self.items = arguments, keywords
        return self

    def __init__(self, *_: Any) -> None:
        self.called = True  # pickle makes an ordinary instance with __new__ alone

    def __call__(self, *arguments: Any) -> "Placeholder":
        return _Result(self, *arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, item: Any) -> None:
        self.items[key] = item

    def append(self, item: Any) -> None:
        self.items[len(self.items)] = item

    add = append

    def __repr__(self) -> str:
        return f"<{self.name}>"


class _Result(Placeholder):
    name = "a method of a pickled object"


class Reference(Placeholder):
    """A persistent id, by which torch.save points to a storage that lies outside the pickle."""

    name = "a persistent id"


def load(stream: Stream) -> tuple[Any, list[Reference]]:
    """The object at the stream's position, and the references in it."""
    unpickler = _Unpickler(stream)
    root = unpickler.load()
    if unpickler.stack or unpickler.metastack:  # arrays may be among what is left over
        raise pickle.UnpicklingError("the pickle ends before its object does")
    return root, unpickler.references


def bytes_in(item: Any) -> memoryview | None:
    """Protocols before 3 have no bytes. They spell them as text, with a call to encode it."""
    if isinstance(item, Placeholder) and item.name == "_codecs.encode":
        item = item.arguments[0].encode("latin-1")
    elif isinstance(item, Placeholder) and item.name == "builtins.bytes" and not item.arguments:
        item = b""
    return memoryview(item) if isinstance(item, (bytes, memoryview)) else None


class _Tuple(tuple[Any, ...]):
    __hash__ = object.__hash__  # a tuple's own hash recurses without a limit, and a deep one crashes Python


def _then_wrap_tuple(instruction: Callable[[Any], None]) -> Callable[[Any], None]:
    def run(unpickler: Any) -> None:
        instruction(unpickler)
        unpickler.stack[-1] = _Tuple(unpickler.stack[-1])

    return run


_INSTRUCTIONS: dict[int, Any] = dict(pickle._Unpickler.dispatch)
# A bytearray is read as bytes, since its own instruction allocates whatever length the file states.
_INSTRUCTIONS[pickle.BYTEARRAY8[0]] = _INSTRUCTIONS[pickle.BINBYTES8[0]]
for _code in pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3:
    _INSTRUCTIONS[_code] = _then_wrap_tuple(_INSTRUCTIONS[_code])
for _code in pickle.EXT1 + pickle.EXT2 + pickle.EXT4:  # these could fetch a real object past find_class
    del _INSTRUCTIONS[_code]


class _CountedInstructions:
    executed = 0

    def __getitem__(self, code: int) -> Any:
        self.executed += 1
        if self.executed > _MAX_INSTRUCTIONS:
            raise ValueError(f"its pickle is over the limit of {_MAX_INSTRUCTIONS:,} instructions")
        if code not in _INSTRUCTIONS:
            raise pickle.UnpicklingError(f"{code:#x} is no instruction of a pickle")
        return _INSTRUCTIONS[code]


class _Unpickler(pickle._Unpickler):
    """The one in Python, since the one in C allocates whatever sizes a damaged file states."""

    stack: list[Any]
    metastack: list[Any]

    def __init__(self, stream: Stream) -> None:
        def read(size: int) -> Any:
            if size <= _COPIED_BYTES or (view := view_of(stream)) is None:
                return stream.read(size)
            part = part_of(view, stream.tell(), size)
            stream.seek(stream.tell() + size)
            return part

        file = SimpleNamespace(read=read, readline=functools.partial(stream.readline, _COPIED_BYTES))
        super().__init__(file, encoding="latin-1")
        self.dispatch = _CountedInstructions()  # type: ignore[assignment, misc]
        self.references: list[Reference] = []

    def find_class(self, module: str, name: str) -> type[Placeholder]:
        if module == "joblib.numpy_pickle":  # which puts raw values between the instructions
            raise NotACheckpoint("it is a joblib file, which gradsan cannot read")
        return _placeholder_class(f"{_PYTHON_2_MODULES.get(module, module)}.{name}")

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] == "module":  # the legacy format keeps a Module's source code beside its class
            return identity[1]
        self.references.append(Reference(*identity))
        return self.references[-1]


@functools.lru_cache(maxsize=1024)
def _placeholder_class(name: str) -> type[Placeholder]:
    return type(name, (Placeholder,), {"name": name})
