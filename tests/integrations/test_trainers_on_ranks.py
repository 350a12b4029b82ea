"""The trainers on two real ranks, which take the batches in turns: the odd ones are rank 1's."""

import contextlib
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, PartialState
from diverging_task import SOUND_LOSS, STEPS, Regressor, held_out_loss, regression, rising_rate
from launcher import on_ranks
from lightning.pytorch.strategies import ModelParallelStrategy
from tiny_task import FAULTS, Net, assert_same, batches, optimizer_and_scheduler, plain_loop
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, fully_shard
from trainer_runs import (
    OVERFLOWING_SCALE,
    Module,
    Transformers,
    TwoOptimizers,
    accelerate_loop,
    lightning_trainer,
    loader_of_this_rank,
    make_accelerator,
    only,
    own_process_settings,
    training_arguments,
)

import gradsan
from gradsan.integrations.lightning import GuardCallback


def as_launched():
    """The trainers look for what torchrun sets, and then use the process group that they find."""
    return own_process_settings(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", LOCAL_WORLD_SIZE="2")


def train(trainer, *args, **kwargs):
    with as_launched():
        run = trainer.train(*args, extra=dict(trainer.two_ranks), **kwargs)
    dist.barrier()  # until rank 0 has written its files
    return run


def assert_like_one_process(model, data, leave_out, per_step=2, clip=None):
    expected, norms = plain_loop(data, leave_out, per_step, clip)
    assert_same(model, expected, atol=1e-6, buffers=False)
    assert all(buffer.isfinite().all() for buffer in model.buffers())
    return norms


@pytest.mark.parametrize("precision", ["float32", "float16"])
@on_ranks(2)
def test_a_healthy_run_ends_bit_for_bit_where_the_unguarded_one_does(trainer, tmp_path, precision):
    bare, guarded = (
        train(trainer, tmp_path, batches(32), callback, accumulate=2, precision=precision)
        for callback in (None, trainer.GuardCallback())
    )
    assert_same(guarded.model, bare.model)
    assert not torch.equal(guarded.model.fc.weight, Net().fc.weight)


@pytest.mark.parametrize("fault", FAULTS[:2])
@on_ranks(2)
def test_a_fault_on_one_rank_is_skipped_by_both_and_explained_by_that_one(trainer, tmp_path, fault):
    data, callback = batches(12, {5: fault}), trainer.GuardCallback(explain=True, accumulate=False)
    run = train(trainer, tmp_path, data, callback, accumulate=2, clip=0.5)

    norms = assert_like_one_process(run.model, data, {1}, per_step=4, clip=0.5)
    assert callback.guard.last.norm == pytest.approx(norms[-1], 1e-5)
    assert (callback.guard.counts.steps, callback.guard.counts.skipped) == (3, 1)
    assert callback.origin.found == (dist.get_rank() == 1)


def on_two_ranks_without(data, unseen, sharded=False):
    """A plain loop with three passes to a step. Under DDP, each step's gradients are averaged once."""
    model = Net()
    if sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer, scheduler = optimizer_and_scheduler(model)
    for index, batch in enumerate(data[dist.get_rank() :: 2]):
        if index not in unseen:
            (model(**batch)["loss"] / 3).backward()
        if index % 3 == 2:
            for parameter in () if sharded else model.parameters():
                dist.all_reduce(parameter.grad.div_(2))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return model


SCATTERED = {1: "input", 8: "spike", 17: "gradient"}  # a step's first, middle and last pass
SCATTERED_PASSES = {0, 4, 8}


@on_ranks(2)
def test_under_ddp_only_the_bad_passes_are_lost_and_their_rank_explains(trainer, tmp_path):
    data, callback = batches(24, SCATTERED), trainer.GuardCallback(explain=True)
    run = train(trainer, tmp_path, data, callback, accumulate=3)
    assert_same(run.model, on_two_ranks_without(data, SCATTERED_PASSES), buffers=False)
    assert (callback.guard.counts.dropped, callback.guard.counts.skipped) == (3, 0)
    assert callback.rows == ([0] if dist.get_rank() else None)


@on_ranks(2)
def test_under_a_scaler_one_ranks_nan_loss_is_taken_back_and_its_overflow_costs_the_step(trainer, tmp_path):
    def run(faults):
        data, callback = batches(18, faults), trainer.GuardCallback()
        for index, batch in enumerate(data):
            batch["weight"] = torch.tensor(1e3 if index == 7 else 1e-3)  # rank 1 overflows, in step 2
        train(trainer, tmp_path, data, callback, accumulate=3, precision="float16")
        counts = callback.guard.counts
        return counts.overflows, counts.dropped, counts.skipped, callback.guard.last._verdict.loss_scale

    assert run({}) == (1, 0, 0, OVERFLOWING_SCALE / 2)
    assert run({3: "input", 10: "input"}) == (1, 2, 0, OVERFLOWING_SCALE / 2)


@on_ranks(2)
def test_auto_is_off_on_all_ranks_if_one_is_short_of_memory(trainer, tmp_path):
    callback = trainer.GuardCallback()
    with patch("gradsan.integrations.memory.free_host_bytes", lambda: 1000 if dist.get_rank() else 1e12):
        train(trainer, tmp_path, batches(8, {0: "input"}), callback, accumulate=2)
    assert (callback.guard.counts.dropped, callback.guard.counts.skipped) == (0, 1)


@on_ranks(2)
def test_both_ranks_roll_back_together_and_resume_under_the_limit(trainer, tmp_path):
    data, whole, resumed = regression(2 * STEPS), *(trainer.GuardCallback(rollback=True) for _ in "ab")
    options = {"optimize": rising_rate, "log_every": 50}
    run = train(trainer, tmp_path, data, whole, Regressor(), save_every=STEPS - 20, **options)
    again = train(trainer, tmp_path, data, resumed, Regressor(), resume_at=STEPS - 20, **options)

    assert held_out_loss(run.model) < SOUND_LOSS
    assert resumed.guard.counts.rollbacks == whole.guard.counts.rollbacks > 0
    assert_same(again.model, run.model)
    of_rank_0 = run.model.out.weight.detach().clone()
    dist.broadcast(of_rank_0, 0)
    assert torch.equal(run.model.out.weight, of_rank_0)


@on_ranks(2)
def test_both_ranks_stop_together(trainer, tmp_path):
    with pytest.raises(gradsan.NonFiniteError, match="step 3"):
        train(trainer, tmp_path, batches(10, {3: "input", 5: "input"}), trainer.GuardCallback(patience=2))


@on_ranks(2)
def test_both_ranks_resume_with_the_guards_state(trainer, tmp_path):
    data, callback = batches(8, {0: "loss", 1: "loss"}), trainer.GuardCallback()
    train(trainer, tmp_path, data, trainer.GuardCallback(), save_every=2)
    run = train(trainer, tmp_path, data, callback, resume_at=2)
    assert_like_one_process(run.model, data, {0})
    assert (callback.guard.counts.steps, callback.guard.counts.skipped) == (4, 1)


@on_ranks(2)
def test_without_waiting_a_stop_at_the_last_step_is_raised_on_every_rank(trainer, tmp_path):
    callback = trainer.GuardCallback(wait=False, on_nonfinite="raise")
    with pytest.raises(gradsan.NonFiniteError, match=r"step 3 .*stopped"):
        train(trainer, tmp_path, batches(6, {5: "input"}), callback, fused=True)


@pytest.mark.parametrize("fault", FAULTS)
@on_ranks(2)
def test_a_guard_made_before_accelerates_prepare_finds_the_other_rank(fault):
    data = batches(8, {3: fault})
    with as_launched():
        accelerator = make_accelerator()
        accelerator.step_scheduler_with_optimizer = False  # or it would step once for each rank
        model, guard = accelerate_loop(accelerator, data, {})
    assert_like_one_process(model, data, {1})
    assert (guard.counts.steps, guard.counts.skipped) == (4, 1)


@on_ranks(2)
def test_of_lightnings_two_manual_optimizers_one_skips_on_both_ranks():
    data = batches(12, {7: "input"})  # on rank 1, the second optimizer's turn in the second step
    pairs = [{0: data[index], 1: data[index + 1]} for index in range(0, 12, 2)]
    guarded, expected, callback = TwoOptimizers(), TwoOptimizers(leave_out={3}), GuardCallback(explain=True)
    for module, each in ((guarded, callback), (expected, None)):
        with as_launched():
            trainer = lightning_trainer(each, strategy="ddp_find_unused_parameters_true", devices=2)
            trainer.fit(module, loader_of_this_rank(pairs))
    assert_same(guarded, expected)
    assert [guard.counts.skipped for guard in callback.guards] == [0, 1]
    assert callback.origin.found == (dist.get_rank() == 1)


class Sharded(Module):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def fit_sharded(data, callback, **options):
    module, strategy = Sharded(Net()), ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    with as_launched():
        trainer = lightning_trainer(callback, strategy=strategy, devices=2, **options)
        trainer.fit(module, loader_of_this_rank(data))
    return module.net


@on_ranks(2)
def test_lightnings_fsdp2_is_clipped_by_the_global_norm_and_skips_together():
    data = batches(8, {3: "gradient"})
    assert_like_one_process(
        gathered(fit_sharded(data, GuardCallback(), gradient_clip_val=0.5)), data, {1}, clip=0.5
    )


@on_ranks(2)
def test_under_lightnings_fsdp2_only_the_bad_passes_are_lost():
    data = batches(24, SCATTERED)
    model = fit_sharded(data, GuardCallback(), accumulate_grad_batches=3)
    assert_same(gathered(model), gathered(on_two_ranks_without(data, SCATTERED_PASSES, sharded=True)))


@on_ranks(2)
def test_explain_is_refused_for_a_sharded_model():
    with pytest.raises(ValueError, match=r"explain=True.*sharded"):
        fit_sharded(batches(2), GuardCallback(explain=True))


@contextlib.contextmanager
def fsdp_on_the_cpu():
    """Accelerate takes up an FSDP plugin only on accelerators, though all that follows works on the CPU."""
    initialise = AcceleratorState.__init__

    def with_plugin(state, *args, fsdp_plugin=None, **kwargs):
        initialise(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin:
            state.fsdp_plugin = fsdp_plugin
            for shared in (state, PartialState()):
                shared.distributed_type, shared.device = DistributedType.FSDP, torch.device("cpu")

    with as_launched(), patch.object(AcceleratorState, "__init__", with_plugin):
        yield


def gathered(model):
    whole = Net()
    whole.load_state_dict(get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)))
    return whole


@pytest.mark.parametrize("version", [1, 2])
@on_ranks(2)
def test_a_guard_made_before_accelerate_shards_the_model_clips_and_skips_together(version):
    data, options = batches(8, {3: "gradient"}), {"use_orig_params": True} if version == 1 else {}
    with fsdp_on_the_cpu():
        plugin = FullyShardedDataParallelPlugin(fsdp_version=version, **options)
        accelerator = Accelerator(cpu=True, fsdp_plugin=plugin, step_scheduler_with_optimizer=False)
        _, guard = accelerate_loop(accelerator, data, {"max_norm": 0.5})
    [sharded] = accelerator._models
    assert isinstance(sharded, FullyShardedDataParallel if version == 1 else FSDPModule)
    assert_like_one_process(gathered(sharded), data, {1}, clip=0.5)
    assert guard.incident.bad == ["out.bias"]


class OwnOptimizer(transformers.Trainer):
    """Under FSDP the trainer takes no ready-made optimizer."""

    def create_optimizer(self, model=None):
        self.optimizer, self.lr_scheduler = optimizer_and_scheduler(model or self.model)
        return self.optimizer


@pytest.mark.parametrize("version", [1, 2])
@on_ranks(2)
def test_the_transformers_trainer_under_fsdp_clips_and_skips_together(tmp_path, version):
    data, callback = batches(12, {5: "gradient"}), Transformers.GuardCallback()
    config = {"version": version, "auto_wrap_policy": "NO_WRAP", "sync_module_states": False}
    options = {"ddp_backend": "gloo", "gradient_accumulation_steps": 2, "max_grad_norm": 0.5}
    with fsdp_on_the_cpu():
        arguments = training_arguments(tmp_path, fsdp=True, fsdp_config=config, **options)
        trainer = OwnOptimizer(Net(), arguments, only, data, callbacks=[callback])
        trainer.train()
    assert isinstance(trainer.model, FullyShardedDataParallel if version == 1 else FSDPModule)
    norms = assert_like_one_process(gathered(trainer.model), data, {1}, per_step=4, clip=0.5)
    assert callback.guard.last.norm == pytest.approx(norms[-1], 1e-5)
    assert callback.guard.incident.bad == ["out.bias"]


@pytest.mark.parametrize(("accumulate", "syncs"), [(True, False), ("auto", True)])
@on_ranks(2)
def test_the_transformers_trainer_under_fsdp2_loses_only_the_bad_passes(tmp_path, accumulate, syncs):
    data, callback = batches(24, SCATTERED), Transformers.GuardCallback(accumulate=accumulate)
    config = {"version": 2, "auto_wrap_policy": "NO_WRAP", "sync_module_states": False}
    options = {"ddp_backend": "gloo", "gradient_accumulation_steps": 3, "max_grad_norm": 0}
    options["accelerator_config"] = {"gradient_accumulation_kwargs": {"sync_each_batch": syncs}}
    with fsdp_on_the_cpu():
        arguments = training_arguments(tmp_path, fsdp=True, fsdp_config=config, **options)
        trainer = OwnOptimizer(Net(), arguments, only, data, callbacks=[callback])
        trainer.train()
        assert trainer.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False) == syncs
    assert_same(gathered(trainer.model), gathered(on_two_ranks_without(data, SCATTERED_PASSES, sharded=True)))
