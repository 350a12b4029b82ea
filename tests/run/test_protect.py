"""`protect()` guards code that does not know of it. Expected is the bare run, less its bad batches."""

import contextlib
import copy
import gc
import io
import logging
import math
import pickle
import subprocess
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_  # before any block, as a script's first line

import gradsan


@pytest.fixture
def warnings(caplog):
    caplog.set_level(logging.WARNING, "gradsan")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "gradsan"]


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1))


def batch(number, corrupt=()):
    values = torch.randn(8, 4, generator=torch.Generator().manual_seed(number))
    values[0, 0] = math.nan if number in corrupt else 0
    return values


def train(model, optimizer, numbers=range(6), corrupt=(), style="plain"):
    scaler = torch.amp.GradScaler("cpu", enabled="scaler" in style)
    for number in numbers:

        def closure(number=number):
            optimizer.zero_grad()
            for part in batch(number, corrupt).chunk(2 if style == "accumulation" else 1):
                loss = model(part).square().mean()
                scaler.scale(loss).backward()
            return loss

        if style == "closure":
            assert optimizer.step(closure).isfinite() == (number not in corrupt)
            continue
        closure()
        if "unscale" in style:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale()


def outcome(*args, fused=False, **kwargs):
    model = new_model()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=fused)
    scale = train(model, optimizer, *args, **kwargs)
    return model.state_dict(), optimizer.state_dict()["state"], scale


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("corrupt", [(), (0,), (3,)])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("style", ["plain", "closure", "accumulation", "scaler", "scaler, unscale"])
def test_a_run_ends_as_the_bare_one_without_its_bad_batch(style, fused, corrupt, warnings):
    expected = outcome([n for n in range(6) if n not in corrupt], style=style, fused=fused)
    with gradsan.protect() as protection:
        assert_equal(outcome(corrupt=corrupt, style=style, fused=fused), expected)
    assert "6 steps of 1 optimizer" in str(protection)
    if "scaler" not in style or not corrupt:
        assert ["0.weight" in message for message in warnings()] == [True] * len(corrupt)


@pytest.mark.parametrize("fused", [False, True])
def test_a_true_overflow_still_lowers_the_scale(fused):
    def run():
        model, scaler = new_model(), torch.amp.GradScaler("cpu", init_scale=2.0**20)
        optimizer = torch.optim.Adam(model.parameters(), fused=fused)
        for number in range(10):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(batch(number)).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return optimizer, loss.item(), (model.state_dict(), scaler.get_scale())

    *_, expected = run()
    with gradsan.protect() as protection:
        _optimizer, loss, found = run()
    assert_equal(found, expected)
    assert protection.guards[0].counts.overflows == 20 - math.log2(expected[1]) > 0
    assert protection.guards[0].last.metrics()["gradsan/norm"] < 100 * loss  # not the scaled one


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("made", ["before", "inside", "in an earlier block", "by a copy", "by a pickle"])
def test_an_optimizer_with_a_scheduler_is_guarded_wherever_it_was_made(made):
    def make():
        model = new_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        if made.startswith("by"):
            pair = model, optimizer
            model, optimizer = (
                copy.deepcopy(pair) if made == "by a copy" else pickle.loads(pickle.dumps(pair))
            )
        return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 100)

    with gradsan.protect() if made == "in an earlier block" else contextlib.nullcontext():
        parts = make()
    with gradsan.protect() as protection:
        model, optimizer, scheduler = parts if made in ("before", "in an earlier block") else make()
        train(model, optimizer, corrupt=(0,))
        scheduler.step()
    assert type(optimizer) is torch.optim.SGD
    assert [(each.inner is optimizer, each.counts.steps) for each in protection.guards] == [(True, 6)]
    bare, bare_optimizer, _ = make()
    train(bare, bare_optimizer, range(1, 6))
    assert_equal(model.state_dict(), bare.state_dict())


def test_a_resumed_run_returns_to_the_statistics_that_it_loaded():
    saved, state, _ = outcome(range(3))
    with gradsan.protect():
        model = new_model()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        model.load_state_dict(saved)
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
        train(model, optimizer, range(3, 6), corrupt=(3,))
    assert_equal(model.state_dict(), outcome([0, 1, 2, 4, 5])[0])


def test_each_of_two_optimizers_answers_for_its_own_loss(warnings):
    with gradsan.protect() as protection:
        models = [new_model(), new_model()]
        optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
        for number in range(3):
            for model, optimizer, offset in zip(
                models, optimizers, [math.inf if number == 1 else 0, 0], strict=True
            ):
                optimizer.zero_grad()
                (model(batch(number)).square().mean() + offset).backward()
                optimizer.step()
    assert [each.counts.skipped for each in protection.guards] == [1, 0]
    assert ['"loss"' in message for message in warnings()] == [True]


def test_threads_do_not_see_each_others_losses():
    model = new_model()
    with gradsan.protect() as protection:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        thread = threading.Thread(target=lambda: (model(batch(0)).mean() + math.inf).backward())
        thread.start()
        thread.join()
        optimizer.step()
    assert protection.guards[0].counts.skipped == 0


def test_a_clip_that_was_imported_earlier_spreads_no_nan():
    model = new_model()
    with gradsan.protect() as protection:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(batch(0)).square().mean().backward()
        norm = math.hypot(*(value for p in model.parameters() for value in p.grad.flatten()))
        assert clip_grad_norm_(model.parameters(), max_norm=norm / 2).item() == pytest.approx(norm)
        assert clip_grad_norm_(model.parameters(), math.inf).item() == pytest.approx(norm / 2, rel=1e-5)
        model[3].bias.grad[0] = math.nan
        assert clip_grad_norm_(model.parameters(), 1.0).isnan()
        optimizer.step()
    assert list(protection.guards[0].last.bad) == ["3.bias"]


def test_leaving_the_block_undoes_every_patch():
    model = new_model()
    optimizer = torch.optim.Adam(model.parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    train(model, optimizer)
    owners = [nn.Module, torch.optim.Optimizer, torch.optim.Adam, torch.amp.GradScaler, torch.autograd]
    owners += [subprocess.Popen, optimizer]
    before = [dict(vars(owner)) for owner in owners]
    with pytest.raises(KeyError), gradsan.protect():
        train(model, optimizer)
        raise KeyError
    assert [dict(vars(owner)) for owner in owners] == before
    assert not model[1]._load_state_dict_post_hooks
    model[3].bias.grad[0] = math.nan
    clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    assert model[0].weight.isnan().all()


def test_the_innermost_block_decides():
    model = new_model()
    with gradsan.protect() as outer:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with gradsan.protect(on_nonfinite="raise") as inner, pytest.raises(gradsan.NonFiniteError):
            train(model, optimizer, corrupt=(1,))
        train(model, optimizer, corrupt=(1,))
    assert [each.guards[0].counts.steps for each in (inner, outer)] == [2, 6]


@pytest.mark.parametrize("rollback", [False, True])
def test_a_sweep_frees_each_model_at_once_and_never_searches_the_heap(rollback, monkeypatch):
    outcome()  # torch's first optimizer is held by the frames of its imports
    with (
        gradsan.protect(rollback=rollback) as protection,
        monkeypatch.context() as patch,
        contextlib.ExitStack() as undo,
    ):
        patch.delattr(gc, "get_objects")
        gc.disable()
        undo.callback(gc.enable)
        for _ in range(20):
            model = new_model()
            optimizer = torch.optim.Adam(model.parameters())
            torch.optim.lr_scheduler.StepLR(optimizer, 1)
            train(model, optimizer, range(2), corrupt=(1,))
            assert len(protection.guards) == 1
            references = list(map(weakref.ref, (model, optimizer, model[0].weight, model[1].running_mean)))
            del model, optimizer
            assert [reference() for reference in references] == [None] * 4
    assert str(protection) == "gradsan: guarded 40 steps of 20 optimizers: 20 skipped"


def test_a_model_that_holds_its_optimizer_is_collected():
    with gradsan.protect() as protection:
        model = new_model()
        model.optimizer = torch.optim.Adam(model.parameters())
        train(model, model.optimizer)
        del model
        gc.collect()
        assert protection.guards == []


class Greedy(torch.optim.SGD):
    """It pickles all its attributes, and takes an argument of its own."""

    def __getstate__(self):
        return vars(self)

    def step(self, repeats=1):
        for _ in range(repeats):
            super().step()
        return repeats


def test_a_subclass_is_guarded_once_and_what_is_saved_does_not_need_gradsan():
    with gradsan.protect() as protection:
        model = new_model()
        optimizer = Greedy(model.parameters(), 0.1)
        model(batch(0)).mean().backward()
        assert optimizer.step(3) == 3
        plain = torch.optim.Adam(model.parameters())
        plain.step()
        assert protection.guards[0].counts.steps == 1
        assert b"gradsan" not in pickle.dumps([model, plain, plain.state_dict()])

        class Without(pickle.Unpickler):
            def find_class(self, module, name):
                assert not module.startswith("gradsan")
                return super().find_class(module, name)

        assert type(Without(io.BytesIO(pickle.dumps(optimizer))).load()) is Greedy


def test_saving_warns_of_broken_weights(warnings):
    with gradsan.protect():
        model = new_model()
        optimizer = torch.optim.Adam(model.parameters())
        train(model, optimizer)
        model[3].bias.data.fill_(math.nan)
        optimizer.state_dict()
    assert ["3.bias" in message for message in warnings()] == [True]


class TwoPasses(torch.optim.SGD):
    def step(self, closure=None):
        super().step(closure)
        return super().step(closure)


@pytest.mark.parametrize("kind", [torch.optim.LBFGS, TwoPasses])
def test_an_optimizer_that_cannot_be_guarded_runs_as_it_did_with_one_warning(kind, warnings):
    def run():
        model = new_model()
        train(model, kind(model.parameters(), 0.01), range(2), style="closure")
        return model.state_dict()

    expected = run()
    with gradsan.protect() as protection:
        assert_equal([run(), run()], [expected] * 2)
    assert [f"{kind.__name__} runs without a guard" in message for message in warnings()] == [True]
    assert "2 optimizers ran without a guard" in str(protection)


def test_steps_inside_the_backward_pass_run_as_they_did(warnings):
    def run():
        model = new_model()
        optimizers = {parameter: torch.optim.SGD([parameter], 0.1) for parameter in model.parameters()}
        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(lambda weight: optimizers[weight].step())
        model(batch(0)).square().mean().backward()
        return model.state_dict()

    expected = run()
    with gradsan.protect():
        assert_equal(run(), expected)
    assert ["during the backward pass" in message for message in warnings()] == [True]


@pytest.mark.parametrize("style", ["plain", "closure", "scaler"])
def test_the_scripts_own_guard_is_left_alone(style, warnings):
    with gradsan.protect(max_norm=1e-9) as protection:
        model = new_model()
        optimizer = gradsan.guard(torch.optim.AdamW(model.parameters(), 0.01), model)
        train(model, optimizer, corrupt=(2,), style=style)
    assert_equal(model.state_dict(), outcome([0, 1, 3, 4, 5])[0])
    assert (protection.guards, optimizer.counts.steps) == ([], 6)
    assert len(warnings()) <= 1


@pytest.mark.parametrize("compiled", ["model", "step", "all"])
def test_compiled_code_is_guarded(compiled):
    def run(numbers, corrupt=()):
        torch.compiler.reset()
        model = new_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def loss_of(values):
            return nn.MSELoss()(model(values), values[:, 1:2])  # a module that is made while tracing

        def step():
            clip_grad_norm_(model.parameters(), 1e9)
            optimizer.step()

        def whole(values):
            optimizer.zero_grad()
            loss_of(values).backward()
            step()

        loss_of = torch.compile(loss_of, backend="eager", fullgraph=True) if compiled == "model" else loss_of
        step = torch.compile(step, backend="eager") if compiled == "step" else step
        whole = torch.compile(whole, backend="eager") if compiled == "all" else whole
        for number in numbers:
            whole(batch(number, corrupt))
        return model.state_dict()

    with gradsan.protect() as protection:
        found = run(range(4), corrupt=(2,))
    assert "4 steps of 1 optimizer: 1 skipped" in str(protection)
    assert_equal(found, run([0, 1, 3]))


@pytest.mark.parametrize("options", [{"patience": 0}, {"max_nrom": 1}, {"model": None}])
def test_a_bad_option_is_refused_at_once(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        gradsan.protect(**options)


def test_numpys_numbers_serve_as_options_though_infinite():
    with gradsan.protect(skip_norm=np.float32("inf"), patience=np.int64(3)):
        found = outcome(corrupt=(3,))
    assert_equal(found, outcome([0, 1, 2, 4, 5]))


def test_without_waiting_a_fused_optimizer_is_guarded():
    with gradsan.protect(wait=False):
        found = outcome(corrupt=(3,), fused=True)
    assert_equal(found, outcome([0, 1, 2, 4, 5], fused=True))


@pytest.mark.parametrize("scaled", [False, True])
def test_rollback_saves_a_script_whose_rate_rises_too_far(scaled):
    def error_after_training():
        torch.manual_seed(0)
        model, truth = nn.Linear(4, 1), torch.tensor([[1.0], [-2], [3], [0.5]])
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step)
        scaler = torch.amp.GradScaler("cpu", enabled=scaled, growth_interval=20)
        for _ in range(300):
            x, noise = torch.randn(32, 5).split(4, 1)
            optimizer.zero_grad()
            scaler.scale((model(x) - x @ truth - 0.1 * noise).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
        return (model.weight.T - truth).square().sum().item()

    assert not error_after_training() < 1e6
    with gradsan.protect(rollback=True) as protection:
        assert error_after_training() < 0.1
    assert "rollback" in str(protection)
