"""Whether the ranks are under torch's Join, where some run out of data before the others.

A Join tells its members only by setting their `_join_config`, and never tells them that it has ended.
"""

from collections.abc import Sequence
from typing import Any

from torch.distributed.algorithms.join import Join

from gradsan.compat.heap import instances

HOW_TO_JOIN = "Join([model, optimizer]), with the guard after its DistributedDataParallel"


class JoinStatus:
    """Tells whether some DDPs are under a Join, and whether that holds the guard too."""

    def __init__(self) -> None:
        self.ddp: Any = None  # the one that the guard was last in a Join with
        self._config_with_guard: Any = None  # that DDP's settings from that Join
        self._ended_configs: list[Any] = []

    def enlist(self, config: Any) -> None:
        """Join has given the guard its settings, and the DDP its own before."""
        if config.is_first_joinable:
            raise ValueError(f"the guard cannot come first in a Join; use {HOW_TO_JOIN}")
        self._config_with_guard = self.ddp._join_config if config.enable else None

    def holds_guard(self) -> bool:
        """It stays true once the Join has ended, since that can be entered again without notice."""
        return self.ddp is not None and self.ddp._join_config is self._config_with_guard

    def leaves_guard_out(self, ddps: Sequence[Any]) -> bool:
        """Whether other ranks may have stopped calling `step`."""
        for ddp in ddps:
            config = ddp._join_config
            if not config.enable or config.throw_on_early_termination:
                continue
            if not _is_among(config, (self._config_with_guard, *self._ended_configs)):
                # A Join leaves its settings behind, so only the object itself tells whether it goes on.
                if any(_is_among(ddp, vars(join).get("_joinables", ())) for join in instances(Join)):
                    return True
                self._ended_configs = [*self._ended_configs[-len(ddps) :], config]
        return False


def _is_among(item: object, items: Sequence[object]) -> bool:
    return any(item is other for other in items)
