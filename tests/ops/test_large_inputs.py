"""Lengths at which float32 sums drift and 32-bit indices wrap."""

import math
import mmap

import pytest
import torch
from oracle import assert_close, figures
from samples import NAN, each_format, values, with_grad

import gradsan


@each_format([torch.float32, torch.bfloat16, torch.float64])
def test_the_norm_of_a_hundred_million_values_does_not_drift(fast_backend, dtype):
    row = values(100_003, dtype, shift=1.0)
    expected = figures(row)
    # Each window is the row, rotated. An expanded row would be read only once.
    stats = gradsan.scan(fast_backend.put(row).repeat(2).unfold(0, len(row), 97)[:1000], detail=True)
    assert (stats.numel, stats.backend) == (100_003_000, fast_backend.name)
    assert_close("norm", stats.norm, expected.norm * math.sqrt(1000), expected.norm_error)
    assert (stats.l1, stats.mean, stats.std) == pytest.approx(
        (expected.l1 * 1000, expected.mean, expected.std), 1e-4
    )


def test_the_norm_of_a_long_dense_tensor_does_not_drift(fast_backend):
    row = values(100_003, shift=1.0)
    norm = gradsan.scan(fast_backend.put(row).repeat(300)).norm
    assert_close("norm", norm, figures(row).norm * math.sqrt(300), 1e-6)


def test_elements_beyond_index_2_to_the_31_are_read_and_repaired(fast_backend):
    count = (1 << 31) + 1001
    if fast_backend.device == "cpu":  # pages that are only read all map the kernel's one page of zeros
        raw = torch.frombuffer(mmap.mmap(-1, count, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
    else:
        raw = torch.zeros(count, dtype=torch.uint8, device="cuda")
    x = raw.view(torch.float8_e5m2)
    for place, number in (
        (7, 3.0),
        (count - 500, 4.0),
        ((1 << 31) - 1, NAN),
        (1 << 31, NAN),
        (count - 1, NAN),
    ):
        x[place : place + 1].copy_(torch.tensor([number]).to(x.dtype))
    stats = gradsan.sanitize(x, nan=1.0)
    assert (stats.numel, stats.nan, stats.norm, stats.backend) == (count, 3, 5.0, fast_backend.name)
    assert x[(1 << 31) - 1 :].float().sum().item() == 4 + 3


def test_a_count_beyond_2_to_the_32_is_exact(fast_backend):
    row = fast_backend.put(torch.full((1 << 20,), NAN).to(torch.float8_e4m3fn))
    assert gradsan.scan([row] * 4096 + [row[:3]]).nan == (1 << 32) + 3


@pytest.mark.gpu
@pytest.mark.parametrize("step", [1, 2], ids=["dense", "strided"])
def test_a_gpu_tensor_of_over_2_to_the_32_values_is_repaired_and_clipped(step):
    count = (1 << 32) + 1001
    if torch.cuda.mem_get_info()[0] < 2 * count * step + (1 << 30):
        pytest.skip("not enough GPU memory")
    x = torch.full((count * step,), NAN, dtype=torch.bfloat16, device="cuda")[::step]
    stats = gradsan.sanitize(x, nan=2.0)
    assert (stats.nan, stats.backend) == (count, "cuda")
    norm = 2 * math.sqrt(count)
    assert gradsan.clip_grad_norm_(with_grad(x), norm / 2).item() == pytest.approx(norm, rel=1e-6)
    assert all(bool((piece == 1).all()) for piece in x.split(1 << 28))
    del x
    torch.cuda.empty_cache()
