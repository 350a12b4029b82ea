"""The tables in which a module keeps its own parameters, buffers and children.

`named_parameters(recurse=False)` hides repeats and takes many times as long, and `setattr` runs the
registration hooks.
"""

from __future__ import annotations

from typing import Any

from torch import nn

# Where torch.compile, FSDP and activation checkpointing keep the module that they wrap.
WRAPPED_CHILDREN = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """Like the others, it may hold None. A scripted module's has a dict's `items`, but is no dict."""
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def child_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def is_under_fsdp(module: nn.Module) -> bool:
    """Both versions of FSDP set this mark for Dynamo. It also shows on a module inside the wrapper."""
    return getattr(module, "_is_fsdp_managed_module", False)
