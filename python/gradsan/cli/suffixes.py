"""A suffix never decides how a file is read. It only tells a ruined checkpoint from some other file."""

from pathlib import PurePosixPath

from gradsan.cli.entries import NotACheckpoint, UnknownFormat

_CHECKPOINTS = (
    ".safetensors",
    ".pt",
    ".pth",
    ".th",
    ".bin",
    ".ckpt",
    ".pt.tar",
    ".pth.tar",
    ".npy",
    ".npz",
    ".distcp",
)
_CONTAINERS = (".zip", ".tar", ".tar.gz", ".tgz", ".pkl", ".pickle")  # need not hold a checkpoint


def has_checkpoint_suffix(name: str) -> bool:
    return name.lower().endswith(_CHECKPOINTS)


def has_known_suffix(name: str) -> bool:
    return name.lower().endswith(_CHECKPOINTS + _CONTAINERS)


def may_pass_over(name: str, refusal: Exception) -> bool:
    """Whether a file in a folder or an archive, which a reader has refused, is simply no checkpoint."""
    if not isinstance(refusal, NotACheckpoint):
        return False
    if PurePosixPath(name).name.startswith("._"):  # macOS leaves its attributes beside each file it copies
        return True
    return not (has_known_suffix(name) if isinstance(refusal, UnknownFormat) else has_checkpoint_suffix(name))
