"""One rank replays while the other does not, so any collective that a replay started would show."""

import pytest
import torch
import torch.distributed as dist
from launcher import on_ranks
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradsan


@pytest.mark.parametrize(
    "options", [{}, {"find_unused_parameters": True, "gradient_as_bucket_view": True}, {"static_graph": True}]
)
@on_ranks(2)
def test_one_rank_replays_alone_and_training_goes_on(options):
    rank = dist.get_rank()
    torch.manual_seed(0)
    inner = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 1))
    model = DistributedDataParallel(inner, **options)
    x = torch.arange(6.0).view(3, 2) * (rank + 1)

    def replay():
        for given in (model, inner):
            origin = gradsan.find_origin(lambda: model(x / x).sum(), given)
            assert (origin.op, origin.cause) == ("aten.div", "math"), str(origin)
        bad = torch.full_like(x, float("nan"))
        assert gradsan.find_origin(lambda: model(bad).sum(), model).module == "0"

    for _ in range(3):
        model.zero_grad()
        loss = (model(x) + rank).square().sum()
        if rank == 0:
            replay()  # while DDP waits for a backward pass
        loss.backward()
        if rank == 0:
            replay()
        gradient = inner[2].bias.grad
        both = [torch.empty(1), torch.empty(1)]
        dist.all_gather(both, gradient)
        # BatchNorm centres its output, so the bias gets 2 * 3 * (bias + rank), averaged over the ranks.
        torch.testing.assert_close(both, [6 * (inner[2].bias.detach() + 0.5)] * 2)


@on_ranks(2)
def test_what_needs_the_other_rank_is_refused():
    def loss_fn():
        total = torch.ones(())
        dist.all_reduce(total)
        return total

    with pytest.raises(ValueError, match="collective"):
        gradsan.find_origin(loss_fn, nn.Identity())
    sharded = fully_shard(nn.Linear(2, 2), mesh=dist.init_device_mesh("cpu", (2,)))
    with pytest.raises(ValueError, match="sharded"):
        gradsan.find_origin(lambda: sharded(torch.ones(2)).sum(), sharded)


@on_ranks(2)
def test_sync_batch_norm_uses_this_ranks_batch():
    norm = nn.SyncBatchNorm(2)  # it would refuse CPU tensors, were it to reach for the other rank
    assert not gradsan.find_origin(lambda: norm(torch.randn(3, 2)).sum(), norm).found


@on_ranks(2)
def test_one_rank_replays_compiled_code_and_finds_its_rows_alone():
    def faulty(graph, _):
        return lambda *inputs: tuple(out * float("nan") for out in graph(*inputs))

    inner, x = nn.Linear(2, 1), torch.ones(6, 2)
    model = DistributedDataParallel(inner)
    if dist.get_rank() == 0:
        compiled = torch.compile(model, backend=faulty)
        assert gradsan.find_origin(lambda: compiled(x).sum(), compiled).cause == "compiler"
        bad = x.index_fill(0, torch.tensor(4), float("nan"))
        assert gradsan.find_samples(lambda rows: model(rows).sum(), bad, model) == [4]
    (model(x).sum() * dist.get_rank()).backward()
    assert inner.bias.grad.item() == (0 + 6) / 2
