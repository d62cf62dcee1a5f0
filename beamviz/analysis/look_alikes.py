"""Find beams whose hidden states are nearly the same, so that the search spends several beams on one continuation.

The states are compared by random-projection hashes, and the hashes are checked against exact cosine similarity.
"""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from beamviz.answers.base import Answer
from beamviz.hashing import BinaryToDecimal, RandomProjectionHash
from beamviz.record.entries import Fate, best_first
from beamviz.search import Branch, nodes

_BITS = 1024
_BITS_PER_BAND = 8


@dataclass(frozen=True, repr=False)
class LookAlikes(Answer):
    """The outcome of `Search.look_alikes`.

    Attributes
    ----------
    twins
        For each marked beam's key, the key of the best beam of its step that it resembles.
    wasted
        The fraction of all beams, over all steps, that are marked.
    agreement, precision, recall
        How well the hashes match exact cosine similarity, over all pairs of beams that are in the same step.
    """

    twins: dict[int, int] = field(repr=False)
    wasted: float
    agreement: float
    precision: float
    recall: float

    def __repr__(self) -> str:
        return (
            f"Look-alike beams take {self.wasted:.0%} of the width. The hashes agree with exact cosine similarity on "
            f"{self.agreement:.1%} of pairs (precision {self.precision:.0%}, recall {self.recall:.0%})."
        )


def find_look_alikes(branch: Branch, threshold: float) -> LookAlikes:
    """Mark each beam whose last hidden state is within cosine `threshold` of a better beam's."""
    if not isinstance(threshold, int | float) or not 0 < threshold < 1:
        raise ValueError(f"threshold is a cosine similarity and must lie between 0 and 1, not {threshold!r}.")
    branch.require_model()
    record = branch.record
    levels = []
    for depth in sorted({step.depth for step in record.steps}):
        entries = np.concatenate([step.entries for step in record.steps_at(depth)])
        kept = best_first(entries[entries["fate"] == Fate.KEPT])
        keys = np.array(list(dict.fromkeys(kept["key"].tolist())), np.int64)
        if len(keys):
            levels.append((keys.tolist(), nodes.hidden_states(branch, keys)))
    if not levels:
        raise ValueError("There are no beams to compare yet; take a step first.")
    # Hidden states share a large common direction, which would make all of them look alike.
    centre = torch.cat([states for _, states in levels]).mean(0)
    projection = RandomProjectionHash(_BITS)
    resembles = {}
    marked, exact = [], []
    for keys, states in levels:
        alike = _hashed_pairs(projection.signs(states - centre), threshold)
        unit = torch.nn.functional.normalize(states - centre, dim=1)
        below = torch.ones_like(alike).tril(-1)
        marked.append(alike[below])
        exact.append((unit @ unit.T >= threshold)[below])
        for worse, better in reversed((alike & below).nonzero().tolist()):
            resembles[keys[worse]] = keys[better]
    record.look_alikes = resembles
    hashed_alike, truly_alike = torch.cat(marked), torch.cat(exact)
    wasted = len(resembles) / sum(len(keys) for keys, _ in levels)
    return LookAlikes(
        resembles,
        wasted,
        _fraction(hashed_alike == truly_alike),
        _fraction(truly_alike[hashed_alike]),
        _fraction(hashed_alike[truly_alike]),
    )


def _hashed_pairs(signs: Tensor, threshold: float) -> Tensor:
    """Mark the pairs of beams that look alike, as ``[n, n]`` bools, from the ``[n, bits]`` hashes of their states.

    Two beams look alike if one band of their bits is equal, and the number of bits that differ implies a cosine
    similarity of at least `threshold`.
    """
    bands = BinaryToDecimal()(signs.view(len(signs), -1, _BITS_PER_BAND))  # [n, bands]
    share_a_band = (bands[:, None] == bands).any(2)
    differing_bits = torch.cdist(signs.float(), signs.float(), p=0)
    return share_a_band & (differing_bits <= _BITS * math.acos(threshold) / math.pi)


def _fraction(flags: Tensor) -> float:
    return float(flags.float().mean()) if len(flags) else 1.0
