"""Under sharding, the history has each tensor's norm of this rank's part, and says so."""

import math

import pytest
import torch
import torch.distributed as dist
from launcher import run_on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gradsan


def grow_one_shard():
    model, rank = nn.Linear(4, 4, bias=False), dist.get_rank()
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer = gradsan.guard(torch.optim.SGD(model.parameters(), 0.0), model, check_weights_every=1)
    for size, value in ((1, 1.0), (1, 1.0), (1 + 9 * rank, math.nan)):
        model.weight.data.to_local().fill_(size)
        model(torch.full((1, 4), value)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    found = optimizer.history.weight_norms
    assert found.shard_of_rank == rank
    assert found.norms["weight"] == pytest.approx([8**0.5 * size for size in (1, 1, 1 + 9 * rank)])
    assert ("weight that grew most (the part on rank 1)" in str(optimizer.incident)) == (rank == 1)


def test_each_rank_has_the_norms_of_its_own_shards():
    run_on_ranks(2, grow_one_shard)
