"""The studies run, and their faults do what they say."""

import json
import sys

import pytest
import torch
from samples import ROOT

sys.path.append(str(ROOT / "benchmarks" / "studies"))
import accumulation
import survival

ROLLBACK, BARE = "gradsan, rollback=True", "no protection"


@pytest.fixture
def study(tmp_path):
    def runs(*arguments):
        survival.main(["--seeds=1", "--json", str(tmp_path / "runs.json"), *map(str, arguments)])
        return json.loads((tmp_path / "runs.json").read_text())["runs"]

    threads = torch.get_num_threads()
    yield runs
    torch.set_num_threads(threads)


def survivors(runs):
    return {run["protection"] for run in runs if run["survived"]}


def test_nan_input_is_survived_only_where_buffers_are_restored(study, tmp_path):
    runs = study("--only", "convnet", "NaN input", "--chart", tmp_path / "chart.png")
    assert survivors(runs) == set(survival.CHARTED) - {BARE, "tuned clip"}
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["perceptron, SGD", "VAE"])
def test_run_that_diverges_by_itself_is_saved_by_rollback_and_not_by_skipping(study, name):
    assert survivors(study("--only", name, "--protections", BARE, "hand-written skip", ROLLBACK)) == {
        ROLLBACK
    }


@pytest.mark.parametrize("name", ["labels change", "Q-learning", "harder data"])
def test_healthy_run_that_looks_alarming_is_left_bit_for_bit(study, name):
    ours, rival = study("--only", name, "--protections", ROLLBACK, "restore and halve")
    assert ours["identical"] and not rival["identical"]


def test_accumulate_loses_only_the_bad_micro_batches():
    (bad, lost_without), (_, lost_with) = (accumulation.shares(4, 400, on) for on in (False, True))
    assert 0 < bad == lost_with < lost_without / 2
