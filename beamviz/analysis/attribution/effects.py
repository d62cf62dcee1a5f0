"""Measure the effect of each part of a prompt: how far the model's preference for a text falls without that part.

The *preference* is the log-probability of the text, minus that of a rival text if the user gives one.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from beamviz.analysis.attribution.preferences import Preferences
from beamviz.analysis.attribution.spans import named_spans, parts_of, single_words
from beamviz.analysis.attribution.words import Word, split_prompt, words_without
from beamviz.analysis.wanted import read_wanted
from beamviz.answers.attribution import Attribution
from beamviz.search import Branch, run
from beamviz.search.progress import progress_bar
from beamviz.text.numbers import finite

#: A prompt with more words than this is first left out in larger parts, and only those that matter most are split.
MOST_WORDS = 60
#: Splitting may cost as much as this many passes over a long prompt, or over this many words.
_SPLITTING_PASSES, _SPLITTING_WORDS = 3, 3000
_WORDS_PER_BATCH = 1000
_NOTHING = range(0)  # the span that is left out to get the whole prompt


def attribute(branch: Branch, text: Any, instead_of: Any, spans: Sequence[str] | None, progress: bool) -> Attribution:
    """Measure the effect of each part of the prompt. The arguments are those of `Search.attribute`."""
    branch.require_model()
    if not branch.record.prompt.is_all_text:
        raise ValueError(
            "attribute leaves out words, so it needs a prompt of text alone: no audio, image or embeddings."
        )
    if not branch.record.prompt.encoder_decoder and not all(branch.record.attention_mask[-1:]):
        raise ValueError(
            "The prompt ends in padding, so the model went on from that and not from its words. "
            'Set tokenizer.padding_side = "left", and ask again.'
        )
    branch.run_to_end()
    texts = [run(read_wanted(branch, each, whole=False)) for each in (text, instead_of) if each is not None]
    words, rebuild = split_prompt(branch, finely=spans is not None)
    everything = range(len(words))
    removable = len(single_words(words, everything))
    if not removable:
        raise ValueError("The prompt has no words to leave out.")
    budget = 0  # how many words may be read in order to split the parts further
    if spans is not None:
        parts = named_spans(words, spans)
    elif removable <= MOST_WORDS:
        parts = single_words(words, everything)
    else:
        parts = parts_of(words, everything)
        budget = max(_SPLITTING_PASSES * len(words), _SPLITTING_WORDS)

    measurer = Preferences(branch, [wanted.tokens for wanted in texts], rebuild(words))
    preferences: dict[range, float] = {}

    def measure(left_out: list[range]) -> None:
        for batch in _batches(words, left_out):
            prompts = [rebuild(words_without(words, span)) for span in batch]
            for span, value in zip(batch, run(measurer.after(prompts), reuse_logits=False), strict=True):
                if not math.isnan(value):
                    preferences[span] = finite(value)
                elif span == _NOTHING:
                    raise ValueError("The model gives NaN, or neither text has a chance, so no effect can be measured.")
            advance(_cost(words, batch))

    total = _cost(words, [_NOTHING, *parts]) + budget
    with progress_bar(total, "attribution", progress, unit_scale=True) as advance:
        if len(single_words(words, parts[0])) < removable:
            measure([_NOTHING, *parts])
        else:
            measure([_NOTHING])
            with suppress(ValueError):  # no word is left, and some models cannot start from an empty prompt
                measure(parts)
        parts = _split_the_largest_effects(words, parts, preferences, measure, budget)
    pieces, effects = _effects(words, parts, preferences)
    rival_text = texts[1].text if len(texts) > 1 else None
    return Attribution(texts[0].text, rival_text, preferences[_NOTHING], pieces, effects)


def _cost(words: list[Word], spans: list[range]) -> int:
    """Count the words that the model must read again. Those before a span that is left out are in its cache."""
    return sum(len(words) - span.stop + 1 for span in spans)


def _batches(words: list[Word], spans: list[range]) -> Iterator[list[range]]:
    batch: list[range] = []
    for span in spans:
        if batch and _cost(words, [*batch, span]) > _WORDS_PER_BATCH:
            yield batch
            batch = []
        batch.append(span)
    if batch:
        yield batch


def _split_the_largest_effects(
    words: list[Word],
    parts: list[range],
    preferences: dict[range, float],
    measure: Callable[[list[range]], None],
    budget: int,
) -> list[range]:
    """Replace the part that matters most by its own parts, again and again, until the next would exceed the budget."""
    parts, whole, most_new = list(parts), preferences[_NOTHING], MOST_WORDS
    while budget and (divisible := [part for part in parts if len(single_words(words, part)) > 1]):
        largest = max(divisible, key=lambda part: abs(whole - preferences.get(part, whole)))
        smaller = parts_of(words, largest)
        if _cost(words, smaller) > budget or len(smaller) > most_new:
            break
        measure(smaller)
        budget, most_new = budget - _cost(words, smaller), most_new - len(smaller)
        parts = [*(part for part in parts if part != largest), *smaller]
    return parts


def _effects(
    words: list[Word], spans: list[range], preferences: dict[range, float]
) -> tuple[list[str], list[float | None]]:
    """Join the words of each span into one piece of the prompt, and give how far the preference falls without it."""
    span_at = {span.start: span for span in spans}
    pieces = []
    effects: list[float | None] = []
    index = 0
    while index < len(words):
        next_start = min((start for start in span_at if start > index), default=len(words))
        span = span_at.get(index, range(index, next_start))
        pieces.append("".join(word.text for word in words[span.start : span.stop]))
        was_left_out = index in span_at and span in preferences
        effects.append(preferences[_NOTHING] - preferences[span] if was_left_out else None)
        index = span.stop
    return pieces, effects
