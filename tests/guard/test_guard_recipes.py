"""The four failures of docs/guard.md."""

import pytest
import torch
from torch import nn
from training import (
    NAN,
    assert_same_bits,
    batch,
    both_ways,
    exact_norm,
    guarded,
    snapshot,
    train_step,
    warnings_in,
)

import gradsan


def set_huge_gradients(model):
    for parameter in model.parameters():
        parameter.grad = torch.linspace(-1.7e27, 1.9e27, parameter.numel()).view_as(parameter)


def test_huge_finite_gradients_are_skipped_and_training_goes_on(caplog):
    model, guard = guarded()
    before = snapshot(model, guard)
    set_huge_gradients(model)
    norm = exact_norm(model.parameters())
    guard.step()
    assert (guard.last.reason, guard.last.bad) == ("spike", [])
    assert guard.last.norm == pytest.approx(norm, rel=1e-6)
    assert guard.incident.bad[0] == "fc.weight"
    assert "fc.weight" in warnings_in(caplog)[0]
    assert_same_bits(snapshot(model, guard), before)
    train_step(model, guard)
    assert not torch.equal(model.fc.weight, before[0]["fc.weight"])


def test_huge_finite_gradients_are_clipped_and_not_zeroed():
    model, guard = guarded(max_norm=1.0)
    set_huge_gradients(model)
    expected = model.fc.weight.grad.double() / exact_norm(model.parameters())
    guard.step()
    assert (guard.last.clipped, guard.last.skipped) == (True, False)
    torch.testing.assert_close(model.fc.weight.grad.double(), expected, rtol=1e-6, atol=0)


@both_ways
def test_a_few_nan_in_a_convolution_are_zeroed_and_the_step_is_taken(wait, caplog):
    def run(fill, wrap):
        torch.manual_seed(0)
        model = nn.Conv2d(2, 3, 3)
        optimizer = wrap(torch.optim.Adam(model.parameters(), fused=True), model)
        for step in range(3):
            optimizer.zero_grad()
            model(torch.randn(2, 2, 5, 5)).square().mean().backward()
            if step == 2:
                model.weight.grad[0, 0, 0] = fill
            optimizer.step()
        return model, optimizer

    model, guard = run(NAN, lambda inner, model: gradsan.guard(inner, model, on_nonfinite="zero", wait=wait))
    assert_same_bits(snapshot(model, guard), snapshot(*run(0.0, lambda inner, model: inner)))
    assert (guard.last.repaired, guard.last.skipped, guard.last.bad) == (3, False, ["weight"])
    assert (guard.counts.repaired, guard.counts.skipped) == (1, 0)
    (warning,) = warnings_in(caplog)
    assert "step 3 repaired" in warning and "3 NaN in weight" in warning


@pytest.mark.parametrize(
    ("dtype", "make", "advice"),
    [
        (torch.float16, lambda weights: torch.optim.Adam(weights), "eps=1e-08 is too small for float16"),
        (torch.float32, lambda weights: torch.optim.SGD(weights, lr=3e38), r"learning rate than lr=3e\+38"),
    ],
)
def test_first_update_that_breaks_a_weight_stops_the_run_and_names_the_setting(dtype, make, advice):
    model = nn.Sequential(nn.Linear(2, 1, bias=False)).to(dtype)
    guard = gradsan.guard(make(model.parameters()), model)
    model[0].weight.grad = torch.tensor([[0.0, 10.0]], dtype=dtype)
    with pytest.raises(
        gradsan.NonFiniteError, match=rf"step 1 stopped: .* in 0\.weight.*update.*{advice}"
    ) as stop:
        guard.step()
    assert (stop.value.incident.reason, stop.value.incident.bad) == ("update", ["0.weight"])


def test_nan_loss_terms_are_named_statistics_stay_good_and_patience_stops_the_run(caplog):
    model, guard = guarded()
    with pytest.raises(gradsan.NonFiniteError, match="10 bad steps in a row") as stop:
        for step in range(1, 1000):
            if step == 6:
                before = snapshot(model, guard)
            output = model(batch(step) * (NAN if step >= 6 else 1))
            terms = {"box": output.abs().mean(), "cls": output.square().mean(), "mask": output.mean()}
            terms["decay"] = model.out.weight.square().sum()
            guard.zero_grad()
            sum(terms.values()).backward()
            guard.watch(**terms)
            guard.step()
    assert (stop.value.incident.step, stop.value.incident.reason) == (15, "loss")
    first = warnings_in(caplog)[0]
    assert all(f'"{name}"' in first for name in ("box", "cls", "mask")) and "decay" not in first
    assert_same_bits(snapshot(model, guard), before)
