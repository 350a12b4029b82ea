"""Sweeps the CUDA kernels' tuning constants, one at a time from the default, beside the fastest plain read.

python benchmarks/speed/tune_cuda.py [--json FILE]
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import rivals
import timing
import torch
import workloads

from gradsan.arrays import collect
from gradsan.backends.cuda import CudaBackend
from gradsan.backends.cuda.compiler import Tuning
from gradsan.backends.cuda.device import TorchDevice
from gradsan.text import table

DEFAULT = Tuning()
TUNINGS = [
    DEFAULT,
    *(DEFAULT._replace(rounds=rounds) for rounds in (1, 2, 4, 8, 16)),
    *(DEFAULT._replace(resident=resident) for resident in (2, 3, 4)),
    DEFAULT._replace(packs=4, rounds=DEFAULT.rounds * 2),
    DEFAULT._replace(threads=128, resident=7, rounds=DEFAULT.rounds * 2),
    DEFAULT._replace(threads=128, resident=7),
    DEFAULT._replace(threads=512, resident=2, rounds=DEFAULT.rounds // 2),
]
CASES = [
    ("1e7", "float32"),
    ("1e8", "float32"),
    ("1e8", "bfloat16"),
    ("gpt2", "bfloat16"),
    ("1e9", "float32"),
]


def scanner(backend, batch):
    """Compiled and checked by its first call, which is made here."""
    scan = partial(backend.scan, batch, 0, False, None)
    scan()
    if backend.name != "cuda":
        raise RuntimeError(f"{backend.device.tuning} failed its known-answer check")
    return scan


def shares_of_the_read_rate(backends, workload, dtype):
    tensors = workloads.tensors(workload, getattr(torch, dtype), "cuda")
    buffer = torch.rand(sum(tensor.nbytes for tensor in tensors) // 4, device="cuda")
    reads = {read: contender for read in rivals.READS if (contender := read(buffer))}
    with ThreadPoolExecutor() as compilers:
        scans = list(compilers.map(lambda backend: scanner(backend, collect(tensors)), backends.values()))
    timings = timing.race(dict(zip(backends, scans, strict=True)) | reads, "cuda", seconds=1)
    limit = min(timings[read].device for read in reads)
    return [limit / timings[tuning].device for tuning in backends]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, help="write the figures here")
    options = parser.parse_args()

    backends = {tuning: CudaBackend(TorchDevice(0, tuning)) for tuning in TUNINGS}
    columns = [shares_of_the_read_rate(backends, *case) for case in CASES]
    header = [*Tuning._fields, *map(" ".join, CASES)]
    rows = [[*tuning, *shares] for tuning, *shares in zip(backends, *columns, strict=True)]
    print(f"scan's share of the fastest plain read on {torch.cuda.get_device_name()}; the default is first")
    print(*table(header, rows, text_columns=0), sep="\n")
    if options.json:
        options.json.write_text(json.dumps([dict(zip(header, row, strict=True)) for row in rows]))


if __name__ == "__main__":
    main()
