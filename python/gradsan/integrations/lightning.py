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
    """`Trainer(callbacks=[GuardCallback()])` keeps bad steps out of the weights.

    Args:
        explain: Replay the first step that is not finite through `find_origin`, and log the answer.
        options: Those of `gradsan.guard`. `max_norm` defaults to the trainer's `gradient_clip_val`.
    """

    _restored: dict[str, Any] | None = None  # Lightning restores callbacks before there are optimizers

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._restored = None
        if stage != "fit":
            return
        self.guards = []
        if compat.is_deepspeed(trainer):
            raise ValueError("cannot guard DeepSpeed, which keeps the gradients and steps them itself")
        if self.explain and "dataloader_iter" in inspect.signature(pl_module.training_step).parameters:
            raise ValueError("explain=True cannot replay a training_step that draws from dataloader_iter")

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        strategy, patches = trainer.strategy, self._patches
        limit = _plain_norm_limit(trainer, pl_module)
        self._attach(trainer.optimizers, strategy.model, limit)
        if self._restored:
            self._load(self._restored)
        patches.wrap(strategy, "training_step", partial(self._training_step, pl_module))
        patches.wrap(strategy, "backward", self._backward)
        patches.wrap(strategy, "optimizer_step", partial(self._optimizer_step, pl_module))
        compat.show_hooks(
            patches, trainer, lambda stepped: stepped.inner if isinstance(stepped, Guard) else stepped
        )
        if limit is None:
            patches.wrap(trainer.precision_plugin, "clip_gradients", _clip_finite_values)
        else:
            patches.mute(trainer.precision_plugin, "clip_gradients")

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        for each in self.guards:
            each.note(epoch=trainer.current_epoch, batch=batch_idx)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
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
        return self._save() if self.guards else self._restored or {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = state_dict

    def _training_step(self, module: Any, training_step: Callable[..., Any], /, *args: Any) -> Any:
        if self._explainer is not None:
            self._explainer.record(partial(_loss_of, module), args)
        return training_step(*args)

    def _backward(self, backward: Callable[..., Any], loss: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """Not `on_before_backward`, whose loss has been scaled, and may overflow by that alone."""
        self._watch(loss)
        return backward(loss, *args, **kwargs)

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
        # Lightning leaves the unscaling to a guard, as to a fused optimizer. But hooks that were written for
        # any other expect true gradients.
        scaler = getattr(module.trainer.precision_plugin, "scaler", None)
        will_step = loss is not None or not module.automatic_optimization
        if scaler is not None and will_step and not unscales_itself(optimizer):
            scaler.unscale_(guard)
        return optimizer_step(guard, lambda: loss, *args, **kwargs)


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


def _loss_of(module: Any, args: tuple[Any, ...]) -> Tensor:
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
        output = module.training_step(*args)
    if module.automatic_optimization and output is not None:
        losses.append(output["loss"] if isinstance(output, Mapping) else output)
    return sum(losses[1:], losses[0]) if losses else torch.zeros(())
