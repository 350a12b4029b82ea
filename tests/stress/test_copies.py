"""A guard that is copied or pickled at an odd moment goes on as the original does."""

import pickle

import pytest
import torch
from guard.training import (
    INF,
    NAN,
    assert_same_bits,
    backward,
    both_ways,
    each_way_to_copy,
    guarded,
    network,
    snapshot,
    train_step,
    warnings_in,
)

import gradsan
from gradsan.guarding.supervisor import Supervisor


@each_way_to_copy
def test_report_of_a_step_can_be_copied_and_pickled(duplicate):
    model, optimizer = guarded()
    train_step(model, optimizer, fault="nan")
    last = duplicate(optimizer.last)
    assert (last.step, last.skipped, last.reason, last.bad) == (1, True, "gradient", ["fc.weight"])
    assert last.stats.nan == 1


@each_way_to_copy
def test_copy_made_before_the_step_keeps_the_watched_terms(duplicate):
    model, optimizer = guarded()
    optimizer.watch(kl=NAN)
    model, optimizer = duplicate((model, optimizer))
    train_step(model, optimizer)
    assert (optimizer.last.reason, optimizer.last.bad) == ("loss", ["kl"])


@both_ways
@pytest.mark.parametrize("fault", [None, "input"])
@pytest.mark.parametrize("held_by_model", [False, True])
@each_way_to_copy
def test_copy_made_after_a_forward_pass_returns_to_the_last_good_step(
    duplicate, wait, fault, held_by_model, caplog
):
    model, optimizer = guarded(wait=wait)
    if held_by_model:
        model.optimizer = optimizer
    for index in range(3):
        train_step(model, optimizer, index)
    before = snapshot(model, optimizer)
    backward(model, fault=fault)
    model, optimizer = duplicate((model, optimizer))
    assert not warnings_in(caplog)
    train_step(model, optimizer, fault="nan")
    assert_same_bits(snapshot(model, optimizer), before)


@each_way_to_copy
def test_copy_restores_a_buffer_that_was_rebound_before_it_was_made(duplicate):
    model, optimizer = guarded()
    model.bn.running_mean = torch.full((6,), NAN)
    model, optimizer = duplicate((model, optimizer))
    train_step(model, optimizer, fault="nan")
    assert model.bn.running_mean.tolist() == [0] * 6


@pytest.mark.parametrize("changed", [False, True])
@each_way_to_copy
def test_copy_knows_whether_a_large_buffer_has_changed(duplicate, changed):
    model = network()
    model.register_buffer("table", torch.zeros(2**19, dtype=torch.int32).add_(1).add_(1))
    model, optimizer = guarded(model)
    train_step(model, optimizer)
    if changed:
        model.table.add_(1)
    model, optimizer = duplicate((model, optimizer))
    train_step(model, optimizer)
    assert optimizer._supervisor.buffers.entries[0].record.changes == changed


@both_ways
@each_way_to_copy
def test_copy_has_the_last_report_and_the_history(duplicate, wait):
    model, optimizer = guarded(wait=wait)
    for fault in (None, None, "nan"):
        train_step(model, optimizer, fault=fault)
    model, optimizer = duplicate((model, optimizer))
    assert (optimizer.last.step, optimizer.last.reason, optimizer.last.bad) == (3, "gradient", ["fc.weight"])
    train_step(model, optimizer, fault="nan")
    assert [past.step for past in optimizer.incident.history] == [1, 2, 3, 4]


@both_ways
@each_way_to_copy
def test_copy_excuses_only_the_inf_that_the_original_does(duplicate, wait):
    model = network()
    model.mask = torch.nn.Parameter(torch.tensor([-INF]), requires_grad=False)
    model, optimizer = guarded(model, wait=wait)
    train_step(model, optimizer)
    model.out.bias.data[0] = INF
    model, optimizer = duplicate((model, optimizer))
    with pytest.raises(gradsan.NonFiniteError, match=r"stopped: 1 Inf in out\.bias\. "):
        train_step(model, optimizer)


def test_guard_that_was_pickled_without_its_copies_and_report_still_opens(monkeypatch):
    model, optimizer = guarded(max_norm=0.5)
    train_step(model, optimizer)
    whole = Supervisor.__getstate__
    with monkeypatch.context() as patch:
        patch.setattr(Supervisor, "__getstate__", lambda self: whole(self)[:9])
        data = pickle.dumps((model, optimizer))
    model, loaded = pickle.loads(data)
    assert loaded.guard_state_dict() == optimizer.guard_state_dict()
    before = snapshot(model, loaded)
    train_step(model, loaded, fault="input")
    assert_same_bits(snapshot(model, loaded), before)
