"""One small model under each kind of parallelism, and the same training in one process, in float64.

The tests beside this file run it on real gloo ranks on the CPU, with faults on one rank alone. They compare
norms with those of the one process, and healthy runs bit for bit with unguarded ones.
"""

import contextlib
import functools
import logging
import math
from logging.handlers import BufferingHandler
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from launcher import run_on_ranks
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

import gradsan

NAN, INF = math.nan, math.inf
FUSED = functools.partial(torch.optim.AdamW, fused=True)

WORLDS = {
    "ddp": 2,
    "zero": 2,
    "fsdp2": 2,
    "fsdp1": 2,
    "fsdp1-flat": 2,
    "fsdp1-hybrid": 4,
    "fsdp2-hybrid": 4,
    "tp": 4,  # on one axis of a 2-D mesh; both replicas get the same data
    "fsdp2-tp": 4,
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.up, self.down = nn.LayerNorm(4), nn.Linear(4, 8), nn.Linear(8, 3)
        self.head = nn.Linear(3, 1)  # one row, so some shards are empty
        self.levels = nn.BatchNorm1d(4, affine=False)  # only for its statistics

    @property
    def level(self):
        return self.levels.running_mean

    def forward(self, x):
        self.levels(x.detach())
        return self.head(self.down(self.up(self.norm(x)).tanh()))


@functools.cache
def mesh(device, *names):
    shape = (dist.get_world_size(),) if len(names) == 1 else (2, 2)
    return dist.init_device_mesh(device, shape, mesh_dim_names=names)


def wrap(kind, net, device="cpu"):
    if kind in ("ddp", "zero"):
        return DistributedDataParallel(net)
    grid = mesh(device, "dp", "tp") if WORLDS[kind] == 4 else mesh(device, "dp")
    if kind.startswith("fsdp1"):
        hybrid = kind == "fsdp1-hybrid"
        return FullyShardedDataParallel(
            net,
            process_group=(grid.get_group(1), grid.get_group(0)) if hybrid else None,
            device_mesh=None if hybrid else grid,
            sharding_strategy=ShardingStrategy.HYBRID_SHARD if hybrid else ShardingStrategy.FULL_SHARD,
            auto_wrap_policy=ModuleWrapPolicy([nn.Linear]),
            device_id=torch.device("cpu") if device == "cpu" else torch.cuda.current_device(),
            use_orig_params=kind != "fsdp1-flat",
        )
    if kind.endswith("tp"):
        plan = {
            "norm": SequenceParallel(sequence_dim=0),  # whose gradients are partial sums
            "up": ColwiseParallel(input_layouts=Shard(0)),
            "down": RowwiseParallel(),
        }
        parallelize_module(net, grid["tp"], plan)
        grid = grid["dp"]
    if kind.startswith("fsdp2"):
        fully_shard(net.up, mesh=grid)
        fully_shard(net, mesh=grid)
    return net


def batch(step, replica):
    return torch.randn(6, 4, generator=torch.Generator().manual_seed(100 * step + replica))


def loss_of(output):
    return (output - 1).square().mean()


def local(tensor):
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()


class Run:
    """A rank's share of the training. With `guarded=False` the optimizer is bare."""

    def __init__(self, kind, guarded=True, device="cpu", optimizer=torch.optim.AdamW, **options):
        self.kind, self.device, self.net = kind, device, Net().to(device)
        self.model = wrap(kind, self.net, device)
        if kind == "zero":
            self.inner = ZeroRedundancyOptimizer(self.model.parameters(), optimizer, lr=0.01)
        else:
            self.inner = optimizer(self.model.parameters(), lr=0.01)
        self.optimizer = gradsan.guard(self.inner, self.model, **options) if guarded else self.inner
        rank, world = dist.get_rank(), dist.get_world_size()
        self.replica, self.replicas = {"tp": (0, 1), "fsdp2-tp": (rank // 2, 2)}.get(kind, (rank, world))
        self.is_last = rank == world - 1  # where faults go, since rank 0 is the one that reports

    def backward(self, step, times=1.0, poison=False):
        x = batch(step, self.replica).to(self.device)
        if self.kind.endswith("tp"):
            x = x.chunk(2)[dist.get_rank() % 2]
        if poison and self.is_last:
            x[0, 0] = NAN
        loss = loss_of(self.model(x))
        (loss * times).backward()
        return loss

    def step(self, step, **faults):
        self.optimizer.zero_grad()
        self.backward(step, **faults)
        self.optimizer.step()

    def gradients(self):
        return [
            local(p.grad) for p in self.model.parameters() if p.grad is not None and local(p.grad).numel()
        ]

    def state(self):
        return (self.inner.optim if self.kind == "zero" else self.inner).state

    def snapshot(self):
        state = [value for entry in self.state().values() for value in entry.values()]
        return [local(tensor).clone() for tensor in (*self.model.parameters(), self.net.level, *state)]

    def whole_gradients(self, step):
        """What one process gets from the untrained model."""
        net = Net().double()
        for replica in range(self.replicas):
            (loss_of(net(batch(step, replica).double())) / self.replicas).backward()
        return {name: parameter.grad for name, parameter in net.named_parameters()}

    def whole_norm(self, step, order=2):
        values = torch.cat([gradient.flatten() for gradient in self.whole_gradients(step).values()])
        return torch.linalg.vector_norm(values, order).item()


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def from_all(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def assert_all_agree(value):
    assert from_all(value) == [value] * dist.get_world_size()


@contextlib.contextmanager
def warnings_of_all():
    """Gives a list that, at the end, holds the warnings that any rank has logged."""
    handler, logger, messages = BufferingHandler(1000), logging.getLogger("gradsan"), []
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
    for logged in from_all([record.getMessage() for record in handler.buffer]):
        messages += logged


@contextlib.contextmanager
def collectives():
    """Gives a list that, at the end, holds the bytes of each all-reduce. Any other collective fails."""
    sizes = []
    with (
        torch.autograd.profiler.profile() as profile,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
    ):
        yield sizes
    sizes += [call.args[0].nbytes for call in all_reduce.call_args_list]
    assert sum(event.name.startswith("c10d::") for event in profile.function_events) == len(sizes)


def under(*kinds):
    """Runs a test's body on the ranks of each kind of parallelism, which is its first argument."""

    def decorate(test):
        @pytest.mark.parametrize("kind", kinds or WORLDS)
        @functools.wraps(test)
        def launch(kind, **arguments):
            run_on_ranks(WORLDS[kind], test, kind, **arguments)

        launch.on_each_rank = test
        return launch

    return decorate
