"""What a case is: a function that returns `loss_fn, model`. A fault marks its guilty line with a comment."""

import inspect
import linecache
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

MARK = "# origin"
FAULTS, HEALTHY = [], []


@dataclass(frozen=True)
class Case:
    function: Callable
    phase: str | None = None
    cause: str | None = None
    code: str | None = None  # part of the guilty line, where that lies in a library and cannot be marked

    @property
    def name(self):
        return self.function.__name__

    @property
    def batch(self):
        return self.function.__module__.rpartition(".")[2]

    def build(self):
        torch.manual_seed(0)
        return self.function()

    def is_guilty(self, filename, lineno):
        if filename is None:
            return False
        text = linecache.getline(filename, lineno)
        if self.code:
            return self.code in text
        lines, first = inspect.getsourcelines(self.function)
        return (
            filename == inspect.getfile(self.function) and 0 <= lineno - first < len(lines) and MARK in text
        )


def fault(phase, cause, code=None):
    return lambda function: FAULTS.append(Case(function, phase, cause, code)) or function


def healthy(function):
    HEALTHY.append(Case(function))
    return function


def mlp(outputs=4):
    """A small model and a batch for it."""
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, outputs)), torch.randn(6, 8)


def autocast(dtype=torch.float16):
    return torch.autocast("cpu", dtype=dtype)


def language_model(family, task="CausalLM", **options):
    """A real architecture at a toy size, with random weights, and a batch of token ids."""
    import transformers

    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(family, **sizes, **tokens, intermediate_size=64, **options)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    return model.train(), torch.randint(3, 64, (2, 8))
