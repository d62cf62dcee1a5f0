"""Writes the results of a search as a plain-text tree for the terminal."""

from itertools import takewhile

from beamviz.record.characters import character_start
from beamviz.record.entries import End
from beamviz.record.record import Record
from beamviz.record.step import Hypothesis
from beamviz.render.sentences.steps import END_WORDS, arithmetic, by_count, steering_words
from beamviz.text.words import visible

#: Results that share a prefix, each with its rank among all results.
_Group = list[tuple[int, Hypothesis]]


def shared_start(record: Record, texts: list[tuple[int, ...]]) -> int:
    """The length of the prefix that all texts share, shortened if need be so that it does not split a character."""
    length = sum(1 for _ in takewhile(lambda tokens: len(set(tokens)) == 1, zip(*texts, strict=False)))
    return min((character_start(record.vocabulary, text, length) for text in texts), default=0)


def text_tree(record: Record) -> str:
    """Write the results at the cursor as a tree of shared prefixes, and then list each in full with its score."""
    results = by_count(record, record.results(record.position))
    prompt = record.prompt.text
    lines = [("…" if len(prompt) > 100 else "") + visible(prompt[-100:])]
    stack = _branches(list(enumerate(results, 1)), 0, "")
    while stack:
        group, start, indent, last = stack.pop()
        texts = [result.tokens for _, result in group]
        stop = len(texts[0]) if len(set(texts)) == 1 else max(start + 1, shared_start(record, texts))
        words = visible(record.vocabulary.spell(texts[0][start:stop], start=not start))
        if ranks := ", ".join(str(rank) for rank, result in group if len(result.tokens) == stop):
            words += f"  [{ranks}]"
        lines.append(f"{indent}{'└─' if last else '├─'} {words}")
        longer = [(rank, result) for rank, result in group if len(result.tokens) > stop]
        stack += _branches(longer, stop, indent + ("   " if last else "│  "))
    lines.append("")
    for rank, result in enumerate(results, 1):
        sums = arithmetic(result.log_prob, len(result.tokens), record.settings.length_penalty)
        lines += [
            f"[{rank}] {visible(result.text)}" + (f"  ×{result.count}" if record.shape.samples else ""),
            f"    {sums}, {END_WORDS[End[str(result.finish_reason).upper()]]}",
        ]
    lines += [f"{kind.capitalize()} by a fork: {text}" for kind, text in steering_words(record)]
    return "\n".join([*lines, visible(record.stop_reason(record.position) or "")])


def _branches(group: _Group, start: int, indent: str) -> list[tuple[_Group, int, str, bool]]:
    """Split a group by the token at index `start`, into entries for the stack of `text_tree`.

    Each entry is (subgroup, start, indent, whether it is printed last). They are reversed, so they pop in order.
    """
    parts: dict[int, _Group] = {}
    for rank, result in group:
        parts.setdefault(result.tokens[start], []).append((rank, result))
    return [(part, start, indent, i == 0) for i, part in enumerate(reversed(parts.values()))]
