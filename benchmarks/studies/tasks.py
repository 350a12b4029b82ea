"""Small models on real data.

The data are scikit-learn's digits and diabetes sets, and the language reference that comes with Python.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pydoc_data.topics import topics

import torch
from sklearn.datasets import load_diabetes, load_digits
from torch import Tensor, nn
from torch.nn import functional as F

HELD_OUT_SHARE, HELD_OUT_ROWS = 0.2, 360


@dataclass
class Task:
    """A training run. Its `progress` goes from 0 to 1."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    loss: Callable[[float], Tensor]  # on a random batch, at this progress
    score: Callable[[], float]  # of the trained model; higher is better
    steps: int = 400
    schedule: Callable[[float], float] = lambda progress: 1  # the factor on the optimizer's rate
    scaler: torch.amp.GradScaler = field(default_factory=lambda: torch.amp.GradScaler("cpu", enabled=False))
    opponent: "Task | None" = None  # trained in turns with this one


def supervised(model, optimizer, data, batch_size, predict=None, criterion=F.cross_entropy, alter=None):
    """Trains on the first rows of `data`, and scores an even sample of the rest.

    The score is a classifier's accuracy, or else minus the loss. `alter(progress, inputs, wanted)` changes
    the data as the run goes on.
    """
    predict, alter = predict or model, alter or (lambda progress, *batch: batch)
    held = int(len(data[0]) * HELD_OUT_SHARE)

    def loss(progress):
        rows = torch.randint(len(data[0]) - held, (batch_size,))
        inputs, wanted = alter(progress, *(column[rows] for column in data))
        return criterion(predict(inputs), wanted)

    def score():
        inputs, wanted = alter(1.0, *(column[-held :: max(held // HELD_OUT_ROWS, 1)] for column in data))
        outputs = predict(inputs)
        if wanted.is_floating_point():
            return -criterion(outputs, wanted).item()
        return ((outputs.argmax(1) == wanted) & outputs.isfinite().all(1)).double().mean().item()

    return Task(model, optimizer, loss, score)


@functools.cache
def digits():
    data = load_digits()
    return torch.tensor(data.images).float().unsqueeze(1) / 16, torch.tensor(data.target)


def pixels():
    """Each image as its own target."""
    return (digits()[0].flatten(1),) * 2


@functools.cache
def diabetes():
    inputs, targets = (torch.tensor(array).float() for array in load_diabetes(return_X_y=True))
    return inputs * 20, targets


@functools.cache
def text(length=32):
    characters = torch.tensor(list("".join(topics.values()).encode("ascii", "replace")))
    windows = characters.unfold(0, length + 1, 1)
    return windows[:, :-1], windows[:, 1:]


def mlp(*widths, activation=nn.ReLU):
    layers = [nn.Flatten()]
    for fan_in, fan_out in itertools.pairwise(widths):
        layers += [nn.Linear(fan_in, fan_out), activation()]
    return nn.Sequential(*layers[:-1])


def adam(model, rate, **options):
    return torch.optim.Adam(model.parameters(), rate, fused=True, **options)


def sgd(model, rate, **options):
    return torch.optim.SGD(model.parameters(), rate, momentum=0.9, **options)


def convnet():
    layers = [nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 16, 3, stride=2)]
    model = nn.Sequential(*layers, nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(144, 10))
    return supervised(model, sgd(model, 0.02, weight_decay=5e-4), digits(), 32)


def classifier(alter=None):
    """As it learns its data by heart, one batch's norm differs widely from the next."""
    model = mlp(64, 128, 10)
    return supervised(model, adam(model, 3e-3), digits(), 32, alter=alter)


def vae(kl_weight=lambda: 1):
    encoder, decoder = model = nn.ModuleList([mlp(64, 64, 16), mlp(8, 64, 64)])

    def criterion(code, wanted):
        mean, log_variance = code.chunk(2, 1)
        logits = decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        kl = (mean.square() + log_variance.exp() - 1 - log_variance).sum() / 2
        error = F.binary_cross_entropy_with_logits(logits, wanted, reduction="sum")
        return (error + kl_weight() * kl) / len(wanted)

    return supervised(model, adam(model, 3e-3), pixels(), 32, encoder, criterion)


def regression():
    model = mlp(10, 64, 1, activation=nn.GELU).append(nn.Flatten(0))
    optimizer = torch.optim.RMSprop(model.parameters(), 1e-2)
    return supervised(model, optimizer, diabetes(), 16, criterion=F.mse_loss)


def flow():
    """A normalising flow with affine couplings. Its loss, in nats for each pixel, is negative."""
    model = nn.ModuleList(mlp(32, 64, 64) for _ in range(4))

    def surprise(images):
        kept, changed = (images + torch.rand_like(images) / 16).chunk(2, 1)
        log_volume = 0
        for coupling in model:
            shift, log_scale = coupling(kept).chunk(2, 1)
            kept, changed = (changed + shift) * log_scale.exp(), kept
            log_volume += log_scale.sum(1)
        energy = (kept.square() + changed.square()).sum(1) / 2
        return (energy - log_volume) / 64 + math.log(2 * math.pi) / 2

    return supervised(model, adam(model, 1e-3), pixels(), 32, surprise, lambda values, _: values.mean())


def recurrent(layer, optimizer_of, length=32):
    model = nn.ModuleList([nn.Embedding(128, 32), layer(32, 64, batch_first=True), nn.Linear(64, 128)])
    embed, recur, read_out = model

    def predict(tokens):
        return read_out(recur(embed(tokens))[0]).transpose(1, 2)

    return supervised(model, optimizer_of(model), text(length), 8, predict)


def lstm():
    return recurrent(nn.LSTM, lambda model: adam(model, 5e-3))


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    shape = {"vocab_size": 128, "n_positions": 33, "n_embd": 48, "n_layer": 2, "n_head": 4}
    model = GPT2LMHeadModel(GPT2Config(**shape, bos_token_id=0, eos_token_id=0))
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    return supervised(model, optimizer, text(), 8, lambda tokens: model(tokens).logits.transpose(1, 2))
