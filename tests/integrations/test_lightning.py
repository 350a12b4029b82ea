"""What is particular to Lightning."""

import math

import pytest
import pytorch_lightning
import torch
import torchmetrics
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    LearningRateMonitor,
    StochasticWeightAveraging,
)
from lightning.pytorch.plugins import DeepSpeedPrecision, MixedPrecision
from lightning.pytorch.tuner import Tuner
from tiny_task import Net, assert_same, batches, logged, optimizer_and_scheduler, plain_loop
from trainer_runs import QUIET, Lightning, Module, TwoOptimizers, cpu_scaler, lightning_trainer, loader

import gradsan
from gradsan.integrations.lightning import GuardCallback


def fit(module, data, *callbacks, **options):
    trainer = lightning_trainer(*callbacks, **options)
    trainer.fit(module, loader(data))
    return trainer


class Manual(Module):
    def __init__(self, style="plain"):
        super().__init__(Net())
        self.automatic_optimization, self.style = False, style

    def training_step(self, batch):
        optimizer = self.optimizers(use_pl_optimizer=self.style != "bare optimizer")

        def closure():
            optimizer.zero_grad()
            self.manual_backward(self.net(**batch)["loss"])
            if self.style == "clipped":
                self.clip_gradients(optimizer, 0.5)

        if self.style == "closure":
            optimizer.step(closure=closure)
        else:
            closure()
            optimizer.step()
        self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizer, scheduler = optimizer_and_scheduler(self.net)
        return [optimizer], [scheduler]


@pytest.mark.parametrize("style", ["plain", "closure", "bare optimizer", "clipped"])
def test_manual_optimisation_is_guarded_and_explained(style):
    data, module = batches(6, {1: "gradient", 3: "input", 4: "loss"}), Manual(style)
    callback = GuardCallback(explain=True)
    trainer = fit(module, data, callback)

    expected, _ = plain_loop(data, leave_out={1, 3, 4}, clip=0.5 if style == "clipped" else None)
    assert_same(module.net, expected, atol=1e-6 if style == "clipped" else 0)
    assert (callback.guard.counts.skipped, callback.origin.phase) == (3, "backward")
    assert trainer.global_step == (0 if style == "bare optimizer" else 6)  # the replay counted none


def test_manual_optimisation_under_a_scaler_matches_the_unguarded_run():
    bare, guarded, callback = Manual(), Manual(), GuardCallback()
    for module, each in ((bare, None), (guarded, callback)):
        fit(module, batches(12), each, plugins=MixedPrecision("16-mixed", "cpu", cpu_scaler()))
    assert_same(guarded, bare)
    assert 0 < callback.guard.counts.overflows < 12


@pytest.mark.parametrize("fault", ["input", "loss"])
@pytest.mark.parametrize("bad", [2, 3])
def test_of_two_optimizers_only_the_one_with_the_bad_batch_skips(fault, bad):
    data = batches(6, {bad: fault})
    pairs = [{0: data[index], 1: data[index + 1]} for index in (0, 2, 4)]
    guarded, expected, callback = TwoOptimizers(), TwoOptimizers(leave_out={bad}), GuardCallback(explain=True)
    trainer = fit(guarded, pairs, callback)
    fit(expected, pairs)

    assert_same(guarded, expected)
    assert [trainer.callback_metrics[f"gradsan/{turn}/total_skipped"] for turn in (0, 1)] == [
        bad == 2,
        bad == 3,
    ]
    assert callback.origin.phase == "input"


def test_two_optimizers_that_step_on_one_bad_loss_both_skip():
    class Shared(TwoOptimizers):
        def training_step(self, batch):
            self.zero_grad()
            self.manual_backward(self.net(**batch)["loss"])
            for optimizer in self.optimizers():
                optimizer.step()

    callback = GuardCallback()
    fit(Shared(), batches(3, {1: "loss"}), callback)
    assert [guard.counts.skipped for guard in callback.guards] == [1, 1]


def test_clipping_by_value_stays_and_does_not_hide_an_inf(tmp_path):
    def poison_the_last_step(net):
        if net.bn.num_batches_tracked == 4:
            net.fc.weight.grad[0, 0] = math.inf

    callback, options = GuardCallback(), {"clip": 0.05, "extra": {"gradient_clip_algorithm": "value"}}
    guarded = Lightning.train(tmp_path, batches(4), callback, before_step=poison_the_last_step, **options)
    assert_same(guarded.model, Lightning.train(tmp_path, batches(3), **options).model)
    assert callback.guard.incident.bad == ["net.fc.weight"]


def test_a_modules_own_clipping_stays_and_bounds_a_repaired_step():
    class OwnClipping(Module):
        def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
            if self.global_step:
                self.clip_gradients(optimizer, gradient_clip_val)

    callback = GuardCallback(on_nonfinite="zero")
    trainer = fit(OwnClipping(Net()), batches(2, {1: "gradient"}), callback, gradient_clip_val=0.1)
    first, second = (row for row in trainer.logger.rows if "gradsan/norm" in row)
    assert first["gradsan/norm"] == pytest.approx(plain_loop(batches(1))[1][0])
    assert (second["gradsan/norm"], second["gradsan/repaired"]) == (pytest.approx(0.1, 1e-4), 1)


@pytest.mark.parametrize("scaled", [False, True])
def test_a_training_step_may_return_none(scaled):
    class Choosy(Module):
        def training_step(self, batch, index):
            return None if index in (2, 3) else super().training_step(batch)

    callback, options = GuardCallback(), {"plugins": MixedPrecision("16-mixed", "cpu", cpu_scaler())}
    fit(Choosy(Net()), batches(6, {1: "loss"}), callback, **(options if scaled else {}))
    assert callback.guard.counts.skipped == 1


def test_a_step_that_lightning_leaves_out_leaves_no_pass_behind():
    class Choosy(Module):
        def training_step(self, batch, index):
            return None if index in self.left_out else super().training_step(batch)

    bare, guarded = Choosy(Net()), Choosy(Net())
    bare.left_out, guarded.left_out = {1, 2}, {1}  # under a scaler, no loss in the last batch means no step
    for module, callback in ((bare, None), (guarded, GuardCallback())):
        plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4.0))
        fit(module, batches(6, {2: "input"}), callback, accumulate_grad_batches=2, plugins=plugin)
    assert_same(guarded, bare, buffers=False)


def test_auto_follows_a_schedule_of_accumulation_whose_changes_do_not_move_the_loss():
    class Constant(Module):
        def training_step(self, batch):
            loss = super().training_step(batch)
            return loss - loss.detach() + 3

    callback, schedule = GuardCallback(), GradientAccumulationScheduler({0: 1, 1: 4})
    fit(Constant(Net()), batches(4, {1: "input"}), callback, schedule, max_epochs=2)
    assert (callback.guard.counts.skipped, callback.guard.counts.dropped) == (1, 1)
    assert callback.guard.last._findings.terms["loss"].mean == 3


def test_the_module_can_watch_terms_of_its_own_and_a_replay_does_not_repeat_them(caplog):
    callback = GuardCallback(explain=True)

    class Watching(Module):
        def training_step(self, batch):
            callback.guard.watch(kl=batch["offset"])
            return super().training_step(batch)

    fit(Watching(Net()), batches(4, {1: "loss"}), callback)
    assert (callback.guard.counts.skipped, callback.guard.incident.bad) == (1, ["kl", "loss"])
    assert callback.guard.incident.notes == {"epoch": 0, "batch": 1}
    assert "kl" in logged(caplog)[0]


def test_a_replay_adds_nothing_to_the_modules_metrics_and_lists():
    class Counting(Module):
        def __init__(self):
            super().__init__(Net())
            self.rows, self.firsts, self.outputs = torchmetrics.SumMetric(), torchmetrics.CatMetric(), []

        def training_step(self, batch, index):
            self.rows.update(len(batch["x"]))
            self.firsts.update(index)
            self.outputs.append(index)
            return super().training_step(batch)

    module, callback = Counting(), GuardCallback(explain=True)
    fit(module, batches(3, {1: "loss"}), callback)
    assert callback.origin.found
    assert (module.rows.compute(), module.firsts.compute().tolist()) == (24, [0, 1, 2])
    assert module.outputs == [0, 1, 2]


def test_other_callbacks_see_the_users_own_optimizer():
    def run(callback):
        module, averaging = Module(Net()), StochasticWeightAveraging(0.01, swa_epoch_start=2)
        module.net.bn = torch.nn.Identity()
        trainer = fit(module, batches(3), callback, LearningRateMonitor(), averaging, max_epochs=3)
        return module, [row["lr-AdamW"] for row in trainer.logger.rows if "lr-AdamW" in row]

    (bare, bare_rates), (guarded, rates) = run(None), run(GuardCallback())
    assert_same(guarded, bare)
    assert rates == bare_rates != []


def test_a_search_for_the_learning_rate_leaves_nothing_in_the_guard(tmp_path):
    module, callback = Module(Net()), GuardCallback()
    trainer = lightning_trainer(callback, default_root_dir=tmp_path)
    Tuner(trainer).lr_find(module, loader(batches(20)), num_training=15, update_attr=False)
    trainer.fit(module, loader(batches(4, {2: "input"})))
    assert (callback.guard.counts.steps, callback.guard.counts.skipped) == (4, 1)


class Compilable(Module):
    def __init__(self):
        super().__init__(Net())

    def training_step(self, batch):
        return self.net(**batch)["loss"]


@pytest.mark.parametrize("kind", [Compilable, Manual])
def test_a_compiled_module_is_guarded_and_explained(kind):
    data, module, callback = batches(4, {1: "gradient"}), kind(), GuardCallback(explain=True)
    fit(torch.compile(module, backend="aot_eager"), data, callback)
    assert_same(module.net, plain_loop(data, leave_out={1})[0], atol=1e-6)
    assert (callback.guard.incident.bad, callback.origin.module) == (["net.out.bias"], "net")


def test_the_callback_serves_the_package_pytorch_lightning_too():
    class Other(pytorch_lightning.LightningModule):
        fused, optimize = False, staticmethod(optimizer_and_scheduler)
        training_step, configure_optimizers = Module.training_step, Module.configure_optimizers

    data, module = batches(4, {1: "input"}), Other()
    module.net = Net()
    options = {"accelerator": "cpu", "max_epochs": 1, "logger": False, "gradient_clip_val": 0.5, **QUIET}
    pytorch_lightning.Trainer(callbacks=[GuardCallback()], **options).fit(module, loader(data))
    assert_same(module.net, plain_loop(data, leave_out={1}, clip=0.5)[0], atol=1e-6)


class Optimizing(Module):
    def __init__(self, make_optimizer):
        super().__init__(Net())
        self.configure_optimizers = lambda: make_optimizer(self.parameters())


class Drawing(Module):
    def training_step(self, dataloader_iter):
        return super().training_step(next(dataloader_iter)[0])


@pytest.mark.parametrize(
    ("module", "options", "trainer_options", "reason"),
    [
        (
            Module(Net()),
            {},
            {"plugins": DeepSpeedPrecision("32-true")},
            "DeepSpeed, which keeps the gradients",
        ),
        (Optimizing(torch.optim.LBFGS), {}, {}, "between calls of its closure"),
        (Optimizing(lambda weights: gradsan.guard(torch.optim.SGD(weights))), {}, {}, "guarded already"),
        (Module(Net()), {"wait": False}, {}, "needs a fused optimizer"),
        (Manual(), {"accumulate": True}, {}, "needs automatic optimization"),
        (Drawing(Net()), {"explain": True}, {}, "dataloader_iter"),
    ],
)
def test_what_cannot_be_protected_is_refused_before_any_step(module, options, trainer_options, reason):
    with pytest.raises(ValueError, match=reason):
        fit(module, batches(2), GuardCallback(**options), **trainer_options)
    assert_same(module.net, Net())


def test_an_optimizer_that_replaces_another_is_refused_before_it_steps():
    class Switching(Module):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.trainer.strategy.setup_optimizers(self.trainer)

    module = Switching(Net())
    with pytest.raises(ValueError, match="replaced after training started"):
        fit(module, batches(2), GuardCallback(), max_epochs=2)
    assert_same(module.net, plain_loop(batches(2))[0], buffers=False)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_hooks_get_the_trainers_own_optimizer(precision):
    seen = []

    class Looking(Module):
        def on_before_optimizer_step(self, optimizer):
            seen.append(optimizer)

    trainer = lightning_trainer(GuardCallback(), precision=precision)
    trainer.fit(Looking(Net()), torch.utils.data.DataLoader(batches(2), batch_size=None))
    assert seen == 2 * trainer.optimizers and type(seen[0]) is torch.optim.AdamW


def test_a_guard_made_before_fabrics_setup_works_with_its_scaler():
    from lightning.fabric import Fabric, plugins

    def train(data, guarded):
        precision = plugins.MixedPrecision("16-mixed", "cpu", cpu_scaler())
        fabric, net = Fabric(accelerator="cpu", plugins=[precision]), Net()
        guard = torch.optim.SGD(net.parameters(), 0.1)
        guard = gradsan.guard(guard, net) if guarded else guard
        model, optimizer = fabric.setup(net, guard)
        for batch in data:
            optimizer.zero_grad()
            fabric.backward(loss := model(**batch)["loss"])
            if guarded:
                guard.watch(loss=loss)
            optimizer.step()
        return net, guard

    net, guard = train(batches(10, {9: "input"}), True)
    assert_same(net, train(batches(9), False)[0])
    assert guard.counts.skipped == 1 and 0 < guard.counts.overflows < 9


@pytest.mark.parametrize("has_scaler", [True, False])
def test_optimizer_that_fabric_has_set_up_is_refused_if_it_hides_a_scaler(has_scaler):
    from lightning.fabric import Fabric, plugins

    precision = plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    fabric, net = Fabric(accelerator="cpu", plugins=[precision] if has_scaler else None), Net()
    model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters()))
    if has_scaler:
        with pytest.raises(ValueError, match=r"guard\(\) before fabric\.setup"):
            gradsan.guard(optimizer, model)
    else:
        optimizer = gradsan.guard(optimizer, model)
        fabric.backward(model(**batches(1, {0: "input"})[0])["loss"])
        optimizer.step()
        assert optimizer.last.skipped and gradsan.scan(net.state_dict()).finite
