"""What the client programs share. None of them knows of gradsan. Each takes a folder, and its variant."""

import math
import sys
from pathlib import Path

import torch
from torch import nn

FOLDER = Path(sys.argv[1])
CORRUPT = "corrupt" in sys.argv
STEPS = 8


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.fc, self.bn, self.out = nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 2)

    def forward(self, x, labels):
        return {"loss": (self.out(self.bn(self.fc(x)).tanh()).float() - labels).square().mean()}


def rows(count=8 * STEPS):
    values = torch.randn(count, 6, generator=torch.Generator().manual_seed(1))
    if CORRUPT:
        values[27, 0] = math.nan
    return [{"x": row[:4], "labels": row[4:]} for row in values]


def loader(**options):
    return torch.utils.data.DataLoader(rows(), batch_size=8, **options)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)


def save(state, rank=0):
    torch.save(dict(state), FOLDER / f"{rank}.pt")
