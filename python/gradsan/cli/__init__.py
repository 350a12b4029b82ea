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

_SCAN_HELP = """\
exit status:
  0  every array is finite
  1  some array holds NaN or Inf
  2  a checkpoint is unreadable, a shard is missing, or a folder holds no checkpoint; this outranks 1
  Each unreadable file gets a line on standard error. Its other tensors and the other files are still scanned.

formats, which are told by a file's first bytes and not by its name:
  safetensors    every dtype, including the fnuz, e8m0, 6-bit and 4-bit formats
  torch.save     zip or legacy, saved on any device, with NumPy arrays, DTensors, tensor subclasses or a whole
                 model inside; of a quantized tensor, the scales are read
  pickle         the tensors and NumPy arrays in it, for protocols 2 to 5
  .npy, .npz     any byte order, and records
  .distcp        torch.distributed.checkpoint, under the names in the .metadata beside it; no ranks are needed
  archives       zip, tar, gzip, bzip2 and xz, which are treated as folders
  Several objects that were saved to one open .npy, legacy or pickle file are all read. These are unreadable:
  TorchScript, meta tensors, several zip archives in one file, .npy files of objects or raw bytes, and a
  distributed checkpoint that is compressed or in an archive.

what counts:
  Only arrays do, and a number such as best_loss=inf does not. Nor do the Inf in Lightning's kth_value and
  best_score, or in the bounds of a Gymnasium Box. Any other Inf is reported, even in an attention mask.

folders:
  They are searched in depth, through links, and each file is read once. Files in other formats (GGUF, ONNX,
  HDF5, joblib, torch.export) and files without arrays are passed over, and the 20 largest are listed. A file
  is unreadable instead if you name it yourself, if it is no checkpoint but has a suffix such as .pt, .bin,
  .ckpt or .safetensors, or if it is a broken archive or pickle. A shard is missing if an index.json, a
  .metadata or a name such as model-00001-of-00003.safetensors calls for it. These are passed over too: the
  training_args.bin of transformers, macOS's ._ files, a hub cache's .no_exist marks, and an index.json with
  none of its shards beside the same model in another format.

pickles:
  Nothing that a file names is imported or called. If a part is made by an unknown function, or by a class
  from raw bytes, it could hide an array, so the file counts as unreadable. Status 0 does not mean that a file
  is safe to unpickle.

limits:
  Files are mapped and never written to. They may be larger than memory, but need address space (ulimit -v).
  A compressed checkpoint over 16 MB, other than a .npy, is unpacked into TMPDIR. Checksums of uncompressed
  zip members are not verified. A pickle may have 1,000 levels and 10 million instructions (a tensor takes
  about 30), a safetensors header 100 MB, and archives may be nested 8 deep.

--json prints:
  {"status": 1,
   "files": [{"path": "a.pt", "tensors": 12, "numel": 3280, "error": null,
              "bad": [{"name": "fc.weight", "numel": 1024, "nan": 3, "posinf": 0, "neginf": 0}]}],
   "passed_over": [{"path": "config.json", "reason": "..."}]}
  "tensors" and "numel" count floating-point tensors and their values. A file that was read in part has both
  counts and an error. "passed_over" lists every such file.
"""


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
    parser = argparse.ArgumentParser(
        prog="gradsan", description="Finds, repairs and explains NaN and Inf in PyTorch training."
    )
    parser.add_argument("--version", action="version", version=f"gradsan {gradsan.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    commands.add_parser("run", help="run a script with a guard on every optimizer")

    command = commands.add_parser(
        "scan",
        help="look for NaN and Inf in checkpoints",
        description="Looks for NaN and Inf in checkpoints, and never runs pickled code.",
        epilog=_SCAN_HELP,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    command.add_argument("paths", nargs="+", metavar="PATH", help="a file, or a folder to search")
    command.add_argument("--json", action="store_true", help="print the result as JSON")
    command.set_defaults(run=lambda options: scan_paths(options.paths, options.json))

    command = commands.add_parser(
        "show",
        help="print an incident file",
        description="Prints an incident file of up to 64 MB. Exits 2 if it cannot be read or drawn.",
    )
    command.add_argument("incident", metavar="INCIDENT", help="a file from the guard's incident_dir")
    command.add_argument("--plot", metavar="PICTURE", help="also draw it, as .png, .svg or .pdf")
    command.set_defaults(run=lambda options: show(options.incident, options.plot))

    command = commands.add_parser(
        "doctor",
        help="list versions and devices, and check each device's answers",
        description="Lists versions, the CPU's instruction set and the state of CUDA. Then it scans, repairs "
        "and clips values with a known answer on the CPU and on each GPU, through CuPy too if that is "
        "installed. Exits 1 if an answer is wrong, or if plain torch operations had to stand in for the CUDA "
        "kernels.",
    )
    command.set_defaults(run=lambda _: doctor())
    return parser
