"""Where a callback is added to a trainer that a script has made without it."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from gradsan.compat.global_patches import Function, GlobalPatches

_LIGHTNING = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
_TRANSFORMERS = "transformers.trainer_callback"


def around_lightning_fit(
    patches: GlobalPatches, context: Callable[[Any], AbstractContextManager[Any]]
) -> None:
    """Of the trainers that have been imported. `_run_stage` follows the making of the optimizers."""

    def run_stage(original: Function, trainer: Any) -> Any:
        if trainer.state.fn != "fit":
            return original(trainer)
        with context(trainer):
            return original(trainer)

    for name in _LIGHTNING:
        if hasattr(kind := getattr(sys.modules.get(name), "Trainer", None), "_run_stage"):
            patches.wrap(kind, "_run_stage", run_stage)


def before_transformers_train(patches: GlobalPatches, prepare: Callable[[list[Any]], None]) -> None:
    """Gives `prepare` the list of callbacks, just before they hear `on_train_begin`."""

    def begin(original: Function, handler: Any, /, *args: Any, **kwargs: Any) -> Any:
        prepare(handler.callbacks)
        return original(handler, *args, **kwargs)

    if kind := getattr(sys.modules.get(_TRANSFORMERS), "CallbackHandler", None):
        patches.wrap(kind, "on_train_begin", begin)
