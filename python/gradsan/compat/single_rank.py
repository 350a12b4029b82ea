"""Runs DDP and SyncBatchNorm on one rank alone, for which torch has no switch.

`no_sync()` does not do: the forward pass still broadcasts buffers, and disturbs a backward pass that waits.
The classes are patched, since the code that runs may use wrappers that gradsan was never shown.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradsan.compat.autograd import gradient_hooks
from gradsan.compat.module_tables import parameter_table


def stay_local(model: nn.Module, exits: ExitStack) -> None:
    """Until `exits` closes, DDP runs its inner module and SyncBatchNorm uses this rank's batch."""
    stand_ins: dict[int, nn.Parameter] = {}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def detach_from_reducer(root: nn.Module) -> None:
        # DDP's hooks sit on each parameter's autograd node and cannot be removed. Between a forward
        # pass and its backward they would start the all-reduce, so the replay gets fresh parameters.
        for table in map(parameter_table, root.modules()):
            for name, parameter in list(table.items()):
                if parameter is not None and parameter.requires_grad:
                    if id(parameter) not in stand_ins:
                        other = _stand_in(parameter)
                        stand_ins[id(parameter)] = stand_ins[id(other)] = other
                    exits.callback(table.__setitem__, name, parameter)
                    table[name] = stand_ins[id(parameter)]

    def forward(ddp: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
        detach_from_reducer(ddp)
        if ddp.device_ids:
            moved_args, moved_kwargs = ddp.to_kwargs(args, kwargs, ddp.device_ids[0])
            args, kwargs = moved_args[0], moved_kwargs[0]
        return ddp.module(*args, **kwargs)

    detach_from_reducer(model)
    for kind, local in ((DistributedDataParallel, forward), (nn.SyncBatchNorm, nn.BatchNorm1d.forward)):
        exits.callback(setattr, kind, "forward", kind.forward)
        setattr(kind, "forward", local)  # noqa: B010


def _stand_in(parameter: nn.Parameter) -> nn.Parameter:
    other = nn.Parameter(parameter.data)
    vars(other).update(vars(parameter))
    for hook in gradient_hooks(parameter):
        other.register_hook(hook)
    return other
