"""The 64-bit hash behind node keys. It is integer arithmetic only, so every process and device agrees on it."""

from collections.abc import Iterable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

Words = TypeVar("Words", Tensor, np.ndarray)


def signed(value: int) -> int:
    """The int64 with the same 64 bits as an unsigned value."""
    return (value + 2**63) % 2**64 - 2**63


# SplitMix64's constants. Saved files hold keys, so these can never change.
_GOLDEN = signed(0x9E3779B97F4A7C15)
_FIRST = signed(0xBF58476D1CE4E5B9)
_SECOND = signed(0x94D049BB133111EB)


def shift_right(words: Words, bits: int) -> Words:
    """A logical shift; torch's own copies the sign bit."""
    return (words >> bits) & ((1 << (64 - bits)) - 1)


def child_keys(parents: Words | int, tokens: Words) -> Words:
    """``hash(parent key, token)``. Two children of one parent never collide, since each stage is invertible."""
    state = (tokens + 1) * _GOLDEN + parents
    for bits, factor in ((30, _FIRST), (27, _SECOND)):
        state ^= shift_right(state, bits)
        state *= factor
    state ^= shift_right(state, 31)
    return state


def path_keys(root: int, tokens: Iterable[int]) -> list[int]:
    """The keys from a root down a text: `child_keys` in plain integers, which is quicker for one at a time."""
    keys = [int(root)]
    for token in tokens:
        state = ((int(token) + 1) * _GOLDEN + keys[-1]) % 2**64
        for bits, factor in ((30, _FIRST), (27, _SECOND)):
            state = (state ^ state >> bits) * factor % 2**64
        keys.append(signed(state ^ state >> 31))
    return keys


def as_words(values: Tensor) -> Tensor:
    """One int64 per element, equal exactly where the values are."""
    if not values.is_floating_point():
        return values.long()
    values = values + 0.0  # turns -0.0 into 0.0
    return values.view(torch.int64) if values.dtype == torch.float64 else values.float().view(torch.int32).long()


def hash_rows(values: Tensor) -> Tensor:
    """Fold ``[n, width]`` values of any dtype into ``[n]`` int64; the order within a row matters."""
    words = as_words(values)
    if words.shape[1] == 1:
        return words[:, 0]
    salts = child_keys(0, torch.arange(words.shape[1], device=words.device))
    return child_keys(salts, words).sum(1)
