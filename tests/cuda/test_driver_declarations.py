"""The driver's types, constants and signatures, which gradsan declares by hand, are those of cuda.h.

driver_declarations.cpp compiles only if csrc/cuda/runtime/driver.h matches the toolkit's cuda.h and
cudaTypedefs.h, at the version that the runtime asks for. Torch's CUDA wheels for Linux bring those headers.
"""

import re
import subprocess
from importlib import metadata
from pathlib import Path

import native
import pytest
from emulator import driver

CHECK = Path(__file__).with_name("driver_declarations.cpp")
HEADER = native.CSRC / "cuda" / "runtime" / "driver.h"
FATAL = "must be terminated|context cannot be used|ECC_UNCORRECTABLE"


@pytest.fixture(scope="module")
def toolkit():
    """The folder of cuda.h, in a package that torch's CUDA wheels bring."""
    for package in ("nvidia-cuda-runtime", "nvidia-cuda-runtime-cu12", "triton"):
        for distribution in metadata.distributions(name=package):
            for file in distribution.files or ():
                if file.name == "cudaTypedefs.h":
                    return Path(file.locate()).parent
    pytest.skip("no installed package carries cuda.h")


def compile_check(*folders):
    command = [native.tool("g++"), "-std=c++17", "-fsyntax-only", *(f"-I{path}" for path in folders), CHECK]
    return subprocess.run(command, capture_output=True, text=True)


def test_every_declaration_is_the_toolkits(toolkit):
    compiled = compile_check(native.CSRC, toolkit)
    assert compiled.returncode == 0, compiled.stderr


def test_no_constant_is_left_out_of_the_check():
    constants = set(re.findall(r"\b(k[A-Z]\w+)(?:\[\])? =\s", HEADER.read_text()))
    assert len(constants) >= 9
    assert [name for name in constants if name not in CHECK.read_text()] == []


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("cuCtxSynchronize, 2000", "cuCtxSynchronize, 13000"),  # that one takes a context
        ("cuMemHostGetDevicePointer, 3020", "cuMemHostGetDevicePointer, 2020"),  # 32-bit addresses
        ("void**, size_t, unsigned", "void**, unsigned, unsigned"),
        ("kRelaxed = 2", "kRelaxed = 1"),
    ],
)
def test_a_wrong_declaration_would_be_seen(toolkit, tmp_path, right, wrong):
    assert right in HEADER.read_text()
    (folder := tmp_path / "cuda" / "runtime").mkdir(parents=True)
    (folder / HEADER.name).write_text(HEADER.read_text().replace(right, wrong))
    assert re.search("static assertion|PFN_", compile_check(tmp_path, native.CSRC, toolkit).stderr)


def test_the_faults_are_the_statuses_after_which_the_toolkit_says_that_nothing_runs(toolkit):
    text = re.sub(r"\s+\*?\s*", " ", (toolkit / "cuda.h").read_text(errors="replace"))
    described = re.findall(
        r"(.*?) CUDA_ERROR_(\w+) = (\d+)", re.search("enum cudaError_enum(.*?)} CUresult", text)[1]
    )
    fatal = {int(number) for words, name, number in described if re.search(FATAL, words + name)}
    ours = set(map(int, re.search(r"kFaults\[\] = {(.*?)}", HEADER.read_text())[1].split(",")))
    assert ours & {int(number) for *_, number in described} == fatal  # an older toolkit knows fewer


def test_the_stand_in_gives_the_toolkits_statuses(toolkit):
    theirs = dict(re.findall(r"CUDA_ERROR_(\w+) += (\d+)", (toolkit / "cuda.h").read_text(errors="replace")))
    assert [status for status in driver.Status if status != int(theirs[status.name])] == []
