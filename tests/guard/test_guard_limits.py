"""Spikes, learned limits, and when a run stops."""

import json
import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from training import INF, NAN, Dial, warnings_in

import gradsan


def noisy(steps, level=1.0, deviation=0.3, seed=0):
    generator = random.Random(seed)
    return [level * generator.lognormvariate(0, deviation) for _ in range(steps)]


def skips(reports):
    return [report.skipped for report in reports]


@pytest.mark.parametrize(
    ("options", "norms", "expected"),
    [
        ({"dtype": torch.float32}, [1e19], [False]),
        ({"dtype": torch.float32}, [2.0**64], [True]),
        ({}, [2.0**511], [False]),
        ({}, [2.0**512], [True]),
        ({}, [0, 1e9], [False, False]),
        ({}, [1e-6, 3.1e-4, 2.9e-4], [False, True, False]),
        ({}, [1] * 10 + [31, 29], [False] * 10 + [True, False]),
        ({}, [50] + [1] * 199 + [1400], [False] * 201),
        ({}, [50] + [1] * 230 + [31], [False] * 231 + [True]),
        ({}, [50] * 3 + [1] * 230 + [151, 149], [False] * 233 + [True, False]),
        ({}, [1] + [0] * 500 + [1], [False] * 502),
        ({"skip_norm": INF}, [1, 1e30], [False, False]),
        ({"max_norm": 1.0}, [1, 1e30], [False, False]),
        ({"skip_norm": 5}, [6, 5, 1e-3], [True, False, False]),
        ({"skip_norm": 1e40}, [1, 1e30, 1e41], [False, False, True]),
        ({"max_norm": 1, "skip_norm": 5}, [4, 6], [False, True]),
        ({"skip_norm": "auto"}, [1, 1e2, 1e8], [False, False, True]),
        ({"max_norm": "auto"}, [1, 1e5, 1e30], [False, True, True]),
        ({"max_norm": "auto"}, [1] * 50 + [1e30], [False] * 51),
        ({"on_nonfinite": "zero"}, [1, 1e5], [False, True]),
    ],
)
def test_what_counts_as_a_spike(options, norms, expected):
    reports = Dial(**options).run(norms)
    assert skips(reports) == expected
    assert [report.reason for report in reports] == ["spike" if skipped else None for skipped in expected]


def first_stop(script, patience):
    """The promise, step by step."""
    for step in range(1, len(script) + 1):
        in_a_row = step >= patience and all(script[step - patience : step])
        if in_a_row or sum(script[:step][-10 * patience :]) > 5 * patience:
            return step
    return None


def stop_of(script, **options):
    dial = Dial(**options)
    try:
        dial.run(NAN if bad else 1.0 for bad in script)
    except gradsan.NonFiniteError as error:
        return error.incident.step
    return None


@settings(max_examples=60)
@given(
    patience=st.integers(1, 4), runs=st.lists(st.tuples(st.integers(1, 3), st.integers(0, 3)), max_size=25)
)
def test_run_stops_at_patience_in_a_row_or_over_half_of_the_window(patience, runs):
    script = [bad for good, faults in runs for bad in [False] * good + [True] * faults]
    assert stop_of(script, patience=patience) == first_stop(script, patience)


def test_exactly_half_bad_goes_on_and_more_stops():
    assert stop_of([True, False] * 40, patience=3) is None
    with pytest.raises(gradsan.NonFiniteError, match="step 23 stopped after over half of the last 30 steps"):
        Dial(patience=3).run([NAN, NAN, 1] * 10)


def test_long_patience_stops_a_mostly_bad_run_only_a_few_steps_late():
    script = [True, True, True, False] * 200
    assert 0 <= stop_of(script, patience=110) - first_stop(script, 110) <= 4


@pytest.mark.parametrize("patience", [None, 10**30])
def test_endless_patience_never_stops(patience):
    assert stop_of([True] * 120, patience=patience) is None


def test_zero_mode_counts_a_step_as_bad_only_if_nothing_is_left_or_a_term_is_bad():
    weight = torch.nn.Parameter(torch.zeros(2))
    guard = gradsan.guard(torch.optim.SGD([weight], 0.1), on_nonfinite="zero", patience=3)
    script = [([NAN, 1], 0, None)] * 5 + [
        ([NAN, 0], 0, "gradient"),
        ([INF, 1], NAN, "loss"),
        ([0, 0], 0, None),
    ]
    for gradient, term, reason in script:
        weight.grad = torch.tensor(gradient, dtype=torch.float32)
        guard.watch(term=term)
        guard.step()
        assert guard.last.reason == reason
    assert (guard.counts.repaired, guard.counts.skipped) == (5, 2)
    assert weight.tolist() == pytest.approx([0, -0.5])


@pytest.mark.parametrize("level", [1e-12, 1.0, 1e9])
def test_learned_limit_catches_spikes_and_passes_noise_at_any_scale(level):
    norms = noisy(400, level)
    spiked = [step >= 50 and step % 10 == 0 for step in range(400)]
    reports = Dial(skip_norm="auto").run(
        n * (100 if spike else 1) for n, spike in zip(norms, spiked, strict=True)
    )
    assert skips(reports) == spiked


@pytest.mark.parametrize("decades", [-8, 8])
def test_learned_limit_follows_a_drift_of_orders_of_magnitude(decades):
    dial = Dial(skip_norm="auto")
    norms = [norm * 10 ** (decades * step / 600) for step, norm in enumerate(noisy(600))]
    assert not any(skips(dial.run(norms)))
    assert dial.step(100 * 10.0**decades).skipped


@pytest.mark.parametrize("patience", [2, 3, 10, 100, None])
@pytest.mark.parametrize("rise", [30, 1e3, 1e6])
@pytest.mark.parametrize("limit", ["auto", None])
def test_lasting_change_of_level_is_accepted_before_patience_runs_out(patience, rise, limit, caplog):
    rise *= 1 if limit else 5
    dial = Dial(skip_norm=limit, patience=patience)
    dial.run(noisy(60))
    after = skips(dial.run(noisy(60, rise, seed=1)))
    assert after[0] and not any(after[7:])
    assert dial.step(100 * rise).skipped
    assert sum("taken as its new level. The spike limit rose" in text for text in warnings_in(caplog)) == 1


def test_large_gradients_that_are_a_regular_part_of_the_run_are_accepted():
    dial = Dial()
    dial.run(noisy(60))
    assert sum(skips(dial.run([1e3, 1e3, 1] * 100))) < 10


def test_spikes_that_keep_coming_are_clipped_to_the_size_of_other_steps_and_never_become_the_level(caplog):
    dial = Dial()
    dial.run([2.0] * 60)
    spikes = []
    for _ in range(50):
        dial.run([1, 2] * 5)
        spikes.append((dial.step(1e3).skipped, dial.weight.grad.item()))
    assert spikes[:12] == [(True, 0)] * 12 and spikes[20:] == [(False, 2)] * 30
    assert "was clipped to 2. The step was taken." in warnings_in(caplog)[-1]


def test_second_task_with_far_larger_gradients_at_every_eighth_step_is_learned():
    torch.manual_seed(0)
    weights = torch.nn.Parameter(torch.zeros(2))
    guard = gradsan.guard(torch.optim.Adam([weights], 0.02))
    for step in range(1, 1201):
        guard.zero_grad()
        (1e4 * (weights[1] - 1) ** 2 if step % 8 == 0 else (weights[0] - torch.randn(())) ** 2).backward()
        guard.step()
    assert weights[1].item() == pytest.approx(1, abs=0.02) and guard.counts.skipped < 20


def test_stop_for_spikes_does_not_send_the_user_to_find_origin():
    with pytest.raises(gradsan.NonFiniteError, match="All values are finite") as stop:
        Dial(skip_norm=1.0).run([5] * 10)
    assert "find_origin" not in str(stop.value)


@pytest.mark.parametrize("healthy_steps", [1, 5, 31])
def test_learned_clip_is_in_force_from_the_second_step(healthy_steps):
    dial = Dial(max_norm="auto")
    assert not any(report.clipped for report in dial.run(noisy(healthy_steps)))
    assert dial.step(25).clipped and dial.weight.grad.item() < 12


def test_short_burst_is_skipped_whole_and_moves_nothing():
    dial = Dial(skip_norm="auto")
    dial.run(noisy(60))
    before = dial.guard.guard_state_dict()["norms"]
    assert all(skips(dial.run([100] * 6)))
    assert dial.guard.guard_state_dict()["norms"] == before


@pytest.mark.parametrize("norms", [[1e30] * 10, [100.0**power for power in range(1, 11)]])
def test_explosion_is_never_taken_for_a_new_level(norms):
    dial = Dial(torch.float32, skip_norm="auto")
    dial.run(noisy(60))
    with pytest.raises(gradsan.NonFiniteError, match="10 bad steps in a row"):
        dial.run(norms)


@pytest.mark.parametrize("option", ["max_norm", "skip_norm"])
def test_outliers_barely_move_a_learned_limit(option):
    def limit(norms):
        return Dial(**{option: "auto"}).run([*norms, 1.0])[-1].metrics()[f"gradsan/{option}"]

    clean = noisy(45, deviation=0.1)
    dirty = [900.0, *clean[:20], NAN, 5e3, *clean[20:], 1e27, INF]
    assert limit(dirty) == pytest.approx(limit(clean), rel=0.1)


def test_zero_norms_teach_nothing():
    dial = Dial(skip_norm="auto", max_norm="auto")
    reports = dial.run([0.0] * 60 + noisy(50, deviation=0.05) + [0.0] * 100 + [1.0])
    assert not any(report.skipped or report.clipped for report in reports)
    assert dial.step(100).skipped


@pytest.mark.parametrize("level", [1e-12, 1.0])
def test_learned_clip_spares_most_steps_and_cuts_a_spike_to_the_usual_size(level):
    dial = Dial(max_norm="auto")
    dial.run(noisy(300, level))
    assert dial.guard.counts.clipped < 15
    assert dial.step(1e3 * level).clipped
    assert level < dial.weight.grad.item() < 5 * level


@settings(max_examples=10)
@given(seed=st.integers(0, 99), cut=st.integers(0, 120), wait=st.booleans())
def test_run_resumes_exactly_from_its_state_as_json(seed, cut, wait):
    generator = random.Random(seed)
    norms = [norm * generator.choice([1] * 12 + [0, NAN, 100]) for norm in noisy(120, seed=seed)]
    norms[70:] = [norm * 500 for norm in norms[70:]]
    options = {"skip_norm": "auto", "max_norm": "auto", "wait": wait}
    whole, first, second = Dial(**options), Dial(**options), Dial(**options)
    expected = [report.metrics() for report in whole.run(norms)]
    first.run(norms[:cut])
    second.guard.load_guard_state_dict(
        json.loads(json.dumps(first.guard.guard_state_dict(), allow_nan=False))
    )
    assert [report.metrics() for report in second.run(norms[cut:])] == expected[cut:]
    assert second.guard.guard_state_dict() == whole.guard.guard_state_dict()


VERSION_1 = {
    "version": 1,
    "counts": {"steps": 40, "skipped": 2, "clipped": 0, "repaired": 0, "overflows": 1},
    "bad_streak": 2,
    "overflow_streak": 0,
    "spike_streak": 0,
    "highest_norm": 2.0,
    "last_spike": 0.0,
    "norms": [2.0] * 32,
    "bad_steps": [40, 39],
}


def test_state_of_format_version_1_loads():
    dial = Dial(skip_norm="auto", patience=3)
    dial.guard.load_guard_state_dict(VERSION_1)
    state = dial.guard.guard_state_dict()
    for kept in ("bad_streak", "overflow_streak", "last_spike", "norms", "bad_steps"):
        assert state[kept] == VERSION_1[kept]
    assert VERSION_1["counts"].items() <= state["counts"].items() and state["highest_norms"][0] == 2
    with pytest.raises(gradsan.NonFiniteError, match=r"step 41 stopped after 3 bad steps.*spike"):
        dial.step(200)


@pytest.mark.parametrize(
    "state",
    [
        None,
        {"state": {}, "param_groups": []},
        {**VERSION_1, "version": 3},
        {**VERSION_1, "norms": [math.nan]},
        {**VERSION_1, "bad_streak": -1},
        {**VERSION_1, "counts": "many"},
        {key: value for key, value in VERSION_1.items() if key != "bad_steps"},
    ],
)
def test_foreign_or_damaged_state_is_refused_and_changes_nothing(state):
    dial = Dial()
    dial.run([1, NAN])
    before = dial.guard.guard_state_dict()
    with pytest.raises(ValueError, match="guard's state"):
        dial.guard.load_guard_state_dict(state)
    assert dial.guard.guard_state_dict() == before
