"""Times `gradsan scan` on a cached 1 GB file beside loading it and calling isfinite on each tensor.

Start-up is left out of both. The files are written to a temporary folder, one at a time.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy
import report
import safetensors.torch
import timing
import torch
import workloads

from gradsan.cli.scan import scan_file
from gradsan.diagnose.environment import environment
from gradsan.text import table

TARGET = 5


def bad_tensors(load, path):
    return [name for name, tensor in load(path).items() if not torch.isfinite(tensor).all()]


def bad_arrays(path):
    with numpy.load(path) as arrays:
        return [name for name, array in arrays.items() if not numpy.isfinite(array).all()]


def save_npz(tensors, path):
    numpy.savez(path, **{name: tensor.numpy() for name, tensor in tensors.items()})


# For each format: how to save it, and the usual ways to check it. The fastest of those is the rival.
FORMATS = {
    "safetensors": (
        safetensors.torch.save_file,
        {"load_file": partial(bad_tensors, safetensors.torch.load_file)},
    ),
    "pt": (
        torch.save,
        {
            "torch.load": partial(bad_tensors, torch.load),
            "torch.load, mmap": partial(bad_tensors, partial(torch.load, mmap=True)),
        },
    ),
    "npz": (save_npz, {"numpy.load": bad_arrays}),
}


def measure(tensors, suffix, seconds):
    save, rivals = FORMATS[suffix]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"model.{suffix}")
        save(tensors, path)
        contenders = {name: partial(check, path) for name, check in rivals.items()}
        contenders["gradsan"] = lambda: [tensor["name"] for tensor in scan_file(path).bad]
        for name, check in contenders.items():
            if check() != ["w100"]:
                raise ArithmeticError(f"{name} did not find the one NaN in {path.name}")
        times = {name: taken.wall for name, taken in timing.race(contenders, seconds=seconds).items()}
        size = path.stat().st_size
    rival = min(rivals, key=times.get)
    gain = times[rival] / times["gradsan"]
    durations = map(report.duration, (times[rival], times["gradsan"]))
    return [
        suffix,
        rival,
        size / 1e9,
        *durations,
        f"{gain:.1f}x",
        f"{TARGET}x",
        "met" if gain >= TARGET else "MISSED",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=3, help="time spent sampling each format")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    tensors = {
        f"w{index}": t for index, t in enumerate(workloads.tensors("gpt2") + workloads.tensors("gpt2"))
    }
    tensors["w100"].view(-1)[-1] = torch.nan
    rows = [measure(tensors, suffix, options.seconds) for suffix in options.formats]
    print(f"{environment()['cpu']}, {options.threads} threads")
    print("\n".join(table(["format", "rival", "GB", "rival", "gradsan", "speed-up", "target", ""], rows, 2)))


if __name__ == "__main__":
    main()
