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
    """Wrap an optimizer so that bad steps are skipped, and a dying run stops with its cause.

    Use the result in place of the optimizer. With the default options, a healthy run is bit for bit the same
    as without the guard. Warnings go to the `gradsan` logger. `help(gradsan.Guard)` describes what happens to
    buffers and under a GradScaler, and `help(gradsan.distributed)` what happens on several ranks.

    Args:
        optimizer: An optimizer, or a list of optimizers that step or skip together on their joint norm. For
            a list, the guard's `inner` and `state_dict()` are lists too, and its `state` is read-only.
        model: Gives the tensors their names, and has its buffers protected and its other weights checked.
            By default the guard looks for the modules that hold the optimizer's parameters.
        on_nonfinite: What to do about NaN or Inf in a gradient. "skip" skips the step. "zero" replaces the
            bad values with 0 and steps, unless nothing is left or a watched loss is non-finite too. "raise"
            raises NonFiniteError at the first bad step.
        max_norm: Clip the gradient norm to this number, or to a learned limit with "auto".
        skip_norm: Skip a step whose norm is above this number, or above a learned limit with "auto".
        patience: Raise NonFiniteError after this many bad steps in a row, or when over half of the last
            10 * patience steps were bad. None turns both off. Broken weights raise even then.
        check_weights_every: Steps between checks of the weights and the optimizer's state. They are also
            checked around the first update, after a load and at each skipped step. None leaves only those.
        incident_dir: A folder for incident files. Each guard keeps its first ten and its latest ten, and
            runs and ranks can share the folder. If it cannot be written, training goes on after a warning.
        process_group: Ranks that hold other parts of the model, such as pipeline stages, where the
            parameters do not show it. DDP, FSDP and DTensors need none.
        wait: False lets the GPU decide each step, so that the host need not synchronize with it.
        rollback: Keep good states in host memory, and return to one when the weights break, patience runs
            out or the first watched loss term diverges. After a divergence the learning rate is capped.
        name: Starts every message, and is stored in incidents. By default, guards that work side by side
            are numbered.

    Returns:
        A `Guard`, which is a `torch.optim.Optimizer`.

    Raises:
        ValueError: For a bad option, or a setup that the guard cannot protect, such as LBFGS or DeepSpeed.

    Spikes:
        With neither `max_norm` nor `skip_norm`, a step is skipped if its norm is above both 30 times the
        highest of the last 200 steps and 3 times the third highest of the run. The factor of 30 starts at
        300, and comes down over the first ten steps. A value whose square overflows float32 (float64 if a
        gradient has that dtype) is a spike too. A number for either option replaces this rule.

        "auto" learns from the last 32 accepted norms. Their spread is the upper quartile over the lower.
        `max_norm="auto"` clips at the median times the spread squared, with that factor kept between 1.5
        and 8. `skip_norm="auto"` skips above the median times 8 times the spread, with that factor at most
        12. During the first 32 steps the default rule skips, and `max_norm="auto"` uses the factor 8.

        A lasting rise is accepted as the new level, with a warning: at the seventh spike in a row, at the
        last step that `patience` allows, or once about one step in five is a spike. Under the default rule,
        spikes that keep coming at more than about one step in thirty, as those of a second task may, are
        clipped to the size of the other steps instead of being skipped.

    Rollback:
        The guard keeps up to three states, and takes one every 10 steps at first and every 100 later. If
        three would not fit in host memory, the first step raises a ValueError. A state is copied from a GPU
        on a side stream, for which only the next update waits. So a change that you make to the weights just
        after `step()` may end up in that state.

    With `wait=False`:
        It needs Adam, AdamW, SGD or Adagrad with `fused=True`, on one CUDA device or on the CPU. It does not
        support closures, or buffers that are reassigned. A step takes three kernel launches, and two more
        for each further gradient dtype or each further 384 tensors. The kernels are checked against known
        answers at first use. If they fail, there is a warning and every step waits.

        - Warnings and errors come from a later `step()`, at most 100 steps late. Reading `last` or `counts`
          waits for the GPU, and delivers them at once.
        - Some steps still wait: the first, the first after a load or a change to the model or the groups,
          each parameter's first update, and those in which rollback takes or restores a state.
        - On a skipped step the inner optimizer's `step` and its hooks still run, and change no weight.
        - Once NonFiniteError has been raised, every step raises it until a checkpoint is loaded.
        - A buffer over 1 MiB has its copy on the device, and only its NaN values are replaced.
        - The step can be captured in a CUDA graph, but not with `rollback=True`. Warnings, errors and checks
          of the weights then come only when `last` or `counts` is read. Between two reads, the device keeps
          the evidence of the last 64 bad steps.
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
