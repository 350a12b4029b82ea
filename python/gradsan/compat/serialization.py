"""The private names that torch writes into checkpoints, and what stands behind each.

torch.load cannot serve `gradsan scan`. It maps only a whole file, and for writing, which Linux counts as
memory; and it stops at the first class that it does not know. So the command reads the pickles itself, and
needs these names. They are only compared with those in a file. Torch keeps them so that old files load.
"""

from collections.abc import Mapping
from typing import Any

import torch

from gradsan.compat.tensors import negated_view

# A storage's class tells its dtype, and torch has no public table of them. Newer dtypes are saved untyped.
STORAGE_DTYPES: dict[str, torch.dtype] = {
    "UntypedStorage": torch.uint8,
    **{name: dtype for dtype, name in torch.storage._dtype_to_storage_type_map().items()},
}

# Each takes (storage, offset, shape, strides, requires_grad, hooks), then the dtype in the last one, and
# then the lazy negation and conjugation, if any.
TENSOR_WITH_DTYPE = "torch._utils._rebuild_tensor_v3"
TENSORS = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2", TENSOR_WITH_DTYPE)

QUANTIZED_TENSOR = "torch._utils._rebuild_qtensor"  # (storage, offset, shape, strides, (scheme, scale, ...))
META_TENSOR = "torch._utils._rebuild_meta_tensor_no_storage"
TENSOR_SUBCLASS = "torch._tensor._rebuild_from_type_v2"  # (function, class, its arguments, attributes)
STORAGE_IN_BYTES = "torch.storage._load_from_bytes"  # what pickle.dump makes of a storage: a legacy file

# These make a tensor from plain ones among their arguments, which hold all of its values.
TENSOR_WRAPPERS = {
    "torch._utils._rebuild_device_tensor_from_cpu_tensor",
    "torch._utils._rebuild_device_tensor_from_numpy",
    "torch._utils._rebuild_nested_tensor",
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_parameter_with_state",
    "torch._utils._rebuild_sparse_tensor",
    "torch._utils._rebuild_wrapper_subclass",
    "torch._utils._rebuild_xla_tensor",
    "torch.nested._internal.nested_tensor._rebuild_njt",
    "torch.serialization._get_layout",  # an argument of sparse tensors and of subclasses
}

# Where a Module and a DTensor keep their tensors. The names in a state_dict leave these attributes out.
UNNAMED_ATTRIBUTES = ("_parameters", "_buffers", "_modules", "_local_tensor")


def with_lazy_signs(tensor: torch.Tensor, bits: Mapping[str, bool]) -> torch.Tensor:
    """A saved view may stand for its storage's values conjugated, or negated."""
    tensor = tensor.conj() if bits.get("conj") else tensor
    return negated_view(tensor) if bits.get("neg") else tensor


def place_of_item(storage_info: Mapping[str, Any]) -> tuple[str, int, int]:
    """The file, offset and length of an item of torch.distributed.checkpoint, from its `_StorageInfo`.

    Torch's own reader of these runs pickle.load, and so whatever code the file names.
    """
    return storage_info["relative_path"], storage_info["offset"], storage_info["length"]
