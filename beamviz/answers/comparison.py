"""What a search keeps of a comparison. A `Comparison` itself holds two searches, and a file holds one."""

from dataclasses import dataclass

from beamviz.answers.base import Answer
from beamviz.text.html import tinted
from beamviz.text.words import quote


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
class ComparisonSummary(Answer):
    """What `compare` said about this search, as side A, and the search or the text that `other` names."""

    other: str
    text: str

    def __repr__(self) -> str:
        return f"Compared with {self.other}: {self.text}"


@dataclass(frozen=True, repr=False)
class TextComparison(Answer):
    """What `compare` returns for a search and a text.

    It has the `step` at which the text leaves the search, and the `margin` by which it lost there. `near_tie` says that
    rounding could explain the difference: that margin is small and, in greedy decoding, no later token of the text
    loses by more than a small margin either. `sentence` says all this in words.
    """

    step: int | None
    margin: float | None
    near_tie: bool
    sentence: str

    def __repr__(self) -> str:
        return self.sentence
