"""The C++ under AddressSanitizer, UBSan and ThreadSanitizer, and its Arm build under qemu."""

import platform
import struct
import subprocess
import sys
import types
from pathlib import Path

import native
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_matches, assert_same_bits, assert_scaled, bits, figures, repaired
from samples import FLOAT8, FORMATS, View, each_format, every_value, fillings, part_format, values, views

from gradsan import _native
from gradsan.stats import COLUMNS

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's toolchain"),
    pytest.mark.timeout(900),
]
REPLACEMENTS = (1.0, 2.0, -3.0)
FACTOR = 0.37


def test_the_module_is_clean_under_address_and_undefined_behaviour_sanitizers():
    # The property tests are the fuzzer: shapes, strides, offsets, formats and list lengths.
    passed = native.run_cases_under_sanitizers(
        "not (emulator or portable or gpu or test_scan_values or test_reproducible or compiled)"
    )
    assert passed > 600


def test_clang_finds_nothing_to_warn_of_in_the_cpu_code():
    options = ["-std=c++17", "-fsyntax-only", "-Wall", "-Wextra", "-DGRADSAN_LEVEL=baseline"]
    command = [native.tool("clang++"), *options, f"-I{native.CSRC}", *native.CSRC.glob("cpu/*.cpp")]
    assert subprocess.run(command, capture_output=True, text=True).stderr == ""


def build_passes(compiler, level, *options):
    sources = [
        "arrays/view.cpp",
        "arrays/overlap.cpp",
        "cpu/passes.cpp",
        "cpu/staging.cpp",
        "cpu/kernels.cpp",
    ]
    options = [
        *options,
        "-Wall",
        "-Wextra",
        "-Werror",
        "-pthread",
        f"-DGRADSAN_LEVEL={level}",
        f"-I{native.CSRC}",
    ]
    files = [Path(__file__).with_name("passes_main.cpp"), *(native.CSRC / source for source in sources)]
    return native.build([*options, *files], [native.CSRC, Path(__file__).parent], compiler)


@pytest.fixture(scope="module")
def on_arm():
    qemu = native.tool("qemu-aarch64")
    return [qemu, build_passes("aarch64-linux-gnu-g++", "neon", "-O3", "-ffp-contract=fast", "-static")]


@pytest.fixture(scope="module")
def watched_for_races():
    program = build_passes("g++", "baseline", "-O1", "-g1", "-fsanitize=thread")
    # Older ThreadSanitizers cannot start under the address randomisation of newer kernels.
    fixed_addresses = [native.tool("setarch"), platform.machine(), "-R"]
    allowed = subprocess.run([*fixed_addresses, "true"], capture_output=True).returncode == 0
    return [*fixed_addresses, program] if allowed else [program]


def request_for(flat, layouts):
    """The input of passes_main.cpp."""
    numbers = []
    for name in _native.FORMATS:
        patterns = bits(torch.tensor(REPLACEMENTS).to(getattr(torch, name)))
        numbers += [pattern % (1 << 8 * patterns.itemsize) for pattern in patterns.tolist()]
    request = struct.pack(f"{len(numbers)}Qdq", *numbers, FACTOR, flat.nbytes)
    request += flat.view(torch.uint8).numpy().tobytes()
    numbers = [len(layouts)]
    for view in layouts:
        numbers += [
            _native.FORMATS.index(str(part_format(flat.dtype)).removeprefix("torch.")),
            flat.is_complex(),
        ]
        numbers += [view.offset * flat.itemsize, len(view.shape), *view.shape]
        numbers += [stride * flat.itemsize for stride in view.strides]
    return request + struct.pack(f"{len(numbers)}q", *numbers)


def check_passes(command, flat, layouts, edited=None):
    """`edited` are the views that a pass edits by itself: tangled ones are left to Python. Returns stderr."""
    done = subprocess.run(command, input=request_for(flat, layouts), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    output = torch.frombuffer(bytearray(done.stdout), dtype=torch.uint8)
    tables, memories = output.split([len(output) - 2 * flat.nbytes, 2 * flat.nbytes])

    tensors = [view.of(flat) for view in layouts]
    expected = [figures(*tensors), *map(figures, tensors)]
    for detail, table in zip(
        (True, False), tables.view(torch.float64).view(2, -1, len(COLUMNS)), strict=True
    ):
        for row, right in zip(table.tolist(), expected, strict=True):
            found = dict(zip(COLUMNS, row, strict=True), nonfinite=sum(row[:3]), finite=not any(row[:3]))
            assert_matches(types.SimpleNamespace(**found), right, detail)

    mended, scaled = memories.clone().view(flat.dtype).view(2, -1)
    flat = flat.clone()
    edited = layouts if edited is None else edited
    for view in edited:
        view.of(flat).copy_(repaired(view.of(flat), *REPLACEMENTS))
    assert_same_bits(mended, flat)
    for view in edited:
        assert_scaled(view.of(scaled), view.of(flat), FACTOR)
        view.of(flat).copy_(view.of(scaled))
    assert_same_bits(scaled, flat)
    return done.stderr.decode()


@settings(max_examples=150)
@given(st.sampled_from(FORMATS), views(), fillings())
def test_neon_agrees_with_the_oracle_on_any_layout(on_arm, dtype, view, fill):
    check_passes(on_arm, fill(view.extent + 3, dtype), [view])


@each_format([torch.bfloat16, torch.float16, *FLOAT8])
def test_neon_decodes_repairs_and_scales_every_bit_pattern(on_arm, dtype):
    flat = every_value(dtype)
    run = len(flat) // 256
    check_passes(on_arm, flat, [View((run,), (1,), start) for start in range(0, len(flat), run)])


def large_job(dtype):
    """Views that several threads split among them, some with neighbours in the same cache lines."""
    n = (1 << 20) // dtype.itemsize
    alone = [View((n + 1,), (1,), 1), View((5,), (1,), n + 2), View((n // 512, 300), (500, 1), n + 7)]
    alone += [View((n // 2,), (2,), 2 * n), View((n // 2,), (2,), 2 * n + 1)]
    tangled = [View((n,), (1,), 3 * n), View((n,), (1,), 3 * n + n // 2)]
    return values(5 * n, dtype, bad=0.01), alone + tangled, alone


@each_format([torch.float64, torch.float16, torch.float8_e4m3fn])
def test_neon_agrees_with_the_oracle_on_several_threads(on_arm, dtype):
    assert check_passes(on_arm, *large_job(dtype)).split() == ["threaded"] * 3


@each_format([torch.float32, torch.bfloat16, torch.float8_e5m2])
def test_the_threaded_passes_have_no_data_race(watched_for_races, dtype):
    assert check_passes(watched_for_races, *large_job(dtype)).split() == ["threaded"] * 3
