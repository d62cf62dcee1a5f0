"""What the stages of reading a wanted text share: their result, and the search's outputs with their padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from beamviz.analysis.alignment import Chunk, chunks
from beamviz.record.entries import distinct
from beamviz.record.vocabulary import Ids
from beamviz.search import Branch
from beamviz.text.words import quote

#: A prompt needs this many tokens before a text that begins with it is sure to repeat it, and not only to resemble it.
SHORTEST_ECHO = 3


class Adjustment(Enum):
    """A way in which a wanted text was read differently than it was given."""

    NO_PROMPT = auto()
    NO_DECODER_START = auto()
    NO_PADDING = auto()
    NO_QUOTES = auto()
    NO_TRAILING_SPACE = auto()
    SPACE_ADDED = auto()
    SPACE_REMOVED = auto()
    UNICODE_FORM = auto()
    LISTED_TOKENS = auto()  # there is no tokenizer, so it was split into tokens that a server listed
    SEARCH_TOKENS = auto()  # the tokens that the search wrote it with, in place of the tokenizer's


@dataclass(frozen=True)
class Wanted:
    """The tokens to follow, their text, and how they differ from what was given."""

    tokens: Ids
    text: str
    adjustments: tuple[Adjustment, ...] = ()


class UnwritableText(ValueError):
    """The tokenizer has no token for some `characters` of a wanted text."""

    def __init__(self, characters: Sequence[str]) -> None:
        super().__init__(f"The tokenizer has no token for {quote(characters[0])} in the wanted text.")
        self.characters = tuple(characters)


class FinishedText(NamedTuple):
    """A finished text. It `is_returned` if the user takes it from the search, and it is not only a runner-up."""

    tokens: Ids
    chunks: list[Chunk]
    is_returned: bool

    @property
    def is_blank(self) -> bool:
        return all(chunk.is_special for chunk in self.chunks)


def finished_outputs(branch: Branch) -> list[FinishedText]:
    """List the finished texts, those that are returned first."""
    record = branch.record
    returned = len(record.outputs())
    sequences = record.sequences(distinct(record.returned(len(record.steps))))
    return [
        FinishedText(tokens, list(chunks(record.vocabulary, tokens)), index < returned)
        for index, tokens in enumerate(sequences)
    ]


def unpadded_length(branch: Branch, tokens: Ids, outputs: list[FinishedText]) -> int:
    """Count the tokens before the padding, which follows an EOS token or an output that a criterion stopped."""
    ends = [index + 1 for index, token in enumerate(tokens) if token in branch.plan.eos]
    for output in outputs:
        if len(output.tokens) < branch.plan.max_steps and tokens[: len(output.tokens)] == output.tokens:
            ends.append(len(output.tokens))
    end = min(ends, default=len(tokens))
    return end if padding_tokens(branch).issuperset(tokens[end:]) else len(tokens)


def padding_tokens(branch: Branch) -> set[int]:
    """Return the tokens that may fill a row of a batch. Many models pad with their EOS token."""
    return {token for token in (branch.plan.pad, *branch.plan.eos) if token is not None}


def prompt_adjustment(branch: Branch) -> Adjustment:
    """Name the adjustment of removing the tokens that come before the output."""
    return Adjustment.NO_DECODER_START if branch.record.prompt.encoder_decoder else Adjustment.NO_PROMPT
