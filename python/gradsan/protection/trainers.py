"""Adds `GuardCallback` to the trainers that have one. If it refuses, each optimizer is tried by itself."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gradsan.compat import trainer_patches
from gradsan.compat.global_patches import GlobalPatches
from gradsan.guarding import Guard

Adopt = Callable[[Sequence[Guard]], None]


class Trainers:
    def __init__(self, patches: GlobalPatches, options: Mapping[str, Any], adopt: Adopt) -> None:
        self._patches, self._options, self._adopt = patches, options, adopt

    def patch_imported(self) -> None:
        """Call it whenever an optimizer is made: that is late enough for imports, and before any step."""
        trainer_patches.around_lightning_fit(self._patches, self._lightning_fit)
        trainer_patches.before_transformers_train(self._patches, self._add_to_transformers)

    @contextlib.contextmanager
    def _lightning_fit(self, trainer: Any) -> Iterator[None]:
        from gradsan.integrations.lightning import GuardCallback

        adopt = self._adopt

        class AddedCallback(GuardCallback):
            optimizers: Sequence[object] = ()

            def on_train_start(self, trainer: Any, pl_module: Any) -> None:
                self.optimizers = list(trainer.optimizers)
                try:
                    self.setup(trainer, pl_module, "fit")
                    super().on_train_start(trainer, pl_module)
                except ValueError as error:
                    self.on_exception(trainer, pl_module, error)
                    self.guards = []
                adopt(self.guards)

            def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
                if self.optimizers != list(trainer.optimizers):  # as when layers are thawed
                    self.on_train_start(trainer, pl_module)
                super().on_train_batch_start(trainer, pl_module, batch, batch_idx)

            def state_dict(self) -> dict[str, Any]:
                super().state_dict()  # which checks what is being saved
                return {}  # or resuming without gradsan would ask for the callback

        if any(isinstance(each, GuardCallback) for each in trainer.callbacks):
            yield
            return
        callback = AddedCallback(**self._options)
        trainer.callbacks.insert(0, callback)
        try:
            yield
        except BaseException as error:
            callback.on_exception(trainer, trainer.lightning_module, error)
            raise
        finally:
            trainer.callbacks[:] = [each for each in trainer.callbacks if each is not callback]

    def _add_to_transformers(self, callbacks: list[Any]) -> None:
        from gradsan.integrations.transformers import GuardCallback

        adopt, patches = self._adopt, self._patches

        class AddedCallback(GuardCallback):
            def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
                with contextlib.suppress(ValueError):
                    if patches.in_force:  # a run that raised has left it with its trainer
                        super().on_train_begin(args, state, control, **kwargs)
                        adopt(self.guards)

            def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
                if callbacks[-1] is self:  # the trainer is going through this list
                    callbacks.pop()
                super().on_train_end(args, state, control, **kwargs)

        if not any(isinstance(each, GuardCallback) for each in callbacks):
            callbacks.append(AddedCallback(**self._options))
