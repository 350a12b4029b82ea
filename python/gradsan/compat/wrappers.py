"""Finds the DDP and FSDP1 wrappers that some parameters belong to.

A parameter has no link to its wrapper, torch keeps no list of them, and a trainer often wraps the model out
of its user's sight. So those that were not given are looked up among the process's objects, once.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradsan.compat.heap import instances

_seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def is_flattened(parameter: Any) -> bool:
    """Whether FSDP1 manages it."""
    return hasattr(parameter, "_fsdp_flattened")


def ddp_owners(parameters: Sequence[Tensor], modules: Iterable[nn.Module]) -> dict[Tensor, Any]:
    """The DDP that averages each parameter's gradient, for those that have one."""
    return _owners(DistributedDataParallel, parameters, modules)


def fsdp_owners(parameters: Sequence[Tensor], modules: Iterable[nn.Module]) -> dict[Tensor, Any]:
    """The FSDP1 unit that has flattened each parameter, for those that have one."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not (flattened := list(filter(is_flattened, parameters))):
        return {}
    owners = _owners(fsdp.FullyShardedDataParallel, flattened, modules)
    if not all(parameter in owners for parameter in flattened):
        raise ValueError(
            "cannot find the FSDP wrapper of these parameters, so their sharding is unknown: "
            "give guard() the wrapped model, or call gc.freeze() later"
        )
    return owners


def _owners(kind: type, parameters: Sequence[Tensor], modules: Iterable[nn.Module]) -> dict[Tensor, Any]:
    def among(candidates: Iterable[Any]) -> dict[Tensor, Any]:
        wrappers: list[Any] = [candidate for candidate in candidates if isinstance(candidate, kind)]
        _seen.update(wrappers)
        owners = {parameter: wrapper for wrapper in wrappers for parameter in _managed_by(wrapper)}
        return {parameter: owners[parameter] for parameter in parameters if parameter in owners}

    owners = among([*_seen, *modules])
    if not all(parameter in owners for parameter in parameters if parameter.requires_grad) or not owners:
        owners = among([*instances(kind), *_seen, *modules])
    return owners


def _managed_by(wrapper: Any) -> Iterable[Tensor]:
    # An attribute is missing where the wrapper's constructor has failed.
    if isinstance(wrapper, DistributedDataParallel):
        return [
            *vars(wrapper).get("_module_parameters", ()),
            *vars(wrapper).get("_delay_all_reduce_params", ()),
        ]
    if (handle := vars(wrapper).get("_handle")) is None:
        return ()
    flat = handle.flat_param
    return [flat, *(flat._params or ()), *(flat._shared_params or ())]
