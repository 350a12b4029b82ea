"""Times gradsan's tensor calls beside their rivals and a plain read, and says which targets are met.

    python benchmarks/speed/run.py                          # the headline rows, on a GPU if there is one
    python benchmarks/speed/run.py --suite wide             # formats, layouts and dirty data, worst first
    python benchmarks/speed/run.py --only "scan gpt2" tiny  # rows with all the words of any one pattern

It exits 1 if a row failed or was not run. A missed target is a result, not a failure.
"""

import argparse
import os
import sys
import time
from pathlib import Path

import report
import rivals
import rows
import startup
import torch
from measure import describe, measure
from tqdm import tqdm

import gradsan
from gradsan.diagnose.environment import environment


def parse(arguments):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--suite", choices=["targets", "wide", "all"], default="targets")
    add("--only", nargs="+", metavar="WORDS", help='rows to run; "startup" is import and first use')
    add("--list", action="store_true", help="name the rows and stop")
    add("--threads", type=int, default=2, help="CPU threads (default: 2)")
    add("--seconds", type=float, help="time spent sampling each row (default: 2, on CUDA 0.3)")
    add("--time-limit", type=float, help="start no row after this many seconds (default: none, on CUDA 80)")
    add("--no-compile", action="store_true", help="leave out the torch.compile rival")
    add("--json", type=Path, help="write every figure here, anew after each row")
    add("--chart", type=Path, help="draw the results here (needs matplotlib)")
    options = parser.parse_args(arguments)

    cuda = options.device == "cuda"
    if options.seconds is None:
        options.seconds = 0.3 if cuda else 2.0
    if options.time_limit is None:
        options.time_limit = 80 if cuda else float("inf")
    suites = {"targets": rows.targets(cuda), "wide": rows.wide(cuda)}
    offered = [row for name, suite in suites.items() if options.suite in (name, "all") for row in suite]
    options.rows = [row for row in offered if selected(row.name, options.only)]
    options.startup = selected("startup", options.only) and options.suite != "wide"
    if not options.rows and not options.startup:
        parser.error(f"no row of the {options.suite} suite matches; see --list")
    if cuda and not options.list and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    return options


def selected(name, patterns):
    return not patterns or any(set(pattern.split()) <= set(name.split()) for pattern in patterns)


def run_rows(options, run):
    """Fill `run` as the results come, so that a failure or Ctrl-C loses none of them."""
    deadline = time.monotonic() + options.time_limit
    without = [rivals.compiled] if options.no_compile else []
    if options.startup:
        try:
            run["startup"] = startup.measure(options.device)
        except RuntimeError as error:
            run["failed"]["startup"] = describe(error)
    for row in (progress := tqdm(options.rows, leave=False, disable=None)):
        if time.monotonic() > deadline:
            break
        progress.set_description(row.name)
        try:
            run["rows"].append(measure(row, options.device, options.seconds, without))
        except Exception as error:
            run["failed"][row.name] = describe(error)
        run["not_run"].remove(row.name)
        if options.suite != "targets":
            run["rows"].sort(key=lambda result: result["reached"])
        report.save(run, options.json)


def main(arguments=None):
    options = parse(arguments)
    if options.list:
        print("\n".join(row.name for row in options.rows))
        return 0
    # For so few kernels, starting a pool of compilers takes longer than compiling.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    torch.set_num_threads(options.threads)
    torch.zeros(1, device=options.device)  # starts CUDA, so that the environment names the card
    run = {
        "device": options.device,
        "environment": {**environment(), "threads": options.threads, "level": gradsan._native.cpu_level()},
        "startup": {},
        "rows": [],
        "failed": {},
        "not_run": [row.name for row in options.rows],
    }
    try:
        run_rows(options, run)
    finally:
        print(report.text(run), flush=True)
    report.save(run, options.json)
    if options.chart:
        report.chart(run, options.chart)
    return 1 if run["failed"] or run["not_run"] else 0


if __name__ == "__main__":
    sys.exit(main())
