"""Where a step is decided. The rules are in csrc/guard/verdict.h, and both judges run that source."""

import math
from collections.abc import Iterable, Iterator
from typing import Protocol

import torch

from gradsan import _native
from gradsan._native import Batch
from gradsan.compat.optimizers import has_step_hooks
from gradsan.guarding.findings import Findings
from gradsan.guarding.fused import FusedHandover
from gradsan.guarding.ranks import Ranks
from gradsan.guarding.report.held import HeldReports
from gradsan.guarding.state.model_state import ModelState
from gradsan.ops import scale
from gradsan.stats import Stats


class Judge(Protocol):
    def scan_buffers(self) -> Stats: ...

    def decide(self, gradients: Batch, findings: Findings) -> bool:
        """Unscales, clips or clears the gradients. Returns whether to call the optimizers."""

    def commit(self, findings: Findings) -> Iterable[Findings]:
        """Saves or restores the buffers, and checks the weights. Gives the steps that can be reported now."""


class HostJudge:
    """Waits for the scan, so it can do what a device cannot: follow any change."""

    def __init__(self, record: _native.GuardRecord, state: ModelState, ranks: Ranks) -> None:
        self.record, self._state, self.ranks = record, state, ranks
        self.fused = FusedHandover(state.tensors, ranks, clips=record.max_norm != _native.NO_LIMIT)
        self.held = HeldReports()

    def scan_buffers(self) -> Stats:
        return self._state.buffers.scan()

    def decide(self, gradients: Batch, findings: Findings) -> bool:
        self.fused.take_back()
        findings.fetch()
        totals = self.totals(gradients, findings)
        self.ranks.agree(totals, findings)
        if findings.dropped:
            count_dropped(totals, findings, self.record.policy)
        findings.verdict = verdict = _native.judge(self.record, totals)

        if (factor := verdict.factor) != 1:
            divisor = _native.divisor_for(verdict, totals.grad_scale)
            if divisor and self.fused.can_divide(gradients, findings.scaling):
                self.fused.give_divisor(divisor, gradients)
            else:
                scale(gradients, factor)
        if findings.scaling.backs_off and (totals.overflow or findings.dropped):
            # The scaler has not seen the passes that were taken back, nor the other ranks: even
            # ShardedGradScaler leaves those to an optimizer that unscales by itself.
            for flag in findings.scaling.backs_off:
                flag.fill_(verdict.lowers_scale)
        if not verdict.skipped:
            return True
        # Rows of a sparse gradient that stay listed would count as touched, zero or not.
        for parameter in self._state.tensors.parameters:
            if parameter.grad is not None and parameter.grad.layout is not torch.strided:
                parameter.grad = None
        return False

    def totals(self, gradients: Batch, findings: Findings) -> _native.Totals:
        """Of this rank. `totals_of` in csrc/guard/deferred.h reads the same from a device's memory."""
        scaling, ledger = findings.scaling, findings.gradients._ledger()
        grad_scale = 1.0 if scaling.grad_scale is None else scaling.grad_scale
        totals = _native.totals_of(ledger, gradients.has_float64, grad_scale)
        if scaling.found_inf is not None:
            totals.overflow, totals.loss_scale = bool(scaling.found_inf), scaling.loss_scale or 0.0
        for term in findings.terms.values():
            totals.add_term(*term)
        if self._state.buffers.have_turned_bad(findings.buffers):
            totals.bad_buffers = True
        if findings.damage or findings.given_up:
            totals.damage, totals.given_up = findings.damage is not None, findings.given_up
        return totals

    def commit(self, findings: Findings) -> Iterable[Findings]:
        self.fused.take_back()
        state, verdict = self._state, findings.verdict
        buffers, is_due = state.buffers, state.weights.count(verdict)
        outdated = is_due and buffers.notice_written_parameters()
        # The optimizer's hooks may have written to buffers since they were scanned.
        if outdated or (buffers.small and has_step_hooks(state.tensors.optimizers)):
            if not buffers.is_current():
                buffers.follow()
            findings.buffers = buffers.scan()
        if findings.passes:
            buffers.end_window(verdict.skipped)
        if buffers.name_of:
            findings.restored = buffers.settle(findings.buffers, verdict, is_due and state.audits(verdict))
        if is_due and not findings.damage:
            state.check_weights(findings)
        if is_due or self.ranks.topology is not None or verdict.is_news:
            self.conclude(findings, may_wait=True)
        return (findings,)

    def conclude(self, findings: Findings, may_wait: bool) -> None:
        """Gathers what the report of a step needs, whichever judge decided it."""
        verdict = findings.verdict
        if (
            may_wait
            and verdict.is_news
            and (verdict.reason in ("loss", "gradient", "caller") or verdict.stop)
        ):
            findings.suspects, findings.packed = self._state.suspects(), self._state.packed_weights()
        topology = self.ranks.topology
        if (
            findings.consensus is not None
            and self.record.stops_are_final
            and topology
            and topology.team.size > 1
        ):
            self.held.hold(findings)
        else:
            self.ranks.confer(findings)
            _stop_on_damage(findings)

    def release(self, room: int) -> Iterator[Findings]:
        """The held steps but for so many of the latest. All ranks must ask for the same steps."""
        for findings in self.held.due(room):
            is_untold, findings.is_held = findings.is_held, False
            self.ranks.confer(findings)
            if is_untold:
                yield _stop_on_damage(findings)

    def release_alone(self) -> Iterator[Findings]:
        """All held steps, with this rank's evidence alone: no further step may come."""
        self.ranks.forget_damage()
        for findings in self.held.give_up():
            findings.is_held = False
            self.ranks.speak_alone(findings)
            yield _stop_on_damage(findings)


def _stop_on_damage(findings: Findings) -> Findings:
    if findings.damage:
        findings.verdict.stop, findings.verdict.is_news = findings.verdict.stop or "damage", True
    return findings


def count_dropped(totals: _native.Totals, findings: Findings, policy: str) -> None:
    """Tells the verdict of the passes that accumulate() took back, which are the same on all ranks."""
    verdicts, dropped = [each.verdict for _, each in findings.dropped], totals.dropped
    spikes = [verdict.norm for verdict in verdicts if verdict.reason == "spike"]
    has_scaler = findings.scaling.found_inf is not None
    faults = [verdict for verdict in verdicts if not (has_scaler and verdict.reason == "gradient")]
    dropped.passes, dropped.overflows = len(verdicts), len(verdicts) - len(faults)
    if spikes and spikes[-1] < math.inf:
        dropped.spike_share, dropped.spike_norm = len(spikes) / findings.passes, spikes[-1]
    is_empty = len(verdicts) == findings.passes and not (totals.norm or totals.nonfinite)
    if is_empty and dropped.overflows:
        dropped.costs_step, totals.overflow = "overflow", True
    elif is_empty or (faults and policy == "raise"):
        dropped.costs_step = faults[0].reason
