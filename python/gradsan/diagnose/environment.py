"""Versions and hardware, without anything that identifies a person or a host."""

import functools
import platform
from pathlib import Path

import torch

from gradsan.version import __version__


def environment() -> dict[str, str]:
    """What a bug report needs to know of this process. Never starts CUDA."""
    facts = dict(_fixed_facts())
    if torch.cuda.is_initialized():
        facts["gpu"] = _gpu_name()
    return facts


@functools.cache
def _fixed_facts() -> dict[str, str]:
    return {
        "gradsan": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": _cpu_name(),
    }


def _gpu_name() -> str:
    return f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"


def _cpu_name() -> str:
    # On Linux, platform.processor() gives only the architecture.
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
