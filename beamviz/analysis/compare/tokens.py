"""Compare the winners of two searches token by token.

`divergence` finds the first token in which they differ, and `first_flip` adds why. `rescore` scores all of A's winner
under both searches. Both use the models' own log-probabilities, before any rules.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import accumulate

import torch
from torch import Tensor

from beamviz.answers.comparison import Rescoring
from beamviz.backends.protocol import ModelChanged
from beamviz.record.record import Record
from beamviz.record.vocabulary import Ids, Vocabulary
from beamviz.search import Branch, run, score
from beamviz.text.numbers import finite
from beamviz.text.words import shared_length

#: A value for each token, or None where it is not known.
PerToken = list[float | None]

_NO_SHIFT = 1e-4  # in log-probability


class FlipCause(Enum):
    """Why two searches chose different tokens after the same text."""

    UNKNOWN = auto()  # one of the two tokens could not be scored
    OTHER_TOKENIZER = auto()
    SEARCH = auto()  # both models score the two tokens alike, so the search or its rules decided
    MODEL_OR_PROMPT = auto()  # the scores differ, and so do the two calls
    ROUNDING = auto()  # the calls and weights are the same, and the scores differ only a little
    PERHAPS_ROUNDING = auto()  # as ROUNDING, except that the weights could not be compared
    MORE_THAN_ROUNDING = auto()  # the calls and weights are the same, and yet the scores differ a lot


class KlObstacle(Enum):
    """Why there is no KL divergence. It needs both models' probabilities over one whole vocabulary."""

    OTHER_TOKENIZER = auto()
    SERVER = auto()
    NO_MODEL = auto()
    MODEL_CHANGED = auto()


@dataclass(frozen=True)
class Divergence:
    """The first token in which a text of search A and one of search B differ. Each pair has A's value and B's.

    Attributes
    ----------
    steps
        Which token of each text it is, from 1. The two differ only if the tokenizers do.
    tokens, log_probs
        The text of each side's token, and what its own model gave it. Both are None for a text that has already ended.
    under_a, under_b
        The log-probabilities of both tokens in A, and in B. They are None unless all four have been measured.
    shift
        How much the gap between the two tokens' log-probabilities changes from A to B.
    """

    steps: tuple[int, int]
    tokens: tuple[str | None, str | None]
    log_probs: tuple[float | None, float | None]
    cause: FlipCause = FlipCause.UNKNOWN
    under_a: tuple[float, float] | None = None
    under_b: tuple[float, float] | None = None
    shift: float | None = None

    @property
    def rounding(self) -> bool | None:
        """Whether rounding explains it, or None if that cannot be told."""
        if self.cause in (FlipCause.UNKNOWN, FlipCause.PERHAPS_ROUNDING):
            return None
        return self.cause is FlipCause.ROUNDING


def share_tokens(a: Record, b: Record) -> bool:
    """Whether a token id means the same in both searches."""
    for token in {*a.prompt.start, *b.prompt.start, *a.winner, *b.winner}:
        # A tokenizer's pieces are read when they are first asked for, so this fills in `pieces`.
        a.vocabulary.piece(token)
        b.vocabulary.piece(token)
    if not (a.vocabulary.pieces and b.vocabulary.pieces):  # a search without a tokenizer has only ids to go by
        return True
    shared = a.vocabulary.pieces.keys() & b.vocabulary.pieces.keys()
    return bool(shared) and all(a.vocabulary.piece(token) == b.vocabulary.piece(token) for token in shared)


def kl_obstacle(a: Branch, b: Branch) -> KlObstacle | None:
    """Tell why the two searches' distributions cannot be compared, or return None if they can."""
    if a.record.execution.is_served or b.record.execution.is_served:
        return KlObstacle.SERVER
    if not share_tokens(a.record, b.record):
        return KlObstacle.OTHER_TOKENIZER
    if not (a.has_model and b.has_model):
        return KlObstacle.NO_MODEL
    try:
        a.session.fingerprint.confirm()
        b.session.fingerprint.confirm()
    except ModelChanged:
        return KlObstacle.MODEL_CHANGED
    return None


def rescore(a: Branch, b: Branch, labels: tuple[str, str]) -> Rescoring:
    """Score each token of A's winner under both searches. `labels` name the two in the result."""
    return run(_rescore(a, b, labels))


def divergence(a: Record, b: Record, tokens_a: Sequence[int], tokens_b: Sequence[int]) -> Divergence | None:
    """Find where two texts part, from the records alone. If the tokenizers differ, their characters are compared."""
    index_a = index_b = shared_length(tokens_a, tokens_b)
    if not share_tokens(a, b):
        index_a = _length_within(a.vocabulary, tokens_a, b.vocabulary.text(tokens_b))
        index_b = _length_within(b.vocabulary, tokens_b, a.vocabulary.text(tokens_a))
    token_a, log_prob_a = _token_at(a, tokens_a, index_a)
    token_b, log_prob_b = _token_at(b, tokens_b, index_b)
    if token_a is None and token_b is None:
        return None
    return Divergence((index_a + 1, index_b + 1), (token_a, token_b), (log_prob_a, log_prob_b))


async def first_flip(a: Branch, b: Branch, only_rounding_differs: bool | None) -> Divergence | None:
    """Find the first token of A's winner for which B's winner has another, and what made them differ.

    `only_rounding_differs` says that the searches have the same prompt, settings and weights. It is None if nothing
    is known to differ, but the weights could not be compared.
    """
    found = divergence(a.record, b.record, a.record.winner, b.record.winner)
    if found is None or found.tokens[0] is None:
        return None
    if not share_tokens(a.record, b.record):
        return replace(found, cause=FlipCause.OTHER_TOKENIZER)
    if found.tokens[1] is None:
        return None
    index = found.steps[0] - 1
    prefix, pair = a.record.winner[:index], (a.record.winner[index], b.record.winner[index])
    under_a, under_b = await _next_log_probs(a, prefix, pair), await _next_log_probs(b, prefix, pair)
    if under_a is None or under_b is None:
        return found

    shift = abs((under_a[0] - under_a[1]) - (under_b[0] - under_b[1]))
    tolerance = max(a.record.execution.tolerance, b.record.execution.tolerance)
    cause = _flip_cause(shift, tolerance, only_rounding_differs)
    return replace(found, cause=cause, under_a=under_a, under_b=under_b, shift=shift)


def _length_within(vocabulary: Vocabulary, tokens: Sequence[int], text: str) -> int:
    """Count the first `tokens` that spell the start of a text. Those that spell one character count only together."""
    text, agreed = text.strip(), 0
    for length in range(1, len(tokens) + 1):
        if length < len(tokens) and vocabulary.continues_character(tokens[length]):
            continue
        if not text.startswith(vocabulary.text(tokens[:length]).strip()):
            break
        agreed = length
    return agreed


def _token_at(record: Record, tokens: Sequence[int], index: int) -> tuple[str | None, float | None]:
    if index >= len(tokens):
        return None, None
    node = record.tree[record.key_of(tokens[: index + 1])]
    return record.vocabulary.name(tokens[index]), float(node["log_prob"])


def _flip_cause(shift: float, tolerance: float, only_rounding_differs: bool | None) -> FlipCause:
    if only_rounding_differs:
        return FlipCause.ROUNDING if shift <= tolerance else FlipCause.MORE_THAN_ROUNDING
    if only_rounding_differs is None:
        return FlipCause.PERHAPS_ROUNDING if shift <= tolerance else FlipCause.MODEL_OR_PROMPT
    return FlipCause.SEARCH if shift < _NO_SHIFT else FlipCause.MODEL_OR_PROMPT


async def _rescore(a: Branch, b: Branch, labels: tuple[str, str]) -> Rescoring:
    tokens = a.record.winner
    table_a, log_probs_a = await _log_probs_along(a, tokens)
    kl: PerToken = [None] * len(tokens)
    if share_tokens(a.record, b.record):
        table_b, log_probs_b = await _log_probs_along(b, tokens)
        if table_a is not None and table_b is not None:
            size = min(table_a.shape[1], table_b.shape[1])  # the extra ids of the larger vocabulary are only padding
            terms = table_a[:, :size].exp() * (table_a[:, :size] - table_b[:, :size])
            kl = _finite(terms.nan_to_num(0, torch.inf).sum(1).clamp(min=0).tolist())
    else:
        log_probs_b = await _log_probs_by_text(a.record, b, tokens)
    return Rescoring(labels, [a.record.vocabulary.name(token) for token in tokens], log_probs_a, log_probs_b, kl)


async def _next_log_probs(branch: Branch, prefix: Ids, tokens: tuple[int, int]) -> tuple[float, float] | None:
    """Get the log-probabilities of two tokens that could follow `prefix`, or None if either is unknown."""
    _, first = await _log_probs_along(branch, (*prefix, tokens[0]))
    _, second = await _log_probs_along(branch, (*prefix, tokens[1]))
    if first[-1] is None or second[-1] is None:
        return None
    return first[-1], second[-1]


async def _log_probs_along(branch: Branch, tokens: Ids) -> tuple[Tensor | None, PerToken]:
    """Return the ``[tokens, vocab]`` log-probabilities before each token, and those of the tokens themselves.

    If the model is missing or has changed, there is no table, and the tokens get the values that the search recorded.
    """
    record = branch.record
    try:
        if branch.has_model and tokens and max(tokens) < branch.setup.vocab_size:
            scored = await score(branch, tokens, with_rules=False)
            if record.execution.is_served:  # it lists only its top tokens, and the others' values are unknown
                known = [None if index in scored.bounded else value for index, value in enumerate(scored.log_probs)]
                return None, known
            table = scored.logits.cpu().double().log_softmax(-1)
            return table, _finite(table[range(len(tokens)), list(tokens)].tolist())
    except ModelChanged:  # this is normal when two adapters of one model are compared
        pass
    keys = record.tree.keys_along(record.root, tokens)
    return None, _finite([float(record.tree[key]["log_prob"]) if key in record.tree else math.nan for key in keys])


async def _log_probs_by_text(a: Record, b: Branch, tokens: Ids) -> PerToken:
    """Score A's `tokens` under B, which has another tokenizer.

    The text is cut wherever both tokenizers end a token. B's summed log-probability for each part goes to the last of
    A's tokens in that part, and A's other tokens get None.
    """
    aligned: PerToken = [None] * len(tokens)
    text = a.vocabulary.text(tokens)
    if not b.has_model or not b.backend.capabilities.has_tokenizer or b.record.vocabulary.unwritable(text):
        return aligned
    tokens_b = tuple(b.record.vocabulary.encode(text))
    _, log_probs_b = await _log_probs_along(b, tokens_b)
    ends_b = _end_offsets(b.record, tokens_b)
    index_in_a = {
        end: index for index, end in enumerate(_end_offsets(a, tokens)) if tokens[index] not in a.vocabulary.special
    }
    total = 0.0
    for index, (end, log_prob) in enumerate(zip(ends_b, log_probs_b, strict=True)):
        if log_prob is None:
            break
        total += log_prob
        next_token_is_blank = ends_b[index + 1 : index + 2] == [end]
        if end in index_in_a and not next_token_is_blank:
            aligned[index_in_a[end]] = total
            total = 0.0
    return aligned


def _end_offsets(record: Record, tokens: Ids) -> list[int]:
    """Count the bytes of the text up to the end of each token, leaving out white space and special tokens."""
    pieces = (b"" if token in record.vocabulary.special else record.vocabulary.piece(token) for token in tokens)
    return list(accumulate(len(b"".join(piece.split())) for piece in pieces))


def _finite(values: list[float]) -> PerToken:
    """Make values fit for JSON, which has no infinity or NaN: infinities are clamped, and NaN becomes None."""
    return [None if math.isnan(value) else finite(value) for value in values]
