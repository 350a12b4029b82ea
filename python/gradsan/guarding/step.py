"""One guarded step: measure, agree, decide, update, commit or restore, report."""

import atexit
import contextlib
import copy
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradsan._native import Batch
from gradsan.arrays import collect, collect_grads
from gradsan.compat.dynamo import compiles_only_callees, never_compiled
from gradsan.compat.grad_scaler import NO_SCALER, Scaling
from gradsan.distributed.collectives import Group
from gradsan.guarding.accumulation import Accumulator
from gradsan.guarding.device_judge import DeviceJudge
from gradsan.guarding.findings import Findings
from gradsan.guarding.judge import HostJudge, Judge
from gradsan.guarding.loss_terms import LossTerms
from gradsan.guarding.options import Options
from gradsan.guarding.ranks import Ranks
from gradsan.guarding.recovery.rollback import Recovery
from gradsan.guarding.report.log import GuardLog
from gradsan.guarding.report.reporter import Reporter
from gradsan.guarding.report.step_report import NonFiniteError
from gradsan.guarding.settings import check_settings
from gradsan.guarding.state import saving
from gradsan.guarding.state.loading import LoadHooks
from gradsan.guarding.state.model_state import ModelState
from gradsan.ops import measure


class StepRunner:
    """All that a guard is, but for its face as an optimizer. Trainers copy that face, and share this."""

    def __init__(
        self, optimizers: Sequence[Optimizer], model: nn.Module | None, options: Options, group: Group | None
    ) -> None:
        self.optimizers, self.options = optimizers, options
        self.log = GuardLog(options.name, optimizers)
        self.state = ModelState(optimizers, model, options, self.log)
        self.ranks = Ranks(self.state.tensors, options, group, self.log)
        self.host = HostJudge(options.new_record(), self.state, self.ranks)
        self.device = None if options.wait else DeviceJudge(self.host, self.state, options, self.log)
        self.accumulator = Accumulator(self.host, self.state)
        self.recovery = Recovery(self.host, self.state, self.log) if options.rollback else None
        self.reporter = Reporter(options, optimizers, self.ranks, self.log)
        self.terms, self.notes = LossTerms(), dict[str, Any]()
        self.last = Findings()
        self._repair = (0.0, 0.0, 0.0) if options.on_nonfinite == "zero" else None
        self._lock = threading.RLock()  # a logging thread may ask for late reports while another steps
        self._stop: NonFiniteError | None = None  # without waiting, a stop is final until a load
        self._stop_is_untold = False
        self._load_hooks = LoadHooks(self.loaded)
        if self.device is not None:
            _not_waiting.add(self)

    def start(self, may_communicate: bool = True) -> None:
        """Makes the first copies, and refuses a setup that cannot be protected."""
        self.state.follow_changes()
        self._load_hooks.follow(self.state.tensors.modules, self.optimizers)
        self.ranks.survey(may_communicate)
        if self.device is not None:
            self.device.check_setup()

    @compiles_only_callees
    def step(
        self, update: Callable[[], object], scaling: Scaling = NO_SCALER, given_up: bool = False
    ) -> bool:
        """Returns whether `update` was called. `wait` only chooses the judge: the host, or the device."""
        with self._lock:
            try:
                judge, gradients, findings = self._measure(scaling, given_up)
                updates = self._decide(judge, gradients, findings)
                if updates and self.recovery is not None:
                    self.recovery.update_under_limits(update)
                elif updates:
                    update()
                self._commit_and_report(judge, findings)
            except BaseException:
                self._abandon()
                raise
        return updates

    @never_compiled
    def _measure(self, scaling: Scaling, given_up: bool) -> tuple[Judge, Batch, Findings]:
        findings, self.notes = Findings(self.notes, scaling, given_up, {}), {}
        self.accumulator.close(findings, self.terms)
        if self.terms.values:
            findings.terms = self.terms.take()
        self.log.count_step()
        try:
            judge = self._choose_judge(findings)
            if self.state.weights.unproven:
                self.state.warn_of_setup()
                self.state.check_weights(findings)
            check_settings(findings, self.state.tensors, self.reporter.alarms, judge is self.host)
            if self.recovery is not None:
                self.recovery.prepare(findings)
            gradients = collect_grads(self.ranks.shards(), self.state.tensors.names)
            findings.gradients = measure(gradients, False, self._repair)
            findings.buffers = judge.scan_buffers()
        except (TypeError, ValueError, torch.OutOfMemoryError) as error:
            if self.device is not None and not self.device.is_capturing() and self.ranks.hear_late():
                return self.host, self._refuse_late(findings, error), findings
            self.ranks.share_failure(error)  # the others are waiting to agree
            raise
        return judge, gradients, findings

    def _refuse_late(self, findings: Findings, error: Exception) -> Batch:
        """Gives the step up, so that this rank stays in step with those whose devices skip it."""
        self._take_back()
        findings.given_up, findings.refusal = True, copy.copy(error)  # a traceback would hold tensors
        nothing = collect(dict.fromkeys(self.state.tensors.names), write=True)
        findings.gradients, findings.buffers = measure(nothing), self.host.scan_buffers()
        return nothing

    @never_compiled
    def _decide(self, judge: Judge, gradients: Batch, findings: Findings) -> bool:
        """The ranks agree, and the gradients are unscaled, clipped or cleared."""
        updates = judge.decide(gradients, findings)
        if judge is self.host:
            self.last = findings  # now, for the optimizer's hooks
            if self.recovery is not None and updates:
                self.recovery.before_update(findings)
        return updates

    @never_compiled
    def _commit_and_report(self, judge: Judge, findings: Findings) -> None:
        try:
            for decided in judge.commit(findings):  # this step, or earlier ones that a device has finished
                self._report(decided, is_late=judge is not self.host)
            for released in () if self.device is None else self.device.release():
                self._report(released, is_late=True)
        finally:
            if self.device is not None and judge is self.host:
                self.device.take_over(findings)
        if self._stop is not None and not (self.device and self.device.is_capturing()):
            self._raise_stop()

    def _choose_judge(self, findings: Findings) -> Judge:
        if (device := self.device) is None:
            if not self.state.is_current():
                self._follow_changes()
            return self.host
        if self.recovery is not None and device.is_capturing():
            raise ValueError("rollback=True cannot work in a CUDA graph, whose replays the host does not see")
        device.refuse_changes_in_capture()
        self._follow_changes()
        needs_host = self._stop is not None or (self.recovery is not None and self.recovery.needs_host())
        if not needs_host and device.can_judge(findings):
            if device.has_replays():  # the host cannot count them, so it would not know this step's number
                self.catch_up()
            return device
        device.prepare_to_wait()
        self._take_back()
        if self._stop is not None:  # the host decides some stops, unknown to the record
            self.host.record.stop = self.host.record.stop or "damage"
        return self.host

    def _follow_changes(self) -> None:
        if self.state.follow_changes():
            self._load_hooks.follow(self.state.tensors.modules, self.optimizers)
            self.ranks.survey()

    def _report(self, findings: Findings, is_late: bool) -> None:
        if findings.is_held:
            return
        if self.recovery is not None:
            self.recovery.follow(findings, is_late)
        if self._stop is not None:
            self.reporter.history.add(findings)
        elif error := self.reporter.report(findings):
            self._stop, self._stop_is_untold = error, True

    def _raise_stop(self) -> None:
        assert self._stop is not None
        error, self._stop_is_untold = copy.copy(self._stop), False  # a traceback would hold tensors
        if self.options.wait:  # a caller who catches the error may try another step
            self._stop = None
        raise error

    @never_compiled
    def _abandon(self) -> None:
        self.host.fused.take_back()
        if self.options.wait:
            self._stop = None
        if self.device is not None:
            self.device.abandon()

    # Before a step

    @compiles_only_callees
    def run_closure(self, closure: Callable[[], Any]) -> Any:
        if self.device is not None:
            raise ValueError("wait=False takes no closure: run the forward and backward pass before step()")
        watches = self.ranks.expect_closure()
        try:
            with torch.enable_grad():
                loss = closure()
        except BaseException as error:
            with contextlib.suppress(Exception):  # the closure's error is the one to tell, whatever it broke
                self._drop_failed_pass(error)
            raise
        is_watched = "loss" in self.terms.values or "loss" in self.accumulator.watched
        if watches and isinstance(loss, Tensor | float) and not is_watched:
            self.watch({"loss": loss})
        return loss

    @never_compiled
    def _drop_failed_pass(self, error: BaseException) -> None:
        if isinstance(error, Exception) and self.ranks.others_await_verdict():
            self.notes["error"] = type(error).__name__
            self.step(lambda: None, given_up=True)
            return
        self.terms, self.notes = LossTerms(), {}
        self.accumulator.abandon()
        for optimizer in self.optimizers:  # or they would outlive the terms that speak against them
            optimizer.zero_grad()
        self.state.undo_forward()

    @never_compiled
    def watch(self, terms: Mapping[str, Any]) -> None:
        self.ranks.expect_terms()
        self.terms.add(terms)

    @never_compiled
    def accumulate(self, keeps_overflows: bool = False) -> bool:
        with self._lock:
            self.catch_up()
            if not self.accumulator.passes:
                self._follow_changes()
            return self.accumulator.judge_pass(self.terms, self.notes, keeps_overflows)

    # Between steps

    def catch_up(self, may_raise: bool = False) -> "StepRunner":
        """Brings `last`, the record and the reports up to date. A guard that waits always is."""
        if self.device is not None:
            with self._lock:
                for findings in self.device.finish():
                    self.last = findings
                    self._report(findings, is_late=True)
                if may_raise and self._stop_is_untold:
                    self._raise_stop()
        return self

    def finish_together(self) -> None:
        """At the end of training, on every rank: tells all that is outstanding, and raises a stop."""
        with self._lock:
            for findings in self.catch_up().host.release(0):
                self._report(findings, is_late=True)
            self.catch_up(may_raise=True)

    def _take_back(self) -> None:
        self.catch_up()
        if self.device is not None:
            self.device.hand_back()

    def close(self) -> None:
        """Logs what no later step will."""
        with self._lock:
            self._take_back()
            for findings in self.host.release_alone():
                self._report(findings, is_late=True)
            if self._stop_is_untold:
                self._stop_is_untold = False
                self.log.emit(str(self._stop))
            if self.recovery is not None:
                self.recovery.tell_unfinished()

    def __del__(self) -> None:
        # The wait also keeps a queued kernel from writing its report to memory that has been freed.
        try:
            if self.device is not None and not self.device.is_capturing():
                self.close()
        except Exception:  # at shutdown any module may be gone, contextlib too
            pass

    def loaded(self, owner: nn.Module | Optimizer) -> None:
        """What a module, or an optimizer, has just loaded is the state to return to from now on."""
        self.load(lambda: self.state.loaded(owner))
        if self.recovery is not None:
            self.recovery.loaded(owner)

    def save_state(self) -> dict[str, Any]:
        record = self.catch_up().host.record
        return saving.save_state(record, None if self.recovery is None else self.recovery.save())

    def load_state(self, state: Mapping[str, Any]) -> None:
        def change() -> None:
            recovery = saving.load_state(self.host.record, state)
            if self.recovery is not None:
                self.recovery.load(recovery)
            self.reporter.start_over()
            self.state.weights.start_over()

        self.load(change)

    def load(self, change: Callable[[], object]) -> None:
        """Has `change` take in a checkpoint, which also ends a stop."""
        with self._lock:
            self.close()
            try:
                change()
                self.host.record.stop, self._stop = None, None
            finally:
                if self.device is not None:
                    self.device.loaded()


_not_waiting: "weakref.WeakSet[StepRunner]" = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for runner in list(_not_waiting):
        runner.__del__()
