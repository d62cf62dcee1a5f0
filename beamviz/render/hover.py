"""The tooltip of a node: what happened to the candidate, and the arithmetic behind that."""

import math
from dataclasses import dataclass

from beamviz.record.entries import End, Fate
from beamviz.record.record import Record
from beamviz.record.step import Step
from beamviz.render.node_index import IndexedCandidate, NodeIndex, node_index_of
from beamviz.render.scene import Scene, View
from beamviz.render.sentences.steps import CLOSE_CALL_WORDS, END_WORDS, FATE_WORDS, arithmetic
from beamviz.search.phrases import rule_words
from beamviz.text.numbers import bounded_probability
from beamviz.text.words import count, visible


@dataclass(frozen=True)
class CandidateFacts:
    """What a step did with a candidate, as one phrase per fact. A fact that does not apply is the empty string.

    The tooltip shows all of these, and the widget's panel for the selected node shows some of them.

    Attributes
    ----------
    probability
        The token's id, and the probability that the model gave it.
    rule_effect
        The log-probability after a rule changed it.
    running_sum
        The addition that gives the sum of log-probabilities of the text so far.
    fate
        Whether it was kept, pruned or banned, with its rank and its distance from the cut line.
    ending
        Why the text ends here, and its final score.
    """

    probability: str = ""
    rule_effect: str = ""
    running_sum: str = ""
    fate: str = ""
    ending: str = ""


def tooltips(record: Record, view: View, scene: Scene) -> dict[str, str]:
    """The tooltip of each drawn node, by its click target. In a comparison it has a part for each search."""
    if scene.overview is not None:
        return scene.overview.tips
    if view.rival is None:
        node_index = node_index_of(record)
        position = record.position if view.position is None else view.position
        tips = {
            f"node:{node.key}": tooltip(record, node_index, node.candidate, position, node.length)
            for node in scene.nodes.values()
            if node.candidate is not None
        }
        turning_points = [] if view.odds is None else view.odds.turning_points
        for point in turning_points:
            if point.key in scene.nodes:
                tips[f"node:{point.key}"] += (
                    f"\nturning point: takes the odds from {point.before:.0%} to {point.after:.0%}"
                )
        return tips
    parts: dict[int, list[str]] = {key: [] for key in scene.nodes}
    for name, side in (("A", record), ("B", view.rival.record)):
        node_index = node_index_of(side)
        for key in scene.nodes.keys() & node_index.by_key.keys():
            words = tooltip(side, node_index, node_index.by_key[key], len(side.steps), scene.nodes[key].length)
            parts[key].append(f"{name}: {words}")
    return {f"node:{key}": "\n".join(lines) for key, lines in parts.items()}


def tooltip(record: Record, node_index: NodeIndex, candidate: IndexedCandidate, position: int, length: int = 0) -> str:
    """Describe a candidate in lines of plain text, as of step `position`. The first line is its text.

    That text has its last `length` tokens, or by default those of its character. If they are several, each gets a line.
    """
    if candidate.parent is None:
        return f"the prompt\n{visible(record.prompt.text[-300:])}"
    if not candidate.hover:
        facts = candidate_facts(record, candidate)
        details = [facts.probability, facts.rule_effect, facts.running_sum, facts.fate, facts.ending]
        candidate.hover = "\n".join(filter(None, details))
    length = length or len(node_index.character(candidate))
    lines = [node_index.name(candidate, length)]
    own_facts = candidate.hover
    if length > 1:
        joint = candidate.joint_log_prob(length)
        is_bound = any(each.is_bound for each in candidate.last(length))
        chance = bounded_probability(joint) if is_bound else f"{math.exp(joint):.3g}"
        lines.append(f"{length} tokens, joint probability {chance}")
        label = record.vocabulary.label
        lines += [f"{label(each.token)}: {_probability(each)}" for each in candidate.last(length)[:-1]]
        own_facts = f"{label(candidate.token)}: {own_facts}"
    return "\n".join([*lines, own_facts, *later_remarks(record, node_index, candidate, position)])


def _probability(candidate: IndexedCandidate) -> str:
    if candidate.is_bound:
        bound = bounded_probability(candidate.log_prob)
        return f"id {candidate.token}, probability {bound}; the server does not list this token"
    return f"id {candidate.token}, probability {math.exp(candidate.log_prob):.3g}, log {candidate.log_prob:.3f}"


def candidate_facts(record: Record, candidate: IndexedCandidate) -> CandidateFacts:
    """Collect the facts about a candidate that were settled by its step and never change."""
    if candidate.from_baseline:
        return CandidateFacts(fate="written by the beam search that this search set out to beat")
    chance = _probability(candidate)
    if candidate.fate == Fate.BANNED:
        rule = rule_words(record, str(candidate.rule), candidate.tokens())
        return CandidateFacts(chance, fate=f"banned by {rule}")

    rule_effect = f"{candidate.rule} made that {candidate.gain:.3f}" if candidate.rule else ""
    before = round(candidate.score - candidate.gain, 3) + 0.0  # adding zero turns -0.0 into 0.0
    sign = "+" if candidate.gain > 0 else "-"
    at_most = "at most " if candidate.sum_is_bound else ""
    running_sum = f"sum: {at_most}{before:.3f} {sign} {abs(candidate.gain):.3f} = {candidate.score:.3f}"
    step = record.steps[candidate.step - 1]
    if step.counted:
        return CandidateFacts(chance, rule_effect, running_sum, f"drawn by {count(candidate.count, 'sample')}")

    ending = ""
    if candidate.end and candidate.fate != Fate.PRUNED:
        penalty = record.settings_at(candidate.step).length_penalty
        score = arithmetic(candidate.score, candidate.depth, penalty)
        ending = f"{END_WORDS[End(candidate.end)]}; score {at_most}{score}"
    return CandidateFacts(chance, rule_effect, running_sum, _rank_and_fate(step, candidate), ending)


def later_remarks(record: Record, node_index: NodeIndex, candidate: IndexedCandidate, position: int) -> list[str]:
    """List what was learned about a candidate after its step, as of step `position`. This cannot be cached."""
    remarks = []
    if node_index.evicted_at.get(candidate.key, math.inf) <= position:
        remarks.append("later evicted by a better text")
    if candidate.key in record.look_alikes:
        remarks.append("≈ in nearly the same state as a better beam")
    return remarks


def _rank_and_fate(step: Step, candidate: IndexedCandidate) -> str:
    words = f"rank {candidate.rank}, {FATE_WORDS[Fate(candidate.fate)]}"
    if step.cut is None or candidate.fate not in (Fate.KEPT, Fate.PRUNED):
        return words
    if (step.entries["fate"] == Fate.EVICTED).any() and not (step.entries["fate"] == Fate.KEPT).any():
        return words  # in such a last step, the line is drawn under the results, and not at `step.cut`
    gap = candidate.score - step.cut
    if gap:
        words += f": {abs(gap):.3f} {'above' if gap > 0 else 'below'} the cut"
    else:
        words += ": on the cut line"
    if step.close_call and step.margin is not None and abs(gap) <= step.margin:
        words += f", by {CLOSE_CALL_WORDS.get(step.close_call)}"
    return words
