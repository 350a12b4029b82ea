"""A run that has stopped learning is told so, once, and a healthy one is told nothing."""

import copy
import math
import random

import pytest
import torch
from training import Dial, both_ways, guarded, network, train_step, warnings_in

import gradsan


def told(dial, caplog):
    _ = dial.guard.last  # with wait=False, this brings the reports up to date
    return warnings_in(caplog)


@both_ways
def test_ten_steps_of_zero_gradients_get_one_warning_each_time(wait, caplog):
    dial = Dial(wait=wait)
    dial.run([1] + [0] * 9 + [1] + [0] * 50 + [1] + [0] * 10)
    assert [text.split(":")[0] for text in told(dial, caplog)] == ["step 21", "step 72"]
    assert "zero or missing for 10 steps" in warnings_in(caplog)[0]


def test_gradients_that_fade_to_zero_have_converged(caplog):
    Dial().run([0.5**step for step in range(30)] + [0] * 20)
    assert not warnings_in(caplog)


@pytest.mark.parametrize(
    ("options", "first", "warns"), [({}, 1e4, True), ({}, 20, False), ({"max_norm": 5}, 1e4, False)]
)
def test_first_step_far_above_all_that_follow_gets_a_warning(options, first, warns, caplog):
    Dial(**options).run([0, first] + [1] * 50)
    assert ["first step had a gradient norm of 1e+04" in text for text in warnings_in(caplog)] == [
        True
    ] * warns


def test_first_step_of_a_resumed_run_is_no_first_step(caplog):
    before, resumed = Dial(), Dial()
    before.run([1e4] * 5)
    resumed.guard.load_guard_state_dict(before.guard.guard_state_dict())
    resumed.run([1e4] + [1] * 20)
    assert not warnings_in(caplog)


def test_learned_clip_that_rises_fortyfold_gets_one_warning(caplog):
    Dial(max_norm="auto").run([1] * 100 + [40] * 100)
    (warning,) = warnings_in(caplog)
    assert "learned max_norm has just risen" in warning


@both_ways
def test_negative_learning_rate_gets_one_warning_while_it_lasts(wait, caplog):
    dial = Dial(wait=wait)
    for rate in [0.1, -0.1, -0.2, -0.3, 0.1, 0.1, -0.4]:
        dial.guard.param_groups[0]["lr"] = rate
        dial.step(1)
    assert [text.partition("(")[2][:7] for text in told(dial, caplog)] == ["lr=-0.1", "lr=-0.4"]


def watch_losses(curve, offset, wait=True, noise=0.1):
    dial, generator = Dial(wait=wait), random.Random(0)
    for step in range(1, 601):
        dial.guard.param_groups[0]["lr"] = step / 1000
        dial.guard.watch(nll=offset + curve(step) * generator.lognormvariate(0, noise))
        dial.step(1)
    return dial


def falling(step):
    return 0.2 + 2 * math.exp(-step / 50)


@both_ways
@pytest.mark.parametrize("offset", [0, -10])
def test_loss_that_climbs_and_stays_is_told_once_with_the_step_and_rate_where_it_began(wait, offset, caplog):
    (warning,) = told(watch_losses(lambda step: falling(step) if step < 310 else 2.3, offset, wait), caplog)
    assert 'loss term "nll" has climbed' in warning and "at step 310, at a learning rate of 0.31." in warning


def test_loss_that_climbs_from_the_first_step_is_told(caplog):
    assert len(told(watch_losses(lambda step: min(2.0 * step, 90), 0), caplog)) == 1


@pytest.mark.parametrize("noise", [0.05, 1.0])
@pytest.mark.parametrize(
    "curve",
    [falling, lambda step: 1, lambda step: falling(step) * (50 if 300 < step < 312 else 1)],
    ids=["falling", "flat", "spike that heals"],
)
def test_healthy_loss_is_told_nothing(curve, noise, caplog):
    assert not told(watch_losses(curve, 0, noise=noise), caplog)


@pytest.mark.parametrize("damaged", [False, True])
def test_second_moment_that_was_loaded_as_zero_gets_a_warning(damaged, caplog):
    model, guard = guarded()
    train_step(model, guard)
    state = copy.deepcopy(guard.state_dict())
    for moment in ("exp_avg_sq",) if damaged else ("exp_avg_sq", "exp_avg"):
        state["state"][0][moment][0] = 0
    guard.load_state_dict(state)
    for _ in range(3):
        train_step(model, guard)
    assert ["exp_avg_sq) of zero" in text and "fc.weight" in text for text in warnings_in(caplog)] == [
        True
    ] * damaged


def test_optimizer_that_is_stepped_past_a_guard_that_never_is_gets_one_warning(caplog):
    model = network()
    inner = torch.optim.SGD(model.parameters(), 0.1)
    gradsan.guard(inner, model)  # and thrown away
    for _ in range(3):
        train_step(model, inner)
    (warning,) = warnings_in(caplog)
    assert "SGD was stepped, but never its guard" in warning


def test_optimizer_may_be_stepped_once_any_guard_of_it_has_been(caplog):
    model, unused = guarded()
    guard = gradsan.guard(unused.inner, model)
    for optimizer in (guard, guard.inner, guard):
        train_step(model, optimizer)
    assert not warnings_in(caplog)
