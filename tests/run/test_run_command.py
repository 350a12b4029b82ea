"""`gradsan run` is `python` to the script. What `python` does is the expected value."""

import json
import signal
import subprocess
import sys

import pytest

from gradsan.cli import main

LOOKS_AROUND = """
import atexit, json, signal, sys
def look():
    main = sys.modules["__main__"]
    handlers = [repr(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM)]
    facts = [sys.argv, sys.path[0], __name__, __package__, __spec__ and __spec__.name, handlers]
    return [*facts, vars(main) is globals(), sys.stdout.errors]
at_start = [*look(), __file__, sorted(globals())]  # Python 3.13 deletes __file__ before the exit handlers
def report():
    print(json.dumps([at_start, look()]))
atexit.register(report)
sys.exit(7)
"""

FAILS_IN_A_STEP = """
import torch
weight = torch.ones(2, requires_grad=True)
optimizer = torch.optim.SGD([weight], 0.1)
optimizer.register_step_pre_hook(lambda *_: 1 / 0)
weight.sum().backward()
try:
    optimizer.step()
except ZeroDivisionError as error:
    raise KeyboardInterrupt from error
"""

SPAWNS = """
import multiprocessing, os, subprocess, sys, torch
def train(where):
    weight = torch.ones(2, requires_grad=True)
    weight.grad = torch.tensor([3.0, 4.0])
    torch.optim.SGD([weight], 1.0).step()
    print(where, [round(value, 3) for value in weight.tolist()], flush=True)
if __name__ == "__main__" and sys.argv[1:]:
    train(sys.argv[1])
elif __name__ == "__main__":
    environment = {**os.environ, "LOCAL_RANK": "1"}
    rank = subprocess.Popen([sys.executable, "-u", __file__, "launched"], env=environment)
    process = multiprocessing.get_context("spawn").Process(target=train, args=["spawned"])
    process.start()
    process.join()
    sys.exit(rank.wait())
"""


def python(folder, *arguments):
    return subprocess.run(
        [sys.executable, *arguments], cwd=folder, capture_output=True, text=True, timeout=120
    )


def both(folder, *program):
    return python(folder, *program), python(folder, "-m", "gradsan", "run", *program)


@pytest.mark.parametrize("program", [["tools/look.py"], ["-m", "tools.look"]])
def test_a_script_sees_what_python_gives_it(program, tmp_path):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/look.py").write_text(LOOKS_AROUND)
    bare, guarded = both(tmp_path, *program, "--patience", "x", "--", "-m", "--help", "")
    assert json.loads(guarded.stdout) == json.loads(bare.stdout)
    assert (guarded.returncode, guarded.stderr) == (7, "gradsan: no step was guarded in this process\n")


def test_a_traceback_and_the_death_by_ctrl_c_are_pythons(tmp_path):
    (tmp_path / "train.py").write_text(FAILS_IN_A_STEP)
    bare, guarded = both(tmp_path, "train.py")
    assert guarded.returncode == bare.returncode == -signal.SIGINT
    *traceback, summary = guarded.stderr.splitlines()
    assert traceback == bare.stderr.splitlines()
    assert summary.startswith("gradsan: guarded 1 step of 1 optimizer")


def test_the_processes_of_a_script_inherit_its_options(tmp_path):
    (tmp_path / "train.py").write_text(SPAWNS)
    result = python(tmp_path, "-m", "gradsan", "run", "--max-norm", "1", "train.py")
    assert sorted(result.stdout.splitlines()) == ["launched [0.4, 0.2]", "spawned [0.4, 0.2]"], result.stderr


@pytest.mark.parametrize("program", [["gone.py"], ["-m", "gone"]])
def test_a_missing_program_gets_one_line(program, tmp_path):
    result = python(tmp_path, "-m", "gradsan", "run", *program)
    assert (result.returncode, result.stderr.count("\n"), "gone" in result.stderr) == (2, 1, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "give a script"),
        (["-m"], "give a script"),
        (["--patience", "0", "train.py"], "patience must be"),
        (["--max-norm", "nan", "train.py"], "max_norm must be"),
        (["--skip-norm", "large\n", "train.py"], "--skip-norm"),
        (["--rolback", "train.py"], "--rolback"),
    ],
)
def test_a_bad_option_gets_one_line(arguments, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments])
    error = capsys.readouterr().err
    assert (error.count("\n"), cause in error) == (1, True)
