"""Under `protect()`, a trainer gets its `GuardCallback` for as long as it trains."""

import pytest
import torch
from tiny_task import Net, assert_same, batches, logged, plain_loop
from trainer_runs import Module, lightning_trainer, loader

import gradsan


def callbacks_of(run):
    return getattr(run.trainer, "callback_handler", run.trainer).callbacks


def test_the_added_callback_skips_a_bad_step_and_leaves_with_the_run(trainer, tmp_path, caplog):
    with gradsan.protect() as protection:
        run = trainer.train(tmp_path, batches(5, {2: "gradient"}), clip=0.5)
    assert_same(run.model, plain_loop(batches(5), leave_out=[2], clip=0.5)[0], atol=1e-6)
    assert protection.guards[-1].counts.skipped == 1
    assert ["out.bias" in message for message in logged(caplog)] == [True]
    assert "gradsan/norm" in run.logs[0]
    assert not any(isinstance(each, trainer.GuardCallback) for each in callbacks_of(run))


def test_the_scripts_own_callback_is_the_only_guard(trainer, tmp_path):
    callback = trainer.GuardCallback()
    with gradsan.protect(max_norm=1e-9) as protection:
        run = trainer.train(tmp_path, batches(4, {1: "input"}), callback)
    assert_same(run.model, plain_loop(batches(4), leave_out=[1])[0])
    assert (protection.guards, callback.guard.counts.skipped) == ([], 1)


@pytest.mark.filterwarnings("error:.*add the following callbacks.*Callback")
def test_a_checkpoint_resumes_outside_the_block(trainer, tmp_path):
    with gradsan.protect():
        trainer.train(tmp_path, batches(4), save_every=2)
    assert_same(trainer.train(tmp_path, batches(4), resume_at=2).model, plain_loop(batches(4))[0])


def test_an_optimizer_that_the_callback_refuses_runs_as_it_did(caplog):
    class WithLBFGS(Module):
        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=2)

    bare, protected = WithLBFGS(Net()), WithLBFGS(Net())
    lightning_trainer().fit(bare, loader(batches(2)))
    with gradsan.protect():
        lightning_trainer().fit(protected, loader(batches(2)))
    assert_same(protected, bare)
    assert ["LBFGS runs without a guard" in message for message in logged(caplog)] == [True]


def test_optimizers_that_are_made_again_during_a_fit_are_guarded():
    class Restarts(Module):
        def on_train_epoch_end(self):
            self.trainer.strategy.setup_optimizers(self.trainer)

    with gradsan.protect() as protection:
        lightning_trainer(max_epochs=2).fit(Restarts(Net()), loader(batches(3, {1: "input"})))
    assert "6 steps of 2 optimizers: 2 skipped" in str(protection)
