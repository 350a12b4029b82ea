"""Which tensors and modules are guarded, and what they are called."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from gradsan import _native
from gradsan.names import join, module_names

_TABLES = ("_modules", "_parameters", "_buffers", "_load_state_dict_post_hooks")

Tables = list[tuple[nn.Module, str, dict[Any, Any]]]


class Roster:
    """Follows the optimizers and the model as groups are added and modules replaced."""

    def __init__(self, optimizers: Sequence[Optimizer], model: nn.Module | None) -> None:
        self.optimizers, self.model = optimizers, model
        self.parameters: list[Tensor] = []  # those of the optimizers, each once
        self.names: list[str] = []
        self.others: dict[Tensor, str] = {}  # the model's other weights, with their names
        self.modules: dict[nn.Module, str] = {}  # with their names
        self._listed: list[Tensor] = []
        self._tables: list[Any] = []
        self._children: list[nn.Module | None] = []
        self._weights: list[Tensor | None] = []
        self._outdated = False

    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def has_step_hooks(self) -> bool:
        for optimizer in self.optimizers:
            attributes = vars(optimizer)  # a wrapper that never ran Optimizer.__init__ lacks these
            if attributes.get("_optimizer_step_pre_hooks") or attributes.get("_optimizer_step_post_hooks"):
                return True
        return False

    def is_current(self) -> bool:
        listed = [group["params"] for optimizer in self.optimizers for group in optimizer.param_groups]
        held = _native.holds(listed, self._listed) and _native.holds(self._tables, self._children)
        return held and not self._outdated

    def look_for_new_weights(self) -> None:
        """For `is_current` to tell. Those outside the optimizers matter only when weights are checked."""
        self._outdated = not _native.holds([module._parameters for module in self.modules], self._weights)

    def update(self) -> None:
        self.modules = {} if self.model is None else module_names(self.model)
        self._tables = [module._modules for module in self.modules]
        self._children = [child for table in self._tables for child in table.values()]
        self._weights = [weight for module in self.modules for weight in module._parameters.values()]
        self._outdated = False
        self._listed = [parameter for group in self.groups() for parameter in group["params"]]

        in_model: dict[Tensor, str] = {}
        for module, prefix in self.modules.items():
            for key, weight in module._parameters.items():
                if weight is not None:
                    in_model.setdefault(weight, join(prefix, key))
        names: dict[Tensor, str] = {}
        taken = set(in_model.values())
        for parameter, given, place in self._listings():
            if parameter not in names:
                names[parameter] = in_model.get(parameter) or (given if given not in taken else place)
                taken.add(names[parameter])
        # New lists, since the Stats of earlier steps keep the old ones.
        self.parameters, self.names = list(names), list(names.values())
        self.others = {parameter: name for parameter, name in in_model.items() if parameter not in names}

    def tables(self) -> Tables:
        """To be pickled with a guard, for `fill_in`."""
        found = ((module, name, vars(module).get(name)) for module in self.modules for name in _TABLES)
        return [(module, name, table) for module, name, table in found if isinstance(table, dict)]

    def _listings(self) -> Iterator[tuple[Tensor, str, str]]:
        """Each parameter, with the name that its group gives it and with its place."""
        for number, group in enumerate(self.groups()):
            given = group.get("param_names", ())
            for index, parameter in enumerate(group["params"]):
                place = f"param_groups[{number}][{index}]"
                yield parameter, str(given[index]) if index < len(given) else place, place


def fill_in(tables: Tables) -> None:
    """A module that holds its guard is still empty when that is unpickled. It will get these same tables."""
    for module, name, table in tables:
        vars(module).setdefault(name, table)
