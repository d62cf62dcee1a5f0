"""The one trip to the host that each step makes."""

import numpy as np
import torch
from torch import Tensor

_NUMPY = {torch.int64: np.int64, torch.float32: np.float32, torch.bool: np.bool_}


def to_host(tensors: dict[str, Tensor]) -> dict[str, np.ndarray]:
    """Copy int64, float32 and bool tensors to the host in a single transfer."""
    packed = torch.cat([tensor.contiguous().view(-1).view(torch.uint8) for tensor in tensors.values()]).cpu().numpy()
    arrays: dict[str, np.ndarray] = {}
    offset = 0
    for name, tensor in tensors.items():
        arrays[name] = packed[offset : offset + tensor.nbytes].view(_NUMPY[tensor.dtype]).reshape(tensor.shape)
        offset += tensor.nbytes
    return arrays
