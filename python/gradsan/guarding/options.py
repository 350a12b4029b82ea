"""The guard's options."""

import math
import os
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

from gradsan import _native

Limit = float | Literal["auto"] | None
Policy = Literal["skip", "zero", "raise"]

_NEVER = 2**56  # steps; small enough to be multiplied in 64 bits


@dataclass(frozen=True)
class Options:
    """The keyword options of `gradsan.guard`, which describes them. A bad value raises a ValueError."""

    on_nonfinite: Policy
    max_norm: Limit
    skip_norm: Limit
    patience: int | None
    check_weights_every: int | None
    incident_dir: str | os.PathLike[str] | None
    wait: bool
    rollback: bool = False
    name: str | None = None

    def __post_init__(self) -> None:
        self._require(
            "on_nonfinite", self.on_nonfinite in ("skip", "zero", "raise"), '"skip", "zero" or "raise"'
        )
        for name in ("max_norm", "skip_norm"):
            value = getattr(self, name)
            valid = value is None or _is_positive(value, Real) or (isinstance(value, str) and value == "auto")
            self._require(name, valid, 'a positive number, "auto" or None')
        for name in ("patience", "check_weights_every"):
            value = getattr(self, name)
            self._require(name, value is None or _is_positive(value, Integral), "a positive integer or None")
        self._require(
            "incident_dir", isinstance(self.incident_dir, str | os.PathLike | None), "a path or None"
        )
        for name in ("wait", "rollback"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        self._require("name", isinstance(self.name, str | None), "a string or None")

    def _require(self, name: str, valid: bool, expected: str) -> None:
        if not valid:
            raise ValueError(f"{name} must be {expected}, not {getattr(self, name)!r}")

    def new_record(self) -> _native.GuardRecord:
        record = _native.GuardRecord()
        record.policy, record.stops_are_final = self.on_nonfinite, not self.wait
        record.max_norm, record.skip_norm = _encode(self.max_norm), _encode(self.skip_norm)
        record.patience = min(self.patience or 0, _NEVER)
        return record

    @property
    def check_interval(self) -> int:
        return min(self.check_weights_every or _NEVER, _NEVER)

    def shareable(self) -> dict[str, Any]:
        """For an incident, which may be made public: no paths."""
        return {name: value for name, value in vars(self).items() if name != "incident_dir"}


def _is_positive(value: Any, kind: type) -> bool:
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    return is_number and bool(value > 0)


def _encode(limit: Limit) -> float:
    if limit is None or isinstance(limit, str):
        return _native.NO_LIMIT if limit is None else _native.AUTO_LIMIT
    try:
        return float(limit)
    except OverflowError:  # of an integer
        return math.inf
