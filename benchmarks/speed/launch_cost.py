"""Times the host's side of a call on a GPU, over a driver that does nothing, and counts the driver's calls.

    python benchmarks/speed/launch_cost.py [--check] [--old FOLDER | --without-old]

It needs g++ and NVRTC, and no GPU. CPU tensors stand for the GPU's, and the time that a real driver takes is
not in the figures. Release 0.2.0 is timed in turns with this one, and is built from git's history unless
FOLDER holds it.
"""

import argparse
import contextlib
import ctypes
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import workloads

import gradsan
from gradsan.backends import chosen
from gradsan.backends.cuda import CudaBackend
from gradsan.backends.cuda.device import TorchDevice
from gradsan.text import table

HERE = Path(__file__).resolve().parent
OLD_RELEASE = "f371c4f"  # 0.2.0
MICROSECONDS = {"1e3": 4, "gpt2": 20}  # the targets, as are the next two
TIMES_AS_FAST = 5
CALLS = {"launches": 1, "synchronizations": 1, "allocations": 0, "context_pushes": 0}
ROUNDS, REPEATS = 41, 300


class IdleDevice(TorchDevice):
    """Allocates on the CPU. All else is the product's, in either release."""

    allocations = 0

    def __init__(self):
        super().__init__(0)
        self._device = torch.device("cpu")

    def empty(self, *shape):
        self.allocations += 1
        return super().empty(*shape)


def serve():
    """Answers each workload named on the standard input with its cost. One runs for each release."""
    # Torch has no stream without a GPU. These are calls into C too, and return 0.
    torch._C._cuda_getCurrentRawStream, torch._C._cuda_get_sync_debug_mode = abs, int
    device, driver = IdleDevice(), ctypes.CDLL("libcuda.so.1")
    chosen["cpu"] = CudaBackend(device, checks_itself=False)  # no kernel runs, so none could pass
    # Nothing reads the values, so the pages of these are never touched.
    inputs = {name: [torch.empty(shape) for shape in workloads.SHAPES[name]] for name in MICROSECONDS}

    def counts():
        names = ("launches", "synchronizations", "pinnings", "context_pushes")
        found = {name: ctypes.c_long.in_dll(driver, name).value for name in names}
        found["allocations"] = found.pop("pinnings") + device.allocations
        return found

    for line in sys.stdin:
        tensors = inputs[line.strip()]
        x = tensors if len(tensors) > 1 else tensors[0]
        for _ in range(20):
            assert gradsan.sanitize(x).backend == "cuda"
        before, began = counts(), time.thread_time()
        for _ in range(REPEATS):
            gradsan.sanitize(x).norm  # noqa: B018
        cost = {"µs": (time.thread_time() - began) * 1e6 / REPEATS}
        print(
            json.dumps(cost | {name: (n - before[name]) / REPEATS for name, n in counts().items()}),
            flush=True,
        )


def build_old(folder):
    archive = subprocess.run(
        ["git", "-C", HERE.parents[1], "archive", OLD_RELEASE], stdout=subprocess.PIPE, check=True
    ).stdout
    subprocess.run(["tar", "-xC", folder], input=archive, check=True)
    command = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
    subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL, check=True)
    return Path(folder, "python")


def measure(releases, folder):
    """The median of each figure, by release and workload. `releases` has the folder that holds each."""
    library = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", Path(folder, "libcuda.so.1")]
    subprocess.run(["g++", "-std=c++17", "-O2", HERE / "idle_driver.cpp", *library], check=True)
    libraries = os.pathsep.join(filter(None, [folder, os.environ.get("LD_LIBRARY_PATH")]))
    samples = {(release, name): [] for name in MICROSECONDS for release in releases}
    with contextlib.ExitStack() as stack:
        workers = {}
        for release, path in releases.items():
            environment = os.environ | {"PYTHONPATH": str(path), "LD_LIBRARY_PATH": libraries}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            worker = subprocess.Popen([sys.executable, __file__, "--serve"], env=environment, **pipes)
            workers[release] = stack.enter_context(worker)
        for _ in range(ROUNDS):
            for (release, name), found in samples.items():
                print(name, file=workers[release].stdin, flush=True)
                found.append(json.loads(workers[release].stdout.readline() or sys.exit(f"{release} failed")))
    return {
        case: {figure: statistics.median(sample[figure] for sample in found) for figure in found[0]}
        for case, found in samples.items()
    }


def misses(figures):
    for name, most in MICROSECONDS.items():
        new = figures["this", name]
        for figure, limit in {"µs": most, **CALLS}.items():
            if new[figure] > limit:
                yield f"{name}: {new[figure]:.3g} {figure}, where the target is {limit}"
        old = figures.get(("0.2.0", name))
        if old and (ratio := old["µs"] / new["µs"]) < TIMES_AS_FAST:
            yield f"{name}: {ratio:.3g} times as fast as 0.2.0, where the target is {TIMES_AS_FAST}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    parser.add_argument("--old", type=Path, metavar="FOLDER", help="holds a built gradsan 0.2.0")
    parser.add_argument("--without-old", action="store_true", help="leave 0.2.0 and its target out")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve()
    if options.old and not (options.old / "gradsan" / "__init__.py").exists():
        parser.error(f"{options.old} holds no package gradsan")

    with tempfile.TemporaryDirectory() as folder:
        releases = {"this": Path(gradsan.__file__).parents[1]}
        if not options.without_old:
            releases["0.2.0"] = options.old or build_old(folder)
        figures = measure(releases, folder)
    rows = [
        [name, release, cost["µs"], cost["µs"] / figures["this", name]["µs"], *map(cost.get, CALLS)]
        for (release, name), cost in figures.items()
    ]
    print(
        "sanitize(x).norm on the host, with warm caches; 0.2.0 also makes a copy through torch, which waits"
    )
    print(*table(["workload", "release", "µs", "ratio", *CALLS], rows, text_columns=2), sep="\n")
    for miss in (missed := list(misses(figures))):
        print(f"missed: {miss}")
    return int(options.check and bool(missed))


if __name__ == "__main__":
    sys.exit(main())
