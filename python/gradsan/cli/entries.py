"""What every reader gives: named arrays, in pieces whose NaN and Inf can be counted."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from gradsan.backends.portable import pieces
from gradsan.ops import scan

# Each array's name and pieces. An array that cannot be read raises from its pieces, and so hides no other.
Entries = Iterator[tuple[str, Iterable[Any]]]

# Formats that the kernels lack. None has Inf, and each has one NaN; the 4-bit and 6-bit ones have neither.
_NAN_BYTES = {torch.float8_e4m3fnuz: 0x80, torch.float8_e5m2fnuz: 0x80, torch.float8_e8m0fnu: 0xFF}


class NotACheckpoint(ValueError):
    """The file is of a known kind, and holds no arrays."""


class UnknownFormat(NotACheckpoint):
    """Another program's file, or a checkpoint that is damaged from its first byte."""


class Counts(NamedTuple):
    """Counts of floating-point values. A reader gives one in place of values that cannot be non-finite."""

    numel: int = 0
    nan: int = 0
    posinf: int = 0
    neginf: int = 0

    def plus(self, other: "Counts") -> "Counts":
        return Counts(*map(sum, zip(self, other, strict=True)))


def count(name: str, piece: Any) -> Counts:
    if isinstance(piece, Counts):
        return piece
    if isinstance(piece, torch.Tensor):
        if not (piece.is_floating_point() or piece.is_complex()):
            return Counts()
        if piece.dtype == torch.float4_e2m1fn_x2:
            return Counts(2 * piece.numel())
        if piece.dtype in _NAN_BYTES:
            matches = (part == _NAN_BYTES[piece.dtype] for part in pieces(piece.view(torch.uint8)))
            return Counts(piece.numel(), sum(int(match.count_nonzero()) for match in matches))
    stats = scan({name: piece})
    return Counts(stats.numel, stats.nan, stats.posinf, stats.neginf)


def flat_tensor(view: memoryview, dtype: torch.dtype) -> torch.Tensor:
    """A tensor over the same memory, which must never be written to."""
    if not view:
        return torch.empty(0, dtype=dtype)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        return torch.frombuffer(view, dtype=dtype, count=len(view) // dtype.itemsize)


def failing(error: Exception) -> Iterator[Any]:
    """The pieces of an entry that cannot be read."""
    yield from ()
    raise error


def part_named(name: str, entries: Entries) -> Entries:
    """The entries of one part of a file. If the part fails, that is one more entry, and not the end."""
    try:
        yield from entries
    except Exception as error:
        yield name, failing(error)
