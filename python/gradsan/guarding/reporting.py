"""Turns verdicts into warnings, incidents and errors, whether they arrive at once or late."""

import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from gradsan import _native
from gradsan.diagnose.incident import Incident, PastStep, TensorFigures, optimizer_settings
from gradsan.diagnose.writer import IncidentWriter
from gradsan.guarding import messages
from gradsan.guarding.options import Options
from gradsan.guarding.outcome import Counts, NonFiniteError, bad_terms
from gradsan.guarding.roster import Roster
from gradsan.guarding.vetting import seems_unrelated
from gradsan.guarding.weights import Damage
from gradsan.stats import Stats

HISTORY_STEPS = 256
WARNING_BURST = 5  # warnings for one cause before they are rationed,
WARNING_INTERVAL = 100  # to one in this many steps

logger = logging.getLogger("gradsan")


class Account(NamedTuple):
    """What the ranks add to a report."""

    rank: int | None = None
    speaks: bool = True  # whether this rank logs the warning and writes the file
    sources: Sequence[int] = ()  # the ranks that the fault was first seen on
    faults: Sequence[int] = ()  # how often each has been one of them


class Event(NamedTuple):
    """A step that there may be something to say about."""

    verdict: _native.Verdict
    gradients: Stats
    terms: dict[str, float]
    notes: dict[str, Any]
    mended: list[TensorFigures]  # buffers that had turned non-finite
    account: Account = Account()


class Ration:
    """Allows a burst of warnings, and then one every so many steps."""

    def __init__(self) -> None:
        self._paid_until = 0
        self.withheld = 0

    def allows(self, step: int) -> bool:
        if self._paid_until - step > (WARNING_BURST - 1) * WARNING_INTERVAL:
            return False
        self._paid_until = max(self._paid_until, step) + WARNING_INTERVAL
        return True


class Relapses:
    """Counts the updates in a row after which each buffer had to be restored."""

    def __init__(self) -> None:
        self._update = 0
        self._streaks: dict[str, int] = {}

    def longest(self, event: Event) -> int:
        """With this step. One that was skipped neither counts nor breaks a streak."""
        if event.verdict.skipped or not event.mended:
            return 0
        counts = event.verdict.counts
        update = counts.steps - counts.skipped - counts.overflows
        earlier = self._streaks if update == self._update + 1 else {}
        self._update, self._streaks = update, {b.name: earlier.get(b.name, 0) + 1 for b in event.mended}
        return max(self._streaks.values())


class Reporter:
    """Keeps the latest incident, and the history of verdicts that goes into the next."""

    def __init__(self, options: Options, roster: Roster) -> None:
        self._options, self._roster = options, roster
        self._writer = None if options.incident_dir is None else IncidentWriter(options.incident_dir)
        self._rations: dict[object, Ration] = {}
        self._relapses = Relapses()
        self._doubted_model = False
        self.history: deque[_native.Verdict] = deque(maxlen=HISTORY_STEPS)
        self.incident: Incident | None = None

    def start_over(self) -> None:
        """After the step count has jumped."""
        self.history.clear()
        self._rations.clear()
        self._relapses = Relapses()

    def doubt_model(self) -> None:
        """Warn, once, if the guard seems to have been given the wrong model."""
        model = self._roster.model
        if model is not None and not self._doubted_model and seems_unrelated(model, self._roster.parameters):
            self._doubted_model = True
            logger.warning(
                "the %s given to guard() shares no parameter with the optimizer. Only its buffers are "
                "protected: unless that is meant, make the optimizer and the guard from the model that "
                "is trained.",
                type(model).__name__,
            )

    def report(self, event: Event, damage: Damage | None = None) -> NonFiniteError | None:
        """Warn and keep an incident. Returns the error to raise, if the run must stop."""
        verdict = event.verdict
        relapses, patience = self._relapses.longest(event), self._options.patience
        stuck = patience is not None and relapses >= 10 * patience
        stops = bool(damage or verdict.stop or stuck)
        unclean = verdict.skipped or verdict.repaired or event.mended
        if not stops and (not unclean or verdict.reason == "overflow"):
            return None
        gradients = _unscaled(figures_of(event.gradients), event)
        where = f"step {verdict.step}{messages.notes(event.notes)}"
        causes = messages.causes(verdict, gradients, event.terms, event.mended)
        seen = messages.first_seen(event.account.sources, event.account.faults)
        outcome = seen + messages.outcome(verdict, event.mended)
        action = "skipped" if verdict.skipped else "repaired"
        reason = verdict.reason or ("gradient" if verdict.repaired else "buffer")

        if damage:
            reason = damage.cause
            found = messages.bad_values(damage.tensors)
            message = f"{where} stopped: {found}. {seen}{damage.explanation} Skipping steps cannot mend this."
        elif stops:
            why, advice = messages.why_stopped(verdict.stop or "buffer", patience)
            message = f"{where} stopped after {why}: {causes}. {outcome} {advice}"
        else:
            message = f"{where} {action}: {causes}. {outcome}"

        incident = Incident(
            verdict.step, reason, "stopped" if stops else action, message, gradients=gradients
        )
        self.incident = self._with_evidence(incident, event, damage)
        path = self._writer.write(self.incident) if self._writer and event.account.speaks else None
        if stops:
            return NonFiniteError(message + (f" The evidence is in {path}." if path else ""), self.incident)
        if event.account.speaks:
            self._warn((action, reason, bool(event.mended)), verdict.step, message)
        return None

    def _warn(self, kind: object, step: int, message: str) -> None:
        ration = self._rations.setdefault(kind, Ration())
        if not ration.allows(step):
            ration.withheld += 1
            return
        since = f" {ration.withheld:,} more like this went unlogged." if ration.withheld else ""
        ration.withheld = 0
        logger.warning("%s%s", message, since)

    def _with_evidence(self, incident: Incident, event: Event, damage: Damage | None) -> Incident:
        broken = [*(damage.tensors if damage else ()), *event.mended]
        if damage or incident.reason == "buffer":
            bad = [tensor.name for tensor in broken]
        elif incident.reason == "spike":
            bad = [tensor.name for tensor in messages.largest(incident.gradients)]
        else:
            bad = [*event.gradients.bad, *bad_terms(event.terms)]
        return replace(
            incident,
            bad=bad,
            norm=event.verdict.norm,
            broken=broken,
            terms=event.terms,
            notes=event.notes,
            history=[
                PastStep(past.step, past.norm, past.skipped, past.max_norm or None, past.skip_norm or None)
                for past in self.history
            ],
            counts=asdict(Counts.of(event.verdict.counts)),
            options=self._options.shareable(),
            optimizer=optimizer_settings(self._roster.optimizers),
            rank=event.account.rank,
            source_ranks=list(event.account.sources),
            faults_by_rank=list(event.account.faults),
        )


def figures_of(stats: Stats) -> list[TensorFigures]:
    """Of the named entries that hold values."""
    entries = ((name, stats[position]) for position, name in enumerate(stats._names or ()))
    return [TensorFigures.of(name, entry) for name, entry in entries if entry.numel]


def _unscaled(gradients: list[TensorFigures], event: Event) -> list[TensorFigures]:
    """Takes GradScaler's scale out, as it is out of the verdict's norm."""
    scaled, norm = event.gradients.norm, event.verdict.norm
    if scaled in (norm, 0):
        return gradients
    return [replace(g, norm=g.norm * norm / scaled, max_abs=g.max_abs * norm / scaled) for g in gradients]
