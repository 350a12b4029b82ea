"""Takes back what a replay does to tensors, gradients, generators and modules."""

from __future__ import annotations

import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage, nn

from gradsan.compat.autograd import post_accumulate_hooks, set_version, version_of
from gradsan.compat.module_tables import buffer_table, child_table, parameter_table
from gradsan.diagnose.origin.calls import Call, is_plain

_CONTAINERS = (list, deque, set, dict, OrderedDict, defaultdict)


class Undo(ExitStack):
    """A log of the changes to whatever is older than the replay, played backwards on exit.

    Memory is copied when an operation is about to write to it, so weights that are only read cost nothing.
    """

    def __init__(self) -> None:
        super().__init__()
        self.leaves: dict[int, Tensor] = {}  # the older tensors that receive a gradient
        self._new: WeakSet[UntypedStorage] = WeakSet()
        self._saved: set[object] = set()

    def before(self, call: Call) -> None:
        for tensor in call.inputs:
            if tensor.requires_grad and tensor.is_leaf:
                self.save_gradient(tensor)
        for tensor in call.written:
            if self._is_old(tensor):
                self._save_values(tensor)
        if call.traits.reshapes and call.inputs and self._is_old(call.inputs[0]):
            self.save_header(call.inputs[0])
        if call.traits.random and (generator := call.named().get("generator")) is not None:
            self.callback(generator.set_state, generator.get_state())

    def after(self, call: Call) -> None:
        for tensor in call.made:
            self._new.add(tensor.untyped_storage())

    def save_gradient(self, leaf: Tensor) -> None:
        """Set `.grad` aside, and with it the hooks that would step an optimizer during backward."""
        if id(leaf) in self.leaves or not self._is_old(leaf):
            return
        self.leaves[id(leaf)] = leaf
        self.callback(setattr, leaf, "grad", leaf.grad)
        leaf.grad = None
        if hooks := post_accumulate_hooks(leaf):
            self.callback(hooks.update, dict(hooks))
            hooks.clear()

    def save_header(self, tensor: Tensor) -> None:
        """Save the version, and what `tensor.data = ...`, `resize_` and `requires_grad_` change."""
        if id(tensor) not in self._saved:
            self._saved.add(id(tensor))
            self.callback(_restore_header, tensor, tensor.data, tensor.requires_grad, version_of(tensor))

    def _save_values(self, tensor: Tensor) -> None:
        place = tensor.untyped_storage(), tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
        if place not in self._saved:
            self._saved.add(place)
            self.save_header(tensor)
            self.callback(_restore_values, tensor.data, tensor.clone())

    def _is_old(self, tensor: Tensor) -> bool:
        return not is_plain(tensor) or tensor.untyped_storage() not in self._new


def _restore_values(place: Tensor, values: Tensor) -> None:
    with torch.inference_mode():  # the one mode that may write to any tensor
        place.copy_(values)


def _restore_header(tensor: Tensor, data: Tensor, requires_grad: bool, version: int | None) -> None:
    if is_plain(tensor) and not (data.dtype == tensor.dtype and data.is_set_to(tensor)):
        tensor.data = data
    if tensor.is_leaf and tensor.requires_grad != requires_grad:
        tensor.requires_grad = requires_grad
    if version is not None:  # a graph that waits for its backward pass may have saved this tensor
        set_version(tensor, version)


class Attributes:
    """The attributes of every module of a model: its mode, parameters, buffers, children and the rest."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = [[(table, dict(table)) for table in _tables(module)] for module in model.modules()]

    def restore(self) -> None:
        for tables in self._modules:
            _refill(tables)

    def restore_tensors_and_modes(self) -> None:
        """A module that rebound a tensor is restored whole, since a cache and its length go together."""
        for tables in self._modules:
            if any(_has_rebound(table, saved) for table, saved in tables):
                _refill(tables)


class Containers:
    """The lists, dicts and sets among a model's attributes, in which it keeps caches and results."""

    def __init__(self, model: nn.Module) -> None:
        values: Iterable[Any] = (value for module in model.modules() for value in vars(module).values())
        self._saved = [(value, value.copy()) for value in values if type(value) in _CONTAINERS]

    def restore(self) -> None:
        for value, saved in self._saved:
            if isinstance(value, dict):
                _refill([(value, saved)])
            else:
                value.clear()
                (value.update if isinstance(value, set) else value.extend)(saved)


def _tables(module: nn.Module) -> list[dict[str, Any]]:
    tables = (vars(module), parameter_table(module), buffer_table(module), child_table(module))
    return [table for table in tables if isinstance(table, dict)]  # a scripted module's are not


def _has_rebound(table: dict[str, Any], saved: dict[str, Any]) -> bool:
    untouched = len(table) == len(saved) and all(map(operator.is_, table.values(), saved.values()))
    return not untouched and _essentials(table) != _essentials(saved)


def _essentials(table: dict[str, Any]) -> dict[str, int]:
    kinds = (Tensor, nn.Module, bool, tuple, list)  # the last two may hold a recurrent state
    return {name: id(value) for name, value in table.items() if isinstance(value, kinds)}


def _refill(tables: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
    for table, saved in tables:
        if list(map(id, table)) != list(map(id, saved)):  # keys may be tensors, which do not compare
            table.clear()
        table.update(saved)
