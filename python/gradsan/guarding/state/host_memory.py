"""How much more host memory this process can have."""

import contextlib
import os
import resource
from pathlib import Path


def free_host_bytes() -> int:
    """This process's share of what the machine, its container and its own limit have left."""
    page = os.sysconf("SC_PAGE_SIZE")
    free = [os.sysconf("SC_PHYS_PAGES") * page]
    with contextlib.suppress(OSError, ValueError):
        free.append(1024 * _figure("/proc/meminfo", "MemAvailable:"))
    with contextlib.suppress(OSError, ValueError):  # a container without a limit says "max"
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free.append(limit - _figure("/sys/fs/cgroup/memory.stat", "anon"))
    share = min(free) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    with contextlib.suppress(OSError, ValueError):
        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            share = min(share, limit - 1024 * _figure("/proc/self/status", "VmSize:"))
    return share


def _figure(path: str, label: str) -> int:
    words = Path(path).read_text().split()
    return int(words[words.index(label) + 1])
