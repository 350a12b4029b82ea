"""Checks what a training loop may change before any step: the learning rates, and the gradients' dtype."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from gradsan.guarding.findings import Damage, Findings
from gradsan.guarding.report.alarms import Alarms
from gradsan.guarding.state.tensors import GuardedTensors


def check_settings(findings: Findings, tensors: GuardedTensors, alarms: Alarms, may_wait: bool) -> None:
    """Also notes the first group's rate. One that lies on a GPU is read only if the step `may_wait`."""
    if findings.scaling.grad_scale is not None:
        _refuse_float16(tensors.parameters)
    for number, group in enumerate(tensors.groups()):
        rate = group.get("lr")
        if type(rate) is not float or not 0 <= rate < math.inf:
            rate = _check_unusual_rate(findings, alarms, number, rate, may_wait)
        if not number:
            findings.lr = rate


def _check_unusual_rate(
    findings: Findings, alarms: Alarms, group: int, rate: Any, may_wait: bool
) -> float | None:
    """Returns it as a number, if it can be had."""
    is_readable = isinstance(rate, Tensor) and rate.numel() == 1 and (rate.is_cpu or may_wait)
    if not (is_readable or isinstance(rate, Real)):
        return None
    if not math.isfinite(number := float(rate)):
        explanation = f"the learning rate of param_groups[{group}] is lr={number}"
        findings.damage = findings.damage or Damage("learning rate", explanation)
    elif number < 0:
        alarms.negative_rate(group, number)
    return number


def _refuse_float16(parameters: Sequence[Tensor]) -> None:
    """As GradScaler does: unscaled in float16, small gradients would vanish."""
    for parameter in parameters:
        if (gradient := parameter.grad) is not None and gradient.dtype is torch.float16:
            raise ValueError(
                "Attempting to unscale FP16 gradients. Keep the weights in float32 and use torch.autocast."
            )
