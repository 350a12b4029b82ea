"""A regression that diverges by itself, under a learning rate that warms up too far."""

import torch
from torch import nn

STEPS = 200
SOUND_LOSS = 0.05  # the noise alone gives 0.01


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.fc, self.out = nn.Linear(4, 16), nn.Linear(16, 1)

    def forward(self, x, labels):
        return {"loss": (self.out(self.fc(x).tanh()).float() - labels).square().mean()}


def regression(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    xs, noise = (torch.randn(count, 32, width, generator=generator) for width in (4, 1))
    ys = 0.5 * (xs[..., :1] - xs[..., 1:2]) + 0.1 * noise
    return [{"x": x, "labels": y} for x, y in zip(xs, ys, strict=True)]


def rising_rate(model, fused=False):
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, rise)


def rise(step):
    return 1 + max(step - 40, 0) / 4


@torch.no_grad()
def held_out_loss(model):
    return sum(float(model(**batch)["loss"]) for batch in regression(8, seed=1)) / 8
