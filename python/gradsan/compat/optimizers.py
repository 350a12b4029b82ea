"""What optimizers, and the wrappers round them, do not say in public."""

import inspect
import os
import sys
import traceback
from collections.abc import Iterable

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_pre_hooks

_DEEPSPEED_MODULES = ("deepspeed.runtime", "accelerate.utils.deepspeed")
_STEP_IN_BACKWARD = ("LayerWiseDummyOptimizer", "Lomo", "AdaLomo")
# Copying or unpickling one of these drops the flag by which it says that it obeys `found_inf`.
_FUSED = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad)


def has_step_hooks(optimizers: Iterable[Optimizer]) -> bool:
    for optimizer in optimizers:
        attributes = vars(optimizer)  # a wrapper that never ran Optimizer.__init__ lacks these
        if attributes.get("_optimizer_step_pre_hooks") or attributes.get("_optimizer_step_post_hooks"):
            return True
    return False


def mark_stepped(optimizer: Optimizer) -> None:
    """Or a scheduler would warn that it was stepped before its optimizer."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def unscales_itself(optimizer: Optimizer) -> bool:
    """Whether GradScaler leaves the unscaling and the skipping to it."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def can_skip_on_device(optimizer: Optimizer) -> bool:
    obeys = isinstance(optimizer, _FUSED) or unscales_itself(optimizer)
    return obeys and all(group.get("fused") for group in optimizer.param_groups)


def divides_unobserved(optimizer: Optimizer) -> bool:
    """Whether it divides the gradients by its `grad_scale` before any other code can read them.

    Its kernel writes the quotients back, so a hook that runs after the step sees true gradients.
    """
    attributes = vars(optimizer)
    step = attributes.get("step")
    return (
        type(optimizer) in _FUSED
        and can_skip_on_device(optimizer)
        and not (attributes.get("_optimizer_step_pre_hooks") or _global_optimizer_pre_hooks)
        # A scheduler's patch only counts the calls. One that wraps it has copied its mark.
        and (
            step is None
            or (hasattr(step, "_wrapped_by_lr_sched") and step.__wrapped__ is type(optimizer).step)
        )
    )


def is_of_deepspeed(optimizer: object) -> bool:
    of_deepspeed = any(kind.__module__.startswith(_DEEPSPEED_MODULES) for kind in type(optimizer).__mro__)
    return of_deepspeed or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true"


def is_prepared_by_accelerate(optimizer: object) -> bool:
    return any(kind.__name__ == "AcceleratedOptimizer" for kind in type(optimizer).__mro__)


def hides_grad_scaler(optimizer: Optimizer) -> bool:
    """Whether its `step` calls a GradScaler's, as the wrappers of Fabric and Lightning do."""
    strategy = vars(optimizer).get("_strategy")
    plugins = (getattr(strategy, name, None) for name in ("precision", "precision_plugin"))
    held = (*vars(optimizer).values(), *(getattr(plugin, "scaler", None) for plugin in plugins))
    return any(isinstance(each, torch.amp.GradScaler) and each.is_enabled() for each in held)


def steps_in_backward(optimizer: Optimizer) -> bool:
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return (
        any(kind.__name__ in _STEP_IN_BACKWARD for kind in type(optimizer).__mro__)
        or getattr(optimizer, "_overlap_with_ddp", False)  # a ZeroRedundancyOptimizer
        or any(hasattr(parameter, "_in_backward_optimizers") for parameter in parameters)
    )


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def is_making_state(optimizers: Iterable[Optimizer]) -> bool:
    """Whether this is the step with which torch.distributed.checkpoint fills an empty optimizer.

    A warm-up may start with zero gradients and a zero rate too, so only the caller's frame can tell.
    """
    rates = (group.get("lr") for optimizer in optimizers for group in optimizer.param_groups)
    if any(isinstance(rate, float) and rate for rate in rates):
        return False
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_name == "_init_optim_state" for frame, _ in frames)
