"""Reads safetensors: the length of a header, that header in JSON, and the values.

The library opens only whole files, maps them for writing, and cannot give torch a 6-bit tensor.
"""

import json
import math
from collections.abc import Iterator
from typing import Any

import torch

from gradsan.cli.entries import Counts, Entries, flat_tensor
from gradsan.cli.streams import part_of

_MAX_HEADER_BYTES = 10**8  # the format's own limit
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}  # every value of these is finite
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


def read_safetensors(view: memoryview) -> Entries:
    header_size = int.from_bytes(view[:8], "little")
    if header_size > _MAX_HEADER_BYTES:
        raise ValueError(f"its header is over the format's limit of {_MAX_HEADER_BYTES // 10**6} MB")
    header = json.loads(bytes(part_of(view, 8, header_size)))
    header.pop("__metadata__", None)
    data, end, is_gapless = view[8 + header_size :], 0, True
    for name, layout in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        yield name, _values(data, layout)
        is_gapless &= layout["data_offsets"][0] == end
        end = layout["data_offsets"][1]
    if not is_gapless or end < len(data):
        raise ValueError("it is damaged: its header does not account for each byte once")


def _values(data: memoryview, layout: dict[str, Any]) -> Iterator[Any]:
    code, numel, (start, end) = layout["dtype"], math.prod(layout["shape"]), layout["data_offsets"]
    if code not in _DTYPES and code not in _PACKED_BITS:
        raise ValueError(f"it has the unknown dtype {code}")
    if numel * (_PACKED_BITS.get(code) or 8 * _DTYPES[code].itemsize) != 8 * (end - start):
        raise ValueError("it is damaged: its shape does not match its size")
    values = part_of(data, start, end - start)
    yield Counts(numel) if code in _PACKED_BITS else flat_tensor(values, _DTYPES[code])
