"""The cost of importing gradsan and of its first call, in a fresh process where torch is already up."""

import json
import os
import subprocess
import sys
import time

TARGETS = {"import": 0.03, "first use": 1.0}  # seconds


def measure(device):
    # The driver keeps compiled code on disk, which would hide the cost of compiling.
    environment = {**os.environ, "CUDA_CACHE_DISABLE": "1"}
    child = subprocess.run(
        [sys.executable, __file__, device], env=environment, capture_output=True, text=True
    )
    if child.returncode:
        raise RuntimeError(child.stderr.strip().rpartition("\n")[2])
    seconds = json.loads(child.stdout.splitlines()[-1])
    return {name: {"seconds": seconds[name], "target": target} for name, target in TARGETS.items()}


def main(device):
    import torch

    values = torch.ones(10**6, device=device)
    values.sum().item()
    start = time.perf_counter()
    import gradsan

    imported = time.perf_counter()
    stats = gradsan.sanitize(values)
    norm = stats.norm
    used = time.perf_counter()
    if stats.backend != device or abs(norm - 1000) > 1e-3:
        sys.exit(f"the {stats.backend} backend ran, and gave a norm of {norm} for 1000")
    print(json.dumps({"import": imported - start, "first use": used - imported}))


if __name__ == "__main__":
    main(sys.argv[1])
