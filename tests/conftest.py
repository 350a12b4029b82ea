"""Fixtures for every test: the backends that the shared cases run on, and the `gpu` mark.

A test that takes `backend` runs once for each of these ids, which `pytest -k` can select:

    avx512, avx2, baseline, neon          the CPU kernels, at each level that the machine has
    portable                              the backend in torch operations, on CPU tensors
    emulator-forward, emulator-reverse    the CUDA backend and kernel sources on the host, in two orders
    gpu                                   the CUDA backend on a device; a fallback fails the test

`host_backend`, `cpu_level` and `fast_backend` are narrower choices. C++ that the tests compile is kept in
build/tests, which is safe to delete.
"""

import contextlib
import dataclasses
import gc
import os

import hypothesis
import pytest
import torch
from emulator import EmulatedDevice, serving

import gradsan.backends
from gradsan import _native
from gradsan.backends.portable import PortableBackend

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)

CPU_LEVELS = list(_native.cpu_levels())
EMULATED = {"emulator-forward": EmulatedDevice(), "emulator-reverse": EmulatedDevice(reverse=True)}
HOST_BACKENDS = [*CPU_LEVELS, "portable", *EMULATED]
GPU = pytest.param("gpu", marks=pytest.mark.gpu)


def pytest_collection_modifyitems(items):
    # At the end, where their name puts them, one worker would run these while the others stood idle.
    items.sort(key=lambda item: item.path.name != "test_long_runs.py")
    needing_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if needing_gpu and not torch.cuda.is_available():
        for item in needing_gpu:
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """A new guard searches the heap, which by now holds every library that any test imports."""
    gc.collect()
    gc.freeze()


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str  # what Stats.backend must say
    device: str = "cpu"

    def put(self, tensor):
        """A fresh copy on this backend's device. Take views afterwards: a copy loses strides and offset."""
        return tensor.to(self.device, copy=True)


@contextlib.contextmanager
def using(kind):
    if kind == "gpu":
        yield Backend("cuda", "cuda")
        # A kernel's fault surfaces at the next wait: let that be in the test that caused it.
        torch.cuda.synchronize()
        assert gradsan.backends.chosen["cuda:0"].name == "cuda", "the CUDA backend fell back"
    elif kind in EMULATED:
        with serving(EMULATED[kind]):
            yield Backend("cuda")
    elif kind == "portable":
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(gradsan.backends.chosen, "cpu", PortableBackend())
            yield Backend("portable")
    else:
        before = _native.cpu_level()
        _native.set_cpu_level(kind)
        yield Backend("cpu")
        _native.set_cpu_level(before)


def backend_fixture(name, kinds):
    @pytest.fixture(name=name, params=kinds)
    def fixture(request):
        with using(request.param) as backend:
            yield backend

    return fixture


backend = backend_fixture("backend", [*HOST_BACKENDS, GPU])
host_backend = backend_fixture("host_backend", HOST_BACKENDS)
cpu_level = backend_fixture("cpu_level", CPU_LEVELS)
# The two that users get by default, for cases too large to emulate.
fast_backend = backend_fixture("fast_backend", [CPU_LEVELS[0], GPU])


@pytest.fixture(params=EMULATED)
def emulator(request):
    """Sends CPU tensors to the CUDA backend. Gives its device, which logs `launches` and counts `reads`."""
    with serving(EMULATED[request.param]) as device:
        device.forget()
        yield device


@pytest.fixture
def set_threads():
    """torch.set_num_threads, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
