"""When to keep a state, when to return to one, and whether that helped.

Every decision follows from verdicts, which all ranks share, or from a collective. So all ranks act together.
"""

import math
import statistics
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import nn
from torch.optim import Optimizer

from gradsan import _native
from gradsan.compat.dynamo import compiles_only_callees
from gradsan.compat.grad_scaler import raise_scale
from gradsan.guarding.findings import Damage, Findings, Rollback
from gradsan.guarding.judge import HostJudge
from gradsan.guarding.recovery import divergence as rules
from gradsan.guarding.recovery.rate_limits import RateLimits
from gradsan.guarding.recovery.states import KeptState, KeptStates
from gradsan.guarding.report import messages
from gradsan.guarding.report.log import GuardLog
from gradsan.guarding.state.model_state import ModelState
from gradsan.guarding.state.saving import SavedRecovery


@dataclass
class Trial:
    """A rollback that may yet be undone, if the weights turn out not to have been at fault."""

    left: KeptState
    limits_before: list[float | None]
    # The loss in the old state, and in the one that was left. None after a stop, which a good step clears.
    levels: tuple[float, float] | None
    losses: list[float] = field(default_factory=list)


class Recovery:
    def __init__(self, host: HostJudge, state: ModelState, log: GuardLog) -> None:
        self._host, self._state, self._log = host, state, log
        self._states = KeptStates(host, state, log)
        self._limits = RateLimits(state.tensors)
        self._loss = rules.Divergence()
        self._start_over()

    def _start_over(self) -> None:
        self._states.forget()
        self._trial: Trial | None = None
        self._late: Findings | None = None  # a step that the device judged, and that calls for action
        self._fruitless = 0  # rollbacks since a state was last shown good
        self._updates_since_stop = math.inf
        self._rates: deque[tuple[int, list[float | None]]] = deque(maxlen=4 * rules.LONGEST_INTERVAL)
        self._has_loaded = False  # since the kept states were taken
        self._steps = 0  # those that have begun, heard of or not

    # Within a step

    def needs_host(self) -> bool:
        """Whether the next step must wait for a GPU, since a state may be taken or restored in it."""
        return bool(self._late or self._trial or self._states.needs_host(self._steps + 1))

    def prepare(self, findings: Findings) -> None:
        self._steps += 1
        if self._states.finish_restoring():  # this step's gradients are those of half-restored weights
            findings.given_up = True
        self._states.refuse_if_too_large()
        findings.lr_scale = self._limits.first_scale()

    def before_update(self, findings: Findings) -> None:
        if not self._states.kept:
            self._states.take(findings, findings.verdict.step - 1, self._steps, self._limits.state_keys)

    @compiles_only_callees
    def update_under_limits(self, update: Callable[[], object]) -> None:
        self._states.protect_from_update()
        self._limits.run(update, learns_keys=self._states.is_due(self._steps))

    def follow(self, findings: Findings, is_late: bool) -> None:
        """Hears of each step in order. If it acts, the findings say so."""
        verdict = findings.verdict
        if self._late is None:
            self._listen(findings)
        if self._host.ranks.topology is not None and self._may_act(findings):
            self._agree_on_load()
        can_mend = verdict.stop not in (None, "first fault") and not self._host.ranks.on_any(
            not self._states.can_mend(findings.damage)
        )
        if is_late:
            if self._late is None and (can_mend or self._loss.has_diverged()):
                self._late = findings
            verdict.is_news &= not can_mend  # the next step will tell it, with what was done
            return
        self._late = None
        if verdict.stop and not can_mend:
            return
        if can_mend or self._finds_huge_weight(findings):
            self._recover_from_stop(findings)
        elif self._trial is not None:
            self._judge_trial(findings, self._trial)
        elif self._states.kept and self._loss.has_diverged():
            self._recover_from_divergence(findings)
        elif self._is_time_to_keep(findings):
            self._states.take(findings, verdict.step, self._steps, self._limits.state_keys, self._level())

    def _may_act(self, findings: Findings) -> bool:
        is_calm = self._is_healthy(findings) and self._trial is None
        return not is_calm or self._states.is_due(self._steps)

    def _agree_on_load(self) -> None:
        """One rank may load alone, and must not be alone in taking a new state."""
        if self._host.ranks.on_any(self._has_loaded):
            self._start_over()

    def _listen(self, findings: Findings) -> None:
        verdict = findings.verdict
        self._rates.append((verdict.step, self._limits.used()))
        self._loss.add(verdict.step, verdict.loss, findings.lr and findings.lr * findings.lr_scale)
        self._updates_since_stop += not verdict.skipped
        if self._is_healthy(findings) and self._states.count_good_update():
            self._fruitless = 0

    def _is_healthy(self, findings: Findings) -> bool:
        verdict = findings.verdict
        return not (
            verdict.skipped or verdict.rise or self._host.record.mend_streak or self._loss.is_suspect()
        )

    def _is_time_to_keep(self, findings: Findings) -> bool:
        is_due = self._states.is_due(self._steps)
        return is_due and self._is_healthy(findings) and not self._loss.may_be_decaying()

    def _level(self) -> float | None:
        return self._loss.median(rules.LEVEL_STEPS) if self._loss.recent else None

    def _finds_huge_weight(self, findings: Findings) -> bool:
        """A flipped bit leaves a weight finite. It is looked for when there is cause, or a state is due."""
        verdict = findings.verdict
        has_cause = (verdict.skipped and verdict.reason != "overflow") or self._host.record.mend_streak
        is_due = self._is_time_to_keep(findings)
        if not (self._states.kept and (has_cause or is_due or self._loss.has_diverged())):
            return False
        if largest := self._states.huge_weight():
            findings.damage = Damage("weights", f"a weight has grown to {largest:.3g}.")
            verdict.stop = "damage"
        return bool(largest)

    # Going back

    def _recover_from_stop(self, findings: Findings) -> None:
        is_sound = findings.damage is None  # as far as a scan can tell
        if is_sound:
            # With no update since the last rollback, the weights cannot have brought the fault back.
            diverged = self._loss.is_suspect() or 0 < self._updates_since_stop < rules.RELAPSE_UPDATES
        else:
            diverged = not self._states.is_damage_isolated()
        began = self._loss.climb_began[0] if self._loss.is_suspect() else findings.verdict.step
        self._updates_since_stop = 0 if is_sound else math.inf
        self._roll_back(findings, began, "", lowers_rate=diverged, is_trial=is_sound)

    def _recover_from_divergence(self, findings: Findings) -> None:
        loss, level = self._loss, self._loss.median(rules.LEVEL_STEPS)
        seen = messages.loss_climbed(next(iter(findings.terms), "loss"), level, loss.best, *loss.climb_began)
        self._roll_back(
            findings, loss.climb_began[0], f"{seen} ", lowers_rate=True, is_trial=True, level=level
        )

    def _roll_back(
        self,
        findings: Findings,
        began: int,
        seen: str,
        lowers_rate: bool,
        is_trial: bool,
        level: float | None = None,
    ) -> None:
        """`began` is the step at which the trouble did, and `level` the loss that it has led to."""
        self._fruitless += 1
        # Under a rising rate the weights decay for a while before the loss leaves its noise.
        good_until = (
            min(began, self._loss.best_step) if lowers_rate and self._loss.rate_has_risen() else began
        )
        target = self._states.choose(good_until, goes_further=lowers_rate and self._fruitless > 1)
        if self._fruitless > rules.MOST_FRUITLESS:
            findings.verdict.stop = findings.verdict.stop or "damage"
            findings.damage = findings.damage or (Damage("divergence", seen.strip()) if seen else None)
            self._return_to(target, findings, "given up", messages.gave_up(rules.MOST_FRUITLESS, target.step))
            self._trial, self._fruitless = None, 0
            return

        left = self._states.take_for_trial(findings, target, self._limits.state_keys) if is_trial else None
        before = self._loss.best if target.level is None else target.level
        # A checkpoint that was saved during the climb cannot bring back the best loss, but may still help.
        was_loaded_high = level is not None and target.was_loaded and began <= target.step + 1
        if level is not None and was_loaded_high:
            before, seen = (before + level) / 2, f"{seen}{messages.LOADED_HIGH} "
        levels = None if level is None else (before, level)
        self._trial = None if left is None else Trial(left, list(self._limits.limits), levels)
        if lowers_rate:
            rates = next((rates for step, rates in self._rates if step >= began), self._rates[-1][1])
            self._limits.hold_below(rates, self._loss.blame_rate())
        if was_loaded_high:  # the best loss is out of reach, and must not call for one rollback after another
            self._loss = rules.Divergence()
        self._count_rollback(findings, 1)
        self._return_to(
            target, findings, "rolled back", seen + messages.rate_now(self._limits.limits, lowers_rate)
        )

    def _judge_trial(self, findings: Findings, trial: Trial) -> None:
        verdict = findings.verdict
        if trial.levels is None:
            if verdict.reason == "overflow":
                return
            helped = not verdict.skipped
        else:
            trial.losses += [verdict.loss] * math.isfinite(verdict.loss)
            if (
                len(trial.losses) < rules.TRIAL_STEPS
                and verdict.step < trial.left.step + 5 * rules.TRIAL_STEPS
            ):
                return
            old, left = trial.levels
            # The first loss is that of the old weights as they were. Later ones may be high only because
            # the rate still is.
            helped = (
                not trial.losses
                or statistics.median(trial.losses) < (old + left) / 2
                or trial.losses[0] < old + rules.CLEARED_SHARE * (left - old)
            )
        self._trial = None
        if not helped:
            self._limits.limits = trial.limits_before
            self._count_rollback(findings, -1)
            self._return_to(trial.left, findings, "resumed", messages.TRIAL_FAILED)
            if trial.levels is not None:  # the new level is the one to measure from
                self._loss, self._fruitless = rules.Divergence(), 0
                self._states.start_from(trial.left)

    def _count_rollback(self, findings: Findings, change: int) -> None:
        self._host.record.counts.rollbacks += change
        findings.verdict.counts.rollbacks += change

    def _return_to(self, kept: KeptState, findings: Findings, kind: str, explanation: str) -> None:
        record, scaler = self._host.record, findings.scaling.scaler
        record.norms = _native.PastNorms.from_bytes(kept.norms)
        record.bad_streak = record.overflow_streak = record.mend_streak = 0
        record.bad_steps, record.stop = [], None
        if scaler is not None:  # overflows that came from the weights have driven it down
            raise_scale(scaler, kept.loss_scale)
        self._loss.forget_recent()
        findings.rollback, findings.verdict.is_news = Rollback(kept.step, kind, explanation), True
        self._states.restore(kept, self._steps)

    # Between steps

    def tell_unfinished(self) -> None:
        if self._late is not None:
            step, self._late = self._late.verdict.step, None
            self._log.warn(
                f"step {step} called for a rollback, but no step has followed in which to make it."
            )

    def loaded(self, owner: nn.Module | Optimizer) -> None:
        """The kept states are not the past of a checkpoint. A target network's load does not count."""
        is_ours = isinstance(owner, Optimizer) or self._states.holds_any(owner.parameters(recurse=False))
        if not (is_ours and self._states.kept):
            return
        if self._host.ranks.topology is not None:
            self._has_loaded = True
            return
        self._start_over()
        # Not for a module, since an average may be swapped into the model and out again.
        if isinstance(owner, Optimizer):
            self._loss = rules.Divergence()

    def save(self) -> SavedRecovery:
        return SavedRecovery(list(self._limits.limits), self._loss.first, self._loss.best, self._loss.spread)

    def load(self, saved: SavedRecovery | None) -> None:
        self._start_over()
        self._loss, self._limits.limits = rules.Divergence(), list(saved.lr_limits) if saved else []
        if saved is not None:
            self._loss.first, self._loss.best, self._loss.spread = (
                saved.first_loss,
                saved.best_loss,
                saved.loss_spread,
            )
