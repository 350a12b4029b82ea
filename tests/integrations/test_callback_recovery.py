"""Micro-batches that are taken back, rollback and sound checkpoints, through both trainers."""

import math
import random

import pytest
import torch
from diverging_task import SOUND_LOSS, STEPS, Regressor, held_out_loss, regression, rise, rising_rate
from safetensors.torch import load_file
from tiny_task import FAULTS, Net, assert_same, batches, logged, plain_loop
from trainer_runs import OVERFLOWING_SCALE, Lightning, Module, lightning_trainer, loader

import gradsan


@pytest.mark.parametrize("seed", range(3))
def test_a_run_equals_the_one_that_never_saw_its_bad_micro_batches(trainer, tmp_path, seed):
    draw = random.Random(seed)
    faults = {index: draw.choice(FAULTS) for index in draw.sample(range(16), 3)}
    data, callback = batches(16, faults), trainer.GuardCallback()
    run = trainer.train(tmp_path, data, callback, accumulate=4)

    assert_same(run.model, plain_loop(data, accumulate=4, unseen=faults)[0])
    assert (callback.guard.counts.skipped, run.logs[-1]["gradsan/total_dropped"]) == (0, 3)


def test_the_warning_says_which_micro_batch_was_lost_and_no_more(trainer, tmp_path, caplog):
    trainer.train(tmp_path, batches(9, {5: "input"}), trainer.GuardCallback(), accumulate=3)
    [warning] = logged(caplog)
    assert "micro-batch 3 (epoch=0, batch=5) of 3 was dropped" in warning


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_step_whose_micro_batches_are_all_bad_is_skipped(trainer, tmp_path, precision):
    data, callback = batches(6, {2: "input", 3: "input"}), trainer.GuardCallback()
    for batch in data:
        batch["weight"] /= 256  # so that the first scale does not overflow
    run = trainer.train(tmp_path, data, callback, accumulate=2, precision=precision)
    assert_same(run.model, plain_loop(data, {1}, 2)[0], atol=0 if precision == "float32" else 1e-3)
    assert (callback.guard.counts.skipped, callback.guard.incident.reason) == (1, "loss")


@pytest.mark.parametrize("bad", [3, 5], ids=["before", "after"])
def test_a_nan_loss_beside_an_overflow_neither_hides_it_nor_keeps_the_scale(trainer, tmp_path, bad):
    data, callback = batches(9, {bad: "input"}), trainer.GuardCallback()
    for index, batch in enumerate(data):
        batch["weight"] = torch.tensor(1e3 if index == 4 else 1e-3)
    trainer.train(tmp_path, data, callback, accumulate=3, precision="float16")
    counts = callback.guard.counts
    assert (counts.overflows, counts.dropped, counts.skipped) == (1, 1, 0)
    assert callback.guard.last._verdict.loss_scale == OVERFLOWING_SCALE / 2


@pytest.mark.parametrize(
    ("options", "passes", "free_bytes", "dropped"),
    [
        ({}, 2, 2001, 1),  # the model's gradients take 200 bytes
        ({}, 2, 2000, 0),
        ({"accumulate": True}, 2, 0, 1),
        ({}, 1, 1e9, 0),
        ({"wait": False}, 2, 1e9, 0),
        ({"on_nonfinite": "zero"}, 2, 1e9, 0),
    ],
)
def test_auto_is_on_only_where_it_helps_and_fits(
    trainer, tmp_path, monkeypatch, options, passes, free_bytes, dropped
):
    monkeypatch.setattr("gradsan.integrations.memory.free_host_bytes", lambda: free_bytes)
    callback = trainer.GuardCallback(**options)
    trainer.train(tmp_path, batches(2, {1: "gradient"}), callback, accumulate=passes, fused=True)
    assert callback.guard.counts.dropped == dropped


@pytest.mark.parametrize(("precision", "passes"), [("float32", 2), ("float16", 1)])
def test_rollback_saves_a_diverging_run_and_its_limit_outlives_a_resume(trainer, tmp_path, precision, passes):
    def train(callback, **more):
        options = {"optimize": rising_rate, "precision": precision, "accumulate": passes, "log_every": 20}
        return trainer.train(tmp_path, regression(STEPS * passes), callback, Regressor(), **options, **more)

    whole, resumed = trainer.GuardCallback(rollback=True), trainer.GuardCallback(rollback=True)
    run = train(whole, save_every=STEPS - 20)
    assert not held_out_loss(train(None).model) < 1
    assert held_out_loss(run.model) < SOUND_LOSS
    assert run.logs[-1]["gradsan/rollbacks"] > 0 < run.logs[-1]["gradsan/lr_scale"] < 0.5
    if precision == "float32":  # or the scheduler has waited out some overflows
        assert whole.guard.param_groups[0]["lr"] == pytest.approx(0.05 * rise(STEPS))

    assert_same(train(resumed, resume_at=STEPS - 20).model, run.model)
    assert resumed.guard.counts == whole.guard.counts


def test_with_rollback_a_healthy_run_is_the_unguarded_one(trainer, tmp_path):
    bare, guarded = (
        trainer.train(tmp_path, regression(40), callback, Regressor(), optimize=rising_rate, log_every=20)
        for callback in (None, trainer.GuardCallback(rollback=True))
    )
    assert_same(guarded.model, bare.model)


def spoil_after_the_second_step(callback, net, spoil):
    """As an evaluation might, between a step and its checkpoint."""

    def step(*args, **kwargs):
        result = guarded_step(*args, **kwargs)
        if callback.guard.counts.steps == 2:
            spoil(net)
        return result

    guarded_step, callback._step = callback._step, step


def taking_copies(net):
    """As FSDP and CPU offloading do, so that a mend comes too late once the state has been taken."""
    net.register_state_dict_post_hook(
        lambda _, state, *rest: state.update({k: v.clone() for k, v in state.items()})
    )
    return net


def test_a_checkpoint_gets_mended_buffers_and_one_warning_of_broken_weights(trainer, tmp_path, caplog):
    def spoil(net):
        net.bn.running_mean[0] = net.out.bias.data[0] = math.nan

    callback, net = trainer.GuardCallback(), taking_copies(Net())
    spoil_after_the_second_step(callback, net, spoil)
    trainer.train(tmp_path, batches(2), callback, net, save_every=2)

    if trainer is Lightning:
        saved = torch.load(tmp_path / "step=2.ckpt")["state_dict"]
    else:
        saved = load_file(tmp_path / "checkpoint-2" / "model.safetensors")
    assert torch.equal(saved[f"{trainer.prefix}bn.running_mean"], plain_loop(batches(2))[0].bn.running_mean)
    mended, broken = logged(caplog)
    assert "before saving" in mended and "bn.running_mean" in mended
    assert "being saved" in broken and "out.bias" in broken


@pytest.mark.parametrize("when", ["weights only, while training", "after training"])
def test_lightnings_other_checkpoints_are_mended_too(tmp_path, when):
    def spoil_and_save(weights_only):
        module.net.bn.running_var[0] = math.nan
        fitting.save_checkpoint(tmp_path / "saved.ckpt", weights_only)

    module, fitting = Module(Net()), lightning_trainer(Lightning.GuardCallback())
    if when != "after training":
        module.on_train_epoch_end = lambda: spoil_and_save(True)
    fitting.fit(module, loader(batches(2)))
    if when == "after training":
        spoil_and_save(False)
    assert gradsan.scan(torch.load(tmp_path / "saved.ckpt")["state_dict"]).finite
