"""Seeded inputs for the tests: formats, values, awkward sizes and views."""

import contextlib
import dataclasses
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from native import ROOT
from oracle import INTEGERS

import gradsan

NAN, INF = math.nan, math.inf
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]
REAL = [torch.float64, torch.float32, torch.bfloat16, torch.float16, *FLOAT8]
COMPLEX = [torch.complex64, torch.complex128]
FORMATS = REAL + COMPLEX

# In bytes, where the kernels change course: vectors, a warp's loads, a block, a tile and chunks.
EDGES = [16, 32, 64, 512, 4 << 10, 8 << 10, 16 << 10, 64 << 10, 128 << 10, 256 << 10]

each_call = pytest.mark.parametrize("call", [gradsan.scan, gradsan.sanitize], ids=["scan", "sanitize"])


def each_format(formats=FORMATS):
    return pytest.mark.parametrize("dtype", formats, ids=lambda dtype: str(dtype).removeprefix("torch."))


def awkward_sizes(dtype):
    return sorted({1, 2, 3} | {edge // dtype.itemsize + step for edge in EDGES for step in (-1, 0, 1)})


def part_format(dtype):
    return dtype.to_real() if dtype.is_complex else dtype


def from_parts(parts, dtype):
    return torch.view_as_complex(parts.reshape(-1, 2)) if dtype.is_complex else parts


def values(shape, dtype=torch.float32, *, scale=1.0, shift=0.0, bad=0.0, seed=0):
    """Normal values within the format's range, a share `bad` of them NaN, Inf or -Inf."""
    rng = np.random.default_rng(seed)
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    count = math.prod(shape) * (2 if dtype.is_complex else 1)
    largest = torch.finfo(dtype).max
    with np.errstate(over="ignore"):
        numbers = (rng.standard_normal(count) * scale + shift).clip(-largest, largest)
    if bad:
        chosen = rng.random(count) < bad
        kinds = [NAN] if dtype == torch.float8_e4m3fn else [NAN, INF, -INF]
        numbers[chosen] = rng.choice(kinds, chosen.sum())
    return from_parts(torch.tensor(numbers).to(part_format(dtype)), dtype).reshape(shape)


def random_bits(count, dtype, seed=0):
    """Any pattern at all: subnormals, the largest values and signalling NaNs side by side."""
    raw = np.random.default_rng(seed).integers(0, 256, (count + 1) * dtype.itemsize, dtype=np.uint8)
    return torch.from_numpy(raw).view(dtype)[:count]


def every_value(dtype):
    """Each bit pattern of a format of 8 or 16 bits, once."""
    half = 1 << (8 * dtype.itemsize - 1)
    return torch.arange(-half, half).to(INTEGERS[dtype.itemsize]).view(dtype)


def with_grad(gradient):
    """A parameter that takes no memory and whose `.grad` is this very tensor."""
    parameter = torch.empty((), dtype=gradient.dtype, device=gradient.device).expand(gradient.shape)
    parameter.grad = gradient
    return parameter


def run_python(source, **options):
    """Runs source in a fresh interpreter, for what a process can do only once, and returns its output."""
    done = subprocess.run(
        [sys.executable, "-c", source], capture_output=True, text=True, timeout=120, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_script(path, *arguments, timeout=None):
    """Runs a script of the repository to a good end, and returns the finished process."""
    command = [sys.executable, ROOT / path, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@contextlib.contextmanager
def gpu_waits(mode):
    """Torch warns of, or refuses, every call that waits for the GPU."""
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@dataclasses.dataclass(frozen=True)
class View:
    """A layout, in elements, to lay over a flat tensor on any device."""

    shape: tuple
    strides: tuple
    offset: int = 0

    @property
    def extent(self):
        return self.offset + 1 + sum(max(n - 1, 0) * s for n, s in zip(self.shape, self.strides, strict=True))

    def of(self, flat):
        return flat.as_strided(self.shape, self.strides, flat.storage_offset() + self.offset)


@st.composite
def views(draw, overlapping=False):
    """Views of up to five axes in any order, dense or with gaps; `overlapping` lets elements coincide."""
    shape = draw(st.lists(st.integers(1, 5), max_size=4))
    long_axis = draw(st.sampled_from([None, 0, 7, 16, 33, 255, 256, 1025, 4097]))
    if long_axis is not None:
        shape = [*shape[: 2 if long_axis > 33 else 4], long_axis]
    strides, stride = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 2, 3]))
    for axis in draw(st.permutations(range(len(shape)))):
        strides[axis] = draw(st.integers(0, stride)) if overlapping and draw(st.booleans()) else stride
        stride = stride * max(shape[axis], 1) + draw(st.sampled_from([0, 0, 0, 1, 5]))
    return View(tuple(shape), tuple(strides), draw(st.integers(0, 17)))


@st.composite
def fillings(draw, finite=False):
    """A function from (count, dtype) to flat values of some character."""
    seed = draw(st.integers(0, 1000))
    if not finite and draw(st.integers(0, 4)) == 4:
        return lambda count, dtype: random_bits(count, dtype, seed)
    scale = draw(st.sampled_from([1.0, 1e-3, 100.0, 1e-20, 1e-30, 1e-42, 1e19, 1e37, 1e200, 1e-200, 0.0]))
    bad = 0.0 if finite else draw(st.sampled_from([0.0, 0.001, 0.1, 1.0]))
    return lambda count, dtype: values(count, dtype, scale=scale, bad=bad, seed=seed)


# Layouts that users meet, each a view of a tensor of shape LAYOUT_BASE.
LAYOUT_BASE = (6, 5, 12, 37)
LAYOUTS = {
    "channels-last": lambda x: x.permute(0, 3, 1, 2),
    "transposed": lambda x: x.view(30, -1).t(),
    "offset": lambda x: x.view(-1)[3:-2],
    "every-other": lambda x: x.view(-1)[1::2],
    "column": lambda x: x.view(-1, 37)[:, 5],
    "short-rows": lambda x: x[..., 3:20],
    "long-rows": lambda x: x.view(3, -1)[:, 1:-6],
    "sliced-everywhere": lambda x: x[1::2, 1:4, ::5, 2::3].permute(2, 0, 3, 1),
    "diagonal": lambda x: x.diagonal(dim1=2, dim2=3),
    "unit-axes": lambda x: x[2:3, :, 4:5].unsqueeze(1),
    "zero-dim": lambda x: x[1, 2, 3, 4],
    "empty": lambda x: x[:, 2:2],
}
