"""`gradsan show`, `gradsan doctor` and the ways to start the command."""

import os
import subprocess
import sys
import tracemalloc
import warnings

import pytest
import torch

import gradsan
from gradsan import _native
from gradsan.backends.cpu import CpuBackend
from gradsan.backends.portable import PortableBackend
from gradsan.cli import main


def test_show_prints_and_draws_an_incident(tmp_path, capsys):
    incident = gradsan.Incident(7, "spike", bad=["head.weight"])
    incident.save(tmp_path / "incident.json")
    assert main(["show", str(tmp_path / "incident.json"), "--plot", str(tmp_path / "run.png")]) == 0
    assert capsys.readouterr().out == f"{incident}\n"
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("arguments", [["absent"], ["."], ["other"], ["good", "--plot", "absent/run.png"]])
def test_show_fails_with_one_line_and_status_2(tmp_path, monkeypatch, capsys, arguments):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other").write_text('{"loss": 1}')
    gradsan.Incident(7, "spike").save("good")
    assert main(["show", *arguments]) == 2
    err = capsys.readouterr().err
    assert err.count("\n") == 1 and arguments[-1] in err


def test_show_refuses_a_huge_file_without_reading_it_all(tmp_path, capsys):
    with open(tmp_path / "model.safetensors", "wb") as file:
        file.truncate(4 * 2**30)
    tracemalloc.start()
    try:
        assert main(["show", file.name]) == 2
        assert tracemalloc.get_traced_memory()[1] < 100 * 10**6
    finally:
        tracemalloc.stop()
    [line] = capsys.readouterr().err.splitlines()
    assert "limit of 64 MB" in line


def test_show_reads_an_incident_of_exactly_the_limit(tmp_path, capsys):
    path = tmp_path / "incident.json"
    gradsan.Incident(7, "spike").save(path)
    path.write_bytes(path.read_bytes().ljust(64 * 10**6))
    assert main(["show", str(path)]) == 0 and "step 7" in capsys.readouterr().out


def test_show_refuses_a_deeply_nested_file(tmp_path, capsys):
    (tmp_path / "deep.json").write_text("[" * 100_000 + "]" * 100_000)
    assert main(["show", str(tmp_path / "deep.json")]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "nested too deeply" in line


def test_doctor_lists_versions_and_passes(capsys):
    assert main(["doctor"]) == 0
    out = capsys.readouterr().out
    assert all(
        fact in out for fact in (gradsan.__version__, torch.__version__, _native.cpu_level(), "cpu: ok")
    )


@pytest.mark.gpu
def test_doctor_checks_the_gpu(capsys):
    assert main(["doctor"]) == 0
    assert f"cuda:0 ({torch.cuda.get_device_name(0)}): ok, the cuda backend" in capsys.readouterr().out


class NeverRepairs(CpuBackend):
    def scan(self, batch, place, detail, repair):
        return super().scan(batch, place, detail, None)


class NeverScales(CpuBackend):
    def scale(self, batch, place, factor):
        pass


class FallsBack(CpuBackend):
    def scan(self, *arguments):
        warnings.warn("gradsan's kernels cannot serve: no compiler", RuntimeWarning, stacklevel=2)
        return super().scan(*arguments)


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (NeverRepairs, "after a repair"),
        (NeverScales, "after a clip"),
        (FallsBack, "no compiler"),
        (PortableBackend, "backend was portable"),
    ],
)
def test_doctor_fails_on_a_broken_backend_and_gives_a_mend(monkeypatch, capsys, broken, cause):
    monkeypatch.setitem(gradsan.backends.chosen, "cpu", broken())
    assert main(["doctor"]) == 1
    out = capsys.readouterr().out
    assert "cpu: FAILED" in out and cause in out and "GRADSAN_CPU_LEVEL" in out


def test_python_m_gradsan_exits_with_the_status_on_an_ascii_terminal(tmp_path):
    torch.save({"权重": torch.tensor(torch.nan)}, tmp_path / "model.pt")
    environment = {**os.environ, "PYTHONIOENCODING": "ascii", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "gradsan", "scan", tmp_path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and r"\u6743\u91cd" in done.stdout and "Traceback" not in done.stderr
