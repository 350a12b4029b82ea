"""scan: counts and accuracy, for every format, on every backend."""

import math

import pytest
import torch
from oracle import assert_close, assert_matches, assert_same_bits, figures
from samples import (
    FLOAT8,
    INF,
    NAN,
    REAL,
    awkward_sizes,
    each_format,
    every_value,
    random_bits,
    values,
)

import gradsan


def check(backend, *tensors):
    """Scans with and without detail, which are separate kernels, and checks the total and each entry."""
    placed = [backend.put(tensor) for tensor in tensors]
    each = [figures(tensor) for tensor in tensors]
    total = figures(*tensors)
    for detail in (False, True):
        stats = gradsan.scan(placed, detail=detail)
        assert stats.backend == backend.name
        for position, expected in enumerate(each):
            assert_matches(stats[position], expected, detail)
        assert_matches(stats, total, detail)


def test_scan_of_values_small_enough_to_check_by_eye(backend):
    stats = gradsan.scan(backend.put(torch.tensor([3, NAN, -4, INF, 0, -INF, -INF, -0.0])), detail=True)
    assert (stats.nan, stats.posinf, stats.neginf, stats.nonfinite, stats.numel) == (1, 1, 2, 4, 8)
    assert (stats.max_abs, stats.min, stats.max, stats.zeros) == (4, -4, 3, 2)
    assert (stats.norm, stats.l1, stats.mean) == pytest.approx((5, 7, -0.25))
    assert stats.std == pytest.approx(math.sqrt(25 / 4 - 1 / 16))


@each_format()
@pytest.mark.parametrize("bad", [0.0, 0.01], ids=["clean", "dirty"])
def test_sizes_round_every_edge_are_read_whole(backend, dtype, bad):
    check(backend, *(values(size, dtype, bad=bad, seed=size) for size in awkward_sizes(dtype)))


@each_format(REAL)
def test_a_lone_nan_is_found_on_either_side_of_every_edge(backend, dtype):
    sizes = awkward_sizes(dtype)
    rows = values(sizes[-1], dtype).repeat(len(sizes), 1)
    for row, size in zip(rows, sizes, strict=True):
        row[size - 1] = NAN
    stats = gradsan.scan(backend.put(rows).unbind())
    assert [stats[position].nan for position in range(len(sizes))] == [1] * len(sizes)


@each_format([torch.bfloat16, torch.float16, *FLOAT8])
def test_every_bit_pattern_is_decoded(backend, dtype):
    # In runs of neighbours, so that no value hides behind one a thousand times its size.
    check(backend, *every_value(dtype).view(256, -1))


@each_format()
def test_random_bit_patterns_are_read_rightly(backend, dtype):
    check(backend, random_bits(40_003, dtype))


@each_format()
def test_a_tensor_with_no_finite_value_has_norm_zero(backend, dtype):
    x = values(70_001, dtype, bad=1.0)
    check(backend, x)
    stats = gradsan.scan(backend.put(x))
    assert (stats.norm, stats.max_abs, stats.nonfinite) == (0.0, 0.0, stats.numel)


@each_format()
def test_zeros_of_either_sign_are_counted(backend, dtype):
    check(backend, values(20_001, dtype, scale=0.0), values(5, dtype, scale=-0.0, shift=-0.0))


MAGNITUDES = {
    torch.float64: [1e308, 1e200, 1e154, 1e39, 1e-46, 1e-154, 1e-162, 1e-200, 1e-308, 1e-320],
    torch.float32: [3e38, 1.87e27, 2e19, 3e18, 1e17, 1e-17, 1e-19, 1e-21, 1e-23, 1e-30, 1e-38, 1e-41, 1e-45],
    torch.bfloat16: [3e38, 2e19, 3e18, 1e-19, 1e-21, 1e-23, 1e-30, 1e-39],
    torch.float16: [6e4, 300, 1e-4, 1e-7],
    torch.float8_e4m3fn: [448, 2e-3],
    torch.float8_e5m2: [57344, 2e-5],
}


@each_format(REAL)
@pytest.mark.parametrize("bad", [0.0, 0.01], ids=["clean", "dirty"])
def test_no_magnitude_overflows_or_vanishes(backend, dtype, bad):
    for scale in MAGNITUDES[dtype]:
        check(backend, values(9001, dtype, scale=scale, bad=bad))


@each_format(REAL)
def test_the_ends_of_each_range_are_finite_and_not_zero(backend, dtype):
    largest = torch.finfo(dtype).max
    least = torch.tensor([1, 0, 0, 0, 0, 0, 0, 0], dtype=torch.uint8).view(dtype)[0].item()
    for numbers in ([largest], [-largest] * 4, [largest, -largest] * 600, [least], [-least, 0.0] * 600):
        check(backend, torch.tensor(numbers, dtype=torch.float64).to(dtype))


@each_format([torch.float64, torch.float32, torch.bfloat16])
def test_magnitudes_that_differ_between_blocks_and_tensors_merge(backend, dtype):
    pieces = [values(5000, dtype, scale=scale) for scale in MAGNITUDES[dtype][1:]]
    for order in (pieces, pieces[::-1], pieces[len(pieces) // 2 :]):
        check(backend, torch.cat(order))
        check(backend, *order)


@each_format([torch.float64, torch.float32])
def test_a_slow_climb_through_the_whole_range_keeps_its_norm(backend, dtype):
    top = math.log10(torch.finfo(dtype).max) - 3
    climb = torch.logspace(-top - 8, top, 100_000, dtype=torch.float64).to(dtype)
    check(backend, *(climb[:end] for end in range(5000, 100_001, 19_000)))


@each_format([torch.float32, torch.bfloat16, torch.float16])
def test_small_values_after_a_large_one_are_not_rounded_away(backend, dtype):
    # Each small square is just under half a float32 step of the large one: the worst case for a running sum.
    x = torch.full((64, 4096), 0.99 * 2.0**-12)
    x[:, :16] = 1.0
    check(backend, x.to(dtype), x.t().contiguous().to(dtype), x.view(4096, 64)[:, :32].to(dtype))


@each_format([torch.float64, torch.float32, torch.float16])
def test_a_constant_has_no_spread_and_no_drift(backend, dtype):
    check(backend, *(torch.full((100_003,), value, dtype=dtype) for value in (0.1, 1 / 3, -1.0001, 999.9)))


@pytest.mark.parametrize(
    ("dtype", "shift", "scale"),
    [
        (torch.float32, 1e6, 1.0),
        (torch.float32, -1e30, 1e24),
        (torch.float32, 1e-30, 1e-36),
        (torch.float64, 1e9, 1e-1),
        (torch.float64, 1e12, 1.0),
        (torch.float64, 1e200, 1e190),
        (torch.float16, 1000, 1.0),
        (torch.bfloat16, 100, 1.0),
    ],
    ids=str,
)
@pytest.mark.parametrize("bad", [0.0, 0.3], ids=["clean", "dirty"])
def test_std_holds_under_a_large_mean(backend, dtype, shift, scale, bad):
    check(backend, *(values(size, dtype, shift=shift, scale=scale, bad=bad) for size in (70_001, 100)))


@each_format([torch.float64, torch.float32, torch.bfloat16])
def test_std_and_range_hold_as_the_mean_outgrows_the_spread(backend, dtype):
    shifts = [sign * 1.7**power for sign in (1, -1) for power in range(10)]
    check(backend, *(values(9001, dtype, shift=shift, seed=seed) for seed, shift in enumerate(shifts)))


@pytest.mark.parametrize("first", [0.0, 1e4, -1e8, NAN])
def test_std_and_mean_hold_when_the_first_value_is_unlike_the_rest(backend, first):
    tensors = [values(100_000, shift=shift) for shift in (0.5, 1e4)]
    for tensor in tensors:
        tensor[0] = first
    check(backend, *tensors)


def test_the_small_mean_of_centred_values_holds(backend):
    x = values(200_000)
    assert_close("mean", gradsan.scan(backend.put(x), detail=True).mean, figures(x).mean, 1e-4)


def test_one_call_mixes_every_format(backend):
    check(backend, *(values(1000 + n, dtype, bad=0.01, seed=n) for n, dtype in enumerate(REAL * 2)))


@each_format()
def test_scan_writes_nothing(backend, dtype):
    before = random_bits(10_001, dtype)
    x = backend.put(before)
    version = x._version
    gradsan.scan([x, x[::2]])
    gradsan.scan([x, x[::2]], detail=True)
    assert_same_bits(x, before)
    assert x._version == version
