"""What is special to DDP: no_sync, Join, the hook that names the rank, and wait=False."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from launcher import on_ranks
from parallel import (
    FUSED,
    NAN,
    Net,
    Run,
    assert_all_agree,
    assert_same,
    batch,
    collectives,
    from_all,
    loss_of,
    under,
    warnings_of_all,
)
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import gradsan


def accumulate(run, step, poison=False, no_sync=True):
    """Two passes, of which the first may be poisoned."""
    run.optimizer.zero_grad()
    with run.model.no_sync() if no_sync else contextlib.nullcontext():
        run.backward(2 * step, poison=poison)
    run.backward(2 * step + 1)
    run.optimizer.step()


@on_ranks(2)
def test_a_bad_batch_under_no_sync_is_left_out_on_every_rank():
    guarded, bare = Run("ddp"), Run("ddp", guarded=False)
    for step in range(3):
        accumulate(guarded, step, poison=step == 1)
        if step != 1:
            accumulate(bare, step)
    assert guarded.optimizer.counts.skipped == 1
    assert_same(guarded.snapshot(), bare.snapshot())


@on_ranks(2)
def test_a_guard_made_before_the_wrapping_finds_the_group_of_its_ddp():
    groups = [dist.new_group([rank]) for rank in range(2)]  # two jobs, which must not hear of each other
    net = Net()
    optimizer = gradsan.guard(torch.optim.AdamW(net.parameters()), net)
    model = DistributedDataParallel(net, process_group=groups[dist.get_rank()])
    loss_of(model(batch(0, 0))).backward()
    optimizer.watch(kl=NAN if dist.get_rank() else 0.0)
    with warnings_of_all() as warnings:
        optimizer.step()
    assert from_all(optimizer.last.skipped) == [False, True] and len(warnings) == 1


@on_ranks(2)
def test_ranks_that_average_by_hand_agree_on_a_watched_term():
    net = Net()
    optimizer = gradsan.guard(torch.optim.AdamW(net.parameters()), net)
    loss_of(net(batch(0, 0))).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in net.parameters()]).item()
    optimizer.watch(kl=NAN if dist.get_rank() else None)
    optimizer.step()
    assert optimizer.last.skipped and optimizer.last.norm == pytest.approx(norm, rel=1e-5)


@on_ranks(2)
def test_a_gradient_that_ddp_does_not_average_is_agreed_on():
    run, temperature = Run("ddp", guarded=False), nn.Parameter(torch.ones(()))
    run.optimizer = gradsan.guard(torch.optim.AdamW([*run.model.parameters(), temperature]), run.model)
    run.backward(0)
    temperature.grad = torch.tensor(NAN if run.is_last else 1.0)
    run.optimizer.step()
    assert run.optimizer.last.skipped


@pytest.mark.parametrize("terms", [{"aux": None}, {}, None], ids=["None", "nothing", "no call"])
@on_ranks(2)
def test_a_rank_may_have_no_term_to_watch(terms):
    guarded, bare = Run("ddp"), Run("ddp", guarded=False)
    for step in range(4):
        guarded.optimizer.zero_grad()
        own = {"aux": guarded.backward(step)}
        if (given := terms if guarded.is_last and step == 2 else own) is not None:
            guarded.optimizer.watch(**given)
        guarded.optimizer.step()
        bare.step(step)
    assert_same(guarded.snapshot(), bare.snapshot())


@pytest.mark.parametrize("wrapped_first", [True, False])
@on_ranks(2)
def test_a_parameter_that_one_rank_alone_trains_is_part_of_the_verdict_of_all(wrapped_first):
    net, probe = Net(), nn.Parameter(torch.ones(()))
    model = DistributedDataParallel(net) if wrapped_first else None
    optimizer = gradsan.guard(torch.optim.SGD([*net.parameters(), *[probe] * dist.get_rank()], 0.1), net)
    model = model or DistributedDataParallel(net)
    for step, factor in enumerate([1, NAN, 1]):
        optimizer.zero_grad()
        (loss_of(model(batch(step, dist.get_rank()))) + probe * factor).backward()
        optimizer.step()
    assert optimizer.counts.skipped == 1
    assert_all_agree(net.up.weight.tolist())


@pytest.mark.parametrize("when", ["after backward, on one rank", "before backward, on all"])
@under("ddp", "fsdp2")
def test_a_closure_that_raises_costs_its_step_on_every_rank(kind, when):
    guarded, bare, errors = Run(kind), Run(kind, guarded=False), []

    def closure():
        if step == 1 and when.startswith("before"):
            raise torch.OutOfMemoryError
        guarded.optimizer.zero_grad()
        loss = guarded.backward(step)
        if step == 1 and guarded.is_last:
            raise torch.OutOfMemoryError
        return loss

    for step in range(3):
        try:
            guarded.optimizer.step(closure)
        except torch.OutOfMemoryError:
            errors.append(step)
        if step != 1:
            bare.step(step)
    assert errors == [1] * (guarded.is_last or when.startswith("before"))
    assert_same(guarded.snapshot(), bare.snapshot())
    assert_all_agree(guarded.optimizer.guard_state_dict())


@on_ranks(2)
def test_local_sgd_whose_gradients_differ_skips_on_every_rank():
    net = Net()
    inner = PostLocalSGDOptimizer(torch.optim.SGD(net.parameters()), PeriodicModelAverager(period=2))
    optimizer = gradsan.guard(inner, net)
    for step in range(3):
        optimizer.zero_grad()
        (loss_of(net(batch(step, dist.get_rank()))) * (NAN if step == dist.get_rank() == 1 else 1)).backward()
        optimizer.step()
    assert (optimizer.counts.skipped, inner.averager.step) == (1, 2)


# Join. Rank 0 runs out of data first, so the fault comes when the rank that usually reports has left.


def uneven(run, poisoned=None, watch=False):
    for step in range(5 if run.is_last else 2):
        run.optimizer.zero_grad()
        loss = run.backward(step, poison=step == poisoned)
        if watch:
            run.optimizer.watch(loss=loss)
        run.optimizer.step()


@on_ranks(2)
def test_plain_ddp_needs_nothing_more_under_join():
    run = Run("ddp")
    with warnings_of_all() as warnings, run.model.join():
        uneven(run, poisoned=3)
    assert from_all(run.optimizer.counts.skipped) == [0, 1] and len(warnings) == 1
    assert gradsan.scan(run.snapshot()).finite

    run.optimizer.watch(loss=run.backward(5))  # the Join is over, though DDP keeps its settings
    run.optimizer.step()
    assert not run.optimizer.last.skipped


@under("ddp", "zero")
def test_a_guard_in_the_join_keeps_the_ranks_that_have_left_in_step(kind):
    run = Run(kind, max_norm="auto")
    gradsan.name_ranks(run.model)
    with warnings_of_all() as warnings, Join([run.model, run.optimizer]):
        uneven(run, poisoned=3, watch=True)
    assert (run.optimizer.counts.steps, run.optimizer.counts.skipped) == (5, 1)
    assert_all_agree(run.optimizer.guard_state_dict())
    assert len(warnings) == 1 and "First seen on rank 1" in warnings[0]

    before = run.snapshot()
    run.step(5, poison=True)
    assert_same(run.snapshot(), before)  # the buffers that the Join left, not those from before it


@under("ddp", "zero")
def test_a_healthy_run_under_join_is_the_unguarded_one(kind):
    runs = [Run(kind), Run(kind, guarded=False)]
    for run in runs:
        with Join([run.model, run.optimizer] if run is runs[0] or kind == "zero" else [run.model]):
            uneven(run)
    assert_same(runs[0].snapshot(), runs[1].snapshot())
    if runs[1].is_last:
        norm = torch.nn.utils.get_total_norm(runs[1].gradients()).item()
        assert runs[0].optimizer.last.norm == pytest.approx(norm, rel=1e-5)


@on_ranks(2)
def test_a_rank_that_has_left_follows_accumulation_and_raises_with_the_others():
    run = Run("ddp", patience=2)
    with pytest.raises(gradsan.NonFiniteError, match="step 4 stopped"), Join([run.model, run.optimizer]):
        for step in range(5 if run.is_last else 1):
            accumulate(run, step, poison=step >= 2)


@pytest.mark.parametrize("need", ["watch", "auto", "zero"])
@on_ranks(2)
def test_a_join_that_would_hang_or_split_the_ranks_is_refused(need):
    run = Run("zero" if need == "zero" else "ddp", skip_norm="auto" if need == "auto" else None)
    with pytest.raises(ValueError, match=r"Join\(\[model, optimizer\]\)"), run.model.join():
        uneven(run, watch=need == "watch")
    with pytest.raises(ValueError, match="first"):
        Join([run.optimizer, run.model])


@on_ranks(2)
def test_zero_that_steps_during_the_backward_pass_is_refused():
    inner = ZeroRedundancyOptimizer(Net().parameters(), torch.optim.AdamW, overlap_with_ddp=True)
    with pytest.raises(ValueError, match="during the backward pass"):
        gradsan.guard(inner)


@on_ranks(2)
def test_summary_shows_this_ranks_part_of_zeros_state():
    run = Run("zero")
    run.step(0)
    rows = [row for row in gradsan.summary(run.model, run.optimizer).rows if row["kind"] == "state"]
    held = [tensor for state in run.inner.optim.state.values() for tensor in state.values()]
    assert sum(row["numel"] for row in rows) == sum(tensor.numel() for tensor in held) > 0


# The hook


@on_ranks(4)
def test_the_hook_names_the_rank_and_counts_its_faults(tmp_path):
    run = Run("ddp", incident_dir=tmp_path)
    gradsan.name_ranks(run.model)
    with warnings_of_all() as warnings:
        for step, faulty in enumerate([[], [2], [], [2], [1, 2]]):
            run.optimizer.zero_grad()
            run.backward(step, times=NAN if dist.get_rank() in faulty else 1.0)
            run.optimizer.step()
    assert [message[message.index("First") : message.index(". Weights")] for message in warnings] == [
        "First seen on rank 2 (1 fault so far)",
        "First seen on rank 2 (2 faults so far)",
        "First seen on rank 1 (1 fault so far), rank 2 (3 faults so far)",
    ]
    for incident in (run.optimizer.incident, gradsan.Incident.load(max(tmp_path.iterdir()))):
        assert (incident.source_ranks, incident.faults_by_rank) == ([1, 2], [0, 1, 3, 0])


@pytest.mark.parametrize("no_sync", [True, False])
@on_ranks(2)
def test_the_hook_names_the_rank_under_accumulation(no_sync):
    run = Run("ddp")
    gradsan.name_ranks(run.model)
    accumulate(run, 0, poison=True, no_sync=no_sync)
    assert run.optimizer.incident.source_ranks == [1]


@on_ranks(2)
def test_the_hook_names_the_rank_of_a_finite_spike_in_any_bucket():
    net = Net()
    model = DistributedDataParallel(net, bucket_cap_mb=1e-5, gradient_as_bucket_view=True)
    gradsan.name_ranks(model)
    optimizer = gradsan.guard(torch.optim.AdamW(net.parameters()), net)
    for step in range(3):  # DDP splits its buckets after the first
        if step == 2 and dist.get_rank() == 1:
            net.up.bias.register_hook(lambda gradient: gradient * 1e12)
        optimizer.zero_grad()
        loss_of(model(batch(step, dist.get_rank()))).backward()
        optimizer.step()
    assert (optimizer.last.reason, optimizer.incident.source_ranks) == ("spike", [1])


@pytest.mark.parametrize("hook", [None, fp16_compress_hook], ids=["plain", "compressed"])
@on_ranks(2)
def test_the_hook_changes_no_bit_of_a_healthy_run(hook):
    guarded, bare = Run("ddp"), Run("ddp", guarded=False)
    gradsan.name_ranks(guarded.model, hook)
    if hook:
        bare.model.register_comm_hook(None, hook)
    for step in range(3):
        guarded.step(step)
        bare.step(step)
    assert_same(guarded.snapshot(), bare.snapshot())
    guarded.backward(3)
    with collectives() as sizes:
        guarded.optimizer.step()
    assert sizes == [128]


@on_ranks(2)
def test_the_hook_is_refused_without_ddp_or_beside_another():
    with pytest.raises(ValueError, match="DistributedDataParallel"):
        gradsan.name_ranks(Net())
    model = DistributedDataParallel(Net())
    model.register_comm_hook(None, fp16_compress_hook)
    with pytest.raises(ValueError, match="already"):
        gradsan.name_ranks(model)


# wait=False


@on_ranks(2)
def test_plain_ddp_gets_the_same_weights_without_waiting():
    late, prompt = Run("ddp", optimizer=FUSED, wait=False), Run("ddp", optimizer=FUSED)
    for run in (late, prompt):
        with warnings_of_all() as warnings:
            for step in range(5):
                run.step(step, poison=step == 2)
        assert len(warnings) == 1 and run.optimizer.counts.skipped == 1
    assert_same(late.snapshot(), prompt.snapshot())


@on_ranks(2)
def test_without_waiting_all_ranks_raise_at_the_same_step():
    run = Run("ddp", optimizer=FUSED, wait=False, patience=2)
    with pytest.raises(gradsan.NonFiniteError, match="step 3 stopped"):
        for step in range(10):
            run.step(step, poison=step > 0)
    assert_all_agree(step)
