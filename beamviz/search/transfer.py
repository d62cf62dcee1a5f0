"""The tensor work that only the record needs, and the one trip to the host that each step makes."""

import numpy as np
import torch
from torch import Tensor

_CHUNK = 128
_NUMPY = {torch.int64: np.int64, torch.float32: np.float32, torch.bool: np.bool_}


def to_host(tensors: dict[str, Tensor]) -> dict[str, np.ndarray]:
    """Copy int64, float32 and bool tensors to the host in a single transfer."""
    packed = torch.cat([tensor.contiguous().view(-1).view(torch.uint8) for tensor in tensors.values()]).cpu().numpy()
    arrays, offset = {}, 0
    for name, tensor in tensors.items():
        arrays[name] = packed[offset : offset + tensor.nbytes].view(_NUMPY[tensor.dtype]).reshape(tensor.shape)
        offset += tensor.nbytes
    return arrays


def top_tokens(scores: Tensor, count: int) -> Tensor:
    """``[n, count]``: the best tokens of each row, in any order among ties.

    The best tokens lie in the chunks with the best maxima, and on a CPU maxima are many times cheaper than top-k.
    """
    vocab = scores.shape[1]
    if scores.device.type != "cpu" or vocab < 4 * count * _CHUNK:
        return scores.topk(min(count, vocab)).indices
    whole = vocab - vocab % _CHUNK
    chunks = scores[:, :whole].unflatten(1, (-1, _CHUNK)).amax(2).topk(count).indices
    inside = (chunks[:, :, None] * _CHUNK + torch.arange(_CHUNK, device="cpu")).flatten(1)
    tokens = torch.cat([inside, torch.arange(whole, vocab, device="cpu").expand(len(scores), -1)], 1)
    return tokens.gather(1, scores.gather(1, tokens).topk(count).indices)
