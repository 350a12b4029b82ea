"""Tells whether a tensor is a view of a weight, however it was made."""

import bisect
import functools

import torch
from torch import Tensor, nn

from gradsan.guarding.roster import Roster


class WeightMemory:
    """By address, since weights and buffers that are loaded from one file may share a storage."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster

    @functools.cached_property
    def _spans(self) -> list[tuple[int, int]]:
        """Only when asked, since a model that rebinds its buffers is followed at every step."""
        weights = (*self._roster.parameters, *self._roster.others)
        return sorted((start, start + weight.nbytes) for weight in weights if (start := _address(weight)))

    def holds(self, tensor: Tensor | None) -> bool:
        if not (address := _address(tensor)):
            return False
        below = bisect.bisect(self._spans, address, key=lambda span: span[0])
        return below > 0 and address < self._spans[below - 1][1]


def _address(tensor: Tensor | None) -> int:
    """0 for one that has none to compare, and for an expanded one, which takes less than its `nbytes`."""
    if tensor is None or type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return 0
    comparable = (tensor.is_cpu or tensor.is_cuda) and not tensor.is_nested and 0 not in tensor.stride()
    return tensor.data_ptr() if comparable else 0
