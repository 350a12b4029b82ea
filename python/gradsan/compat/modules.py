"""What the guard needs to know of modules and tensors, and torch does not offer in public."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.utils.hooks import RemovableHandle

from gradsan.compat.dispatcher import inner_tensors
from gradsan.compat.heap import instances

SavedTables = list[tuple[nn.Module, str, dict[Any, Any]]]

_TABLES = ("_modules", "_parameters", "_buffers", "_load_state_dict_post_hooks")
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def is_running_statistic(module: nn.Module, key: str) -> bool:
    """Of BatchNorm or InstanceNorm. Scripting keeps only the name of a module's class."""
    return key in _STATISTICS and (
        isinstance(module, _NormBase)
        or (
            vars(module).get("_c") is not None
            and str(module.original_name).startswith(("BatchNorm", "SyncBatchNorm", "InstanceNorm"))
        )
    )


def is_persistent(module: nn.Module, key: str) -> bool:
    """Whether checkpoints hold this buffer."""
    return key not in getattr(module, "_non_persistent_buffers_set", ())


def version_of(tensor: Tensor | None) -> int:
    """Counts writes in place, other than those through `.data` and those of BatchNorm's kernels."""
    return 0 if tensor is None or tensor.is_inference() else tensor._version


def plain_parts(tensor: Tensor) -> list[Tensor]:
    """The tensors that hold the values of a subclass, such as a DTensor or quantised state; else itself."""
    inner = [each for each in inner_tensors(tensor).values() if isinstance(each, Tensor)]
    return [part for each in inner for part in plain_parts(each)] or [tensor]


def after_load(module: nn.Module, hook: Callable[..., None]) -> RemovableHandle:
    # Through the class, since scripted modules hide the method, though they run the hooks.
    return nn.Module.register_load_state_dict_post_hook(module, hook)  # type: ignore[no-any-return]


def models_holding(parameters: Iterable[Tensor]) -> list[nn.Module]:
    """The outermost modules of the process that hold any of these."""
    wanted = set(map(id, parameters))
    modules = [
        module for module in instances(nn.Module) if vars(module).keys() >= {"_parameters", "_modules"}
    ]
    parents: dict[int, list[nn.Module]] = {}
    for module in modules:
        for child in module._modules.values():
            parents.setdefault(id(child), []).append(module)
    holders = [module for module in modules if not wanted.isdisjoint(map(id, module._parameters.values()))]
    seen = set(map(id, holders))
    for module in holders:
        holders += [parent for parent in parents.get(id(module), ()) if id(parent) not in seen]
        seen.update(map(id, parents.get(id(module), ())))
    # Modules that hold each other have no outermost one.
    return [module for module in holders if id(module) not in parents] or holders[-1:]


def save_tables(modules: Iterable[nn.Module]) -> SavedTables:
    """To be pickled with a guard, for `restore_tables`."""
    found = ((module, name, vars(module).get(name)) for module in modules for name in _TABLES)
    return [(module, name, table) for module, name, table in found if isinstance(table, dict)]


def restore_tables(tables: SavedTables) -> None:
    """A module that holds its guard is still empty when that is unpickled. It will get these same tables."""
    for module, name, table in tables:
        vars(module).setdefault(name, table)
