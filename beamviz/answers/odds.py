"""`Odds`, which `Search.odds` returns, and its turning points."""

import math
from dataclasses import dataclass, field
from typing import Any

from beamviz.answers.base import Answer
from beamviz.text.html import literal
from beamviz.text.numbers import probability, share
from beamviz.text.words import quote, visible

_LOOSE_BOUNDS = 0.2  # bounds that are further apart than this say little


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


class OddsComparison(Answer):
    """Two `Odds` side by side.

    `difference` is B's estimate minus A's. `interval` is its 95% interval, which assumes that the two searches drew
    independent samples.
    """

    _fields = ("odds", "difference", "interval")

    def __init__(self, a: Odds, b: Odds) -> None:
        self.odds = (a, b)
        self.difference = b.estimate - a.estimate
        below = math.hypot(b.estimate - b.interval[0], a.interval[1] - a.estimate)  # Newcombe (1998)
        above = math.hypot(b.interval[1] - b.estimate, a.estimate - a.interval[0])
        self.interval = (self.difference - below, self.difference + above)

    def __repr__(self) -> str:
        a, b = self.odds
        low, high = self.interval
        words = f"{a.outcome}: {share(a.estimate)} in A. {b.outcome}: {share(b.estimate)} in B."
        words += f" The change is {100 * self.difference:+.1f} points ({100 * low:+.1f} to {100 * high:+.1f})."
        return words + (" These samples cannot tell them apart." if low <= 0 <= high else "")

    def html(self) -> str:
        rows = "".join(odds.bar(f"{side}: {odds.setup}") for side, odds in zip("AB", self.odds, strict=True))
        return f"{bars(rows)}<div>{literal(visible(repr(self)))}</div>"
