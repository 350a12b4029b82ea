"""The emulator can fail: faults planted in a copy of the kernels are caught, and the true ones are clean.

A missing barrier, or memory that is read before it is written, gives a wrong answer. The scheduler catches a
barrier or a shuffle that only some threads reach. AddressSanitizer catches a read past the end whose value is
thrown away, and UBSan a misaligned 16-byte load.
"""

import native
import pytest
from emulator import EmulatedDevice, KernelFault, plant, serving
from oracle import assert_matches, figures
from samples import values

import gradsan
from gradsan.backends.cuda.compiler import SOURCES


def is_right(sources, reverse):
    tensors = [values(70_001, bad=0.01), values(100)]
    with serving(EmulatedDevice(reverse, sources=sources), checks_itself=False):
        stats = gradsan.scan(tensors)
        try:
            assert_matches(stats, figures(*tensors))
        except (AssertionError, OverflowError):
            return False
    return True


def test_the_true_sources_pass_the_check_that_the_faults_must_fail():
    assert is_right(SOURCES, reverse=False)
    assert is_right(SOURCES, reverse=True)


def test_a_missing_barrier_is_caught_though_only_in_one_order():
    sources = plant("barrier", "finish.cuh", r"__syncthreads\(\);\s+mail_to_host", "mail_to_host")
    assert is_right(sources, reverse=False)
    assert not is_right(sources, reverse=True)


def test_shared_memory_that_was_never_written_is_caught():
    sources = plant("shared", "reduce.cuh", r"warp_count = blockDim.x / 32", "warp_count = 32")
    assert not is_right(sources, reverse=False)


def test_scratch_that_was_never_written_is_caught():
    sources = plant("scratch", "finish.cuh", r"partials\[blockIdx.x\] =", "partials[0] =")
    assert not is_right(sources, reverse=False)


@pytest.mark.parametrize(
    ("name", "right", "wrong", "message"),
    [
        ("divergent", r"(__syncthreads\(\);)", r"if (threadIdx.x < 64) \1", "only some threads"),
        ("lane", r"threadIdx.x >= 32\) return", "threadIdx.x >= 16) return", "shuffle"),
    ],
    ids=["barrier", "shuffle"],
)
def test_a_meeting_that_some_threads_miss_is_caught(name, right, wrong, message):
    with pytest.raises(KernelFault, match=message):
        is_right(plant(name, "reduce.cuh", right, wrong), reverse=False)


@pytest.mark.parametrize(
    ("name", "right", "wrong", "view", "report"),
    [
        # The values that it reads are thrown away, so no answer shows it.
        (
            "overrun",
            r"index \+ i < span\(\).count; \+\+i\)\s+pack.flip\(i, (.*)\);",
            r"true; ++i) pack.flip(i, (\1) * (index + i < span().count));",
            "[:]",
            "heap-buffer-overflow",
        ),
        # x86 forgives this, and a GPU does not.
        ("misaligned", r" && u64\(span\(\).data\) % 16 == 0", "", "[1:]", "misaligned address"),
    ],
    ids=["read-past-the-end", "misaligned-load"],
)
def test_a_bad_access_is_caught_by_the_sanitizers(name, right, wrong, view, report):
    done = native.python_under_asan(
        f"""
import pathlib, torch, gradsan
from emulator import EmulatedDevice, serving
with serving(EmulatedDevice(sources=pathlib.Path({str(plant(name, "array.cuh", right, wrong))!r})), False):
    gradsan.scan(torch.ones(20_001){view})
""",
    )
    assert done.returncode != 0
    assert report in done.stderr, done.stderr


@pytest.mark.timeout(900)
def test_the_shared_cases_are_clean_under_the_sanitizers():
    # Addresses do not depend on the order of the threads, so one order is enough here.
    runtime = "test_streams or any_driver_call or between_its_launches or tried_again or lack_of_memory"
    selection = f"(emulator-reverse and not 2500 or {runtime})"
    assert native.run_cases_under_sanitizers(selection, "cuda/test_streams.py", "cuda/test_failures.py") > 440
