"""The right answers, worked out without gradsan: in float64, scaled so that nothing overflows or vanishes.

The scale is a power of two, and tests/ops/test_oracle.py checks the answers against rational arithmetic.

Counts, max_abs, min, max, and all repaired and untouched bits must be exact. The norm must be within 1e-6, or
1e-12 for float64 input, and l1 and std within 1e-4. The mean must be within 1e-4, or within 1e-6 of the mean
magnitude where the values cancel. A clipped value must be the product rounded to nearest, for a factor within
the norm's error.
"""

import dataclasses
import math

import numpy as np
import torch

SMALLEST = 5e-324
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def parts(array):
    """Every real number that a tensor or NumPy array stands for, as flat float64. Widening is exact."""
    if isinstance(array, torch.Tensor):
        array = array.detach().resolve_conj().resolve_neg().cpu()
        array = (torch.view_as_real(array) if array.is_complex() else array).double().numpy()
    elif np.iscomplexobj(array):
        array = np.stack([array.real, array.imag], axis=-1)
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return np.array(array, dtype=np.float64).ravel()


def bits(tensor):
    """A CPU copy of the bit patterns, which tells -0 from 0 and one NaN from another."""
    tensor = tensor.detach()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(INTEGERS[tensor.element_size()]).to("cpu", copy=True)


def assert_same_bits(actual, expected):
    actual, expected = bits(actual), bits(expected)
    assert actual.shape == expected.shape
    differences = (actual != expected).flatten().nonzero().flatten()
    assert not len(differences), f"{len(differences)} values differ, first at {differences[:5].tolist()}"


@dataclasses.dataclass
class Figures:
    nan: int
    posinf: int
    neginf: int
    numel: int
    norm_error: float
    norm: float = 0.0
    max_abs: float = 0.0
    l1: float = 0.0
    min: float = 0.0
    max: float = 0.0
    mean: float = 0.0
    mean_abs: float = 0.0
    std: float = 0.0
    zeros: int = 0

    @property
    def nonfinite(self):
        return self.nan + self.posinf + self.neginf


def figures(*arrays):
    """What a scan of these arrays together must report."""
    values = np.concatenate([np.empty(0), *map(parts, arrays)])
    double = all(str(array.dtype).endswith(("float64", "complex128")) for array in arrays)
    counts = [int(test(values).sum()) for test in (np.isnan, np.isposinf, np.isneginf)]
    result = Figures(*counts, numel=values.size, norm_error=1e-12 if double else 1e-6)
    finite = values[np.isfinite(values)]
    if not finite.size:
        return result
    result.min, result.max = float(finite.min()), float(finite.max())
    result.max_abs = max(-result.min, result.max) + 0.0
    result.zeros = int((finite == 0).sum())
    exponent = math.frexp(result.max_abs)[1]
    with np.errstate(over="ignore", under="ignore"):
        # A power of two scales exactly, and NumPy sums pairwise, to about 1e-15.
        unit = np.ldexp(finite, -exponent)
        size = np.abs(unit)
        std = min((unit - unit[0]).std(), size.max())  # rounding must not carry it out of float64's range
        scaled = [np.sqrt((unit * unit).sum()), size.sum(), size.mean(), unit.mean(), std]
        result.norm, result.l1, result.mean_abs, result.mean, result.std = np.ldexp(scaled, exponent).tolist()
    return result


def assert_close(name, actual, expected, relative, absolute=0.0):
    close = math.isclose(actual, expected, rel_tol=relative, abs_tol=max(absolute, 2 * SMALLEST))
    assert close, f"{name} is {actual!r}, not {expected!r}"


def assert_matches(stats, expected, detail=False):
    for name in ("nan", "posinf", "neginf", "nonfinite", "numel", "max_abs"):
        assert getattr(stats, name) == getattr(expected, name), f"{name}: {getattr(stats, name)}, {expected}"
    assert stats.finite == (expected.nonfinite == 0)
    assert_close("norm", stats.norm, expected.norm, expected.norm_error)
    if not detail:
        return
    assert stats.zeros == expected.zeros
    assert_close("l1", stats.l1, expected.l1, 1e-4)
    if expected.numel > expected.nonfinite:
        assert (stats.min, stats.max) == (expected.min, expected.max)
        # A mean that cancels to almost nothing can only be as good as the rounding of its terms.
        assert_close("mean", stats.mean, expected.mean, 1e-4, absolute=1e-6 * expected.mean_abs)
        assert_close("std", stats.std, expected.std, 1e-4)


def repaired(tensor, nan=0.0, posinf=0.0, neginf=0.0):
    """What `sanitize` must leave, as a new CPU tensor. Works on bits, so that kept values stay exact."""
    result = tensor.detach().to("cpu", copy=True).contiguous()
    real = torch.view_as_real(result) if result.is_complex() else result
    values = real.double()
    for found, replacement in (
        (values.isnan(), nan),
        (values.isposinf(), posinf),
        (values.isneginf(), neginf),
    ):
        if replacement is not None:
            pattern = bits(torch.tensor(replacement, dtype=torch.float64).to(real.dtype))
            real.view(pattern.dtype)[found] = pattern
    return result


def assert_scaled(actual, before, factor, exact_norm=True):
    """Each value is `before * factor` rounded to nearest, for a factor within the norm's own error."""
    dtype = before.real.dtype if before.is_complex() else before.dtype
    slack = 2e-12 if dtype == torch.float64 and exact_norm else 1.2e-6
    exact = torch.from_numpy(parts(before) * factor)
    ends = np.stack([parts((exact * (1 + error)).to(dtype)) for error in (-slack, slack)])
    values = parts(actual)
    wrong = np.flatnonzero(~((ends.min(axis=0) <= values) & (values <= ends.max(axis=0))))
    assert not wrong.size, (
        f"{wrong.size} wrong: [{wrong[0]}] is {values[wrong[0]]}, not {exact[wrong[0]]:.9g}"
    )
