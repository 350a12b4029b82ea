"""Reads .npy files, and arrays as NumPy pickles them."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy
from numpy.lib import format as npy

from gradsan.cli.entries import Entries
from gradsan.cli.pickled import Placeholder
from gradsan.cli.streams import Stream, part_of, view_of

_PIECE_BYTES = 2**24


def read_npy(stream: Stream, stem: str) -> Entries:
    # numpy.save may be called again and again on one open file, and numpy.load sees only the first array.
    view = view_of(stream)
    for number in itertools.count():
        name = f"{stem}.{number}" if number else stem
        dtype, size = _read_header(stream, name)
        start = stream.tell()
        if size and view is not None:
            yield name, _scannable(numpy.frombuffer(part_of(view, start, size), dtype))
        elif size:
            yield name, _decompress(stream, dtype, size)
        stream.seek(start + size)
        if not stream.peek(1):
            return


def from_pickled(data: Any, dtype: Placeholder) -> Iterator[Any]:
    return _scannable(numpy.frombuffer(data, _pickled_dtype(dtype)))


def _pickled_dtype(dtype: Placeholder) -> Any:
    code, (_version, byte_order, subarray, names, fields, size) = dtype.arguments[0], dtype.state[:6]
    if not isinstance(code, str):
        raise TypeError(f"it has the unknown dtype {code.name}")
    if subarray:
        return numpy.dtype((_pickled_dtype(subarray[0]), tuple(subarray[1])))
    if names:
        formats, offsets = (
            [_pickled_dtype(fields[name][0]) for name in names],
            [fields[name][1] for name in names],
        )
        return numpy.dtype({"names": list(names), "formats": formats, "offsets": offsets, "itemsize": size})
    return numpy.dtype(code).newbyteorder(byte_order)


def _scannable(array: Any) -> Iterator[Any]:
    """The floating-point values of an array, in the machine's byte order."""
    if array.dtype.names:
        for field in array.dtype.names:
            yield from _scannable(array[field])
    elif array.dtype.kind == "V":  # as NumPy saves bfloat16 and float8
        raise TypeError(f"it is raw bytes of an unknown format ({array.dtype.str})")
    elif array.dtype.kind in "fc" and array.dtype.isnative:
        yield array
    elif array.dtype.kind in "fc":
        for piece in numpy.array_split(array, array.nbytes // _PIECE_BYTES + 1):
            yield piece.astype(array.dtype.newbyteorder("="))


def _decompress(stream: Stream, dtype: Any, size: int) -> Iterator[Any]:
    piece_size = (_PIECE_BYTES // dtype.itemsize + 1) * dtype.itemsize
    for done in range(0, size, piece_size):
        wanted = min(piece_size, size - done)
        if len(data := stream.read(wanted)) < wanted:
            raise ValueError("it is cut short")
        yield from _scannable(numpy.frombuffer(data, dtype))


def _read_header(stream: Stream, name: str) -> tuple[Any, int]:
    """The dtype, and the size of the values in bytes."""
    # Version 3 differs from 2 only in the encoding of field names, which do not matter here.
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read(stream)
    if dtype.hasobject:
        raise ValueError(f"entry {name!r} holds pickled Python objects, which are never loaded")
    if min(shape, default=0) < 0:
        raise ValueError(f"entry {name!r} has the impossible shape {shape}")
    return dtype, math.prod(shape) * dtype.itemsize
