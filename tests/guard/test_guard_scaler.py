"""The guard under torch.amp.GradScaler."""

import pytest
import torch
from training import NAN, assert_same_bits, batch, both_ways, guarded, network, snapshot, warnings_in

import gradsan

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def scaled_step(model, optimizer, scaler, index=0, unscale=False, blow_up=1.0, poison=False):
    optimizer.zero_grad()
    inputs = batch(index, model.fc.weight.device) * (NAN if poison else 1)
    scaler.scale(model(inputs).square().mean() * blow_up).backward()
    if unscale:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize(("fused", "wait"), [(False, True), (True, True), (True, False)])
def test_scaled_run_equals_the_bare_one_buffers_included(device, unscale, fused, wait):
    model, bare_model = network(device=device), network(device=device)
    inner, bare = (torch.optim.AdamW(each.parameters(), fused=fused) for each in (model, bare_model))
    guard = gradsan.guard(inner, model, wait=wait)
    scaler, bare_scaler = (torch.amp.GradScaler(device, growth_interval=2) for _ in range(2))
    for index, blow_up in enumerate([1, 1, 1e38, 1, 1, 1, 1e38, 1]):
        scaled_step(model, guard, scaler, index, unscale, blow_up)
        scaled_step(bare_model, bare, bare_scaler, index, unscale, blow_up)
    assert_same_bits(snapshot(model, guard), snapshot(bare_model, bare))
    assert scaler.get_scale() == bare_scaler.get_scale()
    assert (guard.counts.overflows, guard.counts.skipped) == (2, 0)


@both_ways
@pytest.mark.parametrize("unscale", [False, True])
def test_norm_and_limits_are_those_of_the_unscaled_gradients(wait, unscale):
    options = {"max_norm": 0.1, "skip_norm": 100, "wait": wait}
    (model, guard), (plain_model, plain) = guarded(**options), guarded(**options)
    scaler, no_scaler = torch.amp.GradScaler("cpu"), torch.amp.GradScaler("cpu", enabled=False)
    for index, blow_up in enumerate([1, 1, 1e4]):
        scaled_step(model, guard, scaler, index, unscale, blow_up)
        scaled_step(plain_model, plain, no_scaler, index, blow_up=blow_up)
        assert guard.last.metrics() == plain.last.metrics()
    assert (guard.counts.clipped, guard.last.reason) == (2, "spike")
    assert guard.incident.gradients[0].norm == pytest.approx(plain.incident.gradients[0].norm)
    assert_same_bits(snapshot(model, guard), snapshot(plain_model, plain))


@both_ways
@pytest.mark.parametrize("mode", ["skip", "zero", "raise"])
def test_overflows_are_routine_in_every_mode_until_the_fiftieth(wait, mode, caplog):
    model, guard = guarded(on_nonfinite=mode, patience=2, wait=wait)
    scaler = torch.amp.GradScaler("cpu")
    scaled_step(model, guard, scaler)
    before = snapshot(model, guard)
    for _ in range(49):
        scaled_step(model, guard, scaler, poison=True)
    assert (guard.last.reason, guard.last.skipped, guard.last.repaired) == ("overflow", True, 0)
    assert (guard.counts.overflows, guard.counts.skipped, guard.counts.repaired) == (49, 0, 0)
    assert not warnings_in(caplog) and guard.incident is None
    with pytest.raises(gradsan.NonFiniteError, match="step 51 stopped after 50 GradScaler overflows"):
        for _ in range(2):
            scaled_step(model, guard, scaler, poison=True)
    assert_same_bits(snapshot(model, guard), before)
    assert not any(hasattr(o, name) for o in (guard, guard.inner) for name in ("grad_scale", "found_inf"))


def test_nan_loss_is_no_overflow():
    model, guard = guarded()
    guard.watch(loss=NAN)
    scaled_step(model, guard, torch.amp.GradScaler("cpu"), poison=True)
    assert (guard.last.reason, guard.counts.skipped, guard.counts.overflows) == ("loss", 1, 0)


def test_float16_gradients_are_still_refused():
    model = torch.nn.Linear(1, 1).half()
    guard, scaler = gradsan.guard(torch.optim.SGD(model.parameters())), torch.amp.GradScaler("cpu", 2.0)
    scaler.scale(model(torch.ones(1).half()).sum()).backward()
    with pytest.raises(ValueError, match="unscale FP16"):
        scaler.step(guard)
    assert guard.counts.steps == 0 and not hasattr(guard, "grad_scale")


def test_scale_that_has_collapsed_stops_the_run():
    model, guard = guarded()
    scaler = torch.amp.GradScaler("cpu", 2.0**-127)
    with pytest.raises(gradsan.NonFiniteError, match="GradScaler overflows"):
        for _ in range(100):
            scaled_step(model, guard, scaler)
    assert all(weight.isfinite().all() for weight in model.parameters())


@both_ways
@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("values", [[NAN], [1.0, NAN]])
def test_scale_stays_when_the_loss_was_not_finite(wait, unscale, values):
    (model, guard), scaler = guarded(wait=wait), torch.amp.GradScaler("cpu", 1024.0)
    for poison in [False, True] * 5:
        for value in values if poison else [1.0]:
            guard.watch(loss=value)
        scaled_step(model, guard, scaler, unscale=unscale, poison=poison)
    assert (scaler.get_scale(), guard.counts.skipped) == (1024, 5)


@both_ways
@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("size", [1.0, 1e-4])
def test_unwatched_bad_batches_do_not_drive_the_scale_down_until_gradients_vanish(
    wait, unscale, size, caplog
):
    (model, guard), scaler = guarded(wait=wait), torch.amp.GradScaler("cpu")
    for poison in [False, False, True] * 30 + [False]:
        scaled_step(model, guard, scaler, unscale=unscale, blow_up=size, poison=poison)
    assert scaler.get_scale() >= 1 and scaler.get_scale() * size >= 0.25
    assert guard.counts.overflows == 30 and "suspect the batch" in warnings_in(caplog)[0]


@pytest.mark.parametrize("loss", [None, [1.0, NAN]], ids=["unwatched", "masked samples"])
def test_scale_still_comes_down_as_far_as_the_gradients_need(loss):
    weight = torch.nn.Parameter(torch.ones(1))
    guard, scaler = gradsan.guard(torch.optim.SGD([weight], 0.0)), torch.amp.GradScaler("cpu")
    for _ in range(40):
        guard.zero_grad()
        for value in loss or ():
            guard.watch(loss=value)
        scaler.scale(weight.half().float().sum() * 1e6).backward()
        scaler.step(guard)
        scaler.update()
    assert scaler.get_scale() == 2**-4 and guard.last.norm == pytest.approx(1e6, rel=1e-3)


@both_ways
@pytest.mark.parametrize("written", [5000.0, -torch.inf])
@pytest.mark.parametrize(("settled", "watched"), [(False, False), (True, True)])
def test_routine_overflow_keeps_even_a_large_edit_of_a_buffer(wait, written, settled, watched):
    model = network()
    model.register_buffer("extra", torch.ones(1))
    (model, guard), scaler = guarded(model, wait=wait), torch.amp.GradScaler("cpu")
    for _ in range(2 * settled):
        scaled_step(model, guard, scaler)
    model.extra.fill_(written)
    for blow_up in (1e38, 1e38, 1):
        guard.watch(loss=1.0 if watched else None)
        scaled_step(model, guard, scaler, blow_up=blow_up)
    assert guard.counts.overflows == 2 and model.extra == written


def test_float16_weight_with_a_float32_gradient_is_accepted_as_the_scaler_accepts_it():
    weight = torch.nn.Parameter(torch.ones(1).half())
    weight.grad_dtype = torch.float32
    guard, scaler = gradsan.guard(torch.optim.SGD([weight], 0.5)), torch.amp.GradScaler("cpu", 4.0)
    scaler.scale(weight.float().sum()).backward()
    scaler.step(guard)
    assert weight.item() == 0.5


def test_float16_weight_without_a_gradient_is_accepted_as_the_scaler_accepts_it():
    model = network()
    model.unused = torch.nn.Parameter(torch.ones(1).half())
    guard = gradsan.guard(torch.optim.SGD(model.parameters(), 0.1), model)
    scaled_step(model, guard, torch.amp.GradScaler("cpu"))
    assert (guard.last.step, guard.last.skipped) == (1, False)


@pytest.mark.parametrize("with_scaler", [True, False])
def test_scale_that_the_user_sets_counts_as_with_a_fused_optimizer(with_scaler):
    weight = torch.nn.Parameter(torch.zeros(1))
    guard = gradsan.guard(torch.optim.SGD([weight], 1.0, fused=True))
    scaler = torch.amp.GradScaler("cpu", enabled=with_scaler)
    guard.grad_scale = torch.tensor(4.0)
    if not with_scaler:
        guard.found_inf = torch.tensor(0.0)
    guard.zero_grad()
    scaler.scale(12 * weight.sum()).backward()
    scaler.step(guard)
    assert weight.item() == -3


def test_gradients_that_were_unscaled_for_the_inner_optimizer_are_not_unscaled_again():
    (model, guard), scaler = guarded(), torch.amp.GradScaler("cpu")
    scaler.scale(model.out.bias @ torch.tensor([3.0, 4.0])).backward()
    scaler.unscale_(guard.inner)
    with pytest.raises(ValueError, match="unscale_ was given the inner optimizer"):
        scaler.step(guard)
    assert guard.counts.steps == 0 and model.out.bias.grad.tolist() == [3, 4]
