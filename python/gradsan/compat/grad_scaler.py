"""The guard's side of torch.amp.GradScaler.

The scaler hands an optimizer that sets `_step_supports_amp_scaling` two tensors, as attributes, and then
calls `step` even after an overflow. Fused optimizers take the same two. It hands over no way back to itself,
so the guard takes it from the frame that sets those attributes.
"""

import inspect
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer

from gradsan.compat.heap import instances
from gradsan.compat.optimizers import unscales_itself

ATTRIBUTES = ("grad_scale", "found_inf")
_HELD = "_from_scaler"


class Scaling(NamedTuple):
    """What a GradScaler says of one step. Each number is a tensor until it has been read."""

    grad_scale: Any = None  # None without a scaler, or after unscale_
    found_inf: Any = None
    loss_scale: Any = None
    backs_off: Sequence[Tensor] = ()  # the scaler lowers its scale if any of these is not 0
    scaler: GradScaler | None = None


NO_SCALER = Scaling()


def take_from_scaler(guard: Optimizer, name: str, value: Any, inner: Iterable[Optimizer]) -> bool:
    """For `guard.__setattr__`. Returns False if the caller is no GradScaler: a user's own scale must stay.

    The value is kept out of the scaler's sight, since it multiplies its scale by any that Ctrl-C left behind.
    """
    scaler = sys._getframe(2).f_locals.get("self")
    if not isinstance(scaler, GradScaler):
        return False
    states = scaler._per_optimizer_states
    if any(id(each) in states and states[id(each)]["stage"] is OptState.UNSCALED for each in inner):
        raise ValueError(
            "scaler.unscale_ was given the inner optimizer and scaler.step the guard, which would "
            "unscale the gradients twice. Give both the guard."
        )
    flags = states[id(guard)]["found_inf_per_device"]
    # accumulate() may have left no gradient, and update() needs a flag.
    if not flags and scaler._scale is not None:
        flags[scaler._scale.device] = scaler._scale.new_zeros(())
    backs_off = list(flags.values())
    held = vars(guard).setdefault(_HELD, {})
    held.update({name: value}, loss_scale=scaler._scale, backs_off=backs_off, scaler=scaler)
    return True


def scaling_of(guard: Optimizer) -> Scaling:
    """It serves one step: asking again gives only what the user has set."""
    attributes = vars(guard)
    if _HELD in attributes:
        attributes = attributes | attributes.pop(_HELD)
    if "found_inf" not in attributes:
        return NO_SCALER
    return Scaling(**{name: attributes[name] for name in Scaling._fields if name in attributes})


def is_any_scaler_in_use() -> bool:
    """Before a guard's first step, nothing else tells whether its gradients may be scaled."""
    return any(vars(scaler).get("_scale") is not None for scaler in instances(GradScaler))


def raise_scale(scaler: GradScaler, least: float) -> None:
    """`update(new_scale)` would end the iteration, which is the caller's to do."""
    if scaler._scale is not None:
        scaler._scale.clamp_(min=least)


def forget_scaling(optimizer: Optimizer) -> None:
    """Left behind, a scale would be applied again by the next step."""
    for name in ATTRIBUTES:
        vars(optimizer).pop(name, None)


def tell_accelerate(guard: Optimizer, inner: Optimizer) -> None:
    """Accelerate takes a call of `step` to mean that nothing overflowed, and then advances its schedulers."""
    step: Any = vars(guard).get("step")
    # An optimizer that unscales by itself hides its overflows from Accelerate without a guard too.
    if getattr(step, "__name__", "") == "patched_step" and not unscales_itself(inner):
        inspect.getclosurevars(step).nonlocals["accelerated_optimizer"]._accelerate_step_called = False


def scaling_in(scaler: GradScaler, optimizer: Optimizer) -> Scaling:
    """For a scaler that was given the optimizer itself, once it has looked at the gradients."""
    flags = list(scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"].values())
    if (scale := scaler._scale) is None or not flags:
        return NO_SCALER
    return Scaling(None, sum(flag.to(scale.device) for flag in flags), scale, flags, scaler)
