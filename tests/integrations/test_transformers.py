"""What is particular to the transformers Trainer."""

import math

import pytest
import torch
import transformers
from tiny_task import Net, assert_same, batches, plain_loop
from trainer_runs import Transformers, only, training_arguments
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

import gradsan
from gradsan.integrations.transformers import GuardCallback


def language_trainer(folder, callback, empty_row=None, **options):
    """A real GPT-2, with the trainer's own optimizer, schedule and clipping. Each step takes one row."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes))
    rows = [{"input_ids": tokens, "labels": tokens.clone()} for tokens in torch.randint(32, (8, 8))]
    if empty_row is not None:
        rows[empty_row]["labels"].fill_(-100)  # nothing to predict: the loss is 0 / 0
    arguments = training_arguments(folder, learning_rate=1e-2, **options)
    return transformers.Trainer(
        model, arguments, train_dataset=rows, callbacks=[callback] if callback else []
    )


def history(trainer, name):
    return [row[name] for row in trainer.state.log_history if "loss" in row]


@pytest.mark.filterwarnings("error:Detected call of `lr_scheduler.step")
def test_with_the_trainers_defaults_gpt2_trains_and_logs_as_it_does_unguarded(tmp_path):
    def train(callback):
        trainer = language_trainer(tmp_path, callback, gradient_accumulation_steps=2)
        trainer.train()
        return trainer

    bare, guarded = train(None), train(GuardCallback())
    assert_same(guarded.model, bare.model, atol=1e-5)
    for name in ("loss", "grad_norm", "learning_rate"):
        assert history(guarded, name) == pytest.approx(history(bare, name), 1e-5)
    assert history(guarded, "gradsan/max_norm") == history(guarded, "gradsan/clipped") == [1.0] * 4


@pytest.mark.parametrize("compiled", [False, True])
def test_a_row_without_labels_is_skipped_explained_and_not_logged_as_a_loss_of_zero(tmp_path, compiled):
    callback = GuardCallback(explain=True)
    options = {"torch_compile": True, "torch_compile_backend": "eager"} if compiled else {}
    trainer = language_trainer(tmp_path, callback, empty_row=3, **options)
    trainer.train()

    assert all(weight.isfinite().all() for weight in trainer.model.parameters())
    for name in ("loss", "grad_norm"):
        assert [math.isnan(value) for value in history(trainer, name)] == [step == 3 for step in range(8)]
    assert (callback.origin.op, callback.origin.cause) == ("aten.div", "math")
    assert not any(name.startswith("_orig_mod") for name in callback.guard.incident.bad)


def test_the_same_callback_gets_the_state_when_the_trainer_restores_callbacks(tmp_path):
    data, callback = batches(4, {0: "loss"}), GuardCallback()
    Transformers.train(tmp_path, data, GuardCallback(), save_every=2)
    extra = {"restore_callback_states_from_checkpoint": True}
    run = Transformers.train(tmp_path, data, callback, resume_at=2, extra=extra)
    assert_same(run.model, plain_loop(data, leave_out={0})[0])
    assert (callback.guard.counts.steps, callback.guard.counts.skipped) == (4, 1)


def test_after_a_stop_the_same_trainer_resumes_from_its_checkpoint(tmp_path):
    callback = GuardCallback(on_nonfinite="raise")
    trainer = language_trainer(tmp_path, callback, empty_row=5, save_strategy="steps", save_steps=4)
    with pytest.raises(gradsan.NonFiniteError):
        trainer.train()
    assert not {"training_step", "log", "_clip_grad_norm"} & vars(trainer).keys()

    trainer.train_dataset[5] = trainer.train_dataset[0]
    trainer.train(resume_from_checkpoint=True)
    assert (callback.guard.counts.steps, callback.guard.counts.skipped) == (8, 0)
    assert trainer.args.max_grad_norm == 1.0


def test_a_subclass_with_its_own_loss_is_watched_and_replayed(tmp_path):
    class OwnLoss(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs)["loss"] + (inputs.pop("labels").sum() * 0 - self.state.global_step).sqrt()

    callback = GuardCallback(explain=True)
    OwnLoss(Net(), training_arguments(tmp_path), only, batches(2), callbacks=[callback]).train()
    assert (callback.guard.incident.step, callback.guard.incident.bad) == (2, ["loss"])
    assert (callback.origin.op, callback.origin.filename) == ("aten.sqrt", __file__)


def test_evaluation_and_loading_the_best_model_work_as_ever(tmp_path):
    every_two = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    arguments = training_arguments(
        tmp_path, load_best_model_at_end=True, per_device_eval_batch_size=1, **every_two
    )
    data = batches(4, {1: "input"})
    trainer = transformers.Trainer(Net(), arguments, only, data, batches(1), callbacks=[GuardCallback()])
    trainer.train()
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric < math.inf


def test_an_optimizer_that_steps_during_backward_is_refused(tmp_path):
    model = Net()
    optimizer = LayerWiseDummyOptimizer({weight: torch.optim.SGD([weight]) for weight in model.parameters()})
    arguments = training_arguments(tmp_path, lr_scheduler_type="constant")
    trainer = transformers.Trainer(
        model, arguments, only, batches(2), optimizers=(optimizer, None), callbacks=[GuardCallback()]
    )
    with pytest.raises(ValueError, match="during the backward pass"):
        trainer.train()


def test_a_second_callback_is_refused_before_the_trainer_is_changed(tmp_path):
    trainer = language_trainer(tmp_path, GuardCallback())
    trainer.add_callback(GuardCallback(explain=True))
    with pytest.raises(ValueError, match="several GuardCallbacks"):
        trainer.train()
    assert "training_step" not in vars(trainer)
