"""The names of branches in a menu. A long text is shortened to the parts in which the branches differ."""

from collections import Counter
from collections.abc import Sequence

from beamviz.record.record import Record
from beamviz.text.words import quote, shared_length

_WHOLE = 30  # a text of up to this many characters is not shortened
_BEFORE, _AFTER = 10, 16  # about how many characters are shown around a difference
_MOST_DIFFERENCES = 3


def branch_names(branches: Sequence[Record]) -> list[str]:
    """Number the branches, and name each so that it can be told from the others."""
    names = [record.name for record in branches]
    if any(record.root != branches[0].root for record in branches):
        names = list(map(_with_prompt, branches, _prompt_excerpts(branches)))

    # A fork's own name has only the start and the end of a long forced text.
    repeats = Counter(names)
    forced = [record.vocabulary.spell(record.steering.force, start=False) for record in branches]
    for index, name in enumerate(list(names)):
        others = [text for text in forced if text and text != forced[index]]
        if repeats[name] > 1 and forced[index] and others:
            names[index] += f", with {_excerpt(forced[index], others)}"
    return [f"{number}. {name}" for number, name in enumerate(names, 1)]


def _prompt_excerpts(branches: Sequence[Record]) -> list[str]:
    """Quote each prompt. Chats are quoted by their last messages, unless two of them differ only before that."""
    texts = [record.prompt.own_words for record in branches]
    whole_texts = [record.prompt.text for record in branches]
    if len(set(texts)) < len(set(whole_texts)):
        texts = whole_texts
    return [_excerpt(text, texts) for text in texts]


def _with_prompt(record: Record, prompt: str) -> str:
    """Put the quoted `prompt` before a branch's name, or in place of the quotation that the name starts with."""
    # The fork quoted its prompt when it was made, without knowing the prompts that it would be listed with.
    own_quotation = f"prompt {quote(record.prompt.own_words, 30)}"
    if record.changes_prompt and record.name.startswith(own_quotation):
        return f"prompt {prompt}{record.name.removeprefix(own_quotation)}"
    return f"{prompt} {record.name}"


def _excerpt(text: str, others: Sequence[str]) -> str:
    """Quote the words of a text at which it first differs from each of the others."""
    places = sorted({shared_length(text, other) for other in others if other != text})
    if len(text) <= _WHOLE or not places:
        return quote(text, _WHOLE)
    shown = ""
    end = 0
    for place in places[-_MOST_DIFFERENCES:]:
        start, stop = _words_around(text, place)
        if start > end + 1:
            shown += "…"
            end = start
        shown += text[end:stop]
        end = max(end, stop)
    if end < len(text):
        shown += "…"
    return quote(shown, _MOST_DIFFERENCES * _WHOLE)


def _words_around(text: str, place: int) -> tuple[int, int]:
    """The start and the stop of a few characters around `place`, moved inwards to a space if there is one."""
    start, stop = max(0, place - _BEFORE), min(len(text), place + _AFTER)
    if start and (space := text.find(" ", start - 1, place - 1)) >= 0:
        start = space + 1
    if stop < len(text) and (space := text.rfind(" ", place + 1, stop + 1)) >= 0:
        stop = space
    return start, stop
