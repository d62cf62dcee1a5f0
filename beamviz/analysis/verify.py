"""Check a search against the real `generate`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from beamviz.answers.base import Answer
from beamviz.backends.user_call import Generated
from beamviz.processors.stateful.snapshots import with_copies
from beamviz.record.entries import distinct
from beamviz.record.record import Record
from beamviz.record.step import Hypothesis
from beamviz.search import Branch
from beamviz.strategies.choice import NoEquivalent, equivalent_settings
from beamviz.text.words import shared_length

_TOLERANCE = 1e-4


@dataclass(frozen=True, repr=False)
class Verification(Answer):
    """The outcome of `Search.verify`; truthy if the search and `generate` agree.

    Attributes
    ----------
    step
        The first step after which they hold different beams, if there is one.
    near_tie
        Whether they differ only in texts whose scores are so close that rounding decides between them.
    """

    equal: bool
    message: str
    step: int | None = None
    near_tie: bool = False

    def __bool__(self) -> bool:
        return self.equal

    def __repr__(self) -> str:
        return self.message


@dataclass(frozen=True)
class ResultMismatch:
    """The first result of a search that is not what `generate` returned.

    Attributes
    ----------
    rank
        Which of the results it is, from 1.
    result
        The search's result.
    tokens, score
        What `generate` returned at that rank.
    position
        The first token at which they differ, from 1. It is None if only the scores differ.
    """

    rank: int
    result: Hypothesis
    tokens: tuple[int, ...]
    score: float | None
    position: int | None


@dataclass(frozen=True)
class GenerateCheck:
    """What was found by running `generate` and comparing its output with a search's.

    Attributes
    ----------
    num_beams
        The width that `generate` was given.
    result_count, generated_count
        How many results the search has, and how many `generate` returned.
    writes_banned_token
        Whether the search came to a dead end, at which `generate` went on with a banned token.
    mismatch
        The first result that differs, if any does.
    beams_differ_at
        The first step after which the two hold different beams. It is looked for only if the results differ.
    step
        The step to report to the user: where the search departs from a captured call, or else `beams_differ_at`.
    tie_gap
        If every result that differs is in a near tie with what `generate` has in its place, the widest such gap.
    model_change
        What has changed in the model since the search began. It too is looked for only if the results differ.
    """

    num_beams: int
    result_count: int
    generated_count: int
    writes_banned_token: bool = False
    mismatch: ResultMismatch | None = None
    beams_differ_at: int | None = None
    step: int | None = None
    tie_gap: float | None = None
    model_change: str | None = None

    @property
    def equal(self) -> bool:
        return not self.writes_banned_token and self.mismatch is None and self.result_count == self.generated_count


def verify(branch: Branch) -> GenerateCheck:
    """Finish the search, run `generate` with the same inputs and keywords, and compare the two."""
    record = branch.record
    session = branch.session
    try:
        settings = equivalent_settings(record)
    except NoEquivalent as cause:
        raise ValueError(f"There is nothing to verify against: {cause}.") from None
    try:
        branch.run_to_end()
    except ValueError:
        raise
    except Exception as error:  # a user's processor may raise any exception
        raise ValueError(f"The search fails, with {type(error).__name__}: {error}") from error

    keywords = dict(branch.call.keywords)
    if record.steering.bans:
        keywords["bad_words_ids"] = settings.bad_words_ids
    call = replace(branch.call, keywords=with_copies(keywords, branch.active_snapshots))
    generated = session.generate(call, settings, record.drawing_as)
    results = record.results(len(record.steps))
    if settings.num_beams > 1 and not session.backend.capabilities.returns_n_best:
        results = results[:1]

    check = GenerateCheck(settings.num_beams, len(results), len(generated.sequences))
    if not results and generated.scores == [None]:
        return replace(check, writes_banned_token=True)
    check = replace(check, mismatch=_first_mismatch(record, results, generated))
    if check.equal:
        return check
    check = replace(check, tie_gap=_tie_gap(record, results, generated))
    beams_differ_at = _first_step_with_other_beams(record, generated)
    step = record.departs_at if record.following and record.departs_at else beams_differ_at
    return replace(check, beams_differ_at=beams_differ_at, step=step, model_change=session.fingerprint.change())


def _first_mismatch(record: Record, results: Sequence[Hypothesis], generated: Generated) -> ResultMismatch | None:
    rows = zip(results, generated.sequences, generated.scores, strict=False)
    for rank, (result, tokens, score) in enumerate(rows, 1):
        if record.shape.samples and _is_padded(record, result, tokens):
            continue
        if result.tokens != tokens:
            return ResultMismatch(rank, result, tokens, score, shared_length(result.tokens, tokens) + 1)
        if score is not None and not math.isclose(result.score, score, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE):
            return ResultMismatch(rank, result, tokens, score, None)
    return None


def _tie_gap(record: Record, results: Sequence[Hypothesis], generated: Generated) -> float | None:
    if len(results) != len(generated.sequences):
        return None
    gaps = []
    for result, tokens, score in zip(results, generated.sequences, generated.scores, strict=True):
        recorded = record.entry(record.key_of(tokens), len(tokens))
        if score is None or recorded is None or not math.isclose(result.score, score, abs_tol=_TOLERANCE):
            return None
        gaps.append(abs(result.score - float(recorded[1]["final"])))
    return max(gaps) if max(gaps) < _TOLERANCE else None


def _is_padded(record: Record, result: Hypothesis, row: tuple[int, ...]) -> bool:
    """Whether a row is a sample followed by the padding that `generate` adds until all samples have ended."""
    settings = record.settings
    rest = row[len(result.tokens) :]
    pad = next(iter(settings.eos), None) if settings.pad_token_id is None else settings.pad_token_id
    return row[: len(result.tokens)] == result.tokens and (not settings.eos or set(rest) <= {pad})


def _first_step_with_other_beams(record: Record, generated: Generated) -> int | None:
    for step, beams in zip(record.steps, generated.beams[1:], strict=False):
        if not set(record.sequences(distinct(step.frontier.live))) <= beams:
            return step.number
    return None
