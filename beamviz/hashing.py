"""Batched hashes for `beamviz.TensorDictMap`.

Each maps ``[..., width]`` values to ``[...]`` int64 on the values' device, and gives the same result in every process.
"""

import torch
from torch import Tensor

from beamviz.store.keys import as_words, child_keys, hash_rows, shift_right, signed

__all__ = ["BinaryToDecimal", "RandomProjectionHash", "SipHash"]

_SIP_STATE = (0x736F6D6570736575, 0x646F72616E646F6D, 0x6C7967656E657261, 0x7465646279746573)


def _rotate(words: Tensor, bits: int) -> Tensor:
    return (words << bits) | shift_right(words, 64 - bits)


def _pack(digits: Tensor, bits: int) -> Tensor:
    """Little-endian digits of `bits` bits each, zero-padded to whole words: ``[..., n] -> [..., words]``."""
    per_word = 64 // bits
    digits = torch.nn.functional.pad(digits.long(), (0, -digits.shape[-1] % per_word))
    return (digits.unflatten(-1, (-1, per_word)) << torch.arange(0, 64, bits, device=digits.device)).sum(-1)


class SipHash:
    """SipHash-2-4 (Aumasson and Bernstein, 2012), a keyed hash.

    A row of uint8 is the message itself. Any other dtype gives eight little-endian bytes per element.

    Parameters
    ----------
    key
        16 secret bytes.
    """

    def __init__(self, key: bytes = bytes(16)) -> None:
        if not isinstance(key, bytes | bytearray) or len(key) != 16:
            raise ValueError("A SipHash key must be exactly 16 bytes.")
        halves = int.from_bytes(key[:8], "little"), int.from_bytes(key[8:], "little")
        self._start = [signed(constant ^ halves[i % 2]) for i, constant in enumerate(_SIP_STATE)]

    def __call__(self, values: Tensor) -> Tensor:
        if values.dtype == torch.uint8:
            length, words = values.shape[-1], _pack(torch.nn.functional.pad(values, (0, 1)), 8)
        else:
            length, words = 8 * values.shape[-1], torch.nn.functional.pad(as_words(values), (0, 1))
        words[..., -1] |= signed((length % 256) << 56)
        state = [words.new_full(words.shape[:-1], start) for start in self._start]
        for word in words.unbind(-1):
            state[3] = state[3] ^ word
            state = self._rounds(state, 2)
            state[0] = state[0] ^ word
        state[2] = state[2] ^ 0xFF
        a, b, c, d = self._rounds(state, 4)
        return a ^ b ^ c ^ d

    @staticmethod
    def _rounds(state: list[Tensor], count: int) -> list[Tensor]:
        a, b, c, d = state
        for _ in range(count):
            a, c = a + b, c + d
            b, d = _rotate(b, 13) ^ a, _rotate(d, 16) ^ c
            a, c = _rotate(a, 32) + d, c + b
            b, d = _rotate(b, 17) ^ c, _rotate(d, 21) ^ a
            c = _rotate(c, 32)
        return [a, b, c, d]


class BinaryToDecimal:
    """Reads a row of bits as a number, the first bit highest. Positive values count as 1 and all others as 0.

    Up to 64 bits, distinct rows give distinct numbers (the 64th bit is the sign). Longer rows are cut into 64-bit
    chunks that are hashed with their places, so that rows with the same chunks in another order stay apart.
    """

    def __call__(self, values: Tensor) -> Tensor:
        chunks = _pack((values > 0).flip(-1), 1)  # [..., chunks]
        return hash_rows(chunks.reshape(-1, chunks.shape[-1])).view(chunks.shape[:-1])


class RandomProjectionHash:
    """The sides of random hyperplanes that a vector lies on, so that near vectors tend to share a hash.

    Two vectors at an angle θ differ in a share θ/π of their bits, on average (Charikar, 2002).

    Parameters
    ----------
    bits
        How many hyperplanes.
    seed
        Chooses them. They come from integer hashing, so neither torch's random state nor the device plays a part.
    """

    def __init__(self, bits: int = 16, seed: int = 0) -> None:
        if not isinstance(bits, int) or bits < 1:
            raise ValueError(f"bits must be a positive integer, not {bits!r}.")
        self.bits, self.seed = bits, seed
        self._planes: dict[tuple[int, torch.device], Tensor] = {}

    def signs(self, vectors: Tensor) -> Tensor:
        """The bits themselves: ``[..., width] -> [..., bits]`` bool."""
        shape = vectors.shape[-1], vectors.device
        if shape not in self._planes:
            self._planes[shape] = self._draw(*shape)
        return vectors.float() @ self._planes[shape] > 0

    def __call__(self, vectors: Tensor) -> Tensor:
        return BinaryToDecimal()(self.signs(vectors))

    def _draw(self, width: int, device: torch.device) -> Tensor:
        salt = child_keys(0, torch.tensor(signed(self.seed), device=device))
        noise = child_keys(salt, torch.arange(width * self.bits, device=device))
        # The sum of four uniform 16-bit fields is close to normal, and exact in float32.
        fields = (noise[:, None] >> torch.arange(0, 64, 16, device=device)) & 0xFFFF
        return (fields.sum(1) - 2 * 0xFFFF).float().view(width, self.bits) / 2**16
