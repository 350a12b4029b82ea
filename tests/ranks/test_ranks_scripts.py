"""The example and the benchmark for ranks run, and say what they are meant to."""

import json

from samples import run_script


def test_the_example_names_its_failing_rank_once_for_each_fault():
    result = run_script("examples/ddp.py", timeout=120)
    assert "3 were skipped\nfaults by rank: [0, 3]" in result.stdout
    assert result.stderr.count("First seen on rank 1") == 3


def test_the_benchmark_writes_its_rows(tmp_path):
    results = tmp_path / "ranks.json"
    run_script("benchmarks/speed/ranks_cost.py", "--only=mlp", "--rounds=1", "--json", results, timeout=120)
    assert [row["name"] for row in json.loads(results.read_text())["rows"]] == ["mlp"]
