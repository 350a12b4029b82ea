"""Averages gradients as DDP would have, had its last backward pass not been taken back."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradsan.compat.wrappers import ddp_owners
from gradsan.distributed.collectives import Team

_MISSING, _DENSE, _SPARSE = range(3)


@torch.no_grad()
def average_gradients(ddp: Any, parameters: Sequence[Tensor]) -> None:
    """Leaves alone the parameters that this DDP does not manage."""
    owned = [p for p, owner in ddp_owners(parameters, [ddp]).items() if owner is ddp]
    group = ddp.process_group
    # A parameter may have been used on some ranks alone. The others must bring zeros of the same layout.
    kinds = [_MISSING if p.grad is None else _SPARSE if p.grad.is_sparse else _DENSE for p in owned]
    for parameter, kind in zip(owned, Team([group], owned[0].device).max(kinds), strict=True):
        if kind != _MISSING and parameter.grad is None:
            zeros = torch.zeros_like(parameter)
            parameter.grad = zeros.to_sparse(1) if kind == _SPARSE else zeros
        if parameter.grad is not None:
            dist.all_reduce(parameter.grad.div_(group.size()), group=group)
