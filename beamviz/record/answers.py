"""The answers of `odds`, `attribute` and `compare`, and how a file holds all that is in `Search.answers`."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from beamviz.record.answer import Answer
from beamviz.record.container import typed
from beamviz.record.finding import Findings
from beamviz.text.html import literal, tinted
from beamviz.text.numbers import probability, share
from beamviz.text.words import quote, visible

_LOOSE_BOUNDS = 0.2  # bounds that are further apart than this say little
#: An attribution's sentences name at most this many effects, and none that is smaller than `_SMALLEST_EFFECT`.
_LARGEST_EFFECTS = 3
_SMALLEST_EFFECT = 0.05


def bars(rows: str) -> str:
    """Put rows from `Odds.bar` into an HTML table, with a legend."""
    legend = "From 0 to 100%. Solid band: the 95% interval. Faint band: the bounds."
    return f"<table>{rows}</table><div><small>{legend}</small></div>"


@dataclass(frozen=True, repr=False)
class TurningPoint:
    """A `token` that, after the text `prefix`, moves the odds from `before` to `after`, as fresh samples confirmed.

    `chance` is the probability that a sample writes both the prefix and the token. `key` is the token's node, or None
    in a file from an earlier release.
    """

    prefix: str
    token: str
    step: int
    before: float
    after: float
    chance: float
    key: int | None = None

    def __repr__(self) -> str:
        where = f"After {quote(self.prefix, 100)}" if self.prefix else "At the start"
        return (
            f"{where}, {quote(self.token)} takes the odds from {self.before:.0%} to {self.after:.0%}; "
            f"the probability of going that way is {probability(math.log(self.chance) if self.chance else -math.inf)}."
        )


@dataclass(frozen=True, repr=False)
class Odds(Answer):
    """How often a sampling search writes a text with some outcome.

    Attributes
    ----------
    estimate, interval
        The probability, and its 95% interval.
    bounds
        The range in which the probability certainly lies. It runs from the total probability of the known texts that
        pass, to one minus that of the known texts that fail.
    turning_points
        The tokens at which the odds change most.
    choices
        For a list of strings: the odds that each is the first to appear in the text. The key None has the odds that
        none appears.
    outcome, setup, samples
        A description of the outcome, the prompt and the name of the search, and its number of samples.
    passing
        The keys of the sampled texts that pass.
    failed, cut_off
        How many samples fail, and how many of those the length limit cut off before they had the outcome or any other
        choice. Both are None in a file from an earlier release.
    """

    estimate: float
    interval: tuple[float, float]
    bounds: tuple[float, float]
    turning_points: list[TurningPoint] = field(default_factory=list)
    choices: dict[str | None, "Odds"] = field(default_factory=dict)
    outcome: str = ""
    setup: str = ""
    samples: int = 0
    passing: tuple[int, ...] = ()
    failed: int | None = None
    cut_off: int | None = None

    def to_dict(self) -> dict[str, Any]:
        """Node keys are given as texts, since many readers of JSON lose 64-bit integers."""
        data: dict[str, Any] = super().to_dict() | {"passing": list(map(str, self.passing))}
        for point in data["turning_points"]:
            point["key"] = None if point["key"] is None else str(point["key"])
        return data

    def figures(self) -> str:
        """The estimate with its interval."""
        return f"{share(self.estimate)} ({share(self.interval[0])} to {share(self.interval[1])})"

    def bar(self, name: str) -> str:
        """Draw a row of an HTML table: a mark for the estimate, on bands for its interval and its bounds."""
        spans = ((*self.bounds, "rgba(135,141,153,0.25)"), (*self.interval, "rgba(52,125,230,0.85)"))
        parts = "".join(
            f'<div style="position: absolute; inset: 0 {1 - high:.2%} 0 {low:.2%}; background: {colour}"></div>'
            for low, high, colour in (*spans, (self.estimate - 0.003, self.estimate + 0.003, "currentColor"))
        )
        track = f'<div style="position: relative; width: 300px; height: 12px; outline: 1px solid #8884">{parts}</div>'
        return f"<tr><td>{literal(visible(name))}</td><td>{track}</td><td>{self.figures()}</td></tr>"

    def _lines(self) -> list[str]:
        low, high = self.bounds
        words = f"{self.outcome}: {self.figures()} at 95%, from {self.samples:,} samples."
        words += f" It is certainly between {share(low)} and {share(high)}."
        if high - low > _LOOSE_BOUNDS:
            words += " Those bounds are loose, as much of the probability lies in texts that were not seen."
        return [words + self._cut_off_sentence(), *map(repr, self.turning_points)]

    def _cut_off_sentence(self) -> str:
        if not self.cut_off:
            return ""
        if self.failed == 1:
            subject = "The one sample that fails was"
        elif self.cut_off == self.failed:
            subject = f"All {self.failed:,} samples that fail were"
        else:
            subject = (
                f"Of the {self.failed:,} samples that fail, {self.cut_off:,} {'was' if self.cut_off == 1 else 'were'}"
            )
        return f" {subject} cut off by the length limit, and might pass with more tokens."

    def __repr__(self) -> str:
        first, *points = self._lines()
        return "\n".join([first, *(f"  {odds.outcome}: {odds.figures()}" for odds in self.choices.values()), *points])

    def html(self) -> str:
        """Show the odds as bars, followed by their sentences."""
        rows = "".join(odds.bar(odds.outcome) for odds in self.choices.values() or [self])
        return bars(rows) + "".join(f"<div>{literal(visible(line))}</div>" for line in self._lines())


@dataclass(frozen=True, repr=False)
class Rescoring(Answer):
    """The winner of search A, scored token by token under the searches A and B.

    Each list has an item per token: its `text`, its log-probability under each search, and the `kl` divergence from A's
    next-token distribution to B's. A value is None where it could not be computed.
    """

    labels: tuple[str, str]
    text: list[str]
    log_prob_a: list[float | None]
    log_prob_b: list[float | None]
    kl: list[float | None]

    def changes(self) -> list[float | None]:
        """Return B's log-probability minus A's, for each token.

        Where one of B's tokens covers several of A's, the last of them gets the change for all, and the others get
        None.
        """
        changes: list[float | None] = []
        total = 0.0
        for a, b in zip(self.log_prob_a, self.log_prob_b, strict=True):
            total += a or 0.0
            changes.append(None if a is None or b is None else b - total)
            if b is not None:
                total = 0.0
        return changes

    def __repr__(self) -> str:
        known = [(abs(change), change, text) for change, text in zip(self.changes(), self.text, strict=True) if change]
        if not known:
            return "No token of A's text is known to score otherwise under B."
        _, change, text = max(known)
        return f"Under B, A's text changes most at {quote(text)}, by {change:+.2f} in log-probability."

    def html(self, owner: str = "A's", other: str = "B") -> str:
        """Show A's text, coloured by how much more or less likely B finds each token. The arguments name the two."""
        pairs = zip(self.text, self.changes(), strict=True)
        prose = "".join(
            tinted(text, change and -change / 3, f"{change or 0:+.2f} under {other}") for text, change in pairs
        )
        key = (
            f"{owner} text, where {other} finds it {tinted('less likely', 0.6, '')} or {tinted('likelier', -0.6, '')}:"
        )
        return f"<div><small>{key}</small></div><div>{prose}</div>"


@dataclass(frozen=True, repr=False)
class Attribution(Answer):
    """How much each word of a prompt makes the model prefer `text`.

    `preference` is the log-probability of `text`, minus that of `instead_of` if it was given. `pieces` is the prompt
    split into parts, and `effects` is how far the preference falls without each of them. The effect is None for a piece
    that was never left out, such as a special token.
    """

    text: str
    instead_of: str | None
    preference: float
    pieces: list[str]
    effects: list[float | None]

    def __repr__(self) -> str:
        pairs = [(effect, piece) for piece, effect in zip(self.pieces, self.effects, strict=True) if effect is not None]
        pairs.sort(key=lambda pair: -abs(pair[0]))
        if self.instead_of:
            rival = quote(self.instead_of)
            sentences = [f"Given only {quote(self.text)} and {rival}, the model gives the first {self._chance(0)}."]
        else:
            sentences = [f"The model gives {quote(self.text)} {self._chance(0)}."]
        for effect, piece in pairs[:_LARGEST_EFFECTS]:
            if abs(effect) >= _SMALLEST_EFFECT:
                verb = "falls" if effect > 0 else "rises"
                sentences.append(f"Without {quote(piece.strip(), 60)}, that {verb} to {self._chance(effect)}.")
        if len(sentences) == 1:
            sentences.append("Leaving out any one part of the prompt hardly changes that.")
        return " ".join(sentences)

    def _chance(self, effect: float) -> str:
        """Give the text's probability once the preference has fallen by `effect`."""
        preference = self.preference - effect
        return probability(-float(np.logaddexp(0, -preference)) if self.instead_of else preference)

    def html(self) -> str:
        """Show the prompt, coloured by the effect of each word."""
        scale = max(0.5, *(abs(effect or 0) for effect in self.effects))
        pairs = zip(self.pieces, self.effects, strict=True)
        prose = "".join(tinted(piece, effect and effect / scale, f"{effect or 0:+.2f}") for piece, effect in pairs)
        key = f"The prompt, where it {tinted('speaks for', 0.6, '')} or {tinted('against', -0.6, '')} the text:"
        return f"<div><small>{key}</small></div><div>{prose}</div><div>{literal(visible(repr(self)))}</div>"


@dataclass(frozen=True, repr=False)
class ComparisonSummary(Answer):
    """What `compare` said about this search, as side A, and the search or the text that `other` names."""

    other: str
    text: str

    def __repr__(self) -> str:
        return f"Compared with {self.other}: {self.text}"


def answer_data(answer: Answer) -> dict[str, Any]:
    """Give an answer as a file holds it: its `to_dict`, with its kind and without what follows from its fields."""
    data = {"kind": type(answer).__name__} | answer.to_dict()
    del data["sentence"]
    if isinstance(answer, Odds):
        data["choices"] = [[name, answer_data(odds)] for name, odds in answer.choices.items()]
    return data


def read_answer(data: dict[str, Any]) -> Answer:
    """The inverse of `answer_data`."""
    if data["kind"] == "Findings":
        return Findings.from_dict(data)
    if data["kind"] == "Odds":
        choices: dict[str | None, Any] = {name: read_answer(odds) for name, odds in data["choices"]}
        return replace(typed(data | {"choices": {}}, Odds), choices=choices)
    kinds: dict[str, type[Answer]] = {kind.__name__: kind for kind in (Rescoring, Attribution, ComparisonSummary)}
    return typed(data, kinds[data["kind"]])
