"""CuPy arrays on a real GPU."""

import concurrent.futures

import numpy as np
import pytest
import torch
from oracle import assert_matches, figures
from samples import COMPLEX, NAN, each_format, values

import gradsan

pytestmark = pytest.mark.gpu

SPIN = """
extern "C" __global__ void spin() {
  for (const long long start = clock64(); clock64() - start < 400000000;) {}
}
"""
VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.T,
    "backwards": lambda x: x[::-1, ::-1],
    "rows-backwards": lambda x: x[::-1],
    "stepping-back": lambda x: x[250:3:-7, 290::-3],
    "offset": lambda x: x.reshape(-1)[3:-2],
    "empty": lambda x: x[5:5],
    "zero-dim": lambda x: x[7, 9, ...],
}


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@each_format([torch.float64, torch.float32, torch.float16, *COMPLEX])
@pytest.mark.parametrize("layout", VIEWS)
def test_a_view_is_read_and_repaired_and_nothing_beside_it(cupy, dtype, layout):
    view = VIEWS[layout]
    host = values((301, 299), dtype, bad=0.05).numpy()
    base = cupy.asarray(host)
    expected = figures(view(host))
    assert_matches(gradsan.scan(view(base), detail=True), expected, detail=True)
    stats = gradsan.sanitize(view(base), 1.0, 2.0, -3.0)
    assert_matches(stats, expected)
    assert stats.backend == "cuda" or not expected.numel
    np.nan_to_num(view(host), copy=False, nan=1.0, posinf=2.0, neginf=-3.0)
    assert base.get().tobytes() == host.tobytes()


def test_floats_at_an_odd_address_are_read_and_repaired(cupy):
    host = values(5001, bad=0.1).numpy()
    raw = cupy.asarray(np.frombuffer(b"\xff" + host.tobytes(), np.uint8))
    stats = gradsan.sanitize(cupy.ndarray(host.shape, host.dtype, raw.data + 1))
    assert stats.backend == "cuda"
    assert_matches(stats, figures(host))
    assert raw.get().tobytes() == b"\xff" + np.nan_to_num(host, posinf=0, neginf=0).tobytes()


def test_work_keeps_its_order_on_cupys_current_stream_and_does_not_wait(cupy):
    host = values(100_000, bad=0.01).numpy()
    staged, x = cupy.asarray(host), cupy.asarray(np.zeros_like(host))
    spin = cupy.RawKernel(SPIN, "spin")
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        gradsan.sanitize(x)  # compiles, and fills this stream's memory pool
    cupy.cuda.Device().synchronize()
    with stream:
        spin((1,), (1,), ())
        x.data.copy_from_device_async(staged.data, x.nbytes, stream)
        stats = gradsan.sanitize(x)
        table = stats.tensor
    assert not stream.done
    assert_matches(stats, figures(host))  # read from the default stream
    assert stats.backend == "cuda"
    assert isinstance(table, cupy.ndarray)
    assert np.isfinite(x.get()).all()


def test_a_threads_own_default_stream_is_read_from_another_thread(cupy):
    x = cupy.asarray(np.array([3.0, NAN, 4.0], np.float32))
    spin = cupy.RawKernel(SPIN, "spin")
    assert gradsan.scan(x).norm == 5  # compiles

    def sanitize():
        with cupy.cuda.Stream.ptds:
            spin((1,), (1,), ())
            return gradsan.sanitize(x * 2)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(sanitize).result().norm == 10


def test_a_fresh_thread_is_served(cupy):
    x = cupy.asarray(np.array([3.0, NAN, 4.0], np.float32))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        stats = pool.submit(gradsan.sanitize, x).result()
    assert (stats.nan, stats.norm, stats.backend, x.get().tolist()) == (1, 5.0, "cuda", [3.0, 0.0, 4.0])


def test_one_call_mixes_cupy_torch_numpy_and_integers(cupy):
    hosts = [values(1000, bad=0.1, seed=seed).numpy() for seed in range(3)]
    named = {
        "cupy": cupy.asarray(hosts[0]),
        "ids": cupy.asarray(np.arange(5)),
        "torch": torch.tensor(hosts[1], device="cuda"),
        "numpy": hosts[2].copy(),
    }
    stats = gradsan.sanitize(named)
    assert (stats.backend, list(stats.bad), len(stats.tensor)) == ("mixed", ["cupy", "torch", "numpy"], 4)
    assert_matches(stats, figures(*hosts))
    assert gradsan.scan(named).finite


def test_memory_that_cupy_and_torch_share_counts_for_each(cupy):
    x = torch.full((1000,), NAN, device="cuda")
    torch.cuda.synchronize()
    assert gradsan.sanitize([x, cupy.from_dlpack(x)]).nan == 2000
    assert x.eq(0).all()


def test_a_broadcast_array_is_scanned_but_not_repaired(cupy):
    x = cupy.broadcast_to(cupy.asarray(np.array([NAN, 1.0])), (3, 2))
    assert gradsan.scan(x).nan == 3
    with pytest.raises(ValueError, match="overlap"):
        gradsan.sanitize(x)
