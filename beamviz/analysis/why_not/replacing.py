"""Put another text in the place of a part of the output, and measure how likely each is there.

A text can be spelled in many ways, and a token may reach over either end of it. So all the spellings are followed from
a token before the place, and their probabilities are added up.
"""

import re
from collections import defaultdict
from dataclasses import dataclass

from beamviz.analysis.wanted import UnwritableText
from beamviz.record.vocabulary import Ids
from beamviz.search import Branch, gather
from beamviz.search.nodes import next_probabilities
from beamviz.text.words import quote

_NEGLIGIBLE = 1e-4  # an unfinished spelling is dropped if it has less than this share of the finished ones
_AT_ONCE = 16
_MOST_PREFIXES = 1024
_WORD = re.compile(rb"\w")


@dataclass(frozen=True)
class Place:
    """Two texts at one place of the output. Each pair has the wanted text first.

    Attributes
    ----------
    tokens
        The output up to the place, and then the likeliest spelling of the wanted text.
    probabilities, own_probabilities
        How likely each text is there under the call's rules, and by the model alone.
    occurrences
        How often the output has the part. The first is the one that was replaced.
    is_bound
        Whether there were too many spellings to follow, so that the probabilities are lower bounds.
    """

    texts: tuple[str, str]
    tokens: Ids
    probabilities: tuple[float, float]
    own_probabilities: tuple[float, float]
    occurrences: int
    is_bound: bool


async def measure_place(branch: Branch, text: object, instead_of: object) -> Place:
    """Find `instead_of` in the first output that has it, and measure both texts there."""
    if not (isinstance(text, str) and isinstance(instead_of, str) and text and instead_of):
        raise ValueError("With instead_of, both it and the wanted text must be texts that are not empty.")
    if branch.backend.capabilities.top_logprobs is not None:
        raise ValueError("instead_of is not supported on a server, which lists too few tokens to add up spellings.")
    vocabulary = branch.record.vocabulary
    if missing := vocabulary.unwritable(text):
        raise UnwritableText(missing)
    kept, lead, occurrences = _find(branch, instead_of)
    spellings = _Spellings(branch, kept)

    async def at_place(with_rules: bool) -> tuple[tuple[float, float], Ids]:
        before, _ = await spellings.total(lead, with_rules, ends_word=False)
        (wanted, tokens), (written, _) = await gather(
            spellings.total(lead + each.encode(), with_rules, ends_word=True) for each in (text, instead_of)
        )
        return (wanted / before, written / before) if before else (0.0, 0.0), tokens

    probabilities, tokens = await at_place(with_rules=True)
    own, own_tokens = await at_place(with_rules=False) if branch.chain.names else (probabilities, tokens)
    typed = vocabulary.encode(lead.decode(errors="ignore") + text, start=False)
    options = [kept + each for each in (tokens, own_tokens, tuple(typed)) if each]
    likeliest = next((each for each in options if len(each) <= branch.plan.max_steps), options[-1])
    return Place((text, instead_of), likeliest, probabilities, own, occurrences, spellings.is_bound)


def _find(branch: Branch, part: str) -> tuple[Ids, bytes, int]:
    """Give the tokens that are kept before a part of the output, the bytes between those and it, and its count."""
    record = branch.record
    pattern = re.escape(part.encode())
    # A whole word is meant, if the output has the part as one.
    for regex in (rb"(?<!\w)" + pattern + rb"(?!\w)", pattern):
        for output in record.outputs():
            pieces = list(map(record.vocabulary.piece, output))
            if found := list(re.finditer(regex, b"".join(pieces))):
                start, kept, length = found[0].start(), 0, 0
                while length + len(pieces[kept]) < start:  # the token before the place may be spelled otherwise too
                    length += len(pieces[kept])
                    kept += 1
                return output[:kept], b"".join(pieces)[length:start], len(found)
    raise ValueError(f"instead_of is {quote(part)}, and no output has that text.")


class _Spellings:
    """Adds up the ways in which a search can go on with some bytes, after the tokens that are `kept`."""

    def __init__(self, branch: Branch, kept: Ids) -> None:
        self._branch, self._kept = branch, kept
        self._pieces = [branch.record.vocabulary.piece(token) for token in range(branch.setup.vocab_size)]
        self._by_first_byte: dict[bytes, list[int]] = defaultdict(list)
        for token, piece in enumerate(self._pieces):
            self._by_first_byte[piece[:1]].append(token)
        self._word_tokens = [token for token, piece in enumerate(self._pieces) if _WORD.match(piece)]
        self.is_bound = False

    async def total(self, data: bytes, with_rules: bool, *, ends_word: bool) -> tuple[float, Ids]:
        """Give the probability of going on with `data`, and its likeliest spelling within the length limit, if any.

        With `ends_word`, a text does not count if its last word goes on, as "cat" does in "category".
        """
        ends_word = ends_word and bool(_WORD.match(data[-1:]))
        finished: dict[Ids, float] = {} if data else {(): 1.0}
        waiting: list[tuple[float, Ids, bytes]] = [(1.0, (), data)] if data else []
        for _ in range(_MOST_PREFIXES // _AT_ONCE):
            least = _NEGLIGIBLE * sum(finished.values())
            waiting = sorted((each for each in waiting if each[0] > least), reverse=True)
            batch, waiting = waiting[:_AT_ONCE], waiting[_AT_ONCE:]
            if not batch:
                break
            prefixes = (self._kept + tokens for _, tokens, _ in batch)
            tables = await gather(next_probabilities(self._branch, each, with_rules) for each in prefixes)
            for (chance, tokens, rest), table in zip(batch, tables, strict=True):
                if not rest:
                    finished[tokens] = chance * max(0.0, 1 - table[self._word_tokens].sum())
                    continue
                for token in self._by_first_byte[rest[:1]]:
                    piece, total = self._pieces[token], chance * table[token]
                    if rest.startswith(piece) and (piece != rest or ends_word):
                        waiting.append((total, (*tokens, token), rest[len(piece) :]))
                    elif piece.startswith(rest) and total and not (ends_word and _WORD.match(piece[len(rest) :])):
                        finished[*tokens, token] = total
        self.is_bound |= bool(waiting)
        fitting = [tokens for tokens in finished if len(self._kept + tokens) <= self._branch.plan.max_steps]
        return float(sum(finished.values())), max(fitting, key=finished.__getitem__, default=())
