"""Other ways to do gradsan's work, and plain reads as the limit.

Each takes a list of tensors and returns a Contender whose answer is their norm, or None where it does
not apply. Whatever a careful user would make once, such as views and flags, is made outside the timing.
"""

import functools
import importlib.util
import math

import torch
import workloads
from timing import Contender

ROW = 256  # values; the compiled kernel's fixed inner size
COMPILED_FROM = 2**16  # values; below this, calling a compiled function costs more than it saves

PLAIN_READ = """
extern "C" __global__ void plain_read(const uint4* data, long long count, unsigned* sink) {
  const long long first = blockIdx.x * 1024LL + threadIdx.x;
  uint4 loaded[4] = {};
  for (int k = 0; k < 4; ++k)
    if (first + k * 256 < count) loaded[k] = data[first + k * 256];
  unsigned bits = 0;
  for (int k = 0; k < 4; ++k) bits ^= loaded[k].x ^ loaded[k].y ^ loaded[k].z ^ loaded[k].w;
  if (bits == 0x7fc12345u) *sink = bits;  // as good as never, but the loads must happen
}
"""


def _from_tensor(launch):
    return Contender(launch, torch.Tensor.item)


def _total_norm(tensors):
    if len(tensors) == 1:
        return torch.linalg.vector_norm(tensors[0])
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors)))


def _repair(tensors):
    for tensor in tensors:
        tensor.nan_to_num_(0, 0, 0)
    return tensors


def norm_alone(tensors):
    """Less than a scan, since it counts nothing; but a finite norm does show that all is finite."""
    return _from_tensor(lambda: _total_norm(tensors))


def widened_norm(tensors):
    """For float8, which torch's norm refuses, and for values whose squares vanish in float32."""
    wider = torch.float32 if tensors[0].itemsize == 1 else torch.float64
    return _from_tensor(lambda: _total_norm([tensor.to(wider) for tensor in tensors]))


def torch_detail(tensors):
    def launch():
        for tensor in tensors:
            torch.aminmax(tensor)
            torch.std_mean(tensor, correction=0)
            torch.count_nonzero(tensor)
        torch._foreach_norm(tensors, 1)
        return _total_norm(tensors)

    return _from_tensor(launch)


def nan_to_num(tensors):
    return _from_tensor(lambda: _total_norm(_repair(tensors)))


def one_liner(tensors):
    (tensor,) = tensors
    return _from_tensor(lambda: tensor.nan_to_num_(0, 0, 0).norm())


def amp_check(tensors):
    """GradScaler's check, then the norm. It repairs nothing, so it runs on clean data only."""
    found, one = torch.zeros(1, device=tensors[0].device), torch.ones(1, device=tensors[0].device)

    def launch():
        torch._amp_foreach_non_finite_check_and_unscale_(tensors, found, one)
        return _total_norm(tensors)

    return _from_tensor(launch)


@functools.cache
def _compiled_pass(dtype, device):
    def single_pass(rows):
        finite = rows.abs() < math.inf  # compiles to far faster CPU code than nan_to_num
        squares = torch.where(finite, rows, 0).float().square().sum(1, keepdim=True)
        # A zero that depends on the row's sum: without it the CPU gets two loops over memory.
        zero = squares.clamp(max=0).to(rows.dtype)
        rows.copy_(torch.where(finite, rows, zero))
        return squares.sum()

    kernel = torch.compile(single_pass, fullgraph=True)
    example = torch.zeros(2**16, ROW, dtype=dtype, device=device)  # large, since tuning follows it
    torch._dynamo.mark_dynamic(example, 0)
    kernel(example)
    return kernel


def compiled(tensors):
    """A compiled repair and norm: one kernel a dtype, for any length, called once per large tensor.

    Small tensors and ragged ends go the eager way. One graph over a whole model would take minutes
    to compile, and would launch no fewer kernels.
    """
    large, small = [], []
    for tensor in tensors:
        if tensor.numel() < COMPILED_FROM or not tensor.is_contiguous():
            small.append(tensor)
            continue
        flat, whole = tensor.view(-1), tensor.numel() // ROW * ROW
        large.append(flat[:whole].view(-1, ROW).detach())  # a view's base would be guarded on
        small += [flat[whole:]] if whole < len(flat) else []
    if not large:
        return None
    kernel = _compiled_pass(tensors[0].dtype, tensors[0].device)

    def launch():
        squares = [kernel(rows) for rows in large]
        if small:
            squares.append(_total_norm(_repair(small)).float().square())
        return squares[0] if len(squares) == 1 else torch.stack(squares).sum()

    return Contender(launch, math.sqrt)


@functools.cache
def _cupy_kernels():
    import cupy

    squares = cupy.ReductionKernel("float32 x", "float32 y", "x * x", "a + b", "y = a", "0", "sum_squares")
    repair = cupy.ElementwiseKernel("", "float32 x", "if (!isfinite(x)) x = 0", "zero_nonfinite")
    return cupy, squares, repair, cupy.RawKernel(PLAIN_READ, "plain_read")


def _has_cupy(tensor):
    return tensor.is_cuda and tensor.dtype == torch.float32 and importlib.util.find_spec("cupy") is not None


def cupy_reduction(tensors, repairs=False):
    """For one float32 tensor. It reduces a thousand rows, since CuPy may give each output one block."""
    tensor = tensors[0]
    if len(tensors) > 1 or not _has_cupy(tensor) or not tensor.is_contiguous() or tensor.numel() % 1000:
        return None
    cupy, squares, repair, _ = _cupy_kernels()
    rows = cupy.from_dlpack(tensor.view(1000, -1))

    def launch():
        if repairs:
            repair(rows)
        return squares(rows, axis=1).sum()

    return Contender(launch, lambda total: math.sqrt(total.item()))


def cupy_repair(tensors):
    return cupy_reduction(tensors, repairs=True)


def torch_clip(tensors, max_norm, foreach=True):
    parameters = workloads.parameters(tensors)
    return _from_tensor(lambda: torch.nn.utils.clip_grad_norm_(parameters, max_norm, foreach=foreach))


def torch_clip_loop(tensors, max_norm):
    return torch_clip(tensors, max_norm, foreach=False)


# The limit: each of these reads one flat float32 buffer and does next to nothing with it.


def read_sum(buffer):
    return _from_tensor(buffer.sum)


def read_amax(buffer):
    return _from_tensor(buffer.amax) if buffer.is_cuda else None


def read_kernel(buffer):
    """Nothing but 16-byte loads, four in flight for each thread."""
    if not _has_cupy(buffer):
        return None
    cupy, _, _, kernel = _cupy_kernels()
    data, sink, count = cupy.from_dlpack(buffer), cupy.zeros(1, cupy.uint32), buffer.numel() // 4
    grid, arguments = (math.ceil(count / 1024),), (data, cupy.int64(count), sink)
    return Contender(lambda: kernel(grid, (256,), arguments), lambda _: sink.item())


READS = (read_sum, read_amax, read_kernel)
