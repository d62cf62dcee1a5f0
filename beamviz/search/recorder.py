"""Record one step: its candidates, what the rules did to them, and the score that a candidate needed to be kept.

Everything that a step records is copied from the device in a single transfer, because each transfer waits for the GPU.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from beamviz.processors.chain import ProcessedScores, ProcessorChain
from beamviz.record.entries import (
    ENTRY,
    RULED_OUT,
    TOP_LOGPROB,
    TOP_LOGPROBS_KEPT,
    Fate,
    Frontier,
    best_first,
    distinct,
    final_score,
    is_real,
    no_entries,
)
from beamviz.record.step import NO_STATE, Step
from beamviz.store.keys import child_keys
from beamviz.store.tree import PrefixTree
from beamviz.strategies import Decision, Picks, Plan, Traits, Turn
from beamviz.strategies.topk import top_tokens

#: How much a sum can change when its terms are added in another order, or are computed in another batch.
_SUMMATION_ERROR = 5e-5
_NUMPY_DTYPES = {torch.int64: np.int64, torch.float32: np.float32, torch.bool: np.bool_}


@dataclass(frozen=True)
class Selection:
    """The candidates that a strategy chose, copied to the host.

    Attributes
    ----------
    arrays
        Everything that `Strategy.select` returned, which is passed on to `Strategy.settle`.
    picks
        The items of `arrays` that beamviz reads.
    entries
        ``[candidates]``: an entry for each candidate. All have the fate ``PRUNED`` until the strategy settles them.
    log_probs
        ``[candidates]``: the model's log-probability of each candidate's token, before the rules.
    top_logprobs
        ``[rows, tokens]``: each row's likeliest tokens before the rules, followed by its likeliest after them. Filler
        rows are left out.
    """

    arrays: dict[str, np.ndarray]
    picks: Picks
    entries: np.ndarray
    log_probs: np.ndarray
    top_logprobs: np.ndarray

    @property
    def has_invalid_scores(self) -> bool:
        """Whether the scores after the rules hold NaN or +inf.

        A sample need not come from the row that holds them. But top-k ranks both above any number, so they are always
        among that row's top log-probabilities.
        """
        return not ((self.picks.score < np.inf).all() and (self.top_logprobs["after"] < np.inf).all())


class Recorder:
    """Adds nodes to the tree and makes `Step` objects."""

    def __init__(self, tree: PrefixTree, plan: Plan, chain: ProcessorChain, traits: Traits, dtype: str) -> None:
        self._tree = tree
        self._plan = plan
        self._chain = chain
        self._rule_names = (*chain.names, traits.rule)
        self._rows_are_samples = traits.shape.samples
        self._epsilon = torch.finfo(getattr(torch, dtype, torch.float16)).eps  # a server's dtype is unknown

    def observe(self, turn: Turn, processed: ProcessedScores, selected: dict[str, Tensor]) -> Selection:
        """Copy what `Strategy.select` returned to the host, together with everything else that the record needs."""
        rows, tokens = selected["row"], selected["token"]
        count = len(rows)
        likely = self._likeliest_tokens(processed)
        likely_rows = torch.arange(likely.numel(), device=likely.device) // likely.shape[1]
        trace = processed.trace(torch.cat([rows, likely_rows]), torch.cat([tokens, likely.view(-1)]))
        host = _to_host(selected | {"likely": likely, "trace": trace})

        # Row 0 of the trace has the scores before the rules, and row 1 those after them. Its first `count` columns
        # are the candidates, and the others are the likeliest tokens.
        # A rule such as remove_invalid_values lets a search go on where the model gave NaN, which no figure can draw.
        host["trace"][0] = np.fmax(host["trace"][0], -np.inf)
        picks = Picks.among(host)
        blame = self._chain.blame(host["trace"])
        keys = child_keys(turn.frontier.rows["key"][picks.row], picks.token)
        entries = self._entries(turn.depth, keys, picks, host["trace"][1, :count], blame[:count])
        top_logprobs = _top_logprobs(turn.frontier.rows["key"], host["likely"], host["trace"][:, count:], blame[count:])
        return Selection(host, picks, entries, host["trace"][0, :count], top_logprobs[self._rows_to_show(turn)])

    def top_logprobs(self, processed: ProcessedScores) -> np.ndarray:
        """Return the top log-probabilities of the first row, for a prefix that no step has extended."""
        likely = self._likeliest_tokens(processed)[:1]
        host = _to_host({"likely": likely, "trace": processed.trace(torch.zeros_like(likely[0]), likely[0])})
        return _top_logprobs(np.zeros(1, np.int64), host["likely"], host["trace"], self._chain.blame(host["trace"]))[0]

    def write(
        self, turn: Turn, selection: Selection, decision: Decision, stop: str | None, random_state: np.ndarray
    ) -> Step:
        """Add the step's candidates to the tree, and return the `Step`."""
        rows = turn.frontier.rows
        picks = selection.picks
        keys = selection.entries["key"]
        entries = decision.entries[is_real(decision.entries)]
        frontier = decision.frontier
        # A filler gets a node only if it is a row of the next step, because the model is then run on it.
        stored = is_real(selection.entries) | np.isin(keys, frontier.rows["key"][~is_real(frontier.rows)])
        parents = rows["key"][picks.row[stored]]
        self._tree.add_later(keys[stored], parents, picks.token[stored], turn.depth, selection.log_probs[stored])

        cut, margin = _cut_line(entries)
        if not decision.by_score:
            margin = None
        # Samples do not compete on score, so a banned token is shown only if it was a row's first choice.
        lowest = np.inf if self._rows_are_samples else float(picks.score.min())
        banned = self._banned_entries(turn, selection.top_logprobs, lowest)
        pooled = set(frontier.finished["key"].tolist())
        return Step(
            number=len(turn.steps) + 1,
            depth=turn.depth,
            cut=cut,
            margin=margin,
            close_call=self._close_call(cut, margin),
            evicted=tuple(key for key in turn.frontier.finished["key"].tolist() if key not in pooled),
            stop_reason=stop,
            entries=np.concatenate([entries, banned]) if len(banned) else entries,
            top_logprobs=selection.top_logprobs.ravel(),
            frontier=frontier,
            rules=self._rule_names,
            random_state=random_state,
            tree=self._tree,
            counted=self._rows_are_samples,
        )

    def write_empty(self, turn: Turn, stop: str) -> Step:
        """Return a last step that has no candidates. It drops the live beams and keeps the finished texts."""
        return Step(
            number=len(turn.steps) + 1,
            depth=turn.depth,
            cut=None,
            margin=None,
            close_call=None,
            evicted=(),
            stop_reason=stop,
            entries=no_entries(),
            top_logprobs=np.zeros(0, TOP_LOGPROB),
            frontier=Frontier(no_entries(), turn.frontier.pool),
            rules=self._rule_names,
            random_state=NO_STATE,
            tree=self._tree,
            counted=self._rows_are_samples,
        )

    def _rows_to_show(self, turn: Turn) -> np.ndarray:
        """Return the indices of the rows whose top log-probabilities are kept: no fillers, and equal samples once."""
        indices = np.flatnonzero(is_real(turn.frontier.rows))
        if self._rows_are_samples:
            _, first_occurrences = np.unique(turn.frontier.rows["key"][indices], return_index=True)
            return indices[np.sort(first_occurrences)]
        return indices

    def _likeliest_tokens(self, processed: ProcessedScores) -> Tensor:
        """Find each row's likeliest tokens before the rules and, if there are any rules, after them."""
        tables = (processed.raw, processed.scores) if self._chain.names else (processed.raw,)
        return processed.by_row(torch.cat([top_tokens(table, TOP_LOGPROBS_KEPT) for table in tables], 1))

    def _entries(self, depth: int, keys: np.ndarray, picks: Picks, gains: np.ndarray, blame: np.ndarray) -> np.ndarray:
        entries = np.zeros(len(keys), ENTRY)
        entries["key"] = keys
        entries["score"] = picks.score
        entries["end"] = picks.end
        entries["rule"] = blame
        entries["depth"] = depth
        entries["rank"] = np.arange(1, len(keys) + 1)
        entries["fate"] = Fate.PRUNED
        entries["gain"] = gains if picks.gain is None else picks.gain
        if picks.priority is not None:
            entries["priority"] = picks.priority
        if picks.penalised is not None:
            entries["rule"][picks.penalised > 0] = len(self._rule_names) - 1
        with np.errstate(over="ignore"):  # fillers may overflow to -inf
            entries["final"] = final_score(entries["score"], depth, self._plan.length_penalty)
        return entries

    def _banned_entries(self, turn: Turn, top_logprobs: np.ndarray, lowest: float) -> np.ndarray:
        """Make entries and tree nodes for the banned tokens that are worth showing.

        Those are the tokens that a rule removed although they were a beam's first choice, or would have scored above
        `lowest`, the score of the worst candidate.
        """
        if not self._chain.names:
            return no_entries()
        rows = turn.frontier.rows[self._rows_to_show(turn)]
        top = top_logprobs[:, : min(TOP_LOGPROBS_KEPT, turn.raw.shape[1])]
        score_if_allowed = rows["score"][:, None] + top["before"]
        notable = (score_if_allowed > lowest) | (np.arange(top.shape[1]) == 0)
        found = notable & (top["after"] <= RULED_OUT / 2) & (top["rule"] >= 0)
        if "force" in self._chain.names:  # it removes every token but one, which is not worth showing
            found &= top["rule"] != self._chain.names.index("force")
        if not found.any():
            return no_entries()
        chosen = np.argsort(-score_if_allowed[found], kind="stable")[: max(4, self._plan.width)]
        top = top[found][chosen]
        banned = np.zeros(len(top), ENTRY)
        banned["key"] = child_keys(top["parent"], top["token"].astype(np.int64))
        self._tree.add_later(banned["key"], top["parent"], top["token"], turn.depth, top["before"])
        banned["score"] = banned["gain"] = banned["final"] = -np.inf
        banned["depth"] = turn.depth
        banned["rule"] = top["rule"]
        banned["fate"] = Fate.BANNED
        return distinct(banned)

    def _close_call(self, cut: float | None, margin: float | None) -> str | None:
        """Return ``tie`` or ``rounding`` if the margin is so small that another run could keep other beams."""
        if cut is None or margin is None:
            return None
        # Logits of about 8 are rounded in the model's dtype, and the sums in float32.
        rounding = max(8 * self._epsilon, _SUMMATION_ERROR) + abs(cut) * float(np.finfo(np.float32).eps)
        if margin == 0:
            return "tie"
        return "rounding" if margin < rounding else None


def _top_logprobs(parents: np.ndarray, tokens: np.ndarray, trace: np.ndarray, blame: np.ndarray) -> np.ndarray:
    """Build `TOP_LOGPROB` records for the ``[rows, k]`` `tokens` that may follow the nodes `parents`."""
    top_logprobs = np.zeros(tokens.shape, TOP_LOGPROB)
    top_logprobs["parent"] = parents[:, None]
    top_logprobs["token"] = tokens
    for name, values in (("before", trace[0]), ("after", trace[1]), ("rule", blame)):
        top_logprobs[name] = values.reshape(tokens.shape)
    return top_logprobs


def _cut_line(entries: np.ndarray) -> tuple[float | None, float | None]:
    """Return the score of the last beam kept, and how far below it the best pruned candidate lies."""
    fates = entries["fate"]
    survivors = entries[fates == Fate.KEPT]
    if not len(survivors):  # a last step keeps no beam, so use the candidates that were allowed to finish
        survivors = entries[(fates != Fate.PRUNED) & (fates != Fate.EOS_RANKED_LOW)]
    if not len(survivors):
        return None, None
    cut = float(survivors["score"].min())
    pruned = best_first(entries[fates == Fate.PRUNED])
    if not len(pruned):
        return cut, None
    return cut, cut - float(pruned["score"][0])


def _to_host(tensors: dict[str, Tensor]) -> dict[str, np.ndarray]:
    """Copy int64, float32 and bool tensors to the host in a single transfer."""
    packed = torch.cat([tensor.contiguous().view(-1).view(torch.uint8) for tensor in tensors.values()]).cpu().numpy()
    arrays: dict[str, np.ndarray] = {}
    offset = 0
    for name, tensor in tensors.items():
        arrays[name] = packed[offset : offset + tensor.nbytes].view(_NUMPY_DTYPES[tensor.dtype]).reshape(tensor.shape)
        offset += tensor.nbytes
    return arrays
