"""Launches and waits, counted on the emulator, and the journal under replays."""

import functools

import pytest
import torch
from torch import nn
from training import NAN, assert_same_bits, backward, guarded, snapshot, train_step, warnings_in

import gradsan
from gradsan.guarding.device_judge import DeviceJudge


def gpt2_in_miniature():
    """GPT-2's 148 tensors. Launches go by their number, and not by their size."""
    block = [(8,), (8,), (8, 24), (24,), (8, 8), (8,), (8,), (8,), (8, 32), (32,), (32, 8), (8,)]
    model = nn.ParameterList(torch.zeros(shape) for shape in [(64, 8), (16, 8), *block * 12, (8,), (8,)])
    for parameter in model:
        parameter.grad = torch.full_like(parameter, 0.01)
    return model


@pytest.mark.parametrize("options", [{}, {"max_norm": 1.0, "skip_norm": "auto", "on_nonfinite": "zero"}])
def test_clean_step_over_148_gradients_takes_three_launches_and_reads_nothing_back(emulator, options):
    model, guard = guarded(gpt2_in_miniature(), wait=False, **options)
    assert len(model) == 148
    for _ in range(3):
        emulator.forget()
        guard.watch(loss=torch.tensor(1.0))
        guard.step()
    assert (emulator.kernels(), emulator.reads) == (["scan", "judge_step", "scale"], 0)


def test_bad_step_is_named_without_reading_anything_back(emulator, caplog):
    model, guard = guarded(wait=False)
    for _ in range(2):  # the first use of each kernel waits for its check
        train_step(model, guard)
    emulator.forget()
    for fault in ("input", None, None, None):
        train_step(model, guard, fault=fault)
    assert "fc.weight" in warnings_in(caplog)[0] and "bn.running_mean" in warnings_in(caplog)[0]
    assert emulator.reads == 0


def test_clean_step_that_waits_reads_each_gradient_once_and_waits_once(emulator):
    model, guard = guarded(max_norm=1e6)
    for _ in range(2):
        guard.zero_grad()
        guard.watch(loss=backward(model))
        emulator.forget()
        guard.step()
    assert guard.last.stats.finite and guard.last.norm > 0
    assert (emulator.kernels(), emulator.reads) == (["scan"] * 2, 1)  # gradients, then buffers


def capture(guard, emulator):
    """Stands in for a CUDA graph: keeps the launches of one step, and returns what runs them again."""
    kept = []
    with pytest.MonkeyPatch.context() as patch, emulator.capture() as graph:
        patch.setattr(DeviceJudge, "is_capturing", lambda self: True)
        patch.setattr(guard.inner, "step", lambda: kept.append(guard.inner.found_inf))
        guard.step()

    def replay():
        graph.replay()
        guard.inner.found_inf = kept[-1]
        guard.inner.step()
        del guard.inner.found_inf

    return replay


def step_in_place(model, step, index, fault=None):
    model.zero_grad(set_to_none=False)
    backward(model, index, fault)
    step()


@pytest.fixture
def replayed(emulator):
    def make(**options):
        model, guard = guarded(wait=False, **options)
        for index in range(2):
            step_in_place(model, guard.step, index)
        return model, guard, functools.partial(step_in_place, model, capture(guard, emulator))

    return make


def test_replays_mixed_with_plain_steps_equal_a_guard_that_waits(replayed, caplog):
    model, guard, replay = replayed(max_norm=0.5)
    waiting_model, waiting = guarded(max_norm=0.5)
    for index, fault in enumerate([None, None, None, "input", None, "nan", None, "inf", None]):
        step_in_place(waiting_model, waiting.step, index, fault)
        if index == 5:
            step_in_place(model, guard.step, index, fault)
        elif index >= 2:
            replay(index, fault)
        if index >= 6:
            assert (guard.last.metrics(), guard.last.bad) == (waiting.last.metrics(), waiting.last.bad)
    assert_same_bits(snapshot(model, guard), snapshot(waiting_model, waiting))
    assert sorted(message.partition("step ")[2].split()[0] for message in warnings_in(caplog)) == list(
        "446688"
    )


def test_bad_step_is_still_named_after_hundreds_of_replays(replayed, caplog):
    _, guard, replay = replayed()
    for index in range(300):
        replay(index, "nan" if index == 3 else None)
    assert not warnings_in(caplog)
    assert (guard.counts.steps, guard.counts.skipped) == (302, 1)
    assert (guard.incident.step, guard.incident.bad) == (6, ["fc.weight"])


def test_replays_that_overrun_the_journal_keep_exact_counts_and_the_stop(replayed, caplog):
    model, guard, replay = replayed(patience=70)
    before = snapshot(model, guard)
    for index in range(150):
        replay(index, "nan" if index < 140 else None)
    with pytest.raises(gradsan.NonFiniteError, match=r"step 72 stopped after 70 bad steps.*fc\.weight"):
        _ = guard.last
    assert guard.counts.skipped == 150 and warnings_in(caplog)[0].startswith("6 bad or repaired steps")
    assert_same_bits(snapshot(model, guard), before)


def test_load_reaches_the_next_replay(replayed):
    model, guard, replay = replayed()
    weights, state = snapshot(model, guard)[0], guard.guard_state_dict()
    replay(2)
    model.load_state_dict(weights)
    guard.load_guard_state_dict(state)
    replay(3, "input")
    assert guard.last.step == 3
    assert_same_bits(model.state_dict(), weights)


def test_broken_weights_are_found_when_a_replay_is_read(replayed):
    model, guard, replay = replayed()
    model.out.bias.data[0] = NAN
    replay(2)
    with pytest.raises(gradsan.NonFiniteError, match=r"1 NaN in out\.bias"):
        _ = guard.counts


def test_capture_of_a_step_that_must_wait_is_refused(emulator):
    model, guard = guarded(wait=False)
    backward(model)
    with pytest.raises(ValueError, match="Take a few good steps"):
        capture(guard, emulator)
