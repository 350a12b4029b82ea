"""The parts of the transformers `Trainer` that no callback hook reaches.

A callback is not handed its trainer, and no hook shows the loss, comes before the clipping or tells of an
error. So the callback wraps these private methods of the trainer that calls it.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from gradsan.compat.optimizers import mark_stepped
from gradsan.compat.patches import Patches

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


def first_batch(trainer: Any, run_epoch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[int, int]:
    """The epoch that this call of RUN_EPOCH runs, and the number of its first batch. Hooks get neither."""
    given = inspect.signature(run_epoch).bind(*args, **kwargs).arguments | kwargs
    resumes = given["epoch"] == given["epochs_trained"] and not trainer.args.ignore_data_skip
    return given["epoch"], given["steps_trained_in_current_epoch"] if resumes else 0


def syncs_each_batch(trainer: Any) -> bool:
    """Whether gradients are reduced after every backward pass, and not only a step's last."""
    settings = trainer.accelerator.gradient_state.plugin_kwargs
    return bool(settings.get("sync_each_batch")) or trainer.args.gradient_accumulation_steps == 1


def sync_each_batch(patches: Patches, trainer: Any) -> None:
    state = trainer.accelerator.gradient_state
    patches.callback(setattr, state, "plugin_kwargs", state.plugin_kwargs)
    state.plugin_kwargs = state.plugin_kwargs | {"sync_each_batch": True}


@contextmanager
def alone_and_unchanged(trainer: Any) -> Iterator[None]:
    """For a replay of `compute_loss`, in which TRL gathers metrics from all ranks and logs them."""

    def gather(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        return tree_map_only(torch.Tensor, torch.atleast_1d, tensors)

    attributes = vars(trainer)
    saved = dict(attributes)
    with Patches() as patches:
        patches.callback(attributes.update, saved)
        patches.callback(attributes.clear)
        attributes.update({name: _logs_copied(held) for name, held in saved.items() if "dataset" not in name})
        patches.mute(trainer, "log")
        for name in ("gather", "gather_for_metrics"):
            patches.replace(trainer.accelerator, name, gather)
        for name in ("reduce", "pad_across_processes"):
            patches.replace(trainer.accelerator, name, lambda tensor, *args, **kwargs: tensor)
        yield


def _logs_copied(held: Any) -> Any:
    if type(held) in (dict, defaultdict):
        copied = held.copy()
        copied.update({key: _logs_copied(value) for key, value in held.items()})
        return copied
    return held.copy() if type(held) is list else held
