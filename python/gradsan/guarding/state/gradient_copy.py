"""The gradients as they were after the last good backward pass of a step."""

import weakref

import torch
from torch import Tensor

from gradsan.arrays import local_part
from gradsan.compat.tensors import copy_each
from gradsan.guarding.state.buffer_copy import form_of
from gradsan.guarding.state.tensors import GuardedTensors


class GradientCopy:
    def __init__(self, tensors: GuardedTensors) -> None:
        self._tensors = tensors
        self._memory: dict[Tensor, Tensor] = {}  # by parameter; it serves one step after another
        self._saved: set[Tensor] | None = None  # the parameters that had a gradient, once a pass was good
        self._last_saved: weakref.ref[Tensor | None] | None = None
        # A gradient that outlives its step was zeroed in place, and not set to None.
        self._of_last_step: dict[Tensor, weakref.ref[Tensor]] = {}

    @torch.no_grad()
    def save(self) -> bool:
        """Returns whether there was any gradient."""
        groups: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
        memory, kept = {}, self._memory
        for parameter in self._tensors.parameters:
            if parameter.grad is None:
                continue
            gradient, copy = local_part(parameter.grad), kept.pop(parameter, None)
            if copy is None or gradient.is_sparse or not _is_alike(gradient, copy):
                del copy  # first, so that there is never a second one
                memory[parameter] = gradient.clone()
                continue
            memory[parameter] = copy
            copies, gradients = groups.setdefault((copy.device, copy.dtype), ([], []))
            copies.append(copy)
            gradients.append(gradient)
        for copies, gradients in groups.values():
            copy_each(copies, gradients)
        self._memory, self._saved = memory, set(memory)
        self._last_saved = next((weakref.ref(p.grad) for p in memory if _accumulates_in_place(p.grad)), None)
        return bool(memory)

    def was_cleared(self) -> bool:
        """Whether the gradients were set to None since `save`, as `model.zero_grad()` does unseen."""
        if self._saved is None or self._last_saved is None:
            return False
        return not any(
            parameter.grad is self._last_saved() for parameter in self._saved if parameter.grad is not None
        )

    def fits(self) -> bool:
        """Whether `restore` can put the copies back."""
        pairs = ((parameter.grad, self._memory[parameter]) for parameter in self._saved or ())
        return all(live is not None and local_part(live).shape == copy.shape for live, copy in pairs)

    @torch.no_grad()
    def restore(self) -> None:
        for parameter in self._tensors.parameters:
            if (gradient := parameter.grad) is None:
                continue
            if self._saved is not None and parameter in self._saved:
                copy = self._memory[parameter]
                if copy.is_sparse:
                    parameter.grad = copy.clone()
                else:
                    local_part(gradient).copy_(copy)
            elif (earlier := self._of_last_step.get(parameter)) is not None and earlier() is gradient:
                gradient.zero_()
            else:
                parameter.grad = None

    def forget(self) -> None:
        self._saved = None

    def forget_last_step(self) -> None:
        self._of_last_step = {}

    def end_window(self) -> None:
        self.forget()
        self._of_last_step = {p: weakref.ref(p.grad) for p in self._tensors.parameters if p.grad is not None}


def _accumulates_in_place(gradient: Tensor | None) -> bool:
    return gradient is not None and not (gradient.is_sparse or gradient.requires_grad)


def _is_alike(gradient: Tensor, copy: Tensor) -> bool:
    return form_of(gradient) == form_of(copy) and gradient.device == copy.device
