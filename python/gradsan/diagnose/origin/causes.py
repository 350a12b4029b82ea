"""Tells the cause of a failure, by replaying the step in other ways."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gradsan.compat.dispatcher import FAST_PATH_OPS
from gradsan.diagnose.origin.replay import Step, fails, replay
from gradsan.diagnose.origin.result import Cause
from gradsan.diagnose.origin.shadow import Shadow, generic_kernels
from gradsan.diagnose.origin.sources import Source

REPLAYS = 3  # identical ones, to catch a fault that comes and goes


class Diagnosis(NamedTuple):
    cause: Cause | None
    evidence: str
    mend: str = ""  # where it follows from the evidence, whatever the operation


def intermittent(evidence: str) -> Diagnosis:
    return Diagnosis(
        "intermittent",
        evidence,
        "Check that loss_fn uses the same batch on every call. If it does, suspect uninitialised memory, "
        "a race or the hardware: run `gradsan doctor`, and try another device.",
    )


def diagnose(step: Step, source: Source) -> Diagnosis:
    """For a step that fails in every replay."""
    if source.phase in ("input", "weights"):
        return Diagnosis("data", "the value was there before the step began")
    if source.unseen:
        return Diagnosis(None, "code outside torch cannot be replayed in float64")
    if source.site.op in FAST_PATH_OPS:
        with _without_fast_path():
            if not fails(step):
                return Diagnosis(
                    None,
                    "it fails only in the fused attention that torch uses in eval() under no_grad",
                    "Call torch.backends.mha.set_fastpath_enabled(False) before you evaluate.",
                )
    device = source.output.device
    if device.type != "cpu" and _shadow_fails(step, float64=False) is False:
        return Diagnosis(
            "device",
            f"it fails on {device}, and not on the CPU in the same dtype",
            "Suspect this device's kernel or its hardware: run `gradsan doctor`, and try another device "
            "or another version of torch.",
        )
    in_float64 = _shadow_fails(step, float64=True)
    if in_float64 is None:
        return Diagnosis(None, "the step could not be replayed in float64")
    if in_float64:
        return Diagnosis("math", "it fails in float64 too")
    return Diagnosis("precision", "it does not fail in float64")


def diagnose_untraced(step: Step, random_devices: set[torch.device]) -> Diagnosis:
    """For a step that has just failed as given, and that no traced replay saw fail."""
    failures = 1 + sum(fails(step) for _ in range(1, REPLAYS))
    if failures < REPLAYS:
        return intermittent(f"{failures} of {REPLAYS} replays failed as given, and none that was traced")
    if fails(step, eagerly=True):
        return Diagnosis(None, "it fails eagerly too, but not while each operation is watched")
    # Inductor draws its own dropout masks, so it may just have been unlucky.
    redrawn = (_redrawn(step, random_devices, n) for n in range(1, REPLAYS + 1) if random_devices)
    if not all(fails(other) and not fails(other, eagerly=True) for other in redrawn):
        return Diagnosis(
            None,
            "it depends on the random numbers, and compiled code draws others than eager code",
            "To find the line, catch a failing step without torch.compile.",
        )
    return Diagnosis(
        "compiler",
        "it fails as given, compiled or scripted, and not eagerly",
        "Run this code without torch.compile or TorchScript, or try another version of torch. To narrow it "
        'down, exclude one module at a time with torch.compiler.disable, or try backend="aot_eager".',
    )


def _redrawn(step: Step, devices: set[torch.device], draws: int) -> Step:
    def loss_fn() -> Tensor:
        for device in [*devices] * draws:
            torch.rand(1, device=device)
        return step.loss_fn()

    return dataclasses.replace(step, loss_fn=loss_fn)


def _shadow_fails(step: Step, float64: bool) -> bool | None:
    try:
        with generic_kernels():
            return replay(step, Shadow(float64=float64))
    except Exception:  # out of memory, most likely; the origin is still worth having
        return None


@contextlib.contextmanager
def _without_fast_path() -> Iterator[None]:
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)
