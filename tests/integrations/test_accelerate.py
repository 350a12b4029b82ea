"""Accelerate needs no adapter: the guard is made before `prepare`."""

import pytest
import torch
from accelerate.utils.deepspeed import DummyOptim
from tiny_task import FAULTS, Net, assert_same, batches, optimizer_and_scheduler, plain_loop
from trainer_runs import accelerate_loop, make_accelerator

import gradsan


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_a_healthy_run_ends_bit_for_bit_where_the_unguarded_one_does(precision, fused):
    bare, guarded = (
        accelerate_loop(make_accelerator(precision, accumulate=2), batches(8), options, fused)[0]
        for options in (None, {})
    )
    assert_same(guarded, bare)


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_holds_the_scheduler_back_as_it_does_unguarded(fused):
    bare, _ = accelerate_loop(make_accelerator("fp16"), batches(12), None, fused)
    guarded, guard = accelerate_loop(make_accelerator("fp16"), batches(12), {}, fused)
    assert_same(guarded, bare)
    assert 0 < guard.counts.overflows < 12


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_batch_costs_its_step_and_nothing_else(fault):
    data = batches(9, {3: fault})
    model, guard = accelerate_loop(make_accelerator(accumulate=3), data, {})
    assert_same(model, plain_loop(data, leave_out={1}, accumulate=3)[0])
    assert (guard.counts.steps, guard.counts.skipped) == (3, 1)


def test_accelerates_own_clipping_still_works_under_a_scaler():
    data = batches(13, {12: "input"})
    bare, _ = accelerate_loop(make_accelerator("fp16"), data[:12], None, clip=0.5)
    guarded, guard = accelerate_loop(make_accelerator("fp16"), data, {}, clip=0.5)
    assert_same(guarded, bare)
    assert guard.counts.skipped == 1


def test_save_state_and_load_state_reach_the_inner_optimizer(tmp_path):
    accelerator = make_accelerator()
    model, guard = accelerate_loop(accelerator, batches(3, {1: "input"}), {})
    accelerator.save_state(tmp_path)
    saved = guard.guard_state_dict()

    accelerator = make_accelerator()
    resumed, guard = accelerate_loop(accelerator, [], {})
    accelerator.load_state(tmp_path)
    guard.load_guard_state_dict(saved)
    assert_same(resumed, model)
    assert [state["step"] for state in guard.state.values()] == [2] * 5
    assert guard.counts.skipped == 1


def test_a_prepared_optimizer_is_refused_with_the_remedy():
    optimizer = make_accelerator().prepare(optimizer_and_scheduler(Net())[0])
    with pytest.raises(ValueError, match=r"before accelerator\.prepare"):
        gradsan.guard(optimizer)


def test_deepspeeds_own_optimizer_is_refused():
    with pytest.raises(ValueError, match="DeepSpeed keeps the gradients"):
        gradsan.guard(DummyOptim(Net().parameters()))


def test_any_optimizer_is_refused_when_accelerate_launched_deepspeed(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    with pytest.raises(ValueError, match="DeepSpeed keeps the gradients"):
        gradsan.guard(torch.optim.SGD(Net().parameters()))


@pytest.mark.gpu
def test_on_a_gpu_float16_matches_the_unguarded_run_and_a_bad_batch_is_skipped():
    data = batches(9, {8: "input"})
    data[2]["weight"] *= 1000  # overflows
    bare, _ = accelerate_loop(make_accelerator("fp16", cpu=False), data[:8], None)
    guarded, guard = accelerate_loop(make_accelerator("fp16", cpu=False), data, {})
    assert_same(guarded, bare, atol=1e-6, buffers=False)
    assert (guard.last.stats.backend, guard.last.reason, guard.counts.overflows > 0) == ("cuda", "loss", True)
    assert guarded.bn.running_mean.isfinite().all()


@pytest.mark.parametrize("set_to_none", [None, True, False])
def test_zero_grad_takes_set_to_none(set_to_none):
    model = Net()
    optimizer = make_accelerator().prepare(gradsan.guard(torch.optim.SGD(model.parameters()), model))
    model(**batches(1)[0])["loss"].backward()
    optimizer.zero_grad(set_to_none=set_to_none)
    assert model.out.bias.grad.tolist() == [0, 0] if set_to_none is False else model.out.bias.grad is None
