"""gradsan's clipping in the place of torch's, which would spread one NaN over every gradient."""

import sys
from typing import Any

from torch import Tensor

from gradsan.compat.dynamo import never_compiled
from gradsan.compat.global_patches import Function
from gradsan.compat.wrappers import is_flattened
from gradsan.distributed.collectives import has_ranks
from gradsan.ops import clip_grad_norm_


@never_compiled
def clip(original: Function, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not listed:
        return original(parameters, *args, **kwargs)
    is_distributed = has_ranks()
    # Of FSDP1's shards, torch takes each rank's own norm.
    if is_distributed and any(map(is_flattened, listed)):
        return original(listed, *args, **kwargs)
    try:
        norm = clip_grad_norm_(listed, *args, **kwargs)
    except (TypeError, ValueError):  # nothing has changed, and torch may take what gradsan does not
        norm = None
    if norm is None:
        return original(listed, *args, **kwargs)
    return _like_gradients(norm, listed) if is_distributed else norm


def _like_gradients(norm: Tensor, parameters: list[Tensor]) -> Any:
    """Torch gives the norm of DTensors as a DTensor, and scripts call its `full_tensor()`."""
    dtensor = sys.modules.get("torch.distributed.tensor")
    gradient: Any = next((parameter.grad for parameter in parameters if parameter.grad is not None), None)
    if dtensor is None or not isinstance(gradient, dtensor.DTensor):
        return norm
    return dtensor.DTensor.from_local(norm, gradient.device_mesh)
