"""Whichever call to the driver or to NVRTC fails, the user gets a clear error or the right answer.

Each call is made to fail in turn. Either the error names that call, or the portable backend answers after one
warning.
"""

import functools
import inspect
import re
import sys
import warnings

import pytest
import torch
from emulator import EmulatedDevice, plant, serving
from emulator.driver import FUNCTIONS, GLOBAL_MODE, GREEN_CONTEXT, Status
from samples import INF, NAN, with_grad

import gradsan
import gradsan.backends.cuda.device
from gradsan._native import CudaError
from gradsan.backends.cuda import compiler
from gradsan.backends.cuda.device import Device

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")


class CompilingDevice(EmulatedDevice):
    """Goes through NVRTC. The symbol in its machine code stands for the host's build of the kernel."""

    def compile(self, source, kernel):
        compiled = Device.compile(self, source, kernel)
        assert compiled.symbol + b"\0" in compiled.cubin
        self.build(source, kernel, compiled.symbol)
        return compiled


def failing(name, nth, status=Status.UNKNOWN):
    """A fresh device, on which the nth call of one driver function will fail."""
    device = EmulatedDevice()
    device.driver.failures[name, nth] = status
    return device


def fail_in_nvrtc(monkeypatch, name, nth=1, failure=nvrtc.nvrtcResult.NVRTC_ERROR_INTERNAL_ERROR):
    real, calls = getattr(nvrtc, name), []

    @functools.wraps(real)
    def call(*arguments):
        calls.append(arguments)
        if len(calls) != nth:
            return real(*arguments)
        if isinstance(failure, Exception):
            raise failure
        return failure, None

    monkeypatch.setattr(nvrtc, name, call)


def sanitize_and_clip():
    """Returns the backend that served."""
    x = torch.tensor([3.0, NAN, 4.0, -INF])
    stats = gradsan.sanitize(x)
    assert (stats.nan, stats.neginf, stats.norm, x.tolist()) == (1, 1, 5.0, [3.0, 0.0, 4.0, 0.0])
    assert gradsan.clip_grad_norm_(with_grad(x), 1.0).item() == 5.0
    assert x.tolist() == pytest.approx([0.6, 0.0, 0.8, 0.0])
    return gradsan.scan(x).backend


def outcome(device, naming):
    """Uses a device on which something fails once, and then goes on using it."""
    with serving(device, may_fall_back=True), warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            served = sanitize_and_clip()
        except CudaError as error:
            assert naming in str(error)
            assert (sanitize_and_clip(), warned) == ("cuda", [])
            return "raised"
        assert (served, sanitize_and_clip(), len(warned)) == ("portable", "portable", 1)
        assert naming in str(warned[0].message)
        return "fell back"


ON_A_CHANGE_OF_CONTEXT = ["cuCtxGetDevice", "cuCtxSynchronize"]


@pytest.mark.parametrize("name", sorted(FUNCTIONS.keys() - {"cuGetErrorName", *ON_A_CHANGE_OF_CONTEXT}))
def test_a_failure_of_any_driver_call_raises_or_falls_back_with_one_warning(name):
    count = healthy_calls()[name]
    assert count > 0
    for nth in range(1, count + 1):
        device = failing(name, nth)
        outcome(device, f"{name} " + ("did not find" if "Proc" in name else "failed with CUDA_ERROR_UNKNOWN"))
        thread = device.driver.thread
        assert len(thread.contexts) == (name == "cuCtxPopCurrent"), "a context was left pushed"
        assert thread.capture_mode == GLOBAL_MODE or name == "cuThreadExchangeStreamCaptureMode"


@functools.cache
def healthy_calls():
    with serving(EmulatedDevice()) as device:
        sanitize_and_clip()
    assert device.driver.calls["cuModuleLoadData"] == 2
    return device.driver.calls


def test_a_failure_falls_back_at_first_use_and_raises_later():
    launches = healthy_calls()["cuLaunchKernel"]
    assert outcome(failing("cuLaunchKernel", 1), "cuLaunchKernel") == "fell back"
    assert outcome(failing("cuLaunchKernel", launches), "cuLaunchKernel") == "raised"


def test_a_status_that_has_no_name_is_given_as_a_number():
    assert outcome(failing("cuInit", 1, 12345), "cuInit failed with status 12345") == "fell back"


def test_a_scan_that_fails_between_its_launches_does_not_spoil_the_next():
    tensors = [torch.tensor([3.0]), torch.tensor([4.0], dtype=torch.float64)]
    with serving(EmulatedDevice()) as device:
        gradsan.scan(tensors)
        device.forget()
        device.driver.failures["cuLaunchKernel", 2] = Status.UNKNOWN
        with pytest.raises(CudaError):
            gradsan.scan(tensors)
        assert gradsan.scan([2 * tensor for tensor in tensors]).norm == 10


@pytest.mark.parametrize("name", ["cuMemcpyDtoHAsync", "cuStreamSynchronize", *ON_A_CHANGE_OF_CONTEXT])
def test_a_read_that_failed_can_be_tried_again(name):
    with serving(EmulatedDevice()) as device:
        stats = gradsan.scan([None] * 300 + [torch.tensor([5.0])])
        device.forget()
        device.driver.thread.contexts = [GREEN_CONTEXT]
        device.driver.failures[name, 1] = Status.UNKNOWN
        with pytest.raises(CudaError, match=name):
            stats[300].norm  # noqa: B018
        assert stats[300].norm == 5


@pytest.mark.parametrize("name", ["cuDevicePrimaryCtxRetain", "cuMemHostAlloc", "cuModuleLoadData"])
def test_a_passing_lack_of_memory_is_torchs_error_and_no_reason_to_fall_back(name):
    device = EmulatedDevice()
    device.driver.failures = {(name, nth): Status.OUT_OF_MEMORY for nth in (1, 2)}
    with serving(device):
        with pytest.raises(torch.OutOfMemoryError, match=name):
            sanitize_and_clip()
        device.driver.failures.clear()
        assert sanitize_and_clip() == "cuda"


def test_a_kernel_that_finds_no_memory_gets_that_of_torchs_cache(monkeypatch):
    freed = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: freed.append(True))
    with serving(failing("cuModuleLoadData", 1, Status.OUT_OF_MEMORY)):
        assert (sanitize_and_clip(), freed) == ("cuda", [True])


def test_what_nvrtc_makes_is_loaded_and_launched():
    with serving(CompilingDevice()):
        assert sanitize_and_clip() == "cuda"


@pytest.mark.parametrize("name", sorted(set(re.findall(r"nvrtc\.(nvrtc\w+)", inspect.getsource(compiler)))))
def test_a_failure_of_any_nvrtc_call_falls_back_with_one_warning(monkeypatch, name):
    if "Log" in name:  # asked for only after a failure
        fail_in_nvrtc(monkeypatch, "nvrtcCompileProgram")
    fail_in_nvrtc(monkeypatch, name)
    assert outcome(CompilingDevice(), f"{name} failed with NVRTC_ERROR_INTERNAL_ERROR") == "fell back"


def test_a_late_failure_to_compile_still_clips_by_the_factor_that_the_device_found(monkeypatch):
    fail_in_nvrtc(monkeypatch, "nvrtcCompileProgram", nth=2)
    assert outcome(CompilingDevice(), "scale<Float32") == "fell back"


def test_a_missing_nvrtc_falls_back_with_one_warning(monkeypatch):
    missing = pytest.importorskip("cuda.pathfinder").DynamicLibNotFoundError('Failure finding "the library"')
    fail_in_nvrtc(monkeypatch, "nvrtcVersion", failure=missing)
    assert outcome(CompilingDevice(), "the library") == "fell back"


@pytest.mark.parametrize("library", ["libnothing.so.1", "libc.so.6"], ids=["missing", "too-old"])
def test_no_fitting_driver_falls_back_with_one_warning(monkeypatch, library):
    device = EmulatedDevice()
    monkeypatch.setattr(device, "find_driver", functools.partial(Device.find_driver, device))
    monkeypatch.setattr(gradsan.backends.cuda.device, "DRIVER_LIBRARY", library)
    assert outcome(device, "no driver for CUDA 12.1") == "fell back"


@pytest.mark.parametrize(
    ("version", "capability", "words"),
    [(13000, 61, "capability 7.0 or later"), (12000, 90, "12.1 or later"), (12080, 90, "`cuda12` extra")],
)
def test_a_card_or_a_driver_that_is_too_old_is_named(monkeypatch, version, capability, words):
    monkeypatch.setattr(nvrtc, "nvrtcVersion", lambda: (0, 13, 0))
    device = CompilingDevice()
    device.driver.version, device.driver.capability = version, capability
    assert outcome(device, words) == "fell back"


def test_missing_bindings_fall_back_with_one_warning_that_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert outcome(CompilingDevice(), "`cuda` extra") == "fell back"


@pytest.mark.parametrize("status", [Status.ILLEGAL_ADDRESS, Status.MISALIGNED_ADDRESS, Status.LAUNCH_FAILED])
@pytest.mark.parametrize("name", ["cuLaunchKernel", "cuStreamSynchronize"])
def test_a_poisoned_context_raises_since_no_fallback_could_run(name, status):
    with serving(failing(name, 1, status)), pytest.raises(RuntimeError, match=status.name):
        gradsan.scan(torch.ones(3))


def test_an_error_of_torchs_own_is_not_blamed_on_the_kernels(monkeypatch):
    def forbidden(*arguments):
        raise RuntimeError("called a synchronizing CUDA operation")

    device = EmulatedDevice()
    with serving(device):
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="synchronizing"):
            patch.setattr(device, "before_wait", forbidden)
            gradsan.scan(torch.ones(3))
        assert sanitize_and_clip() == "cuda"


MISCOMPILED = {
    "norm": ("scan.cu", r"squares \+= sum;", "squares += 2 * sum;"),
    "repair": ("careful.cuh", r"if \(array.span\(\).writable\)", "if (false)"),
    "all-nan": ("careful.cuh", r"sums.nan \+= all_nan", "sums.posinf += all_nan"),
    "unaligned": ("array.cuh", r"\+ index \* step", "+ (index & 0) * step"),
    "stepped": ("array.cuh", r": axis\(0\).stride", ": sizeof(Bits)"),
    "mail": ("finish.cuh", r"i < pieces;", "i < pieces - 1;"),
    "scale": ("scale.cu", r"factor == 1\) return", "factor > 0) return"),
}


@pytest.mark.parametrize("fault", MISCOMPILED)
def test_a_kernel_that_computes_wrongly_never_touches_the_users_memory(fault):
    device = EmulatedDevice(sources=plant(f"wrong-{fault}", *MISCOMPILED[fault]))
    assert outcome(device, "known-answer") == "fell back"
