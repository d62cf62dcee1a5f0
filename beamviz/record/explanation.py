"""The answer to "why not this text?"."""

from dataclasses import dataclass

VERDICTS = ("found", "search_error", "model_error", "banned", "unreachable")


@dataclass(frozen=True, repr=False)
class Explanation:
    """Why a search did or did not return a text. ``str()`` gives it in plain words.

    Attributes
    ----------
    verdict
        ``found``; ``search_error``, if the model prefers the text and the search lost it; ``model_error``, if the
        model prefers what was returned; ``banned``, by a rule; or ``unreachable``, if no search could write it.
    step, token
        Where the text was pruned or banned: the step, from 1, and the token id.
    rank, margin
        The pruned token's place among all continuations of the live beams, and its distance below the cut line.
    rule
        The setting that banned it.
    score, best_score
        The text's score and that of what it is compared with, both as in ``sequences_scores``.
    probability
        The model's own probability of `token`.
    outcome
        What became of it: ``pruned``, ``eos_ranked_low``, ``finished``, ``evicted``, ``kept`` (a beginning that was
        alive at its full length), ``stopped_first``, or ``dropped`` by a fork.
    width
        The smallest `num_beams` that returns the text, if that was asked for and one was found.
    text, tokens
        The wanted text and its ids.
    sums
        Its running sum at each step, up to a ban.
    """

    verdict: str
    step: int | None = None
    token: int | None = None
    rank: int | None = None
    margin: float | None = None
    rule: str | None = None
    score: float | None = None
    best_score: float | None = None
    probability: float | None = None
    outcome: str | None = None
    width: int | None = None
    text: str = ""
    tokens: tuple[int, ...] = ()
    sums: tuple[float, ...] = ()
    sentence: str = ""

    def __str__(self) -> str:
        return self.sentence

    def __repr__(self) -> str:
        return f"{self.verdict}: {self.sentence}"
