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
from gradsan.compat.module_tables import is_under_fsdp
from gradsan.compat.patches import Patches
from gradsan.integrations.base import BaseCallback
from gradsan.integrations.explaining import Explainer

# In trainer_state.json. Under the class's name, the trainer would swap the callback for a new one on resume.
STATE_KEY = "gradsan"


class GuardCallback(BaseCallback, TrainerCallback):
    """Guards the optimizer of a transformers or TRL trainer: `Trainer(..., callbacks=[GuardCallback()])`.

    Each step goes through a `gradsan.guard`, which watches the loss under the name "loss" and clips in the
    trainer's place. The docstring of `__init__` describes logs, checkpoints and replays.

    Args:
        explain: Replay the first batch with a non-finite loss or gradient, and log the operation, the line
            and the rows at fault. It does not support sharded models, DataParallel or `wait=False`.
        accumulate: Under gradient accumulation, drop only a step's bad micro-batches. That takes a copy of
            the gradients, and one GPU synchronization for each micro-batch. "auto" does it if, on every rank,
            the copy is under a tenth of the device's memory (on the CPU, of the free memory), and only with
            `wait=True` and `on_nonfinite="skip"`. A routine GradScaler overflow still costs its whole step.
        per_tensor: Also log each parameter's gradient norm, as "gradsan/norm/NAME". Under FSDP that is the
            norm of the logging rank's shard.
        **options: The keyword options of `gradsan.guard`. `max_norm` defaults to the trainer's
            `max_grad_norm`.

    Attributes:
        guard, guards: The first optimizer's guard (None before training starts), and the list of all guards.
        origin, batch, rows: The `Origin` that `explain=True` found, its batch, and the bad rows; or None.

    Raises:
        TypeError, ValueError: For an unknown option or a bad value, at once. A setup that cannot be guarded,
            such as DeepSpeed or an optimizer that has a guard already, is a ValueError when training starts.

    In transformers:
        - A callback is told neither the loss nor its trainer, and has no hook before the clipping. So this
          one finds the trainer that called it, and wraps a few of its methods until training ends. If a
          version of transformers lacks one of them, a ValueError names it.
        - "grad_norm" is logged as before, and is NaN for a non-finite step. Where the trainer would log a
          loss of 0.0 because it had no finite one, the log says NaN.
        - The guard's state is in trainer_state.json, under "gradsan". With
          `restore_callback_states_from_checkpoint=True` the trainer says that it ignores this entry, but the
          callback still loads it.
        - Under FSDP the guard sees a gradient only once it is reduced. So `accumulate="auto"` is off there,
          unless Accelerate's `sync_each_batch` is set. `accumulate=True` sets it.
        - Under TRL a replay uses the completions and rewards at hand, gathers nothing from other ranks, and
          leaves the trainer's metrics as they were.
    """

    _epoch = _batch_number = 0  # of the next batch
    _judges_passes = False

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
            self._attach([optimizer], trainer.model_wrapped, args.max_grad_norm, trainer.optimizer.scaler)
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
        patches.wrap(trainer, "save_model", self._saving_model)
        patches.wrap(trainer, compat.RUN_EPOCH, partial(self._run_epoch, trainer))
        self._judges_passes = self._accumulates(trainer.args.gradient_accumulation_steps)
        if self._judges_passes and any(map(is_under_fsdp, trainer.model_wrapped.modules())):
            # FSDP hides a gradient until it is reduced. To do that after each pass costs traffic and
            # changes the rounding, so the user must ask for one or the other.
            if self.accumulate is True:
                compat.sync_each_batch(patches, trainer)
            self._judges_passes = compat.syncs_each_batch(trainer)

    def _run_epoch(self, trainer: Any, run_epoch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            self._epoch, self._batch_number = compat.first_batch(trainer, run_epoch, *args, **kwargs)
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
        self._begin_batch(self._epoch, self._batch_number)
        self._batch_number += 1
        with self._explaining_errors(), Patches() as recording:
            if self._explainer is not None:
                recording.wrap(trainer, "compute_loss", partial(_record, self._explainer, trainer))
            loss = training_step(model, inputs, num_items_in_batch)
        self._watch(loss, trainer.current_gradient_accumulation_steps)
        if self._judges_passes:
            self._judge_pass()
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


def _record(
    explainer: Explainer,
    trainer: Any,
    compute_loss: Callable[..., Any],
    /,
    model: nn.Module,
    inputs: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The inputs are prepared by now. For that, TRL generates completions and calls the reward function."""

    def loss_of(batch: Any) -> Tensor:
        with compat.alone_and_unchanged(trainer), trainer.compute_loss_context_manager():
            result = compute_loss(model, batch, *args, **kwargs)
        loss: Tensor = result[0] if isinstance(result, tuple) else result  # with return_outputs=True
        return loss

    explainer.record(loss_of, inputs)
    return compute_loss(model, inputs, *args, **kwargs)
