"""One NCCL rank on one GPU: every collective of the guard must then use tensors on that GPU.

It is one test, so that the rank starts once, however the tests are spread over workers.
"""

import pytest
import torch
from launcher import run_on_ranks
from parallel import FUSED, NAN, Run, assert_same, warnings_of_all

import gradsan


def skips_clips_and_stops(kind, device):
    run = Run(kind, device=device, max_norm=0.01, patience=2)
    if kind == "ddp":
        gradsan.name_ranks(run.model)
    run.backward(0)
    for order in (2, 1):
        norm = gradsan.clip_grad_norm_(run.model.parameters(), 1e9, order)
        assert (norm.device.type, norm.item()) == (device, pytest.approx(run.whole_norm(0, order), rel=1e-3))
    run.optimizer.step()
    last = run.optimizer.last
    assert (last.stats.backend, last.norm) == (device, pytest.approx(run.whole_norm(0), rel=1e-3))
    assert torch.nn.utils.get_total_norm(run.gradients()).item() == pytest.approx(0.01, rel=1e-3)

    before = run.snapshot()
    with warnings_of_all() as warnings:
        run.step(1, poison=True)
    assert_same(run.snapshot(), before)
    assert len(warnings) == 1 and "First seen on rank 0" in warnings[0]
    assert "up.weight" in run.optimizer.last.bad

    run.optimizer.watch(kl=run.backward(2) * NAN)
    with pytest.raises(gradsan.NonFiniteError, match='"kl" was NaN'):
        run.optimizer.step()


def stops_without_waiting(kind, device):
    run = Run(kind, device=device, optimizer=FUSED, wait=False, patience=2)
    with pytest.raises(gradsan.NonFiniteError, match="step 3 stopped"):
        for step in range(1, 100):
            run.step(step, poison=step > 1)
    # However soon a GPU is done, it is heard of after a fixed delay, and so on all ranks at once.
    assert step == 3 + (48 if device == "cuda" else 1)


@pytest.mark.parametrize(
    ("backend", "device"), [("gloo", "cpu"), pytest.param("nccl", "cuda", marks=pytest.mark.gpu)]
)
def test_one_rank_under_ddp_fsdp2_and_fsdp1(backend, device):
    for kind in ("ddp", "fsdp2", "fsdp1"):
        run_on_ranks(1, skips_clips_and_stops, kind, device, backend=backend)
    for kind in ("ddp", "fsdp2"):
        run_on_ranks(1, stops_without_waiting, kind, device, backend=backend)
