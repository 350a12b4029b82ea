"""Which parameters and modules are guarded, and what they are called."""

import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from gradsan import _native
from gradsan.arrays import collect
from gradsan.compat.module_tables import child_table, parameter_table
from gradsan.compat.modules import models_holding
from gradsan.names import join, module_names

_params = operator.itemgetter("params")


def is_readable(tensor: Tensor | None) -> bool:
    """False for what `scan` refuses, such as a meta tensor or a packed quantized format."""
    try:
        collect([tensor])
    except (TypeError, ValueError):
        return False
    return True


def is_trained(weight: Tensor) -> bool:
    return weight.requires_grad or weight.grad is not None


class GuardedTensors:
    """Follows the optimizers and the model as groups are added and modules replaced."""

    def __init__(self, optimizers: Sequence[Optimizer], model: nn.Module | None) -> None:
        self.optimizers, self.model = optimizers, model
        self.parameters: list[Tensor] = []  # those of the optimizers, each once
        self.names: list[str] = []
        self.others: dict[Tensor, str] = {}  # the modules' other parameters, with their names
        self.modules: dict[nn.Module, str] = {}  # with their names
        self._found: list[nn.Module] = []  # in place of a model that was not given
        self._searched_for: set[Tensor] = set()

    def groups(self) -> list[dict[str, Any]]:
        if len(self.optimizers) == 1:  # the usual case, and asked at every step
            return self.optimizers[0].param_groups
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def named(self, with_others: bool = True) -> dict[Tensor, str]:
        """The optimizers' parameters, and then the modules' other ones."""
        own = dict(zip(self.parameters, self.names, strict=True))
        return own | self.others if with_others else own

    def is_current(self) -> bool:
        """False once a group or a submodule was added, removed or replaced."""
        listed = list(map(_params, self.groups()))
        held = _native.holds(listed, self._listed) and _native.holds(self._child_tables, self._children)
        return held and not self._is_outdated

    def notice_new_weights(self) -> None:
        """Notices parameters added to the model outside the optimizer, which `is_current` then reports."""
        self._is_outdated |= not _native.holds(list(map(parameter_table, self.modules)), self._weights)

    def search_again(self) -> None:
        """For a guard that has just been unpickled, perhaps before its modules."""
        if self.model is None:
            self._searched_for, self._is_outdated = set(), True

    def update(self) -> None:
        self._listed = [parameter for group in self.groups() for parameter in group["params"]]
        self.modules = self._find_modules() if self.model is None else module_names(self.model)
        self._child_tables = list(map(child_table, self.modules))
        self._children = [child for table in self._child_tables for child in table.values()]
        self._weights = [weight for module in self.modules for weight in parameter_table(module).values()]
        self._is_outdated = False

        in_model: dict[Tensor, str] = {}
        for module, prefix in self.modules.items():
            for key, weight in parameter_table(module).items():
                if weight is not None:
                    in_model.setdefault(weight, join(prefix, key))
        names: dict[Tensor, str] = {}
        taken = set(in_model.values())
        for parameter, given, place in self._listings():
            if parameter not in names:
                own = given if given not in taken else None
                found = in_model.get(parameter)
                names[parameter] = ((own or found) if self.model is None else (found or own)) or place
                taken.add(names[parameter])
        # New lists, since the Stats of earlier steps keep the old ones.
        self.parameters, self.names = list(names), list(names.values())
        self.others = {parameter: name for parameter, name in in_model.items() if parameter not in names}

    def _listings(self) -> Iterator[tuple[Tensor, str | None, str]]:
        """Each parameter, with the name that its group gives it and with its place."""
        for number, group in enumerate(self.groups()):
            given = group.get("param_names", ())
            for index, parameter in enumerate(group["params"]):
                name = str(given[index]) if index < len(given) else None
                yield parameter, name, f"param_groups[{number}][{index}]"

    def _find_modules(self) -> dict[nn.Module, str]:
        wanted: set[Tensor] = {parameter for parameter in self._listed if isinstance(parameter, nn.Parameter)}
        if not wanted <= self._searched_for:
            self._found, self._searched_for = models_holding(wanted), wanted
        # A wrapper or a passing ModuleList may hold the model too. The closest fit gives the names.
        order = {parameter: index for index, parameter in enumerate(self._listed)}

        def fit(modules: dict[nn.Module, str]) -> tuple[int, int, int]:
            places = [order[p] for module in modules for p in parameter_table(module).values() if p in order]
            return -len(set(places)), len(modules), min(places, default=0)

        models: list[dict[nn.Module, str]] = []
        for modules in sorted(map(module_names, self._found), key=fit):
            if new := {m: name for m, name in modules.items() if not any(m in known for known in models)}:
                models.append(new)
        holders = [modules for modules in models if fit(modules)[0]]
        seen: Counter[str] = Counter()
        merged: dict[nn.Module, str] = {}
        for modules in models:
            kind = type(next(iter(modules))).__name__
            seen[kind] += 1
            prefix = "" if holders == [modules] else kind if seen[kind] == 1 else f"{kind}_{seen[kind]}"
            merged |= {module: join(prefix, name) if name else prefix for module, name in modules.items()}
        return merged

    def seems_unrelated(self) -> bool:
        """Whether the optimizer's parameters seem to be those of another model. Ask after a backward pass.

        Sharing none is right for master copies, for an input or a prompt, and before the model's group
        is added.
        """
        weights = [] if self.model is None else list(self.model.parameters())
        trained = [parameter for parameter in self.parameters if isinstance(parameter, nn.Parameter)]
        if not (weights and trained) or not set(weights).isdisjoint(self.parameters):
            return False
        if any(map(nn.parameter.is_lazy, weights)):
            return True  # it has never run
        if _forms(weights) == _forms(trained):
            return True  # a twin, such as a moving average or the model from before a restart
        trainable = [weight for weight in weights if weight.requires_grad]
        # A model that has master copies may have handed its gradients over already.
        has_masters = any(weight.element_size() < trained[0].element_size() for weight in trainable)
        return bool(trainable) and not has_masters and all(weight.grad is None for weight in trainable)


def _forms(tensors: Sequence[Tensor]) -> Counter[object]:
    return Counter((t.shape, t.dtype, t.device) for t in tensors if not nn.parameter.is_lazy(t))
