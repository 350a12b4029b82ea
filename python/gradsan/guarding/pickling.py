"""A whole guard as named, versioned values: torch's objects and plain ones, and none of gradsan's own."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torch import Tensor

from gradsan.compat.module_tables import buffer_table
from gradsan.compat.modules import is_running_statistic, restore_tables, save_tables
from gradsan.diagnose.incident import incident_from_dict
from gradsan.guarding.options import Options
from gradsan.guarding.state import saving
from gradsan.guarding.state.buffer_copy import BufferCopy, shared_copies
from gradsan.guarding.state.frozen import new_copy
from gradsan.guarding.state.weights import Excuse
from gradsan.guarding.step import StepRunner
from gradsan.migrations import PICKLE_VERSION


def to_plain(runner: StepRunner) -> dict[str, Any]:
    runner.catch_up()
    state, incident = runner.state, runner.reporter.incident
    # Modules that the guard found by itself stay out: they were never asked to be picklable.
    given = state.tensors.model is not None
    return {
        "version": PICKLE_VERSION,
        "optimizers": list(runner.optimizers),
        "model": state.tensors.model,
        "module_tables": save_tables(state.tensors.modules) if given else [],
        "options": asdict(runner.options),
        "process_group": runner.ranks.process_group,
        "state": runner.save_state(),
        "last": saving.findings_to_plain(runner.last),
        "history": runner.reporter.history.to_plain(),
        "incident": incident and incident.to_dict(),
        "terms": runner.terms.values,
        "notes": runner.notes,
        # A new guard could not take these two from the model, which may be in the middle of a bad step.
        "copies": [{"owner": e.owner, "key": e.key, "copy": e.copy} for e in state.buffers.name_of if given],
        "excuses": [
            {"weight": weight, **excuse._asdict()}
            for weight, excuse in state.weights.excuses.items()
            if given or weight not in state.tensors.others
        ],
    }


def from_plain(plain: Mapping[str, Any]) -> StepRunner:
    restore_tables(plain["module_tables"])
    runner = StepRunner(
        plain["optimizers"], plain["model"], Options(**plain["options"]), plain["process_group"]
    )
    state = runner.state
    state.weights.excuses = {
        saved["weight"]: Excuse(*(saved[name] for name in Excuse._fields)) for saved in plain["excuses"]
    }
    copies = [_shared_copy(**saved) for saved in plain["copies"]]
    state.buffers.frozen.written = {entry: "" for entry in copies if isinstance(entry.owner, Tensor)}
    runner.start(may_communicate=False)  # one rank may copy its guard alone
    state.tensors.search_again()

    runner.load_state(plain["state"])
    runner.last = saving.findings_from_plain(plain["last"])
    runner.reporter.history.load(plain["history"])
    runner.reporter.incident = plain["incident"] and incident_from_dict(plain["incident"])
    runner.terms.values, runner.notes = plain["terms"], plain["notes"]
    return runner


def _shared_copy(owner: Any, key: str, copy: Tensor | None) -> BufferCopy:
    if (entry := shared_copies.get((id(owner), key))) is not None:  # another guard of the same pickle
        return entry
    if isinstance(owner, Tensor):
        entry = new_copy(owner)
    else:
        entry = BufferCopy(owner, buffer_table(owner), key, is_running_statistic(owner, key))
    entry.copy, shared_copies[id(owner), key] = copy, entry
    return entry
