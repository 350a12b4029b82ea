"""Holds the learning rates below those at which a run broke, unseen by `param_groups` and the schedulers."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, repeat, zip_longest
from typing import Any

from torch import Tensor

from gradsan.compat.dynamo import compiles_only_callees
from gradsan.guarding.state.tensors import GuardedTensors


class RateLimits:
    def __init__(self, tensors: GuardedTensors) -> None:
        self._tensors = tensors
        self.limits: list[float | None] = []  # for each parameter group
        self.state_keys: set[str] = set()  # entries of the groups that an update changes, as Prodigy's `d`

    def used(self) -> list[Any]:
        """The rate of each group under its limit. One that lies on a GPU stays there."""
        return [_limited(group.get("lr"), limit) for group, limit in self._pairs()]

    def _pairs(self) -> Iterator[tuple[dict[str, Any], float | None]]:
        return zip(self._tensors.groups(), chain(self.limits, repeat(None)), strict=False)

    def first_scale(self) -> float:
        if not self.limits or self.limits[0] is None:
            return 1.0
        rate = float(self._tensors.groups()[0].get("lr") or 0)
        return self.limits[0] / rate if rate > self.limits[0] else 1.0

    def hold_below(self, rates: Sequence[Any], factor: float) -> None:
        """A group whose rate was 0 is not to blame, and may yet be unfrozen."""
        new = [factor * float(rate) if rate is not None and rate > 0 else None for rate in rates]
        self.limits = [min(filter(None, both), default=None) for both in zip_longest(self.limits, new)]

    @compiles_only_callees
    def run(self, update: Callable[[], object], learns_keys: bool) -> None:
        if not (self.limits or learns_keys):
            update()
            return
        limited = [(group, group["lr"], limit) for group, limit in self._pairs() if limit]
        before = [dict(group) for group in self._tensors.groups()] if learns_keys else []
        try:
            for group, rate, limit in limited:
                group["lr"] = _limited(rate, limit)
            update()
        finally:
            for group, rate, _ in limited:
                group["lr"] = rate
        for group, old in zip(self._tensors.groups(), before, strict=False):
            changed = {key for key, value in group.items() if value is not old.get(key)}
            self.state_keys |= changed - {"lr", "params"}


def _limited(rate: Any, limit: float | None) -> Any:
    if isinstance(rate, Tensor):  # a copy, since schedulers write to theirs
        return rate.clone() if limit is None else rate.clamp(max=limit)
    return rate if rate is None or limit is None else min(rate, limit)
