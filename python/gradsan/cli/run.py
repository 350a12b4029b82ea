"""`gradsan run`: a script under `protect()`, and otherwise as `python` would run it."""

import argparse
import atexit
import contextlib
import json
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from gradsan.compat import main_module
from gradsan.guarding import NonFiniteError
from gradsan.protection import Protection, protect
from gradsan.text import printable


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)}\n")


def run(arguments: Sequence[str]) -> int:
    parser = _parser()
    options = vars(parser.parse_args(arguments))
    module, script = options.pop("module", None), options.pop("script", [])
    program = script[script[:1] == ["--"] :] if module is None else module + script
    if not program:
        parser.error("give a script, or -m and a module")
    if "incident_dir" in options:  # the script may change the working directory
        options["incident_dir"] = os.path.abspath(os.path.expanduser(options["incident_dir"]))
    try:
        protection = protect(**options.pop("options", {}) | options)
    except (TypeError, ValueError) as error:
        parser.error(str(error))

    protection.__enter__()  # and never left: the script's threads and exit handlers may train too
    atexit.register(_print_summary, protection, os.getpid())
    try:
        (main_module.run_script if module is None else main_module.run_module)(program[0], program[1:])
    except main_module.MissingProgram as error:
        atexit.unregister(_print_summary)
        parser.error(str(error))
    except SystemExit:
        raise
    except BaseException:
        main_module.hide_own_frames(lambda error: isinstance(error, NonFiniteError | KeyboardInterrupt))
        raise
    return 0


def _print_summary(protection: Protection, process: int) -> None:
    if os.getpid() == process and protection._leads and sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):  # the script may have closed it
            sys.stderr.write(f"{protection}\n")


def limit(text: str) -> float | str:
    return text if text == "auto" else float(text)


def patience(text: str) -> int | None:
    return None if text.lower() == "none" else int(text)


def _parser() -> _Parser:
    parser = _Parser(
        prog="gradsan run",
        usage="%(prog)s [OPTION...] (SCRIPT | -m MODULE) [ARGUMENT...]",
        description="Runs a Python program, unedited, with a guard on every optimizer that steps.",
        epilog="The exit status and any traceback are the program's own. A bad option or a missing script "
        "exits 2. At the end, one line on standard error says what the guards of this process did. Of ranks "
        "that train together, the first prints it. help(gradsan.protect) says what changes for the program.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    add: Any = parser.add_argument
    add("--rollback", action="store_true", help="return to a good state where the run would have died")
    add(
        "--max-norm",
        type=limit,
        metavar="X",
        help="clip the gradient's norm to X, or to a learned limit (auto)",
    )
    add(
        "--skip-norm",
        type=limit,
        metavar="X",
        help="skip steps whose norm is above X, or a learned limit (auto)",
    )
    add(
        "--patience",
        type=patience,
        metavar="N",
        help="stop after N bad steps in a row (10 by default), or never (none)",
    )
    add("--incident-dir", metavar="DIR", help="write the evidence of bad steps there")
    add("--options", type=json.loads, help=argparse.SUPPRESS)  # how a script's ranks inherit its options
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    add("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser
