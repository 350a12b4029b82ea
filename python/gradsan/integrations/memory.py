"""accumulate="auto": whether one more copy of the gradients is small beside the memory that must hold it."""

from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from gradsan.arrays import local_part
from gradsan.guarding.state.host_memory import free_host_bytes

_LARGEST_SHARE = 0.1


def has_room_for_gradients(parameters: Iterable[Tensor]) -> bool:
    """On this rank."""
    needed: Counter[torch.device] = Counter()
    for part in (local_part(parameter) for parameter in parameters if parameter.requires_grad):
        needed[part.device] += part.numel() * part.element_size()
    return all(size < _LARGEST_SHARE * _memory_of(device) for device, size in needed.items())


def _memory_of(device: torch.device) -> float:
    """In bytes, or 0 where torch does not tell."""
    if device.type == "cpu":
        return free_host_bytes()
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    if device.type in ("cuda", "xpu"):
        return float(torch.get_device_module(device).get_device_properties(device).total_memory)
    return 0
