"""The benchmark of a call's host cost runs, and counts the driver's calls."""

import sys
from pathlib import Path

import native
import pytest
from samples import run_script

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks" / "speed"))

import launch_cost


@pytest.mark.skipif(sys.platform != "linux", reason="its driver is a library for Linux")
def test_a_warm_call_takes_one_launch_and_one_wait_of_a_driver_that_is_found_by_name():
    pytest.importorskip("cuda.bindings.nvrtc")
    native.tool("g++")
    rows = map(str.split, run_script("benchmarks/speed/launch_cost.py", "--without-old").stdout.splitlines())
    counts = {row[0]: row[-4:] for row in rows if row[1] == "this"}
    assert counts == {name: ["1", "1", "0", "0"] for name in ("1e3", "gpt2")}  # then allocations and pushes


@pytest.mark.parametrize("slow", ["1e3", "gpt2"])
def test_each_workload_is_held_to_the_ratio_against_the_old_release(slow):
    figures = {}
    for name in ("1e3", "gpt2"):
        figures["this", name] = {"µs": 2, **launch_cost.CALLS}
        figures["0.2.0", name] = {"µs": 9 if name == slow else 10}
    assert list(launch_cost.misses(figures)) == [f"{slow}: 4.5 times as fast as 0.2.0, where the target is 5"]
