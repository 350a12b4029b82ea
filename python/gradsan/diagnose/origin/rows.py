"""The rows of a batch, and new batches made of some of them."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradsan.diagnose.nesting import leaves, rebuilt
from gradsan.text import printable


def count_rows(batch: Any) -> int:
    """The first dimension of its tensors. One with a single row, or with none, is shared by all rows."""
    tensors = [(name, leaf) for name, leaf in leaves([("batch", batch)]) if isinstance(leaf, Tensor)]
    names = {len(tensor): name for name, tensor in reversed(tensors) if tensor.dim()}
    if not names:
        raise TypeError(
            "batch must be a tensor with a row for each sample, or tuples, lists and mappings of them, "
            f"and this {type(batch).__name__} holds none"
        )
    if len(names.keys() - {1}) > 1:
        sizes = ", ".join(f"{printable(names[size])} has {size}" for size in sorted(names.keys() - {1}))
        raise ValueError(
            f"the batch's tensors differ in their number of rows: {sizes}. Put the samples in the first "
            "dimension, and leave out of the batch what has no row for each."
        )
    return min(names.keys() - {1}, default=1)


def take_rows(batch: Any, size: int, rows: Sequence[int]) -> Any:
    """The chosen `rows` of a batch of `size`, in new tensors and containers that a step may change."""

    def take(part: Any) -> Any:
        if isinstance(part, Tensor) and part.dim() and len(part) == size:
            return part.index_select(0, torch.tensor(rows, device=part.device))
        if hasattr(type(part), "shape") and part.shape[:1] == (size,):  # a NumPy array
            return part[list(rows)]
        # The default collation makes a list or a tuple of the samples' strings.
        is_column = type(part) in (list, tuple) and len(part) == size
        if is_column and all(isinstance(item, (str, bytes, numbers.Number)) for item in part):
            return type(part)(part[row] for row in rows)
        return part

    return rebuilt(batch, take)
