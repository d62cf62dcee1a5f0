"""A record's candidates as linked Python objects, with the label that each one has in the tree.

A record keeps its steps in arrays and its nodes in a hash map. Drawing walks from parents to children and back many
times, so the index links them once and saves a lookup in the map for every move.
"""

import itertools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from wcwidth import wcwidth

from beamviz.record.characters import Group, group_tokens, readable, stands_alone, unfinished_bytes
from beamviz.record.entries import BEST_FATES, SURVIVING, End, Fate
from beamviz.record.record import Record
from beamviz.record.vocabulary import Vocabulary
from beamviz.text.words import clip, decode_bytes, visible

END_MARK, JOIN_MARK, SPACE_MARK, INNER_MARK = "■", "…", "␣", "•"
_LONGEST_LABEL = 24  # monospace cells, for each token
# The fields of a step's entries. Those from depth to group are in the order of IndexedCandidate's fields.
_FIELDS = ["key", "depth", "score", "gain", "final", "fate", "end", "rank", "group", "rule", "priority"]


@dataclass(slots=True, eq=False)
class IndexedCandidate:
    """A candidate of one step, linked to its parent and children. The root stands for the prompt and has no parent.

    The fields from `depth` to `rule` are those of `beamviz.record.entries.ENTRY`.

    Attributes
    ----------
    step
        The number of the step that considered it, from 1.
    count
        How many samples drew it. It is zero unless the step counts samples.
    max_depth
        The length of the longest text that was kept at or below it.
    kept
        The children that survived their step.
    from_baseline
        Whether no step recorded it, because it comes from the beam search that an exact search started from.
    is_bound, sum_is_bound
        Whether `log_prob` is only an upper bound, because a server did not list the token; and whether `score` is,
        because that holds for any token of the text.
    """

    key: int
    parent: "IndexedCandidate | None" = None
    token: int = -1
    log_prob: float = 0.0
    step: int = 0
    depth: int = 0
    score: float = 0.0
    gain: float = 0.0
    final: float = 0.0
    fate: int = Fate.KEPT
    end: int = End.NONE
    rank: int = 0
    group: int = 0
    rule: str | None = None
    count: int = 0
    max_depth: int = 0
    kept: list["IndexedCandidate"] = field(default_factory=list)
    from_baseline: bool = False
    is_bound: bool = False
    sum_is_bound: bool = False
    # Caches that are filled on first use: the label in the tree, the tokens of the text's last character, the tooltip,
    # and the last bytes of the text.
    label: str = ""
    character: Group = ()
    hover: str = ""
    tail: bytes | None = None

    def path_to_root(self) -> Iterator["IndexedCandidate"]:
        """Yield this candidate and then its ancestors, leaving out the root."""
        candidate = self
        while candidate.parent is not None:
            yield candidate
            candidate = candidate.parent

    def last(self, count: int) -> list["IndexedCandidate"]:
        """The last `count` candidates of the path that ends in this one, in the order of the text."""
        return list(itertools.islice(self.path_to_root(), count))[::-1]

    def joint_log_prob(self, count: int) -> float:
        """The log-probability that the model gave to the last `count` tokens together."""
        return sum(candidate.log_prob for candidate in self.last(count))

    def tokens(self) -> tuple[int, ...]:
        """The generated token ids up to and including this candidate's."""
        return tuple(candidate.token for candidate in self.path_to_root())[::-1]

    def deepest_descendant(self, position: int) -> "IndexedCandidate":
        """The end of the longest kept text below this candidate, among the steps up to `position`."""
        candidate = self
        while kept := [child for child in candidate.kept if child.step <= position]:
            candidate = max(kept, key=lambda child: child.max_depth)
        return candidate


class NodeIndex:
    """All candidates of one record. Get it with `node_index_of`.

    Attributes
    ----------
    by_key
        The candidate of each node. If a node was a candidate more than once, it is the one with the best fate in the
        first step that has it.
    steps
        ``steps[n - 1]`` lists all candidates of step n.
    kept
        The candidates that survived their step, oldest first.
    best
        The highest sum of log-probabilities among the kept texts of each length.
    evicted_at
        By key, the step at which a better text pushed a finished one out of the results.
    """

    def __init__(self, record: Record) -> None:
        self._vocabulary, self._start = record.vocabulary, record.prompt.start
        # Whether the tokenizer puts a space before the first word of an output, as it does before the others.
        self._starts_with_space = record.vocabulary.trims or record.prompt.kind == "audio"
        self.root = IndexedCandidate(record.root, label="●", tail=b"")
        self.by_key = {record.root: self.root}
        self.steps: list[list[IndexedCandidate]] = []
        self.kept: list[IndexedCandidate] = []
        self.best: dict[int, float] = {0: 0.0}
        self.evicted_at: dict[int, int] = {}
        self.banned_by_forks: list[IndexedCandidate] = []

    def label(self, candidate: IndexedCandidate) -> str:
        """A candidate's own token as the tree shows it."""
        if not candidate.label:
            if candidate.end == End.EOS:
                candidate.label = END_MARK
            else:
                before = tuple(each.token for each in candidate.last(4)[:-1])
                candidate.label = self.label_after((candidate.token,), before)
        return candidate.label

    def character(self, candidate: IndexedCandidate) -> Group:
        """A candidate's token, after the earlier tokens of any character that it adds to."""
        if candidate.character:
            return candidate.character
        unknown = []
        for each in candidate.path_to_root():
            if not each.character and stands_alone(self._vocabulary, each.token):
                each.character = (each.token,)
            if each.character:
                break
            unknown.append(each)
        for each in reversed(unknown):
            assert each.parent is not None
            each.character = self.character_after(each.parent, each.token)
        return candidate.character

    def character_after(self, parent: IndexedCandidate, token: int) -> Group:
        """Like `character`, for any token after `parent`, even one that was never a candidate."""
        if parent.parent is None or stands_alone(self._vocabulary, token):
            return (token,)
        earlier = [self.character(parent)]
        previous = parent.last(len(earlier[0]))[0].parent
        if previous is not None and previous.parent is not None:
            earlier.insert(0, self.character(previous))
        return group_tokens(self._vocabulary, [token], earlier)[-1]

    def name(self, candidate: IndexedCandidate, length: int | None = None) -> str:
        """The text of the last `length` tokens up to a candidate, by default its character, as a sentence quotes it."""
        path = candidate.last(length or len(self.character(candidate)))
        if len(path) == 1:
            return self._vocabulary.label(candidate.token, self._start if candidate.depth == 1 else ())
        return visible(decode_bytes(b"".join(self._vocabulary.piece(each.token) for each in path)))

    def label_after(self, tokens: Group, before: tuple[int, ...]) -> str:
        """The tree's label for any tokens, even if they were never candidates, given the generated ones before them."""
        context = self._start[-3:] + before
        if not context or context[-1] in self._vocabulary.special:
            after_space = not self._starts_with_space
        else:
            after_space = self._vocabulary.piece(context[-1])[-1:].isspace()
        return clip(_as_text(self._vocabulary, tokens, context, after_space), _LONGEST_LABEL * len(tokens))

    def update(self, record: Record) -> None:
        """Add the steps that were recorded since the last call."""
        steps = record.steps[len(self.steps) :]
        if not steps:
            return
        entries = np.concatenate([step.entries for step in steps])
        nodes = record.tree[entries["key"]]
        columns = [nodes[name].tolist() for name in ("parent", "token", "log_prob")]
        rows = zip(*columns, *(entries[name].tolist() for name in _FIELDS), strict=True)
        for step in steps:
            candidates = []
            for _ in range(len(step.entries)):
                parent, token, log_prob, key, *fields, rule, priority = next(rows)
                candidate = IndexedCandidate(key, self.by_key[parent], token, log_prob, step.number, *fields)
                candidate.rule = step.rule_name(rule)
                if step.counted:
                    candidate.count = int(priority)
                candidates.append(candidate)
            if record.execution.is_served:
                _mark_bounds(record.branch_at(step.number), candidates)
            self._link(candidates)
            self.evicted_at |= dict.fromkeys(step.evicted, step.number)
        if not record.shape.by_depth:
            for entry in steps[-1].frontier.finished:
                self._add_missing_path(record, entry)
        for candidate in reversed(self.kept):  # children come before their parents
            if candidate.parent is not None and candidate.parent.max_depth < candidate.max_depth:
                candidate.parent.max_depth = candidate.max_depth

    def _add_missing_path(self, record: Record, entry: np.void) -> None:
        """Add the nodes of a result that no step kept.

        An exact search that uses up its node budget returns the result of the beam search that it started from, and the
        steps of that search are not on record.
        """
        tokens = record.tree.tokens(int(entry["key"]))
        parent = self.root
        for key, token in zip(record.tree.keys_along(record.root, tokens), tokens, strict=True):
            candidate = self.by_key.get(key)
            if candidate is None or candidate.fate not in SURVIVING:
                log_prob = float(record.tree[key]["log_prob"])
                candidate = IndexedCandidate(key, parent, token, log_prob, len(self.steps), from_baseline=True)
                candidate.depth = parent.depth + 1
                candidate.max_depth = len(tokens)
                candidate.score = parent.score + log_prob
                candidate.gain = log_prob
                if key == entry["key"]:
                    fields = entry[["score", "final", "end", "fate"]].item()
                    candidate.score, candidate.final, candidate.end, candidate.fate = fields
                self.by_key[key] = candidate
                parent.kept.append(candidate)
                self.kept.append(candidate)
                self.best.setdefault(candidate.depth, candidate.score)
            parent = candidate

    def _link(self, candidates: list[IndexedCandidate]) -> None:
        """Add the candidates of one step, and attach those that survived to their parents."""
        self.steps.append(candidates)
        for candidate in sorted(candidates, key=lambda candidate: BEST_FATES.index(candidate.fate)):
            if self.by_key.setdefault(candidate.key, candidate) is not candidate:
                continue
            if candidate.fate in SURVIVING and candidate.parent is not None:
                candidate.max_depth = candidate.depth
                candidate.parent.kept.append(candidate)
                self.kept.append(candidate)
                self.best[candidate.depth] = max(candidate.score, self.best.get(candidate.depth, candidate.score))
            elif candidate.fate == Fate.BANNED and candidate.rule == "ban":
                self.banned_by_forks.append(candidate)


_node_indexes: "weakref.WeakKeyDictionary[Record, NodeIndex]" = weakref.WeakKeyDictionary()


def node_index_of(record: Record) -> NodeIndex:
    """Return a record's index, brought up to date. It is cached and only grows, since recorded steps never change."""
    # The index is out of the cache during the update, so an interrupt cannot leave a half-written one there.
    node_index = _node_indexes.pop(record, None) or NodeIndex(record)
    node_index.update(record)
    _node_indexes[record] = node_index
    return node_index


def _mark_bounds(record: Record, candidates: list[IndexedCandidate]) -> None:
    """Set `is_bound` and `sum_is_bound` for the candidates of one step, which the branch with this `record` took."""
    for candidate in candidates:
        assert candidate.parent is not None
        candidate.is_bound = candidate.key in record.bounded
        candidate.sum_is_bound = candidate.is_bound or candidate.parent.sum_is_bound


def _as_text(vocabulary: Vocabulary, tokens: Group, context: tuple[int, ...], after_space: bool) -> str:
    """Write tokens so that a row of labels reads as text.

    A token that starts a word is shown without its leading space, and one that continues a word gets `JOIN_MARK`.
    `after_space` says that no leading space is expected here, so the token is shown as it is.
    """
    data = b"".join(map(vocabulary.piece, tokens))
    if len(tokens) == 1 and (tokens[0] not in vocabulary.pieces or not data):
        return vocabulary.label(tokens[0])
    if vocabulary.continues_character(tokens[0]):  # the prompt may end in the middle of a character
        data = unfinished_bytes(vocabulary, context) + data
    name = readable(data)
    word = name.removeprefix(" ")
    if word[:1].isalnum() and _has_spaces_between_words(word[0]) and not after_space:
        name = JOIN_MARK + name if word == name else word
    return visible(name.replace(" ", SPACE_MARK))


def _has_spaces_between_words(letter: str) -> bool:
    """Whether a letter's script puts spaces between words. Chinese, Japanese, Thai and its neighbours do not."""
    is_southeast_asian = "\u0e00" <= letter <= "\u109f" or "\u1780" <= letter <= "\u17ff"
    return wcwidth(letter) == 1 and not is_southeast_asian
