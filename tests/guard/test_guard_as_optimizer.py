"""The guard works wherever its optimizer does, or refuses."""

import copy
import io
import pickle
import pickletools
import warnings

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils
from training import (
    NAN,
    assert_same_bits,
    backward,
    both_ways,
    each_way_to_copy,
    exact_norm,
    guarded,
    network,
    snapshot,
    train_step,
)

import gradsan


@pytest.mark.parametrize(
    "options",
    [
        *({"on_nonfinite": value} for value in ("ignore", None)),
        *({name: value} for name in ("max_norm", "skip_norm") for value in (0, -1, NAN, "Auto", True, [1])),
        *({name: value} for name in ("patience", "check_weights_every") for value in (0, 2.5, "3", True)),
        {"incident_dir": 3},
        {"wait": "no"},
        {"model": [nn.Linear(1, 1)]},
    ],
    ids=str,
)
def test_bad_option_is_refused_by_name(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        gradsan.guard(optim.SGD(network().parameters()), **options)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda model: optim.LBFGS(model.parameters()), "LBFGS.*closure"),
        (lambda model: optim.SGD(model.parameters(), differentiable=True), "differentiable"),
        (lambda model: guarded(model)[1], "guarded already"),
        (lambda model: model, "not a torch.optim.Optimizer"),
        (lambda model: [], "at least one"),
        (lambda model: [optim.SGD(model.parameters())] * 2, "twice"),
    ],
)
def test_optimizer_that_cannot_be_protected_is_refused(make, reason):
    with pytest.raises(ValueError, match=reason):
        gradsan.guard(make(network()))


def test_lazy_weights_work_and_lazy_buffers_are_refused():
    model = nn.LazyLinear(2)
    guard = gradsan.guard(optim.SGD(model.parameters(), 0.1), model)
    train_step(model, guard)
    assert guard.last.norm == pytest.approx(exact_norm(model.parameters()))
    with pytest.raises(ValueError, match="running_mean, which has no values yet"):
        gradsan.guard(optim.SGD(model.parameters()), nn.LazyBatchNorm1d())


def two_stages(optimizer):
    return [lr_scheduler.ConstantLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)]


SCHEDULERS = {
    "LambdaLR": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    "MultiplicativeLR": lambda o: lr_scheduler.MultiplicativeLR(o, lambda step: 0.9),
    "StepLR": lambda o: lr_scheduler.StepLR(o, 1),
    "MultiStepLR": lambda o: lr_scheduler.MultiStepLR(o, [2]),
    "ConstantLR": lr_scheduler.ConstantLR,
    "LinearLR": lr_scheduler.LinearLR,
    "ExponentialLR": lambda o: lr_scheduler.ExponentialLR(o, 0.9),
    "PolynomialLR": lr_scheduler.PolynomialLR,
    "CosineAnnealingLR": lambda o: lr_scheduler.CosineAnnealingLR(o, 5),
    "CosineAnnealingWarmRestarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2),
    "CyclicLR": lambda o: lr_scheduler.CyclicLR(o, 0.001, 0.1),
    "OneCycleLR": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=9),
    "SequentialLR": lambda o: lr_scheduler.SequentialLR(o, two_stages(o), [2]),
    "ChainedScheduler": lambda o: lr_scheduler.ChainedScheduler(two_stages(o)),
    "ReduceLROnPlateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0),
    "SWALR": lambda o: swa_utils.SWALR(o, 0.05),
}


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("made_on", ["inner", "guard", "list"])
def test_scheduler_moves_on_and_does_not_warn_after_a_skipped_first_step(name, made_on):
    def rates(wrap):
        model = network()
        inner = optim.AdamW(model.parameters(), 0.01)
        scheduler = SCHEDULERS[name](inner) if not wrap or made_on == "inner" else None
        optimizer = gradsan.guard([inner] if made_on == "list" else inner) if wrap else inner
        scheduler = scheduler or SCHEDULERS[name](optimizer)
        for index in range(3):
            train_step(model, optimizer, fault="nan" if wrap and index == 0 else None)
            scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
            yield inner.param_groups[0]["lr"], inner.param_groups[0]["betas"]

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert list(rates(True)) == list(rates(False))


def test_closure_runs_once_with_grad_on_and_its_loss_is_returned():
    model, guard = guarded()
    losses = []

    def closure():
        guard.zero_grad()
        losses.append(backward(model, fault="nan" if losses else None))
        return losses[-1]

    with torch.no_grad():
        returned = [guard.step(closure), guard.step(closure=closure)]
    assert list(map(id, returned)) == list(map(id, losses))
    assert (guard.counts.steps, guard.counts.skipped) == (2, 1)


class Custom(optim.SGD):
    mode = seen = None
    calls = 1

    def step(self, closure=None, **extras):
        self.seen = [closure() for _ in range(self.calls)], extras

    def eval(self):
        self.mode = "eval"


def test_custom_optimizer_gets_the_loss_its_arguments_and_its_own_calls():
    inners = [Custom(network().parameters()) for _ in range(3)]
    for guard in (gradsan.guard(inners[0]), gradsan.guard(inners[1:])):
        guard.step(lambda: 2.5, epoch=3)
        guard.eval()
        assert not hasattr(guard, "train")
    assert [(inner.seen, inner.mode) for inner in inners] == [(([2.5], {"epoch": 3}), "eval")] * 3
    inners[0].calls = 2
    with pytest.raises(ValueError, match="more than once"):
        gradsan.guard(inners[0]).step(lambda: 2.5)


def test_hooks_run_on_taken_steps_until_removed():
    model, guard = guarded()
    calls = []
    with guard.register_step_post_hook(lambda *_: calls.append(guard.last.step)):
        for fault in (None, "nan", None):
            train_step(model, guard, fault=fault)
    train_step(model, guard)
    assert calls == [1, 3]


@pytest.mark.parametrize("make", [optim.SparseAdam, optim.SGD, optim.Adagrad])
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_gradients_count_coalesced_and_a_bad_one_leaves_no_trace(make):
    def run(script, wrap):
        torch.manual_seed(0)
        model = nn.Embedding(5, 2, sparse=True)
        optimizer = wrap(make(model.parameters(), lr=0.1))
        for rows, scale in script:
            (model(torch.tensor(rows)).sum() * scale).backward()
            optimizer.step()
            if scale == 1:
                optimizer.zero_grad()
        return model, optimizer

    model, guard = run([([0, 4], 1), ([4], NAN), ([1, 1, 1], 1)], gradsan.guard)
    assert guard.last.norm == pytest.approx(18**0.5)
    assert_same_bits(snapshot(model, guard), snapshot(*run([([0, 4], 1), ([1, 1, 1], 1)], lambda o: o)))


def test_complex_gradients_are_clipped_and_checked():
    weight = nn.Parameter(torch.zeros(1, dtype=torch.complex64))
    guard = gradsan.guard(optim.SGD([weight], 1.0), max_norm=1.0)
    for gradient in (3 + 4j, complex(1, NAN)):
        weight.grad = torch.tensor([gradient])
        guard.step()
        assert weight.item() == pytest.approx(-0.6 - 0.8j, rel=1e-5)


def test_shared_gradient_is_scaled_once():
    first, second = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
    first.grad = second.grad = torch.tensor([10.0])
    gradsan.guard(optim.SGD([first, second], 1.0), max_norm=2**0.5).step()
    assert (first.item(), second.item()) == pytest.approx((-1, -1), rel=1e-5)


@both_ways
def test_groups_added_later_and_frozen_parameters_are_followed(wait):
    model = network()
    guard = gradsan.guard(optim.SGD(model.out.parameters(), 0.1, 0.9, fused=True), model, wait=wait)
    for _ in range(2):
        train_step(model, guard, fault="nan")  # in fc, which is not guarded yet
    guard.add_param_group({"params": model.fc.parameters()})
    train_step(model, guard, fault="nan")
    assert guard.last.bad == ["fc.weight"] and model.fc.weight not in guard.state
    model.out.requires_grad_(False)
    train_step(model, guard)
    assert guard.last.norm == pytest.approx(exact_norm(model.fc.parameters()), rel=1e-6)
    guard.zero_grad()
    guard.step()
    assert (guard.last.norm, guard.counts.skipped) == (0, 1)


def test_several_optimizers_share_one_norm_and_one_checkpoint():
    model = network()
    inners = [optim.SGD(model.fc.parameters(), 0.1, 0.9), optim.Adam(model.out.parameters())]
    guard = gradsan.guard(inners, model, max_norm=0.01)
    train_step(model, guard)
    assert guard.inner == inners and len(guard.param_groups) == 2
    assert exact_norm([*model.fc.parameters(), *model.out.parameters()]) == pytest.approx(0.01, rel=1e-4)
    assert guard.state[model.out.bias] is inners[1].state[model.out.bias]
    saved = copy.deepcopy(guard.state_dict())
    train_step(model, guard)
    guard.load_state_dict(saved)
    assert_same_bits([inner.state_dict() for inner in inners], saved)
    with pytest.raises(ValueError, match="list of 2 state dicts"):
        guard.load_state_dict(saved[0])


def test_checkpoint_is_the_inner_one_and_loads_with_weights_only():
    model, guard = guarded()
    train_step(model, guard)
    file = io.BytesIO()
    torch.save([guard.state_dict(), guard.guard_state_dict()], file)
    state, guard_state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert_same_bits(state, guard.inner.state_dict())
    guard.load_state_dict(state)
    guard.load_guard_state_dict(guard_state)
    assert guard.param_groups is guard.inner.param_groups and guard.state is guard.inner.state


def test_pickled_model_and_inner_optimizer_do_not_need_gradsan():
    model, guard = guarded()
    data = pickle.dumps((model, guard.inner))
    assert not any("gradsan" in str(argument) for _, argument, _ in pickletools.genops(data))
    loaded = pickle.loads(data)[0]
    assert not loaded.load_state_dict(model.state_dict()).missing_keys


@both_ways
@each_way_to_copy
@pytest.mark.parametrize("held_by_model", [False, True])
def test_copy_goes_on_like_the_original_and_apart_from_it(wait, duplicate, held_by_model):
    model, guard = guarded(wait=wait, max_norm=0.5)
    lr_scheduler.StepLR(guard, 1)
    if held_by_model:
        model.optimizer = guard
    for fault in (None, "nan", None):
        train_step(model, guard, fault=fault)
    runs = [(model, guard), duplicate((model, guard))]
    for run in runs:
        assert run[1].counts.steps == 3
        for index, fault in enumerate(["input", None, "input", None]):
            train_step(*run, index, fault)
    assert_same_bits(snapshot(*runs[1]), snapshot(*runs[0]))
    assert runs[1][1].guard_state_dict() == guard.guard_state_dict()


def test_step_inside_a_compiled_function_still_skips():
    model = network()
    guard = gradsan.guard(optim.SGD(model.parameters(), 0.1), model)
    step = torch.compile(lambda: guard.step(), backend="eager")
    for fault in (None, "input", None):
        before = model.fc.weight.clone()
        guard.zero_grad()
        backward(model, fault=fault)
        step()
        assert torch.equal(model.fc.weight, before) == guard.last.skipped == bool(fault)


@both_ways
def test_step_by_which_distributed_checkpoint_makes_state_goes_through_and_teaches_nothing(wait):
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model, guard = guarded(skip_norm="auto", wait=wait)
    weights, state = get_state_dict(model, guard)
    assert set(state["state"]) == set(dict(model.named_parameters()))
    assert (guard.counts.skipped, guard.guard_state_dict()["norms"]) == (0, [])
    set_state_dict(model, guard, model_state_dict=weights, optim_state_dict=state)
    train_step(model, guard)
    assert not guard.last.skipped


@pytest.mark.filterwarnings("ignore:Using backward")
def test_gradients_that_carry_a_graph_are_clipped_and_cleared():
    weight = nn.Parameter(torch.tensor([3.0]))
    guard = gradsan.guard(optim.SGD([weight], 1.0), max_norm=1.0)
    for factor in (1, NAN):
        guard.zero_grad()
        (weight.square() * factor).sum().backward(create_graph=True)
        guard.step()
    assert (weight.item(), weight.grad.item()) == pytest.approx((2, 0), rel=1e-5)


class Sharpness(optim.SGD):
    """Wants a second gradient from its closure, as sharpness-aware minimisation does."""

    def step(self, closure=None):
        self.zero_grad()
        closure()
        super().step()


def test_optimizer_that_wants_new_gradients_from_its_closure_is_refused():
    model = network()
    guard = gradsan.guard(Sharpness(model.parameters()), model)
    with pytest.raises(ValueError, match="drops the gradients"):
        guard.step(lambda: backward(model))


def test_hook_may_drop_some_gradients_before_the_closure():
    model, guard = guarded()
    guard.register_step_pre_hook(lambda *_: model.fc.zero_grad())
    guard.step(lambda: backward(model))
    assert model.fc.weight not in guard.state and model.out.weight in guard.state


def test_optimizer_that_updates_in_two_halves_past_step_is_refused():
    class Halves(optim.SGD):
        first_step = second_step = optim.SGD.step

    with pytest.raises(ValueError, match=r"Halves.*first_step"):
        gradsan.guard(Halves(network().parameters()))


def test_setting_an_attribute_of_the_inner_optimizer_reaches_it():
    inner = Custom(network().parameters())
    guard = gradsan.guard(inner)
    guard.calls, guard.label = 0, "ours"
    guard.step(lambda: 2.5)
    assert inner.seen == ([], {}) and guard.label == "ours" and not hasattr(inner, "label")
    del guard.calls, guard.label
    assert (guard.calls, inner.calls) == (1, 1) and not hasattr(guard, "label")


def test_extra_arguments_of_a_checkpoint_reach_the_inner_optimizer():
    class Labelled(optim.SGD):
        def state_dict(self, label):
            return {**super().state_dict(), "label": label}

        def load_state_dict(self, state_dict, suffix):
            self.label = state_dict["label"] + suffix

    inners = [Labelled(network().parameters()) for _ in range(3)]
    for guard in (gradsan.guard(inners[0]), gradsan.guard(inners[1:])):
        guard.load_state_dict(guard.state_dict(label="a"), "b")
    assert [inner.label for inner in inners] == ["ab"] * 3
