"""Replays in float64 or on the CPU, which tell bad maths from low precision and from a faulty device.

Converting the model would miss the inputs, the `.half()` and `.cuda()` calls and the autocast inside
`loss_fn`, and would draw other random numbers. So the program runs as it is, and each operation is
computed a second time, the other way. That result replaces the first one, and is kept unrounded for
the operations that read it next.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from gradsan.compat.dispatcher import copy_sign_bits, without_cudnn_and_mkldnn
from gradsan.diagnose.origin.calls import FLOATS, Call, floats, stored
from gradsan.diagnose.origin.replay import Ends
from gradsan.ops import scan


class Shadow:
    """Computes every operation in float64, or else on the CPU in its own dtype."""

    def __init__(self, float64: bool) -> None:
        self._float64 = float64
        self._wide: WeakKeyDictionary[UntypedStorage, UntypedStorage] = WeakKeyDictionary()
        self._blind = False  # an operation that cannot be computed the other way made a non-finite value

    def run(self, call: Call) -> Any:
        before = {id(tensor): self._convert(tensor).clone() for tensor in call.written}
        result = call.run()
        is_number = isinstance(result, (bool, int, float, complex))
        if call.traits.allocates or not (call.changed or is_number):
            return result

        def convert(value: Any) -> Any:
            return before[id(value)] if id(value) in before else self._convert(value)

        other, outputs = self._compute(call, convert)
        for tensor, output in zip(call.changed, outputs, strict=True):
            self._store(tensor, output if output.shape == tensor.shape else tensor)
        return other if is_number else result

    def judge(self, ends: Ends) -> bool | None:
        """Whether the loss or a gradient is non-finite this way too; None if there is no telling."""
        if all(scan(self._convert(end)).finite for end in stored(end for _, end in ends)):
            return False
        return None if self._blind else True

    def _compute(self, call: Call, convert: Any) -> tuple[Any, list[Tensor]]:
        if call.traits.name == "aten.native_dropout":  # keep the mask that was drawn
            (source, p, train), (_, mask) = call.args, call.result
            scale = 1 / (1 - p) if train is not False and p < 1 else 1.0
            return None, [convert(source) * convert(mask) * scale, mask]
        if call.repeatable:
            try:
                with _default_dtype(self._convert(torch.get_default_dtype())):
                    return call.rerun(convert, half_to_float=False)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, TypeError):  # there is no kernel for it
                pass
        if not scan(floats(call.changed)).finite:
            self._blind |= all(scan(convert(tensor)).finite for tensor in floats(call.read))
        return call.result, call.changed

    def _convert(self, value: Any) -> Any:
        if isinstance(value, torch.dtype):
            widen = self._float64 and value in FLOATS
            return (torch.complex128 if value.is_complex else torch.float64) if widen else value
        if isinstance(value, torch.device):
            stays = self._float64 and value.type != "mps"  # which has no float64
            return value if stays else torch.device("cpu")
        if not isinstance(value, Tensor):
            return value
        view = self._wide_view(value)
        return value.to(self._convert(value.device)).to(self._convert(value.dtype)) if view is None else view

    def _store(self, tensor: Tensor, values: Tensor) -> None:
        dtype, device = self._convert(tensor.dtype), self._convert(tensor.device)
        if values is not tensor:
            tensor.copy_(values.to(tensor.dtype))
        if dtype == tensor.dtype:
            return
        view = self._wide_view(tensor)
        if view is None:
            whole = tensor.new_empty(0).set_(tensor.untyped_storage())
            self._wide[tensor.untyped_storage()] = whole.to(device).to(dtype).untyped_storage()
            view = self._wide_view(tensor)
        if view is not None:
            view.copy_(values)

    def _wide_view(self, tensor: Tensor) -> Tensor | None:
        """The unrounded values of `tensor`, if an operation of the replay wrote to its memory."""
        dtype, storage = self._convert(tensor.dtype), tensor.untyped_storage()
        wide = self._wide.get(storage)
        if wide is None or wide.nbytes() * tensor.itemsize != storage.nbytes() * dtype.itemsize:
            return None  # never written, or since resized or read as bits
        view = torch.empty(0, dtype=dtype, device=wide.device)
        view.set_(wide, tensor.storage_offset(), tensor.shape, tensor.stride())
        copy_sign_bits(tensor, view)
        return view


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Operations on integers, such as `2.0 ** n`, take their precision from the default."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextlib.contextmanager
def generic_kernels() -> Iterator[None]:
    """Keep torch from choosing fused operations that exist for one device or for some dtypes only."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with without_cudnn_and_mkldnn(), sdpa_kernel(SDPBackend.MATH):
        yield
