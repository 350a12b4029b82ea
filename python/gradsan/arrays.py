"""From what the user passed to a native Batch.

The native module reads ordinary tensors and NumPy arrays by itself, and hands all else to `describe`.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import increment_version

from gradsan import _native
from gradsan._native import Batch
from gradsan.compat import tensors as compat
from gradsan.text import dtype_name

_COMPLEX_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
_COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


class StandIn(NamedTuple):
    """Where the values of an entry are."""

    array: Any  # dense or strided; keeps the memory alive
    place: str
    address: int
    shape: Sequence[int]
    strides: Sequence[int]  # in bytes
    format: str
    is_complex: bool = False
    signs: int = 0  # 1 negates real parts, 2 imaginary ones, 3 both or all
    commit: Callable[[], object] = lambda: None  # called once the values have changed


def collect(x: Any, write: bool = False) -> Batch:
    """One array, an iterable of arrays or of (name, array) pairs, or a mapping, as a Batch."""
    names = None
    if type(x) is list:  # first, since asking for a Mapping takes as long as a small scan
        items = x.copy()
    elif type(x) is torch.Tensor or _is_array(x):
        items = [x]
    elif isinstance(x, torch.nn.Module):
        raise TypeError("got a Module; pass gradsan.grads(model) or model.state_dict()")
    elif isinstance(x, Mapping):
        names, items = list(x), list(x.values())
    elif isinstance(x, Iterable) and not isinstance(x, (str, bytes, bytearray, memoryview)):
        items = list(x)
    else:
        raise TypeError(f"expected an array, or an iterable or mapping of arrays, not {type(x).__name__}")
    return _native.collect(items, names, write, describe)


def collect_grads(parameters: Iterable[torch.Tensor], names: Sequence[Hashable] | None = None) -> Batch:
    """The gradients of some parameters, ready to be written. A missing one keeps its position."""
    if not hasattr(parameters, "__iter__"):
        raise TypeError(
            f"parameters must be a tensor or an iterable of tensors, not {type(parameters).__name__}"
        )
    return _native.collect_gradients(parameters, names, describe)


def describe(key: Hashable, item: Any, write: bool, needs_leaf: bool) -> StandIn | None:
    """Unwraps an entry, or refuses it. None is for those that add nothing."""
    try:
        if isinstance(item, torch.Tensor):
            if needs_leaf and torch.is_grad_enabled() and item.grad_fn is not None:
                raise ValueError("has a grad_fn, and autograd cannot follow a repair; pass its detach()")
            with torch.no_grad():
                return _describe_tensor(item)
        if _is_a(item, "numpy", "ndarray") or _is_a(item, "numpy", "generic"):
            return _describe_numpy(item, write)
        if _is_a(item, "cupy", "ndarray"):
            return _describe_strided(item, f"cupy:{item.device.id}", item.data.ptr)
        if isinstance(item, int):
            return None
        if isinstance(item, StandIn):
            return item
        raise TypeError(f"is a {type(item).__name__}, not a torch tensor or a NumPy or CuPy array")
    except (TypeError, ValueError) as refusal:
        raise type(refusal)(f"entry {key!r} {refusal}") from None


def bytes_of(tensor: torch.Tensor) -> bytes:
    """Of a contiguous tensor, once the current stream has finished with it. It needs no NumPy."""
    host = tensor.cpu()
    return ctypes.string_at(host.data_ptr(), host.nbytes)


def dtensor_class() -> Any:
    return _loaded_class("torch.distributed.tensor", "DTensor")


def local_part(tensor: Any) -> Any:
    """This rank's shard of a DTensor, and any other tensor as it is."""
    is_sharded = type(tensor) is not torch.Tensor and isinstance(tensor, dtensor_class())
    return tensor.to_local() if is_sharded else tensor


def _loaded_class(module: str, name: str) -> Any:
    """For checks that import nothing: without the module there can be no instance."""
    return getattr(sys.modules.get(module), name, ())


def _is_a(item: Any, module: str, name: str) -> bool:
    return isinstance(item, _loaded_class(module, name))


def _is_array(item: Any) -> bool:
    return isinstance(item, torch.Tensor) or (hasattr(item, "dtype") and hasattr(item, "shape"))


def format_of(dtype: str) -> str | None:
    """The kernels' format for the dtype of this name, or None for integers."""
    if dtype.startswith(("int", "uint", "bool")):
        return None
    name = _COMPLEX_PARTS.get(dtype, dtype)
    if name not in _native.FORMATS:
        raise TypeError(f"has the unsupported dtype {dtype}")
    return name


def _describe_numpy(array: Any, write: bool) -> StandIn | None:
    if _is_a(array, "numpy.ma", "MaskedArray"):
        raise TypeError("is a masked array; pass its .data or its .compressed()")
    plain = sys.modules["numpy"].asarray(array)
    stand_in = _describe_strided(plain, "cpu", plain.__array_interface__["data"][0])
    if stand_in is not None and write and not (array.flags.writeable and _is_a(array, "numpy", "ndarray")):
        raise ValueError("is read-only")
    return stand_in


def _describe_strided(array: Any, place: str, address: int) -> StandIn | None:
    dtype = array.dtype.name
    if (name := format_of(dtype)) is None:
        return None
    if not array.dtype.isnative:
        raise TypeError(f"is byte-swapped; convert it with astype('{dtype}')")
    return StandIn(array, place, address, array.shape, array.strides, name, dtype != name)


def _describe_tensor(tensor: torch.Tensor) -> StandIn | None:
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueError("is not initialised yet; run the lazy module first")
    if tensor.is_meta:
        raise ValueError("is on the meta device, and has no values")
    dtype = dtype_name(tensor.dtype)
    if (name := format_of(dtype)) is None:
        return None
    values, write_back = _dense_values(tensor)
    size = values.element_size()

    def commit() -> None:
        write_back()
        increment_version((tensor, values))

    return StandIn(
        array=values,
        place=str(values.device),
        address=_address_of(values),
        shape=values.shape,
        strides=[stride * size for stride in values.stride()],
        format=name,
        is_complex=dtype != name,
        signs=3 * values.is_neg() ^ 2 * values.is_conj(),
        commit=commit,
    )


def _dense_values(tensor: Any) -> tuple[torch.Tensor, Callable[[], object]]:
    """A strided tensor with the values and, where that is a copy, what takes changes back."""
    tensor = local_part(tensor)
    if _is_a(tensor, *compat.PENDING_COLLECTIVE):
        return _dense_values(tensor.trigger_wait())
    if _is_a(tensor, *compat.FAKE_TENSOR):
        raise ValueError("is a fake tensor, and has no values")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or tensor.is_nested:
        kind = "nested tensor" if tensor.is_nested else type(tensor).__name__
        raise TypeError(f"is a {kind}; pass the plain tensors that hold its values")

    if tensor.layout == torch.sparse_coo:
        return (
            (compat.sparse_values(tensor), lambda: None)
            if tensor.is_coalesced()
            else _coalesced_values(tensor)
        )
    if tensor.layout in _COMPRESSED:
        return tensor.values(), lambda: None
    if tensor.layout != torch.strided:
        raise TypeError(f"has the unsupported layout {tensor.layout}")
    if compat.is_zero_tensor(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device), lambda: None
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        tensor = compat.without_subclass(tensor)
    return tensor, lambda: None


def _coalesced_values(tensor: torch.Tensor) -> tuple[torch.Tensor, Callable[[], object]]:
    def in_its_mode(method: Callable[..., torch.Tensor], *arguments: torch.Tensor) -> torch.Tensor:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            return method(*arguments)

    try:
        coalesced = in_its_mode(tensor.coalesce)
    except NotImplementedError:
        raise TypeError(
            f"is an uncoalesced sparse tensor of {tensor.dtype}, which torch cannot sum"
        ) from None
    return compat.sparse_values(coalesced), lambda: in_its_mode(tensor.copy_, coalesced)


def _address_of(values: torch.Tensor) -> int:
    if values.numel() == 0:
        return 0
    if values.device.type in ("xla", "lazy"):
        return id(values)  # these show no memory; only the same tensor named twice can be told
    try:
        storage = values.untyped_storage()
        base = storage.data_ptr()
    except RuntimeError:
        raise TypeError("has no memory of its own, like a tensor inside a torch.func transform") from None
    last = sum((size - 1) * stride for size, stride in zip(values.shape, values.stride(), strict=True))
    if base == 0 or (values.storage_offset() + last + 1) * values.element_size() > storage.nbytes():
        raise ValueError("has had its storage freed")
    return values.data_ptr()
