"""Runs a program as `python` does.

runpy's public functions put `__main__` and `sys.argv[0]` back when the program's last line has run, which its
threads and exit handlers would see.
"""

import builtins
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_runpy: Any = runpy
_replaced: list[ModuleType] = []  # their frames are still running


class MissingProgram(Exception):
    """There is no such script or module."""


def run_script(path: str, arguments: Sequence[str]) -> None:
    """Or a folder or zip file that holds a `__main__.py`."""
    full_path = os.path.join(os.getcwd(), path)
    if pkgutil.get_importer(full_path) is not None:
        _become([path, *arguments], full_path)
        _run_as_main("__main__", sets_argv=False)
        return
    try:
        source = Path(path).read_bytes()
    except OSError as error:
        raise MissingProgram(f"can't open file {path!r}: {error.strerror}") from None
    main = _become([path, *arguments], os.path.dirname(os.path.realpath(path)))
    main.update(__file__=full_path, __cached__=None, __loader__=SourceFileLoader("__main__", full_path))
    exec(compile(source, full_path, "exec", dont_inherit=True), main)


def run_module(name: str, arguments: Sequence[str]) -> None:
    _become(["-m", *arguments], os.getcwd())
    _run_as_main(name, sets_argv=True)


def _become(argv: list[str], folder: str) -> dict[str, Any]:
    sys.argv[:] = argv
    if not (getattr(sys.flags, "safe_path", False) or sys.flags.isolated):
        sys.path[0] = folder
    _replaced.append(sys.modules["__main__"])
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    return vars(main)


def _run_as_main(name: str, sets_argv: bool) -> None:
    """By the function that the interpreter itself calls."""
    try:
        _runpy._run_module_as_main(name, sets_argv)
    except SystemExit as stop:
        if isinstance(stop.__context__, _runpy._Error):
            raise MissingProgram(str(stop.__context__)) from None
        raise


def hide_own_frames(is_expected: Callable[[BaseException], bool]) -> None:
    """Has the exception that is on its way out printed without the frames that `python` would not have.

    The interpreter still handles it, so the exit status is its own, as is the signal after Ctrl-C.
    An error that gradsan raised keeps its last frames, unless it `is_expected`.
    """
    scripts_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        sys.excepthook = scripts_hook
        while traceback and traceback.tb_frame.f_code.co_filename != __file__:
            traceback = traceback.tb_next  # the launcher's
        error.__traceback__ = traceback
        chain = [error]
        for each in chain:
            each.__traceback__ = _without_own_frames(each.__traceback__, is_expected(each))
            linked = (each.__cause__, each.__context__)
            chain += [other for other in linked if other is not None and not any(other is e for e in chain)]
        scripts_hook(kind, error, error.__traceback__)

    sys.excepthook = hook


def _without_own_frames(traceback: TracebackType | None, hides_last: bool) -> TracebackType | None:
    entries = []
    while traceback:
        entries.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(entries):
        filename = entry.tb_frame.f_code.co_filename
        is_own = filename.startswith(_PACKAGE)
        hides_last |= not is_own or filename == __file__
        if not (is_own and hides_last):
            traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
