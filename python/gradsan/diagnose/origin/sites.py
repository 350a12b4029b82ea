"""Where an operation stands in the user's program: its line, its module, forward or backward."""

from __future__ import annotations

import re
from types import FrameType
from typing import NamedTuple

from torch import nn

from gradsan.compat.autograd import next_node_number, number_of, running_node
from gradsan.compat.frames import Line, function_caller, innermost
from gradsan.diagnose.origin.result import Phase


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
    """Finds the site of each operation, and leads from a backward operation to its forward line."""

    def __init__(self, modules: dict[nn.Module, str]) -> None:
        self._modules = modules
        self._around: dict[int, tuple[Site, Site]] = {}  # the operations before and after each autograd node
        self._next_node = next_node_number()
        self._last = Site(0, "", None, None)

    def locate(self, op: str) -> Site:
        """The site of the operation that is about to run. Every operation must pass through here."""
        site, next_node = self._site(op), next_node_number()
        if next_node > self._next_node:  # under torch.func there is a new node for each nested transform
            caller = function_caller()
            around = self._last, self._site(op, caller) if caller else site
            self._around.update(dict.fromkeys(range(self._next_node, next_node), around))
            self._next_node = next_node
        self._last = site
        return site

    def _site(self, op: str, frame: FrameType | None = None) -> Site:
        order = self._last.order + 1
        line, module, in_forward = innermost(self._modules, frame)
        node = running_node()
        if node is None:
            return Site(order, op, line, module)
        # Autograd makes a node just before its operation runs, but that of a write to a view just after.
        name = node.name()
        wrote_to_view = name.endswith("CopySlices")
        if around := self._around.get(number_of(node)):
            forward = around[0] if wrote_to_view else around[1]
        else:  # a leaf's node, or one older than the replay
            forward = self._last._replace(line=line or self._last.line)
        if in_forward:  # a checkpointed block is being recomputed
            return Site(order, op, line or forward.line, forward.module if module is None else module)
        return Site(order, op, forward.line, forward.module, forward.op if wrote_to_view else name, line)
