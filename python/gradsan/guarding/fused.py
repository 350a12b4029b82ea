"""Hands fused optimizers their part of a verdict: to skip the update, and to unscale and clip on the way."""

import torch
from torch import Tensor

from gradsan import _native
from gradsan._native import Batch
from gradsan.compat.grad_scaler import Scaling, forget_scaling
from gradsan.compat.optimizers import divides_unobserved
from gradsan.guarding.ranks import Ranks
from gradsan.guarding.state.tensors import GuardedTensors


class FusedHandover:
    def __init__(self, tensors: GuardedTensors, ranks: Ranks, clips: bool) -> None:
        self._tensors, self._ranks, self._clips = tensors, ranks, clips
        self._has_given = False

    def can_divide(self, gradients: Batch, scaling: Scaling) -> bool:
        """Whether the optimizers may be left to divide the gradients by a float32 `grad_scale`.

        It does not depend on the verdict, so that both judges give the same bits.
        """
        tensors, places = self._tensors, gradients.places
        return (
            # An optimizer that is given a `grad_scale` writes every gradient back, even if that is 1.
            (self._clips or scaling.grad_scale is not None)
            and all(map(divides_unobserved, tensors.optimizers))
            and len(places) == 1
            and places[0].startswith(("cpu", "cuda"))
            and not gradients.has_float64
            # A division rounds unlike our multiplication, so a hook on one rank would let copies drift apart.
            and not self._ranks.has_copies()
            and sum(len(group["params"]) for group in tensors.groups()) == len(gradients)
            and _native.are_plain_and_apart(gradients)
        )

    def give(self, grad_scale: Tensor | None, found_inf: Tensor | None = None) -> None:
        self._has_given = True
        for optimizer in self._tensors.optimizers:
            vars(optimizer).update(grad_scale=grad_scale, found_inf=found_inf)

    def give_divisor(self, divisor: float, gradients: Batch) -> None:
        self.give(torch.full((), divisor, dtype=torch.float32, device=gradients.places[0]))

    def take_back(self) -> None:
        """After the update, and again before the next, since Ctrl-C may have cut this short."""
        if self._has_given:
            for optimizer in self._tensors.optimizers:
                forget_scaling(optimizer)
            self._has_given = False
