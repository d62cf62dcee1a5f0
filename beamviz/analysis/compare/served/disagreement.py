"""Measure how far a served model's numbers are from a local one's, along the whole text that the server wrote."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from beamviz.answers.comparison import Rescoring
from beamviz.search import Branch, Overrides, start_rerun
from beamviz.search.scoring import logits_along, teacher_force_rules

#: The mean difference in log-probability up to which rounding explains a disagreement. docs/servers.md has the figures
#: that it rests on: it lies above those of bfloat16 and 8-bit weights, and well below that of 4-bit weights.
MOST_BY_ROUNDING = 0.3
_MOST_POSITIONS = 256


@dataclass(frozen=True)
class Disagreement:
    """The absolute differences in log-probability, over the server's likeliest tokens at each of some `positions`.

    `flips` counts the positions at which the two models have another likeliest token. `by_token` has what each gives
    the tokens of the server's text.
    """

    mean: float
    largest: float
    positions: int
    flips: int
    by_token: Rescoring

    @property
    def is_rounding(self) -> bool:
        return self.mean <= MOST_BY_ROUNDING


class LocalIds:
    """Finds the local id of a served token by its bytes, since a server's ids may be made up."""

    def __init__(self, local: Branch, served: Branch) -> None:
        self._local = local.record.vocabulary
        self._served = served.record.vocabulary
        self._size = local.setup.vocab_size

    def of(self, token: int) -> int | None:
        piece = self._served.piece(token)
        if token < self._size and self._local.piece(token) == piece:
            return token
        return None if "\ufffd".encode() in piece else self._by_piece.get(piece)  # its true bytes may be unknown

    def of_text(self, tokens: Sequence[int]) -> list[int]:
        """Convert tokens, up to the first that the local tokenizer lacks."""
        ids = []
        for token in tokens[:_MOST_POSITIONS]:
            if (found := self.of(token)) is None:
                break
            ids.append(found)
        return ids

    @cached_property
    def _by_piece(self) -> dict[bytes, int]:
        return {self._local.piece(token): token for token in range(self._size)}


async def measure(local: Branch, served: Branch, local_ids: LocalIds) -> Disagreement | None:
    """Score the server's text in one local pass. The result is None if the record has no numbers to compare."""
    record, written = served.record, served.record.winner
    ids = local_ids.of_text(written)
    positions = min(len(ids) + 1, len(written))
    if not positions:
        return None
    table = (await logits_along(local, ids[: positions - 1], positions)).cpu().float().log_softmax(-1)
    keys = [record.root, *record.tree.keys_along(record.root, written)]
    gaps: list[float] = []
    served_values: list[float | None] = []
    flips = 0
    for index, row in enumerate(table):
        listed = record.next_tokens(keys[index]) or []
        if len(listed) < 2:  # a lone token may be a bound
            listed = []
        for each in listed:
            if (token := local_ids.of(each.token)) is not None:
                gaps.append(abs(each.before - float(row[token])))
        flips += bool(listed) and local_ids.of(listed[0].token) != int(row.argmax())
        served_values.append(float(record.tree[keys[index + 1]]["log_prob"]))
    if not gaps:
        return None
    texts = [record.vocabulary.name(token) for token in written[: len(ids)]]
    local_values: list[float | None] = [float(table[index, token]) for index, token in enumerate(ids)]
    by_token = Rescoring(("served", "local"), texts, served_values[: len(ids)], local_values, [None] * len(ids))
    return Disagreement(float(np.mean(gaps)), max(gaps), positions, flips, by_token)


async def sampling_tables(local: Branch, ids: Sequence[int], changes: Mapping[str, Any]) -> Tensor:
    """``[tokens, vocab]``: the log-probabilities that the local model samples from along a text, with some changes."""
    changed = start_rerun(local, Overrides({**changes, "num_return_sequences": None}), fastest=True)
    logits = await logits_along(changed, ids[:-1], len(ids))
    rows = [scores.scores[0] for _, scores, _ in teacher_force_rules(changed, ids, logits)]
    return torch.stack(rows).cpu().log_softmax(-1)
