"""Turns each step's findings into warnings, incidents and errors, whether they arrive at once or late."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from torch.optim import Optimizer

from gradsan.diagnose.incident import Incident, TensorFigures, optimizer_settings
from gradsan.diagnose.writer import IncidentWriter
from gradsan.guarding.findings import Counts, Findings
from gradsan.guarding.options import Options
from gradsan.guarding.ranks import Ranks
from gradsan.guarding.report import messages
from gradsan.guarding.report.alarms import Alarms
from gradsan.guarding.report.history import History
from gradsan.guarding.report.log import GuardLog
from gradsan.guarding.report.past_steps import action_of
from gradsan.guarding.report.step_report import NonFiniteError


class Reporter:
    def __init__(
        self, options: Options, optimizers: Sequence[Optimizer], ranks: Ranks, log: GuardLog
    ) -> None:
        self._options, self._optimizers, self._log = options, optimizers, log
        self._writer = None if options.incident_dir is None else IncidentWriter(options.incident_dir)
        self.incident: Incident | None = None  # the latest
        self.history = History(ranks)
        self.start_over()

    def start_over(self) -> None:
        """After the step count has jumped."""
        self.history.clear()
        self.alarms = Alarms(self._options, self._log)
        self._log.start_over()

    def report(self, findings: Findings) -> NonFiniteError | None:
        """Returns the error to raise, if the run must stop."""
        self.history.add(findings)
        self.alarms.hear(findings)
        return self._tell(findings) if findings.verdict.is_news else None

    def _tell(self, findings: Findings) -> NonFiniteError | None:
        verdict, blame = findings.verdict, findings.blame
        damage, rollback = findings.damage, findings.rollback
        is_fault = any(
            (verdict.stop, verdict.skipped, verdict.repaired, verdict.dropped, findings.restored, rollback)
        )
        # What was wrong in a pass that was taken back no longer shows in the step's own figures.
        has_own_fault = not findings.dropped or bool(findings.all_gradients.nonfinite or damage)
        evidence = findings if has_own_fault else findings.dropped[0][1]
        gradients = _unscaled_gradients(evidence) if is_fault else []
        reason = verdict.reason or evidence.verdict.reason or ("gradient" if verdict.repaired else "buffer")
        reason = damage.cause if damage else "divergence" if rollback and not verdict.stop else reason
        action = action_of(verdict, rollback)
        stops = action == "stopped"
        if action in ("updated", "clipped"):  # the update went ahead, after a buffer or a pass was taken back
            action = "repaired"

        where = f"step {verdict.step}{messages.notes(findings.notes)}"
        story = self._story(findings, evidence, gradients)
        if rollback and not stops:
            story = f" {'to' if action == 'rolled back' else 'from'} step {rollback.step}{story}"
        message = f"{where} {action}{story}" if is_fault else f"{where}{story}"
        message = self._log.signed(message)

        path = None
        if is_fault:
            self.incident = self._incident(findings, evidence, reason, action, message, gradients)
            path = self._writer.write(self.incident) if self._writer and blame.speaks else None
        if stops:
            return NonFiniteError(message + (f" The evidence is in {path}." if path else ""), self.incident)
        if blame.speaks and rollback:
            self._log.emit(message)
        elif blame.speaks:
            cause = (
                is_fault,
                action,
                reason,
                bool(findings.restored),
                bool(verdict.rise),
                bool(verdict.dropped),
            )
            self._log.emit_rationed(cause, verdict.step, message)
        return None

    def _story(self, findings: Findings, evidence: Findings, gradients: list[TensorFigures]) -> str:
        """All of a message that follows its step and action."""
        verdict, rollback = findings.verdict, findings.rollback
        seen = messages.first_seen(evidence.blame.sources, evidence.blame.faults)
        if findings.damage:
            unmendable = " Skipping steps cannot mend this." * bool(findings.damage.tensors)
            return (
                f": {messages.damage(findings, seen)}{f' {rollback.explanation}' if rollback else unmendable}"
            )
        if rollback and not verdict.stop:
            return f": {rollback.explanation}"
        causes = messages.causes(evidence, gradients)
        if evidence is not findings:
            causes = messages.dropped(findings, causes)
        if not verdict.stop:
            return f": {causes}. {seen}{messages.outcome(findings)}"
        why, advice = messages.why_stopped(verdict, self._options.patience)
        ending = rollback.explanation if rollback else f"{messages.outcome(findings)} {advice}"
        return f" after {why}{causes and ': '}{causes}. {seen}{ending}"

    def _incident(
        self,
        findings: Findings,
        evidence: Findings,
        reason: str,
        action: str,
        message: str,
        gradients: list[TensorFigures],
    ) -> Incident:
        verdict, blame, damage = findings.verdict, evidence.blame, findings.damage
        broken = [*(damage.tensors if damage else ()), *evidence.restored]
        if damage or reason == "buffer":
            bad = [tensor.name for tensor in broken]
        elif reason == "spike":
            bad = [tensor.name for tensor in messages.largest(gradients)]
        else:
            bad = evidence.bad_names()
        return Incident(
            verdict.step,
            reason,
            action,
            message,
            bad=bad,
            norm=verdict.norm,
            gradients=gradients,
            broken=[*broken, *findings.suspects, *findings.packed],
            terms={name: term.sum for name, term in evidence.terms.items()},
            notes=dict(evidence.notes),
            history=self.history.latest_steps(),
            counts=asdict(Counts.of(verdict.counts)),
            options=self._options.shareable(),
            optimizer=optimizer_settings(self._optimizers),
            rank=blame.rank,
            source_ranks=list(blame.sources),
            faults_by_rank=list(blame.faults),
            name=self._log.name,
            earlier_history=self.history.earlier_steps(),
            gradient_norms=self.history.gradient_norms,
            weight_norms=self.history.weight_norms,
        )


def _unscaled_gradients(findings: Findings) -> list[TensorFigures]:
    """Takes GradScaler's scale out, as it is out of the verdict's norm."""
    gradients = TensorFigures.of_each(findings.all_gradients)
    if (scale := findings.gradient_scale(findings.all_gradients.norm)) == 1:
        return gradients
    return [replace(each, norm=each.norm / scale, max_abs=each.max_abs / scale) for each in gradients]
