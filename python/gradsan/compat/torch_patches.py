"""Where `protect()` gets between a script and torch, whose hooks can neither skip a step nor see a loss."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from gradsan.compat import heap
from gradsan.compat.dynamo import compiles_only_callees, never_compiled
from gradsan.compat.global_patches import Function, GlobalPatches

_CONSTRUCTORS = ("__init__", "__setstate__")  # the second serves copies and pickles


def track_modules(patches: GlobalPatches) -> None:
    """Spares each new optimizer a search of the heap for its modules."""
    if nn.Module in heap.tracked:
        return
    live = weakref.WeakValueDictionary({id(module): module for module in heap.instances(nn.Module)})
    heap.tracked[nn.Module] = live
    patches.callback(heap.tracked.pop, nn.Module)

    @never_compiled
    def track(module: nn.Module) -> None:
        live[id(module)] = module

    def tracking(construct: Function) -> Function:
        # Dynamo must be able to trace it: a compiled forward may make a module, such as its loss.
        @functools.wraps(construct)
        def constructor(self: nn.Module, /, *args: Any, **kwargs: Any) -> None:
            construct(self, *args, **kwargs)
            if not torch.compiler.is_compiling():
                track(self)

        return constructor

    for name in _CONSTRUCTORS:
        patches.set(nn.Module, name, tracking(getattr(nn.Module, name)))


def wrap_optimizers(patches: GlobalPatches, made: Callable[[Optimizer], None], step: Function) -> None:
    """Tells `made` of each optimizer, present or future, and has its step call `step(original, self, ...)`.

    The class is patched, since a bound method among an optimizer's attributes would keep it alive. Wrappers
    that never ran `Optimizer.__init__`, as those of the trainers, are left out: they step one that did.
    """

    def enlist(optimizer: Optimizer) -> None:
        patches.wrap(type(optimizer), "step", step)
        made(optimizer)

    @never_compiled
    def construct(original: Function, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        enlist(optimizer)

    for name in _CONSTRUCTORS:
        patches.wrap(Optimizer, name, construct)
    for optimizer in heap.instances(Optimizer):
        if vars(optimizer).keys() >= {"_zero_grad_profile_name", "param_groups"}:
            enlist(optimizer)
            if "step" in vars(optimizer):  # a scheduler's, which calls the method that it found
                patches.wrap(optimizer, "step", _as_method(step, weakref.ref(optimizer)))


def _as_method(step: Function, optimizer: Callable[[], Optimizer | None]) -> Function:
    @compiles_only_callees
    def around(bound: Function, /, *args: Any, **kwargs: Any) -> Any:
        return step(lambda _, /, *args, **kwargs: bound(*args, **kwargs), optimizer(), *args, **kwargs)

    return around


def wrap_grad_scalers(patches: GlobalPatches, scale: Function, step: Function) -> None:
    """ShardedGradScaler, which may be imported later, has methods of its own."""

    def enlist(kind: type) -> None:
        patches.wrap(kind, "scale", scale)
        patches.wrap(kind, "step", step)

    def construct(original: Function, scaler: GradScaler, /, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        enlist(type(scaler))

    patches.wrap(GradScaler, "__init__", construct)
    for kind in heap.subclasses(GradScaler):
        enlist(kind)


def wrap_clipping(patches: GlobalPatches, clip: Function) -> None:
    """Patches the function from within, where its `no_grad` decorator holds it.

    That reaches every `from torch.nn.utils import clip_grad_norm_`, whenever it ran.
    """
    function: Any = nn.utils.clip_grad.clip_grad_norm_
    names = getattr(getattr(function, "__code__", None), "co_freevars", ())
    if names == ("func",):
        (cell,) = function.__closure__
        patches.callback(setattr, cell, "cell_contents", cell.cell_contents)
        cell.cell_contents = patches.wrapper(cell.cell_contents, clip)
    else:  # another library has replaced it
        patches.wrap(nn.utils, "clip_grad_norm_", clip)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
