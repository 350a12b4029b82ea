"""The guard's side of torch.amp.GradScaler.

The scaler hands an optimizer that sets `_step_supports_amp_scaling` two tensors, as attributes, and then
calls `step` even after an overflow. Fused optimizers take the same two.
"""

import inspect
from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp.grad_scaler import OptState
from torch.optim import Optimizer

from gradsan.compat.wrappers import instances

ATTRIBUTES = ("grad_scale", "found_inf")
_HELD = "_from_scaler"


class Scaling(NamedTuple):
    grad_scale: Tensor | float | None  # None without a scaler, or after unscale_
    found_inf: Tensor | float | None  # None without a scaler


UNSCALED = Scaling(None, None)


def runs_scaler(frame: FrameType) -> bool:
    """Tells the scaler's attributes from the same ones set by a user, which are meant to stay."""
    return frame.f_globals.get("__name__") == torch.amp.GradScaler.__module__


def refuse_unscaling_twice(frame: FrameType, optimizers: Iterable[Optimizer]) -> None:
    """The scaler in this frame takes the guard and the optimizers inside it to have different gradients."""
    states = getattr(frame.f_locals.get("self"), "_per_optimizer_states", {})
    for optimizer in optimizers:
        if id(optimizer) in states and states[id(optimizer)]["stage"] is OptState.UNSCALED:
            raise ValueError(
                "scaler.unscale_ was given the inner optimizer and scaler.step the guard, which would "
                "unscale the gradients twice. Give both the guard."
            )


def hold(guard: Optimizer, name: str, value: Any) -> None:
    """Keep what the scaler sets out of its sight: it multiplies its scale by any that Ctrl-C left behind."""
    vars(guard).setdefault(_HELD, {})[name] = value


def drop_held(guard: Optimizer) -> None:
    vars(guard).pop(_HELD, None)


def scaling_of(guard: Optimizer) -> Scaling:
    attributes = vars(guard)
    if _HELD in attributes:
        attributes = attributes | attributes[_HELD]
    if "found_inf" not in attributes:
        return UNSCALED
    return Scaling(attributes.get("grad_scale"), attributes["found_inf"])


def forget_scaling(optimizer: Optimizer) -> None:
    """Left behind, a scale would be applied again by the next step."""
    for name in ATTRIBUTES:
        vars(optimizer).pop(name, None)


def report_overflow(scaling: Scaling) -> None:
    """Another rank has overflowed. The scaler must hear of it, or the ranks' scales would drift apart.

    Even ShardedGradScaler looks at this rank alone for an optimizer that unscales by itself. Neither hands
    over a way back to itself, so the scaler is looked up.
    """
    if not isinstance(scaling.found_inf, Tensor):
        return
    stepping = [id(o) for o in instances(Optimizer) if scaling_of(o).found_inf is scaling.found_inf]
    for scaler in instances(torch.amp.GradScaler):
        states = vars(scaler).get("_per_optimizer_states", {})
        for key in filter(states.__contains__, stepping):
            for found_inf in states[key]["found_inf_per_device"].values():
                found_inf.fill_(1)


def tell_accelerate(guard: Optimizer, inner: Optimizer) -> None:
    """Accelerate takes a call of `step` to mean that nothing overflowed, and then advances its schedulers."""
    step = vars(guard).get("step")
    hides_overflows = getattr(inner, "_step_supports_amp_scaling", False)  # from Accelerate, unguarded too
    if getattr(step, "__name__", "") == "patched_step" and not hides_overflows:
        inspect.getclosurevars(step).nonlocals["accelerated_optimizer"]._accelerate_step_called = False  # type: ignore[arg-type]


def refuse_float16(parameters: Iterable[Tensor]) -> None:
    """As GradScaler does: unscaled in float16, small gradients would vanish."""
    if any(parameter.dtype is torch.float16 and parameter.grad is not None for parameter in parameters):
        raise ValueError(
            "Attempting to unscale FP16 gradients. Keep the weights in float32 and use torch.autocast."
        )
