"""From a caller's arguments to the steps to replay."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor, nn

from gradsan.diagnose.origin.ranks import refuse_split
from gradsan.diagnose.origin.replay import Step
from gradsan.diagnose.origin.rng import RngState, rng_state


def steps_to_try(loss_fn: Callable[[], Tensor], model: nn.Module, rng: RngState | None) -> list[Step]:
    """The step in the caller's grad mode and, if that has no backward pass, again with one."""
    training = Step(loss_fn, model, rng or rng_state(), has_own_rng=rng is not None)
    grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    if grad and not inference:
        return [training]
    return [dataclasses.replace(training, grad=grad, inference=inference), training]


def check_arguments(model: object, rng: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if rng is not None and not isinstance(rng, RngState):
        raise TypeError(f"rng must come from gradsan.rng_state(), and this is a {type(rng).__name__}")
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError(
            "model has lazy weights, which a replay would initialise: run one forward pass first"
        )
    refuse_split(model)
