"""Which loss curves rollback takes for a divergence."""

import math
import random

import pytest

from gradsan.guarding.recovery.divergence import Divergence

RATES = {"level": lambda step: 1.0, "rising": lambda step: step + 1.0}


def first_alarm(curve, rate, steps=600, seed=0, noise=0.05):
    detector, chance = Divergence(), random.Random(seed)
    for step in range(steps):
        detector.add(step, curve(step) + chance.gauss(0, noise), RATES[rate](step))
        if detector.has_diverged():
            return step
    return None


def learning(step):
    return 2 * math.exp(-step / 40)


@pytest.mark.parametrize("rate", RATES)
@pytest.mark.parametrize("level", [3, 0, -3])
def test_noise_alone_is_no_divergence(rate, level):
    assert [first_alarm(lambda _: level, rate, seed=seed) for seed in range(10)] == [None] * 10


@pytest.mark.parametrize(("rate", "within"), [("rising", 25), ("level", 60)])
@pytest.mark.parametrize("offset", [0, -100])
def test_loss_that_returns_to_where_it_started_has_diverged(rate, within, offset):
    assert 300 < first_alarm(lambda step: offset + (learning(step) if step < 300 else 2), rate) < 300 + within


def test_jump_that_is_being_learned_away_is_left_to_heal():
    assert (
        first_alarm(lambda step: learning(step) if step < 300 else 4 * learning(step - 300), "level") is None
    )


def test_loss_that_blows_up_from_the_first_step_has_diverged():
    assert first_alarm(lambda step: 1.3 ** min(step, 30), "level") < 100
