"""What the guard knew at a bad step: names, counts and statistics, never the elements of a tensor."""

import json
import os
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from gradsan.diagnose.environment import environment
from gradsan.diagnose.history import GRADIENT, WEIGHT, PastStep, TensorNorms
from gradsan.diagnose.incident_text import describe
from gradsan.diagnose.records import decode, encode, json_text, to_plain
from gradsan.migrations import INCIDENT_VERSION, upgrade_incident
from gradsan.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from gradsan.stats import Stats

FORMAT = "gradsan-incident"
_TENSOR_NORMS = {"gradient_norms": GRADIENT, "weight_norms": WEIGHT}
_SAVED_TENSORS = 100  # in each table of norms over time, which holds a file to a few hundred kB
_MAX_FILE_BYTES = 64 * 10**6  # a tensor takes about 200 bytes, so this is room for some 300,000


@dataclass(frozen=True)
class TensorFigures:
    """One tensor's counts, and the norm and largest magnitude of its finite values."""

    name: str
    numel: int
    nan: int
    posinf: int
    neginf: int
    norm: float
    max_abs: float

    @classmethod
    def of(cls, name: object, stats: "Stats") -> "TensorFigures":
        max_abs = float(f"{stats.max_abs:.3g}")  # in full, it would be one of the elements
        return cls(str(name), stats.numel, stats.nan, stats.posinf, stats.neginf, stats.norm, max_abs)

    @classmethod
    def of_each(cls, stats: "Stats") -> list["TensorFigures"]:
        """Of the entries that hold values."""
        return [cls.of(name, entry) for name, entry in stats.items() if entry.numel]

    @property
    def nonfinite(self) -> int:
        return self.nan + self.posinf + self.neginf


@dataclass(repr=False)
class Incident:
    """What a guard knew when it skipped or repaired a step, rolled back, or stopped the run.

    Get one from `guard.incident`, from a NonFiniteError's `incident`, or with `Incident.load`. GradScaler's
    routine overflows make none. Its printed text lists the weights that have grown to twice their usual norm,
    and the gradients that have grown to ten times. Norms far below those of the other tensors do not count.

    It holds names, sizes, counts and statistics, and no input, element of a weight or gradient, host name or
    path. The norm of a tensor with one element is its magnitude, though, and notes are kept as you wrote
    them. A tensor or another object in a note leaves only the name of its type.

    Attributes:
        step, name, message: The step's number, the guard's name or None, and the warning's or error's text.
        action: "skipped", "repaired", "stopped", "rolled back", or "resumed" when a rollback was undone.
        reason: "loss", "gradient", "spike", "overflow", "buffer", "caller" after `skip()`, "divergence",
            "learning rate" for a non-finite one, or for broken weights "update" or, where no update can have
            broken them, "weights".
        bad: The names of the tensors and loss terms at fault. For a spike, those with the largest norms.
        norm: The norm of the finite gradient values.
        gradients: For each gradient, in the model's order, its `name`, `numel`, `nan`, `posinf`, `neginf`,
            `norm`, and `max_abs` to three digits.
        broken: The same for each non-finite weight, buffer and piece of optimizer state.
        terms, notes: What `watch` and `note` were given.
        history, earlier_history: Lists of `PastStep`, oldest first: the latest 256 steps, and the notable
            ones before them.
        gradient_norms, weight_norms: As in `guard.history`. A file has them for the 100 tensors that grew
            most or went bad first.
        counts, options: The guard's counters and options.
        optimizer: The optimizer's class and settings, for each parameter group.
        rank: The rank that made this record, or None.
        source_ranks, faults_by_rank: Where known, the ranks that the bad value came from, and how many
            faults have come from each rank. See `name_ranks`.
        time, environment: The time in UTC; library versions, and the names of the CPU and GPU.
    """

    step: int
    reason: str
    action: str = "skipped"
    message: str = ""
    bad: list[str] = field(default_factory=list)
    norm: float | None = None
    gradients: list[TensorFigures] = field(default_factory=list)
    broken: list[TensorFigures] = field(default_factory=list)
    terms: dict[str, float] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)
    history: list[PastStep] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    optimizer: list[dict[str, Any]] = field(default_factory=list)
    rank: int | None = None
    source_ranks: list[int] = field(default_factory=list)
    faults_by_rank: list[int] = field(default_factory=list)
    time: str = field(default_factory=lambda: datetime.now(timezone.utc).isoformat(timespec="seconds"))
    environment: dict[str, str] = field(default_factory=environment)
    name: str | None = None
    earlier_history: list[PastStep] = field(default_factory=list)
    gradient_norms: TensorNorms = field(default_factory=TensorNorms)
    weight_norms: TensorNorms = field(default_factory=TensorNorms)

    def __post_init__(self) -> None:
        # A snapshot: holds on to none of the user's objects, and so can always be pickled.
        self.notes, self.options = to_plain(self.notes), to_plain(self.options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__init__(**state)  # type: ignore[misc]  # an older pickle gets the defaults of newer fields

    def to_dict(self) -> dict[str, Any]:
        """The incident as strict JSON values, exactly as `save` writes it.

        It has "format", "version", and a key for each attribute. Non-finite numbers are the strings "NaN",
        "Infinity" and "-Infinity".
        """
        stored: dict[str, Any] = {"format": FORMAT, "version": INCIDENT_VERSION}
        for name, value in ((each.name, getattr(self, each.name)) for each in fields(self)):
            yardstick = _TENSOR_NORMS.get(name)
            stored[name] = value.to_dict(_SAVED_TENSORS, yardstick) if yardstick else encode(value)
        return stored

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the incident to `path` as JSON. If that raises an OSError, the file stays as it was."""
        _write_atomically(Path(path), json_text(self.to_dict()) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Incident":
        """Read an incident that `save`, or a guard with `incident_dir`, wrote in this or an earlier release.

        Raises:
            ValueError: If the file is not an incident, or is over 64 MB.
            OSError: If it cannot be read.
        """
        try:
            return incident_from_dict(_read_json(Path(path)))
        except ValueError as error:
            raise ValueError(f"{printable(path)} is not a readable gradsan incident: {error}") from None

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw the incident, save the picture if `path` is given, and return the matplotlib figure.

        It is the picture of `guard.history.plot`, with this step's gradients in a panel on the right.

        Raises:
            ImportError: Without matplotlib, which gradsan's `plot` extra installs.
        """
        from gradsan.diagnose.plot import draw_incident

        figure = draw_incident(self)
        if path is not None:
            figure.savefig(path)
        return figure

    @property
    def headline(self) -> str:
        """The step, the action and the reason in one line, such as "step 326 stopped: loss"."""
        of_guard = "" if self.name is None else f" of {self.name}"
        return printable(f"step {self.step}{of_guard} {self.action}: {self.reason}")

    def __repr__(self) -> str:
        return f"<Incident: {self.headline}>"

    def __str__(self) -> str:
        return describe(self)


def optimizer_settings(optimizers: Iterable[torch.optim.Optimizer]) -> list[dict[str, Any]]:
    """The class and the options of each parameter group, for `Incident.optimizer`."""
    settings = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            options = {key: value for key, value in group.items() if key not in ("params", "param_names")}
            if isinstance(options.get("lr"), torch.Tensor):
                options["lr"] = options["lr"].item()
            settings.append(to_plain({"class": type(optimizer).__name__, **options}))
    return settings


def _read_json(path: Path) -> object:
    with path.open("rb") as file:
        data = file.read(_MAX_FILE_BYTES + 1)  # a pipe or a device does not tell its size
    if len(data) > _MAX_FILE_BYTES:
        raise ValueError(
            f"it is over the limit of {_MAX_FILE_BYTES // 10**6} MB; for a checkpoint, use `gradsan scan`"
        )
    try:
        return json.loads(data)
    except ValueError as error:
        raise ValueError(f"it is not valid JSON ({error})") from None
    except RecursionError:
        raise ValueError("it is nested too deeply, past Python's recursion limit") from None
    except MemoryError:
        raise ValueError("there is not enough memory to read it") from None


def incident_from_dict(stored: object) -> Incident:
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise ValueError(f'it lacks "format": "{FORMAT}"')
    plain = upgrade_incident(stored)
    norms = {n: TensorNorms.from_dict(plain.pop(n), f"incident.{n}") for n in _TENSOR_NORMS if n in plain}
    # The defaults of these two would describe the reader, not the run.
    incident: Incident = decode(Incident, {"time": "", "environment": {}, **plain}, "incident")
    vars(incident).update(norms)
    return incident


def _write_atomically(path: Path, text: str) -> None:
    if path.exists() and not path.is_file():  # a pipe or a device is written to, never replaced
        path.write_text(text)
        return
    path = path.resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("x") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # name the user's path, not the draft
    finally:
        if draft.exists():
            draft.unlink()
