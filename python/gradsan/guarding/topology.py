"""Which ranks a guard trains with, as its parameters and optimizers show."""

from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer

from gradsan.compat.wrappers import ddp_owners
from gradsan.distributed.collectives import Group, fingerprint
from gradsan.distributed.sharding import Sharding
from gradsan.guarding.roster import Roster


class Topology:
    def __init__(self, roster: Roster, process_group: Group | None) -> None:
        parameters = roster.parameters
        self.sharding = sharding = Sharding(parameters, roster.modules)
        owners = {} if sharding.groups else ddp_owners(parameters, roster.modules)
        self.ddps: list[Any] = list(dict.fromkeys(owners.values()))
        stepping = [group for optimizer in roster.optimizers if (group := _group_of(optimizer)) is not None]
        replicas = [*(ddp.process_group for ddp in self.ddps), *stepping]

        # With no sign of how the ranks work together, they are taken to average their gradients by hand.
        self.is_guessed = not (sharding.groups or replicas) and process_group is None
        assumes = sharding.widen([dist.group.WORLD] if self.is_guessed else replicas, process_group)
        self.team = sharding.team
        self.is_replicated = not sharding.groups and process_group is None
        self.keeps_gradients_apart = not (sharding.groups or replicas or self.is_guessed)
        # Where ranks are assumed to hold the same parameters, each step checks that by this number.
        shapes = assumes and process_group is None and [tuple(p.shape) for p in parameters]
        self.likeness = fingerprint(shapes and (roster.names, shapes), 2)

        self.difference: str | None = None  # why the ranks might reach different verdicts by themselves
        if sharding.groups:
            self.difference = "the parameters are sharded"
        elif process_group is not None and process_group.size() > 1:
            self.difference = "a process_group is given"
        elif stepping:
            self.difference = "the optimizer's step is a collective"
        elif owners and any(p.requires_grad and p not in owners for p in parameters):
            self.difference = "DDP does not average every gradient"


def _group_of(optimizer: Optimizer) -> Group | None:
    """Of ZeroRedundancyOptimizer and PostLocalSGDOptimizer."""
    group = getattr(getattr(optimizer, "averager", optimizer), "process_group", None)
    return group if isinstance(group, dist.ProcessGroup) else None
