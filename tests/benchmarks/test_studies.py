"""The survival study and the whole-step benchmark run, and their faults do what they say."""

import json

from samples import run_script


def results_of(script, folder, *arguments):
    run_script(f"benchmarks/{script}", "--json", folder / "results.json", *arguments)
    return json.loads((folder / "results.json").read_text())


def test_nan_input_is_survived_only_where_buffers_are_restored(tmp_path):
    chart = tmp_path / "chart.png"
    study = results_of("survival.py", tmp_path, "--only=convnet", "--seeds=1", "--steps=60", "--chart", chart)

    def survivors(fault):
        return {run["protection"] for run in study["runs"] if run["fault"] == fault and run["survived"]}

    everyone = set(study["step_seconds"]["convnet"])
    restoring = {name for name in everyone if "gradsan" in name or "buffer" in name}
    assert survivors("no fault") == everyone
    assert survivors("NaN input") == restoring
    assert survivors("Inf gradient") == everyone - {"no protection", "clip_grad_norm_"}
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_whole_step_benchmark_writes_its_row(tmp_path):
    (row,) = results_of("whole_step.py", tmp_path, "--device=cpu", "--only=mlp", "--seconds=0")["rows"]
    assert row["name"] == "mlp wait=True"
    assert row["speedup"] == row["rival_seconds"] / row["seconds"]
