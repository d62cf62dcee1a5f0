"""Compute one step: run the model, let the strategy choose, and write down what happened."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from beamviz.models.compat import SORTS_DRAWS
from beamviz.models.rules import Rules, Scored
from beamviz.models.runner import Request
from beamviz.models.session import Session
from beamviz.record.entries import (
    ENTRY,
    OUTLOOK,
    RULED_OUT,
    Fate,
    Frontier,
    best_first,
    final_score,
    is_real,
    no_entries,
)
from beamviz.record.record import Record
from beamviz.record.step import Step
from beamviz.search.trail import Trail
from beamviz.search.transfer import to_host
from beamviz.store.keys import child_keys
from beamviz.strategies import Outcome, Picks, Plan, Turn
from beamviz.strategies.choice import choose, traits_of
from beamviz.strategies.topk import top_tokens

OUTLOOK_SIZE = 6
_NO_STATE = np.zeros(0, np.uint8)


class Stepper:
    """The model, rules and strategy of one search. It adds nodes to the tree but leaves the steps to its caller."""

    def __init__(self, session: Session, record: Record) -> None:
        prepared, settings = session.prepared, record.settings
        self.session, self._record = session, record
        self.plan = Plan(
            width=settings.num_beams,
            max_steps=prepared.max_steps,
            limit=f"{settings.limit}={settings.value(settings.limit)}",
            length_penalty=settings.length_penalty,
            early_stopping=settings.early_stopping,
            do_sample=settings.do_sample,
            eos=prepared.eos,
            pad=prepared.pad,
            prompt=prepared.prompt.start,
            sorts_draws=SORTS_DRAWS,
        )
        self.strategy = choose(settings, self.plan, record.vocabulary)
        self.traits = traits_of(self.strategy)
        self.rules = Rules(
            prepared.processors,
            record.steering,
            len(prepared.prompt.start),
            on_logits=self.strategy.rules_on_logits,
            may_be_empty=session.subject.is_function,
        )
        self._rule_names = (*self.rules.names, self.traits.rule)
        self._epsilon = torch.finfo(getattr(torch, session.execution.dtype)).eps
        self._generator = torch.Generator(session.device)
        self._trail = Trail(record.tree)

    @torch.no_grad()
    def score(self, rows: np.ndarray) -> tuple[Tensor, np.ndarray, Scored]:
        """The ids, the generated tokens and the next-token scores of a frontier's rows."""
        paths, tokens = self._trail.follow(rows["key"])
        ids = self.session.ids(tokens)
        return ids, tokens, self.rules.apply(ids, self.session.runner.run(Request(ids, paths)))

    @torch.no_grad()
    def step(self, frontier: Frontier, steps: Sequence[Step], random_state: np.ndarray, baseline: np.ndarray) -> Step:
        """The step that follows `steps`."""
        ids, tokens, scored = self.score(frontier.rows)
        turn = Turn(
            frontier=frontier,
            steps=steps,
            depth=tokens.shape[1] + 1,
            tokens=tokens,
            raw=scored.raw,
            scores=scored.scores,
            sums=torch.tensor(frontier.rows["score"].copy(), device=ids.device),
            ends=lambda rows, new: self.session.prepared.ends(torch.cat([ids[rows], new[:, None]], 1)),
            rescore=lambda start: self.rules.apply_to(ids, start, scored.raw).scores,
            generator=self._seeded(random_state, len(steps)),
            baseline=baseline,
        )
        host = self._select(turn, scored)
        if Picks.among(host).tied:
            host = self._select(replace(turn, exact_ties=True), scored)
        if np.isnan(host["score"]).any() or (host["score"] == np.inf).any():
            raise ValueError(
                f"The scores at step {len(steps) + 1} hold NaN or +inf. Check the model's weights and dtype and your "
                "logits processors, or pass remove_invalid_values=True."
            )
        blame = self.rules.blame(host["trace"])
        entries = self._entries(turn, host, blame)
        outcome = self.strategy.settle(turn, entries.copy(), host)
        return self._write(turn, scored, host, blame, outcome)

    @torch.no_grad()
    def score_alone(self, ids: Tensor, logits: Tensor) -> Scored:
        """Apply the rules to one prefix, copied to a row per beam because some processors insist on that."""
        rows = self.plan.width if self.rules.names else 1
        return self.rules.apply(ids.repeat(rows, 1), logits.repeat(rows, 1))

    def outlook_after(self, tokens: Sequence[int]) -> np.ndarray:
        """The outlook of a prefix that the search did not extend."""
        scored = self.score_alone(self.session.ids([tokens]), self.session.logits_along(tokens, 1))
        likely = self._likely(scored)[:1]
        host = to_host({"likely": likely, "trace": scored.trace(torch.zeros_like(likely[0]), likely[0])})
        return _outlook(np.zeros(1, np.int64), host["likely"], host["trace"], self.rules.blame(host["trace"]))[0]

    def _likely(self, scored: Scored) -> Tensor:
        """``[rows, shown]``: the best tokens before the rules, then the best after them."""
        tables = (scored.raw, scored.scores) if self.rules.names else (scored.raw,)
        return torch.cat([top_tokens(table, OUTLOOK_SIZE) for table in tables], 1)

    def _seeded(self, state: np.ndarray, taken: int) -> torch.Generator:
        if (seed := self._record.settings.seed) is not None:
            if len(state) == len(self._generator.get_state()):
                self._generator.set_state(torch.tensor(state, device="cpu"))
            else:  # the start, or a search that was saved on another kind of device
                self._generator.manual_seed((seed + taken) % 2**63)
        return self._generator

    def _select(self, turn: Turn, scored: Scored) -> dict[str, np.ndarray]:
        picks = self.strategy.select(turn)
        return to_host(picks | self._observe(turn, scored, picks))

    def _observe(self, turn: Turn, scored: Scored, picks: dict[str, Tensor]) -> dict[str, Tensor]:
        """The candidates' keys, each row's likeliest tokens, and what every rule did to all of them."""
        likely = self._likely(scored)
        owners = torch.arange(likely.numel(), device=likely.device) // likely.shape[1]
        return {
            "key": child_keys(turn.tensor(turn.frontier.rows["key"])[picks["row"]], picks["token"]),
            "likely": likely,
            "trace": scored.trace(torch.cat([picks["row"], owners]), torch.cat([picks["token"], likely.view(-1)])),
        }

    def _entries(self, turn: Turn, host: dict[str, np.ndarray], blame: np.ndarray) -> np.ndarray:
        count = len(host["key"])
        entries = np.zeros(count, ENTRY)
        entries["gain"], entries["rule"] = host["trace"][1, :count], blame[:count]
        entries["depth"], entries["rank"], entries["fate"] = turn.depth, np.arange(1, count + 1), Fate.PRUNED
        picks = Picks.among(host)
        entries["key"], entries["score"], entries["end"] = host["key"], picks.score, picks.end
        if picks.gain is not None:
            entries["gain"] = picks.gain
        if picks.priority is not None:
            entries["priority"] = picks.priority
        with np.errstate(over="ignore"):  # fillers may overflow to -inf
            entries["final"] = final_score(entries["score"], turn.depth, self.plan.length_penalty)
        if picks.penalised is not None:
            entries["rule"][picks.penalised > 0] = len(self._rule_names) - 1
        return entries

    def _write(
        self, turn: Turn, scored: Scored, host: dict[str, np.ndarray], blame: np.ndarray, outcome: Outcome
    ) -> Step:
        rows, count, tree = turn.frontier.rows, len(host["key"]), self._record.tree
        entries, frontier = outcome.entries[is_real(outcome.entries)], outcome.frontier
        # Fillers are nodes only while they hold a row, since the model is then run on them.
        stored = is_real(host) | (host["key"][:, None] == frontier.rows["key"][~is_real(frontier.rows)]).any(1)
        parents = rows["key"][host["row"][stored]]
        tree.add(parents, host["token"][stored], host["trace"][0, :count][stored], host["key"][stored])

        outlook = _outlook(rows["key"], host["likely"], host["trace"][:, count:], blame[count:])
        cut, margin = _cut_line(entries)
        margin = margin if outcome.by_score else None
        banned = self._banned(turn, outlook, float(host["score"].min()))
        stop = outcome.stop_reason
        if not len(entries) and not len(frontier.live) and (stop is None or not len(frontier.finished)):
            stop = self._dead_end(turn, scored)
        elif stop is None and not len(frontier.live):
            stop = "Every beam has finished." if self.plan.width > 1 else "The text has finished."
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
            outlook=outlook[is_real(rows)].ravel(),
            frontier=frontier,
            rules=self._rule_names,
            random_state=turn.generator.get_state().numpy() if "seed" in self._record.settings else _NO_STATE,
            tree=tree,
        )

    def _banned(self, turn: Turn, outlook: np.ndarray, lowest: float) -> np.ndarray:
        """Add the removed tokens that would have beaten the `lowest` candidate, or were a beam's first choice."""
        if not self.rules.names:
            return no_entries()
        rows, top = turn.frontier.rows, outlook[:, : min(OUTLOOK_SIZE, turn.raw.shape[1])]
        would_be = rows["score"][:, None] + top["before"]
        notable = (would_be > lowest) | (np.arange(top.shape[1]) == 0)
        forced = top["rule"] == (self.rules.names.index("force") if "force" in self.rules.names else -2)
        found = notable & (top["after"] <= RULED_OUT / 2) & (top["rule"] >= 0) & is_real(rows)[:, None] & ~forced
        if not found.any():
            return no_entries()
        chosen = np.argsort(-would_be[found], kind="stable")[: max(4, self.plan.width)]
        top = top[found][chosen]
        banned = np.zeros(len(top), ENTRY)
        banned["key"] = self._record.tree.add(top["parent"], top["token"], top["before"].copy()).numpy()
        banned["score"] = banned["gain"] = banned["final"] = -np.inf
        banned["depth"], banned["rule"], banned["fate"] = turn.depth, top["rule"], Fate.BANNED
        return banned[np.sort(np.unique(banned["key"], return_index=True)[1])]

    def _dead_end(self, turn: Turn, scored: Scored) -> str:
        culprits = self.rules.culprits(scored, is_real(turn.frontier.rows))
        cause = f"{' and '.join(culprits)} left" if culprits else "the model gives"
        return f"Dead end at step {len(turn.steps) + 1}: {cause} no token that any live beam could take."

    def _close_call(self, cut: float | None, margin: float | None) -> str | None:
        if cut is None or margin is None:
            return None
        # Logits of about 8 are rounded in the model's dtype, and the sums in float32.
        rounding = 8 * self._epsilon + abs(cut) * float(np.finfo(np.float32).eps)
        return "tie" if margin == 0 else "rounding" if margin < rounding else None


def _outlook(parents: np.ndarray, tokens: np.ndarray, trace: np.ndarray, blame: np.ndarray) -> np.ndarray:
    outlook = np.zeros(tokens.shape, OUTLOOK)
    outlook["parent"], outlook["token"] = parents[:, None], tokens
    for name, values in (("before", trace[0]), ("after", trace[1]), ("rule", blame)):
        outlook[name] = values.reshape(tokens.shape)
    return outlook


def _cut_line(entries: np.ndarray) -> tuple[float | None, float | None]:
    """The score of the last beam kept, and how far below it the best pruned candidate lies."""
    fates = entries["fate"]
    survivors = entries[fates == Fate.KEPT]
    if not len(survivors):  # in a last step, the line runs under those that were allowed to finish
        survivors = entries[(fates != Fate.PRUNED) & (fates != Fate.EOS_RANKED_LOW)]
    if not len(survivors):
        return None, None
    cut, pruned = float(survivors["score"].min()), best_first(entries[fates == Fate.PRUNED])
    return cut, cut - float(pruned["score"][0]) if len(pruned) else None
