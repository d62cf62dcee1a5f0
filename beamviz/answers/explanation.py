"""`Explanation`, which `Search.why_not` returns, and the fixes that it lists."""

from dataclasses import dataclass, field
from typing import Any

from beamviz.answers.base import Answer

VERDICTS = (
    "found",
    "search_error",
    "model_error",
    "banned",
    "unreachable",
    "setting_error",
    "unlucky_draw",
    "undecided",
)


@dataclass(frozen=True, repr=False)
class Fix(Answer):
    """A change with which a rerun returned the wanted text.

    `settings` are keywords for `generate` or `Search.fork`. If the prompt was at fault, ``settings["prompt"]`` is the
    corrected one. `lifted_bans` are the bans of a fork that must go too, as `Search.fork_without` takes them. A file
    does not hold those, so they are None after loading.
    """

    _fields = ("settings", "sentence")

    settings: dict[str, Any]
    sentence: str
    lifted_bans: tuple[tuple[int, ...], ...] | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        return self.sentence


@dataclass(frozen=True, repr=False)
class Explanation(Answer):
    """Why a search did or did not return a text. ``str()`` gives it in plain words.

    Attributes
    ----------
    verdict
        ``found``; ``search_error``, if the model prefers the text and the search lost it; ``model_error``, if the
        model prefers what was returned; ``setting_error``, if it would win without one setting, or if the set-up is
        broken; ``unlucky_draw``, if sampling missed it; ``banned``, by a rule; ``unreachable``, if no search could
        write it; or ``undecided``, if a server does not tell enough.
    step, token
        Where the text was pruned or banned: the step, from 1, and the token id.
    rank, margin
        The pruned token's rank among all continuations of the live beams, and its distance below the cut line.
    rule
        The setting that banned it, or without which it would win. For a broken set-up it is the `Finding.kind`.
    score, best_score
        The text's score and that of the last returned text, both as in ``sequences_scores``. If only the start
        of a text was given, beamviz completes it with the same settings and scores that completion.
    probability
        The model's own probability of `token`.
    outcome
        What became of it: ``pruned``, ``eos_ranked_low``, ``finished``, ``evicted``, ``kept`` (the start of a text
        that was still a live beam at its last token), ``stopped_first``, or ``dropped`` by a fork.
    width
        The smallest `num_beams` that returns the text, if that was asked for and one was found.
    text, tokens
        The wanted text and its ids.
    sums
        Its running sum at each step, up to a ban.
    log_prob, shares
        The model's own log-probability for its tokens, and what each rule added to that.
    chance
        When sampling, the chance that one sample writes it.
    fixes
        With ``fix=True``, the changes that return it, simplest first.
    result_rank
        If the text is found, which of the returned texts it is, from 1.
    instead_of, probabilities
        The part of the output in whose place the text was put; and the probability there of the text and of that part.
    is_bound
        Whether a server did not list one of its tokens. The text's probabilities and scores are then upper bounds.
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
    log_prob: float | None = None
    shares: dict[str, float] = field(default_factory=dict, hash=False)
    chance: float | None = None
    fixes: list[Fix] = field(default_factory=list, hash=False)
    is_bound: bool = False
    result_rank: int | None = None
    instead_of: str | None = None
    probabilities: tuple[float, float] | None = None

    def __str__(self) -> str:
        return self.sentence

    def __repr__(self) -> str:
        return f"{self.verdict}: {self.sentence}"
