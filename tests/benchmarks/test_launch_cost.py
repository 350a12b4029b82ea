"""The benchmark of a call's host cost runs, and counts the driver's calls."""

import sys

import native
import pytest
from samples import run_script


@pytest.mark.skipif(sys.platform != "linux", reason="its driver is a library for Linux")
def test_a_warm_call_takes_one_launch_and_one_wait_of_a_driver_that_is_found_by_name():
    pytest.importorskip("cuda.bindings.nvrtc")
    native.tool("g++")
    rows = map(str.split, run_script("benchmarks/launch_cost.py", "--without-old").stdout.splitlines())
    counts = {row[0]: row[-4:] for row in rows if row[1] == "this"}
    assert counts == {name: ["1", "1", "0", "0"] for name in ("1e3", "gpt2")}  # then allocations and pushes
