"""Setups that the guard cannot protect."""

import inspect
import os
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

_DEEPSPEED_MODULES = ("deepspeed.runtime", "accelerate.utils.deepspeed")
_STEP_IN_BACKWARD = ("LayerWiseDummyOptimizer", "Lomo", "AdaLomo")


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
    kinds = type(optimizer).__mro__
    of_deepspeed = any(kind.__module__.startswith(_DEEPSPEED_MODULES) for kind in kinds)
    if of_deepspeed or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        return "DeepSpeed keeps the gradients in its own buffers and steps them itself"
    if not isinstance(optimizer, Optimizer):
        return "it is not a torch.optim.Optimizer"
    if any(kind.__name__ == "AcceleratedOptimizer" for kind in kinds):
        return "Accelerate has wrapped it and would hide steps; call guard() before accelerator.prepare()"
    if hasattr(optimizer, "guard_state_dict"):
        return "it is guarded already"
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    if (
        any(kind.__name__ in _STEP_IN_BACKWARD for kind in kinds)
        or getattr(optimizer, "_overlap_with_ddp", False)  # a ZeroRedundancyOptimizer
        or any(hasattr(parameter, "_in_backward_optimizers") for parameter in parameters)
    ):
        return "it updates the weights during the backward pass, before the guard sees a gradient"
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        return "it moves the weights between calls of its closure, so a bad step could not be left out whole"
    if hasattr(optimizer, "first_step") and hasattr(optimizer, "second_step"):  # sharpness-aware minimisation
        return "it moves the weights in first_step() and second_step(), which the guard does not see"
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


def seems_unrelated(model: nn.Module, parameters: Sequence[Tensor]) -> bool:
    """Whether the optimizer's parameters seem to be those of another model. Ask after a backward pass.

    Sharing none is right for master copies, for an input or a prompt, and before the model's group is added.
    """
    weights = list(model.parameters())
    trained = [parameter for parameter in parameters if isinstance(parameter, nn.Parameter)]
    if not (weights and trained) or not set(weights).isdisjoint(parameters):
        return False
    if any(map(nn.parameter.is_lazy, weights)):
        return True  # it has never run
    if _forms(weights) == _forms(trained):
        return True  # a twin, such as a moving average or the model from before a restart
    trainable = [weight for weight in weights if weight.requires_grad]
    # A model that has master copies may have handed its gradients over already.
    has_masters = any(weight.element_size() < trained[0].element_size() for weight in trainable)
    return bool(trainable) and not has_masters and all(weight.grad is None for weight in trainable)


def _forms(tensors: Sequence[Tensor]) -> Counter[object]:
    return Counter((t.shape, t.dtype, t.device) for t in tensors if not nn.parameter.is_lazy(t))
