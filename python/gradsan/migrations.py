"""Opens what earlier releases stored. All other code knows only the current formats.

A pickle of 0.2.0 names that release's private classes by their module paths, and holds the bytes of one C
struct. Those modules live on here as stand-ins, which keep only the data.
"""

import struct
import sys
from collections.abc import Mapping
from dataclasses import asdict
from types import ModuleType
from typing import Any

from gradsan.diagnose.records import decode

STATE_VERSION = 2
INCIDENT_VERSION = 2
PICKLE_VERSION = 2  # that of 0.2.0 has no number


def upgrade_guard_state(state: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError("this is not a guard's state: expected what guard_state_dict() returns")
    if state["version"] not in (1, STATE_VERSION):
        raise ValueError(
            f"the guard's state has format version {state['version']!r}; "
            f"this gradsan reads 1 to {STATE_VERSION}"
        )
    return _state_from_1(state) if state["version"] == 1 else dict(state)


def _state_from_1(state: Mapping[str, Any]) -> dict[str, Any]:
    def field(kind: Any, name: str) -> Any:
        return decode(kind, state.get(name), f"the guard's state.{name}")

    counts, highest = field(dict[str, int], "counts"), field(float, "highest_norm")
    # It kept only the highest norm ever, which stands in for the recent ones until new ones replace them.
    peaks = [highest] if highest else []
    updates = counts.get("steps", 0) - counts.get("skipped", 0) - counts.get("overflows", 0)
    return {
        **state,
        "has_harmless_nan_loss": False,
        "peak_norms": peaks,
        "highest_norms": 3 * peaks,
        "norm_count": max(updates, 0),
        "recent_spikes": field(int, "spike_streak"),
    }


def upgrade_incident(stored: Mapping[str, Any]) -> dict[str, Any]:
    version = decode(int, stored.get("version"), "its version")
    if version not in (1, INCIDENT_VERSION):
        raise ValueError(f"its format is version {version}, and this gradsan reads 1 to {INCIDENT_VERSION}")
    upgraded = dict(stored)
    if version == 1 and isinstance(history := stored.get("history"), list):
        upgraded["history"] = [
            upgrade_past_step(past) if isinstance(past, dict) else past for past in history
        ]
    return upgraded


def upgrade_past_step(past: Mapping[str, Any]) -> dict[str, Any]:
    """Version 1 said of a step's action only whether it was a skip."""
    return {"action": "skipped" if past.get("skipped") else "updated", **past}


def upgrade_pickled_guard(state: Mapping[str, Any], stats_to_plain: Any) -> Mapping[str, Any]:
    if "_supervisor" in state:
        return _pickle_from_0_2(state["inner"], state["_supervisor"].state, stats_to_plain)
    if state.get("version") != PICKLE_VERSION:
        raise ValueError(
            f"this guard was pickled in format version {state.get('version')!r}; "
            f"this gradsan reads up to {PICKLE_VERSION}"
        )
    return state


def _pickle_from_0_2(inner: Any, supervisor: tuple[Any, ...], stats_to_plain: Any) -> dict[str, Any]:
    if len(supervisor) != 10:
        raise ValueError(
            "this guard was pickled before release 0.2.0: load and pickle it again with that one"
        )
    optimizers, model, tables, options, group, saved, incident, terms, notes, memory = supervisor
    buffers, excused, last, history = memory.arguments
    verdict, report = last.state["_verdict"], last.state
    return {
        "joint": isinstance(inner, list),
        "optimizers": optimizers,
        "model": model,
        "module_tables": tables,
        "options": asdict(options),
        "process_group": group,
        "state": saved,
        "last": {
            "counts": verdict["counts"],
            "verdict": {name: value for name, value in verdict.items() if name != "counts"},
            "lr_scale": 1.0,
            "rollback": None,
            "terms": {name: [value, value] for name, value in report["_terms"].items()},
            "gradients": stats_to_plain(report["stats"]),
            "whole_gradients": stats_to_plain(report["_pooled"]),
        },
        "history": {
            "latest": list(map(_past_step_from_0_2, history)),
            "stretches": [],
            "since_thinning": len(history),
            "gradient_norms": {"steps": [], "norms": {}},
            "weight_norms": {"steps": [], "norms": {}},
        },
        "incident": incident and incident.to_dict(),
        "terms": {name: [total] for name, total in terms.state["_sums"].items()},
        "notes": notes,
        "copies": [{"owner": each.state[0], "key": each.state[1], "copy": each.state[4]} for each in buffers],
        "excuses": [
            {"weight": weight, "posinf": posinf, "neginf": neginf, "is_packed": False}
            for weight, (posinf, neginf) in excused.items()
        ],
    }


def _past_step_from_0_2(verdict: Mapping[str, Any]) -> dict[str, Any]:
    limits = {name: verdict[name] or None for name in ("max_norm", "skip_norm")}
    same = {name: verdict[name] for name in ("norm", "skipped", "reason")}
    return upgrade_past_step({"step": verdict["counts"]["steps"], **limits, **same})


class _StandIn:
    """Takes the place of any class of 0.2.0, and keeps what that was pickled with."""

    arguments: tuple[Any, ...]
    state: Any

    def __new__(cls, *arguments: Any) -> "_StandIn":
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _verdict_from_0_2(data: bytes) -> dict[str, Any]:
    *counts, reason, _, skipped, clipped, repaired, norm, max_norm, skip_norm, _ = struct.unpack(
        "<10q4d", data
    )
    return {
        "counts": dict(zip(("steps", "skipped", "clipped", "repaired", "overflows"), counts, strict=True)),
        "reason": (None, "loss", "gradient", "spike", "overflow")[reason],
        "skipped": bool(skipped),
        "clipped": bool(clipped),
        "repaired": repaired,
        "norm": norm,
        "max_norm": max_norm,
        "skip_norm": skip_norm,
    }


def _stand_in_for(module: str, *classes: str, **functions: Any) -> None:
    sys.modules[module] = ModuleType(module)
    vars(sys.modules[module]).update(dict.fromkeys(classes, _StandIn), **functions)


_stand_in_for("gradsan.guarding.supervisor", "Supervisor", "Memory")
_stand_in_for("gradsan.guarding.deferring", "DeferringSupervisor")
_stand_in_for("gradsan.guarding.buffers", "Buffer")
_stand_in_for("gradsan.guarding.terms", "Terms")
_stand_in_for("gradsan.integrations.patches", "Patches")
_stand_in_for("gradsan.guarding.outcome", "StepReport", _verdict_from=_verdict_from_0_2)
