"""What DTensor, FSDP1, DDP and process groups do not say in public, or say too slowly for every step."""

from typing import Any

from torch import Tensor


def mesh_and_placements(dtensor: Any) -> tuple[Any, Any]:
    """The public properties go through `__torch_function__`, at microseconds each."""
    return dtensor._spec.mesh, dtensor._spec.placements


def local_tensor(dtensor: Any) -> Tensor:
    """`to_local` would add an autograd node."""
    return dtensor._local_tensor  # type: ignore[no-any-return]


def root_of(mesh: Any) -> Any:
    """The mesh that this one was sliced from."""
    return getattr(mesh, "_root_mesh", None) or mesh


def flat_sharding(unit: Any) -> tuple[bool, bool, Any]:
    """Of an FSDP1 unit: whether it shards, whether it holds DTensors, and the group of its replicas."""
    handle = unit._handle
    extended = any(extension is not None for extension in handle.flat_param._param_extensions)
    return handle.uses_sharded_strategy, extended, getattr(unit, "_inter_node_pg", None)


def device_types(group: Any) -> list[str]:
    """Those that the group's backends can reach."""
    return [device.type for device in group._device_types]


def has_comm_hook(ddp: Any) -> bool:
    return bool(ddp._comm_hooks)
