"""Carries `protect()` into the processes that a script starts. A forked one has it already.

A guarded rank beside a bare one would wait for ever in the guard's all-reduce.
"""

import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gradsan.compat.global_patches import Function, GlobalPatches

_KEY = "gradsan"
_FLAGS_WITH_VALUE = ("-W", "-X")


class _CallOnArrival:
    def __init__(self, function: Function, *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def call_in_spawned(patches: GlobalPatches, function: Function, *args: Any) -> None:
    """Has each process that multiprocessing spawns call this before its target.

    Each `Process` copies its parent's `_config`, and is pickled with it.
    """
    config = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    if _KEY in config:
        patches.callback(config.__setitem__, _KEY, config[_KEY])
    else:
        patches.callback(config.pop, _KEY)
    config[_KEY] = _CallOnArrival(function, *args)


def pass_on_to_spawned() -> object:
    """What that function must return: it replaces the call in the new process's own `_config`."""
    return multiprocessing.current_process()._config[_KEY]  # type: ignore[attr-defined]


def launch_ranks_through(
    patches: GlobalPatches, launcher: Sequence[str], warn: Callable[[str], None]
) -> None:
    """Puts `launcher` after `python` in the commands that start ranks, as Lightning's and torchrun's do."""

    def start(original: Function, process: object, args: Any, *others: Any, **kwargs: Any) -> None:
        words = [os.fsdecode(word) for word in args] if isinstance(args, list | tuple) else []
        place = _program_in(words)
        if _has_another_rank(kwargs.get("env")) or (place and _is_this_program(words[place:])):
            if place:
                args = [*words[:place], *launcher, *words[place:]]
            else:
                warn("a rank was started by another command than `python script`, and is not guarded")
        original(process, args, *others, **kwargs)

    patches.wrap(subprocess.Popen, "__init__", start)


def _program_in(command: Sequence[str]) -> int | None:
    """Where this Python's own options end, and a script or `-m` follows."""
    if not command or command[0] != sys.executable:
        return None
    place = 1
    while place < len(command) and command[place].startswith("-") and command[place] not in ("-m", "-c", "-"):
        place += 1 + (command[place] in _FLAGS_WITH_VALUE)
    return place if place < len(command) and command[place] not in ("-c", "-") else None


def _has_another_rank(environment: Mapping[str, str] | None) -> bool:
    given = environment or {}
    return any(name in given and given[name] != os.environ.get(name) for name in ("RANK", "LOCAL_RANK"))


def _is_this_program(program: Sequence[str]) -> bool:
    main = sys.modules["__main__"]
    if program[0] == "-m":
        return main.__spec__ is not None and list(program[1:2]) == [main.__spec__.name]
    return os.path.abspath(program[0]) == os.path.abspath(getattr(main, "__file__", None) or os.devnull)
