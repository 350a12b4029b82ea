"""The run so far, in bounded memory. Nothing here reads a GPU's memory.

A clean step only joins a list. The work is done for many steps at once, or when someone asks.
"""

import bisect
import itertools
import math
import os
from collections import deque
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from gradsan.diagnose.history import PastStep, TensorNorms
from gradsan.diagnose.records import decode, encode
from gradsan.guarding.findings import Findings
from gradsan.guarding.ranks import Ranks
from gradsan.guarding.report.past_steps import Unread, candidates, most_crowded, notable, read, unread_of
from gradsan.guarding.report.tensor_history import TensorHistory

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT, FORMAT_VERSION = "gradsan-history", 1
LATEST_STEPS = 256  # kept one by one
EARLIER_STEPS = 384  # picked from all the others
_SHORT_RUN = 8192  # steps; until then there is room to pick from shorter stretches
_BATCH = 16


class History:
    """A guarded run so far, in bounded memory. `guard.history` returns it.

    It reads no tensor that the guard would not read anyway. A copied or pickled guard keeps its history, and
    `load_guard_state_dict` starts a new one. The members for users are `steps`, `gradient_norms`,
    `weight_norms`, `to_dict` and `plot`.

    With `wait=False` on a GPU, a healthy step records only its first watched term, and no learning rate that
    is a GPU tensor. Gradients are then sampled only at checks of the weights and at bad steps.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.clear()

    def clear(self) -> None:
        """Forget all recorded steps and norms."""
        self._new: list[Findings] = []
        self._room = _BATCH  # in `_new`, so that no batch runs past a thinning
        self._count = self._read_count = 0
        self._unread: deque[Unread] = deque(maxlen=LATEST_STEPS)
        self._latest: deque[PastStep] = deque(maxlen=LATEST_STEPS)  # as they were at `_read_count`
        self._stretches: list[list[PastStep]] = []  # what is kept of each, oldest first
        self._tensors = TensorHistory(self._ranks)

    def add(self, findings: Findings) -> None:
        """Record one step. The guard calls this."""
        self._new.append(findings)
        if len(self._new) >= self._room:
            self._take_new()

    def _take_new(self) -> None:
        if not (new := self._new):
            return
        self._new, self._count = [], self._count + len(new)
        self._room = _BATCH - self._count % _BATCH
        self._unread.extend(map(unread_of, new))
        self._tensors.add(new, self._count, ends_batch=self._room == _BATCH)
        if not self._count % LATEST_STEPS:
            self._thin()

    # What users read

    @property
    def steps(self) -> list[PastStep]:
        """The recorded steps, oldest first, each a `PastStep`.

        These are the latest 256 steps, and up to 384 earlier ones. From each earlier stretch of the run, it
        keeps the steps at which the norm, a loss term, the learning rate or the loss scale was highest or
        lowest, and the first step with each action and reason. Older stretches are longer.
        """
        return self.earlier_steps() + self.latest_steps()

    @property
    def gradient_norms(self) -> TensorNorms:
        """Each gradient's norm, unscaled and before clipping, at up to 64 steps, as a `TensorNorms`.

        Gradients are sampled when the weights are checked, and more often in the last 128 steps. Older
        samples lie further apart.
        """
        self._take_new()
        return self._tensors.norms()[0]

    @property
    def weight_norms(self) -> TensorNorms:
        """Each weight's norm at up to 64 steps, as a `TensorNorms`.

        Weights are sampled when they are checked: every `check_weights_every` steps, and at skipped steps.
        """
        self._take_new()
        return self._tensors.norms()[1]

    def to_dict(self) -> dict[str, Any]:
        """`steps`, `gradient_norms` and `weight_norms` as strict JSON values, with a format and a version.

        Each tensor's norms have four digits. Non-finite numbers are the strings "NaN", "Infinity" and
        "-Infinity".
        """
        return {
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "steps": encode(self.steps),
            "gradient_norms": self.gradient_norms.to_dict(),
            "weight_norms": self.weight_norms.to_dict(),
        }

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw the run, save the picture if `path` is given, and return the matplotlib figure.

        It shows the watched terms, the gradient norm, the learning rate and the loss scale. A vertical line
        is a step that was skipped, overflowed, repaired or rolled back, or that dropped a backward pass. A
        value far above all others is a triangle on the top edge. A run of over 768 steps has its latest 256
        drawn again at the side.

        Two heat maps show each tensor's norm relative to its usual one, which is the median for a gradient
        and the lower quartile for a weight. Of the tensors that are still large, the first to grow has a red
        name. Above 100 tensors, a row shows the highest of several.

        Raises:
            ImportError: Without matplotlib, which gradsan's `plot` extra installs.
        """
        from gradsan.diagnose.plot import draw_history

        figure = draw_history(self.steps, self.gradient_norms, self.weight_norms)
        if path is not None:
            figure.savefig(path)
        return figure

    def __repr__(self) -> str:
        steps = self.steps
        return f"<History: {len(steps)} steps kept{f', up to step {steps[-1].step}' if steps else ''}>"

    # Steps

    def latest_steps(self) -> list[PastStep]:
        """The latest 256 steps, oldest first."""
        self._take_new()
        start = max(len(self._unread) - (self._count - self._read_count), 0)
        self._latest.extend(itertools.starmap(read, itertools.islice(self._unread, start, None)))
        self._read_count = self._count
        return list(self._latest)

    def earlier_steps(self) -> list[PastStep]:
        """The steps that are kept from before `latest_steps()`, oldest first."""
        latest, kept = self.latest_steps(), list(itertools.chain.from_iterable(self._stretches))
        return kept[: bisect.bisect_left(kept, latest[0].step, key=attrgetter("step"))] if latest else kept

    def _thin(self) -> None:
        unread = list(self._unread)
        length = math.ceil(LATEST_STEPS / max(_SHORT_RUN // self._count, 1))
        parts = (unread[start : start + length] for start in range(0, len(unread), length))
        self._keep(notable([read(*part[place]) for place in candidates(part)]) for part in parts)

    def _keep(self, new: Iterable[list[PastStep]]) -> None:
        stretches = self._stretches
        stretches += new
        while sum(map(len, stretches)) > EARLIER_STEPS and len(stretches) > 2:
            starts = [stretch[0].step for stretch in stretches]
            index = most_crowded(starts, stretches[-1][-1].step)
            stretches[index - 1 : index + 1] = [notable(stretches[index - 1] + stretches[index])]

    # Copies

    def to_plain(self) -> dict[str, Any]:
        """The whole history as plain values, for a copy or a pickle of the guard."""
        return {
            "latest": encode(self.latest_steps()),
            "stretches": encode(self._stretches),
            "since_thinning": self._count % LATEST_STEPS,
            "gradient_norms": self.gradient_norms.to_dict(),
            "weight_norms": self.weight_norms.to_dict(),
        }

    def load(self, plain: Mapping[str, Any]) -> None:
        """Replace the history with what `to_plain()` returned."""
        self.clear()
        self._latest += decode(list[PastStep], plain["latest"], "the history")
        self._stretches = decode(list[list[PastStep]], plain["stretches"], "the history")
        if unthinned := list(self._latest)[len(self._latest) - plain["since_thinning"] :]:
            self._keep([notable(unthinned)])
        self._tensors.load(*(TensorNorms.from_dict(plain[n], n) for n in ("gradient_norms", "weight_norms")))
