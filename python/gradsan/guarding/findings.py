"""What a step found, and how it reaches the host in one wait."""

import math
from typing import Any, NamedTuple

from gradsan import _native
from gradsan.guarding.scaling import UNSCALED, Scaling
from gradsan.stats import Stats, read_together

NOTHING = Stats(_native.merge_ledgers(0, [], []), None, False, "cpu")


class Totals(NamedTuple):
    """All that a verdict depends on: the arguments of GuardRecord.judge."""

    norm: float  # of the finite gradient values, under the loss scale
    max_abs: float
    nonfinite: float
    loss_scale: float
    overflow: bool
    bad_terms: bool
    broken_weights: bool


class Findings(NamedTuple):
    """Any of these may still be on its way on a GPU, until `fetched`."""

    gradients: Stats
    buffers: Stats
    terms: dict[str, Any]
    scaling: Scaling
    notes: dict[str, Any]

    def fetched(self) -> "Findings":
        """The same, with every number on the host."""
        if not self.terms and self.scaling is UNSCALED and self.gradients.backend == "cpu":
            return self
        gradients, buffers, grad_scale, found_inf, *sums = read_together(
            [self.gradients, self.buffers, *self.scaling, *self.terms.values()]
        )
        terms = dict(zip(self.terms, sums, strict=True))
        return Findings(gradients, buffers, terms, Scaling(grad_scale, found_inf), self.notes)

    def totals(self, broken_weights: bool) -> Totals:
        """Of findings that were fetched."""
        norm, max_abs, nonfinite = _native.ledger_totals(self.gradients._ledger())
        grad_scale, found_inf = self.scaling
        loss_scale = 1.0 if grad_scale is None else float(grad_scale)
        bad_terms = not all(map(math.isfinite, self.terms.values()))
        return Totals(norm, max_abs, nonfinite, loss_scale, bool(found_inf), bad_terms, broken_weights)


def with_ledger(stats: Stats, ledger: bytes) -> Stats:
    return Stats(ledger, stats._names, False, stats.backend)
