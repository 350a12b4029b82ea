"""Whether the ranks are under torch's Join, where some run out of data before the others."""

from collections.abc import Sequence
from typing import Any

from torch.distributed.algorithms.join import Join

from gradsan.compat.wrappers import instances

HOW_TO_JOIN = "Join([model, optimizer]), with the guard after its DistributedDataParallel"


class Joining:
    """Tells whether some DDPs are under a Join, and whether that holds the guard too."""

    def __init__(self) -> None:
        self.ddp: Any = None  # the one that the guard was last in a Join with
        self._listed: Any = None  # its settings from that Join
        self._over: list[Any] = []  # those from a Join that has ended

    def enlist(self, settings: Any) -> None:
        """Join has given the guard its settings, and the DDP its own before."""
        if settings.is_first_joinable:
            raise ValueError(f"the guard cannot come first in a Join; use {HOW_TO_JOIN}")
        self._listed = self.ddp._join_config if settings.enable else None

    def holds_guard(self) -> bool:
        """It stays true once the Join has ended, since that can be entered again without notice."""
        return self.ddp is not None and self.ddp._join_config is self._listed

    def leaves_guard_out(self, ddps: Sequence[Any]) -> bool:
        """Whether other ranks may have stopped calling `step`."""
        for ddp in ddps:
            settings = ddp._join_config
            if not settings.enable or settings.throw_on_early_termination:
                continue
            if not _is_among(settings, (self._listed, *self._over)):
                # A Join leaves its settings behind, so only the object itself tells whether it goes on.
                if any(_is_among(ddp, vars(join).get("_joinables", ())) for join in instances(Join)):
                    return True
                self._over = [*self._over[-len(ddps) :], settings]
        return False


def _is_among(item: object, items: Sequence[object]) -> bool:
    return any(item is other for other in items)
