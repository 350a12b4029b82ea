"""Which replays to run, and what their outcomes mean."""

from __future__ import annotations

import logging
from collections.abc import Callable

from torch import Tensor, nn

from gradsan.diagnose.origin import report
from gradsan.diagnose.origin.causes import REPLAYS, diagnose, diagnose_untraced, intermittent
from gradsan.diagnose.origin.replay import Check, Step, fails, replay, run_unobserved
from gradsan.diagnose.origin.result import Origin
from gradsan.diagnose.origin.rng import RngState
from gradsan.diagnose.origin.state import healed_state
from gradsan.diagnose.origin.steps import check_arguments, steps_to_try
from gradsan.diagnose.origin.trace import Trace, trace
from gradsan.diagnose.origin.tracer import Finding
from gradsan.diagnose.origin.undo import Attributes

logger = logging.getLogger("gradsan")


def search(loss_fn: Callable[[], Tensor], model: nn.Module, rng: RngState | None) -> Origin:
    if not callable(loss_fn):
        raise TypeError(
            f"loss_fn must be a function that computes the loss, not {type(loss_fn).__name__}: "
            "pass, for example, lambda: criterion(model(x), y)"
        )
    check_arguments(model, rng)
    steps = steps_to_try(loss_fn, model, rng)
    with Attributes(model):
        outcome = _explain_any(steps)
    if isinstance(outcome, Trace):
        if outcome.before_error:
            source = report.describe_source(outcome.before_error)
            logger.warning("loss_fn raised. The last non-finite value before that:\n%s", source)
        assert outcome.error
        raise outcome.error
    if outcome.found:
        with healed_state(model) as broken:
            if broken and isinstance(healed := _explain_any(steps), Origin) and healed.found:
                return report.with_broken_state(healed, broken)
    return outcome


def _explain_any(steps: list[Step]) -> Origin | Trace:
    """The first origin that is found. A `Trace` stands for the error that it holds."""
    outcomes = []
    for step in steps:
        outcomes.append(outcome := _explain(step))
        if isinstance(outcome, Origin) and outcome.found:
            return outcome
    # With no NaN behind it, an error under no_grad says only that loss_fn needs gradients.
    return next((raised for raised in outcomes if isinstance(raised, Trace) and raised.before_error), outcome)


def _explain(step: Step) -> Origin | Trace:
    """Tracing comes first, since it learns what must be put back after a run that nothing watches."""
    for done in range(1, REPLAYS + 1):
        traced = trace(step)
        if traced.error:
            return traced
        if traced.finding:
            return _confirm(step, traced.finding, done)
    try:
        # TorchScript only takes measurements in its first run, and optimises from the second.
        reached = run_unobserved(step) or run_unobserved(step)
    except Exception as error:
        return report.describe_raised_as_given(error)
    if reached:
        return report.describe_untraced(reached, diagnose_untraced(step, traced.tracer.random_devices))
    return report.describe_finite(step, had_gradients=traced.tracer.saw_gradients)


def _confirm(step: Step, finding: Finding, done: int) -> Origin:
    """The last of `done` replays has failed. The rest run as the caller's code does."""
    if not finding.followed:
        evidence = "it failed once, and this is the first output that was finite in the next replay"
        return report.describe(finding, intermittent(evidence))
    failures = 1 + sum(fails(step) for _ in range(done, REPLAYS))
    if failures == REPLAYS:
        return report.describe(finding, diagnose(step, finding.source))
    if failures == done == 1 and all(replay(step, Check()) for _ in range(1, REPLAYS)):
        return report.describe_eager_only(finding.source)
    return report.describe(finding, intermittent(f"{failures} of {REPLAYS} identical replays failed"))
