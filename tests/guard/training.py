"""Small models and steps for the guard's tests."""

import copy
import logging
import math
import pickle

import pytest
import torch
from torch import nn

import gradsan

NAN, INF = math.nan, math.inf
both_ways = pytest.mark.parametrize("wait", [True, False])
each_way_to_copy = pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))], ids=["deepcopy", "pickle"]
)


def network(seed=0, device="cpu"):
    torch.manual_seed(seed)
    layers = {"fc": nn.Linear(4, 6), "bn": nn.BatchNorm1d(6), "act": nn.Tanh(), "out": nn.Linear(6, 2)}
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return model.to(device)


def guarded(model=None, **options):
    """A model and its guarded optimizer, which is fused so that it serves wait=False too."""
    model = network() if model is None else model
    return model, gradsan.guard(torch.optim.AdamW(model.parameters(), 0.01, fused=True), model, **options)


def batch(index, device="cpu"):
    return torch.randn(8, 4, generator=torch.Generator().manual_seed(index)).to(device)


def backward(model, index=0, fault=None):
    """One pass over batch `index`. `fault` is None, "input", "nan", "inf" or "spike"."""
    first = next(model.parameters())
    inputs = batch(index, first.device)
    if fault == "input":
        inputs[0, 0] = NAN
    loss = (model(inputs) - 1).square().mean()
    loss.backward()
    if fault in ("nan", "inf"):
        first.grad[0, 0] = NAN if fault == "nan" else -INF
    if fault == "spike":
        first.grad.mul_(1e25)
    return loss


def train_step(model, optimizer, index=0, fault=None):
    optimizer.zero_grad()
    backward(model, index, fault)
    optimizer.step()


def bare_run(batches, seed=0):
    """The twin of `guarded()`, with no guard, after a step on each of these batches."""
    model = network(seed)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    for index in batches:
        train_step(model, optimizer, index)
    return model, optimizer


def snapshot(model, optimizer):
    return copy.deepcopy((model.state_dict(), optimizer.state_dict()))


def assert_same_bits(got, expected):
    if isinstance(expected, torch.Tensor):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        ours, theirs = (
            t.detach().to_dense().flatten().contiguous().view(torch.uint8) for t in (got, expected)
        )
        assert torch.equal(ours, theirs), f"{got} != {expected}"
    elif isinstance(expected, dict):
        assert got.keys() == expected.keys()
        for key in expected:
            assert_same_bits(got[key], expected[key])
    elif isinstance(expected, list | tuple):
        for ours, theirs in zip(got, expected, strict=True):
            assert_same_bits(ours, theirs)
    else:
        assert got == expected


def exact_norm(parameters):
    grads = [p.grad.to_dense().cpu() for p in parameters if p.grad is not None]
    return math.sqrt(sum(g.to(torch.complex128).abs().square().sum().item() for g in grads))


class Dial:
    """One weight whose gradient's norm the test sets."""

    def __init__(self, dtype=torch.float64, **options):
        self.weight = nn.Parameter(torch.zeros(1, dtype=dtype))
        self.guard = gradsan.guard(torch.optim.SGD([self.weight], 0.0, fused=True), **options)

    def step(self, norm):
        self.weight.grad = torch.tensor([norm], dtype=self.weight.dtype)
        self.guard.step()
        return self.guard.last

    def run(self, norms):
        return [self.step(norm) for norm in norms]


def warnings_in(caplog):
    return [r.getMessage() for r in caplog.records if r.name == "gradsan" and r.levelno == logging.WARNING]
