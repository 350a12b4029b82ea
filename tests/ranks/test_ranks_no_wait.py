"""wait=False where the ranks must agree: their devices vote, and their hosts report in lockstep."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from emulator import EmulatedDevice, serving
from launcher import on_ranks
from parallel import (
    FUSED,
    INF,
    NAN,
    Run,
    assert_all_agree,
    assert_same,
    collectives,
    local,
    under,
    warnings_of_all,
)

import gradsan
from gradsan.guarding import device_judge
from gradsan.guarding.report import queue

DELAY = 4
FAULTS = ["input", "gradient", "spike", "loss", "all losses", "own term", "buffer", "overflow"]
SCRIPT = [None, None, *(step for fault in FAULTS for step in (fault, None)), "input", *[None] * (DELAY + 1)]


@contextlib.contextmanager
def reports_late():
    """As a GPU's are. The CPU's would be only one step late."""
    with (
        mock.patch.object(queue, "lockstep_delay", return_value=DELAY),
        mock.patch.object(device_judge, "lockstep_delay", return_value=DELAY),
    ):
        yield


def take_step(run, step, fault=None, scaler=None):
    """All faults but "all losses" are on the last rank alone."""
    run.optimizer.zero_grad()
    scale = 1.0 if scaler is None else scaler.scale(torch.ones(())).item()
    terms = {"loss": run.backward(step, times=scale, poison=fault == "input").detach(), "kl": 1.0}
    if fault == "all losses" or (fault == "loss" and run.is_last):
        terms["kl"] = NAN
    if run.is_last and fault == "own term":
        terms["only here"] = INF
    if run.is_last and fault == "buffer":
        run.net.level.fill_(NAN)
    if run.is_last and fault in ("gradient", "overflow", "spike"):
        run.gradients()[0].view(-1)[0] = {"gradient": NAN, "overflow": INF, "spike": 1e30}[fault]
    run.optimizer.watch(**terms)
    run.optimizer.note(batch=step, rank=dist.get_rank())
    if scaler is None:
        run.optimizer.step()
    else:
        scaler.step(run.optimizer)
        scaler.update()


def outcome(kind, wait, between=lambda run, step: None, scaled=False):
    run = Run(kind, optimizer=FUSED, wait=wait, max_norm=0.5, skip_norm=1e6, name="run")
    scaler = torch.amp.GradScaler("cpu", 1024) if scaled else None
    with reports_late(), warnings_of_all() as warnings:
        for step, fault in enumerate(SCRIPT):
            between(run, step)
            take_step(run, step, fault, scaler)
    guard, incident = run.optimizer, run.optimizer.incident
    evidence = incident.message, incident.bad, incident.gradients, incident.faults_by_rank
    told = warnings, evidence, guard.guard_state_dict(), guard.last.metrics(), scaled and scaler.get_scale()
    return run.snapshot(), told


def assert_like_waiting(kind, **arguments):
    (late, told_late), (prompt, told) = (outcome(kind, wait, **arguments) for wait in (False, True))
    assert_same(late, prompt)
    assert told_late == told
    return told


@pytest.mark.parametrize("scaled", [False, True])
@under("ddp", "fsdp2")
def test_verdicts_weights_and_warnings_are_those_of_ranks_that_wait(kind, scaled):
    warnings, _, _, metrics, _ = assert_like_waiting(kind, scaled=scaled)
    assert "step 3 (batch=2, rank=1) skipped" in warnings[0] and "First seen on rank 1" in warnings[0]
    assert any('skipped: loss term "only here"' in warning for warning in warnings)
    assert not metrics["gradsan/skipped"]


@under("fsdp2-tp")
def test_gradients_that_weigh_differently_give_the_norm_of_one_process(kind):
    run = Run(kind, optimizer=lambda parameters, lr: FUSED(parameters, lr=0.0), wait=False)
    run.inner.step = lambda: None  # torch's fused kernel takes only one mesh
    for step in range(3):
        take_step(run, step)
        assert run.optimizer.last.norm == pytest.approx(run.whole_norm(step), rel=1e-5)
    assert not run.optimizer._runner.last.consensus.all_wait


@under("fsdp2")
def test_emulated_gpus_vote_in_four_launches_and_one_all_reduce_and_read_nothing_back(kind):
    with serving(EmulatedDevice()) as device:
        assert_like_waiting(kind)
        run = Run(kind, optimizer=FUSED, wait=False)
        for step in range(4):
            take_step(run, step)
        run.optimizer.watch(loss=run.backward(4))
        device.forget()
        with collectives() as sizes:
            run.optimizer.step()
        assert (device.kernels(), device.reads) == (["scan", "judge_step", "judge_step", "scale"], 0)
        assert sizes == [4232]


def read_alone(run, step):
    if run.is_last:
        assert run.optimizer.last.step == step


def wait_alone(run, step):
    """More terms than a device can vote on, in good steps and bad ones."""
    if run.is_last and step % 3 == 0:
        run.optimizer.watch(**{f"part{number}": 1.0 for number in range(70 * (step > 2))})


def read_together(run, step):
    assert_all_agree((run.optimizer.last.skipped, run.optimizer.counts))


@pytest.mark.parametrize("between", [read_alone, wait_alone, read_together])
@under("fsdp2")
def test_a_rank_may_hear_before_the_others(kind, between):
    assert_like_waiting(kind, between=between)


@pytest.mark.parametrize(("between", "delay"), [(read_alone, DELAY), (wait_alone, DELAY), (read_together, 0)])
@under("fsdp2")
def test_all_ranks_raise_at_the_same_step(kind, between, delay):
    run = Run(kind, optimizer=FUSED, wait=False, patience=2, name="run")
    with reports_late(), pytest.raises(gradsan.NonFiniteError, match=r"step 4 .*stopped") as raised:
        for step in range(20):
            between(run, step)
            take_step(run, step, "gradient" if step > 1 else None)
            if step == 1:
                before = run.snapshot()
    assert step == 3 + delay
    assert raised.value.incident.bad == ["norm.weight"]  # which is finite on the first rank
    assert_same(run.snapshot(), before)


@under("ddp", "fsdp2")
def test_a_weight_that_breaks_on_one_rank_stops_all_together(kind):
    run = Run(kind, optimizer=FUSED, wait=False, check_weights_every=3)
    with reports_late(), pytest.raises(gradsan.NonFiniteError, match=r"1 NaN in down\.bias"):
        for step in range(40):
            if step == 4 and run.is_last:
                local(run.net.down.bias)[0] = NAN
            if step < 2:
                take_step(run, step)
            else:  # with the old gradients, which the weight would poison
                run.optimizer.step()
    assert_all_agree(step)


@under("fsdp2")
def test_a_step_that_one_rank_refuses_is_skipped_and_raises_on_all_together(kind):
    run = Run(kind, optimizer=FUSED, wait=False)
    with reports_late():
        with pytest.raises(ValueError, match="needs a fused optimizer"):
            for step in range(20):
                run.inner.param_groups[0]["fused"] = not (run.is_last and step == 3)
                take_step(run, step)
        assert step == 3 + DELAY
        take_step(run, step)
    assert (run.optimizer.counts.steps, run.optimizer.counts.skipped) == (step + 2, 1)


@under("fsdp2")
def test_a_load_tells_what_is_still_held_and_the_ranks_stay_in_step(kind):
    run = Run(kind, optimizer=FUSED, wait=False)
    with reports_late(), warnings_of_all() as warnings:
        for step in range(12):
            take_step(run, step, "input" if step == 3 else None)
            if step == 3 and not run.is_last:
                run.optimizer.load_guard_state_dict(run.optimizer.guard_state_dict())
    assert len(warnings) == 1 and "step 4 (batch=3, rank=0) skipped" in warnings[0]
    assert_all_agree(run.optimizer.guard_state_dict())


@on_ranks(2)
def test_a_hook_on_one_rank_does_not_let_clipped_copies_drift_apart():
    run = Run("ddp", optimizer=FUSED, max_norm=0.01)
    if run.is_last:
        run.optimizer.register_step_pre_hook(lambda *arguments: None)
    for step in range(5):
        run.step(step)
    assert_all_agree([parameter.tolist() for parameter in run.net.parameters()])


@on_ranks(2)
def test_rollback_and_name_ranks_are_refused():
    with pytest.raises(ValueError, match=r"rollback=True.*wait=True"):
        Run("fsdp2", optimizer=FUSED, wait=False, rollback=True)
    run = Run("ddp", optimizer=FUSED, wait=False)
    gradsan.name_ranks(run.model)
    with pytest.raises(ValueError, match=r"name_ranks.*wait=True"):
        run.step(0)
