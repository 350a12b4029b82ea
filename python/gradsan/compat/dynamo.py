"""Keeps torch.compile from tracing the guard's checks, which read numbers and branch on them.

`torch.compiler.disable` would do, but it imports Dynamo, and its wrapper costs each call as much as the scan
of a small model. These marks on a function cost nothing when it runs.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_frames: Any = torch._C._dynamo.eval_frame


def never_compiled(function: _Function) -> _Function:
    """Neither the function nor anything that it calls is compiled."""
    return _mark(function, callees=_frames._FrameAction.SKIP)


def compiles_only_callees(function: _Function) -> _Function:
    """The function runs as it is, and what it calls may be compiled, as the optimizer's own step should."""
    return _mark(function, callees=_frames._FrameAction.DEFAULT)


def _mark(function: _Function, callees: object) -> _Function:
    vars(function)["_torchdynamo_disable"] = True  # a caller that is being traced breaks its graph here
    strategy = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, callees)
    _frames.set_code_exec_strategy(function.__code__, strategy)
    return function
