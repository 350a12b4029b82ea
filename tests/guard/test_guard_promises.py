"""A healthy run is untouched, and a bad step leaves no trace."""

import functools
import gc
import random
import sys
import tracemalloc
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import optim
from training import (
    NAN,
    assert_same_bits,
    backward,
    both_ways,
    exact_norm,
    guarded,
    network,
    snapshot,
    train_step,
)

import gradsan

PLAIN = ["Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop"]
PLAIN += ["Rprop", "SGD"]
FUSED = ["Adagrad", "Adam", "AdamW", "SGD"]
ELSEWHERE = {"Optimizer", "LBFGS", "SparseAdam", "Muon"}
KINDS = [(name, flag) for name in PLAIN for flag in ("default", "foreach")] + [(n, "fused") for n in FUSED]

scripts = st.lists(st.sampled_from([None, None, "input", "nan", "inf", "spike", "loss"]), max_size=10)


def make_optimizer(model, name, flag):
    options = {"momentum": 0.9, "weight_decay": 0.1} if name in ("SGD", "RMSprop") else {}
    return getattr(optim, name)(
        model.parameters(), lr=0.01, **options, **{flag: True} if flag != "default" else {}
    )


def assert_script_equals_bare_run(script, make, **options):
    model, bare_model = network(), network()
    guard, bare = gradsan.guard(make(model), model, patience=None, **options), make(bare_model)
    for index, fault in enumerate(script):
        guard.zero_grad()
        loss = backward(model, index, fault)
        guard.watch(loss=loss * NAN if fault == "loss" else loss)
        guard.step()
        if fault is None:
            train_step(bare_model, bare, index)
        assert_same_bits(snapshot(model, guard), snapshot(bare_model, bare))
    assert (guard.counts.steps, guard.counts.skipped) == (len(script), sum(map(bool, script)))


def test_every_optimizer_of_torch_has_a_test():
    offered = {name for name, kind in vars(optim).items() if isinstance(kind, type)}
    assert offered <= {*PLAIN, *ELSEWHERE}


@pytest.mark.parametrize(("name", "flag"), KINDS)
@settings(max_examples=8)
@given(script=scripts)
def test_guarded_run_equals_a_bare_run_that_never_saw_the_bad_batches(name, flag, script):
    assert_script_equals_bare_run(script, functools.partial(make_optimizer, name=name, flag=flag))


@pytest.mark.parametrize("name", FUSED)
@settings(max_examples=20)
@given(script=scripts)
def test_run_without_waiting_equals_a_bare_run_that_never_saw_the_bad_batches(name, script):
    make = functools.partial(make_optimizer, name=name, flag="fused")
    assert_script_equals_bare_run(script, make, wait=False)


@settings(max_examples=8)
@given(script=scripts)
def test_muon_and_adamw_under_one_verdict_equal_a_bare_run(script):
    def make(model):
        matrices, rest = (
            [p for p in model.parameters() if (p.ndim == 2) == wanted] for wanted in (True, False)
        )
        return [optim.Muon(matrices), optim.AdamW(rest)]

    model, bare_model = network(), network()
    guard, bare = gradsan.guard(make(model), model, patience=None), make(bare_model)
    for index, fault in enumerate(script):
        fault = "input" if fault == "loss" else fault
        train_step(model, guard, index, fault)
        if fault is None:
            bare_model.zero_grad()
            backward(bare_model, index)
            for optimizer in bare:
                optimizer.step()
    assert_same_bits(snapshot(model, guard), (bare_model.state_dict(), [each.state_dict() for each in bare]))


@both_ways
def test_random_streams_are_untouched(wait, tmp_path):
    model = network()
    before = torch.get_rng_state(), random.getstate()
    model, guard = guarded(model, wait=wait, incident_dir=tmp_path)
    for fault in (None, "nan", None):
        train_step(model, guard, fault=fault)
    assert guard.counts.skipped == 1
    assert_same_bits((torch.get_rng_state(), random.getstate()), before)


def test_clean_step_writes_no_gradient():
    model, guard = guarded(max_norm=1e6, on_nonfinite="zero")
    backward(model)
    before = [(p.grad.clone(), p.grad._version) for p in model.parameters()]
    guard.step()
    assert_same_bits([(p.grad, p.grad._version) for p in model.parameters()], before)


@both_ways
@pytest.mark.parametrize("fault", ["input", "inf", "spike"])
def test_skipped_step_clears_the_gradients(wait, fault):
    model, guard = guarded(wait=wait)
    train_step(model, guard)
    train_step(model, guard, fault=fault)
    assert not any(p.grad.any() for p in model.parameters())


@pytest.mark.parametrize("options", [{"on_nonfinite": "raise"}, {"patience": 1}])
def test_step_that_raises_leaves_no_trace_and_the_run_can_go_on(options):
    model, guard = guarded(**options)
    train_step(model, guard)
    before = snapshot(model, guard)
    with pytest.raises(gradsan.NonFiniteError, match=r"step 2 stopped.*fc\.weight"):
        train_step(model, guard, fault="input")
    assert_same_bits(snapshot(model, guard), before)
    assert not any(p.grad.any() for p in model.parameters())
    assert (guard.last.skipped, guard.counts.skipped) == (True, 1)
    train_step(model, guard)
    assert not guard.last.skipped


def test_bad_micro_batch_drops_the_whole_accumulated_step():
    model, guard = guarded()
    train_step(model, guard)
    before = snapshot(model, guard)
    guard.zero_grad()
    for index, fault in enumerate([None, "input", None]):
        backward(model, index, fault)
    guard.step()
    assert_same_bits(snapshot(model, guard), before)


@both_ways
def test_clipping_agrees_with_torch(wait):
    model, guard = guarded(max_norm=0.05, wait=wait)
    bare_model = network()
    bare = optim.AdamW(bare_model.parameters(), 0.01, fused=True)
    for index in range(3):
        bare_model.load_state_dict(model.state_dict())
        bare.zero_grad()
        backward(bare_model, index)
        norm = exact_norm(bare_model.parameters())
        torch.nn.utils.clip_grad_norm_(bare_model.parameters(), 0.05)
        train_step(model, guard, index)
        assert guard.last.clipped and guard.last.norm == pytest.approx(norm, rel=1e-6)
        for ours, theirs in zip(model.parameters(), bare_model.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-6, atol=0)
    assert guard.counts.clipped == 3


@both_ways
def test_guard_keeps_no_graph_and_no_gradient_alive(wait):
    model, guard = guarded(wait=wait)
    for fault in (None, None, "nan"):
        inputs = torch.randn(8, 4)
        loss = model(inputs).sum()
        guard.watch(loss=loss)
        guard.note(loss=loss)
        backward(model, fault=fault)
        held = [weakref.ref(tensor) for tensor in (inputs, loss, model.fc.weight.grad)]
        guard.step()
        guard.zero_grad()
        del inputs, loss
        assert [ref() for ref in held] == [None] * 3


@both_ways
def test_dropped_guard_is_freed_at_once_and_unhooks_the_model(wait):
    model, guard = guarded(wait=wait)
    train_step(model, guard)
    gc.disable()
    try:
        runner = weakref.ref(guard._runner)
        del guard
        assert runner() is None
    finally:
        gc.enable()
    assert not model.bn._load_state_dict_post_hooks


@both_ways
def test_memory_does_not_grow_with_the_number_of_steps(wait, caplog, monkeypatch):
    # At its real size the history takes some 36,000 steps to fill.
    monkeypatch.setattr("gradsan.guarding.report.history.EARLIER_STEPS", 32)
    monkeypatch.setattr("gradsan.guarding.report.tensor_history._MOST_SAMPLES", 20)
    caplog.set_level("ERROR", "gradsan")  # pytest keeps every warning
    weight = torch.nn.Parameter(torch.ones(3))
    guard = gradsan.guard(optim.SGD([weight], 0.0, fused=True), skip_norm="auto", wait=wait)

    def run(steps):
        for step in range(steps):
            weight.grad = torch.full((3,), NAN if step % 100 == 50 else 1.0)
            guard.watch(loss=1.0)
            guard.step()
        gc.collect()
        # The interpreter's cache of attribute names holds thousands of strings, and fills slowly.
        getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        settled = run(2000)
        assert run(3000) - settled < 4 * 3000  # under half a pointer a step
    finally:
        tracemalloc.stop()
