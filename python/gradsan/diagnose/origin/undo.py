"""Takes back what a replay does to tensors, gradients, generators and modules."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage, nn

from gradsan.compat.autograd import post_accumulate_hooks, set_version, version_of
from gradsan.compat.torchscript import scripted_attributes, set_scripted_attributes
from gradsan.diagnose.origin.calls import Call, is_plain

_CONTAINERS = (list, deque, set, dict, OrderedDict, defaultdict)


@dataclass
class Footprint:
    """What a watched replay changed of all that is older than it."""

    leaves: dict[int, Tensor] = field(default_factory=dict)
    written: dict[object, Tensor] = field(default_factory=dict)
    reshaped: dict[int, Tensor] = field(default_factory=dict)
    generators: set[torch.Generator] = field(default_factory=set)


class Undo(ExitStack):
    """A log of the changes to whatever is older than the replay, played backwards on exit.

    Memory is copied when an operation is about to write to it, so weights that are only read cost nothing.
    """

    def __init__(self, footprint: Footprint) -> None:
        super().__init__()
        self._footprint = footprint
        self.leaves: dict[int, Tensor] = {}  # the older tensors that receive a gradient
        self._new: WeakSet[UntypedStorage] = WeakSet()
        self._saved: set[object] = set()

    def before(self, call: Call) -> None:
        footprint = self._footprint
        for tensor in call.inputs:
            if tensor.requires_grad and tensor.is_leaf and self._is_old(tensor):
                footprint.leaves[id(tensor)] = tensor
                self.save_gradient(tensor)
        for tensor in call.written:
            if self._is_old(tensor):
                footprint.written.setdefault(_place(tensor), tensor)
                self._save_values(tensor)
        if call.traits.reshapes and call.inputs and self._is_old(tensor := call.inputs[0]):
            footprint.reshaped[id(tensor)] = tensor
            self.save_header(tensor)
        if call.traits.random and (generator := call.named().get("generator")) is not None:
            footprint.generators.add(generator)
            self.callback(generator.set_state, generator.get_state())

    def save_footprint(self) -> None:
        """In place of `before` and `after`, for a run whose operations cannot be seen."""
        footprint = self._footprint
        for tensor in footprint.leaves.values():
            self.save_gradient(tensor)
        for tensor in footprint.reshaped.values():
            self.save_header(tensor)
        for tensor in footprint.written.values():
            self._save_values(tensor)
        for generator in footprint.generators:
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
        if (place := _place(tensor)) not in self._saved:
            self._saved.add(place)
            self.save_header(tensor)
            self.callback(_restore_values, tensor.data, tensor.clone())

    def _is_old(self, tensor: Tensor) -> bool:
        return not is_plain(tensor) or tensor.untyped_storage() not in self._new


def _place(tensor: Tensor) -> object:
    return tensor.untyped_storage(), tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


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
    """The attributes of every module of a model, and what those hold that are lists, dicts or sets.

    As a context manager it restores them all on exit.
    """

    def __init__(self, model: nn.Module) -> None:
        self._modules = [[(held, held.copy()) for held in _containers(module)] for module in model.modules()]
        self._scripted = [(module, scripted_attributes(module)) for module in model.modules()]

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.restore_tensors_and_modes()
        for containers in self._modules:
            _refill(containers)

    def restore_tensors_and_modes(self) -> None:
        """A module that rebound a tensor is restored whole, since a cache and its length go together."""
        for containers in self._modules:
            if any((held or saved) and _essentials(held) != _essentials(saved) for held, saved in containers):
                _refill(containers)
        for module, values in self._scripted:
            set_scripted_attributes(module, values)


def _containers(module: nn.Module) -> list[Any]:
    """Its tables of parameters, buffers and children are among them."""
    return [vars(module), *(value for value in vars(module).values() if type(value) in _CONTAINERS)]


def _essentials(container: Any) -> list[int]:
    kinds = (Tensor, nn.Module, bool, tuple, list, dict)  # the last three may hold a recurrent state
    values: Iterable[Any] = container.values() if isinstance(container, dict) else container
    return [id(value) for value in values if isinstance(value, kinds)]


def _refill(containers: list[tuple[Any, Any]]) -> None:
    for held, saved in containers:
        # A dict is not emptied without need, as code may be going through it. Tensors do not compare.
        if not isinstance(held, dict) or list(map(id, held)) != list(map(id, saved)):
            held.clear()
        (held.extend if isinstance(held, (list, deque)) else held.update)(saved)
