"""Two things that every call on a GPU asks of torch. The public ways take as long as the rest of the call."""

import torch


def current_stream(index: int) -> int:
    """The handle of `torch.cuda.current_stream(index)`, as compiled models get it. Torch never frees it."""
    return torch._C._cuda_getCurrentRawStream(index)


def sync_debug_mode() -> int:
    """`torch.cuda.get_sync_debug_mode()`, without its check that CUDA is initialised."""
    return torch._C._cuda_get_sync_debug_mode()
