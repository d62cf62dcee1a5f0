"""What an analysis may ask of a search's model and rules. Nothing here takes a step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from beamviz.models.rules import Scored
from beamviz.record.entries import End
from beamviz.record.step import NextToken
from beamviz.search.engine import Engine
from beamviz.search.stepper import Stepper
from beamviz.store.modes import no_gradients


@dataclass(frozen=True)
class TokenScore:
    """A token's log-probability from the model and after the rules, and the rule that changed it most."""

    raw: float
    after: np.float32
    rule: str | None


class Scorer:
    """Scores prefixes, each under the rules that governed its step. A search without its model has no scorer."""

    def __init__(self, engine: Engine) -> None:
        stepper = engine.stepper
        self.plan, self.requirement = stepper.plan, stepper.traits.requirement
        self.vocab_size = stepper.session.prepared.vocab_size
        self._engine, self._session, self._record = engine, stepper.session, engine.record

    def ending(self, tokens: Sequence[int]) -> End:
        """The `End` that a text meets at its last token."""
        session = self._engine.branch_at(len(tokens)).stepper.session
        return End(int(session.prepared.ends(session.ids([tokens]))[0])) if tokens else End.NONE

    def along(self, tokens: Sequence[int]) -> Iterator[TokenScore]:
        """The score of each token in turn."""
        ids, logits = self._session.ids([tokens]), self._session.logits_along(tokens[:-1], len(tokens))
        for place, token in enumerate(tokens):
            stepper = self._engine.branch_at(place + 1).stepper
            scored = _score_alone(stepper, ids[:, : len(self._record.prompt.start) + place], logits[place])
            trace = scored.trace(ids.new_zeros(1), ids.new_tensor([token])).cpu().numpy()
            blamed = stepper.rules.blame(trace)[0]
            yield TokenScore(float(trace[0, 0]), trace[1, 0], stepper.rules.names[blamed] if blamed >= 0 else None)

    @no_gradients
    def step_again(self, number: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows that a step extended, what each had written, and ``[rows, vocab]`` sums of all continuations."""
        engine = self._engine.branch_at(number)
        again = engine.branch(number - 1, {}, engine.record.steering, "again")
        logits = again.catch_up()
        due = again.due
        assert due.frontier is not None
        rows, scored = due.frontier.rows, again.stepper.rules.apply(due.request.ids, logits)
        return rows, due.tokens, scored.scores.cpu().numpy() + rows["score"][:, None]

    def next_tokens(self, key: int) -> list[NextToken]:
        """The likeliest tokens after a node that the search did not extend."""
        tokens = self._record.tree.tokens(key)
        stepper = self._engine.branch_at(len(tokens) + 1).stepper
        if len(tokens) >= stepper.plan.max_steps:
            return []
        scored = _score_alone(stepper, self._session.ids([tokens]), self._session.logits_along(tokens, 1))
        return self._record.read_outlook(stepper.recorder.outlook(scored), stepper.rules.names)

    @no_gradients
    def last_states(self, keys: np.ndarray) -> Tensor:
        """``[n, hidden]``: what the output layer sees after each of some distinct nodes of one depth."""
        self._session.stamp.confirm()
        return self._session.runner.last_states(self._engine.stepper.request(keys)[0]).float().cpu()


@no_gradients
def _score_alone(stepper: Stepper, ids: Tensor, logits: Tensor) -> Scored:
    """Apply the rules to one prefix, copied to a row per beam because some processors insist on that."""
    rows = stepper.plan.width if stepper.rules.names else 1
    return stepper.rules.apply(ids.repeat(rows, 1), logits.repeat(rows, 1))
