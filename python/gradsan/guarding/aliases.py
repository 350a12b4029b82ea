"""Tells whether a tensor is a view of a weight, however it was made."""

import bisect
from collections.abc import Iterable

import torch
from torch import Tensor, nn


class WeightMemory:
    """By address, since weights and buffers that are loaded from one file may share a storage."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        spans = sorted((start, start + weight.nbytes) for weight in weights if (start := _address(weight)))
        self._starts, self._ends = [start for start, _ in spans], [end for _, end in spans]

    def holds(self, tensor: Tensor | None) -> bool:
        address = _address(tensor)
        below = bisect.bisect(self._starts, address)
        return below > 0 and address < self._ends[below - 1]


def _address(tensor: Tensor | None) -> int:
    """0 for one that has none to compare, and for an expanded one, which takes less than its `nbytes`."""
    if tensor is None or type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
        return 0
    comparable = (tensor.is_cpu or tensor.is_cuda) and not tensor.is_nested and 0 not in tensor.stride()
    return tensor.data_ptr() if comparable else 0
