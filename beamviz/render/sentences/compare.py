"""Put a comparison into words: of two searches, A and B, or of a search and another engine's text."""

import re
from difflib import SequenceMatcher

from wcwidth import iter_graphemes

from beamviz.analysis.compare.other_engine import NEAR_TIE, TextTrace
from beamviz.analysis.compare.searches import Differences, LostBeam, first_missing
from beamviz.analysis.compare.tokens import Divergence, FlipCause, KlObstacle
from beamviz.analysis.tracing import Trace
from beamviz.answers.comparison import TextComparison
from beamviz.answers.difference import Difference
from beamviz.record.record import Record
from beamviz.record.step import Hypothesis
from beamviz.render.sentences.causes import models_sentence
from beamviz.render.sentences.tokens import token_at
from beamviz.search.phrases import rule_words
from beamviz.text.code import brief
from beamviz.text.html import literal, table
from beamviz.text.numbers import percent
from beamviz.text.words import count, quote, shared_length, visible

_SIDES = ("A", "B")
_MOST_LABEL_PARTS = 3
# The scripts that put no spaces between words: Thai and its neighbours, Chinese and Japanese.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3000-\u9fff\uff00-\uffef\U00020000-\U0003ffff"
_WORD_OR_UNSPACED_RUN = re.compile(f"( ?[^ {_UNSPACED}]+)|( ?)([{_UNSPACED}]+)")
_FLIP_CAUSES = {
    FlipCause.SEARCH: "Both models score the two alike, so the search or its rules made the difference.",
    FlipCause.ROUNDING: "Nothing else differs, and their gap moves by only {shift:.2g}: rounding explains it.",
    FlipCause.PERHAPS_ROUNDING: (
        "Their gap moves by only {shift:.2g}, as by rounding, but the weights could not be compared."
    ),
    FlipCause.MORE_THAN_ROUNDING: "Their gap moves by {shift:.2g}, which is more than rounding usually explains.",
}


class ComparisonWording:
    """The words for the `differences` between the searches with the records `a` and `b`.

    `labels` says what sets each search apart from the other. `text` and `html` say the same as each other, except that
    the probabilities of the first token that flips are a sentence in one and a table in the other.
    """

    def __init__(self, a: Record, b: Record, differences: Differences) -> None:
        records = (a, b)
        self.labels = (_label(records, 0, differences), _label(records, 1, differences))
        self._findings = _findings(records, self.labels, differences)
        self._flip_tokens: list[str] = []
        self._flip_chances: dict[str, list[str]] = {}  # by side, for each of the two tokens
        self._flip_cause = ""

        flip = differences.flip
        if flip is not None and flip.cause is FlipCause.OTHER_TOKENIZER:
            step = flip.steps[0]
            shared = a.vocabulary.text(a.winner[: step - 1]).strip()
            rest_of_b = quote(b.vocabulary.text(b.winner).strip().removeprefix(shared), 20)
            token = token_at(a, a.winner, step)
            self._findings.append(f"The texts part at A's token {step}, {token}, where B goes on with {rest_of_b}.")
        elif flip is not None and not differences.one_tree:
            # In one tree only the search can differ, and the other sentences have already said how.
            self._describe_flip(a, b, flip)

    def text(self) -> str:
        """Write the comparison as one paragraph."""
        sentences = list(self._findings)
        for side, (first, second) in self._flip_chances.items():
            token_a, token_b = self._flip_tokens
            sentences.append(f"In {side}, {token_a} has a probability of {first} and {token_b} has {second}.")
        if self._flip_cause:
            sentences.append(self._flip_cause)
        return " ".join(sentences)

    def html(self) -> str:
        """Write the comparison for a notebook."""
        html = _paragraph(" ".join(self._findings))
        if self._flip_chances:
            rows = [(f"in {side}", *chances) for side, chances in self._flip_chances.items()]
            html += table(["Probability of", *self._flip_tokens], rows)
        if self._flip_cause:
            html += _paragraph(self._flip_cause)
        return html

    def _describe_flip(self, a: Record, b: Record, flip: Divergence) -> None:
        token_a = token_at(a, a.winner, flip.steps[0])
        token_b = token_at(b, b.winner, flip.steps[0])
        self._findings.append(
            f"The first token that flips is number {flip.steps[0]}: {token_a} in A and {token_b} in B."
        )
        self._flip_tokens = [token_a, token_b]
        if flip.under_a and flip.under_b and flip.cause is not FlipCause.SEARCH:
            self._flip_chances = {"A": list(map(percent, flip.under_a)), "B": list(map(percent, flip.under_b))}
        self._flip_cause = _FLIP_CAUSES.get(flip.cause, "").format(shift=flip.shift)


def text_comparison(record: Record, trace: TextTrace) -> TextComparison:
    """Make the answer that `compare` returns for a search and another engine's text."""
    return TextComparison(trace.step, trace.margin, trace.near_tie, _text_sentence(record, trace))


def _text_sentence(record: Record, trace: TextTrace) -> str:
    if trace.outcome == "returned":
        return "The text never leaves this search, and is its result."
    if trace.outcome == "stops_early":
        length = len(trace.tokens)
        return f"The text never leaves this search, and stops after {length} tokens, as at a limit or a stop string."
    if trace.outcome == "goes_on":
        return f"The text goes on after this search ends. {record.steps[-1].stop_reason}"
    if trace.outcome == "outscored":
        return "The text is never pruned, but another one wins; why_not tells by how much."

    written = trace.tokens[: trace.step]
    token = token_at(record, trace.tokens, trace.step)
    opening = f"The text leaves this search at step {trace.step}"
    if trace.outcome == "ruled_out":
        cause = "the model" if trace.rule is None else rule_words(record, trace.rule, written)
        return f"{opening}, where {cause} rules out {token}."
    if trace.near_tie:
        verdict = "a near tie, which another engine's rounding can decide otherwise"
    elif trace.margin is not None and trace.margin <= NEAR_TIE:
        verdict = (
            f"close, but {count(trace.far_behind, 'later token')} of the text would lose by more than rounding usually "
            "explains, so compare the two engines' weights, prompts and settings"
        )
    else:
        verdict = "more than rounding usually explains, so compare the two engines' prompts and settings"
    if trace.rank is None:
        return f"{opening}, where the server does not list {token}, which is at least {trace.margin:.3f} behind."
    return f"{opening}, where {token} ranked {trace.rank}, {trace.margin:.3f} behind. That is {verdict}."


def _label(records: tuple[Record, Record], side: int, differences: Differences) -> str:
    """Say in a few words what sets one search apart from the other."""
    record, other = records[side], records[1 - side]
    if record.steering != other.steering and (record.steering.force or record.steering.bans):
        return record.name
    parts = []
    if record.execution.is_served != other.execution.is_served:
        return f"{record.execution.model}, {'served' if record.execution.is_served else 'in transformers'}"
    if record.execution.model != other.execution.model:
        parts.append(record.execution.model)
    if record.execution.dtype != other.execution.dtype:
        parts.append(record.execution.dtype)
    if differences.models:
        parts.append(_model_label(differences.models[0], side))
    if record.root != other.root:
        parts.append(_prompt_label(record.prompt.text, other.prompt.text))
    for name in record.settings:
        if name in differences.settings:
            parts.append(f"{name}={brief(record.settings.value(name))}")
    if not parts and record.execution.path != other.execution.path:
        parts.append(f"{record.execution.path} path")
    return ", ".join(parts[:_MOST_LABEL_PARTS]) or record.name


def _model_label(difference: Difference, side: int) -> str:
    value = (difference.reference, difference.value)[side]
    if difference.name == "adapters":
        return f"adapter {', '.join(value)}" if value else "no adapter"
    if difference.part in ("config", "adapter_config"):
        return f"{difference.name}={brief(value)}"
    return ("its weights", "other weights")[side]


def _prompt_label(prompt: str, other: str) -> str:
    """Name a prompt by the words that only it has or, if there are none, by those that only the other has."""
    words, other_words = _words(prompt), _words(other)
    matcher = SequenceMatcher(None, list(map(str.lstrip, words)), list(map(str.lstrip, other_words)))
    added, lacking = [], []
    for operation, start, stop, other_start, other_stop in matcher.get_opcodes():
        if operation in ("replace", "delete"):
            added.append("".join(words[start:stop]).lstrip())
        elif operation == "insert":
            lacking.append("".join(other_words[other_start:other_stop]).lstrip())
    if added:
        return f"prompt with {quote(' … '.join(added), 40)}"
    if lacking:
        return f"prompt without {quote(' … '.join(lacking), 40)}"
    return f"prompt {quote(prompt[-30:])}"


def _words(text: str) -> list[str]:
    """Split a text into words, each with the space before it. In a script without spaces, each character is one."""
    words = []
    for word, space, run in _WORD_OR_UNSPACED_RUN.findall(" ".join(text.split())):
        first, *rest = [word] if word else iter_graphemes(run)
        words += [space + first, *rest]
    return words


def _findings(records: tuple[Record, Record], labels: tuple[str, str], differences: Differences) -> list[str]:
    """Say what each search returns, where their beams first differ, and what each did with the other's winner."""
    # A server's scores are from before its sampler, and those of transformers from after the rules.
    with_scores = records[0].execution.is_served == records[1].execution.is_served
    sentences = [
        f"{side} ({label}) returns {_best_result(results, with_scores)}."
        for side, label, results in zip(_SIDES, labels, differences.results, strict=True)
    ]
    sentences += filter(None, [models_sentence(differences.models)])
    if differences.overlay is None:  # with different tokenizers, the beams cannot be compared
        return sentences
    if any(record.settings.is_ranked_list for record in records):
        sentences.append(_lists(*(record.outputs() for record in records)))
    sentences.append(_lost_beam(records, differences.lost_beam))
    for side, trace in enumerate(differences.dropped):
        record, other = records[side], records[1 - side]
        if trace is not None and trace.outcome is not None and (missing := first_missing(record, other)):
            rank, tokens = missing
            text = f"the winner of {_SIDES[1 - side]}"
            if rank > 1:
                text = f"result {rank} of {_SIDES[1 - side]}, {quote(other.vocabulary.text(tokens))},"
            sentences.append(f"In {_SIDES[side]}, {text} {_fate(record, other, tokens, trace)}.")
    return sentences


def _lists(a: list[tuple[int, ...]], b: list[tuple[int, ...]]) -> str:
    if a == b:
        return f"Both return the same {count(len(a), 'text')}, in the same order."
    return (
        f"A returns {count(len(a), 'text')} and B {len(b)}. They have {len(set(a) & set(b))} in common, and first "
        f"differ at result {shared_length(a, b) + 1}."
    )


def _best_result(results: list[Hypothesis], with_scores: bool) -> str:
    if not results:
        return "nothing"
    best = results[0]
    scores = f", with a sum of {best.log_prob:.3f} and a score of {best.score:.4f}"
    return quote(best.text) + (scores if with_scores else "")


def _lost_beam(records: tuple[Record, Record], lost: LostBeam | None) -> str:
    if lost is None:
        return "They keep the same best beams at every step."
    side, other = _SIDES[lost.side], _SIDES[1 - lost.side]
    if lost.tokens is None:
        return f"They keep the same best beams until {other} stops, after step {lost.step - 1}."
    text = quote(records[lost.side].vocabulary.spell(lost.tokens))
    margin = "" if lost.margin is None else f", by a margin of {lost.margin:.3f}"
    return f"They part at step {lost.step}: {side} keeps {text} and {other} does not{margin}."


def _fate(record: Record, other: Record, tokens: tuple[int, ...], trace: Trace) -> str:
    """Say what a search did with the other's winner, as the end of a sentence about that text."""
    if trace.outcome == "cut_off":
        return f"was cut off after step {trace.step}, where this search ends it"
    if trace.outcome == "kept" and len(tokens) < len(record.steps):
        return f"did not end at step {len(tokens)}, but went on"
    if trace.outcome == "finished":
        return "finished, but ranked too low" if record.settings.is_ranked_list else "finished but did not win"
    if trace.outcome == "evicted":
        return f"finished and was evicted at step {trace.step}"
    if trace.step is None:
        return "was still live when the search stopped"
    how = trace.outcome if str(trace.outcome).startswith("banned") else "dropped"
    words = f"was {how} at step {trace.step}, at {token_at(other, tokens, trace.step)}"
    if trace.margin is None or trace.margin < 0:
        return words
    return f"{words}, {trace.margin:.3f} below the cut"


def _paragraph(text: str) -> str:
    return f"<p>{literal(visible(text))}</p>"


def missing_kl(obstacle: KlObstacle) -> str:
    """Say why the column ``kl`` is empty."""
    reasons = {
        KlObstacle.OTHER_TOKENIZER: "the two sides use different tokenizers",
        KlObstacle.SERVER: "a server lists only its likeliest tokens",
        KlObstacle.NO_MODEL: "a side was opened without its model, and a file keeps only the likeliest tokens",
        KlObstacle.MODEL_CHANGED: "the model of one side has changed since it ran, as when an adapter is switched",
    }
    return f"kl cannot be computed: {reasons[obstacle]}."
