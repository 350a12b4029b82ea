"""The parts of autograd that a replay needs, and that torch does not make public."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Autograd numbers the nodes that a thread makes. The number is the only link from a node that runs in the
# backward pass to the forward operation that made it, short of anomaly mode's traceback for every node.
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
running_node: Callable[[], Any] = torch._C._current_autograd_node  # None outside the backward pass


def number_of(node: Any) -> int:
    return int(node._sequence_nr())


def leaf_of(node: Any) -> Tensor | None:
    """The tensor whose `.grad` this node adds to. The class of such nodes has no public name."""
    return node.variable if isinstance(node, torch._C._functions.AccumulateGrad) else None


def backward_outside_autocast(loss: Tensor, retain_graph: bool) -> None:
    """`torch.autocast(enabled=False)` covers one kind of device, and the caller's block may be for any."""
    with torch._C._DisableAutocast():
        loss.backward(retain_graph=retain_graph)


def may_be_in_custom_function() -> bool:
    """`Function.apply` turns forward-mode gradients off, and leaves no other sign but its frame."""
    return not torch._C._is_fwd_grad_enabled()


def gradient_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    """What `register_hook` was given. Torch has no way to list it."""
    return list((tensor._backward_hooks or {}).values())


def post_accumulate_hooks(tensor: Tensor) -> dict[int, Any]:
    """The live table of `register_post_accumulate_grad_hook`. Only a hook's owner has its handle."""
    return tensor._post_accumulate_grad_hooks or {}


def version_of(tensor: Tensor) -> int | None:
    """The count of writes, by which a waiting backward pass notices that a tensor it saved has changed."""
    return None if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, version: int) -> None:
    """The public `increment_version` cannot go back."""
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))
