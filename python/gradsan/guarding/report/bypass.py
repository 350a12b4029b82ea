"""Warns when an optimizer is stepped and its guard never is, as when the result of guard() is thrown away."""

import contextlib
import weakref
from collections.abc import Iterable

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from gradsan.compat.dynamo import never_compiled
from gradsan.compat.optimizers import is_making_state
from gradsan.guarding.report import messages
from gradsan.guarding.report.log import GuardLog

# The hooks outlive their guards. Any guard's first step takes them off.
watched: "weakref.WeakKeyDictionary[Optimizer, RemovableHandle]" = weakref.WeakKeyDictionary()


def watch_for_steps(optimizers: Iterable[Optimizer], log: GuardLog) -> None:
    @never_compiled
    def warn(optimizer: Optimizer, *_: object) -> None:
        if log.leads and not is_making_state([optimizer]):
            log.warn_once("bypass", messages.inner_stepped(type(optimizer).__name__))

    for optimizer in optimizers:
        stop_watching([optimizer])
        with contextlib.suppress(AttributeError, TypeError):  # a wrapper that never ran Optimizer.__init__
            watched[optimizer] = optimizer.register_step_pre_hook(warn)


def stop_watching(optimizers: Iterable[Optimizer]) -> None:
    for optimizer in optimizers:
        with contextlib.suppress(KeyError, TypeError):
            watched.pop(optimizer).remove()
