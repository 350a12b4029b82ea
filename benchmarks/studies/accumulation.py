"""How many micro-batches a few bad samples cost under gradient accumulation, with and without accumulate().

    python benchmarks/studies/accumulation.py

A perceptron trains on the digits, one image to a micro-batch. Each image is NaN with a chance of 2%.
"""

import argparse
import json
import logging
import math
import random
from pathlib import Path

import tasks
import torch
from torch.nn import functional as F

import gradsan
from gradsan.text import table

BAD_SHARE, WINDOWS = 0.02, (8, 32)


def shares(window, micro_batches, accumulates):
    """Of all micro-batches: those that were bad, and those that reached no update."""
    torch.manual_seed(0)
    task, chance, (images, labels) = tasks.classifier(), random.Random(0), tasks.digits()
    optimizer = gradsan.guard(task.optimizer, task.model, patience=None)
    steps, bad, lost = micro_batches // window, 0, 0
    for _ in range(steps):
        optimizer.zero_grad()
        for row in torch.randint(len(images), (window, 1)):
            is_bad = chance.random() < BAD_SHARE
            bad += is_bad
            loss = F.cross_entropy(task.model(images[row] * (math.nan if is_bad else 1)), labels[row])
            (loss / window).backward()
            if accumulates:
                optimizer.accumulate()
        optimizer.step()
        lost += window if optimizer.last.skipped else optimizer.last.dropped
    return bad / (steps * window), lost / (steps * window)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--micro-batches", type=int, default=3200)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args(arguments)
    if options.micro_batches < max(WINDOWS):
        parser.error(f"needs at least {max(WINDOWS)} micro-batches")
    logging.getLogger("gradsan").setLevel(logging.ERROR)

    rows = []
    for window in WINDOWS:
        (bad, without), (_, lost) = (shares(window, options.micro_batches, on) for on in (False, True))
        rows.append({"window": window, "bad": bad, "lost without": without, "lost with": lost})
    cells = [[window, *(f"{share:.2%}" for share in rest)] for window, *rest in map(dict.values, rows)]
    print(*table(list(rows[0]), cells), sep="\n")
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
