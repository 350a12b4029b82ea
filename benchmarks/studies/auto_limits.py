"""How well the learned limits do: healthy steps skipped or clipped, and 100x spikes caught.

    python benchmarks/studies/auto_limits.py

Each model of tasks.py trains under skip_norm="auto". Its norms are then replayed many times with spikes at
random steps, which gives thousands of spikes for the price of one run. A replay under the default options
shows how near a healthy norm comes to the default spike limit. It exits 1 if a target is missed.
"""

import argparse
import json
import logging
import math
import random
import sys
from pathlib import Path

import tasks
import torch
from torch import nn
from tqdm import tqdm

import gradsan
from gradsan.text import table

MOST_SKIPPED, LEAST_CAUGHT = 0.005, 0.99
WARM_UP, SPIKE, SPIKE_SHARE, REPLAYS = 50, 100, 0.02, 50
MODELS = [tasks.convnet, tasks.classifier, tasks.vae, tasks.regression, tasks.lstm, tasks.gpt2]


def train(make, steps, seed):
    """The norms of a healthy guarded run, and how many of its steps were skipped."""
    torch.manual_seed(seed)
    task = make()
    guard, norms = gradsan.guard(task.optimizer, task.model, skip_norm="auto"), []
    for _ in range(steps):
        guard.zero_grad()
        task.loss(0).backward()
        guard.step()
        norms.append(guard.last.norm)
    return norms, guard.counts.skipped


def nearest_to_default_limit(norms):
    """The highest share of the default spike limit that a norm reaches."""
    return max(last.norm / last.metrics().get("gradsan/skip_norm", math.inf) for last in replay(norms))


def replay(norms, **options):
    """What a new guard makes of these norms."""
    weight = nn.Parameter(torch.zeros(1))
    weight.grad = torch.zeros(1)
    optimizer = torch.optim.SGD([weight])
    optimizer.step = lambda: None
    guard = gradsan.guard(optimizer, **options)
    for norm in norms:
        weight.grad.fill_(norm)
        guard.step()
        yield guard.last


def spikes_caught(norms, seed):
    generator = random.Random(seed)
    spiked = [step >= WARM_UP and generator.random() < SPIKE_SHARE for step in range(len(norms))]
    sent = (norm * SPIKE if spike else norm for norm, spike in zip(norms, spiked, strict=True))
    return [last.skipped for last, spike in zip(replay(sent, skip_norm="auto"), spiked, strict=True) if spike]


def study(make, steps, seeds):
    runs = [train(make, steps, seed) for seed in range(seeds)]
    caught = [hit for norms, _ in runs for seed in range(REPLAYS) for hit in spikes_caught(norms, seed)]
    clipped = sum(last.clipped for norms, _ in runs for last in replay(norms, max_norm="auto"))
    row = {
        "model": make.__name__,
        "norm range": max(max(norms) / min(norms) for norms, _ in runs),
        "nearest": max(nearest_to_default_limit(norms) for norms, _ in runs),
        "skipped": sum(skipped for _, skipped in runs) / (steps * seeds),
        "spikes": len(caught),
        "caught": sum(caught) / len(caught),
        "clipped": clipped / (steps * seeds),
    }
    met = row["nearest"] < 1 and row["skipped"] < MOST_SKIPPED and row["caught"] >= LEAST_CAUGHT
    return {**row, "met": met}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=[make.__name__ for make in MODELS])
    parser.add_argument("--json", type=Path)
    options = parser.parse_args(arguments)
    if options.steps <= WARM_UP or options.seeds < 1:
        parser.error(f"needs more than {WARM_UP} steps and at least one seed")
    logging.getLogger("gradsan").setLevel(logging.ERROR)

    chosen = [make for make in MODELS if not options.only or make.__name__ in options.only]
    rows = [study(make, options.steps, options.seeds) for make in tqdm(chosen, leave=False, disable=None)]
    header = [
        "model",
        "norm range",
        "of default limit",
        "healthy skipped",
        "spikes",
        "caught",
        "healthy clipped",
        "",
    ]
    print(*table(header, [cells(row) for row in rows]), sep="\n")
    print(f"Targets: under {MOST_SKIPPED:.1%} of healthy steps skipped, {LEAST_CAUGHT:.0%} of spikes caught.")
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    return 0 if all(row["met"] for row in rows) else 1


def cells(row):
    nearest, skipped, caught, clipped = (
        f"{row[key]:.2%}" for key in ("nearest", "skipped", "caught", "clipped")
    )
    verdict = "met" if row["met"] else "MISSED"
    return [
        row["model"],
        f"{row['norm range']:,.0f}x",
        nearest,
        skipped,
        row["spikes"],
        caught,
        clipped,
        verdict,
    ]


if __name__ == "__main__":
    sys.exit(main())
