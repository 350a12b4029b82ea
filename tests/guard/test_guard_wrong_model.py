"""A model that is not the optimizer's gets one warning, and the setups that only look like that get none."""

import copy

import pytest
import torch
from torch import nn, optim
from training import backward, batch, both_ways, guarded, network, train_step, warnings_in

import gradsan


def trained_before():
    model = network()
    backward(model)
    return model


@both_ways
@pytest.mark.parametrize(
    "make_other",
    [network, trained_before, lambda: network().requires_grad_(False), lambda: nn.Linear(3, 3)],
    ids=["twin", "twin with old gradients", "frozen twin", "unrelated"],
)
def test_model_that_is_not_the_optimizers_gets_one_warning(make_other, wait, caplog):
    model, other = network(), make_other()
    guard = gradsan.guard(optim.AdamW(model.parameters(), fused=True), other, wait=wait)
    for _ in range(3):
        train_step(model, guard)
        guard.load_state_dict(guard.state_dict())
    (warning,) = warnings_in(caplog)
    assert "shares no parameter with the optimizer" in warning and type(other).__name__ in warning
    assert (guard.counts.steps, guard.counts.skipped) == (3, 0)


def test_model_whose_parameters_a_load_has_replaced_gets_the_warning(caplog):
    model, guard = guarded()
    train_step(model, guard)
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    train_step(model, guard)
    (warning,) = warnings_in(caplog)
    assert "shares no parameter" in warning


@pytest.mark.parametrize("keeps_gradients", [True, False])
def test_float32_master_copies_get_no_warning(keeps_gradients, caplog):
    model = network().bfloat16()
    masters = [nn.Parameter(weight.detach().float()) for weight in model.parameters()]
    guard = gradsan.guard(optim.SGD(masters, 0.1), model)
    model(batch(0).bfloat16()).square().sum().backward()
    for master, weight in zip(masters, model.parameters(), strict=True):
        master.grad = weight.grad.float()
    if not keeps_gradients:
        model.zero_grad()
    guard.step()
    assert guard.last.norm > 0 and not warnings_in(caplog)


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("make", [nn.Parameter, torch.Tensor.requires_grad_])
def test_optimizer_of_an_input_gets_no_warning(make, frozen, caplog):
    model, prompt = network().requires_grad_(not frozen), make(batch(0))
    guard = gradsan.guard(optim.SGD([prompt], 0.1), model)
    model(prompt).square().sum().backward()
    guard.step()
    assert guard.last.norm > 0 and not warnings_in(caplog)


@pytest.mark.parametrize("first", [[], [nn.Parameter(torch.ones(1))]], ids=["empty", "temperature"])
def test_model_whose_group_is_added_later_gets_no_warning(first, caplog):
    model = network()
    guard = gradsan.guard(optim.SGD([{"params": first}], 0.1), model)
    train_step(model, guard)
    guard.add_param_group({"params": model.parameters()})
    train_step(model, guard)
    assert guard.last.norm > 0 and not warnings_in(caplog)


def test_lazy_model_that_has_never_run_gets_the_warning(caplog):
    model = network()
    train_step(model, gradsan.guard(optim.SGD(model.parameters()), nn.LazyLinear(2)))
    assert "shares no parameter" in warnings_in(caplog)[0]
