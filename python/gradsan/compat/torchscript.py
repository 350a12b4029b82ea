"""What a replay needs of scripted and traced code, which keeps its graphs and attributes in C++."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch


def scripted_attributes(module: torch.nn.Module) -> dict[str, Any]:
    """All but the children of a scripted module, which `vars` does not show. Of any other, nothing."""
    if not isinstance(module, torch.jit.ScriptModule):
        return {}
    names = torch._C.ConcreteModuleType.from_jit_type(module._c._type()).get_attributes()  # type: ignore
    values = {name: module._c.getattr(name) for name in names}
    return {name: value for name, value in values.items() if not isinstance(value, torch._C.ScriptObject)}


def set_scripted_attributes(module: Any, values: dict[str, Any]) -> None:
    """A traced module's own `__setattr__` refuses."""
    for name, value in values.items():
        module._c.setattr(name, value)


@contextlib.contextmanager
def unoptimized_scripts() -> Iterator[None]:
    """Run without TorchScript's fused kernels and its own derivatives. Other threads go on as before.

    `torch.jit.optimized_execution(False)` does not do: a function that has run twice keeps its optimised
    plan, and one that has not would keep the plain plan for good. So calls go to a copy of its graph.
    """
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
