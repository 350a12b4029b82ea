"""The `gradsan` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

import gradsan
from gradsan.cli.doctor import doctor
from gradsan.cli.run import run
from gradsan.cli.scan import scan_paths
from gradsan.diagnose.incident import Incident
from gradsan.text import printable


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words[:1] == ["run"]:  # the script's arguments, output and Ctrl-C are its own
        return run(words[1:])
    options = _parser().parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name need not fit the terminal's encoding
    try:
        status: int = options.run(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`; Python would complain again on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status


def show(path: str, picture: str | None) -> int:
    try:
        incident = Incident.load(path)
        print(incident)
        if picture is not None:
            incident.plot(picture)
    except BrokenPipeError:
        raise
    except (OSError, ValueError, ImportError) as error:
        print(f"gradsan: {printable(error)}", file=sys.stderr)
        return 2
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gradsan", description=gradsan.__doc__)
    parser.add_argument("--version", action="version", version=f"gradsan {gradsan.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    commands.add_parser("run", help="run a script with a guard on every optimizer")

    command = commands.add_parser(
        "scan",
        help="look for NaN and Inf in checkpoints",
        description="Looks for NaN and Inf in safetensors, torch.save, pickle and NumPy files, distributed "
        "checkpoints and archives, and never runs pickled code. Exits 0 if all is finite, 1 if not, and 2 if "
        "a checkpoint could not be read or a shard is missing.",
    )
    command.add_argument("paths", nargs="+", metavar="PATH", help="a file, or a folder to search")
    command.add_argument("--json", action="store_true", help="print the result as JSON")
    command.set_defaults(run=lambda options: scan_paths(options.paths, options.json))

    command = commands.add_parser("show", help="print an incident file")
    command.add_argument("incident", metavar="INCIDENT", help="a file from the guard's incident_dir")
    command.add_argument("--plot", metavar="PICTURE", help="also draw it, as .png, .svg or .pdf")
    command.set_defaults(run=lambda options: show(options.incident, options.plot))

    command = commands.add_parser("doctor", help="list versions and devices, and check each device's answers")
    command.set_defaults(run=lambda _: doctor())
    return parser
