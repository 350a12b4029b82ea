"""Keeps a replay on its own rank. The others are not replaying, so a collective would hang the job."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradsan.arrays import dtensor_class
from gradsan.diagnose.origin.calls import Call
from gradsan.distributed.collectives import has_peers, has_ranks


def stay_local(model: nn.Module, exits: ExitStack) -> None:
    """Until `exits` closes, DDP runs its inner module and SyncBatchNorm uses this rank's batch."""
    if not has_ranks():
        return
    stand_ins: dict[int, nn.Parameter] = {}

    def detach_from_reducer(root: nn.Module) -> None:
        # DDP's hooks sit on each parameter's autograd node and cannot be removed. Between a forward
        # pass and its backward they would start the all-reduce, so the replay gets fresh parameters.
        for module in root.modules():
            for name, parameter in list(module._parameters.items()):
                if parameter is not None and parameter.requires_grad:
                    if id(parameter) not in stand_ins:
                        other = _stand_in(parameter)
                        stand_ins[id(parameter)] = stand_ins[id(other)] = other
                    exits.callback(module._parameters.__setitem__, name, parameter)
                    module._parameters[name] = stand_ins[id(parameter)]

    def forward(ddp: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
        detach_from_reducer(ddp)  # `loss_fn` may run other models too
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
    for hook in (parameter._backward_hooks or {}).values():
        other.register_hook(hook)
    return other


def refuse_split(model: nn.Module) -> None:
    sharded = any(getattr(module, "_is_fsdp_managed_module", False) for module in model.modules())
    if sharded or any(isinstance(parameter, dtensor_class()) for parameter in model.parameters()):
        raise ValueError(
            "find_origin cannot replay a sharded model, whose forward pass needs every rank. "
            "Load the weights into an unsharded copy and replay that."
        )
    if any(isinstance(module, nn.DataParallel) and len(module.device_ids) > 1 for module in model.modules()):
        raise ValueError("find_origin cannot see into DataParallel's threads: replay model.module instead")


def refuse_collective(call: Call) -> None:
    if call.traits.collective and has_peers():
        raise ValueError(
            f"loss_fn starts a collective ({call.traits.name}), which would hang a replay on one rank. "
            "Give find_origin a loss that this rank can compute alone."
        )
