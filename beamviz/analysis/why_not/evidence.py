"""What `why_not` finds out about a wanted text. `render.sentences.why_not` puts it into words."""

from dataclasses import dataclass, field, replace
from typing import Any

from beamviz.analysis.diagnose.findings import Conclusion, Diagnosis
from beamviz.analysis.remedies import Keywords
from beamviz.analysis.tracing import Trace
from beamviz.analysis.wanted import Adjustment
from beamviz.analysis.why_not.replacing import Place
from beamviz.answers.explanation import Explanation


@dataclass(frozen=True)
class Obstacle:
    """Why no search with these settings can write a text, whatever its probability.

    `kind` is ``no_token``, for `characters` that the tokenizer lacks; ``too_long``; ``ends_early``, at `step`;
    ``no_eos``; ``holds_stop``, for a stop string that a server leaves out; or ``lacks_word``, for a word that a setting
    requires.
    """

    kind: str
    step: int | None = None
    characters: tuple[str, ...] = ()


@dataclass(frozen=True)
class ChosenToken:
    """The token that a greedy search took instead of the wanted one, and the model's own log-probability for it."""

    token: int
    log_prob: float


@dataclass(frozen=True)
class GrammarChoice:
    """The `count` tokens that a grammar, or another `rule` of the user's, allows at one `step` of the wanted text.

    `log_probs` holds the likeliest few, renormalized over all that are allowed. If the text first differs from the
    output at this step, `written` is the output's token.
    """

    step: int
    rule: str
    count: int
    log_probs: dict[int, float]
    written: int | None


@dataclass(frozen=True)
class BrokenSetUp:
    """A mistake in the prompt, the tokenizer or the model, which a `diagnosis` proved to be a cause.

    `verdict_by_score` is what the scores alone said of the wanted text. `returns_it` says whether a rerun without all
    such mistakes returns that text.
    """

    diagnosis: Diagnosis
    cause: Conclusion
    verdict_by_score: str
    returns_it: bool


@dataclass(frozen=True)
class WorkingFix:
    """Keywords under which a rerun returned the text. If it sampled, it used the `seed` or a captured call's draws."""

    settings: Keywords
    seed: int | None = None
    uses_captured_draws: bool = False
    #: The bans of a fork without which it was made.
    lifted_bans: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True)
class FixSearch:
    """The result of looking for a fix: those that work, the number of reruns, and the settings that were tried."""

    fixes: list[WorkingFix]
    reruns: int
    tried: tuple[str, ...]
    #: Whether the search returns the text when it is run again unchanged, so that no fix could be shown.
    is_unrepeatable: bool = False


@dataclass(frozen=True)
class Evidence:
    """All that is known about a wanted text.

    Attributes
    ----------
    answer
        The verdict and its figures, still without a sentence.
    whole
        Whether the text was taken for a whole output, and not for a beginning.
    adjustments
        How the text was read differently than it was typed.
    obstacle
        Why it cannot be written at all.
    trace
        What became of it in the search. For a text that is ruled out, this is about the tokens before that point.
    bounds
        For each step whose token a server did not list, the upper bound of its log-probability.
    token_log_prob
        The model's own log-probability of ``answer.token``.
    chosen
        What was written in place of that token, if its step was greedy.
    choices
        What a grammar allows where the text first differs from the output, and where the grammar bans it.
    nearest
        If the text is none of the search's ``choices``, the texts of those that look most like it.
    place
        For a text that was put in the place of a part of the output: what was measured there.
    has_rules
        Whether the scores that are compared are those after some rules, and not the model's own.
    rival_is_winner
        Whether ``answer.best_score`` is the last result's score. Otherwise it is that of the best beam of that length.
    continuation, continuation_trace
        For a beginning: the best text that the search writes when it is made to start with it, and what became of that
        text in the search itself.
    dead_end, continuation_problem
        That the search found no way to go on from the beginning; or why it could not be tried.
    rules, without_rule
        For a ``setting_error``: the settings that cause it, and the answer in a rerun without them.
    set_up
        For a ``setting_error`` that lies in the prompt, the tokenizer or the model: the mistake.
    was_first_choice
        For a ``setting_error`` about one token: whether the model itself ranked that token first.
    cleared, not_rerun
        For a ``model_error``: the settings whose removal changed nothing, and those without which no rerun was
        possible.
    is_unrepeatable
        Whether an unchanged rerun gave another verdict, so that neither the model nor a setting can be blamed.
    fix_search
        What the search for a fix found, if one was asked for and could be made.
    cannot_fix
        Whether a fix was asked for, but the search is a fork that cannot be rerun from its start.
    max_width
        Up to which width the search was rerun, if that was asked for.
    """

    answer: Explanation
    whole: bool
    adjustments: tuple[Adjustment, ...] = ()
    obstacle: Obstacle | None = None
    trace: Trace | None = None
    bounds: dict[int, float] = field(default_factory=dict)
    token_log_prob: float = 0.0
    chosen: ChosenToken | None = None
    choices: tuple[GrammarChoice, ...] = ()
    nearest: tuple[str, ...] = ()
    place: Place | None = None
    has_rules: bool = False
    rival_is_winner: bool = True
    continuation: str | None = None
    continuation_trace: Trace | None = None
    dead_end: bool = False
    continuation_problem: str | None = None
    rules: tuple[str, ...] = ()
    without_rule: Explanation | None = None
    set_up: BrokenSetUp | None = None
    was_first_choice: bool = False
    cleared: tuple[str, ...] = ()
    not_rerun: tuple[str, ...] = ()
    is_unrepeatable: bool = False
    fix_search: FixSearch | None = None
    cannot_fix: bool = False
    max_width: int | None = None

    def with_answer(self, **fields: Any) -> "Evidence":
        """Copy the evidence with some fields of its answer changed."""
        return replace(self, answer=replace(self.answer, **fields))
