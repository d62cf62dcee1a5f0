"""Decides which nodes of a search are drawn, and gives each its style, badges and note.

A search can have far more nodes than fit on a screen. The results and the live beams come first; other branches are
folded into a count such as "+3" unless the view asks for them.
"""

import heapq
import math
from collections import Counter
from functools import cached_property

from beamviz.answers.explanation import Explanation
from beamviz.answers.odds import Odds
from beamviz.record.characters import Group, group_tokens
from beamviz.record.entries import SURVIVING, End, Fate
from beamviz.record.record import Record
from beamviz.render import style
from beamviz.render.node_index import END_MARK, IndexedCandidate, node_index_of
from beamviz.render.scene import Node, View
from beamviz.render.style import NodeStyle
from beamviz.text.numbers import written_scores

CLOSE_MARK, TURNING_MARK = "−", "◆"
_MOST_PRUNED, _MOST_BANNED = 8, 3  # of one step, in the tree; the ranking beside it lists them all
_LAST = math.inf


def ranked_keys(record: Record, position: int) -> tuple[list[int], list[int]]:
    """Return the keys of the results and the keys of the live beams after step `position`.

    Each list is free of duplicates and has the best text first. For samples, the most frequent text is first.
    """
    results = record.returned(position)["key"][: record.settings.returns].tolist()
    live = record.frontier(position).live["key"].tolist()
    if record.shape.samples:
        return [key for key, _ in Counter(results).most_common()], [key for key, _ in Counter(live).most_common()]
    return list(dict.fromkeys(results)), list(dict.fromkeys(live))


class VisibleNodes:
    """Collects the nodes to draw of one record, as of step `position`.

    It starts with the paths to the best `texts` results and live beams, or to all of them if `texts` is None. `nodes`
    holds what has been collected, by key. `texts` has the keys of all results and live beams, and `leader` the best.
    """

    def __init__(self, record: Record, position: int, texts: int | None) -> None:
        self.record = record
        self.position = position
        self.node_index = node_index_of(record)
        self.done = record.stop_reason(position) is not None
        self._results, live = ranked_keys(record, position)
        if self.done:
            self.texts = self._results or live
            drawn = self.texts[:texts]
            kept_name = "other samples" if record.shape.samples else "other results"
            self._kept_style = NodeStyle(kept_name, style.BLUE, style.KEPT.width)
        else:
            self.texts = live + self._results
            drawn = live[:texts] + self._results[:texts]
            self._kept_style = style.KEPT
        self._leader_style = style.leader_style(self._leader_name())
        self._group_styles: dict[int, NodeStyle] = {}
        self._ranks: dict[int, int] = {}
        for rank, key in enumerate(self.texts):
            self._ranks.setdefault(key, rank)

        root = self.node_index.root
        self.nodes = {root.key: Node(root.key, None, 0, root.label, self._leader_style, (0,), root)}
        self.leader = self.texts[0] if self.texts else root.key
        for key in drawn:
            self.add(self.node_index.by_key[key])

    def add(self, candidate: IndexedCandidate, rank: float = _LAST) -> None:
        """Draw a candidate and its ancestors.

        Ancestors that were not yet drawn take their style and their order from the candidate, so add the best texts
        first. `rank` orders a candidate that is neither a result nor a live beam.
        """
        path_style = style.DEAD
        if (text_rank := self._ranks.get(candidate.key)) is not None:
            rank = text_rank
            path_style = self._ranked_style(candidate, text_rank)
        while candidate.key not in self.nodes and (parent := candidate.parent) is not None:
            if candidate.fate in SURVIVING:
                node_style = path_style
            elif candidate.fate == Fate.BANNED:
                node_style = style.BANNED
            else:
                node_style = style.PRUNED
            order = (rank, -candidate.max_depth, -candidate.score)
            label = self.node_index.label(candidate)
            length = len(candidate.character or self.node_index.character(candidate))
            self.nodes[candidate.key] = Node(
                candidate.key, parent.key, candidate.depth, label, node_style, order, candidate, candidate.token, length
            )
            candidate = parent

    def unfold(self) -> None:
        """Draw every candidate that survived its step."""
        for key in self.texts:
            self.add(self.node_index.by_key[key])
        for candidate in self.node_index.kept:
            if candidate.step > self.position:
                break
            self.add(candidate)

    def add_longest_dead_branches(self, most: int) -> None:
        """Draw the few dropped branches that survived longest, so that a folded tree still shows where they ended."""
        child_counts = Counter(node.parent for node in self.nodes.values())
        first_split = min((node.depth for node in self.nodes.values() if child_counts[node.key] > 1), default=_LAST)
        # Leave out a branch that starts before the results split and ends after it: its row would be below them all.
        hidden = (
            child
            for node in self.nodes.values()
            for child in self._hidden(node)
            if not child.depth <= first_split < child.max_depth
        )
        for candidate in heapq.nlargest(most, hidden, key=lambda child: child.max_depth - child.depth):
            self.add(candidate.deepest_descendant(self.position))

    def add_turning_points(self, odds: Odds) -> None:
        """Draw each turning point, with the best text through it."""
        for point in odds.turning_points:
            candidate = self.node_index.by_key.get(point.key or 0)
            if candidate is not None and candidate.key not in self.nodes and candidate.step <= self.position:
                self.add(self._best_beneath(candidate) or candidate.deepest_descendant(self.position))

    def add_view(self, view: View, focus: int | None) -> None:
        """Draw what the view asks for and the losing candidates of step `focus`. Then annotate every node."""
        opened = self._open(view.opened)
        if view.wanted is not None:
            self._add_wanted(view.wanted)
        for candidate in self.losers(focus) + self.node_index.banned_by_forks[:_MOST_PRUNED]:
            if candidate.step <= self.position:
                self.add(self.node_index.by_key[candidate.key])
        if (selected := self.node_index.by_key.get(view.selected or 0)) and selected.step <= self.position:
            self.add(selected)
            for candidate in selected.path_to_root():
                self.nodes[candidate.key].highlight = self.nodes[candidate.key].highlight or style.SELECTED
            self.nodes[selected.key].outline = style.SELECTED
        opened |= self._open(view.opened)  # again, for the nodes on the paths that were just added
        self._mark_forced()
        result_ranks = {key: result_rank for result_rank, key in enumerate(self._results, 1)}
        for node in self.nodes.values():
            if node.candidate is not None:
                self._annotate(node, node.candidate, result_ranks.get(node.key), node.key in opened)
        if view.odds is not None:
            self._mark_outcomes(set(view.odds.passing))
            self._mark_turning_points(view.odds)

    def _leader_name(self) -> str:
        if self.done and self._results:
            return self.record.shape.winner
        return "commonest so far" if self.record.shape.samples else "best beam"

    def _ranked_style(self, candidate: IndexedCandidate, rank: int) -> NodeStyle:
        if not rank:
            return self._leader_style
        if self.record.settings.num_beam_groups > 1:
            return self._group_styles.setdefault(candidate.group, style.group_style(candidate.group))
        return self._kept_style

    def _hidden(self, node: Node) -> list[IndexedCandidate]:
        """The children of a node that survived their step but are not drawn."""
        kept = node.candidate.kept if node.candidate is not None else ()
        return [child for child in kept if child.key not in self.nodes and child.step <= self.position]

    def _open(self, keys: set[int]) -> set[int]:
        """Draw one text through each folded branch of these nodes. Return the keys of the nodes that had any."""
        opened = set()
        by_key = self.node_index.by_key
        candidates = [by_key[key] for key in keys if key in by_key]
        for candidate in sorted(candidates, key=lambda candidate: candidate.depth):
            if candidate.key not in self.nodes:
                continue
            for child in self._hidden(self.nodes[candidate.key]):
                opened.add(candidate.key)
                self.add(self._best_beneath(child) or child.deepest_descendant(self.position))
        return opened

    def _best_beneath(self, top: IndexedCandidate) -> IndexedCandidate | None:
        """The best result or live beam at or below a candidate, if there is one."""
        found = []
        stack = [top]
        while stack:
            candidate = stack.pop()
            if candidate.key in self._ranks:
                found.append(candidate)
            stack += [child for child in candidate.kept if child.step <= self.position]
        return min(found, key=lambda candidate: self._ranks[candidate.key], default=None)

    def losers(self, focus: int | None) -> list[IndexedCandidate]:
        """The first few pruned and banned candidates of step `focus`."""
        candidates = self.node_index.steps[focus - 1] if focus else []
        pruned = [each for each in candidates if each.fate not in SURVIVING and each.fate != Fate.BANNED]
        banned = [each for each in candidates if each.fate == Fate.BANNED and each.rule != "force"]
        return pruned[:_MOST_PRUNED] + banned[:_MOST_BANNED]

    def _add_wanted(self, wanted: Explanation) -> None:
        """Draw the text of a why-not question, including the part that the search never reached."""
        record = self.record
        parent = record.root
        rank = len(self.texts)
        groups: list[Group] = []
        for depth, key in enumerate(record.tree.keys_along(record.root, wanted.tokens), 1):
            token = wanted.tokens[depth - 1]
            groups = group_tokens(record.vocabulary, [token], groups[-2:])
            candidate = self.node_index.by_key.get(key)
            if candidate is not None and candidate.step <= self.position:
                self.add(candidate, rank)
            else:
                ends = depth == len(wanted.tokens) and token in record.vocabulary.special
                before = wanted.tokens[max(0, depth - 4) : depth - 1]
                label = END_MARK if ends else self.node_index.label_after((token,), before)
                self.nodes[key] = Node(key, parent, depth, label, style.WANTED, (rank,), None, token, len(groups[-1]))
            node = self.nodes[key]
            node.highlight = style.WANTED
            if node.style is style.PRUNED:
                node.style = style.WANTED
            if depth == wanted.step and wanted.outcome != "evicted":
                node.outline = style.WANTED
                node.badge = "✖"
            parent = key
        if wanted.tokens:
            self.nodes[parent].note = _wanted_note(wanted, record.shape.column)

    def _mark_outcomes(self, passing: set[int]) -> None:
        """Style each node by whether all, some or none of the samples through it end in a key in `passing`.

        Each result also says in a word whether it passes.
        """
        outcomes: dict[int, set[bool]] = {}
        results, _ = ranked_keys(self.record, len(self.record.steps))
        for key in results:
            if node := self.nodes.get(key):
                node.note = f"{node.note} {'pass' if key in passing else 'fail'}".lstrip()
            for candidate in self.node_index.by_key[key].path_to_root():
                outcomes.setdefault(candidate.key, set()).add(key in passing)
        for key, node in self.nodes.items():
            found = outcomes.get(key, set())
            if len(found) > 1:
                node.style = style.UNDECIDED
            elif found:
                node.style = style.PASSES if True in found else style.FAILS

    def _mark_turning_points(self, odds: Odds) -> None:
        for point in odds.turning_points:
            if node := self.nodes.get(point.key or 0):
                node.outline = node.outline or style.TURNING
                node.badge = TURNING_MARK + node.badge

    def _mark_forced(self) -> None:
        keys = self.record.tree.keys_along(self.record.root, self.record.steering.force)
        forced = [self.nodes[key] for key in keys if key in self.nodes]
        forced = [node for node in forced if self.record.steering.is_chosen(node.depth - 1)]
        for node in forced:
            node.highlight = style.FORCED
        if forced:
            forced[-1].badge += "forced"

    def _annotate(self, node: Node, candidate: IndexedCandidate, result_rank: int | None, is_open: bool) -> None:
        """Give a node its fold count, badges and note. `result_rank` counts from 1; it is None for a non-result."""
        if candidate.kept and (hidden := len(self._hidden(node))):
            node.fold = f"+{hidden}"
        elif is_open:
            node.fold = CLOSE_MARK
        if candidate.key in self.record.look_alikes:
            node.badge += "≈"
        parent = candidate.parent
        if candidate.count and parent is not None and candidate.count != parent.count and result_rank is None:
            node.badge += f"×{candidate.count}"
        if candidate.end or candidate.fate == Fate.BANNED:
            node.note = " · ".join(filter(None, [self._note(candidate, result_rank), node.note]))

    def _note(self, candidate: IndexedCandidate, result_rank: int | None) -> str:
        """The words after a candidate that ends a text or was banned."""
        if candidate.fate == Fate.BANNED:
            return "⊘ banned by you" if candidate.rule == "ban" else "⊘ banned"
        if result_rank is None:
            if candidate.fate == Fate.EVICTED or self.node_index.evicted_at.get(candidate.key, _LAST) <= self.position:
                return "✕ evicted"
            return "▽ too low to end" if candidate.fate == Fate.EOS_RANKED_LOW else ""
        words = ["✂"] if candidate.end == End.LENGTH else []
        if candidate.count != 1:  # samples that were drawn once all tie, so they get no rank
            words.append(f"#{result_rank}" if self.done else "✓")
        words.append(f"×{candidate.count}" if candidate.count else self._scores[candidate.key])
        if self.record.settings.num_beam_groups > 1:
            words.append(f"group {style.group_name(candidate.group)}")
        return " ".join(words)

    @cached_property
    def _scores(self) -> dict[int, str]:
        """The results' final scores. They are read from the pool of finished texts, since a fork may rescore them."""
        scores = dict(self.record.frontier(self.position).finished[["key", "final"]][::-1].tolist())
        written = written_scores(scores.values(), 2)
        return {key: written[score] for key, score in scores.items()}


def _wanted_note(wanted: Explanation, unit: str) -> str:
    if wanted.step is None:
        return "wanted"
    if wanted.verdict == "banned":
        verb = "banned"
    elif wanted.outcome == "evicted":
        verb = "evicted"
    else:
        verb = "fell"
    return f"wanted: {verb} at {unit} {wanted.step}"
