"""The guard for Lightning's `Trainer`."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradsan.compat import lightning as compat
from gradsan.compat.optimizers import unscales_itself
from gradsan.compat.patches import Patches
from gradsan.guarding import Guard
from gradsan.integrations.base import BaseCallback
from gradsan.ops import sanitize, scan

if TYPE_CHECKING or not find_spec("pytorch_lightning"):
    from lightning.pytorch import Callback
else:
    # Lightning comes under two names, and each trainer takes only callbacks of its own.
    _names = ("lightning.pytorch", "pytorch_lightning") if find_spec("lightning") else ("pytorch_lightning",)
    Callback = type("Callback", tuple(import_module(name).Callback for name in _names), {})


class GuardCallback(BaseCallback, Callback):
    """Guards the optimizers of a Lightning trainer: `Trainer(callbacks=[GuardCallback()])`.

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
            `gradient_clip_val`.

    Attributes:
        guard, guards: The first optimizer's guard (None before training starts), and the list of all guards.
        origin, batch, rows: The `Origin` that `explain=True` found, its batch, and the bad rows; or None.

    Raises:
        TypeError, ValueError: For an unknown option or a bad value, at once. A setup that cannot be guarded,
            such as DeepSpeed or an optimizer that has a guard already, is a ValueError when training starts.

    In Lightning:
        - The callback serves both `lightning.pytorch` and `pytorch_lightning`.
        - With manual optimisation each optimizer gets a guard, and with several the metrics are named
          "gradsan/0/norm" and so on. A step checks the losses of the latest run of `manual_backward` calls.
        - Clipping by value, your own `configure_gradient_clipping`, and `self.clip_gradients` stay
          Lightning's. They work on the finite values alone, and the guard's norm is that after such clipping.
        - After training has ended, only a full `save_checkpoint` is checked.
        - These are refused: `accumulate=True` with manual optimisation, `explain=True` with a `training_step`
          that takes `dataloader_iter`, and an optimizer that replaces another during `fit`.
    """

    _restored: dict[str, Any] | None = None  # Lightning restores callbacks before there are optimizers
    _is_training = False
    _is_unjudged = False  # whether the latest batch's backward pass awaits accumulate()
    _kept_loss: Tensor | None = None  # of the latest pass that it kept

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._restored = None
        if stage != "fit":
            return
        self.guards = []
        if compat.is_deepspeed(trainer):
            raise ValueError("cannot guard DeepSpeed, which keeps the gradients and steps them itself")
        if self.explain and "dataloader_iter" in inspect.signature(pl_module.training_step).parameters:
            raise ValueError("explain=True cannot replay a training_step that draws from dataloader_iter")
        if self.accumulate is True and not pl_module.automatic_optimization:
            raise ValueError(
                "accumulate=True needs automatic optimization: only the module knows which optimizer "
                "a manual backward pass is for"
            )

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        strategy, patches = trainer.strategy, self._patches
        limit = _plain_norm_limit(trainer, pl_module)
        self._attach(trainer.optimizers, strategy.model, limit, _scaler_of(trainer))
        self._is_training = True
        if self._restored:
            self._load(self._restored)
        patches.wrap(strategy, "training_step", partial(self._training_step, pl_module))
        patches.wrap(strategy, "backward", partial(self._backward, trainer))
        # Lightning takes the model's state before it asks the callbacks for theirs, if it does at all.
        patches.wrap(strategy, "lightning_module_state_dict", self._saving_model)
        patches.wrap(strategy, "optimizer_step", partial(self._optimizer_step, pl_module))
        compat.show_hooks(
            patches, trainer, lambda stepped: stepped.inner if isinstance(stepped, Guard) else stepped
        )
        if limit is None:
            patches.wrap(trainer.precision_plugin, "clip_gradients", _clip_finite_values)
        else:
            patches.mute(trainer.precision_plugin, "clip_gradients")

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._begin_batch(trainer.current_epoch, batch_idx)
        # Here Lightning clears the gradients, also if no step has used them.
        if pl_module.automatic_optimization and batch_idx % trainer.accumulate_grad_batches == 0:
            self._kept_loss = None
            for each in self.guards:
                each._runner.accumulator.abandon()

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._judge_batch()
        # Only when someone will read them: each number becomes a tensor, and with wait=False this waits.
        due = compat.is_about_to_log(trainer) or trainer.is_last_batch
        if (due or trainer.global_step == trainer.max_steps) and not trainer.barebones:
            pl_module.log_dict(self._metrics(), on_step=True, on_epoch=False, batch_size=1)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._restored = None
        self._finish()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._detach()

    def state_dict(self) -> dict[str, Any]:
        if not self._is_training:  # the model's state has been taken by now, but shares its memory
            self._check_before_saving()
        return self._save() if self.guards else self._restored or {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = state_dict

    def _detach(self) -> None:
        super()._detach()
        self._is_training, self._is_unjudged, self._kept_loss = False, False, None

    def _training_step(
        self, module: Any, training_step: Callable[..., Any], batch: Any, /, *args: Any
    ) -> Any:
        if self._explainer is not None:
            self._explainer.record(partial(_loss_of, module, args), batch)
        # At each batch, since a GradientAccumulationScheduler changes the number.
        self._is_unjudged = self._accumulates(module.trainer.accumulate_grad_batches)
        with self._explaining_errors():
            return training_step(batch, *args)

    def _backward(
        self, trainer: Any, backward: Callable[..., Any], loss: Tensor, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Not `on_before_backward`, whose loss has been scaled, and may overflow by that alone."""
        self._watch(loss, trainer.accumulate_grad_batches)
        return backward(loss, *args, **kwargs)

    def _judge_batch(self) -> bool:
        """Returns whether it was kept. Not in `backward`, which a rank may leave out by returning None."""
        is_unjudged, self._is_unjudged, losses = self._is_unjudged, False, self._losses
        if not is_unjudged:
            return True
        is_kept = self._judge_pass()
        if is_kept and losses:
            self._kept_loss = losses[-1]
        return is_kept

    def _optimizer_step(
        self,
        module: Any,
        optimizer_step: Callable[..., Any],
        /,
        optimizer: Optimizer,
        closure: Callable[[], Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        guard = next((each for each in self.guards if each.inner is optimizer), None)
        if guard is None:
            raise ValueError("an optimizer was replaced after training started, and has no guard")
        with torch.enable_grad():
            loss = closure()
        if not self._judge_batch() and self._kept_loss is not None:
            loss = self._kept_loss / module.trainer.accumulate_grad_batches  # an optimizer may make use of it
        # Lightning leaves the unscaling to a guard, as to a fused optimizer. But hooks that were written for
        # any other expect true gradients.
        scaler = _scaler_of(module.trainer)
        will_step = loss is not None or not module.automatic_optimization
        if scaler is not None and will_step and not unscales_itself(optimizer):
            scaler.unscale_(guard)
        return optimizer_step(guard, lambda: loss, *args, **kwargs)


def _scaler_of(trainer: Any) -> Any:
    return getattr(trainer.precision_plugin, "scaler", None)


def _plain_norm_limit(trainer: Any, module: Any) -> float | None:
    """The trainer's limit, if all that it does is clip the norm to that at every step."""
    hook = module.configure_gradient_clipping
    is_plain = getattr(hook, "__qualname__", "") == "LightningModule.configure_gradient_clipping"
    by_norm = trainer.gradient_clip_algorithm in (None, "norm")
    return (trainer.gradient_clip_val or None) if is_plain and by_norm else None


def _clip_finite_values(
    clip: Callable[..., None], optimizer: Optimizer, clip_val: float = 0.0, *args: Any, **kwargs: Any
) -> None:
    """Any other clipping stays Lightning's, but may neither spread a NaN nor hide an Inf from the guard."""
    if clip_val <= 0:
        return
    gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    bad = [gradients[int(index)] for index in scan(gradients).bad]
    as_found = [gradient.clone() for gradient in bad]
    sanitize(bad)
    clip(optimizer, clip_val, *args, **kwargs)
    for gradient, found in zip(bad, as_found, strict=True):
        gradient.copy_(gradient.where(found.isfinite(), found))


def _loss_of(module: Any, args: tuple[Any, ...], batch: Any) -> Tensor:
    """Runs `training_step` without its logging, backward passes and steps."""
    trainer = module.trainer
    losses: list[Tensor] = []
    with Patches() as quiet, trainer.precision_plugin.train_step_context():
        quiet.mute(module, "log")
        quiet.replace(module, "manual_backward", lambda loss, *args, **kwargs: losses.append(loss.sum()))
        for optimizer in (*trainer.optimizers, *compat.optimizer_wrappers(trainer)):
            quiet.replace(optimizer, "step", lambda closure=None, **kwargs: closure and closure())
        for config in trainer.lr_scheduler_configs:
            quiet.mute(config.scheduler, "step")
        output = module.training_step(batch, *args)
    if module.automatic_optimization and output is not None:
        losses.append(output["loss"] if isinstance(output, Mapping) else output)
    return sum(losses[1:], losses[0]) if losses else torch.zeros(())
