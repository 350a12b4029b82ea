"""Reports that wait for the other ranks.

With wait=False each rank hears of a step when it happens to: early if it reads `last`, or has to wait for a
step. But to pool the evidence of a bad step is a collective, and a rank that raised alone would leave the
rest waiting. So every rank holds a report for a fixed number of steps, or until a step at which all wait.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from gradsan.guarding.findings import Findings


class HeldReports:
    def __init__(self) -> None:
        self._line: deque[Findings] = deque()  # one that is no longer `is_held` has been told
        self._overdue = 0  # how many of them came no later than a step at which all ranks waited

    def hold(self, findings: Findings) -> None:
        findings.is_held = True
        self._line.append(findings)
        if findings.consensus is not None and findings.consensus.all_wait:
            self._overdue = len(self._line)

    def has_news(self) -> bool:
        return any(findings.is_held and findings.verdict.is_news for findings in self._line)

    def due(self, room: int) -> Iterator[Findings]:
        """Takes out the oldest until at most `room` are left. Every rank gets the same steps."""
        while self._overdue or len(self._line) > room:
            self._overdue = max(self._overdue - 1, 0)
            yield self._line.popleft()

    def give_up(self) -> list[Findings]:
        """Returns the reports not yet logged. Each keeps its place, since other ranks may still pool it."""
        untold = [findings for findings in self._line if findings.is_held]
        self._line = deque(replace(findings, is_held=False, damage=None) for findings in self._line)
        return untold
