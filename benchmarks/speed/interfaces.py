"""A training run with every protection on, beside the bare run with torch's clip, through each interface.

    python benchmarks/speed/interfaces.py                 # on a GPU if there is one
    python benchmarks/speed/interfaces.py --only mlp llama --json interfaces.json

Both runs use fused AdamW and clip at 1. The guarded one also watches the loss, keeps its history, checks the
weights and holds states for a rollback. Each run is a process of its own, since `gradsan run` patches torch,
and the two take short turns. A step's time is the mean over the run, so that the rare costs count in full.
It needs the lightning and transformers extras and torchvision, and takes a quarter of an hour on two cores.
"""

import itertools
import subprocess
import sys
from pathlib import Path

import step_runs
import torch
from report import duration
from training_runs import MODELS

SCRIPT = str(Path(__file__).with_name("training_runs.py"))
LEAST_PASSES = 200  # or the first states' page faults would outweigh all else
INTERFACES = {  # the trainer, and the number of backward passes in a step
    "guard()": ("loop", 1),
    "gradsan run": ("loop", 1),
    "Lightning": ("lightning", 1),
    "transformers": ("transformers", 1),
    "transformers, 4 passes": ("transformers", 4),
}


def commands(interface, model, device):
    """Of the bare run and of the guarded one."""
    trainer, passes = INTERFACES[interface]
    arguments = [SCRIPT, trainer, model, device, str(passes), str(torch.get_num_threads())]
    guarded = ["-m", "gradsan", "run", "--rollback", *arguments]
    return arguments, guarded if interface == "gradsan run" else [*arguments, "--guarded"]


def row_of(interface, model, device, seconds):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    bare, guarded = (
        subprocess.Popen([sys.executable, *command], **pipes)
        for command in commands(interface, model, device)
    )

    def take_turn(run, steps):
        print(steps, file=run.stdin, flush=True)
        return float(
            run.stdout.readline() or sys.exit(f"this failed; run it to see why: {' '.join(run.args)}")
        )

    with bare, guarded:
        for _ in range(2):  # the first steps compile, allocate and search for the modules
            warm_up = [take_turn(run, 3) for run in (bare, guarded)]
        steps, totals = max(round(0.1 / (warm_up[0] / 3)), 1), {bare: 0.0, guarded: 0.0}
        for turns in itertools.count(1):
            for run in list(totals)[:: (-1) ** turns]:
                totals[run] += take_turn(run, steps)
            if sum(totals.values()) >= seconds and turns * steps * INTERFACES[interface][1] >= LEAST_PASSES:
                break
    theirs, ours = (total / (turns * steps) for total in totals.values())
    return {
        "name": f"{model}, {interface}",
        "steps": turns * steps,
        "seconds": ours,
        "rival_seconds": theirs,
        "speedup": theirs / ours,
        "met": ours <= theirs,
    }


def rows_of(model, device, seconds):
    return [row_of(interface, model, device, seconds) for interface in INTERFACES]


def cells_of(row):
    times = {"guarded": duration(row["seconds"]), "bare": duration(row["rival_seconds"])}
    return {"run": row["name"], "steps": row["steps"], **times, "speed-up": f"{row['speedup']:.3f}x"}


if __name__ == "__main__":
    step_runs.main(__doc__, list(MODELS), rows_of, cells_of, {"cpu": 10, "cuda": 5})
