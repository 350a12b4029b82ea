"""The command line, results file and table of the benchmarks that time guarded steps."""

import argparse
from pathlib import Path

import report
import torch

from gradsan.diagnose.environment import environment
from gradsan.text import table

CHECK_EVERY = 100  # steps between the guard's scans of the weights, by default


def wait_modes(device):
    """Only on a GPU is there a wait to spare."""
    return (True, False) if device == "cuda" else (True,)


def main(description, names, rows_of, cells_of, seconds):
    """`rows_of(name, device, seconds)` measures, and `cells_of(row)` gives a row's cells by heading."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--only", nargs="+", choices=names, default=names)
    add("--threads", type=int, default=2, help="CPU threads (default: 2)")
    add(
        "--seconds",
        type=float,
        help="time spent sampling each row (default: {cpu}, on CUDA {cuda})".format(**seconds),
    )
    add("--json", type=Path, help="write every figure here, anew after each workload")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    sampling = seconds[options.device] if options.seconds is None else options.seconds

    run = {"device": options.device, "rows": []}
    for name in options.only:
        run["rows"] += rows_of(name, options.device, sampling)
        run["environment"] = {**environment(), "threads": options.threads}  # by now it names the card
        report.save(run, options.json)
    show(run, cells_of)


def show(run, cells_of):
    rows = [{**cells_of(row), "": "met" if row["met"] else "MISSED"} for row in run["rows"]]
    print(report.heading(run), "", *table(list(rows[0]), [list(row.values()) for row in rows]), sep="\n")
