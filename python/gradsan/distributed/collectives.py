"""The ranks that share one norm, and the few collectives that they need. All are all-reduces."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradsan.compat.distributed import device_types

Group = Any  # a ProcessGroup, which a torch built without the distributed package lacks

has_ranks: Callable[[], bool] = dist.is_initialized if dist.is_available() else lambda: False


def has_peers() -> bool:
    return has_ranks() and dist.get_world_size() > 1


def overlap(group: Group, other: Group) -> bool:
    """Whether two groups of this rank have another rank in common."""
    return len({*dist.get_process_group_ranks(group)} & {*dist.get_process_group_ranks(other)}) > 1


class Team:
    """All the ranks that some groups of this rank span, as the axes of a mesh do."""

    def __init__(self, groups: Iterable[Group], device: torch.device) -> None:
        self._axes: list[Group] = []
        for group in sorted(dict.fromkeys(groups), key=lambda group: -group.size()):
            if not self._axes or (group.size() > 1 and not any(overlap(group, axis) for axis in self._axes)):
                self._axes.append(group)
        if len(self._axes) > 1 and self.size >= dist.get_world_size():
            self._axes = [dist.group.WORLD]  # one all-reduce, not one for each axis
        self._devices = [_device_for(axis, device) for axis in self._axes]

    @property
    def size(self) -> int:
        return math.prod(axis.size() for axis in self._axes)

    @property
    def leads(self) -> bool:
        """True on just one rank."""
        return all(axis.rank() == 0 for axis in self._axes)

    def sum(self, numbers: Sequence[Any]) -> Any:
        """Sums each number over the ranks. It takes a list of numbers, or a list of such lists."""
        return self._reduce(_doubles(numbers), dist.ReduceOp.SUM).tolist()

    def sum_in_place(self, tensor: Tensor) -> None:
        """Sums on the tensor's own device if the backend can, so that NCCL does not make the host wait."""
        for axis, device in zip(self._axes, self._devices, strict=True):
            reached = tensor if tensor.device.type in device_types(axis) else tensor.to(device)
            dist.all_reduce(reached, dist.ReduceOp.SUM, axis)
            if reached is not tensor:
                tensor.copy_(reached)

    def max(self, numbers: Sequence[float]) -> Any:
        """The highest of each number over the ranks. None may be NaN, which a backend may drop."""
        return self._reduce(_doubles(numbers), dist.ReduceOp.MAX).tolist()

    def gather(self, value: Any) -> dict[int, Any]:
        """Each rank's JSON value by global rank. Those that give None are left out, and send no text."""
        text = b"" if value is None else json.dumps(value).encode()
        sizes = [int(size) for size in self._by_rank(len(text))]
        if not any(sizes):
            return {}
        # A sum of pieces that do not overlap. Unlike all_gather, it pads no rank to the longest.
        data, start = bytearray(sum(sizes)), sum(sizes[: dist.get_rank()])
        data[start : start + len(text)] = text
        pieces = torch.frombuffer(data, dtype=torch.uint8)
        pieces.copy_(self._reduce(pieces, dist.ReduceOp.SUM))
        values, start = {}, 0
        for rank, size in enumerate(sizes):
            if size:
                values[rank] = json.loads(data[start : (start := start + size)])
        return values

    def union(self, names: Sequence[str]) -> list[str]:
        """The names that any rank has, in order. Of the ranks with the same list, only one sends it."""
        digests = self._by_rank(digest := 1 + fingerprint(names, 6))
        lists = self.gather(names if digests.index(digest) == dist.get_rank() else None)
        return list(dict.fromkeys(name for listed in lists.values() for name in listed))

    def _by_rank(self, number: int) -> Any:
        numbers = [0] * dist.get_world_size()
        numbers[dist.get_rank()] = number
        return self.sum(numbers)

    def _reduce(self, tensor: Tensor, operation: Any) -> Tensor:
        for axis, device in zip(self._axes, self._devices, strict=True):
            tensor = tensor.to(device)
            dist.all_reduce(tensor, operation, axis)
        return tensor


def fingerprint(value: object, size: int) -> int:
    """A hash of `size` bytes. Unlike Python's own, it is the same in every process."""
    return int.from_bytes(hashlib.blake2b(ascii(value).encode(), digest_size=size).digest(), "little")


def _doubles(numbers: Sequence[Any]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.float64, device="cpu")


def _device_for(group: Group, preferred: torch.device) -> torch.device:
    """The host, where the numbers are, unless the group's backend cannot reach it, as NCCL cannot."""
    kinds = device_types(group)
    if not kinds or "cpu" in kinds:
        return torch.device("cpu")
    return preferred if preferred.type in kinds else torch.device(kinds[0])
