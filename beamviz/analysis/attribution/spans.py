"""Choose the spans of a prompt to leave out: those that the user names, or paragraphs, lines, sentences and words."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise

from beamviz.analysis.attribution.words import Word
from beamviz.text.words import quote

_SENTENCE_END = re.compile(r"[.!?。！？][\"'”’)]*$")
_LONGEST_SENTENCE = 30  # words; a longer one is split
_MOST_PARTS = 32


def named_spans(words: list[Word], texts: Sequence[str]) -> list[range]:
    """Find each of some texts in the prompt, and give the pieces that it covers."""
    if isinstance(texts, str) or not texts or not all(isinstance(text, str) and text.strip() for text in texts):
        raise ValueError("spans must be a list of texts, each of which is a part of the prompt.")
    prompt = "".join(word.text for word in words)
    edges = list(pairwise(accumulate((len(word.text) for word in words), initial=0)))
    found = {}
    for text in (text.strip() for text in texts):
        if (times := prompt.count(text)) != 1:
            problem = f"is in the prompt {times} times; give more of it" if times else "is not in the prompt"
            raise ValueError(f"The span {quote(text, 60)} {problem}.")
        start = prompt.index(text)
        covered = [index for index, (first, last) in enumerate(edges) if first < start + len(text) and last > start]
        found[text] = range(covered[0], covered[-1] + 1)
    for text, following in pairwise(sorted(found, key=lambda text: found[text].start)):
        if found[text].stop > found[following].start:
            raise ValueError(f"The spans {quote(text, 40)} and {quote(following, 40)} overlap.")
    return list(found.values())


def single_words(words: list[Word], within: range) -> list[range]:
    """Give a span for each word that can be left out."""
    return [range(index, index + 1) for index in within if words[index].removable]


def parts_of(words: list[Word], within: range) -> list[range]:
    """Split a span into sentences or, if those are too many, into lines or paragraphs. One sentence gives its words."""
    levels = [list(_runs(words, within, is_break)) for is_break in (_ends_paragraph, _ends_line, _ends_sentence)]
    divided = [parts for parts in levels if len(parts) > 1]
    if not divided:
        return single_words(words, within)
    few_enough = [parts for parts in divided if len(parts) <= _MOST_PARTS]
    return few_enough[-1] if few_enough else divided[0]


def _runs(words: list[Word], within: range, is_break: Callable[[list[Word], int, int], bool]) -> Iterator[range]:
    """Yield the runs of words between breaks. A special token or a part of a chat template is always a break."""
    start = last = None
    for index in within:
        word = words[index]
        is_fixed = not word.removable and bool(word.text.strip())
        if start is not None and last is not None and (is_fixed or is_break(words, start, index)):
            yield range(start, last + 1)
            start = None
        if word.removable:
            last = index
            if start is None:
                start = index
    if start is not None and last is not None:
        yield range(start, last + 1)


def _ends_paragraph(words: list[Word], start: int, index: int) -> bool:
    """Whether a blank line ends here. In a prompt of token ids, its two line breaks may be separate pieces."""
    before = "" if words[index - 1].removable else words[index - 1].text
    return not words[index].removable and (before + words[index].text).count("\n") > 1


def _ends_line(words: list[Word], start: int, index: int) -> bool:
    return "\n" in words[index].text


def _ends_sentence(words: list[Word], start: int, index: int) -> bool:
    is_long = index - start >= _LONGEST_SENTENCE
    return is_long or _ends_line(words, start, index) or bool(_SENTENCE_END.search(words[index - 1].text))
