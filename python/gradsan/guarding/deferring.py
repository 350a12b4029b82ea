"""guard(wait=False): the device judges each step, and the host hears later.

A step that the device cannot judge alone, such as the first, waits and goes the usual way. Between such
steps the device holds the true records, and the host's are out of date.
"""

import atexit
import contextlib
import copy
import functools
import logging
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.optim import Optimizer

from gradsan.guarding.device_judge import DeviceJudge, can_judge_on
from gradsan.guarding.findings import NOTHING, Findings, with_ledger
from gradsan.guarding.journal import Heard, Labels
from gradsan.guarding.outcome import NonFiniteError, StepReport
from gradsan.guarding.reporting import Event
from gradsan.guarding.scaling import Scaling, forget_scaling
from gradsan.guarding.steady import Steady, check_setup
from gradsan.guarding.supervisor import Supervisor, outside_dynamo
from gradsan.guarding.weights import Damage
from gradsan.ops import scale, scan

logger = logging.getLogger("gradsan")

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _exclusive(method: _Method) -> _Method:
    """Reading `last` moves the journal on, and a logging thread may do that while another steps."""

    @functools.wraps(method)
    def locked(self: "DeferringSupervisor", *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            return method(self, *args, **kwargs)

    return cast(_Method, locked)


class DeferringSupervisor(Supervisor):
    _judge: DeviceJudge | None = None
    _on_device = False  # whether the judge holds the true records
    _failure: NonFiniteError | None = None  # a stop is final until a load
    _untold = False  # whether the user has yet to hear of that

    def __init__(self, *args: Any) -> None:
        self._lock = threading.RLock()
        super().__init__(*args)
        check_setup(self.roster, self.buffers)
        self._steady = Steady(self.roster, self.buffers)
        self._labels = Labels((), (), (), {})  # of the step in progress
        self._waits = True  # whether that step does
        self._latest: Findings | None = None  # of the latest step that was queued, until all is heard
        self._captured: dict[int, Findings] = {}  # by ticket
        self._weights_scan = NOTHING  # for the next verdict
        _open.add(self)

    @outside_dynamo
    @_exclusive
    def admit(self, scaling: Scaling) -> bool:
        judge, capturing = self._judge, self._is_capturing()
        self._labels = Labels(self.roster.names, self.buffers.names, self._terms.names(), self._notes)
        self._waits = not self._can_defer()
        if self._waits or judge is None:
            return self._admit_waiting(scaling, capturing)
        if self._captured and not capturing:
            self._hear_all()  # the host cannot count replays, so it would not know this step's number

        gradients, findings = self._look(scaling)
        ticket = judge.journal.issue_ticket(self._labels)
        weights = NOTHING if capturing else self._weights_scan
        if not capturing:
            self._latest = findings  # before the launch, so that an interrupt cannot hide that from the host
        judge.judge(ticket, findings, weights, self.weights.excused_inf)
        scale(gradients, judge.factor)
        for optimizer in self.optimizers:
            optimizer.found_inf = judge.found_inf  # type: ignore[attr-defined]

        if capturing:
            judge.journal.captured = True
            self._captured[ticket] = findings
        else:
            judge.journal.expect(ticket)
            self._weights_scan = NOTHING
        return True

    @outside_dynamo
    @_exclusive
    def review(self) -> None:
        if self._waits or self._judge is None:
            self._review_waiting()
        else:
            self._release_optimizers()
            if self._is_capturing():
                return
            self._report(self._judge.journal.hear_finished(in_lockstep=self.ranks.topology is not None))
            if self.weights.due:
                tensors, self.weights.due = self.weights.tensors()[1], False
                self._weights_scan = scan([t for t in tensors if t.device == self._judge.device])
        self._raise_failure()

    @outside_dynamo
    def watch(self, terms: Mapping[str, Any]) -> None:
        self.ranks.refuse_deferring(watched=True)
        super().watch(terms)

    def abandon(self) -> None:
        self._judged = None
        self._steady.forget()  # the journal may have been left halfway, so the next step hears all
        self._release_optimizers()

    def _release_optimizers(self) -> None:
        for optimizer in self.optimizers:
            forget_scaling(optimizer)

    def _is_capturing(self) -> bool:
        parameters = self.roster.parameters
        return bool(parameters) and parameters[0].is_cuda and torch.cuda.is_current_stream_capturing()

    def _can_defer(self) -> bool:
        return (
            self._judge is not None
            and self._on_device
            and not (self._failure or self.weights.unproven)
            and self._steady.holds()
            and self._judge.journal.has_room(self._labels)
        )

    # Steps that wait

    def _admit_waiting(self, scaling: Scaling, capturing: bool) -> bool:
        if capturing:
            raise ValueError(
                "this step has to wait for the GPU, which a capture forbids. Take a few good steps just like "
                "it before the capture, and again after loading a checkpoint or changing the model."
            )
        self._take_back()
        self._release_optimizers()  # Ctrl-C may have cut `abandon` short
        if self._failure is not None:  # some stops are decided by the host, unknown to the record
            self.record.halt()
        check_setup(self.roster, self.buffers)
        return super().admit(scaling)

    def _review_waiting(self) -> None:
        if self._failure is None:
            try:
                super().review()
            except NonFiniteError as error:
                self._failure = copy.copy(error)  # without the traceback, whose frames hold tensors
        self._steady.remember(updated=not self.last.skipped)
        self._hand_over()

    def _take_back(self) -> None:
        self._hear_all()
        self._on_device = False

    def _hand_over(self) -> None:
        parameters = self.roster.parameters
        if not parameters or not can_judge_on(parameters[0].device):
            return  # the kernels have failed, a warning has said so, and every step waits
        if self._judge is None or self._judge.device != parameters[0].device:
            self._judge = DeviceJudge(parameters[0].device)
        self._judge.journal.make_room(Labels(self.roster.names, self.buffers.names, self._labels.terms, {}))
        self._judge.upload(self.record, self.buffers.entries)
        self._on_device = True

    # Hearing from the device

    @_exclusive
    def catch_up(self, may_raise: bool = True) -> Supervisor:
        self._hear_all()
        if may_raise and self._untold:
            self._raise_failure()
        return self

    def _hear_all(self) -> None:
        """Waits for the device, and brings the host up to date."""
        judge = self._judge
        if judge is None or not self._on_device or not (self._latest or self._captured):
            return
        self.record, buffer_records, events = judge.download()
        self.buffers.adopt(buffer_records)
        heard = judge.journal.hear_all(self.record.counts.steps, events)
        if not heard:
            return
        verdict, ticket, _ = heard[-1].report
        findings = self._captured.get(ticket, self._latest)
        assert findings is not None
        findings, self._latest = findings.fetched(), None
        gradients = with_ledger(findings.gradients, findings.gradients._ledger())
        self.last = StepReport(verdict, gradients, findings.terms)
        self._report(heard)

        unchecked, self._weights_scan = self.weights.due or self._weights_scan is not NOTHING, NOTHING
        if unchecked and not self._failure and (damage := self.weights.check()):
            self._report_event(Event(verdict, gradients, findings.terms, findings.notes, []), damage)

    def _report(self, heard: Iterable[Heard]) -> None:
        for (verdict, _, _), event in heard:
            self.reporter.history.append(verdict)
            self.weights.count(verdict)
            if event is not None and self._failure is None:
                self._report_event(event, self.weights.check() if verdict.stop else None)

    def _report_event(self, event: Event, damage: Damage | None) -> None:
        self._failure = self.reporter.report(*self.ranks.confer(event, damage))
        self._untold = self._failure is not None

    def _raise_failure(self) -> None:
        if self._failure is not None:
            self._untold = False
            raise copy.copy(self._failure)

    @_exclusive
    def close(self) -> None:
        """Log what no later step will."""
        self._take_back()
        if self._untold:
            self._untold = False
            logger.warning("%s", self._failure)

    def __del__(self) -> None:
        # The wait also keeps a queued kernel from writing to the journal once that is freed.
        with contextlib.suppress(Exception):
            if self._on_device and not self._is_capturing():
                self.close()

    # Loading

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        self.close()
        try:
            yield
            self.record.resume()
            self._failure = None
        finally:
            if self._captured:  # a replay may come before the next step
                self._hand_over()

    @_exclusive
    def loaded(self, owner: nn.Module | Optimizer) -> None:
        with self._loading():
            super().loaded(owner)
            self._steady.forget()

    @_exclusive
    def load(self, state: Mapping[str, Any]) -> None:
        with self._loading():
            super().load(state)

    def run_closure(self, closure: Callable[[], Any]) -> Any:
        raise ValueError("wait=False takes no closure: run the forward and backward pass before step()")


_open: "weakref.WeakSet[DeferringSupervisor]" = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for supervisor in list(_open):
        supervisor.__del__()
