"""The guard's promises under each kind of parallelism. A fault is on the last rank alone."""

import json
import pickle

import pytest
import torch
import torch.distributed as dist
from parallel import (
    INF,
    NAN,
    WORLDS,
    Run,
    assert_all_agree,
    assert_same,
    collectives,
    from_all,
    local,
    under,
    warnings_of_all,
)
from torch.amp import GradScaler
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

import gradsan

AGREEING = [kind for kind in WORLDS if kind != "ddp"]  # those that make an all-reduce at every step


@under()
def test_a_healthy_run_is_bit_for_bit_the_unguarded_one(kind):
    guarded, bare = Run(kind), Run(kind, guarded=False)
    with warnings_of_all() as warnings:
        for step in range(3):
            guarded.step(step)
            bare.step(step)
    assert_same(guarded.snapshot(), bare.snapshot())
    assert not warnings


@under()
def test_every_rank_clips_on_the_single_process_norm(kind):
    run = Run(kind, max_norm=0.01, optimizer=torch.optim.SGD)
    run.step(0)
    assert run.optimizer.last.norm == pytest.approx(run.whole_norm(0), rel=1e-5)
    assert run.optimizer.last.clipped
    assert_all_agree(run.optimizer.last.norm)

    bare = Run(kind, guarded=False, optimizer=torch.optim.SGD)
    bare.step(0, times=0.01 / run.whole_norm(0))
    torch.testing.assert_close(run.gradients(), [local(g) for g in whole_shards(bare)], rtol=1e-4, atol=1e-9)


def whole_shards(run):
    """The gradients, with partial sums added up."""
    for parameter in run.model.parameters():
        if hasattr(parameter.grad, "placements"):
            parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
    return run.gradients()


@under()
def test_one_rank_s_bad_batch_leaves_no_trace_on_any_and_one_warning(kind, tmp_path):
    run = Run(kind, incident_dir=tmp_path)
    run.step(0)
    before = run.snapshot()
    with warnings_of_all() as warnings:
        run.step(1, poison=True)
    last, incident = run.optimizer.last, run.optimizer.incident
    assert (last.skipped, last.reason) == (True, "gradient")
    assert_same(run.snapshot(), before)
    assert not any(gradient.any() for gradient in run.gradients())
    assert_all_agree((last.bad, incident.bad, incident.gradients))
    assert ("up._flat_param" if kind == "fsdp1-flat" else "up.weight") in last.bad
    assert incident.rank == dist.get_rank()
    assert len(warnings) == 1 and warnings[0].startswith("step 2 skipped")
    assert [gradsan.Incident.load(path).rank for path in tmp_path.iterdir()] == [0]
    run.step(2)
    assert not run.optimizer.last.skipped


@under(*AGREEING)
def test_a_bad_value_in_one_rank_s_shard_stops_the_step_everywhere(kind):
    run = Run(kind)
    run.step(0)
    before = run.snapshot()
    run.backward(1)
    if run.is_last:
        run.gradients()[-1].view(-1)[0] = INF
    run.optimizer.step()
    assert run.optimizer.last.reason == "gradient"
    assert_same(run.snapshot(), before)
    assert_all_agree(run.optimizer.last.bad)
    (offender,) = [tensor for tensor in run.optimizer.incident.gradients if tensor.nonfinite]
    assert (offender.posinf, [offender.name]) == (1, run.optimizer.last.bad)


@under("fsdp2", "fsdp1-hybrid", "fsdp2-tp", "tp")
def test_an_incident_gives_the_figures_of_whole_tensors(kind):
    run = Run(kind, skip_norm=1e-3)
    run.step(0)
    found = {tensor.name: tensor for tensor in run.optimizer.incident.gradients}
    whole = run.whole_gradients(0)
    assert run.optimizer.last.reason == "spike" and found.keys() == whole.keys()
    for name, gradient in whole.items():
        assert found[name].numel == gradient.numel()
        assert found[name].norm == pytest.approx(gradient.norm().item(), rel=1e-4)
        assert found[name].max_abs == pytest.approx(gradient.abs().max().item(), rel=1e-2)


@under("fsdp2", "fsdp1-hybrid")
def test_one_huge_value_is_a_spike_everywhere_even_at_the_first_step(kind):
    run = Run(kind)
    run.backward(0)
    if run.is_last:
        run.gradients()[0].view(-1)[0] = 2e19
    run.optimizer.step()
    assert run.optimizer.last.reason == "spike"


@under("fsdp2", "fsdp1")
def test_a_shard_that_is_all_bad_is_repaired_if_another_has_good_values(kind):
    run = Run(kind, on_nonfinite="zero")
    run.backward(0)
    spoiled = sum(gradient.fill_(NAN).numel() for gradient in run.gradients()) if run.is_last else 0
    with warnings_of_all() as warnings:
        run.optimizer.step()
    assert not run.optimizer.last.skipped
    assert run.optimizer.last.repaired == sum(from_all(spoiled))
    assert gradsan.scan(run.snapshot()).finite and len(warnings) == 1


@under()
def test_term_that_is_finite_on_some_ranks_does_not_cost_the_step(kind):
    run = Run(kind)
    with warnings_of_all() as warnings:
        run.optimizer.watch(loss=run.backward(0), kl=NAN if run.is_last else 1.0)
        run.optimizer.step()
    assert not run.optimizer.last.skipped
    assert warnings == ['step 1: loss term "kl" was NaN in some of its values. The step was taken.']


@under()
def test_one_rank_s_bad_loss_term_skips_the_step_everywhere_and_names_the_rank(kind):
    run = Run(kind)
    before = run.snapshot()
    with warnings_of_all() as warnings:
        run.optimizer.watch(loss=run.backward(0), kl=NAN if run.is_last else None)
        run.optimizer.note(batch=f"of rank {dist.get_rank()}")
        run.optimizer.step()
    last_rank = dist.get_world_size() - 1
    assert (run.optimizer.last.reason, run.optimizer.last.bad) == ("loss", ["kl"])
    assert run.optimizer.last.norm == pytest.approx(run.whole_norm(0), rel=1e-5)
    assert_same(run.snapshot(), before)
    assert warnings == [
        f'step 1 (batch=of rank {last_rank}) skipped: loss term "kl" was NaN. '
        f"First seen on rank {last_rank} (1 fault so far). Weights are unchanged."
    ]


@under()
def test_one_rank_s_bad_buffer_is_restored_and_the_step_is_taken_everywhere(kind):
    run = Run(kind)
    run.step(0)
    before = run.net.level.clone()
    run.backward(1)
    if run.is_last:
        run.net.level[0] = NAN
    with warnings_of_all() as warnings:
        run.optimizer.step()
    assert not run.optimizer.last.skipped
    assert torch.equal(run.net.level, before) == run.is_last
    assert len(warnings) == 1 and "1 NaN in level" in warnings[0]


@under("fsdp2")
def test_a_buffer_that_goes_bad_at_every_step_on_one_rank_stops_every_rank(kind):
    run = Run(kind, patience=1)
    with pytest.raises(gradsan.NonFiniteError, match=r"step 10 stopped.*level"):
        for step in range(20):
            run.backward(step)
            run.net.level[0] = NAN if run.is_last else 0.0
            run.optimizer.step()


@under()
def test_every_rank_raises_at_the_same_step_with_the_same_evidence(kind):
    run = Run(kind, patience=2)
    run.step(0, poison=True)
    with pytest.raises(gradsan.NonFiniteError, match="2 bad steps in a row") as raised:
        run.step(1, poison=True)
    assert_all_agree(pickle.loads(pickle.dumps(raised.value)).incident.bad)
    assert_all_agree(run.optimizer.guard_state_dict())


@under(*AGREEING)
def test_state_that_is_broken_on_one_rank_stops_every_rank(kind):
    run = Run(kind, check_weights_every=1)
    run.step(0)
    if run.is_last:
        moments = (local(entry["exp_avg_sq"]) for entry in run.state().values())
        next(moment for moment in moments if moment.numel()).view(-1)[0] = INF
    with warnings_of_all() as warnings:
        run.step(1)
    assert len(warnings) == 1 and "exp_avg_sq" in warnings[0]
    with pytest.raises(gradsan.NonFiniteError, match=r"1 Inf in \S+exp_avg_sq") as raised:
        run.step(2)
    incident = raised.value.incident
    assert (incident.reason, incident.source_ranks) == ("update", [dist.get_world_size() - 1])


@under("fsdp2", "fsdp1", "fsdp2-tp")
def test_a_weight_that_is_broken_on_one_rank_stops_every_rank_at_once(kind):
    run = Run(kind)
    run.step(0)
    if run.is_last:
        next(local(p) for p in run.model.parameters() if local(p).numel()).view(-1)[0] = NAN
    with pytest.raises(gradsan.NonFiniteError, match="step 2 stopped: 1 NaN in"):
        run.step(1)


@under(*(kind for kind in WORLDS if kind not in ("tp", "zero")))  # whose own optimizers communicate
def test_a_clean_step_costs_at_most_one_small_all_reduce(kind):
    run = Run(kind, check_weights_every=2, max_norm=1.0)
    for step in range(3):
        run.backward(step)
        with collectives() as sizes:
            run.optimizer.step()
        assert sizes == ([] if kind == "ddp" else [128])
    run.optimizer.watch(loss=run.backward(3))
    with collectives() as sizes:
        run.optimizer.step()
    assert sizes == [128]


@under("fsdp2", "fsdp2-hybrid")
def test_a_bad_step_costs_eight_all_reduces_whose_tables_do_not_grow_with_the_ranks(kind):
    run = Run(kind)
    run.optimizer.watch(loss=run.backward(0, poison=True))
    with collectives() as sizes:
        run.optimizer.step()
    names = [name for name, _ in run.model.named_parameters()]
    vote, lengths, testimony, digests, more_lengths, listed, *tables = sizes
    assert lengths == digests == more_lengths == 8 * dist.get_world_size()
    assert (vote, listed, tables) == (128, len(json.dumps(names)), [56 * len(names), 8 * len(names)])
    assert testimony < 250  # from the one rank that has something to tell: a term and two buffers


@under("fsdp2", "fsdp1-hybrid", "ddp")
def test_the_model_need_not_be_given(kind):
    run = Run(kind, guarded=False)
    run.optimizer = gradsan.guard(run.inner)
    run.step(0)
    assert run.optimizer.last.norm == pytest.approx(run.whole_norm(0), rel=1e-5)
    with warnings_of_all() as warnings:
        run.step(1, poison=True)
    assert run.optimizer.last.skipped and len(warnings) == 1


@under("fsdp2", "fsdp1")
def test_a_step_that_one_rank_refuses_raises_on_every_rank(kind):
    run = Run(kind)
    run.step(0)
    run.backward(1)
    if run.is_last:
        run.net.register_buffer("late", torch.empty(1, device="meta"))
    with pytest.raises(ValueError, match="cannot protect buffer late"):
        run.optimizer.step()


@under("fsdp1", "fsdp2", "ddp")
@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("sharded_scaler", [False, True])
def test_an_overflow_on_one_rank_lowers_the_loss_scale_on_all(kind, unscale_first, sharded_scaler):
    run, scaler = Run(kind), (ShardedGradScaler if sharded_scaler else GradScaler)("cpu", init_scale=1024.0)
    for step, overflows in enumerate([True, False]):
        run.optimizer.zero_grad()
        run.backward(step, times=scaler.scale(torch.ones(())))
        if overflows and (run.is_last or kind == "ddp"):
            run.gradients()[0].view(-1)[0] = INF
        if unscale_first:
            scaler.unscale_(run.optimizer)
        scaler.step(run.optimizer)
        scaler.update()
        assert run.optimizer.last.reason == ("overflow" if overflows else None)
        assert scaler.get_scale() == 512
    assert run.optimizer.last.norm == pytest.approx(run.whole_norm(1), rel=1e-5)


@under("ddp", "zero", "fsdp2", "fsdp1", "fsdp1-flat")
def test_model_given_without_its_wrapper_is_known_as_the_optimizers_and_protected(kind):
    run = Run(kind, guarded=False)
    with torch.no_grad():
        run.model(torch.ones(6, 4))  # which may leave FSDP's parameters unsharded
    with warnings_of_all() as warnings:
        run.optimizer = gradsan.guard(run.inner, run.net)
        run.step(0)
    assert not warnings
    before = run.snapshot()
    run.step(1, poison=True)
    assert_same(run.snapshot(), before)
