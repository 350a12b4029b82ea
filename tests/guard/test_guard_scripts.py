"""The examples and the study of learned limits run, and say what they are meant to."""

import json
import re

import pytest
from samples import run_script


def test_corrupt_batches_ruin_the_bare_digits_model_and_not_the_guarded_one():
    pytest.importorskip("sklearn")
    accuracies = dict(re.findall(r"(\w+): accuracy ([\d.]+)%", run_script("examples/digits.py").stdout))
    assert float(accuracies["bare"]) < 20 and float(accuracies["guarded"]) > 95


def test_rate_that_warms_up_too_far_ruins_the_bare_model_and_rollback_saves_it(tmp_path):
    pytest.importorskip("sklearn")
    done = run_script("examples/rollback.py", tmp_path / "picture.png")
    accuracies = dict(re.findall(r"(\w+): accuracy ([\d.]+)%", done.stdout))
    assert float(accuracies["bare"]) < 30 and float(accuracies["guarded"]) > 85
    assert "rolled back" in done.stderr and (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")


def test_learned_limit_meets_its_targets_on_real_models(tmp_path):
    pytest.importorskip("sklearn")
    models = ["convnet", "vae", "lstm"]
    results = tmp_path / "study.json"
    run_script(
        "benchmarks/studies/auto_limits.py", "--steps=400", "--seeds=1", "--json", results, "--only", *models
    )
    rows = json.loads(results.read_text())
    assert [row["model"] for row in rows] == models
    assert all(row["skipped"] < 0.005 and row["caught"] >= 0.99 and row["spikes"] > 200 for row in rows)
    assert all(0 < row["nearest"] < 0.5 for row in rows)
