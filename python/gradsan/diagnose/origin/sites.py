"""Where an operation stands in the user's program: its line, its module, forward or backward."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch
from torch import nn

from gradsan.diagnose.origin.result import Phase

_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    str(Path(__file__).parents[2]) + os.sep,
    contextlib.__file__,  # torch decorates some of its functions with context managers
)
_CHECKPOINT = os.path.join(_LIBRARIES[0], "utils", "checkpoint.py")


@functools.cache
def _is_users(filename: str) -> bool:
    return not filename.startswith(_LIBRARIES)


class Line(NamedTuple):
    filename: str
    number: int


class Site(NamedTuple):
    order: int
    op: str
    line: Line | None  # for a backward operation, the forward line that it derives from
    module: str | None
    node: str | None = None  # for a backward operation, what it is the backward of
    backward_line: Line | None = None  # its own line, in a hook or a custom backward

    @property
    def phase(self) -> Phase:
        return "backward" if self.node else "forward"

    @property
    def is_softmax(self) -> bool:
        return bool(re.search("softmax|attention|logsumexp", self.node or self.op, re.IGNORECASE))


class Locator:
    """Reads sites off the Python stack. Module hooks would change which paths torch takes."""

    def __init__(self, modules: dict[nn.Module, str]) -> None:
        self._modules = modules
        self._nodes: dict[int, Site] = {}  # by autograd's sequence number
        self._next_node = torch._C._autograd._get_sequence_nr()
        self._last = Site(0, "", None, None)

    def locate(self, op: str) -> Site:
        """The site of the operation that is about to run. Every operation must pass through here."""
        site = self._site(op, sys._getframe(1))
        next_node = torch._C._autograd._get_sequence_nr()
        if next_node > self._next_node:
            # Autograd makes an operation's node just before it runs. Any older new node was added
            # after the previous operation, because that one wrote to a view.
            self._nodes.update(dict.fromkeys(range(self._next_node, next_node - 1), self._last))
            caller = function_caller()
            self._nodes[next_node - 1] = self._site(op, caller) if caller else site
            self._next_node = next_node
        self._last = site
        return site

    def _site(self, op: str, frame: FrameType) -> Site:
        order = self._last.order + 1
        line, module, in_forward = self._walk(frame)
        node = torch._C._current_autograd_node()
        if node is None:
            return Site(order, op, line, module)
        forward = self._nodes.get(node._sequence_nr())
        if forward is None:  # a leaf's node, or one older than the replay
            forward = self._last._replace(line=line or self._last.line)
        if in_forward:  # a checkpointed block is being recomputed
            return Site(order, op, line or forward.line, forward.module if module is None else module)
        name = forward.op if node.name().endswith("CopySlices") else node.name()
        return Site(order, op, forward.line, forward.module, name, line)

    def _walk(self, frame: FrameType | None) -> tuple[Line | None, str | None, bool]:
        """The innermost user's line and module since the last `backward()`, and whether forward code runs."""
        line, module, in_forward = None, None, False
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
                    module, in_forward = self._modules.get(owner), True
            in_forward |= filename == _CHECKPOINT
            frame = frame.f_back
        return line, module, in_forward


def function_caller() -> FrameType | None:
    """Inside the forward of a custom autograd function, the frame that applied it."""
    if torch._C._is_fwd_grad_enabled():  # `apply` turns this off, which spares most calls the walk
        return None
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code.co_name == "forward" and not isinstance(frame.f_locals.get("self"), nn.Module):
            return frame.f_back
        frame = frame.f_back
    return None
