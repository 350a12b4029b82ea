"""Loading checkpoints, and hearing of those that are loaded past the guard."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from gradsan.compat.modules import after_load

_REPLACED_BY_A_LOAD = {"state", "param_groups"}


def load_all_or_none(
    optimizers: Sequence[Optimizer], states: Sequence[Any], /, *args: Any, **kwargs: Any
) -> None:
    with contextlib.ExitStack() as undo:
        for optimizer, state in zip(optimizers, states, strict=True):
            earlier = {key: vars(optimizer)[key] for key in vars(optimizer).keys() & _REPLACED_BY_A_LOAD}
            optimizer.load_state_dict(state, *args, **kwargs)
            undo.callback(vars(optimizer).update, earlier)
        undo.pop_all()


class LoadHooks:
    """Calls a method after a module or optimizer has loaded a checkpoint, while the method's object lives."""

    def __init__(self, method: Callable[[Any], None]) -> None:
        self._hook = _LoadHook(method)
        self._handles: list[RemovableHandle] = []
        weakref.finalize(self, _remove, self._handles)

    def follow(self, modules: Iterable[nn.Module], optimizers: Iterable[Optimizer]) -> None:
        _remove(self._handles)
        self._handles += [after_load(module, self._hook) for module in modules]
        for optimizer in optimizers:
            with contextlib.suppress(AttributeError):  # a wrapper that never ran Optimizer.__init__
                self._handles.append(optimizer.register_load_state_dict_post_hook(self._hook))


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()


class _LoadHook:
    def __init__(self, method: Callable[[Any], None]) -> None:
        self._method = weakref.WeakMethod(method)

    def __call__(self, owner: object, *_: object) -> None:
        if method := self._method():
            method(owner)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled or copied model must not need gradsan, so it gets a standard function that does nothing.
        return getattr, (contextlib.nullcontext(), "__exit__")
