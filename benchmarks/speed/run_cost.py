"""What `gradsan run` costs on the CPU at the start, and for each optimizer of a sweep.

    python benchmarks/speed/run_cost.py [--rounds 15]

All times are process time, and the least of several rounds. interfaces.py times its steps.
"""

import argparse
import contextlib
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import gradsan

OPTIMIZERS = 200  # in a round
LAUNCH = """
import builtins, sys, time, torch
builtins.began = time.process_time()
from gradsan.cli import main
main(["run", sys.argv[1]])
"""


def start_seconds():
    """From the end of `import torch` to the script's first line."""
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.py")
        script.write_text("import time; print(time.process_time() - began)")
        command = [sys.executable, "-c", LAUNCH, script]
        return float(subprocess.run(command, capture_output=True, check=True).stdout)


def train_two_steps(kind):
    model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1))
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(8, 16)
    if kind == "guard":
        optimizer = gradsan.guard(optimizer, model)
    for _ in range(2):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


def sweep(kind):
    began = time.process_time()
    for _ in range(OPTIMIZERS):
        train_two_steps(kind)
    return (time.process_time() - began) / OPTIMIZERS


def fastest_sweeps(rounds):
    times = {"bare": [], "guard": [], "protect": []}
    for _ in range(rounds):
        for kind, found in times.items():
            with gradsan.protect() if kind == "protect" else contextlib.nullcontext():
                found.append(sweep(kind))
    return ", ".join(f"{kind} {min(found) * 1e6:,.0f} µs" for kind, found in times.items())


def growth(rounds):
    """Of the peak resident memory, in MB, once a first round has warmed the allocators."""
    peaks = []
    with gradsan.protect():
        for _ in range(rounds + 1):
            sweep("protect")
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    return (peaks[-1] - peaks[0]) / (1e6 if sys.platform == "darwin" else 1e3)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    few = max(rounds // 5, 1)
    print(f"start: {min(start_seconds() for _ in range(few)):.3f} s")
    print(f"memory: {growth(rounds):+.1f} MB over {rounds * OPTIMIZERS:,} optimizers")
    print(f"a new model and optimizer, and two steps: {fastest_sweeps(few)}")


if __name__ == "__main__":
    main()
