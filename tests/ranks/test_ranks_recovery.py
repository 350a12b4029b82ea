"""accumulate() and rollback=True on several ranks. A fault is on the last rank alone."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from launcher import on_ranks
from parallel import NAN, Run, assert_all_agree, assert_same, local, under, warnings_of_all

import gradsan


@contextlib.contextmanager
def syncing(run, syncs):
    if run.kind == "fsdp2":
        run.model.set_requires_gradient_sync(syncs)
    with contextlib.nullcontext() if syncs or run.kind == "fsdp2" else run.model.no_sync():
        yield


def window(run, passes, bad=None, no_sync=False):
    run.optimizer.zero_grad()
    for index in passes:
        with syncing(run, not no_sync or index == passes[-1]):
            run.backward(index, poison=index == bad)
            if isinstance(run.optimizer, gradsan.Guard):
                run.optimizer.accumulate()
    run.optimizer.step()


def without_buffers(run):
    return [
        tensor for tensor in run.snapshot() if tensor.shape != (4,) or not torch.equal(tensor, run.net.level)
    ]


@pytest.mark.parametrize("bad", [0, 1, 2])
@pytest.mark.parametrize(
    ("kind", "no_sync"),
    [("ddp", True), *((kind, False) for kind in ("ddp", "zero", "fsdp2", "fsdp1", "fsdp1-flat"))],
)
@on_ranks(2)
def test_bad_pass_is_taken_back_on_every_rank(kind, no_sync, bad):
    guarded, bare = Run(kind), Run(kind, guarded=False)
    with warnings_of_all() as warnings:
        for _ in range(2):
            window(guarded, [0, 1, 2], bad, no_sync)
            window(bare, [index for index in range(3) if index != bad], no_sync=no_sync)
    assert_same(without_buffers(guarded), without_buffers(bare))
    assert gradsan.scan(guarded.snapshot()).finite and guarded.optimizer.counts.dropped == 2
    assert len(warnings) == 2 and f"micro-batch {bad + 1} of 3" in warnings[0] and "on rank 1" in warnings[0]


@pytest.mark.parametrize("bad", [0, 2])
@under("fsdp2", "fsdp1", "fsdp1-flat")
def test_fsdp_that_does_not_reduce_each_pass_keeps_the_ranks_sound(kind, bad):
    run = Run(kind)
    window(run, [0, 1, 2], bad, no_sync=True)
    window(run, [0, 1, 2], no_sync=True)
    assert gradsan.scan(run.snapshot()).finite and not run.optimizer.last.skipped
    assert run.optimizer.counts.dropped >= 1
    assert_all_agree(run.optimizer.guard_state_dict())


@on_ranks(2)
def test_accumulate_is_refused_under_a_join():
    run = Run("ddp")
    with pytest.raises(ValueError, match="Join"), run.model.join():
        window(run, [0, 1])


@pytest.mark.parametrize("value", [NAN, 1e37])
@under("ddp", "zero", "fsdp2", "fsdp1", "fsdp1-flat", "fsdp2-tp")
def test_weight_that_breaks_on_one_rank_takes_all_back_to_the_same_step(kind, value):
    run, past = Run(kind, rollback=True), {}
    # Under ZeRO the rank that owns a weight overwrites the others' at each update.
    is_hit = dist.get_rank() == 0 if kind == "zero" else run.is_last
    with warnings_of_all() as warnings:
        for step in range(40):
            if step == 25 and is_hit:
                next(local(p) for p in run.model.parameters() if local(p).numel()).view(-1)[0] = value
            run.step(step)
            if (back := run.optimizer.last.rolled_back) is not None:
                break
            past[step + 1] = run.snapshot()
    assert_all_agree((step, back))
    assert_same(run.snapshot(), past[back])
    assert sum("rolled back" in text for text in warnings) == 1
    run.step(40)
    assert (run.optimizer.last.skipped, run.optimizer.last.lr_scale) == (False, 1)


@under("ddp", "fsdp2", "fsdp1")
def test_divergence_lowers_the_rate_on_every_rank(kind):
    run = Run(kind, rollback=True, optimizer=torch.optim.SGD)
    for step in range(120):
        run.optimizer.param_groups[0]["lr"] = 0.05 if step < 50 else 3.0
        run.optimizer.zero_grad()
        run.optimizer.watch(loss=(loss := run.backward(step)))
        run.optimizer.step()
    dist.all_reduce(loss := loss.detach())
    assert loss < 0.5 and run.optimizer.last.lr_scale < 0.5
    assert_all_agree(run.optimizer.guard_state_dict())


@on_ranks(2)
def test_one_rank_may_load_alone_under_rollback():
    run = Run("ddp", rollback=True)
    for step in range(30):
        if step == 15 and run.is_last:
            run.net.load_state_dict(run.net.state_dict())
        run.step(step)
    assert (run.optimizer.counts.steps, run.optimizer.counts.rollbacks) == (30, 0)
