"""Independent samples: what `generate` runs for ``num_beams=1, do_sample=True, num_return_sequences=n``."""

import numpy as np
import torch
from torch import Tensor

from beamviz.record.entries import ENTRY, RULED_OUT, End, Fate, Frontier, best_first, distinct, is_real
from beamviz.record.record import TreeShape
from beamviz.strategies.protocol import Decision, Plan, Traits, Turn, draw, mark_ended
from beamviz.strategies.sparse import draw_rows


class Samples:
    """Draws `Plan.width` samples at once. Sample i always has row i of the frontier, and entry i of the pool.

    As in `generate`, a finished sample keeps its row and writes padding, so it goes on using up random numbers. Its row
    is a filler from then on. Samples that have written the same tokens are recorded as one candidate, and the
    `priority` of that entry is their number.
    """

    rules_on_logits = True

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        # A subclass may expect a row of scores for every sample, and `draw_rows` cannot draw as part of a larger batch.
        _, batch_size = plan.place_in_batch
        reads_places = type(self) is Samples and batch_size == 1
        self.traits = Traits(TreeShape(samples=True), judged=plan.width, reads_places=reads_places)

    def start(self, live: np.ndarray, finished: np.ndarray) -> Frontier:
        """Assign the samples to the live beams in turn, and start with an empty pool."""
        pool = np.zeros(self.plan.width, ENTRY)
        pool["score"] = pool["final"] = -np.inf
        return Frontier(live[np.arange(self.plan.width) % len(live)], pool)

    def select(self, turn: Turn) -> dict[str, Tensor]:
        """Sample one token for each row. A finished sample gets the padding token instead."""
        tokens = self._choose(turn)
        vocab = turn.scores.shape[1]
        if self.plan.eos and self.plan.pad in range(vocab):
            tokens = tokens.masked_fill(turn.sums <= RULED_OUT / 2, self.plan.pad or 0)
        rows = torch.arange(len(turn.sums), device=tokens.device)
        score_rows = rows if turn.places is None else turn.places
        return turn.pick(rows * vocab + tokens, turn.sums + turn.scores[score_rows, tokens])

    def settle(self, turn: Turn, entries: np.ndarray, picks: dict[str, np.ndarray]) -> Decision:
        """Move the samples that ended to the pool, and merge equal samples into one candidate with a count."""
        real = is_real(entries)
        ended = real & (entries["end"] > 0)
        entries["fate"] = Fate.KEPT
        mark_ended(entries, ended, ended)
        rows = entries.copy()
        rows["score"][ended] = -np.inf
        rows["end"] = End.NONE
        pool = turn.frontier.pool.copy()
        pool[ended] = entries[ended]

        samples = entries[real]
        keys, counts = np.unique(samples["key"], return_counts=True)
        by_fate = samples[np.argsort(samples["fate"], kind="stable")]  # a node is kept if any of its samples goes on
        nodes = best_first(distinct(by_fate))
        nodes["priority"] = counts[np.searchsorted(keys, nodes["key"])]
        nodes["rank"] = np.arange(1, len(nodes) + 1)
        stop = None if is_real(rows).any() else "Every sample has finished."
        # A server's samples may be cut off at different steps, if their tokens had to be guessed from their texts.
        if stop and (nodes["fate"] == Fate.CUT_OFF).any():
            stop = (
                f"The search reached the length limit, {self.plan.limit}, and cut off the samples that were still live."
            )
        return Decision(nodes, Frontier(rows, pool), stop, by_score=False)

    def _choose(self, turn: Turn) -> Tensor:
        """Return the ``[n]`` sampled tokens, one for each row."""
        if turn.drawn is not None:
            return turn.tensor(turn.drawn)
        if turn.places is not None:
            return draw_rows(turn.scores, turn.places, turn.generator)
        return draw(turn.scores, 1, turn.generator, self.plan.place_in_batch)[:, 0]
