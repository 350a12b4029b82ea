"""A traced replay, repeated where a GPU's scans were read too late to follow a value."""

from __future__ import annotations

import sys
from collections.abc import Container
from typing import NamedTuple

from gradsan.diagnose.origin.replay import Step, replay
from gradsan.diagnose.origin.sources import Source
from gradsan.diagnose.origin.tracer import Finding, Tracer

_EVERY_OPERATION = range(sys.maxsize)


class Trace(NamedTuple):
    tracer: Tracer
    finding: Finding | None = None
    error: Exception | None = None  # what `loss_fn` raised
    before_error: Source | None = None  # torch.distributions, for one, refuses a NaN before any loss exists

    @property
    def failed(self) -> bool:
        return bool(self.finding or self.error)


def trace(step: Step) -> Trace:
    """On a GPU, a healthy step is waited for once.

    One that fails runs again, with a wait at each operation that was non-finite. If others are
    non-finite that time, it runs once more, with a wait at every operation.
    """
    traced = _attempt(step, ())
    for wait_at in (traced.tracer.scans.nonfinite_at, _EVERY_OPERATION):
        if not (traced.failed and traced.tracer.scans.missed):
            break
        earlier, traced = traced, _attempt(step, wait_at)
        if earlier.finding and not traced.failed:
            # There is no following the value now. What is non-finite in a healthy replay too is harmless.
            missed, harmless = earlier.tracer.scans.missed, traced.tracer.scans.nonfinite_at
            first = missed[min(missed.keys() - harmless or missed)]
            return Trace(traced.tracer, Finding(first, earlier.finding.reached, followed=False))
    return traced


def _attempt(step: Step, wait_at: Container[int]) -> Trace:
    tracer = Tracer(step.model, wait_at)
    try:
        return Trace(tracer, replay(step, tracer))
    except Exception as error:
        return Trace(tracer, error=error, before_error=tracer.latest())
