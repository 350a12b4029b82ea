"""What a backend does.

A scan gives a ledger: the Record (csrc/core/record.h) of the total, then one for each entry of the batch.
On the host that is bytes.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Protocol

import torch

from gradsan._native import Batch

Repair = tuple[float | None, float | None, float | None]  # for NaN, +Inf and -Inf


class DeviceLedger(Protocol):
    """A ledger that a device may still be writing."""

    @property
    def entries(self) -> int: ...

    def read(self) -> bytes:
        """Waits for it."""

    def read_total(self) -> bytes:
        """Like `read`, but may leave out the entries."""

    def figures(self) -> Any:
        """The rows of Stats.tensor, without waiting."""


class DeviceClip(NamedTuple):
    norm: torch.Tensor
    factor: torch.Tensor
    ledger: DeviceLedger  # `factor` lies in its memory, which the next scan may get once it is gone


class Backend(ABC):
    """Works on the entries of a batch that lie in `batch.places[place]`, and marks those that it touches."""

    name: str

    @abstractmethod
    def scan(self, batch: Batch, place: int, detail: bool, repair: Repair | None, /) -> bytes | DeviceLedger:
        """Reads the entries, and repairs those that share no memory."""

    @abstractmethod
    def scale(self, batch: Batch, place: int, factor: float | torch.Tensor) -> None:
        """Multiplies the entries, but for repeats of another entry and those in `batch.tangled()`."""

    def plan_clip(self, batch: Batch, max_norm: float, order: float, dtype: torch.dtype) -> DeviceClip | None:
        """The norm and the clip factor of a batch in one place, if they can be had without waiting."""
        return None
