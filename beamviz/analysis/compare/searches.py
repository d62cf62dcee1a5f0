"""Find the step at which two searches begin to differ, and what each of them did with the other's winner.

The two searches are called A and B. A *side* is 0 for A and 1 for B, and every pair here is in that order.
"""

from dataclasses import dataclass, replace

import numpy as np

from beamviz.analysis.compare.causes import can_run, model_differences
from beamviz.analysis.compare.tokens import Divergence, first_flip, share_tokens
from beamviz.analysis.tracing import Trace, measured_trace, recorded_trace
from beamviz.answers.difference import Difference
from beamviz.backends.protocol import ModelChanged
from beamviz.record.entries import SURVIVING, best_first
from beamviz.record.record import Record
from beamviz.record.rerooting import rerooted
from beamviz.record.step import Hypothesis
from beamviz.search import Branch, run, score

#: How `Comparison.dropped` names the cause of a ban that is not a setting.
_BANNED_BY = {None: "the model", "ban": "a fork", "force": "a fork's forced text"}


@dataclass(frozen=True)
class LostBeam:
    """The first beam that one search keeps and the other does not, and the `step` at which that happens.

    Attributes
    ----------
    side
        The search that keeps a beam which the other drops or, if `tokens` is None, that goes on after the other stops.
    tokens
        The tokens of that beam.
    margin
        The difference of running sums that decided it, if that is known.
    """

    step: int
    side: int
    tokens: tuple[int, ...] | None = None
    margin: float | None = None


@dataclass(frozen=True)
class Differences:
    """Everything that is found by comparing two searches.

    Attributes
    ----------
    results
        The results of each search.
    settings
        The names of the settings whose values differ.
    models
        If the models have the same name, how that of B differs from that of A in more than its dtype.
    one_tree
        Whether the searches are branches of one search with one prompt, so that the model and its input are the same.
    flip
        The first token in which the winners differ.
    lost_beam
        The first step at which the beams differ. It is None if they never do, or if the tokenizers differ.
    dropped
        What each search did with the other's winner or, of a ranked list, with the best result that it lacks itself.
        It is None if there is no such text, or the tokenizers differ.
    overlay
        B's record with the node keys that A would use, for drawing both as one tree. None if the tokenizers differ.
    """

    results: tuple[list[Hypothesis], list[Hypothesis]]
    settings: frozenset[str]
    models: list[Difference]
    one_tree: bool
    flip: Divergence | None = None
    lost_beam: LostBeam | None = None
    dropped: tuple[Trace | None, Trace | None] = (None, None)
    overlay: Record | None = None

    @property
    def step(self) -> int | None:
        """The step at which the searches begin to differ. With different tokenizers, only the flip can tell."""
        if self.overlay is None and self.flip is not None:
            return self.flip.steps[0]
        return self.lost_beam.step if self.lost_beam else None


def compare(a: Branch, b: Branch) -> Differences:
    """Finish both searches, and compare them."""
    for branch in (a, b):
        branch.run_to_end().require_valid_scores()
    return run(_compare(a, b))


async def _compare(a: Branch, b: Branch) -> Differences:
    results_a = a.record.results(len(a.record.steps))
    results_b = b.record.results(len(b.record.steps))
    models, same_weights = _compare_models(a, b)
    has_same_prompt = a.record.root == b.record.root
    differences = Differences(
        results=(results_a, results_b),
        settings=_differing_settings(a.record, b.record),
        models=models,
        one_tree=a.lock is b.lock and has_same_prompt,
    )
    is_same_call = has_same_prompt and a.record.steering == b.record.steering and not differences.settings
    differences = replace(differences, flip=await first_flip(a, b, is_same_call and same_weights))
    if not share_tokens(a.record, b.record):
        return differences

    overlay = rerooted(b.record, a.record)
    return replace(
        differences,
        lost_beam=await _first_lost_beam((a, b), (a.record, overlay)),
        dropped=(await _trace_missing(a, b), await _trace_missing(b, a)),
        overlay=overlay,
    )


def _differing_settings(a: Record, b: Record) -> frozenset[str]:
    names = {*a.settings, *b.settings} - {"fast"}
    return frozenset(name for name in names if a.settings.value(name) != b.settings.value(name))


def _compare_models(a: Branch, b: Branch) -> tuple[list[Difference], bool | None]:
    """List how two models of one name differ, and tell whether only their rounding does, if that can be told."""
    if a.lock is b.lock or a.record.execution.model != b.record.execution.model:
        return [], a.lock is b.lock  # only the branches of one search share a lock
    if a.description is None or b.description is None:
        if not (a.has_model and b.has_model and a.record.execution.function and b.record.execution.function):
            return [], None
        is_same = a.session.fingerprint.source is b.session.fingerprint.source
        return [] if is_same else [Difference("model", "function")], is_same
    has_checksums = a.description.has_checksums_like(b.description)
    found = [
        each
        for each in model_differences(b, a, reads_weights=not has_checksums)
        if each.part not in ("tokenizer", "version") and each.what not in ("dtype", "attention")
    ]
    return found, False if found else has_checksums or (can_run(a) and can_run(b)) or None


def first_missing(record: Record, other: Record) -> tuple[int, tuple[int, ...]] | None:
    """Give the rank and the tokens of the best text that the `other` search returns, and `record`'s does not."""
    own, others = (each.outputs()[: None if each.settings.is_ranked_list else 1] for each in (record, other))
    return next(((rank, tokens) for rank, tokens in enumerate(others, 1) if tokens not in own), None)


async def _trace_missing(branch: Branch, other: Branch) -> Trace | None:
    missing = first_missing(branch.record, other.record)
    return None if missing is None else await _trace(branch, missing[1])


async def _trace(branch: Branch, tokens: tuple[int, ...]) -> Trace:
    """Find what a search did with a text. The model runs only if the record lacks its rank, and only if it can."""
    recorded = recorded_trace(branch.record, tokens)
    if recorded.outcome != "pruned" or recorded.step is None or recorded.rank is not None:
        return recorded
    if not branch.has_model or max(tokens) >= branch.setup.vocab_size:
        return recorded
    try:
        scored = await score(branch, tokens[: recorded.step])
        if len(scored.sums) < recorded.step:
            return Trace(f"banned by {_BANNED_BY.get(scored.banned_by, scored.banned_by)}", recorded.step)
        return await measured_trace(branch, tokens, scored)
    except ModelChanged:  # this is normal when two adapters of one model are compared
        return recorded


def _survivors(record: Record, depth: int) -> np.ndarray:
    """Return the entries of the candidates of one length that were kept or that finished, best first."""
    entries = [step.entries[np.isin(step.entries["fate"], SURVIVING)] for step in record.steps_at(depth)]
    return best_first(np.concatenate([record.frontier(0).pool, *entries]))


async def _first_lost_beam(branches: tuple[Branch, Branch], records: tuple[Record, Record]) -> LostBeam | None:
    """Find the first step at which one search drops a beam that is among the best of the other.

    A wider search always keeps more beams, so only as many of its best count as the narrower search has. In
    `records`, equal texts must have equal keys.
    """
    width = min(record.settings.num_beams for record in records)
    depths = [max((step.depth for step in record.steps), default=0) for record in records]
    for depth in range(1, min(depths) + 1):
        kept = [_survivors(record, depth) for record in records]
        for side, other in ((0, 1), (1, 0)):
            best = kept[side][:width]
            lost = best[~np.isin(best["key"], kept[other]["key"])]
            if not len(lost):
                continue
            tokens = records[side].tree.tokens(int(lost["key"][0]))
            trace = await _trace(branches[other], tokens)
            margin = trace.margin
            if trace.step != depth and len(kept[other]):
                # The other search dropped this beam's parent earlier, when that was not yet among the best. So the
                # margin is how far the beam leads the last one that the other search has.
                margin = float(lost["score"][0] - kept[other]["score"][-1])
            return LostBeam(depth, side, tokens, None if margin is None else abs(margin))
    if depths[0] != depths[1]:
        return LostBeam(min(depths) + 1, side=depths.index(max(depths)))
    return None
