"""Where `gradsan run --incident-dir` puts its files."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ONE_BAD_STEP = """
import os, torch
os.chdir("elsewhere")
weight = torch.nn.Parameter(torch.ones(1))
optimizer = torch.optim.SGD([weight])
weight.grad = torch.full((1,), torch.nan)
optimizer.step()
"""


@pytest.mark.parametrize(("given", "expected"), [("evidence", "evidence"), ("~/evidence", "home/evidence")])
def test_the_folder_lies_where_the_command_was_typed_or_in_the_home_folder(tmp_path, given, expected):
    os.mkdir("elsewhere")
    Path("train.py").write_text(ONE_BAD_STEP)
    environment = {**os.environ, "HOME": str(tmp_path / "home"), "PYTHONPATH": os.pathsep.join(sys.path)}
    # A shell leaves a tilde alone when it follows the equals sign of an option.
    command = [sys.executable, "-m", "gradsan", "run", f"--incident-dir={given}", "train.py"]
    subprocess.run(command, env=environment, check=True)
    assert [file.parent for file in Path().rglob("incident-*.json")] == [Path(expected)]
