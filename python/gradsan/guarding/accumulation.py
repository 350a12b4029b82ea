"""accumulate(): judges each backward pass of a step by itself, so that a bad one costs only its own batch."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from torch.amp.grad_scaler import GradScaler

from gradsan import _native
from gradsan.arrays import collect_grads
from gradsan.compat.grad_scaler import is_any_scaler_in_use
from gradsan.guarding.findings import Findings
from gradsan.guarding.judge import HostJudge
from gradsan.guarding.loss_terms import LossTerms
from gradsan.guarding.state.gradient_copy import GradientCopy
from gradsan.guarding.state.model_state import ModelState
from gradsan.ops import measure


class Accumulator:
    """A window is the passes of one step. After each good one, the gradients so far are copied."""

    def __init__(self, host: HostJudge, state: ModelState) -> None:
        self._host, self._state = host, state
        self._copy = GradientCopy(state.tensors)
        self._scaler: GradScaler | None = None  # that of the latest step
        self._knows_scaler = False
        self._begin()

    @functools.cached_property
    def _finds_scaler(self) -> bool:
        """Asked only before the first step, and once, since it searches the heap."""
        return is_any_scaler_in_use()

    def _begin(self) -> None:
        self.passes = 0
        self.watched: set[str] = set()  # the names of these passes' loss terms
        self._dropped: list[tuple[int, Findings]] = []
        self._kept_terms = LossTerms()
        self._kept_norm = 0.0
        self._kept_is_reduced = True  # whether DDP has averaged the gradients that were copied
        self._unseen: list[int] = []  # passes whose gradients FSDP still holds elsewhere

    def expect_scaler(self, scaler: GradScaler | None) -> None:
        """Each step tells it. A trainer can do so before the first."""
        self._scaler, self._knows_scaler = scaler, True

    def _may_be_scaled(self) -> bool:
        return self._scaler is not None if self._knows_scaler else self._finds_scaler

    @property
    def last_fault(self) -> str | None:
        """The reason for which the latest dropped pass was dropped."""
        return self._dropped[-1][1].verdict.reason if self._dropped else None

    def close(self, findings: Findings, terms: LossTerms) -> None:
        """Hands the window to its step. `terms` gets back those of the passes that were kept."""
        if not findings.given_up:  # skip() does not go through the scaler
            self.expect_scaler(findings.scaling.scaler)
        if self.passes:
            findings.passes, findings.dropped = self.passes, self._dropped
            terms.values = self._kept_terms.extended(terms).values
            self._copy.end_window()
            self._begin()

    def abandon(self) -> None:
        """No step will follow these passes."""
        if self.passes:
            self._state.buffers.end_window(skipped=True)
            self._copy.end_window()
            self._begin()

    def judge_pass(self, terms: LossTerms, notes: Mapping[str, Any], keeps_overflows: bool) -> bool:
        """Takes the terms that were watched since the last pass.

        `keeps_overflows` leaves a routine overflow to cost its whole step, as it does without a guard.
        An overflow is routine if the pass's loss is finite on all ranks.
        """
        ranks, buffers = self._host.ranks, self._state.buffers
        ranks.refuse_joined("accumulate()")
        if ranks.topology is None and self._copy.was_cleared():  # DDP and FSDP replace gradients themselves
            self.abandon()
            self._copy.forget_last_step()
        if not self.passes:
            buffers.begin_window()
        elif not buffers.is_current():
            buffers.follow()
        own_terms, terms.values = LossTerms(terms.values), {}
        findings = Findings(terms=LossTerms(own_terms.values).take(), notes=dict(notes))
        verdict, norm = self._verdict_on(findings)
        self.passes += 1
        self.watched.update(own_terms.values)

        if keeps_overflows and verdict.reason == "gradient" and self._may_be_scaled():
            verdict = _native.Verdict()  # its Inf is copied too, so that no later take-back can hide it
        if verdict.skipped:
            self._take_back(findings)
            return False
        self._kept_terms = self._kept_terms.extended(own_terms)
        self._kept_norm, self._kept_is_reduced = norm, ranks.are_gradients_reduced()
        self._unseen = [] if self._copy.save() else [*self._unseen, self.passes]
        if not buffers.have_turned_bad(findings.buffers):  # or the step will mend and name them
            buffers.settle(findings.buffers, verdict, audit=False)
        return True

    def _verdict_on(self, findings: Findings) -> tuple[_native.Verdict, float]:
        """What the guard would say of a step with this pass's gradient, and the norm of all passes so far."""
        host, ranks = self._host, self._host.ranks
        gradients = collect_grads(ranks.shards(), self._state.tensors.names)
        findings.gradients, findings.buffers = measure(gradients), host.scan_buffers()
        scale = 1.0 if self._scaler is None else self._scaler.get_scale()
        findings.fetch()
        findings.scaling = findings.scaling._replace(grad_scale=scale or 1.0)
        totals = host.totals(gradients, findings)
        if (topology := ranks.topology) is not None:
            ranks.add_up(topology, totals, findings)
            if not ranks.are_gradients_reduced():  # the share that one rank's spike will have in the average
                totals.norm /= math.sqrt(topology.team.size)

        norm = totals.norm
        knows_scale = self._knows_scaler or not self._may_be_scaled()
        totals.norm = max(norm - self._kept_norm, 0.0) if knows_scale else 0.0  # the least that it has added
        if not totals.nonfinite:
            totals.terms = "unwatched"  # a loss that alone is non-finite has harmed nothing
        totals.bad_buffers = False
        trial = _native.GuardRecord.from_bytes(bytes(host.record))
        trial.stop, trial.overflow_streak = None, 0
        findings.verdict = _native.judge(trial, totals)
        return findings.verdict, norm

    def _take_back(self, findings: Findings) -> None:
        ranks = self._host.ranks
        findings.restored = self._state.undo_forward()
        ranks.confer_on_pass(findings)
        numbers = [*self._unseen, self.passes]
        if ranks.on_any(not self._copy.fits()):  # FSDP1 under no_sync keeps whole gradients, and then shards
            self._copy.forget()
            self._kept_terms, self._kept_norm = LossTerms(), 0.0
            numbers = sorted({*range(1, self.passes + 1)} - dict(self._dropped).keys())
        self._dropped += [(number, findings) for number in numbers]
        self._unseen = []
        self._copy.restore()
        # If DDP's all-reduce came with the pass that was taken back, it must be made again.
        if ranks.are_gradients_reduced() and not self._kept_is_reduced:
            ranks.average_gradients()
            self._copy.save()
            self._kept_is_reduced = True
