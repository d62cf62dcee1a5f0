"""Group tokens so that no character is split between two groups.

A character here is what a reader takes for one, which Unicode calls a grapheme cluster. A tokenizer can split it in two
ways: between the bytes of one code point, or between code points, such as a letter and its accent or the parts of a
joined emoji. Most groups have one token. A group holds several characters if a token ends one and begins the next.
"""

import re
from collections.abc import Iterable, Sequence

from wcwidth import iter_graphemes

from beamviz.record.vocabulary import Vocabulary
from beamviz.text.words import PART_MARK, with_base

_UNFINISHED = re.compile(rb"([\xc2-\xdf]|[\xe0-\xef][\x80-\xbf]?|[\xf0-\xf4][\x80-\xbf]{0,2})\Z")
_UNDECODED = re.compile("[\udc80-\udcff]+")
_LONGEST_CHARACTER = 40  # tokens; the longest emoji has 35 bytes

Group = tuple[int, ...]


def group_tokens(vocabulary: Vocabulary, tokens: Iterable[int], earlier: Sequence[Group] = ()) -> list[Group]:
    """Split tokens into the shortest groups that hold whole characters. They follow the groups in `earlier`."""
    groups = list(earlier)
    for token in tokens:
        if groups and vocabulary.continues_character(token) and unfinished_bytes(vocabulary, groups[-1]):
            groups[-1] += (token,)
        else:
            groups.append((token,))
        # Whether a code point extends the character before it is known only once all its bytes are there.
        if len(groups) > 1 and _share_a_character(vocabulary, groups[-2], groups[-1]):
            groups[-2:] = [groups[-2] + groups[-1]]
    return groups


def stands_alone(vocabulary: Vocabulary, token: int) -> bool:
    """Whether a token starts a new group whatever comes before it. This is the usual case, and is quick to tell."""
    return vocabulary.piece(token)[:1].isascii() or token in vocabulary.special


def character_start(vocabulary: Vocabulary, tokens: Sequence[int], index: int) -> int:
    """Move an index back to the first token of its group, so that cutting `tokens` there splits no character."""
    if not 0 < index < len(tokens) or stands_alone(vocabulary, tokens[index]):
        return index
    start = max(0, index - _LONGEST_CHARACTER)
    for group in group_tokens(vocabulary, tokens[start : index + _LONGEST_CHARACTER]):
        if start + len(group) > index:
            break
        start += len(group)
    return start


def unfinished_bytes(vocabulary: Vocabulary, tokens: Sequence[int]) -> bytes:
    """The bytes of a code point that these tokens begin and do not finish. There are none after a whole one."""
    found = _UNFINISHED.search(b"".join(map(vocabulary.piece, tokens[-3:]))[-3:])
    return found[0] if found else b""


def readable(data: bytes) -> str:
    """Decode UTF-8 for a figure. `PART_MARK` stands for an incomplete character, and carries a lone accent."""
    if data.isascii():
        return data.decode()
    return with_base(_UNDECODED.sub(PART_MARK, data.decode("utf-8", "surrogateescape")))


def _share_a_character(vocabulary: Vocabulary, first: Group, second: Group) -> bool:
    if stands_alone(vocabulary, second[0]) or first[-1] in vocabulary.special:
        return False
    before, after = (b"".join(map(vocabulary.piece, group)).decode("utf-8", "replace") for group in (first, second))
    if not before:
        return False
    *_, last_character = iter_graphemes(before)
    return next(iter_graphemes(last_character + after[0])) != last_character
