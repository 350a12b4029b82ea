"""Tells a diverging loss from a noisy one, and holds the constants of recovery.

They were settled on the tuning half of benchmarks/studies/survival.py.
"""

import math
import statistics
from collections import deque
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from gradsan.guarding.report.loss_level import LossLevel


class Rise(NamedTuple):
    """The median of the last `steps` losses is above the best level by more than each of the two margins."""

    steps: int
    spreads: float
    progress_share: float


# A rate is "new" while the loss has not improved at it. Then the rate is the likely cause of a rise.
# On noise alone, the median of 25 strays some 1.3 spreads above its best, and the median of 60 about one.
LONG_STEPS = 60
AT_NEW_RATE = Rise(25, spreads=2.5, progress_share=0.25), Rise(LONG_STEPS, spreads=1.5, progress_share=0.25)
# Otherwise the data or the objective is, and even a rollback that is undone wastes the batches of its trial.
AT_PROVEN_RATE = (Rise(LONG_STEPS, spreads=4, progress_share=0.5),)
HEALING_SHARE = 0.2  # a rise that shrinks by this much in a third of its steps is left to heal
SUSPECT_STEPS = 5  # a rise over so few steps means that the present state must not be kept
SPREAD_LOOKS = 10  # over which the usual spread is averaged, since that of one window can be small by chance
# A loss that has blown up has a spread to match, which must not excuse it. So the first spread counts for at
# most this many times the first loss, or the spread that a checkpoint saved.
WIDEST_FIRST_SPREAD = 4

LEVEL_STEPS, TRIAL_STEPS = 15, 10  # losses from before and after a rollback, by which it is judged
CLEARED_SHARE = 0.1  # of the rise: an old state whose first loss is within this of its own level is not stale
# Of the rate at which the run broke. A rising rate is well past the best one before the loss shows it.
RISING_RATE_FACTOR, RATE_FACTOR = 0.1, 0.2
MOST_FRUITLESS = 3  # rollbacks without a new good state between them, before the run stops
RELAPSE_UPDATES = 200  # a fault that comes back within so many updates is no accident

# A state is taken every quarter of the steps so far, within these bounds, and is good after so many updates.
SHORTEST_INTERVAL, LONGEST_INTERVAL = 10, 100
PROOF_UPDATES = 10
# Times the largest weight of the last good state. A flipped exponent bit gives 1e38, and a healthy regression
# on large targets 1e5.
HUGE_GROWTH = 1e12


class Divergence(LossLevel):
    def __init__(self) -> None:
        super().__init__()
        self.best_step = 0
        self._losses: deque[float] = deque(maxlen=LONG_STEPS)
        self._highest_rate = self._proven_rate = 0.0
        self._has_broken = False  # after which no rate counts as proven
        self._usual_spread, self._looks = 0.0, 0
        self._long_spread = math.inf
        self._is_starting = False
        self._is_suspect: bool | None = None  # until someone asks, as rollback does several times a step

    def add(self, step: int, loss: float, rate: float | None) -> bool:
        self._is_suspect = None
        if rate and rate > self._highest_rate:
            self._highest_rate = rate
        if loss == loss:
            self._losses.append(loss)
        best, is_fresh = self.best, self.first is None
        if not super().add(step, loss, rate):
            return False
        if self.best < best or not self._looks:
            self.best_step, self._proven_rate = step, self._highest_rate
        self._is_starting |= is_fresh
        if self._is_starting:
            self._follow_start()
        elif not self._looks:  # the run was resumed, perhaps in the middle of a climb
            self._usual_spread = min(_spread(self.recent), WIDEST_FIRST_SPREAD * self.spread)
        elif self.lower_quartile <= self.best + self._usual_spread:
            looks = min(self._looks + 1, SPREAD_LOOKS)
            self._usual_spread += (_spread(self.recent) - self._usual_spread) / looks
        self._looks += 1
        self._long_spread = _spread(self._losses) if len(self._losses) == LONG_STEPS else math.inf
        return True

    def _follow_start(self) -> None:
        """The best level begins as a single loss, which can be low by chance. A full window replaces it."""
        self._usual_spread = min(_spread(self.recent), WIDEST_FIRST_SPREAD * abs(self.first or 0))
        if self.is_settled:
            self._is_starting = False
            if self.level <= self.best + AT_NEW_RATE[0].spreads * self._usual_spread:
                self.best = self.level

    def forget_recent(self) -> None:
        super().forget_recent()
        self._losses.clear()
        self._is_suspect = None

    def blame_rate(self) -> float:
        """Returns the factor by which to lower it."""
        factor = RISING_RATE_FACTOR if self.rate_has_risen() else RATE_FACTOR
        self._has_broken, self._proven_rate, self._is_suspect = True, self._highest_rate, None
        return factor

    def rate_has_risen(self) -> bool:
        """Whether it has been higher since the best level than ever before."""
        return self._highest_rate > self._proven_rate

    def median(self, steps: int, before: int = 0) -> float:
        """Of the latest losses, or of those before the latest few."""
        return statistics.median(islice(reversed(self._losses), before, before + steps))

    def is_suspect(self) -> bool:
        if self._is_suspect is None:
            self._is_suspect = self._is_high(self._rises()[-1], SUSPECT_STEPS)
        return self._is_suspect

    def may_be_decaying(self) -> bool:
        """Whether new states would push out the good ones before a slow rise is beyond doubt."""
        if not (self.rate_has_risen() and self.is_settled):
            return False
        spread = min(self._usual_spread, _spread(self.recent))
        return self.level > self.best + max(spread, AT_NEW_RATE[-1].progress_share * self.progress)

    def has_diverged(self) -> bool:
        return self.is_suspect() and any(
            self._is_high(rise, rise.steps) and not self._is_healing(rise.steps // 3)
            for rise in self._rises()
        )

    def _rises(self) -> tuple[Rise, ...]:
        return AT_NEW_RATE if self._has_broken or self.rate_has_risen() else AT_PROVEN_RATE

    def _is_high(self, rise: Rise, steps: int) -> bool:
        if not self._looks or len(self._losses) < steps:
            return False
        if rise in AT_PROVEN_RATE:
            spread = max(self._usual_spread, self.spread)
        else:  # a model that has collapsed to guessing has a steadier loss than it had while it learned
            spread = min(self._usual_spread, self._long_spread)
        margin = max(rise.spreads * spread, rise.progress_share * self.progress)
        return self.median(steps) > self.best + margin

    def _is_healing(self, steps: int) -> bool:
        now, earlier = self.median(steps), self.median(steps, before=steps)
        return now - self.best < (1 - HEALING_SHARE) * (earlier - self.best)


def _spread(losses: Iterable[float]) -> float:
    ranked = sorted(losses)
    return ranked[len(ranked) * 3 // 4] - ranked[len(ranked) // 4]
