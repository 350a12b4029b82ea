"""What the guard adds to a clean step under FSDP2 on two CPU ranks, beside torch's clip_grad_norm_ there.

    python benchmarks/speed/ranks_cost.py
    python benchmarks/speed/ranks_cost.py --only mlp lora --json ranks.json

As in guard_cost.py, the inner optimizer does nothing, max_norm is set and not reached, and a hundredth of a
scan of the weights is added. Each rank has one thread, and a call takes as long as its slower rank.
"""

import argparse
import math
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import step_runs
import torch
import torch.distributed as dist
import workloads
from guard_cost import MAX_NORM, idle_guard
from report import duration, save
from torch import nn
from torch.distributed.fsdp import fully_shard

import gradsan
from gradsan.diagnose.environment import environment

RANKS = 2
WORKLOADS = ["gpt2", "resnet50", "lora", "mlp"]
TARGET = 0.5  # of torch's time


class Weights(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(shape) for shape in shapes)


def sharded_model(workload):
    """A model with gradients, and their exact norm."""
    model = Weights(workloads.SHAPES[workload])
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (RANKS,)))
    torch.manual_seed(dist.get_rank())
    for parameter in model.parameters():
        parameter.grad = torch.empty_like(parameter)
    shards = [parameter.grad.to_local().normal_(0, 0.01) for parameter in model.parameters()]
    squares = torch.tensor(workloads.exact_norm(shards) ** 2, dtype=torch.float64)
    dist.all_reduce(squares)
    return model, math.sqrt(squares)


def race(calls, rounds):
    """Median seconds. The ranks must make the same calls, so the rounds are counted and not timed."""
    seconds = torch.zeros(len(calls), 1 + rounds, dtype=torch.float64)
    for turn in range(1 + rounds):
        for index, call in list(enumerate(calls.values()))[:: (-1) ** turn]:
            dist.barrier()
            start = time.perf_counter()
            call()
            seconds[index, turn] = time.perf_counter() - start
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return {name: statistics.median(row[1:]) for name, row in zip(calls, seconds.tolist(), strict=True)}


def row_of(workload, rounds):
    model, expected = sharded_model(workload)
    parameters = list(model.parameters())
    guard = idle_guard(parameters, model, check_weights_every=None)
    calls = {
        "guard": guard.step,
        "checking": idle_guard(parameters, model, check_weights_every=1).step,
        "clip": lambda: gradsan.clip_grad_norm_(parameters, MAX_NORM),
        "foreach": lambda: nn.utils.clip_grad_norm_(parameters, MAX_NORM, foreach=True),
        "no foreach": lambda: nn.utils.clip_grad_norm_(parameters, MAX_NORM, foreach=False),
    }
    times = race(calls, rounds)
    for norm in (guard.last.norm, calls["clip"]().item()):
        if guard.counts.skipped or abs(norm / expected - 1) > 1e-6:
            raise RuntimeError(f"the norm of {workload} is {expected}, not {norm}")
    ours = times["guard"] + max(times["checking"] - times["guard"], 0) / step_runs.CHECK_EVERY
    theirs = min(times["foreach"], times["no foreach"])
    return {
        "name": workload,
        "seconds": ours,
        "clip_seconds": times["clip"],
        "rival_seconds": theirs,
        "share": ours / theirs,
        "met": ours / theirs <= TARGET,
    }


def run_rank(rank, store, options):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, RANKS), rank=rank, world_size=RANKS)
    rows = [row_of(workload, options.rounds) for workload in options.only]
    dist.destroy_process_group()
    if rank == 0:
        run = {"environment": environment(), "ranks": RANKS, "rows": rows}
        save(run, options.json)
        step_runs.show(run, cells_of)


def cells_of(row):
    times = {"guard": "seconds", "gradsan's clip": "clip_seconds", "torch's clip": "rival_seconds"}
    return {
        "row": row["name"],
        **{heading: duration(row[key]) for heading, key in times.items()},
        "guard / torch": f"{row['share']:.0%}",
        "at most": f"{TARGET:.0%}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=21, help="timed calls of each kind (default: 21)")
    parser.add_argument("--json", type=Path, help="write every figure here")
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        arguments = (os.path.join(folder, "store"), options)
        # Unlike spawned ranks, these skip the interpreter's teardown, in which gloo's threads may abort.
        torch.multiprocessing.start_processes(run_rank, arguments, RANKS, start_method="forkserver")


if __name__ == "__main__":
    main()
