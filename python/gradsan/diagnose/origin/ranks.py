"""Refuses what one rank cannot replay. The others are not replaying, so a collective would hang the job."""

from __future__ import annotations

from torch import nn

from gradsan.arrays import dtensor_class
from gradsan.compat.module_tables import is_under_fsdp
from gradsan.diagnose.origin.calls import Call
from gradsan.distributed.collectives import has_peers


def refuse_split(model: nn.Module) -> None:
    sharded = any(map(is_under_fsdp, model.modules()))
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
