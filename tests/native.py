"""Builds C++ for the tests, keeps it under build/ while its sources stay the same, and runs sanitizers."""

import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CSRC = ROOT / "csrc"
BUILT = ROOT / "build" / "tests"


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


@functools.cache
def digest_of(folder):
    files = sorted(path for path in folder.rglob("*") if path.suffix in (".h", ".cuh", ".cu", ".cpp"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def build(arguments, reads, compiler="g++", text=None):
    """Runs the compiler, with `text` as its standard input. `reads` are the folders of its sources."""
    command = [tool(compiler), "-std=c++17", "-fno-strict-aliasing", *map(str, arguments)]
    key = hashlib.sha256(repr([command, text, *map(digest_of, reads)]).encode()).hexdigest()
    output = BUILT / key[:24]
    if not output.exists():
        BUILT.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILT) as folder:  # other test processes may want it too
            # A compiler has no use for a sanitizer that was preloaded into Python.
            environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
            command += ["-o", f"{folder}/output"]
            done = subprocess.run(command, input=text, env=environment, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            os.replace(f"{folder}/output", output)
    return output


def python_under_asan(source):
    """Runs source with AddressSanitizer's allocator, which puts a forbidden zone round every tensor."""
    libraries = [
        subprocess.check_output([tool("g++"), f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")  # the first must find the second's __cxa_throw
    ]
    if not os.path.isabs(libraries[0]):
        pytest.skip("AddressSanitizer is not installed")
    environment = {
        **os.environ,
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",  # Python frees little when it exits
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path]),
        "CUDA_VISIBLE_DEVICES": "",
    }
    return subprocess.run([sys.executable, "-c", source], env=environment, capture_output=True, text=True)


def sanitized_module():
    """gradsan._native, built by setup.py with AddressSanitizer and UBSan."""
    import fcntl

    for package in ("setuptools", "pybind11", "ninja"):
        pytest.importorskip(package)
    folder = BUILT / f"sanitized-{sys.implementation.cache_tag}"
    folder.mkdir(parents=True, exist_ok=True)
    flags = "-O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    command = [
        sys.executable,
        "setup.py",
        "build_ext",
        "--build-lib",
        folder,
        "--build-temp",
        folder / "objects",
    ]
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # other test processes may want it too
        environment = {**os.environ, "CXX": tool("g++"), "CXXFLAGS": flags}
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return next(folder.glob("gradsan/_native*"))


def run_cases_under_sanitizers(selection, *more_files):
    """Runs some of tests/ops and of `more_files` on the sanitized module, and returns how many passed."""
    if sys.platform != "linux":
        pytest.skip("preloading a sanitizer needs Linux")
    # Left out: what starts processes of its own, and what is slow only for its size.
    selection += " and not test_native_code and not test_process and not test_large_inputs"
    paths = [str(ROOT / "tests" / path) for path in ("ops", *more_files)]
    options = [*paths, "-qx", "--capture=sys", "-p", "no:cacheprovider", "-k", selection]
    done = python_under_asan(f"""
import importlib.util, sys, pytest
spec = importlib.util.spec_from_file_location("gradsan._native", {str(sanitized_module())!r})
sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
import gradsan
assert gradsan.ops._native is module
sys.exit(pytest.main({options!r}))
""")
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[:5000]
    return int(re.search(r"(\d+) passed", done.stdout)[1])
