"""`protect()` on two ranks, of which one meets a bad batch."""

import contextlib
import math

import pytest
import torch
import torch.distributed as dist
from launcher import on_ranks
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import gradsan


def train(kind, numbers, corrupt=None):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
    model = fully_shard(net) if kind == "fsdp2" else nn.parallel.DistributedDataParallel(net)
    if kind == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
    else:
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    rank, norms = dist.get_rank(), []
    with Join([model]) if kind == "join" else contextlib.nullcontext():
        for number in numbers[: -1 if kind == "join" and rank == 0 else None]:
            batch = torch.randn(8, 4, generator=torch.Generator().manual_seed(2 * number + rank))
            batch[0, 0] = math.nan if (number, rank) == (corrupt, 1) else 0
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            norms += [norm.full_tensor() if kind == "fsdp2" else norm] * (number != corrupt)
            optimizer.step()
    return [weight.full_tensor() if kind == "fsdp2" else weight for weight in net.parameters()], norms


@pytest.mark.parametrize("kind", ["ddp", "fsdp2", "zero", "join"])
@on_ranks(2)
def test_all_ranks_skip_the_step_that_one_spoils(kind):
    expected = train(kind, [0, 2, 3])
    with gradsan.protect() as protection:
        found = train(kind, [0, 1, 2, 3], corrupt=1)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)
    assert str(protection).endswith("steps of 1 optimizer: 1 skipped")
