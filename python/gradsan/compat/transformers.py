"""The parts of the transformers `Trainer` that no callback hook reaches.

A callback is not handed its trainer, and no hook shows the loss, comes before the clipping or tells of an
error. So the callback wraps these private methods of the trainer that calls it.
"""

import inspect
from typing import Any

from gradsan.compat.optimizers import mark_stepped

CLIP = "_clip_grad_norm"
MEASURE_NORM = "_get_grad_norm"  # with clipping off it clips to Inf, which spreads a NaN just the same
SAVE_CHECKPOINT = "_save_checkpoint"
RUN_EPOCH = "_run_epoch"


def calling_instance(kind: type) -> Any:
    """The nearest `self` of this class among the callers, or None."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(caller := frame.f_locals.get("self"), kind):
            return caller
    return None


def record_step(accelerated_optimizer: Any, overflowed: bool) -> None:
    """As its own `step` would have. After an overflow the trainer holds its scheduler back."""
    accelerated_optimizer._is_overflow = overflowed
    mark_stepped(accelerated_optimizer)


def prepare_inputs(trainer: Any, inputs: Any) -> Any:
    return trainer._prepare_inputs(inputs)
