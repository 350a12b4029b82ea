"""Patches of classes and modules, which reach code that has never heard of gradsan."""

import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, ClassVar

from gradsan.compat.dynamo import compiles_only_callees

Function = Callable[..., Any]


class GlobalPatches(ExitStack):
    """Only the newest set that is open has any effect.

    A wrapper can outlive its set: a scheduler keeps the `step` that it found, and Dynamo patches on top of
    `Module.__init__`. It then only calls the original.
    """

    _open: ClassVar[list["GlobalPatches"]] = []

    def __init__(self) -> None:
        super().__init__()
        self._wrappers: weakref.WeakSet[Function] = weakref.WeakSet()
        self._open.append(self)
        self.callback(self._open.remove, self)

    @property
    def in_force(self) -> bool:
        return bool(self._open) and self._open[-1] is self

    def wrapper(self, original: Function, around: Function) -> Function:
        """A function that calls `around(original, ...)`."""

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._open and self._open[-1] is self:  # not `in_force`, which Dynamo would try to compile
                return around(original, *args, **kwargs)
            return original(*args, **kwargs)

        self._wrappers.add(wrapper)
        return compiles_only_callees(wrapper)

    def wrap(self, owner: object, name: str, around: Function) -> None:
        """Has `owner.name(...)` call `around(original, ...)`, unless this set has wrapped it already."""
        if (original := getattr(owner, name)) not in self._wrappers:
            self.set(owner, name, self.wrapper(original, around))

    def set(self, owner: object, name: str, function: Function) -> None:
        """Holds the owner weakly, since a sweep may make a class for each of its runs."""
        self.callback(_put_back, weakref.ref(owner), name, vars(owner).get(name), weakref.ref(function))
        setattr(owner, name, function)


def _put_back(owner: Callable[[], object], name: str, earlier: object, ours: Callable[[], object]) -> None:
    patched = owner()
    if patched is None or ours() is None or vars(patched).get(name) is not ours():
        return  # taking it out would take out a later patch too
    if earlier is None:
        delattr(patched, name)
    else:
        setattr(patched, name, earlier)
