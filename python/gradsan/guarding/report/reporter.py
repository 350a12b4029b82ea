"""Turns each step's findings into warnings, incidents and errors, whether they arrive at once or late."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from torch.optim import Optimizer

from gradsan.diagnose.incident import Incident, TensorFigures, optimizer_settings
from gradsan.diagnose.writer import IncidentWriter
from gradsan.guarding.findings import Counts, Findings
from gradsan.guarding.options import Options
from gradsan.guarding.report import messages
from gradsan.guarding.report.alarms import Alarms
from gradsan.guarding.report.history import History
from gradsan.guarding.report.log import GuardLog
from gradsan.guarding.report.step_report import NonFiniteError


class Reporter:
    def __init__(self, options: Options, optimizers: Sequence[Optimizer], log: GuardLog) -> None:
        self._options, self._optimizers, self._log = options, optimizers, log
        self._writer = None if options.incident_dir is None else IncidentWriter(options.incident_dir)
        self.incident: Incident | None = None  # the latest
        self.start_over()

    def start_over(self) -> None:
        """After the step count has jumped."""
        self.history, self.alarms = History(), Alarms(self._options, self._log)
        self._log.start_over()

    def report(self, findings: Findings) -> NonFiniteError | None:
        """Returns the error to raise, if the run must stop."""
        self.history.add(findings)
        self.alarms.hear(findings)
        return self._tell(findings) if findings.verdict.is_news else None

    def _tell(self, findings: Findings) -> NonFiniteError | None:
        verdict, blame, damage = findings.verdict, findings.blame, findings.damage
        is_fault = bool(verdict.stop or verdict.skipped or verdict.repaired or findings.restored)
        gradients = _unscaled_gradients(findings) if is_fault else []
        where = f"step {verdict.step}{messages.notes(findings.notes)}"
        seen = messages.first_seen(blame.sources, blame.faults)
        story = f"{messages.causes(findings, gradients)}. {seen}{messages.outcome(findings)}"
        action = "stopped" if verdict.stop else "skipped" if verdict.skipped else "repaired"
        reason = damage.cause if damage else verdict.reason or ("gradient" if verdict.repaired else "buffer")

        if damage:
            message = f"{where} stopped: {messages.damage(findings, seen)}"
        elif verdict.stop:
            why, advice = messages.why_stopped(verdict, self._options.patience)
            message = f"{where} stopped after {why}: {story} {advice}"
        else:
            message = f"{where} {action}: {story}" if is_fault else f"{where}: {story}"
        message = self._log.signed(message)

        path = None
        if is_fault:
            self.incident = self._incident(findings, reason, action, message, gradients)
            path = self._writer.write(self.incident) if self._writer and blame.speaks else None
        if verdict.stop:
            return NonFiniteError(message + (f" The evidence is in {path}." if path else ""), self.incident)
        if blame.speaks:
            cause = is_fault, action, reason, bool(findings.restored), bool(verdict.rise)
            self._log.emit_rationed(cause, verdict.step, message)
        return None

    def _incident(
        self, findings: Findings, reason: str, action: str, message: str, gradients: list[TensorFigures]
    ) -> Incident:
        verdict, blame, damage = findings.verdict, findings.blame, findings.damage
        broken = [*(damage.tensors if damage else ()), *findings.restored]
        if damage or reason == "buffer":
            bad = [tensor.name for tensor in broken]
        elif reason == "spike":
            bad = [tensor.name for tensor in messages.largest(gradients)]
        else:
            bad = findings.bad_names()
        return Incident(
            verdict.step,
            reason,
            action,
            message,
            bad=bad,
            norm=verdict.norm,
            gradients=gradients,
            broken=[*broken, *findings.suspects, *findings.packed],
            terms={name: term.sum for name, term in findings.terms.items()},
            notes=dict(findings.notes),
            history=self.history.past_steps(),
            counts=asdict(Counts.of(verdict.counts)),
            options=self._options.shareable(),
            optimizer=optimizer_settings(self._optimizers),
            rank=blame.rank,
            source_ranks=list(blame.sources),
            faults_by_rank=list(blame.faults),
            name=self._log.name,
        )


def _unscaled_gradients(findings: Findings) -> list[TensorFigures]:
    """Takes GradScaler's scale out, as it is out of the verdict's norm."""
    gradients = TensorFigures.of_each(findings.all_gradients)
    scaled, norm = findings.all_gradients.norm, findings.verdict.norm
    if scaled in (norm, 0):
        return gradients
    return [replace(g, norm=g.norm * norm / scaled, max_abs=g.max_abs * norm / scaled) for g in gradients]
