"""Beam search that follows a captured call.

It keeps every text that the call returned in the beam, and reports a `Departure` wherever the scores alone would have
dropped one. See `beamviz.strategies.following` for why the two can differ.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from beamviz.record.entries import End, Fate, Frontier, best_first, distinct, is_real
from beamviz.strategies.beam import BeamSearch
from beamviz.strategies.following import Target, lift_bans, target_end
from beamviz.strategies.protocol import Decision, Departure, DepartureKind, Plan, Traits, Turn, padded


class FollowedBeams(BeamSearch):
    """A `BeamSearch` that never drops a prefix of its `targets`, the sequences that the call returned.

    As long as the scores keep those prefixes anyway, it does exactly what `BeamSearch` does. Otherwise a followed text
    replaces the worst beam, or the worst text in the pool.

    The next token of each target is picked after the usual candidates. When a followed text finishes, its `priority`
    records its position in the call's output: the text that the call returned first has the highest priority.
    """

    def __init__(self, plan: Plan, targets: Sequence[Target]) -> None:
        super().__init__(plan)
        # `generate` returns copies when it has too few texts, so drop the repeats.
        self._targets = list(dict.fromkeys(map(tuple, targets)))
        # This is the token that beam search in `generate` pads its output with.
        self._padding = (plan.pad or plan.eos[0]) if plan.eos else -1
        self.traits = Traits(judged=plan.per_beam * plan.width)

    def select(self, turn: Turn) -> dict[str, Tensor]:
        """Select as `BeamSearch` does, and then append the followed candidates, which take no part in its top-k."""
        picks = super().select(replace(turn, exact_ties=True))
        for name in ("row", "token", "score", "end"):
            picks[name] = torch.cat([picks[name], picks.pop(f"followed_{name}")])
        return picks

    def settle(self, turn: Turn, entries: np.ndarray, picks: dict[str, np.ndarray]) -> Decision:
        """Settle the usual candidates as `BeamSearch` does, and then put back any followed text that it dropped."""
        open_targets = self._open_targets(turn)
        count = len(entries) - len(open_targets)
        usual, followed = entries[:count], entries[count:]
        decision = super().settle(turn, usual.copy(), picks)
        followed["gain"] = picks["followed_gain"]
        departures = []
        for index, (target_index, _) in enumerate(open_targets):
            entry = followed[index]  # a view, so the assignments below change `followed`
            target = self._targets[target_index]
            token = target[turn.depth - 1]
            same_node = usual[(usual["key"] == entry["key"]) & is_real(usual)]
            if len(same_node):
                entry["end"] = same_node["end"][0]
                entry["rank"] = same_node["rank"][0]
            entry["end"], end_departure = target_end(target, turn.depth, entry["end"], self._padding)
            entry["priority"] = len(self._targets) - target_index if entry["end"] else 0
            survivors = decision.frontier.finished if entry["end"] else decision.frontier.live
            if picks["banned"][index]:
                departures.append(Departure(DepartureKind.BANNED, token))
            elif end_departure:
                departures.append(end_departure)
            elif entry["key"] not in survivors["key"]:
                departures.append(Departure(DepartureKind.TOKEN, token, self._shortfall(decision, entry)))
        return self._keep_followed(turn, decision, distinct(followed), departures)

    def _candidates(self, turn: Turn, count: int) -> dict[str, Tensor]:
        """Return the usual candidates, and the followed ones under names that start with ``followed_``."""
        # Stopping criteria may have state, so they must run once per step. The base class gets a stand-in for them,
        # and the real ones are called below on both kinds of candidate together.
        picks = super()._candidates(replace(turn, ends=lambda rows, _: rows), count)
        pairs = [(row, self._targets[target_index][turn.depth - 1]) for target_index, row in self._open_targets(turn)]
        rows, tokens = turn.tensor(np.array(pairs, np.int64).reshape(-1, 2)).T
        without_bans, banned = lift_bans(turn, rows, tokens)
        gains = without_bans.scores[rows, tokens]
        ends = turn.ends(torch.cat([picks["row"], rows]), torch.cat([picks["token"], tokens]))
        return picks | {
            "end": ends[:count],
            "followed_row": rows,
            "followed_token": tokens,
            "followed_score": turn.sums[rows] + gains,
            "followed_end": ends[count:],
            "followed_gain": gains,
            "banned": banned,
        }

    def _open_targets(self, turn: Turn) -> list[tuple[int, int]]:
        """List the targets that are still being written, each as its index and the row that holds its prefix."""
        # In reverse, so that the first row wins if several hold the same prefix.
        real_rows = np.flatnonzero(is_real(turn.frontier.rows))[::-1]
        row_of_prefix = {tuple(turn.tokens[row].tolist()): int(row) for row in real_rows}
        open_targets = []
        for target_index, target in enumerate(self._targets):
            prefix = target[: turn.depth - 1]
            if len(target) >= turn.depth and prefix in row_of_prefix:
                open_targets.append((target_index, row_of_prefix[prefix]))
        return open_targets

    def _shortfall(self, decision: Decision, entry: np.void) -> float | None:
        """Return how far a dropped candidate scored below the worst one that it competed with and that survived."""
        if self.plan.do_sample:
            return None
        if entry["end"] and entry["rank"] <= self.plan.width:
            return float(decision.frontier.pool["final"].min() - entry["final"])
        survivors = decision.entries[: self.plan.width] if entry["end"] else decision.frontier.live
        return float(survivors["score"].min() - entry["score"]) if len(survivors) else None

    def _keep_followed(
        self, turn: Turn, decision: Decision, followed: np.ndarray, departures: list[Departure]
    ) -> Decision:
        """Change the `decision` of plain beam search so that it keeps every followed text and stops where the call did.

        `followed` has this step's followed entries. `departures` has those found so far, and more are added to it.
        """
        old_pool = turn.frontier.pool
        ended_earlier = old_pool[old_pool["priority"] > 0]
        ended = np.concatenate([ended_earlier, followed[followed["end"] > 0]])
        live = followed[followed["end"] == End.NONE]

        rows = decision.frontier.rows
        pool = decision.frontier.pool.copy()
        is_evicted = ~np.isin(ended_earlier["key"], pool["key"][is_real(pool)])
        for entry in ended_earlier[is_evicted]:
            departures.append(self._ranking_departure(entry, pool["final"].min()))

        entries, stop = decision.entries, decision.stop_reason
        if departures:
            # The followed texts go first, so that cutting to the width drops the worst of the others.
            width = self.plan.width
            other_rows = rows[~np.isin(rows["key"], followed["key"]) | ~is_real(rows)]
            new_rows = best_first(np.concatenate([live, other_rows])[:width])
            if len(new_rows):
                rows = padded(new_rows, width)
            other_texts = pool[~np.isin(pool["key"], [*ended["key"], *live["key"]]) | ~is_real(pool)]
            fillers = old_pool[~is_real(old_pool)]
            pool = best_first(np.concatenate([ended, other_texts, fillers])[:width], "final")
            entries = _with_fates(entries, followed, Frontier(rows, pool))
            stop = self._stop_reason(Frontier(rows, pool), turn.depth)
        for entry in ended:
            pool["priority"][(pool["key"] == entry["key"]) & is_real(pool)] = entry["priority"]
        frontier = Frontier(rows, pool)

        if stop and len(live):
            first_target = self._targets[0]
            token = first_target[min(turn.depth, len(first_target)) - 1]
            departures.append(Departure(DepartureKind.GOES_ON, token))
            stop = None
        is_last_token = turn.depth >= max(map(len, self._targets))
        if not stop and is_last_token and any(departure.cause == DepartureKind.ENDS_HERE for departure in departures):
            stop = "The call ended here."
        if stop or not len(frontier.live):
            # The search is over, so compare the order of the scores with the order that the call returned.
            for by_score, returned in zip(frontier.finished, best_first(ended, "priority"), strict=False):
                if by_score["key"] != returned["key"] and by_score["final"] != returned["final"]:
                    departures.append(self._ranking_departure(returned, by_score["final"]))
        if departures:
            return Decision(entries, frontier, stop, by_score=False, departure=departures[0])
        return Decision(entries, frontier, stop, decision.by_score)

    def _ranking_departure(self, entry: np.void, rival: float) -> Departure:
        """The departure for a finished followed text that lost its position to a text with the final score `rival`."""
        target = self._targets[len(self._targets) - int(entry["priority"])]
        return Departure(DepartureKind.RANKING, target[entry["depth"] - 1], float(rival - entry["final"]))


def _with_fates(entries: np.ndarray, followed: np.ndarray, frontier: Frontier) -> np.ndarray:
    """Merge the candidates with the followed entries, rank them again, and set their fates to agree with `frontier`."""
    entries = entries[~np.isin(entries["key"], followed["key"])]
    entries["fate"][entries["fate"] == Fate.KEPT] = Fate.PRUNED
    entries["fate"][np.isin(entries["fate"], (Fate.FINISHED, Fate.CUT_OFF))] = Fate.EVICTED
    entries = best_first(np.concatenate([entries, followed]))
    entries["rank"] = np.arange(1, len(entries) + 1)
    entries["fate"][np.isin(entries["key"], frontier.live["key"])] = Fate.KEPT
    pooled = np.isin(entries["key"], frontier.finished["key"])
    entries["fate"][pooled] = np.where(entries["end"] == End.LENGTH, Fate.CUT_OFF, Fate.FINISHED)[pooled]
    return entries
