"""The calls on arrays: scan, sanitize and clip_grad_norm_."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from gradsan import _native, norms
from gradsan._native import Batch
from gradsan.arrays import collect, collect_grads
from gradsan.backends import chosen, portable
from gradsan.backends.base import Repair
from gradsan.backends.cpu import CpuBackend
from gradsan.distributed.collectives import has_ranks
from gradsan.distributed.sharding import Sharding, is_sharded
from gradsan.stats import TOTAL, MixedLedger, Stats


def scan(x: Any, detail: bool = False) -> Stats:
    """Count the NaN and Inf in `x` and take the norm of the finite values, in one read.

    Args:
        x: An array (torch, NumPy or CuPy), an iterable of arrays or of (name, array) pairs, or a mapping from
            name to array. One call may mix libraries, dtypes and devices. None, integer and bool entries keep
            their positions and add nothing. Entries that share memory each count.
        detail: Also compute l1, min, max, mean, std and zeros.

    Returns:
        The `Stats` of all the arrays together, which can be indexed for each one.

    Raises:
        TypeError, ValueError: For an entry that is not supported. The message names it.

    Supported inputs:
        The dtypes are float64, float32, bfloat16, float16, float8 e4m3fn and e5m2, and complex. Any strides,
        offset and alignment work, as do conjugate and negative views and 0-d and empty arrays, up to 2^53
        values. No strided input is copied whole. A sparse tensor counts as its coalesced values, and a
        DTensor as its local shard. Other dtypes of floats, quantized, meta, fake, lazy, freed and nested
        tensors, subclasses that wrap their data, and masked or byte-swapped arrays are refused.

    On the CPU:
        It uses torch's threads, so `torch.set_num_threads` applies. A forked child uses one.

    On a GPU (this also holds for `sanitize` and `clip_grad_norm_`):
        Work goes on the current stream of the library that owns the array, from any thread. Nothing waits
        for the device until a Python number is read, except the first use of each kernel, uncoalesced sparse
        tensors, and the fallback to torch operations. Each dtype has its own kernels, for up to 16 arrays and
        for more. `torch.cuda.set_sync_debug_mode` reports these waits.

        Calls reuse 768 KB of pinned host memory for each device, and up to 32 blocks from the array
        library's allocator. If there is no memory to load a kernel, the call raises torch.OutOfMemoryError
        and the next one tries again. A call can be captured in a CUDA graph, best after one call outside
        it. One that is captured on a CuPy stream keeps a few kilobytes until the process ends.
    """
    return measure(collect(x), bool(detail))


def sanitize(
    x: Any, nan: float | None = 0.0, posinf: float | None = 0.0, neginf: float | None = 0.0
) -> Stats:
    """Replace the NaN and Inf in `x` in place, and return the `Stats` of the values as they were found.

    It changes no bit of a finite value, or of memory outside the view, and writes no page that it does not
    repair. Leaf parameters and inference tensors are repaired too, and an uncoalesced sparse tensor that
    needs repair is coalesced in place. On the CPU only a tensor that changed gets a new autograd version. On
    a GPU every tensor does, since the host does not wait to learn which changed. `torch.jit.trace` does not
    record the call, and `torch.compile` breaks its graph there.

    Args:
        x: An array (torch, NumPy or CuPy), or an iterable or mapping of them, as for `scan`. It must be
            writable. A torch tensor over read-only memory cannot be detected, and faults as on any write.
        nan, posinf, neginf: The replacement for each kind of value. None leaves that kind alone.

    Raises:
        TypeError, ValueError: Before anything is written, for an input that `scan` refuses, a replacement
            that is not finite in every entry's dtype, an array that is flagged read-only, a view that
            overlaps itself (such as an expanded one), or a tensor with a `grad_fn` while grad mode is on.
    """
    return measure(collect(x, True), False, (nan, posinf, neginf))


def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`, and return the norm before.

    It replaces `torch.nn.utils.clip_grad_norm_`, and differs in that huge finite gradients are clipped and
    not zeroed, a NaN is not spread, and memory that is listed twice is scaled once. The factor,
    `max_norm / (norm + 1e-6)`, is a float64, and the products are rounded to nearest.

    With DTensors or FSDP1's parameters, every rank of their mesh or group must call it, and gets the norm of
    the whole gradients as a plain tensor. That takes one all-reduce of 56 bytes, and up to two more for a
    `norm_type` other than 2. Like torch's, it does not reach across pipeline stages.

    It waits for a GPU only at a kernel's first use, with sharded or uncoalesced sparse gradients, with
    gradients on several devices, with `error_if_nonfinite`, or where it falls back to torch operations.

    Args:
        parameters: A tensor, or an iterable of tensors, whose `.grad` is clipped in place.
        max_norm: The limit on the norm.
        norm_type: The order of the norm. The kernels compute 2, and 1 and infinity for real gradients. Any
            other is computed with torch operations.
        error_if_nonfinite: Raise if a gradient holds NaN or Inf. Otherwise nothing is changed then.
        foreach: Accepted as in torch, and ignored.

    Returns:
        The norm as a 0-d tensor: float32, or float64 for float64 gradients. It is NaN if a gradient holds
        NaN, and otherwise Inf if one holds Inf or if the norm is too large for that dtype.

    Raises:
        RuntimeError: For a non-finite gradient, with `error_if_nonfinite`.
        TypeError, ValueError: For a bad argument, such as a negative `max_norm`.
    """
    max_norm, order = _number("max_norm", max_norm), _number("norm_type", norm_type)
    if max_norm < 0:
        raise ValueError(f"max_norm must not be negative, and is {max_norm}")
    if isinstance(parameters, torch.nn.Module):
        raise TypeError("got a Module; pass model.parameters()")
    listed = (parameters,) if isinstance(parameters, torch.Tensor) else parameters
    if has_ranks() and is_sharded(listed := list(listed)):
        return _clip_shards(Sharding(list(listed)), max_norm, order, error_if_nonfinite)
    batch = collect_grads(listed)
    if len(batch) == 0 and isinstance(parameters, Iterator):
        warnings.warn("`parameters` is an empty or spent iterator, so nothing is clipped", stacklevel=2)

    places = batch.places
    dtype = torch.float64 if batch.has_float64 else torch.float32
    if len(places) == 1 and not error_if_nonfinite and _is_in_ledger(batch, order):
        on_device = chosen[places[0]].plan_clip(batch, max_norm, order, dtype)
        if on_device is not None:
            scale(batch, on_device.factor)
            return on_device.norm

    stats = measure(batch, order == 1)
    if error_if_nonfinite and not stats.finite:
        raise RuntimeError(f"the gradients are non-finite, so they cannot be clipped: {stats}")
    norm, factor = _clipping(batch, stats, max_norm, order)
    if factor < 1:
        scale(batch, factor)
    return torch.tensor(norm, dtype=dtype, device=places[0] if places else "cpu")


def _clip_shards(sharding: Sharding, max_norm: float, order: float, error_if_nonfinite: bool) -> torch.Tensor:
    def local_clipping(shards: Sequence[Any], limit: float) -> tuple[float, float]:
        part = collect_grads(shards)
        return _clipping(part, measure(part, order == 1), limit, order)

    shards = sharding.shards()
    batch = collect_grads(shards)
    ledger = _native.ledger_of_tallies([sharding.team.sum(sharding.tally(measure(batch)))], ())
    nonfinite = _native.nonfinite(ledger, TOTAL)
    if error_if_nonfinite and nonfinite:
        raise RuntimeError(f"the gradients hold {nonfinite:,} non-finite values, so cannot be clipped")
    if order == 2 or nonfinite:
        norm, factor = _native.clipping(ledger, max_norm, 2)
    else:
        unit, size = sharding.norm(shards, order, local_clipping)
        norm, factor = unit * size, _native.clip_factor(max_norm, unit, size)
    if factor < 1:
        scale(batch, factor)
    return torch.tensor(norm, dtype=sharding.norm_dtype(), device=sharding.device)


def _is_in_ledger(batch: Batch, order: float) -> bool:
    return order == 2 or (order in (1, math.inf) and not any(array.is_complex() for array in _arrays(batch)))


def _clipping(batch: Batch, stats: Stats, max_norm: float, order: float) -> tuple[float, float]:
    """The norm, and the factor that clips it."""
    if _is_in_ledger(batch, order) or not stats.finite:
        return _native.clipping(stats._ledger(), max_norm, order)
    return norms.clipping(_arrays(batch), stats.max_abs, max_norm, order)


def grads(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The gradients of `model` by parameter name, for `scan` or `sanitize`.

    They are not copies, and those that are None are left out. Anything but a Module is a TypeError.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a Module, not {type(model).__name__}")
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def measure(batch: Batch, detail: bool = False, repair: Repair | None = None) -> Stats:
    """Has each place's backend scan its part of the batch."""
    places = batch.places
    if len(places) == 1:
        backend = chosen[places[0]]
        stats = Stats(backend.scan(batch, 0, detail, repair), batch.names, detail, backend.name)
    else:
        stats = _measure_apart(batch, detail, repair)

    if repair is not None and batch.touched:
        # Entries that share memory have all been counted by now.
        for position in batch.unrepaired():
            entry = batch.only(position)
            chosen[entry.places[0]].scan(entry, 0, False, repair)
        batch.commit()
    return stats


def _measure_apart(batch: Batch, detail: bool, repair: Repair | None) -> Stats:
    # With no array at all, the CPU's backend still checks the replacements and fills the ledger.
    backends = [chosen[name] for name in batch.places] or [CpuBackend()]
    ledgers = [backend.scan(batch, place, detail, repair) for place, backend in enumerate(backends)]
    served, *others = {backend.name for backend in backends}
    source = MixedLedger(ledgers, len(batch)) if len(ledgers) > 1 else ledgers[0]
    return Stats(source, batch.names, detail, "mixed" if others else served)


def scale(batch: Batch, factor: float | torch.Tensor) -> None:
    """Multiplies finite tensors in place, and shared memory once. A factor of 0 clears bad values too.

    A tensor factor is one float64 on the batch's device, and is read there.
    """
    # Views that overlap in part are scaled as copies, which then agree wherever they meet.
    tangled = [portable.without_repeats(batch.array(position)) for position in batch.tangled()]
    if tangled:
        with torch.inference_mode():
            copies = [view.clone() for view in tangled]
            scale(collect(copies, True), factor)
            for view, copy in zip(tangled, copies, strict=True):
                view.copy_(copy)
    for place, name in enumerate(batch.places):
        chosen[name].scale(batch, place, factor)
    batch.commit()


def _arrays(batch: Batch) -> list[torch.Tensor]:
    return [
        batch.array(position) for place in range(len(batch.places)) for position, _, _ in batch.members(place)
    ]


def _number(name: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a number, not {value!r}") from None
    if math.isnan(number):
        raise ValueError(f"{name} must not be NaN")
    return number
