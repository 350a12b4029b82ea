"""Broken weights stop the run."""

import pytest
import torch
from training import (
    INF,
    NAN,
    assert_same_bits,
    both_ways,
    guarded,
    network,
    snapshot,
    train_step,
    warnings_in,
)

import gradsan


def step_with_good_gradients(model, guard):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter) if parameter.requires_grad else None
    guard.step()


@pytest.mark.parametrize("bad", [NAN, INF])
def test_weight_broken_before_the_first_step_is_not_blamed_on_the_update(bad):
    model, guard = guarded()
    model.out.bias.data[0] = bad
    before = model.fc.weight.clone()
    for step in (1, 2):
        with pytest.raises(gradsan.NonFiniteError, match=rf"step {step} stopped: 1 \w+ in out\.bias") as stop:
            step_with_good_gradients(model, guard)
        assert "update" not in str(stop.value) and stop.value.incident.reason == "weights"
    assert torch.equal(model.fc.weight, before)


def test_weights_are_checked_at_the_interval():
    model, guard = guarded(check_weights_every=5)
    with pytest.raises(gradsan.NonFiniteError, match=r"step 10 stopped.*out\.bias.*last 5 updates"):
        for step in range(1, 20):
            step_with_good_gradients(model, guard)
            if step == 6:
                model.out.bias.data[0] = NAN


def test_bad_step_finds_the_broken_weight_behind_it_at_once():
    model, guard = guarded(check_weights_every=None)
    train_step(model, guard)
    guard.param_groups[0]["weight_decay"] = NAN
    train_step(model, guard)
    with pytest.raises(
        gradsan.NonFiniteError, match=r"step 3 stopped.*fc\.weight.*made them.*weight_decay is NaN"
    ):
        train_step(model, guard)


@both_ways
@pytest.mark.parametrize("rate", [NAN, INF, torch.tensor(NAN)])
def test_learning_rate_that_is_not_finite_raises_before_the_update(wait, rate):
    model, guard = guarded(wait=wait)
    for _ in range(2):
        train_step(model, guard)
    before = snapshot(model, guard)[0]
    guard.param_groups[0]["lr"] = rate
    with pytest.raises(
        gradsan.NonFiniteError, match=r"step 3 stopped: the learning rate of param_groups\[0\]"
    ):
        train_step(model, guard)
    assert_same_bits(model.state_dict(), before)


def test_zero_over_zero_in_the_update_is_not_blamed_on_the_learning_rate():
    class Normalised(torch.optim.SGD):
        def step(self):
            weight.data -= weight.grad / weight.grad.abs()

    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad = torch.tensor([0.0, 1.0])
    with pytest.raises(gradsan.NonFiniteError, match="0 / 0") as stop:
        gradsan.guard(Normalised([weight])).step()
    assert "learning rate" not in str(stop.value)


@both_ways
def test_frozen_weight_whose_bits_spell_nan_is_no_fault_and_is_named_when_steps_go_bad(wait):
    model = network()
    model.out.packed = torch.nn.Parameter(torch.tensor([NAN, INF]).bfloat16(), requires_grad=False)
    model, guard = guarded(model, wait=wait, check_weights_every=2)
    model.load_state_dict(model.state_dict())
    for index in range(5):
        train_step(model, guard, index)
    assert guard.counts.skipped == 0
    with pytest.raises(gradsan.NonFiniteError, match=r"10 bad steps.*1 NaN and 1 Inf in out\.packed since"):
        for _ in range(12):
            train_step(model, guard, fault="nan")


def test_frozen_weight_that_breaks_by_itself_stops_the_run():
    model = network()
    model.fc.requires_grad_(False)
    model, guard = guarded(model)
    train_step(model, guard)
    model.fc.bias.data[0] = NAN
    with pytest.raises(gradsan.NonFiniteError, match=r"step 2 stopped: 1 NaN in fc\.bias"):
        train_step(model, guard)


@both_ways
def test_saving_warns_of_broken_state(wait, caplog):
    model, guard = guarded(wait=wait)
    for _ in range(2):
        train_step(model, guard)
    guard.state[model.out.bias]["exp_avg_sq"][0] = INF
    guard.state_dict()
    assert "being saved holds 1 Inf in out.bias.exp_avg_sq" in warnings_in(caplog)[0]


def test_broken_frozen_weight_is_named():
    model = network()
    guard = gradsan.guard(torch.optim.SGD(model.out.parameters(), 0.1), model)
    train_step(model, guard)
    model.fc.weight.data[0, 0] = NAN
    with pytest.raises(gradsan.NonFiniteError, match=r"1 NaN in fc\.weight\. This optimizer did not"):
        train_step(model, guard)


def test_state_that_overflows_is_named():
    model, guard = guarded(skip_norm=INF)
    with pytest.raises(gradsan.NonFiniteError, match=r"Inf in fc\.weight\.exp_avg_sq.*max_norm"):
        train_step(model, guard, fault="spike")


@both_ways
@pytest.mark.parametrize("part", ["model", "state"])
def test_first_step_after_a_load_checks_the_checkpoint(wait, part):
    model, guard = guarded(wait=wait)
    for _ in range(3):
        train_step(model, guard)
    weights, state = snapshot(model, guard)
    if part == "model":
        weights["out.bias"][0] = NAN
        model.load_state_dict(weights)
    else:
        state["state"][0]["exp_avg"][0, 0] = NAN
        guard.load_state_dict(state_dict=state)
    with pytest.raises(
        gradsan.NonFiniteError, match=r"step 4 stopped: 1 NaN in (out\.bias|fc\.weight\.exp_avg)"
    ):
        step_with_good_gradients(model, guard)


@both_ways
@pytest.mark.parametrize("loaded", [False, True])
def test_inf_that_a_weight_held_when_wrapped_or_loaded_is_no_fault_but_more_is(wait, loaded):
    model = network()
    mask = torch.tensor([-INF, 0.0])
    if not loaded:
        model.out.bias.data.copy_(mask)
    model, guard = guarded(model, check_weights_every=1, wait=wait)
    if loaded:
        model.load_state_dict({"out.bias": mask}, strict=False)
    for _ in range(5):
        step_with_good_gradients(model, guard)
    assert guard.counts.skipped == 0
    model.out.bias.data[1] = -INF
    with pytest.raises(gradsan.NonFiniteError, match=r"2 Inf in out\.bias"):
        for _ in range(5):
            step_with_good_gradients(model, guard)


def test_state_that_copies_a_mask_is_no_fault():
    model = network()
    model.out.bias.data[0] = -INF
    guard = gradsan.guard(torch.optim.ASGD(model.parameters()), model)
    step_with_good_gradients(model, guard)
    average = guard.state[model.out.bias]["ax"]
    assert average[0] == -INF
    guard.state[model.fc.bias]["ax"][0] = -INF
    with pytest.raises(gradsan.NonFiniteError, match=r"stopped: 1 Inf in fc\.bias\.ax\. "):
        train_step(model, guard)


def test_mask_does_not_excuse_state_that_overflows_beside_it():
    model = network()
    model.out.bias.data[0] = INF
    model, guard = guarded(model, skip_norm=INF)
    model.out.bias.grad = torch.tensor([0.0, 1e25])
    with pytest.raises(gradsan.NonFiniteError, match=r"1 Inf in out\.bias\.exp_avg_sq"):
        guard.step()


@both_ways
def test_inf_in_state_that_belongs_to_no_weight_is_no_fault(wait):
    model, guard = guarded(network(), check_weights_every=1, wait=wait)
    guard.state["best loss"] = torch.tensor(INF)
    for _ in range(4):
        step_with_good_gradients(model, guard)
    assert (guard.counts.steps, guard.counts.skipped) == (4, 0)


def test_broken_state_that_belongs_to_no_weight_stops_the_run():
    model, guard = guarded(network(), check_weights_every=1)
    guard.state["shared"] = {"distance": torch.ones(2)}
    step_with_good_gradients(model, guard)
    guard.state["shared"]["distance"][1] = NAN
    with pytest.raises(gradsan.NonFiniteError, match=r"1 NaN in state\[shared\]\.distance"):
        step_with_good_gradients(model, guard)
