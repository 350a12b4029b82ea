"""The parts of Lightning that no callback hook reaches."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from gradsan.compat.patches import Patches


def is_about_to_log(trainer: Any) -> bool:
    return bool(trainer._logger_connector.should_update_logs)


def optimizer_wrappers(trainer: Any) -> list[Any]:
    """What `self.optimizers()` gives a module that steps by itself."""
    return list(trainer.strategy._lightning_optimizers)


def show_hooks(patches: Patches, trainer: Any, optimizer_for: Callable[[Optimizer], Optimizer]) -> None:
    """Chooses what `on_before_optimizer_step` and the clipping hooks get as the optimizer."""

    def run_hooks(after_closure: Callable[..., None], module: Any, stepped: Optimizer) -> None:
        after_closure(module, optimizer_for(stepped))

    patches.wrap(trainer.precision_plugin, "_after_closure", run_hooks)


def is_deepspeed(trainer: Any) -> bool:
    """By name, since Lightning comes as two packages."""
    return any(kind.__name__ == "DeepSpeedPrecision" for kind in type(trainer.precision_plugin).__mro__)
