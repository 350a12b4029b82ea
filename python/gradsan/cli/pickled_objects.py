"""Walks through a loaded pickle, and names the arrays in it."""

import itertools
from collections.abc import Iterator
from typing import Any

from gradsan.cli.pickled import Placeholder, Reference, bytes_in
from gradsan.compat import serialization

_MAX_DEPTH = 1000  # Python's default recursion limit lets pickle write about half of this
_CONTAINERS = (dict, list, tuple, set, frozenset, Placeholder)
_UNNAMED = object()  # the key of a part that goes by its owner's name

NUMPY_ARRAYS = ("numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct")
NUMPY_BUFFERS = ("numpy.core.numeric._frombuffer", "numpy._core.numeric._frombuffer")  # from protocol 5 on
_ARRAYS = {
    *NUMPY_ARRAYS,
    *NUMPY_BUFFERS,
    *serialization.TENSORS,
    serialization.QUANTIZED_TENSOR,
    serialization.META_TENSOR,
    serialization.STORAGE_IN_BYTES,
    Reference.name,
}
# Inf in its arrays means "unbounded". stable-baselines3 pickles one with each replay buffer and normalizer.
_BOUNDS = ("gymnasium.spaces.box.Box", "gym.spaces.box.Box")
# Calls whose result is known to hold no array beyond what they are given.
_HARMLESS = {*NUMPY_ARRAYS, serialization.TENSOR_SUBCLASS, *serialization.TENSOR_WRAPPERS} | {
    f"{module}.{name}"
    for module, names in {
        "_codecs": "encode",
        "_operator": "getitem",  # as in typing.List[int], which OmegaConf keeps
        "builtins": "bytearray bytes complex frozenset getattr range set slice type xrange",
        "collections": "defaultdict deque",
        "copyreg": "_reconstructor",
        "datetime": "date datetime time timedelta timezone",
        "functools": "partial",
        "logging": "getLogger",
        "numpy": "dtype",
        "numpy.core.multiarray": "scalar",
        "numpy._core.multiarray": "scalar",
        "numpy.random._pickle": "__bit_generator_ctor __generator_ctor __randomstate_ctor",
        "numpy.random.bit_generator": "__pyx_unpickle_SeedSequence",
        "pandas._libs.internals": "_unpickle_block",
        "pandas.core.indexes.base": "_new_Index",
        "re": "_compile",
        "torch": "device",
    }.items()
    for name in names.split()
}


def arrays_in(root: object, root_name: str) -> Iterator[tuple[str, Placeholder]]:
    """Each array under its dotted name. After the last, it raises if a part could not be looked into."""
    path: list[tuple[Any, Iterator[tuple[Any, Any]]]] = [(_UNNAMED, iter([(root_name or _UNNAMED, root)]))]
    entered = {}  # by id, since an object may hold itself; held here, so that no other object gets its id
    calls, too_deep = set(), False
    while path:
        for key, item in path[-1][1]:
            if not isinstance(item, _CONTAINERS) or id(item) in entered:
                continue
            if isinstance(item, Placeholder) and _is_array(item):
                yield _dotted([*(outer for outer, _ in path), key]), item
            elif len(path) > _MAX_DEPTH:
                too_deep = True
            else:
                entered[id(item)] = item
                if isinstance(item, Placeholder) and _may_hide_arrays(item):
                    calls.add(item.name)
                path.append((key, _parts(item)))
                break
        else:
            path.pop()
    if too_deep:
        raise ValueError(f"it is nested more than {_MAX_DEPTH:,} deep")
    if calls:
        named = ", ".join(sorted(calls)[:5])
        raise ValueError(f"a part of it is made by pickled code, which is never run: {named}")


def _dotted(keys: list[Any]) -> str:
    return ".".join(str(key) for key in keys if key is not _UNNAMED)


def _is_array(item: Placeholder) -> bool:
    holds_objects = item.name in NUMPY_ARRAYS and item.state and isinstance(item.state[-1], list)
    return item.name in _ARRAYS and not holds_objects


def _may_hide_arrays(item: Placeholder) -> bool:
    """A function can make anything. A class, such as an enum, is taken to keep what it is given.

    A pickle tells the two apart only by the capital letter. Raw bytes may be an array in any packing.
    """
    if not item.called or item.name in _HARMLESS:
        return False
    is_class = item.name.rpartition(".")[2].lstrip("_")[:1].isupper()
    return not is_class or any(bytes_in(argument) for argument in item.arguments)


def _parts(item: Any) -> Iterator[tuple[Any, Any]]:
    if not isinstance(item, Placeholder):
        return iter(item.items()) if isinstance(item, dict) else enumerate(item)
    if item.name in NUMPY_ARRAYS:  # of objects
        return enumerate(item.state[-1])
    if item.name in _BOUNDS:
        return iter(())
    if item.name == serialization.TENSOR_SUBCLASS:
        function, _, arguments, state = item.arguments
        return itertools.chain([(_UNNAMED, function(*arguments))], _attributes(state))
    if item.name in serialization.TENSOR_WRAPPERS:  # a sparse tensor has its parts in a tuple
        groups = (part if isinstance(part, tuple) else [part] for part in item.arguments)
        return ((_UNNAMED, part) for group in groups for part in group)
    if item.name == "collections.OrderedDict" and item.arguments:  # as Python 2 wrote it
        return ((key, part) for key, part in item.arguments[0])
    arguments = [(_UNNAMED, *item.arguments)] if len(item.arguments) == 1 else enumerate(item.arguments)
    attributes = [("__dict__", item.state)] if item.items else _attributes(item.state)
    return itertools.chain(arguments, attributes, item.items.items())


def _attributes(state: Any) -> Iterator[tuple[Any, Any]]:
    has_slots = isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict)
    for part in state if has_slots else [state]:
        for key, item in part.items() if isinstance(part, dict) else [(_UNNAMED, part)]:
            yield _UNNAMED if key in serialization.UNNAMED_ATTRIBUTES else key, item
