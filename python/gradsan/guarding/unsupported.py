"""Setups that the guard cannot protect, each refused with its reason."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.optim import Optimizer

from gradsan.compat import optimizers as compat

_BY_HAND = "Check each step yourself, with gradsan.scan(gradsan.grads(model)).finite"


def check_optimizers(optimizers: Sequence[object]) -> None:
    """Refuse what the guard could not keep its promises for."""
    if not optimizers:
        raise ValueError("guard() needs at least one optimizer")
    if len(set(map(id, optimizers))) < len(optimizers):
        raise ValueError("the list holds the same optimizer twice")
    for optimizer in optimizers:
        if reason := _objection(optimizer):
            raise ValueError(f"cannot guard {type(optimizer).__name__}: {reason}")


def _objection(optimizer: object) -> str | None:
    if compat.is_of_deepspeed(optimizer):
        return "DeepSpeed keeps the gradients in its own buffers and steps them itself"
    if not isinstance(optimizer, Optimizer):
        return (
            f"it is not a torch.optim.Optimizer. {_BY_HAND}. "
            "If it wraps a torch optimizer, guard that one first"
        )
    if hasattr(optimizer, "guard_state_dict"):
        return "it is guarded already"
    if compat.is_prepared_by_accelerate(optimizer):
        return "Accelerate has wrapped it and would hide steps; call guard() before accelerator.prepare()"
    if compat.hides_grad_scaler(optimizer):
        return (
            "its step() runs a GradScaler, so the guard would see gradients that are still scaled. Call "
            "guard() before fabric.setup() or any other wrapping; under Lightning's Trainer use GuardCallback"
        )
    if compat.steps_in_backward(optimizer):
        return "it updates the weights during the backward pass, before the guard sees a gradient"
    if compat.needs_closure(optimizer):
        return "it moves the weights between calls of its closure, so a bad step could not be left out whole"
    if hasattr(optimizer, "first_step") and hasattr(optimizer, "second_step"):  # sharpness-aware minimisation
        return f"it moves the weights in first_step() and second_step(), past the guard. {_BY_HAND}"
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return "with differentiable=True, autograd would not see the guard's changes to the gradients"
    return None


def answer_once(loss: Any, optimizer: Optimizer) -> Callable[[], Any]:
    """A closure for the inner optimizer, which may want the loss of the pass that was checked.

    Only by calling it does an optimizer show that it wants another pass.
    """
    answers = [loss]
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    witness = next((parameter for parameter in parameters if parameter.grad is not None), None)

    def closure() -> Any:
        if not answers:
            raise ValueError("cannot guard an optimizer that calls its closure more than once in a step")
        if witness is not None and witness.grad is None and all(later.grad is None for later in parameters):
            raise ValueError(
                "cannot guard an optimizer that drops the gradients to get new ones from its closure"
            )
        return answers.pop()

    return closure
