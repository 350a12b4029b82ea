"""Which ranks a guard trains with, as its parameters and optimizers show."""

from collections.abc import Collection, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from gradsan.compat.wrappers import ddp_owners
from gradsan.distributed.collectives import Group, fingerprint
from gradsan.distributed.sharding import Sharding


class Topology:
    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        parameters: Sequence[Tensor],
        modules: Collection[nn.Module],
        process_group: Group | None,
    ) -> None:
        self.sharding = sharding = Sharding(parameters, modules)
        owners = {} if sharding.groups else ddp_owners(parameters, modules)
        self.ddps: list[Any] = list(dict.fromkeys(owners.values()))
        stepping = [group for optimizer in optimizers if (group := _group_of(optimizer)) is not None]
        replicas = [*(ddp.process_group for ddp in self.ddps), *stepping]

        # With no sign of how the ranks work together, they are taken to average their gradients by hand.
        self.is_guessed = not (sharding.groups or replicas) and process_group is None
        assumes = sharding.widen([dist.group.WORLD] if self.is_guessed else replicas, process_group)
        self.team = sharding.team
        self.is_replicated = not sharding.groups and process_group is None
        self.keeps_gradients_apart = not (sharding.groups or replicas or self.is_guessed)
        self._assumes_replicas = assumes and process_group is None
        self._shapes = [tuple(parameter.shape) for parameter in parameters] if assumes else []

        self.difference: str | None = None  # why the ranks might reach different verdicts by themselves
        if sharding.groups:
            self.difference = "the parameters are sharded"
        elif process_group is not None and process_group.size() > 1:
            self.difference = "a process_group is given"
        elif stepping:
            self.difference = "the optimizer's step is a collective"
        self.has_unaveraged = bool(owners) and any(p.requires_grad and p not in owners for p in parameters)
        # Whether a rank cannot tell from its own parameters what the others hold.
        self.needs_comparing = self._assumes_replicas or bool(self.ddps and not self.difference)

    def compare(self, names: Sequence[str]) -> bool:
        """A collective. Returns whether any rank has a parameter that DDP does not average."""
        likeness = fingerprint((names, self._shapes), 2) if self._assumes_replicas else 0
        unaveraged, highest, negated_lowest = self.team.max([self.has_unaveraged, likeness, -likeness])
        if highest != -negated_lowest:
            raise ValueError(
                "the ranks of this device mesh hold different parameters, as pipeline stages do: "
                "give guard() the stages' process_group"
            )
        return bool(unaveraged)


def _group_of(optimizer: Optimizer) -> Group | None:
    """The group in which a ZeroRedundancyOptimizer or a PostLocalSGDOptimizer communicates as it steps."""
    group = getattr(getattr(optimizer, "averager", optimizer), "process_group", None)
    return group if isinstance(group, dist.ProcessGroup) else None
