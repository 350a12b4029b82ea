"""A tiny model whose batches can bring faults, and a plain loop that says where training should end."""

import math

import torch
from torch import nn

# Each spoils its step. So does "loss", an Inf with a finite gradient, if all the step's batches have it.
FAULTS = ("input", "gradient", "spike")


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.fc, self.bn, self.out = nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 2)
        self.drop = nn.Dropout(dropout)

    def forward(self, x, labels, weight, offset, radicand):
        error = self.out(self.drop(self.bn(self.fc(x)).tanh())).float() - labels
        root = (self.out.bias[0] * 0 + radicand).sqrt()  # at 0, finite with a NaN gradient for that bias
        return {"loss": error.square().mean() * weight + offset + root}


def batches(count, faults=None):
    """`faults` maps a batch's index to one of FAULTS, or to "loss"."""
    return [_batch(index, (faults or {}).get(index)) for index in range(count)]


def _batch(index, fault):
    generator = torch.Generator().manual_seed(index)
    x, labels = torch.randn(8, 4, generator=generator), torch.randn(8, 2, generator=generator)
    if fault == "input":
        x[0, 0] = math.nan
    return {
        "x": x,
        "labels": labels,
        "weight": torch.tensor(1e25 if fault == "spike" else 1.0),
        "offset": torch.tensor(math.inf if fault == "loss" else 0.0),
        "radicand": torch.tensor(0.0 if fault == "gradient" else 1.0),
    }


def optimizer_and_scheduler(model, fused=False):
    optimizer = torch.optim.AdamW(model.parameters(), 0.05, eps=0.1, fused=fused)  # so that clipping shows
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def plain_loop(data, leave_out=(), accumulate=1, clip=None, unseen=()):
    """Trains without gradsan, and gives the model and norms.

    It never runs the steps in `leave_out`, nor the batches in `unseen`. Both count from 0.
    """
    model = Net()
    optimizer, scheduler = optimizer_and_scheduler(model)
    norms = []
    for step, start in enumerate(range(0, len(data), accumulate)):
        optimizer.zero_grad()
        if step not in leave_out:
            for index, batch in enumerate(data[start : start + accumulate], start):
                if index not in unseen:
                    (model(**batch)["loss"] / accumulate).backward()
            norms.append(math.hypot(*(value for p in model.parameters() for value in p.grad.flatten())))
            for parameter in model.parameters() if clip and norms[-1] > clip else ():
                parameter.grad *= clip / norms[-1]
        optimizer.step()  # without gradients, it does nothing
        scheduler.step()
    return model, norms


def assert_same(model, expected, atol=0.0, buffers=True):
    ours, theirs = (
        each.state_dict() if buffers else dict(each.named_parameters()) for each in (model, expected)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=atol, check_device=False)


def logged(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "gradsan"]
