"""The benchmark's checks and verdicts. No speed is asserted here."""

import json
import math
import sys
from pathlib import Path

import pytest
import torch

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks" / "speed"))

import measure
import rivals
import run
import timing
import workloads
from rows import Row


@pytest.mark.parametrize(
    ("model", "tensors", "values"),
    [
        ("gpt2", 148, 124_439_808),
        ("resnet50", 161, 25_557_032),
        ("vit", 152, 86_567_656),
        ("mobilenet", 158, 3_504_872),
    ],
)
def test_shapes_add_up_to_the_real_models(model, tensors, values):
    shapes = workloads.SHAPES[model]
    assert (len(shapes), sum(map(math.prod, shapes))) == (tensors, values)


def test_a_run_writes_its_table_json_and_chart(tmp_path, capsys, set_threads):
    files = ["--json", str(tmp_path / "run.json"), "--chart", str(tmp_path / "run.png")]
    options = ["--device=cpu", "--suite=all", "--threads=1", "--seconds=0", "--no-compile", "--only", "mlp"]
    assert run.main([*options, *files]) == 0
    saved, printed = json.loads((tmp_path / "run.json").read_text()), capsys.readouterr().out
    assert len(saved["rows"]) == 4 and saved["environment"]["cpu"] in printed
    assert all(row["name"] in printed and row["rival"] and not row["left_out"] for row in saved["rows"])
    gaps = [row["reached"] for row in saved["rows"]]
    assert gaps == sorted(gaps) and (tmp_path / "run.png").stat().st_size


def test_rivals_that_fail_or_do_less_are_left_out_with_the_reason():
    def crashes(tensors):
        raise RuntimeError("no compiler")

    def repairs_a_copy(tensors):
        return timing.Contender(lambda: tensors[0].nan_to_num(0).norm(), float)

    against = (crashes, repairs_a_copy, rivals.norm_alone, rivals.nan_to_num)
    result = measure.measure(Row("sanitize", "1e4", variant="some-nan", against=against), "cpu", seconds=0)
    assert list(result["left_out"]) == ["crashes", "repairs_a_copy", "norm_alone"]
    assert result["rival"]["wall"]["name"] == "nan_to_num"


def test_a_fallback_backend_fails_the_row(monkeypatch):
    import gradsan.backends

    monkeypatch.setitem(gradsan.backends.chosen, "cpu", gradsan.backends.portable.PortableBackend())
    with pytest.raises(RuntimeError, match="portable"):
        measure.measure(Row("scan", "1e3"), "cpu", seconds=0)


def test_each_target_can_be_missed():
    def missed(gain, read_seconds, extra_bytes):
        timings = {"gradsan": timing.Timing(1, 0.5, 0, 5), "other": timing.Timing(gain, read_seconds, 0, 5)}
        found = measure.compare(timings, ["other"])
        result = {"read": found, "rival": found, "bytes": 1e8, "extra_bytes": extra_bytes}
        return measure.judge(result | {"targets": {"read_share": 0.9, "speedup": 2.5}})["missed"]

    assert missed(2.6, 0.46, 1.9e6) == []
    assert missed(2.4, 0.44, 2.1e6) == ["speedup", "read", "memory"]


def test_a_copy_shows_as_extra_memory():
    values = torch.ones(10**7)
    if timing.extra_memory(values.sum) is None:
        pytest.skip("this system does not tell peak memory")
    assert timing.extra_memory(values.sum) < 1e6 and timing.extra_memory(values.clone) > 0.9 * values.nbytes
