"""One step of a search, and the plain objects that users read from it."""

from dataclasses import dataclass, field

import numpy as np

from beamviz.record.entries import NO_RULE, Fate, Frontier
from beamviz.store.tree import PrefixTree

#: The `Step.random_state` of a search that does not sample.
NO_STATE = np.zeros(0, np.uint8)


@dataclass(frozen=True)
class Candidate:
    """A beam extended by one token.

    Attributes
    ----------
    key, parent
        The keys of its node and of the node that it extends. Look them up in ``search.nodes``.
    token
        The token id.
    log_prob
        The log-probability that the model gave the token, before any rule.
    score
        The sum of the log-probabilities of all its generated tokens, after the rules.
    rank
        Its rank in the step, counted from 1, or None if it was banned. Diverse search ranks each group separately.
    fate
        ``kept``, ``pruned``, ``finished``, ``eos_ranked_low``, ``evicted``, ``cut_off`` or ``banned``.
    rule
        The setting that banned the token or changed its score most, if any.
    group
        Its group in diverse search, counted from 0.
    count
        How many of the independent samples wrote this text. It is 1 in any other kind of search.
    """

    key: int
    token: int
    log_prob: float
    score: float
    rank: int | None
    fate: str
    rule: str | None
    parent: int
    group: int
    count: int = 1


@dataclass(frozen=True)
class Hypothesis:
    """A live beam or a finished text.

    Attributes
    ----------
    key
        The key of its last node. Look it up in ``search.nodes``.
    tokens
        The generated ids, with EOS and without padding.
    text
        Their text, without special tokens and, if a server wrote it, without a stop string.
    log_prob
        The sum of the tokens' scores after the rules.
    score
        ``log_prob / len(tokens) ** length_penalty``, as in ``sequences_scores``.
    finish_reason
        ``eos``, ``stop_string``, ``stopping_criteria`` or ``length``; None while it is live. A filler row that a
        captured call returned has ``filler``.
    group
        Its group in diverse search, counted from 0.
    count
        How many of the independent samples wrote this text. It is 1 in any other kind of search.
    """

    key: int
    tokens: tuple[int, ...]
    text: str
    log_prob: float
    score: float
    finish_reason: str | None
    group: int = 0
    count: int = 1


@dataclass(frozen=True)
class NextToken:
    """A possible next token.

    `before` and `after` are its log-probabilities before and after the rules. `rule` names the one that changed it.
    """

    token: int
    text: str
    before: float
    after: float
    rule: str | None


@dataclass(frozen=True, eq=False)
class Step:
    """What one step of a search decided. A step never changes, so forks share it with their parent.

    Most users need only the attributes up to `stop_reason`, and the `candidates` and `banned` properties. The later
    attributes hold the same information in the compact form that is described in `beamviz.record.entries`.

    Attributes
    ----------
    number
        The position of the step in its search, counted from 1.
    depth
        The number of generated tokens in each candidate. It differs from `number` only in exact search.
    cut
        The score of the last beam that was kept, which figures draw as the cut line. None if there is no such beam.
    margin
        How far the best pruned candidate scored below `cut`. None if candidates were not kept by score alone.
    close_call
        ``tie`` if the margin is zero, ``rounding`` if it is within the rounding error of the model's dtype, and
        otherwise None.
    evicted
        The keys of the texts that finished earlier and that this step pushed out of the pool.
    stop_reason
        A sentence that says why the search ended at this step, or None if it went on.
    entries
        An array of `ENTRY`, with one for each candidate, banned ones included.
    top_logprobs
        An array of `TOP_LOGPROB`, with the likeliest next tokens of each beam that the step extended.
    frontier
        The beams and finished texts after the step.
    rules
        The names that the `rule` fields of `entries` and `top_logprobs` index.
    random_state
        The state of the search's random number generator after the step, as bytes. Empty if it does not sample.
    tree
        The tree that holds the token and the parent for each key.
    counted
        Whether the `priority` of an entry is the number of independent samples that wrote it.
    """

    number: int
    depth: int
    cut: float | None
    margin: float | None
    close_call: str | None
    evicted: tuple[int, ...]
    stop_reason: str | None
    entries: np.ndarray = field(repr=False)
    top_logprobs: np.ndarray = field(repr=False)
    frontier: Frontier = field(repr=False)
    rules: tuple[str, ...] = field(repr=False)
    random_state: np.ndarray = field(repr=False)
    tree: PrefixTree = field(repr=False)
    counted: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        for array in (self.entries, self.top_logprobs, self.frontier.rows, self.frontier.pool, self.random_state):
            array.flags.writeable = False

    @property
    def candidates(self) -> list[Candidate]:
        """The continuations that competed, by rank."""
        return self._as_candidates(self.entries[self.entries["fate"] != Fate.BANNED])

    @property
    def banned(self) -> list[Candidate]:
        """The continuations that would have competed if a rule had not removed them."""
        return self._as_candidates(self.entries[self.entries["fate"] == Fate.BANNED])

    def rule_name(self, index: int) -> str | None:
        """Return the name of the rule for the `rule` field of an entry, or None if no rule applied."""
        return None if index == NO_RULE else self.rules[index]

    def _as_candidates(self, entries: np.ndarray) -> list[Candidate]:
        nodes = self.tree[entries["key"]]
        tokens = nodes["token"].tolist()
        log_probs = nodes["log_prob"].tolist()
        parents = nodes["parent"].tolist()
        counts = entries["priority"].astype(int).tolist() if self.counted else [1] * len(entries)
        fields = entries[["key", "score", "rank", "fate", "rule", "group"]].tolist()
        return [
            Candidate(
                key=key,
                token=tokens[index],
                log_prob=log_probs[index],
                score=score,
                rank=rank or None,
                fate=Fate(fate).name.lower(),
                rule=self.rule_name(rule),
                parent=parents[index],
                group=group,
                count=counts[index],
            )
            for index, (key, score, rank, fate, rule, group) in enumerate(fields)
        ]
