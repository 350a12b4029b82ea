"""Gets between a trainer and its own methods, where no callback hook reaches."""

from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any


class Patches(ExitStack):
    """Changes to single objects, never to their classes. Closing takes them all back."""

    def wrap(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        """Have `owner.name(...)` call `around(original, ...)`."""
        original = getattr(owner, name, None)
        if original is None:
            raise ValueError(
                f"gradsan cannot protect this version of the trainer: {type(owner).__name__} has no {name}"
            )

        def method(_: object, /, *args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        # A scheduler expects an optimizer's `step` to be a bound method, and to keep the mark it was given.
        vars(method).update(getattr(original, "__dict__", {}))
        attributes = vars(owner)
        if name in attributes:
            self.callback(attributes.__setitem__, name, attributes[name])
        else:
            self.callback(attributes.pop, name, None)
        attributes[name] = MethodType(method, owner)

    def replace(self, owner: object, name: str, function: Callable[..., Any]) -> None:
        self.wrap(owner, name, lambda _, /, *args, **kwargs: function(*args, **kwargs))

    def mute(self, owner: object, *names: str) -> None:
        for name in names:
            self.replace(owner, name, lambda *args, **kwargs: None)
