"""How many times as long each feature takes for ten times the layers, or ten times the steps.

    python benchmarks/speed/growth.py
    python benchmarks/speed/growth.py --only "bad step" steps

A layer is a small Linear and a BatchNorm: three modules, four weights and three buffers. The small model has
50 layers and the short run 2,000 steps. Ten small models are timed against one large, so that both have as
much to keep in the cache.
"""

import logging
import math

import step_runs
import timing
import torch
from report import duration
from torch import nn

import gradsan

LAYERS, STEPS = 50, 2000
MOST_GROWTH = 11


class Training:
    """Its optimizer has AdamW's state and neither updates nor loads, so that the time is gradsan's."""

    def __init__(self, layers, device):
        with torch.device(device):
            blocks = (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(layers))
            self.model, self.batch = nn.Sequential(*blocks), torch.randn(8, 4)
        for parameter in self.model.parameters():
            parameter.grad = torch.ones_like(parameter)
        self.inner = torch.optim.AdamW(self.model.parameters(), 0.0, fused=True)
        self.inner.step()
        self.inner.step = lambda: None
        self.inner.load_state_dict = lambda state: None  # torch's own takes quadratic time
        self.guard = gradsan.guard(self.inner, self.model, patience=None, rollback=True)
        self.steps(2)

    def steps(self, count=100):
        for _ in range(count):
            self.model[0][0].bias.grad.fill_(1)
            self.guard.watch(loss=1.0)
            self.guard.step()

    def wrap(self):
        gradsan.guard(self.inner, self.model).step()

    def protect(self):
        """With no model given, so that the guard must find the modules."""
        with gradsan.protect():
            torch.optim.SGD(self.model.parameters(), 0.0).step()

    def bad_step(self):
        self.model[-1][0].bias.grad.fill_(math.nan)
        self.model[-1][1].running_mean.fill_(math.nan)
        self.guard.step()

    def accumulate(self):
        for _ in range(4):
            self.guard.accumulate()
        self.guard.step()

    def roll_back(self):
        self.steps(120)  # enough to take a new state, and to show it good
        self.model[-1][0].bias.data.fill_(math.nan)
        self.guard.skip()
        if self.guard.last.rolled_back is None:
            raise RuntimeError(f"the guard did not roll back: {self.guard.last}")

    def save_and_load(self):
        self.guard.load_state_dict(self.guard.state_dict())
        self.guard.load_guard_state_dict(self.guard.guard_state_dict())

    def history(self):
        self.steps(10)
        self.guard.history.to_dict()

    def summary(self):
        str(gradsan.summary(self.model, self.inner))

    def find_origin(self):
        gradsan.find_origin(lambda: self.model(self.batch).sum().mul(0).sqrt(), self.model)


FEATURES = {
    "guard()": Training.wrap,
    "protect()": Training.protect,
    "good steps": Training.steps,
    "bad step": Training.bad_step,
    "accumulate()": Training.accumulate,
    "rollback": Training.roll_back,
    "save and load": Training.save_and_load,
    "history": Training.history,
    "summary": Training.summary,
    "find_origin": Training.find_origin,
}


def rows_of(name, device, seconds):
    logging.getLogger("gradsan").setLevel(logging.ERROR)
    if name == "steps":
        calls = {
            "small": lambda: [Training(1, device).steps(STEPS) for _ in range(10)],
            "large": lambda: Training(1, device).steps(10 * STEPS),
        }
    else:
        small, large = [Training(LAYERS, device) for _ in range(10)], Training(10 * LAYERS, device)
        calls = {"small": lambda: list(map(FEATURES[name], small)), "large": lambda: FEATURES[name](large)}
    times = timing.race(calls, device, seconds=seconds)
    small_seconds, large_seconds = times["small"].wall / 10, times["large"].wall
    growth = large_seconds / small_seconds
    row = {"name": name, "small_seconds": small_seconds, "large_seconds": large_seconds}
    return [{**row, "growth": growth, "met": growth <= MOST_GROWTH}]


def cells_of(row):
    times = {"small": duration(row["small_seconds"]), "ten times as large": duration(row["large_seconds"])}
    return {"feature": row["name"], **times, "growth": f"{row['growth']:.1f}x"}


if __name__ == "__main__":
    step_runs.main(__doc__, [*FEATURES, "steps"], rows_of, cells_of, {"cpu": 2, "cuda": 1})
