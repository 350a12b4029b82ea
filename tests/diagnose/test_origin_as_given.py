"""find_origin runs a step as its caller does: in that grad mode, compiled or scripted, with its state."""

import copy
import linecache

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import gradsan

NAN = float("nan")
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def code(origin):
    return linecache.getline(origin.filename, origin.lineno)


def miscompiled(function, fault):
    """Compiled by a backend whose results go through `fault`."""
    torch.compiler.reset()
    return torch.compile(function, backend=lambda graph, _: lambda *inputs: tuple(map(fault, graph(*inputs))))


def normalised():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_fault_of_the_callers_grad_mode_is_found_there_and_is_a_lead_elsewhere(mode):
    model, x = nn.Linear(4, 4).eval(), torch.randn(3, 4)

    def loss_fn():
        h = model(x)
        return h.sum() if torch.is_grad_enabled() else (h - 100).log().sum()

    with mode():
        origin = gradsan.find_origin(loss_fn, model)
    assert (origin.phase, origin.op, origin.cause) == ("forward", "aten.log", "math")
    elsewhere = gradsan.find_origin(loss_fn, model)
    assert not elsewhere.found and "no_grad" in str(elsewhere)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nan_of_the_attention_fast_path_is_not_blamed_on_the_maths_and_the_mend_works(mode):
    model = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    x, bias = torch.randn(2, 5, 8), torch.full((5, 5), -0.5)  # the fast path reads any non-zero as a mask

    def loss_fn():
        return model(x, bias).square().mean()

    with mode():
        if loss_fn().isfinite():
            pytest.skip("this torch's fast path takes a bias")
        origin = gradsan.find_origin(loss_fn, model)
        assert (origin.found, origin.cause, "model(x, bias)" in code(origin)) == (True, None, True)
        assert "set_fastpath_enabled(False)" in str(origin) and torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            assert loss_fn().isfinite()
        finally:
            torch.backends.mha.set_fastpath_enabled(True)


def test_loss_that_needs_gradients_is_replayed_under_no_grad_too():
    model, x = nn.Linear(4, 1), torch.randn(3, 4, requires_grad=True)

    def penalty():
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum()

    with torch.no_grad():
        assert not gradsan.find_origin(penalty, model).found
        assert gradsan.find_origin(lambda: (-penalty()).log(), model).op == "aten.log"


@pytest.mark.parametrize(
    ("phase", "fault"), [("forward", lambda h: h * NAN), ("backward", lambda h: h + (h * 0).sqrt())]
)
@pytest.mark.parametrize("dropout", [0, 0.5])
def test_nan_that_only_compiled_code_makes_is_the_compilers_and_leaves_no_trace(phase, fault, dropout):
    model, outside, x = normalised(), normalised(), torch.randn(3, 4)
    run = miscompiled(lambda x: outside(F.dropout(model(x.mul_(2)), dropout)), fault)
    before = copy.deepcopy((x, model.state_dict(), outside.state_dict(), torch.get_rng_state()))
    origin = gradsan.find_origin(lambda: run(x).sum(), model)
    assert origin == gradsan.Origin(True, phase, cause="compiler")
    assert "torch.compile" in str(origin) and "0.weight" in str(origin)
    after = x, model.state_dict(), outside.state_dict(), torch.get_rng_state()
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert not gradsan.grads(model) and not gradsan.grads(outside)


def test_compiler_that_merely_draws_other_random_numbers_is_not_blamed():
    def backend(graph, _):
        return lambda *inputs: (torch.rand(7), graph(*inputs))[1]

    def eager(x):
        return F.dropout(x).sum().log()

    compiled, x = torch.compile(eager, backend=backend), torch.ones(4)
    for seed in range(200):
        torch.manual_seed(seed)
        rng = gradsan.rng_state()
        if not compiled(x).isfinite() and (rng.restore(), eager(x))[1].isfinite():
            break
    origin = gradsan.find_origin(lambda: compiled(x), nn.Identity(), rng)
    assert (origin.found, origin.cause) == (True, None) and "random numbers" in str(origin)


def test_step_that_fails_only_eagerly_is_not_found():
    run = miscompiled(lambda x: x.half() * 1e5 * 0.5, torch.nan_to_num)
    origin = gradsan.find_origin(lambda: run(torch.ones(())), nn.Identity())
    assert not origin.found and "As given, the step is finite" in str(origin) and "aten.mul" in str(origin)


def test_error_of_the_compiled_code_alone_is_shown():
    run = miscompiled(lambda x: x + 1, lambda h: h.view(5))
    origin = gradsan.find_origin(lambda: run(torch.ones(())), nn.Identity())
    assert not origin.found and "invalid for input of size 1" in str(origin)


class Spread(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(3))

    def forward(self, x, scale: float = 2.0, shift: float = 1.0):
        return (x * self.gain * scale).std(1) * 2 + shift


@pytest.mark.parametrize("runs_before", [0, 3])
def test_nan_of_torchscripts_own_derivative_is_the_compilers(runs_before):
    plain, scripted, x = Spread(), torch.jit.script(Spread()), torch.ones(2, 3)

    def gradient_is_finite(model):
        return torch.autograd.grad(model(x).sum(), model.gain)[0].isfinite().all()

    for _ in range(runs_before):
        gradient_is_finite(scripted)
    origin = gradsan.find_origin(lambda: scripted(x, shift=3.0).sum(), scripted)
    assert gradient_is_finite(plain)
    if all([gradient_is_finite(scripted) for _ in range(3)]):  # noqa: C419
        assert origin.cause != "compiler", "the replay has changed how the script is optimised"
        pytest.skip("this torch's TorchScript differentiates std at 0 as eager code does")
    assert origin == gradsan.Origin(True, "backward", cause="compiler")


def test_fault_that_a_script_shares_with_eager_code_is_the_maths():
    @torch.jit.script
    def root(x, shift: float = 5.0):
        return (x * 2 - shift).sqrt() + 1

    origin = gradsan.find_origin(lambda: root(torch.ones(3, requires_grad=True)).sum(), nn.Identity())
    assert (origin.op, origin.cause, "root(torch.ones" in code(origin)) == ("aten.sqrt", "math", True)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))
        self.norm, self.last, self.calls = nn.BatchNorm1d(4), torch.zeros(()), 0

    def forward(self, x):
        self.total, self.last, self.calls = self.total + 1, x.sum(), self.calls + 1
        return self.norm(x).sum()


@pytest.mark.parametrize("loaded", [False, True])
def test_scripted_modules_attributes_are_as_they_were(loaded, tmp_path):
    model = torch.jit.script(Counter())
    if loaded:
        model.save(tmp_path / "model.pt")
        model = torch.jit.load(tmp_path / "model.pt")
    weight = model.norm.weight
    assert not gradsan.find_origin(lambda: model(torch.rand(3, 4)), model).found
    assert (model.total, model.last, model.calls, model.norm.running_mean.sum()) == (0, 0, 0, 0)
    assert model.norm.weight is weight and weight.grad is None


class Carrier(nn.Module):
    """Reads its state before its input. `keep` and `fetch` say where the state lies."""

    def __init__(self, keep, fetch):
        super().__init__()
        self.cell, self.keep, self.fetch, self.cache = nn.Linear(4, 4), keep, fetch, {}
        keep(self, torch.zeros(3, 4))

    def forward(self, x):
        h = self.cell(self.fetch(self))
        h = h + x.exp() / x.exp()
        self.keep(self, h.detach())
        return h.sum()


PLACES = {
    "hidden": (lambda module, h: setattr(module, "hidden", h), lambda module: module.hidden),
    "pair.1": (lambda module, h: setattr(module, "pair", (None, h)), lambda module: module.pair[1]),
    "cache.h": (lambda module, h: module.cache.update(h=h), lambda module: module.cache["h"]),
}


@pytest.mark.parametrize("name", PLACES)
def test_carried_state_is_named_and_does_not_hide_the_step_that_broke_it(name):
    model, good, bad = nn.Sequential(Carrier(*PLACES[name])), torch.ones(3, 4), torch.full((3, 4), 99.0)
    from_clean_state = gradsan.find_origin(lambda: model(bad), model)
    assert (from_clean_state.op, from_clean_state.cause) == ("aten.exp", "precision")
    model(bad)
    broken = model[0].fetch(model[0])
    from_broken_state = gradsan.find_origin(lambda: model(bad), model)
    assert from_broken_state == from_clean_state and f"attribute 0.{name} " in str(from_broken_state)
    later = gradsan.find_origin(lambda: model(good), model)
    assert later.phase == "weights" and f"came in with 0.{name}," in str(later) and "loaded" not in str(later)
    assert model[0].fetch(model[0]) is broken and broken.isnan().all()


def test_batch_that_the_model_has_kept_is_still_an_input():
    model, x = nn.Linear(2, 1), torch.tensor([1, NAN])
    model.last_batch = x
    assert gradsan.find_origin(lambda: model(x).sum(), model).phase == "input"
