"""The queue of late reports: the host's side of the rings in csrc/guard/deferred.h."""

import ctypes
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from gradsan import _native
from gradsan._native import Report
from gradsan.diagnose.incident import TensorFigures
from gradsan.guarding.findings import Findings
from gradsan.guarding.loss_terms import Term
from gradsan.stats import Stats

# How far the host may run ahead of the reports. Broken weights take two such delays to be heard of: one for
# the step that prompts the check, and one for its answer.
MOST_UNHEARD = 48

_SPARE_TERMS = 64


def lockstep_delay(device: torch.device) -> int:
    """How many steps late several ranks all hear of a step, so that they warn and raise together."""
    return MOST_UNHEARD if device.type == "cuda" else 1


def _part_sizes(terms: int, gradients: int, buffers: int) -> tuple[int, int, int]:
    """The bytes that follow the report in a step's evidence: two doubles a term, and two ledgers."""
    return 16 * terms, _native.RECORD_BYTES * (1 + gradients), _native.RECORD_BYTES * (1 + buffers)


class ReportQueue:
    def __init__(self, device: torch.device, warn: Callable[[str], None]) -> None:
        self._device, self._warn = device, warn
        self.reports = self._shared_memory(_native.REPORT_SLOTS * Report.size)
        self.evidence = self._shared_memory(0)
        self.evidence_bytes = 0
        self.heard_step = 0
        self.captured = False
        self._heard_evidence = 0
        self._tickets = 0
        # What the host knows of a step and the device does not, with the names of the buffers. A graph's
        # replays share one ticket.
        self._by_ticket: dict[int, tuple[Findings, Sequence[str]]] = {}
        self._unheard: deque[tuple[int, torch.cuda.Event | None]] = deque()

    def _shared_memory(self, size: int) -> torch.Tensor:
        # A kernel can write to pinned memory, so a report needs no copy, and no call from the host.
        return torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=self._device.type == "cuda")

    def has_room(self, terms: int, gradients: int, buffers: int) -> bool:
        return Report.size + sum(_part_sizes(terms, gradients, buffers)) <= self.evidence_bytes

    def make_room(self, terms: int, gradients: int, buffers: int) -> None:
        """Call it only when no report is outstanding, since it may replace the memory for the evidence."""
        if self.has_room(terms, gradients, buffers):
            return
        if self.captured:
            raise ValueError("the guard has more tensors to check than when a CUDA graph captured its step")
        self.evidence_bytes = Report.size + sum(_part_sizes(terms + _SPARE_TERMS, gradients, buffers))
        self.evidence = self._shared_memory(_native.EVIDENCE_SLOTS * self.evidence_bytes)

    def issue_ticket(self, findings: Findings, buffer_names: Sequence[str], captured: bool) -> int:
        self._tickets += 1
        self._by_ticket[self._tickets] = findings, buffer_names
        self.captured |= captured
        return self._tickets

    def expect(self, ticket: int) -> None:
        """The step with this ticket has been queued."""
        finished = None
        if self._device.type == "cuda":
            finished = torch.cuda.Event()
            finished.record(torch.cuda.current_stream(self._device))
        self._unheard.append((ticket, finished))

    @property
    def unheard(self) -> int:
        return len(self._unheard)

    @property
    def next_step(self) -> int:
        """The number of the step that will be queued next."""
        return self.heard_step + len(self._unheard) + 1

    def _has_finished(self, finished: torch.cuda.Event | None) -> bool:
        return finished is None or finished.query()

    def finished(self, in_lockstep: bool) -> Iterator[Findings]:
        """The earlier steps that are done. Waits only for one that is MOST_UNHEARD steps old.

        In lockstep each is heard after just the `lockstep_delay`, however soon it is done.
        """
        unheard, most = self._unheard, lockstep_delay(self._device) if in_lockstep else MOST_UNHEARD
        while len(unheard) > 1:
            ticket, finished = unheard[0]
            if len(unheard) <= most and (in_lockstep or not self._has_finished(finished)):
                return
            unheard.popleft()
            if finished is not None:
                finished.synchronize()
            self.heard_step += 1
            yield self._findings(self._report_of(self.heard_step))
            del self._by_ticket[ticket]

    def all(self, steps: int, evidence_count: int) -> list[Findings]:
        """Every unread step of an idle device, given its counts of steps and of steps that left evidence.

        A CUDA graph's replays may have overwritten the oldest entries of either ring.
        """
        oldest = max(self._heard_evidence, evidence_count - _native.EVIDENCE_SLOTS) + 1
        if overwritten := oldest - self._heard_evidence - 1:
            self._warn(f"{overwritten} bad or repaired steps were replayed too long ago to be described")
        first_step = max(self.heard_step, steps - _native.REPORT_SLOTS) + 1
        older = (_read_report(self._evidence_at(number)) for number in range(oldest, evidence_count + 1))
        reports = [report for report in older if report.verdict.step < first_step]
        reports += map(self._report_of, range(first_step, steps + 1))
        for report in reports:
            if report.evidence < oldest:
                report.evidence, report.verdict.is_news = 0, False
        heard = list(map(self._findings, reports))
        self.heard_step, self._heard_evidence = steps, evidence_count
        while self._unheard:
            del self._by_ticket[self._unheard.popleft()[0]]
        return heard

    def _report_of(self, step: int) -> Report:
        return _read_report(self.reports.data_ptr() + step % _native.REPORT_SLOTS * Report.size)

    def _evidence_at(self, number: int) -> int:
        return self.evidence.data_ptr() + number % _native.EVIDENCE_SLOTS * self.evidence_bytes

    def _findings(self, report: Report) -> Findings:
        """If the step left no evidence, the figures of its tensors and terms are still on the device."""
        queued, buffer_names = self._by_ticket[report.ticket]
        findings = replace(queued, verdict=report.verdict, consensus=queued.consensus and report.consensus)
        if not report.evidence:
            return findings
        self._heard_evidence = report.evidence
        names = queued.gradients.keys()
        address, parts = self._evidence_at(report.evidence) + Report.size, []
        for size in _part_sizes(len(queued.terms), len(names), len(buffer_names)):
            parts.append(ctypes.string_at(address, size))
            address += size
        numbers = memoryview(parts[0]).cast("d")
        findings.terms = dict(zip(queued.terms, map(Term, numbers[::2], numbers[1::2]), strict=True))
        findings.gradients = Stats(parts[1], names, False, queued.gradients.backend)
        findings.restored = TensorFigures.of_each(Stats(parts[2], buffer_names, False, "cpu"))
        return findings


def _read_report(address: int) -> Report:
    return Report.from_bytes(ctypes.string_at(address, Report.size))
