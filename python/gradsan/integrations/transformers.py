"""The guard for the transformers `Trainer`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback
from transformers.utils.import_utils import is_sagemaker_mp_enabled

from gradsan.compat import transformers as compat
from gradsan.integrations.base import BaseCallback

# In trainer_state.json. Under the class's name, the trainer would swap the callback for a new one on resume.
STATE_KEY = "gradsan"


class GuardCallback(BaseCallback, TrainerCallback):
    """`Trainer(..., callbacks=[GuardCallback()])` keeps bad steps out of the weights.

    Args:
        explain: Replay the first step that is not finite through `find_origin`, and log the answer.
        options: Those of `gradsan.guard`. `max_norm` defaults to the trainer's `max_grad_norm`.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if (trainer := compat.calling_instance(Trainer)) is None:
            raise ValueError("GuardCallback works only among the callbacks of a transformers.Trainer")
        if trainer.is_deepspeed_enabled or is_sagemaker_mp_enabled():
            engine = "DeepSpeed" if trainer.is_deepspeed_enabled else "SageMaker's model parallelism"
            raise ValueError(f"cannot guard {engine}, which keeps the gradients and steps them itself")
        if sum(isinstance(each, GuardCallback) for each in trainer.callback_handler.callbacks) > 1:
            raise ValueError("the trainer has several GuardCallbacks: remove_callback() all but one")
        optimizer = trainer.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        try:
            self._attach([optimizer], trainer.model_wrapped, args.max_grad_norm)
            if STATE_KEY in state.stateful_callbacks:
                self._load(state.stateful_callbacks[STATE_KEY])
            self._take_over(trainer)
        except BaseException:
            self._detach()
            raise

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._finish()

    def _take_over(self, trainer: Any) -> None:
        patches, scaler = self._patches, trainer.optimizer.scaler
        prepared = AcceleratedOptimizer(self.guard, device_placement=False, scaler=scaler)

        def step(*args: Any, **kwargs: Any) -> None:
            prepared.step(*args, **kwargs)
            compat.record_step(trainer.optimizer, prepared.step_was_skipped)

        def unscale(*args: Any, **kwargs: Any) -> None:
            if scaler is not None:  # for on_pre_optimizer_step, which is promised true gradients
                scaler.unscale_(self.guard)

        patches.replace(trainer.optimizer, "step", step)
        patches.mute(trainer, compat.CLIP)
        patches.replace(trainer, compat.MEASURE_NORM, unscale)
        patches.wrap(trainer, "training_step", partial(self._training_step, trainer))
        patches.wrap(trainer, "log", self._log)
        patches.wrap(trainer, compat.SAVE_CHECKPOINT, partial(self._save_checkpoint, trainer))
        patches.wrap(trainer, compat.RUN_EPOCH, self._run_epoch)

    def _run_epoch(self, run_epoch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return run_epoch(*args, **kwargs)
        except BaseException:  # no hook tells of it
            self._detach()
            raise

    def _training_step(
        self,
        trainer: Any,
        training_step: Callable[..., Tensor],
        model: nn.Module,
        inputs: Any,
        num_items_in_batch: Any = None,
    ) -> Tensor:
        if self._explainer is not None:
            self._explainer.record(partial(_loss_of, trainer, model, num_items_in_batch), inputs)
        loss = training_step(model, inputs, num_items_in_batch)
        self._watch(loss)
        return loss

    def _log(self, log: Callable[..., None], logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Not `on_log`, which comes after the history is written and the reporting callbacks have run."""
        if "loss" in logs and self.guard is not None:
            last = self.guard.last
            logs.update(self._metrics(), grad_norm=math.nan if last.bad else last.norm)
            if last.reason == "loss" and logs["loss"] == 0:
                logs["loss"] = math.nan  # the trainer's filter had no finite loss to put in its place
        log(logs, *args, **kwargs)

    def _save_checkpoint(self, trainer: Any, save: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        trainer.state.stateful_callbacks[STATE_KEY] = self._save()
        save(*args, **kwargs)


def _loss_of(trainer: Any, model: nn.Module, num_items_in_batch: Any, inputs: Any) -> Tensor:
    inputs = compat.prepare_inputs(trainer, inputs)
    with trainer.compute_loss_context_manager():
        loss: Tensor = trainer.compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)
    return loss
