"""Qualified names as the user wrote them, without the levels that wrappers add."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

from torch import Tensor, nn

from gradsan.compat.module_tables import WRAPPED_CHILDREN, buffer_table, parameter_table

# The attributes that every module has: its tables of weights, children and hooks.
_BOOKKEEPING = frozenset(vars(nn.Module()))
_MOST_ITEMS = 256  # looked at in one attribute, which may be a vocabulary or a replay memory


def module_names(model: nn.Module) -> dict[nn.Module, str]:
    names: dict[nn.Module, str] = {}
    _add_names(model, "", names)
    return names


def _add_names(module: nn.Module, name: str, names: dict[nn.Module, str]) -> None:
    """Not a closure, which would refer to itself and keep the model alive until the next collection."""
    names[module] = name
    parallel = isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel))
    for key, child in module.named_children():
        if child not in names:
            unnamed = key in WRAPPED_CHILDREN or (parallel and key == "module")
            _add_names(child, name if unnamed else join(name, key), names)


def tensor_names(model: nn.Module) -> dict[str, Tensor]:
    """Every parameter and buffer, under the first of its names."""
    return registered_tensors(module_names(model), parameter_table, buffer_table)


def registered_tensors(
    modules: Mapping[nn.Module, str], *tables: Callable[[nn.Module], dict[str, Any]]
) -> dict[str, Tensor]:
    """The tensors in these tables of each module, under the first of their names."""
    named, seen = {}, {id(None)}  # by id, since a tensor's hash is a slow Python method
    for module, name in modules.items():
        prefix = join(name, "")
        for table in tables:
            for key, tensor in table(module).items():
                if id(tensor) not in seen:
                    seen.add(id(tensor))
                    named[prefix + key] = tensor
    return named


def plain_tensors(modules: Mapping[nn.Module, str]) -> dict[str, Tensor]:
    """The tensors other than parameters and buffers that modules hold, such as a carried hidden state.

    `modules` is what `module_names` returned. Tuples, lists and dicts are opened, and an item's name
    ends in its index or key, as in "rnn.state.0". Of a large container only the first items are seen.
    """
    named: dict[Tensor, str] = {}
    for module, prefix in modules.items():
        for key, value in vars(module).items():
            if key not in _BOOKKEEPING and isinstance(value, (Tensor, tuple, list, deque, dict)):
                for name, item in islice(_contents(join(prefix, key), value), _MOST_ITEMS):
                    if isinstance(item, Tensor) and not isinstance(item, nn.Parameter):
                        named.setdefault(item, name)
    if named:
        for tensor in registered_tensors(modules, parameter_table, buffer_table).values():
            named.pop(tensor, None)
    return {name: tensor for tensor, name in named.items()}


def _contents(name: str, value: object) -> Iterator[tuple[str, object]]:
    """`value` and all that it holds, depth first. It never ends if a container holds itself."""
    yield name, value
    if isinstance(value, (tuple, list, deque, dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _contents(f"{name}.{key}", item)


def join(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key
