"""Hands fused optimizers their part of a verdict: to skip the update, and to unscale and clip on the way."""

import math

import torch
from torch import Tensor

from gradsan import _native
from gradsan._native import Batch
from gradsan.compat.grad_scaler import Scaling, forget_scaling
from gradsan.compat.optimizers import divides_unobserved, unscales_itself
from gradsan.guarding.ranks import Ranks
from gradsan.guarding.state.tensors import GuardedTensors

# On the CPU, a pass of our own takes less time than the optimizer's division adds if the gradients fit in the
# cache, or have 16 bits. For GPT-2's in float32 it takes twice as long.
LEAST_CPU_BYTES = 2**25


def _is_quicker_to_multiply(gradients: Batch, scaling: Scaling) -> bool:
    """Only for a loss scale that is a power of two, whose inverse gives the bits that a division would."""
    return (
        gradients.places == ["cpu"]
        and gradients.float32_bytes < LEAST_CPU_BYTES
        and (scaling.grad_scale is None or math.frexp(scaling.grad_scale)[0] == 0.5)
    )


class FusedHandover:
    def __init__(self, tensors: GuardedTensors, ranks: Ranks, clips: bool) -> None:
        self._tensors, self._ranks, self._clips = tensors, ranks, clips
        self._has_given = False

    def can_divide(self, gradients: Batch, scaling: Scaling) -> bool:
        """Whether the optimizers may be left to divide the gradients by a float32 `grad_scale`.

        It does not depend on the verdict, so that both judges give the same bits.
        """
        if _is_quicker_to_multiply(gradients, scaling):
            return False
        tensors, places = self._tensors, gradients.places
        return (
            # Under a GradScaler, just where it would without the guard, so that the bits are the same. And
            # an optimizer that is given a `grad_scale` writes every gradient back, even if that is 1.
            (self._clips if scaling.grad_scale is None else all(map(unscales_itself, tensors.optimizers)))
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
