"""Whichever call to the driver or to NVRTC fails, the user gets a clear error or the right answer."""

import collections
import functools
import sys
import types
import warnings

import pytest
import torch
from emulator import SUCCESS, Driver, EmulatedDevice, plant, serving
from samples import INF, NAN, with_grad

import gradsan
import gradsan.backends.cuda.device
from gradsan.backends.cuda.compiler import CudaError, compile_kernel
from gradsan.backends.cuda.device import Device

bindings = pytest.importorskip("cuda.bindings")
driver = pytest.importorskip("cuda.bindings.driver")
nvrtc = pytest.importorskip("cuda.bindings.nvrtc")

compile_once = functools.cache(compile_kernel)


class LoadingDriver(Driver):
    """Adds the calls that come before a launch. A symbol stands for the host's build of its kernel."""

    CUdevice_attribute = driver.CUdevice_attribute
    CUlaunchAttribute = driver.CUlaunchAttribute
    CUlaunchAttributeID = driver.CUlaunchAttributeID
    CUlaunchConfig = driver.CUlaunchConfig

    def cuInit(self, flags):
        return (SUCCESS,)

    def cuDeviceGetAttribute(self, attribute, device):
        return SUCCESS, 9 if attribute.name.endswith("MAJOR") else 0

    def cuLaunchKernelEx(self, config, kernel, parameters, extra):
        grid = config.gridDimX, config.gridDimY, config.gridDimZ
        block = config.blockDimX, config.blockDimY, config.blockDimZ
        return self.cuLaunchKernel(kernel, *grid, *block, config.sharedMemBytes, 0, parameters, extra)

    def cuModuleLoadData(self, cubin):
        assert self.contexts.depth > 0, "loaded with no context"
        assert cubin.startswith(b"\x7fELF")
        return SUCCESS, cubin

    def cuModuleGetFunction(self, module, symbol):
        assert symbol + b"\0" in module
        return SUCCESS, self.loading


class LoadingDevice(EmulatedDevice):
    """Goes through all of Device.load, NVRTC included."""

    def __init__(self, host):
        super().__init__()
        self.host = host
        del self._driver, self._early_start

    def load(self, source, kernel):
        self.host.loading = super().load(source, kernel)
        return Device.load(self, source, kernel)


class Faulty:
    """A module of cuda.bindings in which the nth call of one function fails."""

    def __init__(self, module, like, name, nth, failure):
        self.module, self.like, self.target, self.failure = module, like, (name, nth), failure
        self.calls = collections.Counter()

    def __getattr__(self, name):
        assert hasattr(self.like, name)
        real = getattr(self.module, name)
        if isinstance(real, type) or not callable(real):
            return real

        @functools.wraps(real)
        def call(*arguments):
            self.calls[name] += 1
            if (name, self.calls[name]) != self.target:
                return real(*arguments)
            if isinstance(self.failure, Exception):
                raise self.failure
            return self.failure, None

        return call


@pytest.fixture
def rig(monkeypatch):
    """Makes a fresh device, on which the nth call of one function will fail."""

    def make(name=None, nth=1, failure=None):
        host = LoadingDriver(reverse=False)
        in_nvrtc = name is not None and name.startswith("nvrtc")
        faulty_driver = Faulty(host, driver, name, nth, failure or driver.CUresult.CUDA_ERROR_UNKNOWN)
        faulty_nvrtc = Faulty(
            nvrtc, nvrtc, name, nth, failure or nvrtc.nvrtcResult.NVRTC_ERROR_INTERNAL_ERROR
        )
        monkeypatch.setattr(bindings, "driver", faulty_driver)
        monkeypatch.setattr(bindings, "nvrtc", faulty_nvrtc)
        monkeypatch.setattr(
            gradsan.backends.cuda.device, "compile_kernel", compile_kernel if in_nvrtc else compile_once
        )
        return types.SimpleNamespace(
            device=LoadingDevice(host), host=host, driver=faulty_driver, nvrtc=faulty_nvrtc
        )

    return make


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


def test_a_failure_of_any_driver_call_raises_or_falls_back_with_one_warning(rig):
    healthy = rig()
    with serving(healthy.device):
        sanitize_and_clip()
    assert healthy.driver.calls.keys() == {name for name in dir(LoadingDriver) if name.startswith("cu")}
    assert healthy.driver.calls["cuModuleLoadData"] == 3

    outcomes = set()
    for name, count in healthy.driver.calls.items():
        for nth in range(1, count + 1):
            broken = rig(name, nth)
            outcomes.add(outcome(broken.device, f"{name} failed with CUDA_ERROR_UNKNOWN"))
            assert broken.host.contexts.depth == (name == "cuCtxPopCurrent"), f"{name} left a context pushed"
    assert outcomes == {"raised", "fell back"}


def test_a_failure_of_any_nvrtc_call_falls_back_with_one_warning(rig):
    healthy = rig("nvrtc: none")
    healthy.device.load("finish.cu", "finish<Sums>")
    assert len(healthy.nvrtc.calls) >= 8
    for name in healthy.nvrtc.calls:
        assert outcome(rig(name).device, f"{name} failed with NVRTC_ERROR_INTERNAL_ERROR") == "fell back"


def test_a_late_failure_to_compile_still_clips_by_the_factor_that_the_device_found(rig):
    assert outcome(rig("nvrtcCompileProgram", nth=3).device, "scale<Float32>") == "fell back"


@pytest.mark.parametrize("name", ["nvrtcGetSupportedArchs", "cuInit"])
def test_a_library_that_is_not_installed_falls_back_with_one_warning(rig, name):
    missing = pytest.importorskip("cuda.pathfinder").DynamicLibNotFoundError('Failure finding "the library"')
    assert outcome(rig(name, failure=missing).device, "the library") == "fell back"


def test_missing_bindings_fall_back_with_one_warning_that_names_the_extra(rig, monkeypatch):
    device = rig().device
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert outcome(device, "`cuda` extra") == "fell back"


@pytest.mark.parametrize("status", ["ILLEGAL_ADDRESS", "MISALIGNED_ADDRESS", "LAUNCH_FAILED"])
def test_a_poisoned_context_raises_since_no_fallback_could_run(rig, status):
    device = rig("cuLaunchKernel", failure=getattr(driver.CUresult, f"CUDA_ERROR_{status}")).device
    with serving(device), pytest.raises(RuntimeError, match=status):
        gradsan.scan(torch.ones(3))


def test_an_error_of_torchs_own_is_not_blamed_on_the_kernels(monkeypatch):
    def forbidden(*arguments):
        raise RuntimeError("called a synchronizing CUDA operation")

    device = EmulatedDevice()
    with serving(device):
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="synchronizing"):
            patch.setattr(device, "read", forbidden)
            gradsan.scan(torch.ones(3))
        assert sanitize_and_clip() == "cuda"


MISCOMPILED = {
    "norm": ("scan.cu", r"squares \+= sum;", "squares += 2 * sum;"),
    "repair": ("careful.cuh", r"if \(array.span\(\).writable\)", "if (false)"),
    "all-nan": ("careful.cuh", r"sums.nan \+= all_nan", "sums.posinf += all_nan"),
    "unaligned": ("array.cuh", r"\+ index \* step", "+ (index & 0) * step"),
    "stepped": ("array.cuh", r": axis\(0\).stride", ": sizeof(Bits)"),
    "scale": ("scale.cu", r"factor == 1\) return", "factor > 0) return"),
}


@pytest.mark.parametrize("fault", MISCOMPILED)
def test_a_kernel_that_computes_wrongly_never_touches_the_users_memory(fault):
    device = EmulatedDevice(sources=plant(f"wrong-{fault}", *MISCOMPILED[fault]))
    assert outcome(device, "known-answer") == "fell back"


def test_first_use_inside_a_capture_does_not_wait_and_is_checked_afterwards():
    device = EmulatedDevice()
    with serving(device):
        device._driver.capturing = True
        gradsan.scan(torch.ones(3))
        assert (device.reads, len(device.launches)) == (0, 2)
        device._driver.capturing = False
        gradsan.scan(torch.ones(3))
        assert device.reads > 0
