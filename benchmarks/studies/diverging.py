"""Runs that a learning rate ruins, with no fault injected.

Each function builds the run at a sound rate. Its diverging twin has the same weights and batches, and a rate
that goes `excess` times as high.
"""

import copy
import datetime
import functools
import math
import random
from dataclasses import replace

import tasks
import torch
from tasks import adam, digits, mlp, sgd, supervised
from torch import nn
from torch.nn import functional as F

# A schedule gives the factor on the sound rate.


def warm_up(excess, progress):
    """Linear for 40% of the run, and then a cosine down to zero."""
    return excess * (
        progress / 0.4 if progress < 0.4 else (1 + math.cos(math.pi * (progress - 0.4) / 0.6)) / 2
    )


def creep(excess, progress):
    """Geometric growth for 60% of the run, and then level."""
    return excess ** min(progress / 0.6, 1)


def jump(excess, progress):
    """As when a run is resumed with the wrong settings."""
    return excess if progress > 0.3 else 1


def level(excess, progress):
    return excess


def sgd_perceptron():
    model = mlp(64, 64, 64, 10)
    return supervised(model, sgd(model, 0.1), digits(), 32)


def adam_perceptron():
    model = mlp(64, 64, 64, 64, 10)
    return supervised(model, adam(model, 5e-3), digits(), 32)


def plain_convnet():
    layers = [nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 16, 3, stride=2), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(144, 10))
    return supervised(model, sgd(model, 0.05), digits(), 32)


def gaussian_regression():
    """Predicts a mean and a variance. The score is minus the root of the mean's squared error."""
    model, (inputs, targets) = mlp(10, 32, 2), tasks.diabetes()

    def criterion(outputs, wanted):
        mean, log_variance = outputs.unbind(1)
        errors = (mean - wanted).square()
        return (
            (errors / log_variance.exp() + log_variance).mean() / 2
            if model.training
            else errors.mean().sqrt()
        )

    return supervised(model, sgd(model, 2e-3), (inputs, (targets - 150) / 75), 32, criterion=criterion)


def relu_rnn():
    layer = functools.partial(nn.RNN, nonlinearity="relu")
    return tasks.recurrent(layer, lambda model: sgd(model, 0.1), length=16)


def post_norm_transformer():
    """Reads a digit row by row."""
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)
    model = nn.ModuleList([nn.Linear(8, 32), nn.TransformerEncoder(layer, 2), nn.Linear(32, 10)])
    model.positions = nn.Parameter(torch.randn(8, 32) / 4)
    embed, encode, read_out = model

    def predict(images):
        return read_out(encode(embed(images[:, 0]) + model.positions).mean(1))

    return supervised(model, adam(model, 3e-3), digits(), 16, predict)


class Residual(nn.Sequential):
    def forward(self, inputs):
        return inputs + super().forward(inputs)


def in_float16(model, optimizer, data, criterion):
    """With autocast and a GradScaler. Nothing normalises the activations, so they can grow past 65,504."""

    def predict(inputs):
        with torch.autocast("cpu", torch.float16):
            return model(inputs).float()

    task = supervised(model, optimizer, data, 16, predict, criterion)
    return replace(task, scaler=torch.amp.GradScaler("cpu"))


def float16_resnet():
    model = nn.Sequential(mlp(64, 32), *(Residual(*mlp(32, 32, 32)) for _ in range(4)), nn.Linear(32, 10))
    return in_float16(model, adam(model, 5e-3), digits(), F.cross_entropy)


def float16_autoencoder():
    model = mlp(64, 48, 32, 16, 32, 48, 64, activation=nn.GELU)
    return in_float16(model, adam(model, 5e-3), tasks.pixels(), F.mse_loss)


@functools.cache
def _pretrained(answer_tokens):
    """distilgpt2's last block and head, and what its frozen blocks make of 300 dates."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, draw = "distilbert/distilgpt2", random.Random(0)
    with torch.random.fork_rng(devices=[]):
        model = AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
    days = [datetime.date(2000, 1, 1) + datetime.timedelta(draw.randrange(7000)) for _ in range(300)]
    lines = [f"{day:%B} {day.day}, {day.year} = {day.isoformat()}" for day in days]
    tokens = AutoTokenizer.from_pretrained(name)(lines, return_tensors="pt").input_ids
    hidden = model.transformer(tokens[:, :-1], output_hidden_states=True).hidden_states[-2]
    vocabulary, wanted = tokens[:, -answer_tokens:].unique(return_inverse=True)
    last = nn.ModuleList([model.transformer.h[-1], model.transformer.ln_f])
    return last, model.lm_head.weight[vocabulary], (hidden, wanted)


def distilgpt2(answer_tokens=5):
    """Learns to write dates in ISO format. The last attention layer trains, on the tokens that occur."""
    last, head, data = _pretrained(answer_tokens)
    block, norm = model = copy.deepcopy(last).train()
    optimizer = torch.optim.AdamW(block.attn.requires_grad_().parameters(), 1e-3, fused=True)

    def predict(hidden):
        return F.linear(norm(block(hidden)[:, -answer_tokens:]), head).transpose(1, 2)

    return replace(supervised(model, optimizer, data, 4, predict), steps=200)


def twins(build, schedule, excess):
    """The sound run and the diverging one."""
    return [lambda by=by: replace(build(), schedule=functools.partial(schedule, by)) for by in (1, excess)]


# The constants of recovery were settled on the first half. Do not tune on the second.
TUNING = {
    "perceptron, SGD": twins(sgd_perceptron, warm_up, 20),
    "VAE": twins(tasks.vae, creep, 300),
    "post-norm transformer": twins(post_norm_transformer, warm_up, 30),
    "Gaussian regression": twins(gaussian_regression, level, 100),
    "ReLU RNN": twins(relu_rnn, jump, 20),
    "float16 residual network": twins(float16_resnet, creep, 300),
}
HELD_OUT = {
    "perceptron, Adam": twins(adam_perceptron, creep, 300),
    "convolutional network": twins(plain_convnet, jump, 30),
    "normalising flow": twins(tasks.flow, warm_up, 50),
    "LSTM": twins(tasks.lstm, creep, 300),
    "float16 autoencoder": twins(float16_autoencoder, warm_up, 50),
    "distilgpt2": twins(distilgpt2, creep, 1000),
}
