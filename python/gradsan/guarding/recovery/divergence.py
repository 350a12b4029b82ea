"""Tells a diverging loss from a noisy one, and holds the constants of recovery."""

import statistics
from itertools import islice

from gradsan.guarding.report.loss_level import LossLevel

# The loss has diverged when its median over so many steps is above its best level by both margins together.
DIVERGED_STEPS = 15
SPREADS, PROGRESS_SHARE = 1.5, 0.15
SUSPECT_STEPS = 5  # the same over so few steps means that the present state must not be kept

TRIAL_STEPS = 10  # losses by which a rollback is judged
RATE_FACTOR = 0.3  # of the rate at which the run broke
MOST_FRUITLESS = 3  # rollbacks without a new good state between them, before the run stops
RELAPSE_UPDATES = 200  # a fault that comes back within so many updates is no accident

# A state is taken every quarter of the steps so far, within these bounds, and is good after so many updates.
SHORTEST_INTERVAL, LONGEST_INTERVAL = 10, 100
PROOF_UPDATES = 10
HUGE_GROWTH = 1e4  # times the largest weight of the last good state; a flipped exponent bit gives 1e38


class Divergence(LossLevel):
    def median(self, steps: int) -> float:
        return statistics.median(islice(reversed(self.recent), steps))

    def _is_high(self, steps: int) -> bool:
        if self.first is None or len(self.recent) < steps:
            return False
        return self.median(steps) > self.best + SPREADS * self.spread + PROGRESS_SHARE * self.progress

    def has_diverged(self) -> bool:
        return self._is_high(DIVERGED_STEPS)

    def is_suspect(self) -> bool:
        return self._is_high(SUSPECT_STEPS)
