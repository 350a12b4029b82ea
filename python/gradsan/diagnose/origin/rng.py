"""The random streams that a replay must repeat, and then put back."""

from __future__ import annotations

import random
import sys
from typing import Any

import torch


class RngState:
    """The position of every global random stream. It can be pickled."""

    def __init__(self, streams: dict[str, Any]) -> None:
        self.streams = streams

    def restore(self) -> None:
        for name, (_, write) in _streams().items():
            if name in self.streams:
                write(self.streams[name])


def rng_state() -> RngState:
    """Capture the random number generators of torch (the CPU and each device in use), Python and NumPy.

    Call it just before the forward pass, and pass the result as `rng` to `find_origin` or `find_samples`.
    They then draw the same dropout masks and noise as the step that failed. The result can be pickled.
    """
    return RngState({name: read() for name, (read, _) in _streams().items()})


def _streams() -> dict[str, tuple[Any, Any]]:
    """The reader and writer of each stream in use. Asking starts no device and imports no NumPy."""
    streams: dict[str, tuple[Any, Any]] = {
        "torch": (torch.get_rng_state, torch.set_rng_state),
        "python": (random.getstate, random.setstate),
    }
    if numpy := sys.modules.get("numpy"):
        streams["numpy"] = (lambda: numpy.random.get_state(legacy=False), numpy.random.set_state)
    for name in ("cuda", "xpu"):
        device = getattr(torch, name)
        if device.is_initialized():
            streams[name] = (device.get_rng_state_all, device.set_rng_state_all)
    if torch.backends.mps.is_available():
        streams["mps"] = (torch.mps.get_rng_state, torch.mps.set_rng_state)
    return streams
