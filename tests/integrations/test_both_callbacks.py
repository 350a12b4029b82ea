"""What the callbacks for Lightning and transformers both promise."""

import inspect
import json
import math
import pickle

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from samples import run_python
from tiny_task import FAULTS, Net, assert_same, batches, logged, plain_loop
from trainer_runs import Lightning, Module, lightning_trainer, loader

import gradsan

REASONS = {"input": "loss", "gradient": "gradient", "loss": "loss", "spike": "spike"}


def column(run, name):
    return [row[f"gradsan/{name}"] for row in run.logs]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_a_healthy_run_ends_bit_for_bit_where_the_unguarded_one_does(trainer, tmp_path, precision, fused):
    options, callback = {"precision": precision, "fused": fused, "accumulate": 2}, trainer.GuardCallback(True)
    bare = trainer.train(tmp_path, batches(23), None, Net(dropout=0.2), **options)
    random_stream = torch.get_rng_state()
    guarded = trainer.train(tmp_path, batches(23), callback, Net(dropout=0.2), **options)

    assert_same(guarded.model, bare.model)
    assert torch.equal(torch.get_rng_state(), random_stream)
    counts = callback.guard.counts
    assert (counts.steps, counts.skipped, callback.origin) == (12, 0, None)
    assert 0 < counts.overflows < 8 if precision == "float16" else counts.overflows == 0


def test_one_non_finite_loss_among_finite_ones_costs_nothing_if_the_gradient_is_finite(trainer, tmp_path):
    data, callback = batches(12, {0: "loss", 4: "loss"}), trainer.GuardCallback(patience=1)
    assert_same(
        trainer.train(tmp_path, data, callback, accumulate=3).model, plain_loop(data, accumulate=3)[0]
    )


@pytest.mark.parametrize("fault", [*FAULTS, "loss"])
def test_without_accumulate_a_bad_batch_costs_its_step_and_nothing_else(trainer, tmp_path, fault, caplog):
    data, callback = (
        batches(12, dict.fromkeys([6, 7, 8] if fault == "loss" else [6], fault)),
        trainer.GuardCallback(accumulate=False),
    )
    run = trainer.train(tmp_path, data, callback, accumulate=3)

    assert_same(run.model, plain_loop(data, leave_out={2}, accumulate=3)[0])
    assert (callback.guard.incident.step, callback.guard.incident.reason) == (3, REASONS[fault])
    assert column(run, "skipped") == [0, 0, 1, 0]
    assert len(logged(caplog)) == 1


@pytest.mark.parametrize("fault", ["input", "gradient"])
def test_without_the_callback_the_same_batch_ruins_the_model(trainer, tmp_path, fault):
    run = trainer.train(tmp_path, batches(4, {1: fault}))
    assert run.model.fc.weight.isnan().all()


def test_the_guard_clips_at_the_trainers_limit(trainer, tmp_path):
    data, callback = batches(8, {3: "gradient"}), trainer.GuardCallback()
    run = trainer.train(tmp_path, data, callback, clip=0.9)

    expected, norms = plain_loop(data, leave_out={3}, clip=0.9)
    assert_same(run.model, expected, atol=1e-6)
    assert 0 < callback.guard.counts.clipped == sum(norm > 0.9 for norm in norms) < 7
    assert [row["gradsan/norm"] for row in run.logs if not row["gradsan/skipped"]] == pytest.approx(
        norms, 1e-5
    )


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_healthy_clipped_run_matches_the_unguarded_one(trainer, tmp_path, precision):
    callback = trainer.GuardCallback()
    bare, guarded = (
        trainer.train(tmp_path, batches(12), each, clip=0.1, precision=precision) for each in (None, callback)
    )
    assert_same(guarded.model, bare.model, atol=1e-6 if precision == "float32" else 1e-4, buffers=False)
    assert callback.guard.counts.clipped == 12 - callback.guard.counts.overflows


def test_the_callbacks_own_limit_replaces_the_trainers(trainer, tmp_path):
    run = trainer.train(tmp_path, batches(4), trainer.GuardCallback(max_norm=0.5), clip=0.01)
    assert_same(run.model, plain_loop(batches(4), clip=0.5)[0], atol=1e-6)


@pytest.mark.parametrize("clip", [0.0, 0.5])
def test_one_nan_is_not_spread_before_the_guard_sees_it(trainer, tmp_path, clip):
    callback = trainer.GuardCallback(on_nonfinite="zero")
    run = trainer.train(tmp_path, batches(3, {1: "gradient"}), callback, clip=clip)
    assert callback.guard.incident.bad == [f"{trainer.prefix}out.bias"]
    assert (column(run, "repaired"), column(run, "skipped")) == ([0, 1, 0], [0, 0, 0])


def test_under_a_scaler_a_bad_loss_is_a_fault_and_an_overflow_is_not(trainer, tmp_path):
    callback = trainer.GuardCallback(patience=2)
    run = trainer.train(tmp_path, batches(12, {9: "input"}), callback, precision="float16", clip=1.0)

    counts = callback.guard.counts
    assert counts.overflows > 2
    assert (counts.skipped, callback.guard.incident.step, callback.guard.incident.reason) == (1, 10, "loss")
    assert all(tensor.isfinite().all() for tensor in run.model.state_dict().values())
    assert run.model.bn.num_batches_tracked == 11


def test_hooks_before_the_step_see_unscaled_gradients(trainer, tmp_path):
    def gradients_seen(callback):
        seen = []

        def look(model):
            seen.append(model.out.bias.grad.clone())

        trainer.train(tmp_path, batches(8), callback, precision="float16", before_step=look)
        return seen[-1]

    assert torch.equal(gradients_seen(trainer.GuardCallback()), gradients_seen(None))


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_not_waiting_gives_the_same_weights(trainer, tmp_path, precision):
    waiting, late = (
        trainer.train(
            tmp_path,
            batches(12, {8: "input", 9: "gradient"}),
            trainer.GuardCallback(wait=wait),
            precision=precision,
            fused=True,
            clip=0.5,
            log_every=6,
        )
        for wait in (True, False)
    )
    assert_same(late.model, waiting.model)
    assert column(late, "total_skipped") == [0, 2 if precision == "float32" else 1]


def test_a_stop_that_is_heard_late_is_raised_before_training_ends(trainer, tmp_path):
    callback = trainer.GuardCallback(wait=False, on_nonfinite="raise")
    with pytest.raises(gradsan.NonFiniteError, match="step 5"):
        trainer.train(tmp_path, batches(5, {4: "loss"}), callback, fused=True, log_every=100)


def test_a_dying_run_stops_with_good_weights_and_an_incident_file(trainer, tmp_path):
    data, model = batches(9, dict.fromkeys(range(2, 9), "input")), Net()
    callback = trainer.GuardCallback(patience=3, incident_dir=tmp_path / "incidents")
    with pytest.raises(gradsan.NonFiniteError, match="3 bad steps in a row"):
        trainer.train(tmp_path, data, callback, model)

    assert_same(model, plain_loop(data[:2])[0])
    assert sorted(gradsan.Incident.load(path).step for path in (tmp_path / "incidents").iterdir()) == [
        3,
        4,
        5,
    ]
    assert "step" not in vars(callback.guard)  # let go of


def test_a_resumed_run_keeps_counts_and_learned_limits(trainer, tmp_path):
    data = batches(6, {1: "gradient"})
    data[3]["weight"] = torch.tensor(1e8)  # a spike only to a guard that remembers the earlier norms
    whole, resumed = trainer.GuardCallback(), trainer.GuardCallback()
    trainer.train(tmp_path, data, whole, save_every=3)
    run = trainer.train(tmp_path, data, resumed, resume_at=3)

    assert_same(run.model, plain_loop(data, leave_out={1, 3})[0])
    assert (resumed.guard.counts.steps, resumed.guard.counts.skipped) == (6, 2)
    assert json.dumps(resumed.guard.guard_state_dict()) == json.dumps(whole.guard.guard_state_dict())


@pytest.mark.parametrize("guarded_first", [False, True])
def test_the_callback_can_be_added_or_dropped_at_a_checkpoint(trainer, tmp_path, guarded_first):
    callbacks = [trainer.GuardCallback(), None]
    first, second = callbacks if guarded_first else reversed(callbacks)
    trainer.train(tmp_path, batches(4), first, save_every=2)
    assert_same(trainer.train(tmp_path, batches(4), second, resume_at=2).model, plain_loop(batches(4))[0])


def test_a_callback_serves_one_run_after_another_and_pickles_in_between(trainer, tmp_path):
    callback = trainer.GuardCallback()
    trainer.train(tmp_path, batches(3, {0: "loss"}), callback, clip=0.1)
    callback = pickle.loads(pickle.dumps(callback))
    assert callback.guard.counts.skipped == 1

    run = trainer.train(tmp_path, batches(2), callback)
    assert_same(run.model, plain_loop(batches(2))[0])
    assert (callback.guard.counts.steps, callback.guard.counts.skipped) == (2, 0)


def test_a_callback_with_the_attributes_of_release_0_2_opens_and_trains(trainer, tmp_path):
    patches = pickle.loads(b"cgradsan.integrations.patches\nPatches\n)\x81.")
    callback = trainer.GuardCallback.__new__(trainer.GuardCallback)
    vars(callback).update(explain=True, options={"patience": 3}, guards=[], origin=None, _patches=patches)
    callback = pickle.loads(pickle.dumps(callback))
    trainer.train(tmp_path, batches(2, {1: "input"}), callback, accumulate=2)
    assert (callback.guard.counts.dropped, callback.rows) == (1, [0])


@pytest.mark.parametrize("accumulate", [False, True])
def test_explain_names_the_line_once_and_leaves_the_run_alone(trainer, tmp_path, caplog, accumulate):
    data = batches(12, {3: "spike", 5: "gradient", 8: "input"})
    quiet, callback = (trainer.GuardCallback(explain, accumulate=accumulate) for explain in (False, True))
    quiet = trainer.train(tmp_path, data, quiet, Net(dropout=0.2), accumulate=2)
    explained = trainer.train(tmp_path, data, callback, Net(dropout=0.2), accumulate=2)

    lines, first = inspect.getsourcelines(Net.forward)
    origin = callback.origin
    assert (origin.phase, origin.cause) == ("backward", "math")
    assert ".sqrt()" in lines[origin.lineno - first]
    assert [text for text in logged(caplog) if "replayed" in text] == [
        f"step 3, epoch 0, batch 5, every row, replayed:\n{origin}"
    ]
    assert_same(explained.model, quiet.model)
    assert repr(explained.logs) == repr(quiet.logs)  # which may hold NaN


class Unlucky(Net):
    """Fails in one forward pass out of fifty."""

    def forward(self, x, labels, weight, offset, radicand):
        return super().forward(x, labels, weight, (torch.rand(()) - 0.02).log(), radicand)


def test_explain_repeats_the_random_draws_and_comes_before_the_error(trainer, tmp_path):
    callback = trainer.GuardCallback(explain=True, on_nonfinite="raise")
    with pytest.raises(gradsan.NonFiniteError):
        trainer.train(tmp_path, batches(300), callback, Unlucky(), log_every=1000)
    assert (callback.origin.op, callback.origin.cause) == ("aten.log", "math")


def test_explain_replays_in_the_trainers_precision(trainer, tmp_path):
    data, callback = batches(2), trainer.GuardCallback(explain=True)
    data[1]["x"] *= 1e5
    trainer.train(tmp_path, data, callback, precision="float16")
    assert (callback.origin.module, callback.origin.cause) == (f"{trainer.prefix}fc", "precision")


@pytest.mark.parametrize("accumulate", [1, 2])
def test_explain_names_the_batch_and_its_rows_and_keeps_it_out_of_incidents(
    trainer, tmp_path, caplog, accumulate
):
    class SpoiledLater(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += index == 2
            batch = dict(super().__getitem__(index))
            if index == 2 and self.reads == 2:
                batch["x"] = spoiled
            return batch

    data = SpoiledLater(batches(4))
    spoiled = batches(4)[2]["x"].index_fill(0, torch.tensor([1, 6]), math.nan)
    spoiled[3, 3] = 0.271828
    callback = trainer.GuardCallback(explain=True, incident_dir=tmp_path / "incidents")
    epochs = {"max_epochs" if trainer.prefix else "num_train_epochs": 2}
    trainer.train(tmp_path, data, callback, accumulate=accumulate, extra=epochs)

    step = 7 if accumulate == 1 else 4
    assert f"step {step}, epoch 1, batch 2, rows 1, 6, replayed:\n{callback.origin}" in logged(caplog)
    assert (callback.rows, callback.origin.module) == ([1, 6], f"{trainer.prefix}fc")
    torch.testing.assert_close(callback.batch, batches(4)[2] | {"x": spoiled}, equal_nan=True)
    assert callback.guard.incident.notes == {"epoch": 1, "batch": 2}
    [incident] = (tmp_path / "incidents").iterdir()
    assert "0.27182" not in incident.read_text()


def test_after_a_resume_batches_keep_their_numbers(trainer, tmp_path):
    data, callback = batches(6, {4: "input"}), trainer.GuardCallback()
    trainer.train(tmp_path, data, save_every=3)
    trainer.train(tmp_path, data, callback, resume_at=3)
    assert callback.guard.incident.notes == {"epoch": 0, "batch": 4}


def test_a_batch_without_common_rows_is_still_explained(trainer, tmp_path, caplog):
    data, callback = batches(2, {1: "input"}), trainer.GuardCallback(explain=True)
    model = Net()
    model.register_forward_hook(lambda module, inputs, output: {"loss": output["loss"].sum()})
    data[1]["offset"] = torch.zeros(3)
    trainer.train(tmp_path, data, callback, model)
    assert (callback.origin.phase, callback.rows) == ("input", None)
    assert "differ in their number of rows" in logged(caplog)[-1]


class Picky(Net):
    def forward(self, x, labels, weight, offset, radicand):
        spread = self.fc(x).abs() * (x[:, :1] + 10).sqrt()
        # Any earlier torch.compile has turned the default validation off.
        normal = torch.distributions.Normal(0.0, spread + 1, validate_args=True)
        return {"loss": -normal.log_prob(labels[:, :1]).mean()}


def test_a_forward_pass_that_raises_on_a_nan_is_explained_and_still_raises(trainer, tmp_path, caplog):
    data, callback = batches(4), trainer.GuardCallback(explain=True)
    data[2]["x"][5, 0] = -11
    with pytest.raises(ValueError, match="Expected parameter scale"):
        trainer.train(tmp_path, data, callback, Picky())

    source, place = logged(caplog)
    assert "aten.sqrt" in source
    assert place.startswith("step 3, epoch 0, batch 2, row 5, raised in the replay: ValueError")
    assert (callback.rows, callback.batch["x"][5, 0]) == ([5], -11)


def test_running_out_of_memory_is_not_replayed(trainer, tmp_path, caplog):
    def fail(module, inputs):
        raise torch.OutOfMemoryError

    model = Net()
    model.fc.register_forward_pre_hook(fail)
    with pytest.raises(torch.OutOfMemoryError):
        trainer.train(tmp_path, batches(1), trainer.GuardCallback(explain=True), model)
    assert logged(caplog) == []


def test_a_replay_that_fails_does_not_stop_the_run(trainer, tmp_path, caplog):
    calls = iter(range(3))

    def fail_in_the_replay(module, inputs):
        if next(calls, None) == 1:
            raise MemoryError("no room")

    model, callback = Net(), trainer.GuardCallback(explain=True)
    model.fc.register_forward_pre_hook(fail_in_the_replay)
    trainer.train(tmp_path, batches(2, {0: "loss"}), callback, model)
    assert logged(caplog)[-1].endswith("raised in the replay: MemoryError('no room')")
    assert (callback.guard.counts.steps, callback.guard.counts.skipped) == (2, 1)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"max_nrom": 1}, TypeError, "max_nrom"),
        ({"patience": 0}, ValueError, "patience"),
        ({"skip_norm": math.nan}, ValueError, "skip_norm"),
        ({"accumulate": 8}, ValueError, "accumulate"),
        ({"per_tensor": "yes"}, ValueError, "per_tensor"),
        ({"explain": "raise"}, ValueError, "explain"),
        ({"explain": True, "wait": False}, ValueError, "before the weights move"),
    ],
)
def test_a_bad_option_is_refused_when_the_callback_is_made(trainer, options, error, cause):
    with pytest.raises(error, match=cause):
        trainer.GuardCallback(**options)


@pytest.mark.parametrize("per_tensor", [False, True])
def test_each_layers_norm_is_logged_on_request(trainer, tmp_path, per_tensor):
    run = trainer.train(tmp_path, batches(1), trainer.GuardCallback(per_tensor=per_tensor))
    found = {name: norm for name, norm in run.logs[0].items() if name.startswith("gradsan/norm/")}
    assert found == pytest.approx(first_norms(f"gradsan/norm/{trainer.prefix}") if per_tensor else {}, 1e-5)


def first_norms(prefix):
    model = plain_loop(batches(1))[0]
    return {prefix + name: math.hypot(*weight.grad.flatten()) for name, weight in model.named_parameters()}


def test_each_layers_norm_reaches_a_tensorboard_event_file(trainer, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    callback = trainer.GuardCallback(per_tensor=True)
    if trainer is Lightning:
        fitting = lightning_trainer(callback, logger=TensorBoardLogger(tmp_path))
        fitting.fit(Module(Net()), loader(batches(3)))
    else:
        trainer.train(tmp_path, batches(3), callback, extra={"report_to": ["tensorboard"]})

    [path] = tmp_path.rglob("events.out.*")
    written = events.EventAccumulator(str(path)).Reload()
    prefix = "gradsan/norm/net." if trainer is Lightning else "train/gradsan/norm/"
    for tag, norm in first_norms(prefix).items():
        first, _, _ = written.Scalars(tag)
        assert first.value == pytest.approx(norm, 1e-5)


def test_importing_gradsan_loads_no_trainer():
    trainers = "{'lightning', 'pytorch_lightning', 'transformers', 'accelerate'}"
    assert run_python(f"import sys, gradsan.integrations; print({trainers} & set(sys.modules))") == "set()\n"


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_on_a_gpu_a_healthy_run_matches_the_unguarded_one(trainer, tmp_path, precision):
    callback = trainer.GuardCallback()
    bare, guarded = (
        trainer.train(tmp_path, batches(12), each, precision=precision, accumulate=2, device="cuda")
        for each in (None, callback)
    )
    assert_same(guarded.model, bare.model, atol=1e-6, buffers=False)
    assert (callback.guard.last.stats.backend, callback.guard.counts.skipped) == ("cuda", 0)


@pytest.mark.gpu
@pytest.mark.parametrize("wait", [True, False])
def test_on_a_gpu_a_bad_batch_is_left_out_of_a_clipped_float16_run(trainer, tmp_path, wait):
    data, callback = batches(8, {4: "input"}), trainer.GuardCallback(explain=wait, wait=wait)
    for batch in data:
        batch["weight"] /= 8  # so that the first scale does not overflow
    run = trainer.train(
        tmp_path, data, callback, precision="float16", clip=0.05, fused=True, log_every=4, device="cuda"
    )
    assert_same(run.model, plain_loop(data, leave_out={4}, clip=0.05)[0], atol=1e-3)
    counts = callback.guard.counts
    assert (counts.skipped, counts.clipped, counts.overflows) == (1, 7, 0)
    assert callback.origin.phase == "input" if wait else callback.origin is None
