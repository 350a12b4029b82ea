"""A long guarded run with random faults, which shows whether memory stays flat.

    python tests/stress/soak.py --steps 1000000 --no-wait --rollback

It exits 1 if memory grew, or if the guard's counts differ from the faults that were sent.
"""

import argparse
import gc
import logging
import math
import os
import random
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import gradsan

FAULT_SHARE = 0.02
BREAK_EVERY = 2500  # steps between two broken weights, under rollback
FAULTS = ["nan", "inf", "spike", "loss", "buffer"]
# A leak of one object at each bad step, or of 16 bytes at each step, exceeds these within 100,000 steps.
# Allocators alone move the resident size by up to half a megabyte.
MOST_BLOCKS, MOST_BYTES = 1000, 2**20


def memory():
    """Python's live allocations, and resident bytes, which cover torch and the native module too."""
    gc.collect()
    sys._clear_type_cache()  # it keeps up to 4,096 strings alive, of which a varying number are garbage
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return sys.getallocatedblocks(), pages * os.sysconf("SC_PAGE_SIZE")


class Run:
    """Gradients and statistics are written directly, so that nearly all the time goes to the guard."""

    def __init__(self, incident_dir, wait, rollback):
        self.model, self.chance = nn.BatchNorm1d(8), random.Random(0)
        inner = torch.optim.SGD(self.model.parameters(), 1e-3, momentum=0.9, fused=True)
        options = {"max_norm": "auto", "skip_norm": 1e3, "incident_dir": incident_dir, "wait": wait}
        self.optimizer = gradsan.guard(inner, self.model, rollback=rollback, **options)
        self.steps = self.bad_steps = self.breaks = 0
        self.breaks_weights = rollback

    def step(self):
        fault = self.chance.choice(FAULTS) if self.chance.random() < FAULT_SHARE else None
        value = {"nan": math.nan, "inf": math.inf, "spike": 1e30}.get(fault, self.chance.gauss(0, 1))
        if self.breaks_weights and self.steps % BREAK_EVERY == BREAK_EVERY // 2:
            self.model.weight.data[3] = math.nan
            self.breaks += 1
        self.model.weight.grad = torch.full((8,), value)
        self.model.running_mean.fill_(math.nan if fault == "buffer" else value)
        self.optimizer.watch(loss=math.nan if fault == "loss" else 1.0)
        self.optimizer.note(batch=self.steps)
        self.optimizer.step()
        self.steps += 1
        self.bad_steps += fault not in (None, "buffer")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--wait", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--rollback", action="store_true", help="also break a weight now and then")
    options = parser.parse_args()
    logging.getLogger("gradsan").addHandler(logging.NullHandler())

    # pathlib interns the name of each incident file. Python's table of such strings grows once, by megabytes,
    # when enough have come and gone, and that is to happen before the first measurement.
    for number in range(500_000):
        sys.intern(f"passing {number}")

    with tempfile.TemporaryDirectory() as folder:
        run, marks = Run(folder, options.wait, options.rollback), []
        for tenth in range(1, 11):
            while run.steps < options.steps * tenth // 10:
                run.step()
            if tenth in (1, 10):  # the first tenth fills the histories and the allocators' pools
                marks.append(memory())
        counts, files = run.optimizer.counts, len(os.listdir(folder))

    blocks, size = (end - start for start, end in zip(*marks, strict=True))
    print(
        f"{counts.steps:,} steps, {counts.skipped:,} skipped of {run.bad_steps:,} bad, {files} incident files"
    )
    print(f"{counts.rollbacks:,} rollbacks for {run.breaks:,} broken weights")
    print(f"after the first tenth, memory grew by {blocks:,} Python blocks and {size:,} resident bytes")
    # Without waiting, a rollback takes the place of the step after the one that called for it.
    is_skipped_right = 0 <= counts.skipped - run.bad_steps <= (0 if options.wait else run.breaks)
    right = is_skipped_right and (counts.steps, counts.rollbacks) == (run.steps, run.breaks)
    finite = all(tensor.isfinite().all() for tensor in run.model.state_dict().values())
    return 0 if right and files <= 20 and finite and blocks < MOST_BLOCKS and size < MOST_BYTES else 1


if __name__ == "__main__":
    sys.exit(main())
