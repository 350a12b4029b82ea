"""Norms of the orders that no kernel sums, in torch operations."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import torch

from gradsan import _native
from gradsan.backends.portable import pieces, widest_float


def clipping(
    tensors: Sequence[torch.Tensor], max_abs: float, max_norm: float, order: float
) -> tuple[float, float]:
    """The norm of any order of finite tensors, and the factor that clips it."""
    tensors = [tensor for tensor in tensors if tensor.numel() > 0]
    if order == 0:  # as in torch, which takes the norm of the tensors' norms
        unit, size = 1.0, float(sum(any(piece.any() for piece in _magnitudes([t], 1.0)) for t in tensors))
    else:
        # In units of the value that weighs most, no power leaves the range.
        unit = max_abs if order > 0 else min((float(p.min()) for p in _magnitudes(tensors, 1.0)), default=0.0)
        if unit == 0 or order == -math.inf:
            size = 1.0
        elif order == math.inf:
            size = max(float(piece.max()) for piece in _magnitudes(tensors, unit))
        else:
            size = math.fsum(float(piece.pow(order).sum()) for piece in _magnitudes(tensors, unit))
            size = float(torch.tensor(size, dtype=torch.float64, device="cpu") ** (1 / order))
    return unit * size, _native.clip_factor(max_norm, unit, size)


def _magnitudes(tensors: Sequence[torch.Tensor], unit: float) -> Iterator[torch.Tensor]:
    for tensor in tensors:
        wide = widest_float(tensor.device)
        for piece in pieces(tensor.detach()):
            parts = (piece.real, piece.imag) if piece.is_complex() else (piece,)
            yield functools.reduce(torch.hypot, (part.to(wide).abs() / unit for part in parts))
