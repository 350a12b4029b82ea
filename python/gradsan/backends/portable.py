"""The same work in torch operations, for any other device. It reads each value many times, and waits."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from gradsan import _native
from gradsan._native import Batch
from gradsan.backends.base import Backend, Repair
from gradsan.compat.tensors import negated_view
from gradsan.text import dtype_name

_PIECE_VALUES = 1 << 20  # bounds the temporaries, and keeps counts exact in float32
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class PortableBackend(Backend):
    name = "portable"

    def scan(self, batch: Batch, place: int, detail: bool, repair: Repair | None) -> bytes:
        fills = batch.fills(repair or (None, None, None))
        owners, records = [], []
        with torch.inference_mode():
            for position, repairable, _ in batch.members(place):
                for piece, negated, repeats in _stored_pieces(batch.array(position)):
                    values = piece.to(widest_float(piece.device), copy=True)
                    if negated:
                        values.neg_()
                    kinds = (values.isnan(), values.isposinf(), values.isneginf())
                    owners.append((position, repeats))
                    records.append(_record(values, kinds, detail))
                    if repair is not None and repairable:
                        _fill(piece, negated, kinds, fills[dtype_name(piece.dtype)])
            rows = torch.stack(records).tolist() if records else []

        parts = []
        for (position, repeats), row in zip(owners, rows, strict=True):
            parts.append((position, row, repeats, records[0].dtype == torch.float32))
            if any(count and fill is not None for count, fill in zip(row, repair or (), strict=False)):
                batch.touch(position)
        return _native.merge_ledgers(len(batch), [], parts)

    def scale(self, batch: Batch, place: int, factor: float | torch.Tensor) -> None:
        if (factor := float(factor)) == 1:
            return
        root = math.sqrt(factor)  # in float32 the factor itself might vanish
        with torch.inference_mode():
            for position, _, scaled_in_place in batch.members(place):
                batch.touch(position)
                for piece, *_ in _stored_pieces(batch.array(position)) if scaled_in_place else ():
                    values = piece.to(widest_float(piece.device))
                    if factor == 0:
                        piece.zero_()
                    else:
                        piece.copy_(values * factor if factor > 1e-30 else values * root * root)


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """The view that an expanded tensor was made from."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


@functools.cache
def widest_float(device: torch.device) -> torch.dtype:
    try:
        torch.ones(1, dtype=torch.float64, device=device).sum()
    except (TypeError, RuntimeError):  # Apple's GPUs and some of Intel's
        return torch.float32
    return torch.float64


def pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views of bounded size that cover the tensor, whatever its strides."""
    if tensor.numel() > _PIECE_VALUES:
        outermost = max((a for a in range(tensor.ndim) if tensor.shape[a] > 1), key=tensor.stride)
        for half in tensor.chunk(2, outermost):
            yield from pieces(half)
    elif tensor.numel() > 0:
        yield tensor


def _stored_pieces(array: Any) -> Iterator[tuple[torch.Tensor, bool, int]]:
    """Real views of the memory, each with whether the array holds its negatives, and how many times."""
    if not isinstance(array, torch.Tensor):
        # Torch has no negative strides, and the order of the values does not matter.
        forwards = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in array.strides)
        array = torch.utils.dlpack.from_dlpack(array[(*forwards, ...)])
    tensor = without_repeats(array.data)  # .data has its own version, so only what changes gets a new one
    for part in (tensor.real, tensor.imag) if tensor.is_complex() else (tensor,):
        for piece in pieces(negated_view(part) if part.is_neg() else part):
            yield piece, part.is_neg(), array.numel() // tensor.numel()


def _record(values: torch.Tensor, kinds: Sequence[torch.Tensor], detail: bool) -> torch.Tensor:
    """The fields of a Record, with the sums in the tier (csrc/core/record.h) of the values' dtype."""
    bad = ~values.isfinite()
    zeroed = values.masked_fill(bad, 0)
    max_abs = zeroed.abs().amax()
    plain, shift = _native.TIERS[dtype_name(values.dtype)]
    scale = torch.ones_like(max_abs).masked_fill(max_abs >= 2.0**plain, 2.0**-shift)
    scaled = zeroed * scale.masked_fill(max_abs < 2.0**-plain, 2.0**shift)
    numel = torch.full_like(max_abs, values.numel())
    fields = [*(kind.sum() for kind in kinds), numel, max_abs, scaled.square().sum()]
    if detail:
        finite = (numel - bad.sum()).clamp(min=1)
        mean = scaled.sum() / finite
        distances = (scaled - mean).masked_fill(bad, 0)
        fields += [
            values.masked_fill(bad, math.inf).amin(),
            values.masked_fill(bad, -math.inf).amax(),
            (values == 0).sum(),
            scaled.abs().sum(),
            mean,
            (distances.square().sum() - distances.sum().square() / finite).clamp(min=0),
        ]
    else:
        fields += [torch.zeros_like(max_abs)] * 6
    return torch.stack([field.to(values.dtype) for field in fields])


def _fill(
    piece: torch.Tensor, negated: bool, kinds: Sequence[torch.Tensor], fills: Sequence[int | None]
) -> None:
    """Writes bits, since torch cannot fill float8."""
    sign = 1 << 8 * piece.element_size() - 1
    for where, bits in zip(kinds, fills, strict=True):
        if bits is not None:
            bits ^= sign * negated
            piece.view(_INTEGERS[piece.element_size()]).masked_fill_(where, bits - 2 * (bits & sign))
