"""The benchmarks of guarded steps run, and write their rows. No speed is asserted here."""

import json
import subprocess
import sys

import pytest
from samples import ROOT, run_script


def rows_of(script, only, tmp_path):
    results = tmp_path / "results.json"
    run_script(
        f"benchmarks/speed/{script}", "--device=cpu", "--seconds=0", "--json", results, "--only", *only
    )
    return json.loads(results.read_text())["rows"]


def test_guard_cost_writes_its_rows(tmp_path):
    rows = rows_of("guard_cost.py", ["mlp", "whole"], tmp_path)
    assert [row["name"] for row in rows] == ["mlp wait=True", "whole four", "whole tiny1500"]


def test_whole_step_writes_its_row(tmp_path):
    (row,) = rows_of("whole_step.py", ["mlp"], tmp_path)
    assert row["name"] == "mlp wait=True"
    assert row["speedup"] == row["rival_seconds"] / row["seconds"]


def test_growth_writes_its_row(tmp_path):
    (row,) = rows_of("growth.py", ["bad step"], tmp_path)
    assert row["growth"] == row["large_seconds"] / row["small_seconds"]


@pytest.mark.parametrize("trainer", ["loop", "lightning", "transformers"])
def test_training_run_answers_each_turn_with_its_time(trainer):
    if trainer != "loop":
        pytest.importorskip(trainer)
    command = [sys.executable, ROOT / "benchmarks/speed/training_runs.py", trainer, "mlp", "cpu", "2", "1"]
    done = subprocess.run([*command, "--guarded"], input="3\n2\n", capture_output=True, text=True, check=True)
    assert [float(line) > 0 for line in done.stdout.splitlines()] == [True, True]
