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
    """Counts the NaN and Inf in `x` and takes the norm of the rest, in one read.

    `x` is an array (torch, NumPy or CuPy), an iterable of arrays or of (name, array) pairs, or a mapping
    from name to array. `detail` adds l1, min, max, mean, std and zeros.
    """
    return measure(collect(x), bool(detail))


def sanitize(
    x: Any, nan: float | None = 0.0, posinf: float | None = 0.0, neginf: float | None = 0.0
) -> Stats:
    """Like `scan`, and replaces the bad values in place. None leaves that kind alone.

    The result describes the values as they were found. A call that is refused changes nothing.
    """
    return measure(collect(x, True), False, (nan, posinf, neginf))


def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    """Scales the gradients so that their joint norm is at most `max_norm`, and returns the norm before.

    It takes the arguments of torch.nn.utils.clip_grad_norm_; `foreach` makes no difference. Huge finite
    gradients are clipped, not zeroed. With a non-finite one, nothing changes and the norm is NaN or Inf.
    Under FSDP or tensor parallelism every rank must call it, and gets the norm of the whole gradients.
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
    """The model's gradients by parameter name, leaving out those that are None."""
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
