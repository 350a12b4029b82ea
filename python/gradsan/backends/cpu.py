"""The vector kernels of csrc/cpu, on torch's threads."""

from __future__ import annotations

import os

import torch

from gradsan import _native
from gradsan._native import Batch
from gradsan.backends.base import Backend

if level := os.environ.get("GRADSAN_CPU_LEVEL"):
    try:
        _native.set_cpu_level(level)
    except ValueError as error:
        raise ValueError(f"GRADSAN_CPU_LEVEL: {error}") from None


class CpuBackend(Backend):
    name = "cpu"

    scan = staticmethod(_native.cpu_scan)  # wrapping it in a method would make a small call 5% slower

    def scale(self, batch: Batch, place: int, factor: float | torch.Tensor) -> None:
        if (factor := float(factor)) != 1:
            _native.cpu_scale(batch, place, factor)
