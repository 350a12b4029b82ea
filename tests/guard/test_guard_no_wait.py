"""guard(wait=False) on the CPU's kernels, the emulated CUDA ones, and a GPU."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim
from training import NAN, assert_same_bits, backward, guarded, network, snapshot, train_step, warnings_in

import gradsan
from gradsan.guarding.report.queue import ReportQueue

FAULTS = [None] * 12 + ["input", "nan", "inf", "spike", "loss", "surge", "buffer"]
OPTIONS = [
    {},
    {"on_nonfinite": "zero", "max_norm": 0.5},
    {"max_norm": "auto", "skip_norm": "auto", "check_weights_every": 7},
]


def run(script, device="cpu", **options):
    model = network(device=device)
    model.register_buffer("odd", torch.zeros(70_001, dtype=torch.float16, device=device)[1:])
    model, guard = guarded(model, patience=None, **options)
    for index, fault in enumerate(script):
        guard.zero_grad()
        loss = backward(model, index, fault)
        model.odd += NAN if fault == "buffer" else 1
        if fault == "surge":
            model.fc.weight.grad *= 300
        guard.watch(loss=loss * (NAN if fault == "loss" else 1), index=index)
        guard.note(batch=index)
        guard.step()
    return model, guard


def assert_same_run(script, caplog, device="cpu", **options):
    outcomes = []
    for wait in (True, False):
        caplog.clear()
        model, guard = run(script, device, wait=wait, **options)
        last, incident = guard.last, guard.incident
        evidence = incident and (incident.message, incident.bad, incident.gradients, incident.history)
        told = (last.metrics(), last.bad, repr(last.stats), evidence, warnings_in(caplog))
        outcomes.append((snapshot(model, guard), guard.guard_state_dict(), told))
    assert_same_bits(*outcomes)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@settings(max_examples=12)
@given(script=st.lists(st.sampled_from(FAULTS), min_size=45, max_size=70))
def test_weights_and_reports_are_those_of_a_guard_that_waits(options, script, caplog):
    assert_same_run(script, caplog, **options)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_every_backend_gives_the_weights_and_reports_of_a_guard_that_waits(options, backend, caplog):
    if backend.name == "portable":
        with pytest.raises(ValueError, match="needs gradsan's own kernels"):
            guarded(wait=False)
        return
    script = ["input", *FAULTS, *[None] * 25, *reversed(FAULTS[9:]), "input"]
    assert_same_run(script, caplog, backend.device, **options)


@pytest.fixture
def slow_device(monkeypatch):
    """No step is done until the host waits for it."""
    monkeypatch.setattr(ReportQueue, "_has_finished", lambda self, finished: False)


def test_no_report_is_lost_or_over_100_steps_late(slow_device):
    model, guard = guarded(wait=False, on_nonfinite="zero")
    heard, reporter = {}, guard._runner.reporter
    for step in range(1, 301):
        guard.note(sent=step)
        train_step(model, guard, fault="nan" if step <= 200 else None)
        if reporter.incident:
            heard.setdefault(reporter.incident.step, (reporter.incident.notes["sent"], step))
    assert list(heard) == list(range(1, 201))
    assert all(sent == step and when - step <= 100 for step, (sent, when) in heard.items())
    assert heard[2][1] > 10


def test_device_skips_every_step_from_its_stop_until_a_load(slow_device):
    model, guard = guarded(wait=False, patience=3)
    train_step(model, guard)
    before = snapshot(model, guard)
    with pytest.raises(gradsan.NonFiniteError, match=r"step 4 stopped after 3 bad steps.*fc\.weight"):
        for step in range(2, 105):
            train_step(model, guard, fault="input" if step <= 4 else None)
    assert step > 10 and guard.counts.skipped == step - 1
    with pytest.raises(gradsan.NonFiniteError, match="step 4 stopped"):
        train_step(model, guard)
    assert_same_bits(snapshot(model, guard), before)

    guard.load_state_dict(before[1])
    for _ in range(3):
        train_step(model, guard)
    assert not guard.last.skipped and not torch.equal(model.fc.weight, before[0]["fc.weight"])


def test_reading_last_or_counts_raises_a_pending_error_once(slow_device):
    model, guard = guarded(wait=False, on_nonfinite="raise")
    for fault in (None, "nan", None):
        train_step(model, guard, fault=fault)
    with pytest.raises(gradsan.NonFiniteError, match="step 2 stopped"):
        _ = guard.counts
    assert (guard.last.step, guard.last.skipped, guard.incident.step) == (3, True, 2)


@pytest.mark.parametrize(("gradient", "every"), [(1.0, 10), (NAN, None)])
def test_broken_weights_stop_the_run_within_100_steps_of_a_check_or_a_bad_step(slow_device, gradient, every):
    model, guard = guarded(wait=False, patience=None, check_weights_every=every)
    with pytest.raises(gradsan.NonFiniteError, match=r"1 NaN in out\.bias"):
        for step in range(1, 111):
            if step == 10:
                model.out.bias.data[0] = NAN
            model.fc.bias.grad = torch.full((6,), gradient if step == 10 else 1.0)
            guard.step()


def test_reading_last_makes_a_check_of_the_weights_that_is_due():
    model, guard = guarded(wait=False)
    train_step(model, guard)
    model.out.bias.data[0] = NAN
    train_step(model, guard)
    with pytest.raises(gradsan.NonFiniteError, match=r"step 2 stopped: 1 NaN in out\.bias"):
        _ = guard.last


def test_bad_last_step_is_reported_when_the_guard_is_dropped(caplog):
    model, guard = guarded(wait=False)
    for fault in (None, "nan"):
        train_step(model, guard, fault=fault)
    assert not warnings_in(caplog)
    del guard
    assert "step 2 skipped" in warnings_in(caplog)[0]


def test_stop_at_the_last_step_is_reported_when_the_process_ends():
    program = """if True:
        import torch, gradsan
        weight = torch.nn.Parameter(torch.zeros(1))
        guard = gradsan.guard(torch.optim.SGD([weight], fused=True), wait=False, patience=1)
        for value in ("1", "nan"):
            weight.grad = torch.tensor([float(value)])
            guard.step()
    """
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert ended.stderr.count("step 2 stopped") == 1


def test_momentum_that_is_switched_on_at_a_bad_step_is_not_left_uninitialised():
    model = network()
    guard = gradsan.guard(optim.SGD(model.parameters(), 0.1, fused=True), model, wait=False)
    for _ in range(2):
        train_step(model, guard)
    guard.param_groups[0]["momentum"] = 0.9
    train_step(model, guard, fault="nan")
    assert not guard.state


def test_momentum_that_is_reset_before_a_bad_step_is_not_left_uninitialised():
    model = network()
    guard = gradsan.guard(optim.SGD(model.parameters(), 0.1, 0.9, fused=True), model, wait=False)
    for _ in range(2):
        train_step(model, guard)
    for state in guard.state.values():
        state.clear()
    train_step(model, guard, fault="nan")
    assert not any(guard.state.values())


def test_many_new_terms_are_all_named():
    model, guard = guarded(wait=False)
    for count in (0, 1, 200, 200):
        guard.watch(**{f"term{index}": NAN for index in range(count)})
        train_step(model, guard)
        assert len(guard.last.bad) == count
    assert len(guard.incident.bad) == 200


@pytest.mark.parametrize("make", [optim.Adam, lambda p: optim.Adam(p, foreach=True), optim.RMSprop])
def test_unfused_optimizer_is_refused(make):
    with pytest.raises(ValueError, match="needs a fused optimizer"):
        gradsan.guard(make(network().parameters()), wait=False)


def test_unfused_checkpoint_is_refused_at_the_next_step():
    model, guard = guarded(wait=False)
    train_step(model, guard)
    guard.load_state_dict(optim.AdamW(model.parameters()).state_dict())
    with pytest.raises(ValueError, match="unfused checkpoint"):
        train_step(model, guard)


def test_closure_and_rebound_buffer_are_refused():
    model, guard = guarded(wait=False)
    train_step(model, guard)
    with pytest.raises(ValueError, match="no closure"):
        guard.step(lambda: 0)
    model.bn.running_mean = model.bn.running_mean + 1
    with pytest.raises(ValueError, match=r"bn\.running_mean was rebound"):
        train_step(model, guard)
    assert guard.counts.steps == 1


def test_several_devices_are_refused():
    weights = [nn.Parameter(torch.zeros(1, device=device)) for device in ("cpu", "meta")]
    with pytest.raises(ValueError, match="on one device"):
        gradsan.guard(optim.SGD(weights, fused=True), wait=False)
