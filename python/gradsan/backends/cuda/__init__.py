"""The kernels of csrc/cuda, compiled at first use and launched on the caller's stream."""

from gradsan._native import CudaLedger
from gradsan.backends.cuda.backend import CudaBackend

__all__ = ["CudaBackend", "CudaLedger"]
