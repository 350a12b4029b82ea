"""The host's side of the journal in csrc/guard/deferred.h, which a device writes and the host reads late."""

import ctypes
import logging
import struct
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from gradsan import _native
from gradsan.guarding.reporting import Event, figures_of
from gradsan.stats import Stats

# How far the host may run ahead of the reports. Broken weights take two such delays to be heard of: one for
# the step that prompts the check, and one for its answer.
MOST_UNHEARD = 48

_REPORT = struct.Struct(f"{_native.Verdict.size}s2q")
_RECORD_BYTES = len(_native.merge_ledgers(0, [], []))
_SPARE_TERMS = 64

logger = logging.getLogger("gradsan")


class Labels(NamedTuple):
    """What the host knows of a step, and the device does not."""

    gradients: Sequence[str]
    buffers: Sequence[str]
    terms: Sequence[str]
    notes: dict[str, Any]

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Of the parts of an event, after its report."""
        gradients, buffers = 1 + len(self.gradients), 1 + len(self.buffers)
        return 8 * len(self.terms), _RECORD_BYTES * gradients, _RECORD_BYTES * buffers


class Report(NamedTuple):
    verdict: _native.Verdict
    ticket: int  # which `Labels` it goes with. A graph's replays share one.
    event: int  # the number of its evidence in the ring of events, or 0 for none


class Heard(NamedTuple):
    report: Report
    event: Event | None


class Journal:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.reports = self._shared_memory(_native.JOURNAL_STEPS * _REPORT.size)
        self.events = self._shared_memory(0)
        self.event_bytes = 0
        self.step = 0  # the latest that was heard of
        self.captured = False
        self._event = 0
        self._tickets = 0
        self._labels: dict[int, Labels] = {}
        self._unheard: deque[tuple[int, torch.cuda.Event | None]] = deque()

    def _shared_memory(self, size: int) -> torch.Tensor:
        # A kernel can write to pinned memory, so a report needs no copy, and no call from the host.
        return torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=self._device.type == "cuda")

    def has_room(self, labels: Labels) -> bool:
        return _REPORT.size + sum(labels.sizes) <= self.event_bytes

    def make_room(self, labels: Labels) -> None:
        """Only once all has been heard."""
        if self.has_room(labels):
            return
        if self.captured:
            raise ValueError("the guard has more tensors to check than when a CUDA graph captured its step")
        self.event_bytes = _REPORT.size + sum(labels.sizes) + 8 * _SPARE_TERMS
        self.events = self._shared_memory(_native.JOURNAL_EVENTS * self.event_bytes)

    def issue_ticket(self, labels: Labels) -> int:
        self._tickets += 1
        self._labels[self._tickets] = labels
        return self._tickets

    def expect(self, ticket: int) -> None:
        """The step with this ticket has been queued."""
        finished = None
        if self._device.type == "cuda":
            finished = torch.cuda.Event()
            finished.record(torch.cuda.current_stream(self._device))
        self._unheard.append((ticket, finished))

    def _has_finished(self, finished: torch.cuda.Event | None) -> bool:
        return finished is None or finished.query()

    def hear_finished(self, in_lockstep: bool) -> Iterator[Heard]:
        """The earlier steps that are done. Waits only for one that is MOST_UNHEARD steps old.

        In lockstep a GPU is heard with just that delay, so that all ranks raise at the same step.
        """
        unheard = self._unheard
        while len(unheard) > 1:
            ticket, finished = unheard[0]
            held_back = in_lockstep and finished is not None
            if len(unheard) <= MOST_UNHEARD and (held_back or not self._has_finished(finished)):
                return
            unheard.popleft()
            if finished is not None:
                finished.synchronize()
            self.step += 1
            yield self._hear(self._report(self.step))
            del self._labels[ticket]

    def hear_all(self, steps: int, events: int) -> list[Heard]:
        """Of a device that is idle, and has counted so many. Replays may have gone round either ring."""
        first_event = max(self._event, events - _native.JOURNAL_EVENTS) + 1
        if overwritten := first_event - self._event - 1:
            logger.warning("%d bad or repaired steps were replayed too long ago to be described", overwritten)
        first_step = max(self.step, steps - _native.JOURNAL_STEPS) + 1
        older = (self._event_report(number) for number in range(first_event, events + 1))
        reports = [report for report in older if report.verdict.step < first_step]
        reports += map(self._report, range(first_step, steps + 1))
        heard = [self._hear(r if r.event >= first_event else r._replace(event=0)) for r in reports]
        self.step, self._event = steps, events
        while self._unheard:
            del self._labels[self._unheard.popleft()[0]]
        return heard

    def _report(self, step: int) -> Report:
        return _read_report(self.reports.data_ptr() + step % _native.JOURNAL_STEPS * _REPORT.size)

    def _event_address(self, number: int) -> int:
        return self.events.data_ptr() + number % _native.JOURNAL_EVENTS * self.event_bytes

    def _event_report(self, number: int) -> Report:
        return _read_report(self._event_address(number))

    def _hear(self, report: Report) -> Heard:
        if not report.event:
            return Heard(report, None)
        self._event = report.event
        labels = self._labels[report.ticket]
        address, parts = self._event_address(report.event) + _REPORT.size, []
        for size in labels.sizes:
            parts.append(ctypes.string_at(address, size))
            address += size
        terms = dict(zip(labels.terms, memoryview(parts[0]).cast("d"), strict=True))
        gradients = Stats(parts[1], labels.gradients, False, "cpu")
        mended = figures_of(Stats(parts[2], labels.buffers, False, "cpu"))
        return Heard(report, Event(report.verdict, gradients, terms, labels.notes, mended))


def _read_report(address: int) -> Report:
    verdict, ticket, event = _REPORT.unpack(ctypes.string_at(address, _REPORT.size))
    return Report(_native.Verdict.from_bytes(verdict), ticket, event)
