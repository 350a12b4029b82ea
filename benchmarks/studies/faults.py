"""Faults that are injected into sound runs."""

import functools
import math
import random
from dataclasses import replace

import tasks
import torch
from torch import nn

MODELS = {"convnet": tasks.convnet, "classifier": tasks.classifier, "lstm": tasks.lstm}
STEPS, FAULTY_STEPS = 200, 4

# A fault takes the task and a random generator, and returns a step's loss with the damage done or prepared.


def nan_input(task, chance):
    """In a language model, the embedded tokens stand for the input."""
    first = next(m for m in task.model.modules() if isinstance(m, nn.Conv2d | nn.Linear | nn.LSTM))
    with first.register_forward_pre_hook(lambda _, inputs: altered(inputs[0], chance, lambda _: math.nan)):
        return task.loss(0)


def bad_gradient(task, chance, change):
    def once(gradient):
        handle.remove()
        return altered(gradient, chance, change)

    handle = some_weight(task, chance).register_hook(once)
    return task.loss(0)


def inf_gradient(task, chance):
    return bad_gradient(task, chance, lambda _: math.inf)


def explosion(task, chance, factor):
    return task.loss(0) * factor


def flip_in_gradient(task, chance):
    return bad_gradient(task, chance, functools.partial(flipped, chance))


def flip_in_weight(task, chance):
    weight = some_weight(task, chance).detach()
    weight.copy_(altered(weight, chance, functools.partial(flipped, chance)))
    return task.loss(0)


def some_weight(task, chance):
    """Each value of the model is as likely to be hit as any other."""
    weights = list(task.model.parameters())
    return chance.choices(weights, [weight.numel() for weight in weights])[0]


def altered(tensor, chance, change):
    """A copy with one value changed."""
    values, index = tensor.flatten().clone(), chance.randrange(tensor.numel())
    values[index] = change(values[index])
    return values.view_as(tensor)


def flipped(chance, value):
    """One of float32's eight exponent bits. Any other bit changes a value by at most twice its size."""
    return (value.view(torch.int32) ^ 1 << chance.randrange(23, 31)).view(torch.float32)


FAULTS = {
    "NaN input": nan_input,
    "Inf gradient": inf_gradient,
    "explosion 1e3x": functools.partial(explosion, factor=1e3),
    "explosion 1e25x": functools.partial(explosion, factor=1e25),
    "bit flip in a gradient": flip_in_gradient,
    "bit flip in a weight": flip_in_weight,
}


def sound(build):
    return replace(build(), steps=STEPS)


def faulty(build, fault, seed):
    task, chance = sound(build), random.Random(f"{build.__name__} {seed}")
    steps = chance.sample(range(STEPS), FAULTY_STEPS)

    def loss(progress):
        return fault(task, chance) if round(progress * STEPS) in steps else task.loss(progress)

    return replace(task, loss=loss)
