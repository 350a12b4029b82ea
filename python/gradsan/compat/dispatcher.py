"""Watching ATen operations one by one, which torch documents but keeps under private names."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# What torch's attention layers call in eval() under no_grad. Nothing public says that they have.
FAST_PATH_OPS = ("aten._transformer_encoder_layer_fwd", "aten._native_multi_head_attention")


class EagerDispatchMode(TorchDispatchMode):
    """For code in which nothing is compiled."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # spares each operation the wrapper that would hide the mode from Dynamo


def schema_arguments(func: Any) -> list[Any] | None:
    """The only record of what an operation writes to. A higher-order operator, such as `cond`, has none."""
    return func._schema.arguments if isinstance(func, torch._ops.OpOverload) else None


def inner_tensors(wrapper: Tensor) -> dict[str, Tensor]:
    """The tensors that a subclass, such as a quantised one, declares to torch.compile that it is made of."""
    names = wrapper.__tensor_flatten__()[0] if hasattr(wrapper, "__tensor_flatten__") else ()
    return {name: getattr(wrapper, name) for name in names}


def copy_sign_bits(source: Tensor, view: Tensor) -> None:
    """Make `view` lazily conjugated and negated as `source` is. Negation has no public form."""
    torch._C._set_conj(view, source.is_conj())
    torch._C._set_neg(view, source.is_neg())


@contextlib.contextmanager
def without_cudnn_and_mkldnn() -> Iterator[None]:
    """The public `flags` of the two also reset every other setting, such as that of TF32."""
    before = torch._C._get_cudnn_enabled(), torch._C._get_mkldnn_enabled()
    torch._C._set_cudnn_enabled(False)
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(before[0])
        torch._C._set_mkldnn_enabled(before[1])
