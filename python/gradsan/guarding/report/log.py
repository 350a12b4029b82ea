"""A guard's voice on the `gradsan` logger: its name, and how often it may say the same thing."""

import itertools
import logging
import weakref
from collections import Counter
from collections.abc import Sequence

from torch.optim import Optimizer

from gradsan.text import printable

WARNING_BURST = 5  # warnings for one cause before they are rationed,
WARNING_INTERVAL = 100  # to one in this many steps

logger = logging.getLogger("gradsan")
_clock = itertools.count(1)
_logs: "weakref.WeakValueDictionary[int, GuardLog]" = weakref.WeakValueDictionary()


class GuardLog:
    def __init__(self, name: str | None, optimizers: Sequence[Optimizer]) -> None:
        self._given = name
        self._kinds = " and ".join(type(optimizer).__name__ for optimizer in optimizers)
        self._number = next(number for number in itertools.count(1) if _logs.setdefault(number, self) is self)
        self._made_at = self._active_at = next(_clock)
        self.has_stepped = False
        self.leads = True  # whether this rank tells what all ranks know
        self._said: set[object] = set()
        self.start_over()

    def start_over(self) -> None:
        """After the step count has jumped."""
        self._paid_until: Counter[object] = Counter()
        self._withheld: Counter[object] = Counter()

    def count_step(self) -> None:
        self._active_at, self.has_stepped = next(_clock), True

    @property
    def name(self) -> str | None:
        """The given one. Without that, a guard needs one once another is at work beside it."""
        if self._given is not None:
            return self._given
        others = (ref() for ref in _logs.valuerefs())
        has_peer = any(other not in (None, self) and other._active_at > self._made_at for other in others)
        return f"guard {self._number} ({self._kinds})" if has_peer else None

    def signed(self, message: str) -> str:
        return message if (name := self.name) is None else f"{printable(name)}: {message}"

    def emit(self, signed: str) -> None:
        logger.warning("%s", signed)

    def warn(self, message: str) -> None:
        self.emit(self.signed(message))

    def warn_once(self, cause: object, message: str) -> None:
        """Until `rearm`."""
        if cause not in self._said:
            self._said.add(cause)
            self.warn(message)

    def rearm(self, cause: object) -> None:
        self._said.discard(cause)

    def emit_rationed(self, cause: object, step: int, signed: str) -> None:
        """Allows a burst of warnings, and then one every so many steps."""
        if self._paid_until[cause] - step > (WARNING_BURST - 1) * WARNING_INTERVAL:
            self._withheld[cause] += 1
            return
        self._paid_until[cause] = max(self._paid_until[cause], step) + WARNING_INTERVAL
        withheld = self._withheld.pop(cause, 0)
        self.emit(signed + f" {withheld:,} more like this went unlogged." * bool(withheld))
