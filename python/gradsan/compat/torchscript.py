"""Runs scripted and traced code without TorchScript's fused kernels and its own derivatives.

`torch.jit.optimized_execution(False)` does not do: a function that has run twice keeps its optimised plan,
and one that has not would keep the plain plan for good. So each call goes to a new copy of its graph.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def unoptimized_scripts() -> Iterator[None]:
    """Other threads go on as before."""
    kinds = (torch._C.ScriptFunction, torch._C.ScriptMethod)
    originals: dict[type, Any] = {kind: vars(kind)["__call__"] for kind in kinds}
    thread = threading.get_ident()

    @functools.cache
    def copy_of(script: Any) -> Any:
        return torch._C._create_function_from_graph(script.name, script.inlined_graph)

    def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return originals[type(script)](script, *args, **kwargs)
        if isinstance(script, torch._C.ScriptMethod):
            args = (script.owner, *args)
        # A graph knows neither the names of its arguments nor their defaults.
        for argument in script.schema.arguments[len(args) :]:
            if argument.name not in kwargs and not argument.has_default_value():
                raise TypeError(f"{script.name}() is missing its argument {argument.name!r}")
            args += (kwargs.pop(argument.name, argument.default_value),)
        with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            return originals[kinds[0]](copy_of(script), *args, **kwargs)

    try:
        for kind in kinds:
            setattr(kind, "__call__", call)  # noqa: B010
        yield
    finally:
        for kind in kinds:
            setattr(kind, "__call__", originals[kind])  # noqa: B010
