"""One call of an ATen operation: what it reads, what it writes, and how to run it on other values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsan.compat.dispatcher import inner_tensors, schema_arguments
from gradsan.compat.tensors import is_zero_tensor, sparse_values
from gradsan.diagnose.nesting import leaves

FLOATS = frozenset(
    {torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2}
    | {torch.complex64, torch.complex128}
)
# These replace their first argument without reading it.
_OVERWRITERS = {"copy_", "fill_", "zero_", "bernoulli_", "normal_", "uniform_", "exponential_"}
# The commonest operations of all. Others that are called views, such as `reshape`, may copy.
_VIEWS = {"detach", "view", "t", "transpose", "permute", "expand", "select", "slice", "squeeze", "unsqueeze"}
# Attention and CTC kernels hand these to their own backward pass, and they hold Inf when all is well.
_SAVED_FOR_BACKWARD = {"logsumexp", "log_alpha"}


class Traits(NamedTuple):
    """What an operation's schema and tags say about every call of it."""

    name: str
    arguments: tuple[str, ...] = ()
    writes: frozenset[str] = frozenset()
    ignores: frozenset[str] = frozenset()  # arguments whose values play no part
    reshapes: bool = False  # changes the shape or storage of its first argument, as `unsqueeze_` does
    random: bool = False
    pointwise: bool = False
    allocates: bool = False  # returns uninitialised memory
    collective: bool = False
    views: bool = False  # returns the memory of a plain first argument, untouched


@functools.cache
def _traits(func: Any) -> Traits:
    if (arguments := schema_arguments(func)) is None:
        return Traits(f"higher_order.{func.name()}", random=True)
    short = func.overloadpacket.__name__
    names = tuple(argument.name for argument in arguments)
    reshapes = torch.Tag.inplace_view in func.tags
    writes = {a.name for a in arguments if a.alias_info and a.alias_info.is_write and not reshapes}
    if "batch_norm" in short and "backward" not in short:  # their schemas leave these writes out
        writes |= {"running_mean", "running_var"}
    ignores = {a.name for a in arguments if a.is_out or a.name in _SAVED_FOR_BACKWARD}
    if short in _OVERWRITERS or short.startswith("new_") or short.endswith("_like"):
        ignores.add(names[0])
    return Traits(
        name=str(func.overloadpacket),
        arguments=names,
        writes=frozenset(writes),
        ignores=frozenset(ignores),
        reshapes=reshapes,
        random=torch.Tag.nondeterministic_seeded in func.tags,
        pointwise=torch.Tag.pointwise in func.tags,
        allocates=func.namespace == "aten" and "empty" in short,
        collective="c10d" in func.namespace,
        views=short in _VIEWS and func.namespace == "aten" and func.is_view,
    )


def is_wrapper(kind: type[Tensor]) -> bool:
    """Whether this subclass stands for other tensors, as a jagged or a quantised tensor does."""
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_plain(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and not is_wrapper(type(tensor))


def stored(values: Iterable[Any]) -> list[Tensor]:
    """The strided tensors that hold the elements of the tensors among `values`."""
    found = []
    for value in values:
        if not isinstance(value, Tensor):
            if isinstance(value, (list, tuple)):
                found += stored(value)
        elif value.is_meta or is_zero_tensor(value):
            continue
        elif is_plain(value):
            found.append(value)
        elif is_wrapper(type(value)):
            found += stored(inner_tensors(value).values())
        elif not value.is_mkldnn:
            found.append(sparse_values(value))
    return found


def floats(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.dtype in FLOATS]


class Call:
    """`inputs` and `written` are known at once; `made` and `changed` after `run`."""

    def __init__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs
        self.traits = _traits(func)
        self.inputs = stored((*args, *kwargs.values()) if kwargs else args)
        self.written = self._select(self.traits.writes.__contains__) if self.traits.writes else []
        self.is_view = self.traits.views and is_plain(args[0])  # a sparse tensor's "view" may be a copy
        self.made: list[Tensor] = []  # outputs in new memory: no views, and no input handed back

    def named(self) -> dict[str, Any]:
        return dict(zip(self.traits.arguments, self.args, strict=False)) | self.kwargs

    def _select(self, wanted: Callable[[str], bool]) -> list[Tensor]:
        return stored(value for name, value in self.named().items() if wanted(name))

    @property
    def read(self) -> list[Tensor]:
        ignores = self.traits.ignores
        return self._select(lambda name: name not in ignores) if ignores else self.inputs

    @property
    def changed(self) -> list[Tensor]:
        return self.written + self.made

    def run(self) -> Any:
        self.result = self.func(*self.args, **self.kwargs)
        if not self.is_view:
            old = [tensor.untyped_storage() for tensor in self.inputs]
            self._outputs = stored([self.result])
            self.made = [tensor for tensor in self._outputs if tensor.untyped_storage() not in old]
        return self.result

    @property
    def repeatable(self) -> bool:
        """Whether a second run on other values has no effect but its outputs, and draws no number."""
        values = leaves([("", (self.args, self.kwargs, self.result))])
        plain = all(is_plain(value) for _, value in values if isinstance(value, Tensor))
        return plain and not self.traits.random and not self.traits.collective

    def rerun(self, replace: Callable[[Any], Any], **overrides: Any) -> tuple[Any, list[Tensor]]:
        """Run again with `replace(value)` for each argument, which must copy what is written.

        Returns the result, and the counterpart of each tensor in `changed`.
        """
        others: dict[int, Any] = {}

        def swap(value: Any) -> Any:
            if isinstance(value, (list, tuple)):
                return [swap(item) for item in value]
            if id(value) not in others:
                others[id(value)] = replace(value)
            return others[id(value)]

        named = {name: overrides.get(name, swap(value)) for name, value in self.named().items()}
        args = [named.pop(name) for name in self.traits.arguments[: len(self.args)]]
        result = self.func(*args, **named)
        others.update(zip(map(id, self._outputs), stored([result]), strict=False))
        return result, [others[id(tensor)] for tensor in self.changed]
