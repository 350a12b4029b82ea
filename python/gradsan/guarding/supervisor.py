"""One guarded step, from the scan to the report."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from gradsan import _native
from gradsan._native import Batch
from gradsan.arrays import collect_grads
from gradsan.diagnose.records import to_plain
from gradsan.distributed.collectives import Group
from gradsan.guarding import saving
from gradsan.guarding.buffers import Buffer, Buffers
from gradsan.guarding.findings import NOTHING, Findings
from gradsan.guarding.loading import LoadHooks
from gradsan.guarding.options import Options
from gradsan.guarding.outcome import StepReport
from gradsan.guarding.ranks import Ranks
from gradsan.guarding.reporting import Event, Reporter
from gradsan.guarding.roster import Roster, fill_in
from gradsan.guarding.scaling import Scaling, refuse_float16
from gradsan.guarding.terms import Terms
from gradsan.guarding.weights import Damage, Excused, Weights
from gradsan.ops import measure, scale

# Unlike torch.compiler.disable, this does not import Dynamo until it is called.
outside_dynamo = torch._compile._disable_dynamo


class Memory(NamedTuple):
    """What a copy of a guard cannot learn from its model, which may be in the middle of a bad step."""

    buffers: Sequence[Buffer]
    excused: Excused
    last: StepReport
    history: Sequence[_native.Verdict]


_NO_MEMORY = Memory((), {}, StepReport(_native.Verdict(), NOTHING, {}), ())


class Supervisor:
    """`admit` comes before the optimizers' own step, and `review` after it."""

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        model: nn.Module | None,
        options: Options,
        group: Group | None,
        memory: Memory = _NO_MEMORY,
    ) -> None:
        self.optimizers, self.options = optimizers, options
        self.record = options.new_record()
        self.roster = Roster(optimizers, model)
        self.weights = Weights(self.roster, options.check_weights_every, dict(memory.excused))
        self.buffers = Buffers(memory.buffers)
        self.ranks = Ranks(self.roster, options, group)
        self.reporter = Reporter(options, self.roster)
        self.last = memory.last
        self._terms = Terms()
        self._notes: dict[str, Any] = {}
        self._repair = (0.0, 0.0, 0.0) if options.on_nonfinite == "zero" else None
        self._judged: tuple[Event, Damage | None] | None = None
        self._hooks = LoadHooks(self.loaded)
        self._survey()

    @outside_dynamo
    def admit(self, scaling: Scaling) -> bool:
        """Whether to update. If not, the gradients are cleared and the buffers are as they were."""
        if self.ranks.is_making_state():
            return True
        try:
            self._follow_changes()
            damage = self.weights.check() if self.weights.unproven else None
            gradients, findings = self._look(scaling)
        except (TypeError, ValueError, torch.OutOfMemoryError) as error:
            self.ranks.share_failure(error, watched=bool(self._terms.names()))
            raise
        findings = findings.fetched()

        # Ranks agree: all that the verdict depends on passes through here, and no fault has raised so far.
        totals = self.ranks.agree(findings, scaling, self.buffers, damage)
        verdict = self.record.judge(*totals)  # bad values, spikes, overflows and patience
        skipped, check_due = verdict.skipped, self.weights.count(verdict)

        # A healthy step is untouched, and a bad one leaves no trace.
        if verdict.factor != 1:
            scale(gradients, verdict.factor)  # unscales and clips, or clears
        if skipped:
            self._empty_sparse_gradients()
        mended = self.buffers.settle(findings.buffers, skipped, audit=check_due)

        # Nothing is silent: `review` takes up any step that is not plainly clean.
        self.last = StepReport(verdict, findings.gradients, findings.terms)
        self.reporter.history.append(verdict)
        if check_due or mended or totals.nonfinite or self.ranks.saw_bad_buffers:
            self._judged = Event(verdict, findings.gradients, findings.terms, findings.notes, mended), damage
        return not skipped

    def review(self) -> None:
        """Check the weights if it is time, warn, and stop the run if it cannot go on."""
        # Each branch leaves Dynamo by itself, which spares a clean step that cost.
        if self.buffers.entries and self.roster.has_step_hooks() and not self.last.skipped:
            self._keep_what_hooks_wrote()
        if self._judged is not None:
            self._review_judged()

    @outside_dynamo
    def _keep_what_hooks_wrote(self) -> None:
        """They ran after the buffers were saved. A bad value is left for the next step to mend and name."""
        if not self.buffers.is_current():
            self.buffers.follow(self.roster)
        if not self.buffers.would_mend(found := self.buffers.scan()):
            self.buffers.settle(found, skipped=False, audit=False)

    @outside_dynamo
    def _review_judged(self) -> None:
        assert self._judged is not None
        (event, damage), self._judged = self._judged, None
        if damage is None and self.weights.due:
            damage = self.weights.check()
        event, damage = self.ranks.confer(event, damage)
        self.last = StepReport(event.verdict, self.last.stats, event.terms, event.gradients)
        if error := self.reporter.report(event, damage):
            raise error

    def abandon(self) -> None:
        """The step has raised. A caller who catches the error may try another."""
        self._judged = None
        self.record.resume()

    def _look(self, scaling: Scaling) -> tuple[Batch, Findings]:
        if scaling.grad_scale is not None:
            refuse_float16(self.roster.parameters)
        gradients = collect_grads(self.ranks.shards(), self.roster.names)
        found = measure(gradients, False, self._repair)
        notes, self._notes = self._notes, {}
        return gradients, Findings(found, self.buffers.scan(), self._terms.take(), scaling, notes)

    def _empty_sparse_gradients(self) -> None:
        # Rows that stay listed would count as touched, zero or not.
        for parameter in self.roster.parameters:
            if parameter.grad is not None and parameter.grad.layout is not torch.strided:
                parameter.grad = None

    def _follow_changes(self) -> None:
        if not self.roster.is_current():
            self._survey()
        elif self.weights.unproven:  # the model may have been wrapped since, as trainers do
            self.ranks.survey()
        # A wrapper may also have cast the buffers through `.data`, which `is_current` does not see.
        if self.weights.unproven or not self.buffers.is_current():
            self.buffers.follow(self.roster)
        if self.weights.unproven:
            self.reporter.doubt_model()

    def _survey(self) -> None:
        self.roster.update()
        self.ranks.survey()
        self.weights.follow_roster()
        self.buffers.follow(self.roster)
        self._hooks.follow(self.roster.modules, self.optimizers)

    def loaded(self, owner: nn.Module | Optimizer) -> None:
        """What a module, or an optimizer, has just loaded is the state to return to from now on."""
        if isinstance(owner, nn.Module):
            self.weights.excuse(owner.parameters(recurse=False))
            self.buffers.renew(owner)
        else:  # the model may have been filled in place, past its hooks
            self.weights.excuse([*self.roster.parameters, *self.roster.others])
            self.buffers.renew()

    def run_closure(self, closure: Callable[[], Any]) -> Any:
        try:
            with torch.enable_grad():
                return closure()
        except BaseException:
            self._terms, self._notes = Terms(), {}
            with contextlib.suppress(Exception):  # the closure's error is the one to tell, whatever it broke
                for optimizer in self.optimizers:  # or they would outlive the terms that speak against them
                    optimizer.zero_grad()
                self._follow_changes()
                self.buffers.settle(self.buffers.scan(), skipped=True, audit=True)
            raise

    @outside_dynamo
    def watch(self, terms: Mapping[str, Any]) -> None:
        self._terms.add(terms)

    @outside_dynamo
    def note(self, values: Mapping[str, Any]) -> None:
        self._notes.update(to_plain(values))

    def catch_up(self, may_raise: bool = True) -> "Supervisor":
        """Bring `last`, `record` and the reports up to date. A guard that waits always is."""
        return self

    def save(self) -> dict[str, Any]:
        return saving.save_record(self.catch_up(may_raise=False).record)

    def load(self, state: Mapping[str, Any]) -> None:
        saving.load_record(self.record, state)
        self.reporter.start_over()
        self.weights.start_over()

    def __getstate__(self) -> tuple[Any, ...]:
        roster, saved = self.roster, self.save()  # first, since it brings the rest up to date
        return (
            self.optimizers,
            roster.model,
            roster.tables(),
            self.options,
            self.ranks.process_group,
            saved,
            self.reporter.incident,
            self._terms,
            self._notes,
            Memory(self.buffers.entries, self.weights.excused, self.last, list(self.reporter.history)),
        )

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        optimizers, model, tables, options, group, saved, incident, terms, notes, *rest = state
        memory = rest[0] if rest else _NO_MEMORY  # an older pickle has none
        fill_in(tables)
        type(self).__init__(self, optimizers, model, options, group, memory)
        self.load(saved)
        self.reporter.history.extend(memory.history)
        self.reporter.incident, self._terms, self._notes = incident, terms, notes
