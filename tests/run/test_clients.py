"""Programs of other libraries, unedited: bare, under `gradsan run`, and under it with a corrupt batch.

The healthy run must end within the rounding of a clip of the bare one. The faulty run must end finite, with a
warning that names a tensor. They have passed with torch 2.14, Lightning 2.6, Accelerate 1.16, transformers
5.27, TRL 1.21, peft 0.22 and stable-baselines3 2.9.

They take minutes, so they run only with `pytest -m clients`, after `pip install ".[clients]"`.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.clients

PROGRAMS = Path(__file__).parent / "clients"
GRADSAN = ["-m", "gradsan", "run"]
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]


def run(folder, launcher, program, status=0):
    folder.mkdir()
    script, *variant = program.split()
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, *launcher, PROGRAMS / script, folder, *variant]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=folder, timeout=300)
    assert done.returncode == status, done.stderr
    return [torch.load(path) for path in sorted(folder.glob("?.pt"))], done.stderr


def need(*packages):
    for package in packages:
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"{package} is not installed")


def is_finite(states):
    return all(tensor.isfinite().all() for state in states for tensor in state.values())


CLIENTS = {
    # program, launcher, packages, a tensor that the warning names, the end of the summary
    "plain": ("plain_loop.py", [], [], "fc.weight", "8 steps of 1 optimizer: 1 skipped"),
    "lightning": (
        "lightning_fit.py",
        [],
        ["lightning"],
        "net.fc.weight",
        "8 steps of 1 optimizer: 1 skipped",
    ),
    "lightning ranks": ("lightning_fit.py ranks", [], ["lightning"], "net.fc.weight", "1 skipped"),
    "fabric": ("fabric_loop.py", [], ["lightning"], "fc.weight", "8 steps of 1 optimizer: 1 skipped"),
    "accelerate": ("accelerate_loop.py", [], ["accelerate"], "bn.running_mean", "4 steps of 1 optimizer"),
    "transformers": ("transformers_train.py", [], ["transformers"], "fc.weight", "1 skipped"),
    "trl": ("trl_sft.py", [], ["trl", "peft", "datasets"], "lora_", "8 steps of 1 optimizer: 1 skipped"),
    "ddp": ("ranks.py", TORCHRUN, [], "fc.weight", "4 steps of 1 optimizer: 1 skipped"),
    "fsdp2": ("ranks.py fsdp2", TORCHRUN, [], "fc.weight", "4 steps of 1 optimizer: 1 skipped"),
    "spawned ranks": ("ranks.py", [], [], "fc.weight", "no step was guarded in this process"),
}


@pytest.mark.parametrize("client", CLIENTS)
def test_a_healthy_run_is_the_bare_one_and_a_faulty_one_survives(client, tmp_path):
    program, launcher, packages, tensor, summary = CLIENTS[client]
    need(*packages)
    expected, _ = run(tmp_path / "bare", launcher, program)
    found, _ = run(tmp_path / "healthy", [*launcher, *GRADSAN], program)
    assert expected
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)  # the rounding of a clip
    assert not any(b"gradsan" in path.read_bytes() for path in tmp_path.glob("healthy/**/*.ckpt"))

    survivor, told = run(tmp_path / "faulty", [*launcher, *GRADSAN], f"{program} corrupt")
    assert len(survivor) == len(expected) and is_finite(survivor)
    assert tensor in told
    assert [summary in line for line in told.splitlines() if line.startswith("gradsan: ")] == [True]


def test_ppo_sits_out_a_poisoned_rollout_with_enough_patience(tmp_path):
    need("stable_baselines3", "gymnasium")
    recipe = [*GRADSAN, "--patience", "240"]
    expected, _ = run(tmp_path / "bare", [], "ppo.py")
    found, _ = run(tmp_path / "healthy", recipe, "ppo.py")
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)

    survivor, told = run(tmp_path / "faulty", recipe, "ppo.py corrupt")
    assert survivor and is_finite(survivor)
    assert "mlp_extractor" in told and "240 steps of 2 optimizers: 80 skipped" in told
    _, told = run(tmp_path / "impatient", GRADSAN, "ppo.py corrupt", status=1)
    assert "NonFiniteError" in told


def test_rollback_saves_a_diverging_script(tmp_path):
    assert not is_finite(run(tmp_path / "bare", [], "diverging.py")[0])
    (state,), told = run(tmp_path / "saved", [*GRADSAN, "--rollback"], "diverging.py")
    torch.testing.assert_close(state["weight"], torch.ones(1, 4), rtol=0, atol=0.1)
    assert "rollback" in told.splitlines()[-1]
