"""Reads the user's line and module off the Python stack.

Torch records neither for an operation, and module hooks would change which paths it takes.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch
from torch import nn

from gradsan.compat.autograd import may_be_in_custom_function

_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    str(Path(__file__).parents[1]) + os.sep,
    contextlib.__file__,  # torch decorates some of its functions with context managers
)
_CHECKPOINT = os.path.join(_LIBRARIES[0], "utils", "checkpoint.py")


class Line(NamedTuple):
    filename: str
    number: int


def innermost(
    modules: Mapping[nn.Module, str], frame: FrameType | None = None
) -> tuple[Line | None, str | None, bool]:
    """The user's line and the module's name, and whether forward code is running.

    The search goes outwards from `frame`, or else from here, and ends at the last call of `backward()`.
    """
    line, module, in_forward = None, None, False
    frame = frame or sys._getframe(1)
    while frame and (line is None or module is None):
        code = frame.f_code
        filename, function = code.co_filename, code.co_name
        if function == "_engine_run_backward":
            break
        # A subclass's `__torch_function__` lies between every operation and the line that asked for it.
        if line is None and _is_users(filename) and function != "__torch_function__":
            line = Line(filename, frame.f_lineno)
        if module is None and function in ("forward", "_call_impl"):
            owner = frame.f_locals.get("self")
            if isinstance(owner, nn.Module):
                module, in_forward = modules.get(owner), True
        in_forward |= filename == _CHECKPOINT
        frame = frame.f_back
    return line, module, in_forward


def function_caller() -> FrameType | None:
    """Inside the forward of a custom autograd function, the frame that applied it."""
    frame = sys._getframe(1) if may_be_in_custom_function() else None
    while frame:
        if frame.f_code.co_name == "forward" and not isinstance(frame.f_locals.get("self"), nn.Module):
            return frame.f_back
        frame = frame.f_back
    return None


@functools.cache
def _is_users(filename: str) -> bool:
    return not filename.startswith(_LIBRARIES)


def is_running(function: Callable[..., object]) -> bool:
    """Whether it is among the callers, on this thread."""
    code, frame = function.__code__, sys._getframe(1).f_back
    while frame and frame.f_code is not code:
        frame = frame.f_back
    return frame is not None
