"""`guard()`, whose signature holds the default of every option."""

import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from torch import nn
from torch.optim import Optimizer

from gradsan.guarding.optimizer import Guard, JointGuard
from gradsan.guarding.options import Limit, Options, Policy
from gradsan.guarding.report import bypass
from gradsan.guarding.step import StepRunner
from gradsan.guarding.unsupported import check_optimizers


def guard(
    optimizer: Optimizer | Sequence[Optimizer],
    model: nn.Module | None = None,
    *,
    on_nonfinite: Policy = "skip",
    max_norm: Limit = None,
    skip_norm: Limit = None,
    patience: int | None = 10,
    check_weights_every: int | None = 100,
    incident_dir: str | os.PathLike[str] | None = None,
    process_group: Any = None,
    wait: bool = True,
    rollback: bool = False,
    name: str | None = None,
) -> Guard:
    """Wrap an optimizer so that a bad step leaves no trace, and a dying run stops with its cause.

    Args:
        optimizer: An optimizer, or a list of them to step all or none on their joint norm.
        model: Gives tensors their names, and has its buffers protected. By default the guard looks for
            the modules that hold the optimizer's parameters.
        on_nonfinite: "skip" the step, "zero" the bad values and take it, or "raise" at the first bad step.
        max_norm: Clip the global norm to this number, or to a learned limit ("auto").
        skip_norm: Skip a step whose norm is above this number, or above a learned limit ("auto"). With
            neither limit, a norm far above all recent ones is skipped.
        patience: So many bad steps in a row raise NonFiniteError. None: never.
        check_weights_every: How often weights and optimizer state are scanned. None: only when in doubt.
        incident_dir: Where incident files go.
        process_group: Ranks that hold other parts of the model, such as pipeline stages, where the
            parameters do not show it. DDP, FSDP and DTensors need none.
        wait: False never waits for the GPU, and reports late. It needs a fused optimizer.
        rollback: Keep good states in host memory, and return to one when the weights break or the first
            watched loss term diverges. After a divergence the learning rate is held lower.
        name: Leads every message. By default the guards of one process are numbered.

    Raises:
        ValueError: For a bad option, or a setup that the guard cannot protect.
    """
    options = Options(
        on_nonfinite, max_norm, skip_norm, patience, check_weights_every, incident_dir, wait, rollback, name
    )
    if not isinstance(model, nn.Module | None):
        raise ValueError(f"model must be a torch.nn.Module (a ModuleList holds several), not {type(model)}")
    joint = isinstance(optimizer, list | tuple)
    optimizers: list[Any] = list(optimizer) if joint else [optimizer]  # type: ignore[arg-type]
    check_optimizers(optimizers)
    runner = StepRunner(optimizers, model, options, process_group)
    runner.start()
    bypass.watch_for_steps(optimizers, runner.log)
    return JointGuard(optimizers, runner) if joint else Guard(optimizer, runner)


def checked_options(given: Mapping[str, Any]) -> Options:
    """For those who make their guards later, and refuse a bad option now."""
    arguments = inspect.signature(guard).bind(None, None, **given)
    arguments.apply_defaults()
    return Options(**{field.name: arguments.arguments[field.name] for field in fields(Options)})
