"""Trains the tiny model through each real trainer, behind one interface."""

import contextlib
import dataclasses
import os
from pathlib import Path
from unittest.mock import patch

import lightning
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from tiny_task import Net, optimizer_and_scheduler
from torch.utils.data import DataLoader

import gradsan
from gradsan.integrations import lightning as for_lightning
from gradsan.integrations import transformers as for_transformers

OVERFLOWING_SCALE = 2.0**20  # float16 gradients overflow at first, and soon do not
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


@dataclasses.dataclass
class Setup:
    folder: Path
    data: list
    callback: object = None
    model: torch.nn.Module = dataclasses.field(default_factory=Net)
    clip: float = 0.0
    accumulate: int = 1
    precision: str = "float32"
    fused: bool = False
    device: str = "cpu"
    log_every: int = 1
    save_every: int | None = None
    resume_at: int | None = None
    optimize: object = optimizer_and_scheduler
    before_step: object = None  # called with the model, from the trainer's hook before each optimizer step
    extra: dict = dataclasses.field(default_factory=dict)  # for the trainer


@dataclasses.dataclass
class Run:
    model: torch.nn.Module
    logs: list  # as the trainer's logger received them
    trainer: object


@contextlib.contextmanager
def own_process_settings(**variables):
    """The trainers keep settings in singletons and in the environment."""
    try:
        with patch.dict(os.environ, variables):
            yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()


def cpu_scaler():
    """Neither trainer makes one for the CPU, though both can use it."""
    return torch.amp.GradScaler("cpu", init_scale=OVERFLOWING_SCALE)


def loader(data):
    return DataLoader(data, collate_fn=only)


def loader_of_this_rank(data):
    """Lightning's own sampler would shuffle."""
    return loader(data[dist.get_rank() :: dist.get_world_size()] if dist.is_initialized() else data)


def only(items):
    """Each item of a data set is a whole batch."""
    return dict(items[0])


class Module(lightning.LightningModule):
    def __init__(self, net, fused=False, before_step=None, optimize=optimizer_and_scheduler):
        super().__init__()
        self.net, self.fused, self.before_step, self.optimize = net, fused, before_step, optimize

    def training_step(self, batch):
        loss = self.net(labels=batch.pop("labels"), **batch)["loss"]
        self.log("loss", loss, on_epoch=True, batch_size=1)
        return loss

    def on_before_optimizer_step(self, optimizer):
        if self.before_step:
            self.before_step(self.net)

    def configure_optimizers(self):
        optimizer, scheduler = self.optimize(self.net, self.fused)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class TwoOptimizers(lightning.LightningModule):
    """Takes turns, as a GAN does. Each optimizer has its own batch, and both run the BatchNorm."""

    def __init__(self, leave_out=()):
        super().__init__()
        self.net, self.leave_out, self.automatic_optimization = Net(), leave_out, False

    def training_step(self, pair, index):
        for turn, optimizer in enumerate(self.optimizers()):
            if 2 * index + turn not in self.leave_out:
                with self.toggled_optimizer(optimizer):
                    self.manual_backward(self.net(**pair[turn])["loss"])
                    optimizer.step()
                    optimizer.zero_grad()

    def configure_optimizers(self):
        body = [*self.net.fc.parameters(), *self.net.bn.parameters()]
        return torch.optim.SGD(body, 0.1, momentum=0.9), torch.optim.Adam(self.net.out.parameters(), 0.1)


class ListLogger(lightning.pytorch.loggers.Logger):
    name, version = "list", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append(metrics)

    def log_hyperparams(self, params):
        pass


def lightning_trainer(*callbacks, **options):
    defaults = {"accelerator": "cpu", "devices": 1, "max_epochs": 1, "log_every_n_steps": 1, **QUIET}
    defaults["use_distributed_sampler"] = False
    callbacks = [callback for callback in callbacks if callback is not None]
    return lightning.Trainer(callbacks=callbacks, **{"logger": ListLogger(), **defaults, **options})


class Lightning:
    GuardCallback = for_lightning.GuardCallback
    prefix = "net."
    two_ranks = (("strategy", "ddp"), ("devices", 2))

    @staticmethod
    def train(*args, **kwargs):
        setup = Setup(*args, **kwargs)
        options = {"precision": {"bfloat16": "bf16-mixed", "float16": "16-mixed"}.get(setup.precision)}
        if (setup.precision, setup.device) == ("float16", "cpu"):
            options = {"plugins": MixedPrecision("16-mixed", "cpu", cpu_scaler())}
        saver = setup.save_every and ModelCheckpoint(
            setup.folder, "{step}", every_n_train_steps=setup.save_every, save_top_k=-1
        )
        trainer = lightning_trainer(
            setup.callback,
            saver,
            accelerator=setup.device,
            gradient_clip_val=setup.clip,
            accumulate_grad_batches=setup.accumulate,
            log_every_n_steps=setup.log_every,
            enable_checkpointing=bool(saver),
            **options | setup.extra,
        )
        data, checkpoint = setup.data, None
        if setup.resume_at:  # Lightning starts the loader over, and goes on counting
            used = setup.resume_at * trainer.world_size * setup.accumulate
            checkpoint = f"step={setup.resume_at}.ckpt"
            data = data[used:] + data[:used]
        module = Module(setup.model, setup.fused, setup.before_step, setup.optimize)
        trainer.fit(module, loader_of_this_rank(data), ckpt_path=checkpoint and setup.folder / checkpoint)
        return Run(setup.model, [row for row in trainer.logger.rows if "loss_step" in row], trainer)


class Listener(transformers.TrainerCallback):
    def __init__(self, before_step):
        self.rows, self.before_step = [], before_step

    def on_log(self, args, state, control, logs, **kwargs):
        if "loss" in logs:
            self.rows.append(dict(logs))

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        if self.before_step:
            self.before_step(model)


def training_arguments(folder, **options):
    defaults = {
        "use_cpu": True,
        "per_device_train_batch_size": 1,
        "num_train_epochs": 1,
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": [],
    }
    return transformers.TrainingArguments(os.fspath(folder), **defaults | options)


class Transformers:
    GuardCallback = for_transformers.GuardCallback
    prefix = ""
    two_ranks = (("ddp_backend", "gloo"),)

    @staticmethod
    def train(*args, **kwargs):
        setup = Setup(*args, **kwargs)
        arguments = training_arguments(
            setup.folder,
            use_cpu=setup.device == "cpu",
            max_grad_norm=setup.clip,
            gradient_accumulation_steps=setup.accumulate,
            bf16=setup.precision == "bfloat16",
            fp16=setup.precision == "float16",
            logging_steps=setup.log_every,
            **({"save_strategy": "steps", "save_steps": setup.save_every} if setup.save_every else {}),
            **setup.extra,
        )
        listener = Listener(setup.before_step)  # ahead of the guard, like the reporting callbacks
        trainer = transformers.Trainer(
            setup.model.to(setup.device),
            arguments,
            data_collator=only,
            train_dataset=setup.data,
            optimizers=setup.optimize(setup.model, setup.fused),
            callbacks=[listener, setup.callback] if setup.callback else [listener],
        )
        if (setup.precision, setup.device) == ("float16", "cpu"):
            trainer.accelerator.native_amp, trainer.accelerator.scaler = True, cpu_scaler()
        trainer.train(setup.resume_at and os.fspath(setup.folder / f"checkpoint-{setup.resume_at}"))
        return Run(setup.model, listener.rows, trainer)


def make_accelerator(precision="no", accumulate=1, cpu=True):
    accelerator = Accelerator(cpu=cpu, mixed_precision=precision, gradient_accumulation_steps=accumulate)
    if precision == "fp16" and cpu:
        accelerator.native_amp, accelerator.scaler = True, cpu_scaler()
    return accelerator


def accelerate_loop(accelerator, data, options, fused=False, clip=None):
    """Accelerate's usual loop, guarded unless `options` is None. Gives the model and the guard."""
    model = Net()
    optimizer, scheduler = optimizer_and_scheduler(model, fused)
    guard = None if options is None else gradsan.guard(optimizer, model, **options)
    wrapped, optimizer, scheduler, data = accelerator.prepare(
        model, guard or optimizer, scheduler, loader(data)
    )
    for batch in data:
        with accelerator.accumulate(wrapped):
            loss = wrapped(**batch)["loss"]
            accelerator.backward(loss)
            if clip:
                accelerator.clip_grad_norm_(wrapped.parameters(), clip)
            if guard:
                guard.watch(loss=loss)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return model, guard
