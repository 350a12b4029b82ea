"""Which replays to run, and what their outcomes mean."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from gradsan.diagnose.origin.calls import Call
from gradsan.diagnose.origin.ranks import refuse_split
from gradsan.diagnose.origin.replay import Ends, replay
from gradsan.diagnose.origin.report import describe, describe_finite, describe_source
from gradsan.diagnose.origin.result import Cause, Origin
from gradsan.diagnose.origin.rng import RngState, rng_state
from gradsan.diagnose.origin.shadow import Shadow, generic_kernels
from gradsan.diagnose.origin.sources import Source
from gradsan.diagnose.origin.tracer import Finding, Tracer
from gradsan.diagnose.origin.undo import Attributes, Containers
from gradsan.ops import scan

logger = logging.getLogger("gradsan")

REPLAYS = 3  # identical ones, to catch a fault that comes and goes


def search(loss_fn: Callable[[], Tensor], model: nn.Module, rng: RngState | None) -> Origin:
    _check_arguments(loss_fn, model, rng)
    start = rng or rng_state()
    attributes, containers = Attributes(model), Containers(model)
    try:
        for done in range(1, REPLAYS + 1):
            tracer = Tracer(model)
            if finding := _trace(loss_fn, model, start, tracer):
                failures = 1 + sum(replay(loss_fn, model, start, _Check()) for _ in range(done, REPLAYS))
                if failures < REPLAYS:
                    return describe(
                        finding, "intermittent", f"{failures} of {REPLAYS} identical replays failed"
                    )
                return describe(finding, *_cause(finding.source, loss_fn, model, start))
        return describe_finite(REPLAYS, had_rng=rng is not None, had_gradients=tracer.saw_gradients)
    finally:
        attributes.restore()
        containers.restore()


def _trace(loss_fn: Callable[[], Tensor], model: nn.Module, rng: RngState, tracer: Tracer) -> Finding | None:
    try:
        return replay(loss_fn, model, rng, tracer)
    except Exception:
        # torch.distributions, for one, refuses a NaN before any loss exists.
        if source := tracer.latest():
            logger.warning(
                "loss_fn raised. The last non-finite value before that:\n%s", describe_source(source)
            )
        raise


class _Check:
    """Tells only whether a replay fails, which is all that is left to learn once one has been traced."""

    def run(self, call: Call) -> Any:
        return call.run()

    def judge(self, ends: Ends) -> bool:
        return not scan([end for _, end in ends]).finite


def _cause(
    source: Source, loss_fn: Callable[[], Tensor], model: nn.Module, rng: RngState
) -> tuple[Cause | None, str]:
    """The cause, and the evidence for it."""

    def still_fails(float64: bool) -> bool | None:
        try:
            with generic_kernels():
                return replay(loss_fn, model, rng, Shadow(float64=float64))
        except Exception:  # out of memory, most likely; the origin is still worth having
            return None

    if source.phase in ("input", "weights"):
        return "data", "the value was there before the step began"
    if source.unseen:
        return None, "code outside torch cannot be replayed in float64"
    device = source.output.device
    if device.type != "cpu" and still_fails(float64=False) is False:
        return "device", f"it fails on {device}, and not on the CPU in the same dtype"
    in_float64 = still_fails(float64=True)
    if in_float64 is None:
        return None, "the step could not be replayed in float64"
    return ("math", "it fails in float64 too") if in_float64 else ("precision", "it does not fail in float64")


def _check_arguments(loss_fn: object, model: object, rng: object) -> None:
    if not callable(loss_fn):
        raise TypeError(
            f"loss_fn must be a function that computes the loss, not {type(loss_fn).__name__}: "
            "pass, for example, lambda: criterion(model(x), y)"
        )
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if rng is not None and not isinstance(rng, RngState):
        raise TypeError(f"rng must come from gradsan.rng_state(), and this is a {type(rng).__name__}")
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError(
            "model has lazy weights, which a replay would initialise: run one forward pass first"
        )
    refuse_split(model)
