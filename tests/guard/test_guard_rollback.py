"""rollback=True returns to a good state where the run would have died, and otherwise changes nothing."""

import copy
import json

import pytest
import torch
from torch import nn
from training import (
    INF,
    NAN,
    assert_same_bits,
    bare_run,
    both_ways,
    guarded,
    network,
    snapshot,
    train_step,
    warnings_in,
)

import gradsan
from gradsan.guarding.recovery import states
from gradsan.guarding.state import snapshot as snapshots


class Regression:
    """Least squares on inputs of unit variance, which SGD solves at any rate below about 0.8."""

    def __init__(self, rate=0.1, make=torch.optim.SGD, **options):
        torch.manual_seed(0)
        self.model, self.truth = nn.Linear(4, 1), torch.tensor([[1.0], [-2], [3], [0.5]])
        self.guard = gradsan.guard(
            make(self.model.parameters(), rate, fused=True), self.model, rollback=True, **options
        )
        self.data, self.scaler = torch.Generator().manual_seed(1), torch.amp.GradScaler("cpu", enabled=False)
        self.reports = []

    def error(self):
        return (self.model.weight.T - self.truth).square().sum().item()

    def train(self, steps, rate=None, factor=1.0, offset=0.0):
        for step in range(steps):
            if rate is not None:
                self.guard.param_groups[0]["lr"] = rate(step)
            x, noise = torch.randn(32, 5, generator=self.data).split(4, 1)
            loss = (self.model(x) - x @ self.truth - 0.1 * noise).square().mean() * factor + offset
            self.guard.zero_grad()
            self.scaler.scale(loss).backward()
            self.guard.watch(loss=loss)
            self.scaler.step(self.guard)
            self.scaler.update()
            self.reports.append(self.guard.last)
        return self

    def returns(self):
        return [report.rolled_back for report in self.reports if report.rolled_back is not None]


@both_ways
def test_healthy_run_is_bit_for_bit_the_bare_one(wait, caplog):
    model, guard = guarded(rollback=True, wait=wait)
    for index in range(60):
        train_step(model, guard, index)
    assert_same_bits(snapshot(model, guard), snapshot(*bare_run(range(60))))
    assert (guard.last.rolled_back, guard.last.lr_scale, guard.counts.rollbacks) == (None, 1, 0)
    assert not warnings_in(caplog)


@both_ways
@pytest.mark.parametrize("offset", [0, -100])
@pytest.mark.parametrize("max_norm", [None, 100.0])
def test_rate_that_rises_too_far_is_held_below_where_the_run_broke(wait, offset, max_norm, caplog):
    run = Regression(wait=wait, max_norm=max_norm).train(400, lambda step: step / 100, offset=offset)
    last = run.guard.last
    assert run.error() < 0.01 and run.guard.counts.rollbacks >= 1
    assert run.guard.param_groups[0]["lr"] == 3.99 and 0.05 < 3.99 * last.lr_scale < 0.8
    told = [text for text in warnings_in(caplog) if "rolled back" in text]
    assert f"rolled back to step {run.returns()[0]}" in told[0] and "learning rate is now held" in told[0]
    assert len(told) == run.guard.counts.rollbacks


def test_rate_that_is_too_high_from_the_start_is_lowered():
    run = Regression(rate=2.0).train(300)
    assert run.error() < 0.01 and run.returns()[0] == 0


@both_ways
@pytest.mark.parametrize("value", [NAN, INF, 1e37])
def test_one_broken_weight_returns_weights_state_and_buffers_to_a_past_step_and_keeps_the_rate(wait, value):
    (model, guard), past = guarded(rollback=True, wait=wait), {}
    weights, pointers = list(model.parameters()), None
    for index in range(60):
        if index == 45:
            model.fc.weight.data[0, 0] = value
            pointers = [state["exp_avg"].data_ptr() for state in guard.state.values()]
        train_step(model, guard, index)
        if (step := guard.last.rolled_back) is not None:
            break
        past[index + 1] = snapshot(model, guard)
    assert 15 <= step <= 45
    assert_same_bits(snapshot(model, guard), past[step])
    assert list(map(id, model.parameters())) == list(map(id, weights))
    assert [state["exp_avg"].data_ptr() for state in guard.state.values()] == pointers
    assert (guard.incident.action, guard.counts.rollbacks) == ("rolled back", 1)
    train_step(model, guard)
    assert (guard.last.skipped, guard.last.lr_scale, guard.last.rolled_back) == (False, 1, None)


@both_ways
@pytest.mark.parametrize("check_weights_every", [1, 100])
def test_broken_weight_is_rolled_back_in_a_loop_that_never_asks_the_guard_anything(wait, check_weights_every):
    model, guard = guarded(rollback=True, wait=wait, check_weights_every=check_weights_every)
    for index in range(70):
        model.fc.weight.data[0, 0] += NAN if index == 45 else 0
        train_step(model, guard, index)
    assert (guard.counts.rollbacks, guard.last.skipped) == (1, False) and model.fc.weight.isfinite().all()


def test_changed_task_undoes_the_rollback_and_becomes_the_new_level(caplog):
    run = Regression(rate=0.01, max_norm=10.0).train(300)
    run.truth = -run.truth
    run.train(400, offset=200)  # a cost that no learning removes
    back, forth = run.returns()
    assert back <= 300 < forth and (run.guard.counts.rollbacks, run.guard.last.lr_scale) == (0, 1)
    assert run.error() < 0.01 and "The rollback is undone" in warnings_in(caplog)[-1]


def test_long_burst_of_bad_batches_loses_no_progress():
    run = Regression().train(47)
    before = copy.deepcopy(run.model.state_dict())
    run.train(25, factor=NAN)
    assert_same_bits(run.model.state_dict(), before)
    run.train(1)
    assert (run.guard.counts.rollbacks, run.guard.last.lr_scale, run.guard.last.skipped) == (0, 1, False)


@both_ways
def test_rollbacks_that_make_no_progress_end_in_an_error_with_a_good_state_in_the_model(wait):
    run = Regression(wait=wait).train(80)
    with pytest.raises(gradsan.NonFiniteError, match=r"3 rollbacks have made no progress.*last good state"):
        run.train(200, factor=NAN)
    assert run.error() < 0.01


@pytest.mark.parametrize("options", [{"on_nonfinite": "raise"}, {}])
def test_what_no_earlier_state_can_mend_still_raises(options):
    run = Regression(**options).train(30)
    with pytest.raises(gradsan.NonFiniteError):
        run.train(1, None if options else lambda _: NAN, factor=NAN if options else 1)
    assert run.guard.counts.rollbacks == 0


def test_loss_scale_that_diverged_weights_drove_down_comes_back():
    run = Regression()
    run.scaler = torch.amp.GradScaler("cpu")
    run.train(40)
    hook = run.model.weight.register_hook(lambda gradient: gradient * INF)
    run.train(50)
    hook.remove()
    assert run.returns() and run.train(2).scaler.get_scale() >= 2**15


def test_resumed_run_keeps_the_limit_on_its_rate():
    first = Regression().train(200, lambda step: step / 100)
    second = Regression()
    second.model.load_state_dict(first.model.state_dict())
    second.guard.load_guard_state_dict(
        json.loads(json.dumps(first.guard.guard_state_dict(), allow_nan=False))
    )
    second.guard.load_state_dict(first.guard.state_dict())
    assert second.guard.guard_state_dict() == first.guard.guard_state_dict()
    second.train(100)
    assert second.reports[0].lr_scale == first.guard.last.lr_scale < 1
    assert not second.returns() and second.error() < 0.01


def resumed(first, rate):
    second = Regression(max_norm=10.0)
    second.model.load_state_dict(first.model.state_dict())
    second.guard.load_state_dict(first.guard.state_dict())
    second.guard.load_guard_state_dict(first.guard.guard_state_dict())
    second.guard.param_groups[0]["lr"] = rate
    return second


def test_checkpoint_that_was_saved_during_the_climb_is_named_and_the_rate_stays_lowered(caplog):
    first = Regression(max_norm=10.0).train(200).train(10, lambda _: 2.0)
    assert first.error() > 10 and not first.returns()
    second = resumed(first, 2.0).train(400)
    assert second.returns() == [210] and second.error() < 0.1
    assert "checkpoint was saved during the climb" in warnings_in(caplog)[0]


def test_task_that_changes_at_a_resume_keeps_its_rate():
    second = resumed(Regression(rate=0.01, max_norm=10.0).train(300), 0.01)
    second.truth = -second.truth
    second.train(400, offset=200)
    assert (second.guard.counts.rollbacks, second.guard.last.lr_scale) == (0, 1) and second.error() < 0.01


def test_loaded_checkpoint_is_never_rolled_back_past():
    model, guard = guarded(rollback=True)
    for index in range(40):
        train_step(model, guard, index)
    model.load_state_dict(network(seed=5).state_dict())
    train_step(model, guard)
    model.fc.weight.data[0, 0] = NAN
    train_step(model, guard)
    assert torch.equal(model.fc.weight, network(seed=5).fc.weight)


def test_several_optimizers_go_back_together_with_what_they_keep_in_their_groups():
    class Counting(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["k"] = self.param_groups[0].get("k", 0) + 1
            super().step()

    model = network()
    inners = [Counting(model.fc.parameters(), 0.01, 0.9), torch.optim.Adam(model.out.parameters())]
    guard = gradsan.guard(inners, model, rollback=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(guard, 0.99)
    for index in range(45):
        model.out.bias.data[0] += NAN if index == 44 else 0
        train_step(model, guard, index)
        scheduler.step()
    assert inners[0].param_groups[0]["k"] == inners[1].state[model.out.bias]["step"] == guard.last.rolled_back
    assert inners[0].param_groups[0]["lr"] == pytest.approx(0.01 * 0.99**45)


def test_setup_whose_states_would_not_fit_is_refused_before_the_first_update(monkeypatch):
    monkeypatch.setattr(states, "free_host_bytes", lambda: 2000)
    model, guard = guarded(rollback=True)
    with pytest.raises(ValueError, match="GB of host memory for 3 copies"):
        train_step(model, guard)
    assert not guard.state


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("during", ["snapshot", "restore"])
def test_error_in_the_middle_of_a_snapshot_or_a_restore_loses_no_good_state(error, during, monkeypatch):
    (model, guard), past, calls = guarded(rollback=True), {}, iter(range(1000))
    owner, name = (snapshots.Snapshot, "_to_host") if during == "snapshot" else (snapshots, "_fill")
    original = getattr(owner, name)

    def failing(*arguments):
        if next(calls) == 5:
            raise error
        return original(*arguments)

    for index in range(61):
        if index == 35:
            monkeypatch.setattr(owner, name, failing)
        if index == 60:
            model.fc.weight.data[0, 0] = NAN
        try:
            train_step(model, guard, index)
        except error:
            assert during == "restore" or error is KeyboardInterrupt
        past.setdefault(index + 1, snapshot(model, guard))
    assert next(calls) > 5 and guard.last.rolled_back < 60
    assert_same_bits(snapshot(model, guard), past[guard.last.rolled_back])


def test_weights_that_grow_large_in_a_healthy_run_are_left_alone():
    run = Regression()
    run.truth *= 1e5
    assert not run.train(100).returns() and run.error() < 1


def test_rate_that_is_still_too_high_after_a_rollback_is_lowered_again():
    run = Regression(max_norm=1.0).train(100).train(400, lambda _: 300.0)
    assert run.guard.counts.rollbacks >= 2 and run.error() < 0.5


@pytest.mark.parametrize("added", [False, True])
def test_weight_that_is_first_trained_after_a_state_was_taken_goes_back_too(added):
    model = network()
    model.fc.requires_grad_(added)
    rest = [*model.bn.parameters(), *model.out.parameters()]
    guard = gradsan.guard(torch.optim.SGD(rest if added else model.parameters(), 0.1), model, rollback=True)
    for index in range(24):
        if index == 22:
            model.fc.requires_grad_(True)
            if added:
                guard.add_param_group({"params": model.fc.parameters()})
        train_step(model, guard, index)
    model.fc.weight.data[0, 0] = NAN
    train_step(model, guard)
    assert guard.last.rolled_back < 22 and torch.equal(model.fc.weight, network().fc.weight)


def test_broken_weight_that_no_state_holds_raises_at_once():
    model = network()
    model.fc.requires_grad_(False)
    model, guard = guarded(model, rollback=True)
    train_step(model, guard)
    model.fc.weight.data[0, 0] = NAN
    with pytest.raises(gradsan.NonFiniteError, match=r"step 2 stopped: 1 NaN in fc\.weight.*cannot mend"):
        train_step(model, guard)


def test_flipped_weight_that_weight_decay_copies_into_the_momentum_leaves_the_rate_alone():
    model = network()
    inner = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=0.01)
    guard = gradsan.guard(inner, model, rollback=True, max_norm=1.0)
    for index in range(60):
        model.fc.weight.data[0, 0] += 1e37 * (index == 30)
        train_step(model, guard, index)
    assert (guard.counts.rollbacks, guard.last.lr_scale) == (1, 1)
