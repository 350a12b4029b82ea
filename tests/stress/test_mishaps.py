"""What a long run meets sooner or later: failed closures, damaged checkpoints."""

import copy

import pytest
import torch
from guard.training import (
    INF,
    NAN,
    assert_same_bits,
    backward,
    both_ways,
    guarded,
    network,
    snapshot,
    train_step,
)

import gradsan


def joint_guard():
    model = network()
    optimizers = [torch.optim.Adam(layer.parameters()) for layer in (model.fc, model.out)]
    return model, gradsan.guard(optimizers, model)


@both_ways
def test_buffer_that_must_be_restored_at_every_step_stops_the_run(wait):
    """One huge weight overflows BatchNorm's variance. The gradients stay finite; evaluation is ruined."""
    model, optimizer = guarded(wait=wait)
    train_step(model, optimizer)
    model.fc.weight.data[0, 0] = 1e30
    with pytest.raises(gradsan.NonFiniteError, match=r"bn\.running_var"):
        for index in range(250):
            train_step(model, optimizer, index)


def test_without_waiting_no_step_is_taken_after_a_buffer_has_stopped_the_run():
    model, optimizer = guarded(wait=False)
    train_step(model, optimizer)
    model.fc.weight.data[0, 0] = 1e30
    with pytest.raises(gradsan.NonFiniteError):
        for index in range(250):
            train_step(model, optimizer, index)
    before = snapshot(model, optimizer)
    with pytest.raises(gradsan.NonFiniteError):
        train_step(model, optimizer)
    assert_same_bits(snapshot(model, optimizer), before)


def test_closure_that_raises_leaves_no_trace():
    model, optimizer = guarded()
    train_step(model, optimizer)
    before = snapshot(model, optimizer)

    def closure():
        optimizer.watch(loss=backward(model, fault="input"))
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        optimizer.step(closure)
    assert_same_bits(snapshot(model, optimizer), before)
    train_step(model, optimizer)
    assert not optimizer.last.skipped


def test_checkpoint_that_one_of_several_optimizers_refuses_changes_none():
    model, optimizer = joint_guard()
    fresh = copy.deepcopy(optimizer.state_dict())
    train_step(model, optimizer)
    before = snapshot(model, optimizer)
    with pytest.raises(ValueError, match="parameter groups"):
        optimizer.load_state_dict([fresh[0], {"state": {}, "param_groups": []}])
    assert_same_bits(snapshot(model, optimizer), before)


def test_state_of_several_optimizers_is_cleared_or_refuses_to_be():
    model, optimizer = joint_guard()
    train_step(model, optimizer)
    try:
        optimizer.state.clear()
    except (AttributeError, TypeError):
        assert [len(inner.state) for inner in optimizer.inner] == [2, 2]
    else:
        assert [len(inner.state) for inner in optimizer.inner] == [0, 0]


def test_weight_that_a_module_gains_later_is_checked():
    model, optimizer = guarded(check_weights_every=3)
    train_step(model, optimizer)
    model.fc.scale = torch.nn.Parameter(torch.tensor([NAN]), requires_grad=False)
    with pytest.raises(gradsan.NonFiniteError, match=r"fc\.scale"):
        for index in range(3):
            train_step(model, optimizer, index)


@both_ways
def test_buffer_may_be_reset_to_the_inf_that_it_held_when_wrapped(wait):
    """As a quantization observer's range is, between two calibrations."""
    model = network()
    model.register_buffer("lowest", torch.tensor(INF))
    model, optimizer = guarded(model, wait=wait)
    for value, expected in [(2, 2), (1, 1), (INF, INF), (3, 3), (NAN, 3)]:
        model.lowest.fill_(value)
        train_step(model, optimizer)
        assert model.lowest == expected


def test_closure_that_raises_does_not_let_an_earlier_bad_micro_batch_through():
    model, optimizer = guarded()
    backward(model)
    optimizer.watch(kl=NAN)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    left = any(weight.grad is not None and weight.grad.any() for weight in model.parameters())
    optimizer.step()
    assert optimizer.last.skipped or not left
