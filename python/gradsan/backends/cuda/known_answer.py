"""Checks each new kernel against a known answer: it may never have been tested with this compiler or GPU."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence

import torch

from gradsan import _native
from gradsan._native import CudaError, CudaKernel
from gradsan.arrays import StandIn, bytes_of, collect
from gradsan.backends.base import Repair
from gradsan.backends.cuda.device import Device

# Exact in every format, halved too.
_PATTERN = (1.0, -2.0, 0.0, math.nan, 2.0)
_REPLACEMENT = 4.0


@contextlib.contextmanager
def waiting_allowed() -> Iterator[None]:
    """Turns torch's sync debug mode off. Its user is not looking for a check that waits only at first use."""
    mode = torch.cuda.is_initialized() and torch.cuda.get_sync_debug_mode()
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)


@waiting_allowed()
def check_known_answer(device: Device, kernel: CudaKernel) -> None:
    """Scans, repairs and scales arrays that are long, short, unaligned, stepped and all NaN.

    It takes the path of any other call, so it also tries the runtime on this driver.
    """
    runtime, format_name, detail = device.runtime, kernel.format, kernel.detail
    dtype = getattr(torch, format_name)
    size, found = dtype.itemsize, Counter[float]()

    def upload(pattern: Sequence[float], times: int, offset: int = 0, step: int = 1) -> StandIn:
        for value in pattern:
            found[value] += times
        spaced = [number for value in pattern for number in (value, *[math.nan] * (step - 1))]
        encoded = bytes_of(torch.tensor(spaced, dtype=torch.float32, device="cpu").to(dtype))
        array, address = device.upload(bytes(offset) + encoded * times)
        return StandIn(array, "gpu", address + offset, [times * len(pattern)], [step * size], format_name)

    two_tiles = 32 * device.tuning.threads
    arrays = [
        upload(_PATTERN, device.tuning.chunk_bytes // size // 4 + 1),  # over a chunk, with a ragged end
        upload(_PATTERN, 3),
        upload(_PATTERN, two_tiles // len(_PATTERN), offset=size),
        upload(_PATTERN, two_tiles // len(_PATTERN), step=2),
        upload([math.nan], two_tiles + 1),
    ]
    padding = [None] * (kernel.fewest_entries - len(arrays))
    batch, nan = collect([*padding, *arrays], write=True), found.pop(math.nan)

    def load(needed: CudaKernel) -> int:
        return device.load(needed.source, needed.name)

    def expect(repair: Repair | None, nan: int, finite: dict[float, int]) -> None:
        ledger = runtime.scan(batch, 0, detail, repair, load)
        assert ledger is not None
        # Both ways to the host: the kernel's own writes, and a copy of what it left on the device.
        mailed, copied = runtime.read([ledger], [(ledger.address, (len(batch) + 1) * _native.RECORD_BYTES)])
        if mailed != copied:
            raise CudaError("the known-answer check gave the host other results than the device")
        right = _figures(nan, finite, detail)
        given = [_native.figure(mailed, -1, column) for column in range(len(right))]
        if not all(math.isclose(a, b, rel_tol=1e-6) for a, b in zip(given, right, strict=True)):
            raise CudaError(f"the known-answer check in {format_name} gave {given}, not {right}")

    if detail:
        return expect(None, nan, found)
    repaired = {**found, _REPLACEMENT: nan}
    expect((_REPLACEMENT, None, None), nan, found)
    expect(None, 0, repaired)
    if kernel.scales:
        runtime.scale(batch, 0, 0.5, 0, load)
        expect(None, 0, {value / 2: times for value, times in repaired.items()})


def _figures(nan: int, finite: dict[float, int], detail: bool) -> list[float]:
    """The columns of Stats.tensor, from how often each value stands."""
    count = sum(finite.values())
    squares = sum(value**2 * times for value, times in finite.items())
    figures = [nan, 0, 0, nan + count, math.sqrt(squares), max(map(abs, finite))]
    if detail:
        l1 = sum(abs(value) * times for value, times in finite.items())
        mean = sum(value * times for value, times in finite.items()) / count
        figures += [l1, min(finite), max(finite), mean, math.sqrt(squares / count - mean**2), finite[0.0]]
    return figures
