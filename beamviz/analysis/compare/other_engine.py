"""Follow a text that another inference engine wrote through a search, and find the step at which the two differ."""

from dataclasses import dataclass

from beamviz.analysis.tracing import Trace, measured_trace
from beamviz.analysis.wanted import read_wanted
from beamviz.search import Branch, ScoredText, run, score
from beamviz.search.scoring import teacher_force_rules

#: The largest margin that counts as a near tie. Engines mostly run in bfloat16, where each of two logits near 20 can
#: be off by an eighth.
NEAR_TIE = 0.25


@dataclass(frozen=True)
class TextTrace(Trace):
    """The `Trace` of another engine's text, which has these `tokens`.

    Attributes
    ----------
    outcome
        ``returned``; ``stops_early``, if the text is only the start of the result; ``goes_on``, if the result is only
        its start; ``pruned``; ``ruled_out``; or ``outscored``, if it is never pruned and another text wins.
    rule
        For a text that is ruled out: the rule that removed its token, or None if the model gives it no chance.
    far_behind
        For a pruned text: how many of its later tokens lose to the best token by more than a near tie.
    """

    tokens: tuple[int, ...] = ()
    rule: str | None = None
    far_behind: int = 0

    @property
    def near_tie(self) -> bool:
        return self.margin is not None and self.margin <= NEAR_TIE and not self.far_behind


def compare_with_text(branch: Branch, text: str | list[int]) -> TextTrace:
    """Finish a search that does not sample, and follow another engine's text or token ids through it."""
    if branch.run_to_end().record.settings.do_sample:
        raise ValueError("Two engines draw other random numbers, so compare with do_sample=False, or ask why_not.")
    return run(_trace_text(branch, text))


async def _trace_text(branch: Branch, text: str | list[int]) -> TextTrace:
    tokens = (await read_wanted(branch, text, whole=False)).tokens
    best = branch.record.winner

    if best[: len(tokens)] == tokens[: len(best)]:
        if len(tokens) > len(best):
            return TextTrace("goes_on", tokens=tokens, step=len(best) + 1)
        if any(token not in branch.plan.eos for token in best[len(tokens) :]):
            return TextTrace("stops_early", tokens=tokens)
        return TextTrace("returned", tokens=tokens)

    tokens = tokens[: branch.plan.max_steps]
    scored = await score(branch, tokens)
    allowed = tokens[: len(scored.sums)]
    if allowed:
        trace = await measured_trace(branch, allowed, scored)
        if trace.step is not None and trace.margin is not None:
            far_behind = _far_behind(branch, tokens, scored, trace.step)
            return TextTrace("pruned", trace.step, trace.rank, trace.margin, tokens, far_behind=far_behind)
    if len(allowed) < len(tokens):
        return TextTrace("ruled_out", tokens=tokens, step=len(allowed) + 1, rule=scored.banned_by)
    return TextTrace("outscored", tokens=tokens)


def _far_behind(branch: Branch, tokens: tuple[int, ...], scored: ScoredText, first: int) -> int:
    """Count the tokens from index `first` on that greedy decoding would not take even with other rounding.

    Damaged weights often first show at a near tie too, so only the rest of the text tells them from rounding.
    """
    if not branch.record.settings.is_greedy:
        return 0
    # A rule that keeps state may fail if it is led past a token that it removed.
    followed = tokens[: len(scored.log_probs)]
    steps = zip(followed, teacher_force_rules(branch, followed, scored.logits), strict=True)
    margins = [float(scores.scores[0].max() - scores.scores[0, token]) for token, (_, scores, _) in steps]
    return sum(margin > NEAR_TIE for margin in margins[first:])
