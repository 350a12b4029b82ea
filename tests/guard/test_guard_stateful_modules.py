"""Modules with state of their own, bare beside guarded, under float16 overflows and NaN batches."""

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from training import NAN, assert_same_bits, warnings_in

import gradsan

WIDTH = 8
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Queue(nn.Module):
    """Remembers earlier batches, as contrastive learning does."""

    def __init__(self, rows):
        super().__init__()
        self.register_buffer("keys", F.normalize(torch.randn(rows, WIDTH)))
        self.register_buffer("place", torch.tensor(0))

    def forward(self, x):
        likeness = (F.normalize(x) @ self.keys.clone().T).mean()
        self.keys[self.place : self.place + len(x)] = F.normalize(x.detach())
        self.place.copy_((self.place + len(x)) % len(self.keys))
        return x + 0.01 * likeness


class Normaliser(nn.Module):
    """Its count starts tiny, so the first batch raises that far more than a thousandfold."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(WIDTH))
        self.register_buffer("count", torch.tensor(1e-4))

    def forward(self, x):
        self.count = self.count + len(x)
        self.mean = self.mean + (x.detach() - self.mean).sum(0) / self.count
        return x - self.mean


MODULES = {
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "parametrized spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "pruned": lambda: prune.l1_unstructured(nn.Linear(WIDTH, WIDTH), "weight", 0.3),
    "BatchNorm": lambda: nn.BatchNorm1d(WIDTH, momentum=None),
    "FakeQuantize": quantization.FakeQuantize,
    "queue": lambda: Queue(64),
    "large queue": lambda: Queue(2**16),
    "normaliser": Normaliser,
}


def train(name, wrap, float16, bad_batches=()):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), MODULES[name](), nn.Linear(WIDTH, 1))
    model[1].register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    optimizer = wrap(torch.optim.Adam(model.parameters(), 0.03), model)
    scaler = torch.amp.GradScaler("cpu", 2.0**20, growth_interval=4, enabled=float16)
    for index in range(50):
        x = torch.randn(16, WIDTH)
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled=float16):
            loss = F.mse_loss(model(x * (NAN if index in bad_batches else 1)).float(), x[:, :1])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return model, optimizer, loss.item()


@pytest.mark.parametrize("name", MODULES)
def test_run_with_routine_overflows_is_the_bare_one_bit_for_bit(name, caplog):
    bare, _, _ = train(name, lambda optimizer, model: optimizer, float16=True)
    model, guard, _ = train(name, gradsan.guard, float16=True)
    assert_same_bits(model.state_dict(), bare.state_dict())
    assert guard.counts.overflows > 5 and not warnings_in(caplog)


@pytest.mark.parametrize("float16", [False, True])
@pytest.mark.parametrize("name", MODULES)
def test_run_with_nan_batches_learns_and_keeps_no_nan(name, float16):
    model, _, loss = train(name, gradsan.guard, float16, bad_batches=(0, 20))
    assert loss < 0.3 and gradsan.scan(model.state_dict()).finite
