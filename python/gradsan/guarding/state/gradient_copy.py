"""The gradients as they were after the last good backward pass of a step."""

import operator
import weakref

import torch
from torch import Tensor

from gradsan import _native
from gradsan.arrays import local_part
from gradsan.compat.tensors import copy_each
from gradsan.guarding.state.tensors import GuardedTensors

_form = operator.attrgetter("shape", "dtype", "layout", "device")


class GradientCopy:
    def __init__(self, tensors: GuardedTensors) -> None:
        self._tensors = tensors
        self._memory: dict[Tensor, Tensor] = {}  # by parameter; it serves one step after another
        self._forms: object = None  # of the copies, if like gradients can be written over them
        self._groups: list[tuple[list[Tensor], list[int]]] = []  # by device and dtype, with their positions
        self._saved: set[Tensor] | None = None  # the parameters that had a gradient, once a pass was good
        self._last_saved: weakref.ref[Tensor | None] | None = None
        # A gradient that outlives its step was zeroed in place, and not set to None.
        self._of_last_step: dict[Tensor, weakref.ref[Tensor]] = {}

    def save(self) -> bool:
        """Returns whether there was any gradient."""
        parameters = [parameter for parameter in self._tensors.parameters if parameter.grad is not None]
        gradients = [local_part(parameter.grad) for parameter in parameters]
        forms = list(map(_form, gradients))
        if forms == self._forms and _native.holds([parameters], list(self._memory)):
            for copies, positions in self._groups:
                copy_each(copies, [gradients[position] for position in positions])
        else:
            self._save_anew(parameters, gradients)
            self._forms = None if any(gradient.is_sparse for gradient in gradients) else forms
        self._saved = set(self._memory)
        in_place = (parameter.grad for parameter in parameters if _accumulates_in_place(parameter.grad))
        self._last_saved = next(map(weakref.ref, in_place), None)
        return bool(parameters)

    @torch.no_grad()
    def _save_anew(self, parameters: list[Tensor], gradients: list[Tensor]) -> None:
        """Frees the old copies first, so that there is never a second one."""
        self._memory, self._groups, self._forms, self._saved = {}, [], None, None
        groups: dict[object, tuple[list[Tensor], list[int]]] = {}
        for position, (parameter, gradient) in enumerate(zip(parameters, gradients, strict=True)):
            self._memory[parameter] = copy = gradient.clone()
            copies, positions = groups.setdefault((copy.device, copy.dtype), ([], []))
            copies.append(copy)
            positions.append(position)
        self._groups = list(groups.values())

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
