"""Kinds of tensor, and operations on tensors, that torch keeps under private names."""

import torch
from torch import Tensor

from gradsan import _native

# Modules and class names, for checks that import nothing.
PENDING_COLLECTIVE = "torch.distributed._functional_collectives", "AsyncCollectiveTensor"
FAKE_TENSOR = "torch._subclasses.fake_tensor", "FakeTensor"


def is_zero_tensor(tensor: Tensor) -> bool:
    """Autograd's stand-in for zeros, which looks like any tensor and has no memory."""
    return tensor._is_zerotensor()


def sparse_values(tensor: Tensor) -> Tensor:
    """The public `values()` refuses a COO tensor that is not coalesced."""
    return tensor._values() if tensor.is_sparse else tensor.values()


def without_subclass(tensor: Tensor) -> Tensor:
    """Its `__torch_function__` would wrap the result again."""
    with torch._C.DisableTorchFunctionSubclass():
        return Tensor.as_subclass(tensor, Tensor)


def negated_view(tensor: Tensor) -> Tensor:
    """Flips the bit that negates a view lazily, which has no public form."""
    return torch._neg_view(tensor)


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In one pass or a few launches, where a loop would take one for each. The targets must lie apart."""
    if not _native.cpu_copy(targets, sources):
        with torch.no_grad():
            torch._foreach_copy_(targets, sources)
