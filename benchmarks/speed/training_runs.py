"""One of the runs that interfaces.py times. It reads a number, takes so many steps, and prints the time."""

import argparse
import itertools
import os
import sys
import tempfile
import time

import torch
from torch import nn
from torch.nn import functional as F

MAX_NORM = 1.0
WIND_DOWN = 0.02  # seconds in which OpenMP's threads stop spinning, and leave the cores to the other run


class Classifier(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, inputs, labels):
        return {"loss": F.cross_entropy(self.network(inputs), labels)}


def classifying(network, *shape):
    return Classifier(network), lambda: {"inputs": torch.randn(shape), "labels": torch.randint(10, shape[:1])}


def mlp():
    return classifying(
        nn.Sequential(nn.Linear(32, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10)), 32, 32
    )


def mobilenet():
    from torchvision.models import mobilenet_v3_small

    return classifying(mobilenet_v3_small(num_classes=10), 16, 3, 32, 32)


def llama(width=512, layers=6):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=8000, num_attention_heads=8, use_cache=False, **sizes))
    return model, lambda: dict.fromkeys(["input_ids", "labels"], torch.randint(8000, (2, 64)))


def finetune():
    """Most weights are frozen, as under adapters."""
    model, batch = llama(width=128, layers=24)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("v_proj" in name)
    return model, batch


MODELS = {make.__name__: make for make in (mlp, mobilenet, finetune, llama)}


class Turns(torch.utils.data.IterableDataset):
    """Gives batches while it is this run's turn, and ends the process with the last turn."""

    def __init__(self, batch, passes, device):
        self.batches, self.passes, self.device = itertools.cycle([batch() for _ in range(64)]), passes, device
        self.answers = os.fdopen(os.dup(1), "w")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the trainers print

    def __iter__(self):
        for steps in sys.stdin:
            began = time.perf_counter()
            yield from map(dict, itertools.islice(self.batches, int(steps) * self.passes))
            if self.device == "cuda":
                torch.cuda.synchronize()
            seconds = time.perf_counter() - began
            time.sleep(WIND_DOWN)
            print(seconds, file=self.answers, flush=True)
        sys.exit()


def optimizer_of(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True)


def loop(model, turns, guarded):
    optimizer = optimizer_of(model)
    trained = optimizer.param_groups[0]["params"]
    if guarded:
        import gradsan

        optimizer = gradsan.guard(optimizer, model, max_norm=MAX_NORM, rollback=True)
    for batch in turns:
        optimizer.zero_grad()
        loss = model(**batch)["loss"]
        loss.backward()
        if guarded:
            optimizer.watch(loss=loss)
        else:
            nn.utils.clip_grad_norm_(trained, MAX_NORM, foreach=True)
        optimizer.step()


def lightning(model, turns, guarded):
    import lightning

    from gradsan.integrations.lightning import GuardCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return optimizer_of(self.model)

    lightning.Trainer(
        accelerator=turns.device,
        devices=1,
        max_epochs=1,
        gradient_clip_val=MAX_NORM,
        accumulate_grad_batches=turns.passes,
        callbacks=[GuardCallback(rollback=True)] if guarded else [],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(Module(), iter(turns))


def transformers(model, turns, guarded):
    from transformers import Trainer, TrainingArguments

    from gradsan.integrations.transformers import GuardCallback

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=turns.device == "cpu",
            max_steps=10**9,
            max_grad_norm=MAX_NORM,
            per_device_train_batch_size=1,  # each item is a whole batch
            gradient_accumulation_steps=turns.passes,
            accelerator_config={"dispatch_batches": False},
            dataloader_pin_memory=False,
            remove_unused_columns=False,
            save_strategy="no",
            disable_tqdm=True,
        )
        Trainer(
            model,
            arguments,
            data_collator=lambda items: items[0],
            train_dataset=turns,
            optimizers=(optimizer_of(model), None),
            callbacks=[GuardCallback(rollback=True)] if guarded else [],
        ).train()


def main():
    trainers = {train.__name__: train for train in (loop, lightning, transformers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", choices=trainers)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("device")
    parser.add_argument("passes", type=int)
    parser.add_argument("threads", type=int)
    parser.add_argument("--guarded", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    with torch.device(options.device):
        model, batch = MODELS[options.model]()
        turns = Turns(batch, options.passes, options.device)
    trainers[options.trainer](model, turns, options.guarded)


if __name__ == "__main__":
    main()
