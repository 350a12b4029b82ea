"""Warnings about a run that has stopped learning, though every number in it is finite.

Each is given once, and again only after its condition has ended.
"""

from collections import deque

from gradsan import _native
from gradsan.guarding.findings import Findings
from gradsan.guarding.options import Options
from gradsan.guarding.recovery.divergence import Divergence
from gradsan.guarding.report import messages
from gradsan.guarding.report.log import GuardLog

ZERO_STEPS = 10
CONVERGED = 1e-6  # of the highest norm: gradients that fade this far before they vanish have found a minimum
FIRST_STEP_FOLLOWERS, FIRST_STEP_MARGIN = 10, 100
LIMIT_STEPS, LIMIT_RISE = 48, 20  # a learned clip follows a new level within its window of 32 steps


class Alarms:
    def __init__(self, options: Options, log: GuardLog) -> None:
        self._log = log
        self._zero_steps, self._last_norm, self._highest_norm = 0, 0.0, 0.0
        self._first_norms: list[float] | None = []
        self._limits: deque[float] | None = deque(maxlen=LIMIT_STEPS) if options.max_norm == "auto" else None
        self._loss = None if options.rollback else Divergence()  # a rollback speaks of a climb itself
        self._has_climbed = False
        self._negative_at: int | None = None
        self._steps = 0

    def _warn(self, step: int, message: str) -> None:
        if self._log.leads:
            self._log.warn(f"step {step}: {message}")

    def negative_rate(self, group: int, rate: float) -> None:
        is_new, self._negative_at = self._negative_at not in (self._steps, self._steps - 1), self._steps
        if is_new and self._log.leads:
            self._log.warn(messages.negative_rate(group, rate))

    def hear(self, findings: Findings) -> None:
        """Of each step, in order."""
        verdict = findings.verdict
        self._steps += 1
        if verdict.skipped:
            return
        norm = verdict.norm
        if norm:
            self._zero_steps, self._last_norm = 0, norm
            if norm > self._highest_norm:
                self._highest_norm = norm
        else:
            self._count_zero_step(verdict)
        if self._first_norms is not None and norm:
            self._follow_first_step(verdict, self._first_norms)
        if self._limits is not None:
            self._follow_limit(verdict, self._limits)
        if (
            findings.terms
            and self._loss is not None
            and self._loss.add(verdict.step, verdict.loss, findings.lr)
        ):
            self._follow_loss(findings, self._loss)

    def _follow_loss(self, findings: Findings, loss: Divergence) -> None:
        margin = max(4 * loss.spread, loss.progress / 2, abs(loss.best) / 10)
        if self._has_climbed:
            self._has_climbed = loss.level > loss.best + margin / 2 or loss.is_suspect()
        # A warning costs less than a rollback, so a rise that is beyond doubt need not last as long.
        elif (loss.lower_quartile > loss.best + margin and loss.is_settled) or loss.has_diverged():
            self._has_climbed = True
            climb = messages.loss_climbed(
                next(iter(findings.terms)), loss.level, loss.best, *loss.climb_began
            )
            self._warn(findings.verdict.step, f"{climb} {messages.AFTER_CLIMB}")

    def _count_zero_step(self, verdict: _native.Verdict) -> None:
        self._zero_steps += 1
        has_converged = self._last_norm < CONVERGED * self._highest_norm and not 0 < verdict.loss_scale < 1
        if self._zero_steps == ZERO_STEPS and not has_converged:
            self._warn(verdict.step, messages.zero_gradients(ZERO_STEPS, verdict.loss_scale))

    def _follow_first_step(self, verdict: _native.Verdict, norms: list[float]) -> None:
        """No limit can be known for the first update, so a spike there is seen only afterwards."""
        counts = verdict.counts
        if not norms and (
            verdict.clipped or counts.steps - counts.skipped - counts.overflows > 1 + self._steps
        ):
            self._first_norms = None  # it did no harm, or the run was resumed
            return
        norms.append(verdict.norm)
        if len(norms) > FIRST_STEP_FOLLOWERS:
            self._first_norms = None
            if norms[0] > FIRST_STEP_MARGIN * max(norms[1:]):
                self._warn(verdict.step, messages.first_step(norms[0], max(norms[1:]), FIRST_STEP_FOLLOWERS))

    def _follow_limit(self, verdict: _native.Verdict, limits: deque[float]) -> None:
        if verdict.rise:  # the step's own warning has said so
            limits.clear()
        if (limit := verdict.max_norm) and limits and limit > LIMIT_RISE * limits[0]:
            self._warn(verdict.step, messages.clip_limit_rose(limit, limit / limits[0]))
            limits.clear()
        if limit:
            limits.append(limit)
