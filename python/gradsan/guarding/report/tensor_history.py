"""Each tensor's gradient norm and weight norm at intervals, from scans that the guard makes anyway."""

import bisect
import math
from array import array
from collections import deque
from operator import attrgetter
from typing import Any

from gradsan import _native
from gradsan.diagnose.history import Sample, TensorNorms
from gradsan.guarding.findings import Findings
from gradsan.guarding.ranks import Ranks
from gradsan.guarding.report.past_steps import most_crowded
from gradsan.stats import COLUMNS

_MOST_SAMPLES, _SAFE_SAMPLES = 64, 16  # the latest of them are never thinned
_SPACING = 16  # unless someone asks, the next sample waits until the run is longer by one part in so many
_LONGEST_WAIT = 256  # further steps, for a check of the weights to go with it
_NORM = COLUMNS.index("norm")


class TensorHistory:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._gradients: list[Sample] = []
        self._weights: list[Sample] = []
        self._shard_of_rank: int | None = None
        self._next_sample = 0
        # The run-up to an incident, which is read only if one comes.
        self._last_steps: deque[Findings] = deque(maxlen=10)
        self._last_batch_ends: deque[Findings] = deque(maxlen=8)
        self._last_checks: deque[Findings] = deque(maxlen=8)

    def add(self, new: list[Findings], count: int, ends_batch: bool) -> None:
        """`count` is that of the steps so far."""
        self._last_steps.extend(new)
        if ends_batch:
            self._last_batch_ends.append(new[-1])
        checks = list(filter(attrgetter("weights"), new))
        if count >= self._next_sample + (0 if checks else _LONGEST_WAIT):
            self._next_sample = count + count // _SPACING
            self._sample(checks.pop(0) if checks else new[-1])
        self._last_checks.extend(checks)

    def norms(self) -> tuple[TensorNorms, TensorNorms]:
        """Of the gradients, and of the weights."""
        for held in (self._last_checks, self._last_batch_ends, self._last_steps):
            while held:
                self._sample(held.popleft())
        rank = self._shard_of_rank
        return TensorNorms(list(self._gradients), rank), TensorNorms(list(self._weights), rank)

    def load(self, gradients: TensorNorms, weights: TensorNorms) -> None:
        self._gradients, self._weights = list(gradients.samples), list(weights.samples)
        self._shard_of_rank = weights.shard_of_rank

    def _sample(self, findings: Findings) -> None:
        _insert(self._gradients, _gradient_sample(findings))
        _insert(self._weights, _weight_sample(findings))
        if (topology := self._ranks.topology) is not None and not topology.is_replicated:
            self._shard_of_rank = findings.blame.rank


def _weight_sample(findings: Findings) -> Sample | None:
    if findings.weights is None:
        return None
    names, rows = findings.weights
    norms = rows[: len(names), _NORM].tolist()
    if findings.damage is not None:
        broken = {tensor.name for tensor in findings.damage.tensors if tensor.nonfinite}
        norms = [math.nan if name in broken else norm for name, norm in zip(names, norms, strict=True)]
    return Sample(findings.verdict.step, names, array("d", norms))


def _gradient_sample(findings: Findings) -> Sample | None:
    verdict = findings.verdict
    names: Any = findings.gradients._names
    if isinstance(ledger := findings.gradients._source, bytes):
        norms = array("d", _native.figure_rows(ledger))[_NORM :: len(COLUMNS)]
        spoiled = _native.bad_positions(ledger)
    elif findings.copied_gradients is not None and not verdict.skipped:
        norms, spoiled = array("d", findings.copied_gradients.rows[:, _NORM].tolist()), []
    else:
        return None  # they lie on a GPU
    if (scale := findings.gradient_scale(math.hypot(*norms))) != 1:
        norms = array("d", [norm / scale for norm in norms])
    for position in spoiled:
        norms[position] = math.nan
    return Sample(verdict.step, names, norms, verdict.skipped)


def _insert(samples: list[Sample], new: Sample | None) -> None:
    if new is None or not new.norms:
        return
    place = bisect.bisect_left(samples, new.step, key=attrgetter("step"))
    if place == len(samples) or samples[place].step != new.step:
        samples.insert(place, new)
    if len(samples) > _MOST_SAMPLES:
        del samples[most_crowded([sample.step for sample in samples[: 1 - _SAFE_SAMPLES]], samples[-1].step)]
