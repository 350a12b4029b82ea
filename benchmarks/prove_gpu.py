"""Builds, tests, sanitizes, tunes and times gradsan on this machine's GPU, and writes one results file.

    python benchmarks/prove_gpu.py [--out FILE] [STAGE ...]

It needs no network, and takes under ten minutes. A stage that fails or runs out of time does not stop the
others. The exit status is 0 only if every stage that could run passed. Named stages replace theirs in a file
from the same card, versions and day.
"""

import argparse
import datetime
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[1]
PYTHON = [sys.executable, "-u"]
PYTEST = [
    *PYTHON,
    "-m",
    "pytest",
    "-q",
    "-m",
    "gpu",
    "--tb=short",
    "--disable-warnings",
    "-p",
    "no:cacheprovider",
]
WORKERS = ["-n", str(min(8, os.cpu_count() or 1))]
SANITIZED = ["tests/ops/test_layouts.py", "tests/ops/test_sanitize.py", "tests/ops/test_scan_values.py"]
SANITIZER = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")


class Stage(NamedTuple):
    command: list
    seconds: int
    writes_json: bool = False
    environment: tuple = ()


def sanitized(tool):
    command = [SANITIZER, f"--tool={tool}", "--error-exitcode=1", "--kernel-name", "kns=gradsan"]
    # Libraries ask the driver for functions that it may lack. gradsan checks its own calls.
    command += ["--report-api-errors=no"]
    # The case that is left out makes thousands of launches, each of which is slow here.
    cases = [*PYTEST, "-n", "4", *SANITIZED, "-k", "not thousands"]
    # Within a block of torch's cache, a read past the end of a tensor would pass unseen.
    environment = (("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"), ("OMP_NUM_THREADS", "1"))
    return Stage([*command, *cases], 80, environment=environment)


STAGES = {
    "build": Stage([*PYTHON, "setup.py", "-q", "build_ext", "--inplace"], 40),
    "tests": Stage([*PYTEST, *WORKERS, "tests"], 190),
    "memcheck": sanitized("memcheck"),
    "racecheck": sanitized("racecheck"),
    "tuning": Stage([*PYTHON, "benchmarks/speed/tune_cuda.py"], 35, writes_json=True),
    "benchmark": Stage([*PYTHON, "benchmarks/speed/run.py", "--device", "cuda"], 85, writes_json=True),
    "guard": Stage([*PYTHON, "benchmarks/speed/guard_cost.py", "--device", "cuda"], 60, writes_json=True),
}


def run(stage, figures):
    if stage.command[0] is None:
        return {"outcome": "not installed", "seconds": 0, "output": []}
    path = os.pathsep.join(filter(None, [str(ROOT / "python"), os.environ.get("PYTHONPATH")]))
    began = time.monotonic()
    with subprocess.Popen(
        [*stage.command, *(["--json", figures] if stage.writes_json else [])],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": path, **dict(stage.environment)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,  # so that its workers can be stopped with it
    ) as process:
        try:
            output, _ = process.communicate(timeout=stage.seconds)
            outcome = "failed" if process.returncode else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output, outcome = process.communicate()[0], "out of time"
    result = {"outcome": outcome, "seconds": round(time.monotonic() - began)}
    if figures.exists():
        result["figures"] = json.loads(figures.read_text())
    lines = output.splitlines()
    print(*lines, sep="\n")
    # Of a stage that passed, the closing lines say enough.
    result["output"] = lines if outcome != "passed" else [] if stage.writes_json else lines[-2:]
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)}; default: all")
    parser.add_argument("--out", type=Path, default=Path("gpu-results.json"))
    options = parser.parse_args()
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"there is no stage {min(unknown)!r}")
    if not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")

    results = {
        "card": torch.cuda.get_device_name(),
        "date": datetime.date.today().isoformat(),
        "torch": torch.__version__,
        "python": platform.python_version(),
        "stages": {},
    }
    if options.stages and options.out.exists():
        earlier = json.loads(options.out.read_text())
        if earlier | {"stages": {}} == results:
            results = earlier
    with tempfile.TemporaryDirectory() as folder:
        for name in options.stages or STAGES:
            print(f"== {name}", flush=True)
            results["stages"][name] = run(STAGES[name], Path(folder, f"{name}.json"))
            options.out.write_text(json.dumps(results, indent=1) + "\n")

    print(f"== {results['card']}; all figures are in {options.out}")
    for name, result in results["stages"].items():
        print(f"{name:10} {result['outcome']:14} {result['seconds']:4} s")
    return any(result["outcome"] in ("failed", "out of time") for result in results["stages"].values())


if __name__ == "__main__":
    sys.exit(main())
