"""A guard that is copied or pickled at an odd moment goes on as the original does."""

import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from guard.training import (
    INF,
    NAN,
    assert_same_bits,
    backward,
    bare_run,
    both_ways,
    each_way_to_copy,
    guarded,
    network,
    snapshot,
    train_step,
    warnings_in,
)

import gradsan

STORED = Path(__file__).parents[1] / "stored"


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


@each_way_to_copy
def test_copy_mends_a_large_buffer_from_the_values_of_before_it_was_made(duplicate):
    model = network()
    model.register_buffer("table", torch.ones(2**19))
    model, optimizer = guarded(model)
    model.table[:2] = torch.tensor([NAN, 2])
    model, optimizer = duplicate((model, optimizer))
    train_step(model, optimizer, fault="nan")
    assert model.table[:3].tolist() == [1, 2, 1]


@each_way_to_copy
def test_copy_of_a_guard_without_a_model_finds_the_copied_one(duplicate):
    model = network()
    optimizer = gradsan.guard(torch.optim.SGD(model.parameters(), 0.1))
    optimizer, model = duplicate((optimizer, model))
    train_step(model, optimizer)
    before = snapshot(model, optimizer)
    train_step(model, optimizer, fault="input")
    assert_same_bits(snapshot(model, optimizer), before)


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


def test_pickle_names_only_the_public_class():
    model, optimizer = guarded()
    train_step(model, optimizer, fault="input")
    named = [str(argument) for _, argument, _ in pickletools.genops(pickle.dumps(optimizer, protocol=2))]
    assert [name for name in named if name.startswith("gradsan") and " " in name] == ["gradsan Guard"]


@pytest.mark.parametrize("kind", ["waiting", "not waiting", "joint"])
def test_guard_that_release_0_2_0_pickled_in_the_middle_of_a_bad_step_goes_on(kind):
    """Each has had two good steps and a bad one, and then a NaN batch, a NaN term and a note."""
    model, optimizer = torch.load(STORED / "guards-0.2.0.pt", weights_only=False)[kind]
    last, incident = optimizer.last, optimizer.incident
    assert (last.step, last.reason, last.bad, last.stats.nan) == (3, "gradient", ["fc.weight"], 1)
    assert last.metrics()["gradsan/skip_norm"] == 100 and last.stats.norm == pytest.approx(last.norm)
    assert (incident.step, incident.options["patience"], optimizer.counts.skipped) == (3, 7, 1)
    assert isinstance(optimizer.inner, list) == (kind == "joint")

    optimizer.step()
    incident = optimizer.incident
    assert (incident.reason, incident.notes, "kl" in incident.bad) == ("loss", {"batch": 3}, True)
    assert [(past.step, past.skipped) for past in incident.history] == [(n, n > 2) for n in (1, 2, 3, 4)]
    train_step(model, optimizer, 4)
    expected = bare_run([0, 1, 4])[0].state_dict() | {"out.mask": torch.tensor([-INF, 0])}
    # Another CPU may have rounded the stored steps otherwise. The bias before BatchNorm sees only that noise.
    for name in expected.keys() - {"fc.bias", "bn.running_mean"}:
        torch.testing.assert_close(model.state_dict()[name], expected[name], rtol=1e-3, atol=1e-4)
