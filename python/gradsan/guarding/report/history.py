"""The latest steps of a run, for its incidents."""

from collections import deque
from collections.abc import Iterable

from gradsan import _native
from gradsan.diagnose.incident import PastStep
from gradsan.guarding.findings import Findings

HISTORY_STEPS = 256


class History:
    def __init__(self) -> None:
        self._verdicts: deque[_native.Verdict] = deque(maxlen=HISTORY_STEPS)

    def add(self, findings: Findings) -> None:
        self._verdicts.append(findings.verdict)

    def past_steps(self) -> list[PastStep]:
        return [
            PastStep(past.step, past.norm, past.skipped, past.max_norm or None, past.skip_norm or None)
            for past in self._verdicts
        ]

    def extend(self, steps: Iterable[PastStep]) -> None:
        for past in steps:
            verdict = _native.Verdict()
            verdict.counts.steps, verdict.norm, verdict.skipped = past.step, past.norm, past.skipped
            verdict.max_norm, verdict.skip_norm = past.max_norm or 0.0, past.skip_norm or 0.0
            self._verdicts.append(verdict)
