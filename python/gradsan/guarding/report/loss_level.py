"""Where a noisy loss stands, where it stood at its best, and since when it has been above that."""

from collections import deque

WINDOW = 25  # losses over which the level is taken
EVERY = 5  # losses between two looks at it


class LossLevel:
    """A loss can be negative, so a rise is measured in `spread` and in `progress`, and never as a ratio."""

    def __init__(self) -> None:
        self.recent: deque[float] = deque(maxlen=WINDOW)
        self.first: float | None = None
        self.best = self.spread = 0.0  # the lowest level so far, and the range between its quartiles
        self.level = self.lower_quartile = 0.0
        self.climb_began: tuple[int, float | None] = 0, None  # the step and rate after the last usual loss
        self._is_climbing = False
        self._unseen = 0

    @property
    def progress(self) -> float:
        return 0.0 if self.first is None else max(self.first - self.best, 0.0)

    @property
    def is_settled(self) -> bool:
        return len(self.recent) == WINDOW

    def is_usual(self, loss: float) -> bool:
        return self.first is None or loss <= self.best + 2 * self.spread

    def add(self, step: int, loss: float, rate: float | None) -> bool:
        """Returns whether the level has been taken anew."""
        if loss != loss:
            return False
        if not self._is_climbing:
            self.climb_began = step, rate
        self._is_climbing = not self.is_usual(loss)
        self.recent.append(loss)
        self._unseen += 1
        if self._unseen < EVERY:
            return False
        self._unseen = 0
        ranked = sorted(self.recent)
        self.lower_quartile, self.level, upper = (ranked[len(ranked) * part // 4] for part in (1, 2, 3))
        spread = upper - self.lower_quartile
        if self.first is None:
            # Taken early, since a rate that is too high from the start leaves no later level to compare with.
            self.first = self.recent[0]
            self.best, self.spread = min(self.first, self.level), min(spread, abs(self.first))
        elif self.is_settled and self.level < self.best:
            self.best, self.spread = self.level, spread
        elif self.is_usual(self.lower_quartile):  # a few losses may lie close together by chance
            self.spread = (
                max(self.spread, min(spread, 2 * self.spread)) if not self.is_settled else self.spread
            )
        return True

    def forget_recent(self) -> None:
        self.recent.clear()
        self._is_climbing, self._unseen = False, 0
