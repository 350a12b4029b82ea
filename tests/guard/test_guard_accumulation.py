"""accumulate() takes back a bad micro-batch, and skip() a step whose own code failed."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from training import (
    INF,
    NAN,
    Dial,
    assert_same_bits,
    backward,
    bare_run,
    batch,
    both_ways,
    guarded,
    network,
    snapshot,
    train_step,
    warnings_in,
)

import gradsan

FAULTS = [None, None, None, "input", "nan", "inf", "spike", "loss"]
windows = st.lists(st.lists(st.sampled_from(FAULTS), min_size=1, max_size=4), min_size=1, max_size=6)


def one_pass(model, index, fault=None):
    """Every third pass also trains a parameter that the others leave without a gradient."""
    inputs = batch(index) * (NAN if fault == "input" else 1)
    output = model(inputs) + (model.out.rare if index % 3 == 0 else 0)
    factor = {"nan": NAN, "inf": INF, "spike": 1e25}.get(fault, 1.0)
    output.register_hook(lambda gradient: gradient * factor)
    loss = (output - 1).square().mean()
    loss.backward()
    return loss * (NAN if fault == "loss" else 1)


@both_ways
@pytest.mark.parametrize("set_to_none", [True, False])
@settings(max_examples=30)
@given(script=windows)
def test_result_is_bit_for_bit_that_of_the_run_that_never_saw_the_bad_passes(wait, set_to_none, script):
    model, bare_model = network(), network()
    for each in (model, bare_model):
        each.out.rare = nn.Parameter(torch.ones(2))
    guard = guarded(model, wait=wait, patience=None)[1]
    bare, index, total = torch.optim.AdamW(bare_model.parameters(), 0.01, fused=True), 0, 0
    for window in script:
        model.zero_grad(set_to_none)
        bare_model.zero_grad(set_to_none)
        good = [fault in (None, "loss") for fault in window]
        guard.watch(loss=1.0)
        for fault, is_good in zip(window, good, strict=True):
            index += 1
            guard.watch(loss=one_pass(model, index, fault), other=1.0)
            guard.watch(loss=1.0)
            assert guard.accumulate() == is_good
            if is_good:
                one_pass(bare_model, index)
        guard.step()
        if any(good):
            bare.step()
        total += good.count(False)
        assert (guard.last.skipped, guard.last.dropped, guard.counts.dropped) == (
            not any(good),
            good.count(False),
            total,
        )
        assert_same_bits(snapshot(model, guard), snapshot(bare_model, bare))


def test_incident_of_a_dropped_pass_has_the_figures_of_the_gradients_that_held_it():
    weight = nn.Parameter(torch.zeros(3))
    guard = gradsan.guard(torch.optim.SGD([weight], 0.1))
    for gradient in ([3.0, 4, 0], [-1, -1, NAN]):
        (weight @ torch.tensor(gradient)).backward()
        guard.accumulate()
    guard.step()
    (found,) = guard.incident.gradients
    assert (found.nan, found.max_abs, found.norm) == (1, 3, pytest.approx(13**0.5))


def window(model, guard, faults, scaler=None, watch=False):
    guard.zero_grad()
    for index, fault in enumerate(faults):
        inputs = batch(index) * (NAN if fault == "input" else 1)
        loss = (model(inputs) - 1).square().mean()
        scaled = loss * (fault if isinstance(fault, float) else 1)
        (scaler.scale(scaled) if scaler else scaled).backward()
        guard.watch(loss=loss if watch else None)
        guard.note(batch=10 + index)
        guard.accumulate()
    if scaler:
        scaler.step(guard)
        scaler.update()
    else:
        guard.step()
    return guard.last


def test_warning_says_which_micro_batches_were_lost_and_why(caplog):
    model, guard = guarded()
    window(model, guard, [None, "input", None, "input"], watch=True)
    (warning,) = warnings_in(caplog)
    assert "micro-batches 2 (batch=11), 4 (batch=13) of 4 were dropped" in warning
    assert 'loss term "loss" was NaN' in warning and "bn.running_mean" in warning
    assert (guard.incident.action, guard.incident.notes, guard.last.bad) == ("repaired", {"batch": 11}, [])
    assert "fc.weight" in guard.incident.bad


@pytest.mark.parametrize("scaled", [False, True])
def test_finite_spike_is_judged_by_the_limit_of_a_step(scaled):
    (model, guard), scaler = guarded(), torch.amp.GradScaler("cpu", enabled=scaled)
    for _ in range(12):
        assert window(model, guard, [None, None], scaler).dropped == 0
    assert window(model, guard, [5.0, 1e3, None], scaler).dropped == 1
    assert scaler.get_scale() == (65536 if scaled else 1)


@pytest.mark.parametrize("risen", [[1e4] * 4, [None, None, 1e4, 1e4]])
def test_lasting_rise_is_accepted(risen):
    model, guard = guarded()
    for faults in [[None] * 4] * 12 + [risen] * 40:
        last = window(model, guard, faults)
    assert (last.skipped, last.dropped) == (False, 0)


@pytest.mark.parametrize(
    ("faults", "watch", "scale", "reason", "warns"),
    [
        ([None, 1e38], True, 512, None, False),
        ([None, "input"], False, 512, None, False),
        ([None, "input"], True, 1024, None, True),
        ([1e38, 1e38], False, 512, "overflow", False),
        (["input", "input"], True, 1024, "loss", True),
    ],
)
def test_overflow_lowers_the_scale_and_a_bad_loss_does_not(faults, watch, scale, reason, warns, caplog):
    (model, guard), scaler = guarded(), torch.amp.GradScaler("cpu", 1024.0)
    window(model, guard, [None], scaler)
    assert window(model, guard, faults, scaler, watch).reason == reason
    assert (scaler.get_scale(), bool(warnings_in(caplog))) == (scale, warns)


def test_step_that_is_skipped_after_good_passes_puts_back_the_statistics_of_before_them():
    model, guard = guarded()
    window(model, guard, [None])
    before = snapshot(model, guard)
    guard.zero_grad()
    for index in range(2):
        backward(model, index)
        guard.accumulate()
    guard.skip()
    assert_same_bits(snapshot(model, guard), before)


def test_windows_with_no_good_pass_use_up_patience_and_raise_mode_stops_at_the_first():
    model, guard = guarded(patience=2)
    with pytest.raises(gradsan.NonFiniteError, match=r"step 2.* stopped after 2 bad steps.*fc\.weight"):
        for _ in range(2):
            window(model, guard, ["input", "input"])
    model, guard = guarded(on_nonfinite="raise")
    with pytest.raises(gradsan.NonFiniteError, match=r"micro-batch 2 \(batch=11\) of 2"):
        window(model, guard, [None, "input"])


def test_sparse_gradients_are_taken_back_too():
    model = nn.Embedding(4, 1, sparse=True)
    guard = gradsan.guard(torch.optim.SGD(model.parameters(), 1.0), model)
    before = model.weight.detach().clone()
    for row, factor in [(0, NAN), (1, 2.0), (2, NAN), (1, 3.0)]:
        (model(torch.tensor([row])).sum() * factor).backward()
        guard.accumulate()
    guard.step()
    torch.testing.assert_close((before - model.weight).flatten(), torch.tensor([0.0, 5, 0, 0]))


def test_zero_grad_gives_up_the_passes_so_far():
    dial = Dial()
    dial.weight.grad = torch.ones_like(dial.weight)
    dial.guard.accumulate()
    dial.guard.zero_grad()
    dial.weight.grad = torch.full_like(dial.weight, NAN)
    assert not dial.guard.accumulate() and dial.weight.grad is None


def test_gradients_that_the_model_has_cleared_do_not_come_back():
    model, guard = guarded()
    backward(model)
    guard.accumulate()
    model.zero_grad()
    backward(model, fault="input")
    assert not guard.accumulate() and model.fc.weight.grad is None


def test_zero_mode_keeps_a_pass_that_it_can_repair():
    model, guard = guarded(on_nonfinite="zero")
    for fault in ("nan", None):
        backward(model, fault=fault)
        assert guard.accumulate()
    guard.step()
    assert (guard.last.repaired, guard.last.dropped) == (1, 0)


def test_scale_is_still_known_after_a_skip():
    (model, guard), scaler = guarded(), torch.amp.GradScaler("cpu")
    window(model, guard, [None], scaler)
    guard.skip()
    assert window(model, guard, [None, None], scaler).dropped == 0


def test_load_in_the_middle_of_a_window_is_what_a_skipped_step_returns_to():
    (model, guard), checkpoint = guarded(), bare_run(range(3))[0].state_dict()
    backward(model)
    guard.accumulate()
    model.load_state_dict(checkpoint)
    backward(model)
    guard.skip()
    assert_same_bits(model.state_dict(), checkpoint)


class Normaliser(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        self.mean.lerp_(x.mean(0), 0.1)
        torch.distributions.Normal(x - self.mean, 1.0, validate_args=True)  # raises on NaN
        return x


@both_ways
def test_skip_mends_what_a_forward_pass_spoiled_before_it_raised(wait, caplog):
    model, guard = guarded(nn.Sequential(Normaliser(), network()), wait=wait)
    for index, fault in enumerate([None, None, "input", None]):
        try:
            train_step(model, guard, index, fault)
        except ValueError:
            guard.skip()
            assert (guard.last.reason, guard.last.skipped) == ("caller", True)
    assert_same_bits(model[1].state_dict(), bare_run([0, 1, 3])[0].state_dict())
    assert (guard.counts.steps, guard.counts.skipped) == (4, 1)
    assert (
        "step 3 skipped: the caller's code failed; the buffers held 1 NaN in 0.mean" in warnings_in(caplog)[0]
    )


def test_skip_clears_gradients_counts_towards_patience_and_finds_broken_weights():
    model, guard = guarded(patience=2)
    backward(model)
    guard.skip()
    assert not any(parameter.grad.any() for parameter in model.parameters())
    with pytest.raises(gradsan.NonFiniteError, match="2 bad steps in a row"):
        guard.skip()
    train_step(model, guard)
    model.fc.weight.data[0, 0] = NAN
    with pytest.raises(gradsan.NonFiniteError, match=r"1 NaN in fc\.weight"):
        guard.skip()
