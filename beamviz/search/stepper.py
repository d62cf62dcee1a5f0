"""Take one step of a search: say which prefixes it extends, and then turn their logits into a `Step`.

The model runs between those two halves, and not in this module. That lets the scheduler put the requests of many
searches into one forward pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from beamviz.backends.protocol import Session
from beamviz.backends.requests import Request, with_start
from beamviz.processors.chain import ProcessedScores, ProcessorChain
from beamviz.processors.stateful.snapshots import ActiveSnapshots, ProcessorSnapshot
from beamviz.record.entries import RULED_OUT, Fate, Frontier, is_real
from beamviz.record.record import Record
from beamviz.record.step import Step
from beamviz.search.path_cache import PathCache
from beamviz.search.randomness import Randomness
from beamviz.search.recorder import Recorder, Selection
from beamviz.strategies import Decision, Plan, Turn
from beamviz.strategies.choice import choose, follow, traits_of
from beamviz.strategies.protocol import Departure


@dataclass(frozen=True)
class PendingStep:
    """A step that is waiting for its logits.

    Attributes
    ----------
    request
        The prefixes for which the step needs logits.
    taken
        The number of steps before this one.
    frontier
        The rows to extend and the finished texts. It is None if `forced_ids` is given.
    steps, baseline
        As in `Turn`.
    random_state
        The state of the random generator before this step.
    forced_ids
        ``[rows, prompt + taken + 1]``: the ids of the rows after this step. It is given only when the steps before a
        fork are replayed. Their tokens are known already, so the strategy chooses nothing.
    drawn
        As in `Turn`.
    """

    request: Request
    taken: int
    frontier: Frontier | None
    steps: Sequence[Step]
    random_state: np.ndarray
    baseline: np.ndarray
    forced_ids: Tensor | None = None
    drawn: tuple[int, ...] | None = None


@dataclass(frozen=True)
class StepResult:
    """A new step, and what the record must note about it.

    `departure` says how a captured call differs from the scores, if the search followed it against them. `is_invalid`
    says that the scores held NaN or +inf.
    """

    step: Step
    departure: Departure | None = None
    is_invalid: bool = False


class Stepper:
    """Applies the rules and the strategy of one search.

    It never calls the model, and it does not keep the steps that it makes. `Branch` does both.
    """

    def __init__(self, session: Session, record: Record, active_snapshots: ActiveSnapshots) -> None:
        setup = session.setup
        settings = record.settings
        sampled_call = record.drawing_as
        self.session = session
        self.plan = Plan(
            width=max(settings.num_beams, settings.samples),
            max_steps=setup.max_steps,
            limit=f"{settings.limit}={settings.value(settings.limit)}",
            length_penalty=settings.length_penalty,
            early_stopping=settings.early_stopping,
            do_sample=settings.do_sample,
            eos=setup.eos,
            pad=setup.pad,
            prompt=setup.prompt.start,
            sorts_draws=setup.sorts_draws,
            place_in_batch=(sampled_call.row, sampled_call.batch) if sampled_call else (0, 1),
        )
        if record.following:
            outputs = record.following.sequences[: -record.following.filler or None, len(self.plan.prompt) :].tolist()
            self.strategy = follow(settings, self.plan, outputs)
        else:
            self.strategy = choose(settings, self.plan, record.vocabulary)
        self.traits = traits_of(self.strategy)
        self.chain = ProcessorChain(setup.processors, record.steering, active_snapshots, self.strategy.rules_on_logits)
        self.recorder = Recorder(record.tree, self.plan, self.chain, self.traits, session.execution.dtype)
        self._randomness = Randomness(settings.seed, session.device)
        self.path_cache = PathCache(record.tree, record.root)
        # How many recorded steps have been replayed so far. It is None when no replay is in progress.
        self.replayed: int | None = None
        # How many steps the rules have processed. It is None during a step, and so it stays None after an interrupt.
        self._rules_position: int | None = 0

    def is_ready_for(self, pending: PendingStep, *, exact: bool) -> bool:
        """Whether the stateful processors and the model's cache can take this step without replaying earlier ones.

        A session can always rebuild its cache by itself, unless its rounding must be `exact`.
        """
        if self.chain.snapshots and (self._rules_position != pending.taken or not self.chain.are_undisturbed()):
            return False
        return not exact or not self.traits.shape.by_depth or self.session.runner.can_answer(pending.request)

    def restart(self) -> None:
        """Put the rules back into the state that they had before the first step, so that steps can be replayed."""
        self.chain = self.chain.fresh(may_call_originals=True)
        self.replayed = self._rules_position = 0

    def replay(self, pending: PendingStep, logits: Tensor, step: Step) -> None:
        """Run the stateful processors through a recorded `step` again, to bring their state up to date.

        Raise `ValueError` if they do not act as they did when the step was recorded.
        """
        self._rules_position = None
        if self.chain.snapshots and pending.forced_ids is not None:
            self.teacher_force(self.chain, pending.request.ids, logits, pending.forced_ids)
        elif self.chain.snapshots:
            processed = self.chain.apply(pending.request.ids, logits)
            _, selection = self._select(self._make_turn(pending, processed), processed)
            _check_repeats(step, selection, self.chain.snapshots, self.session.execution.tolerance)
        self.replayed = self._rules_position = pending.taken + 1

    def teacher_force(
        self, chain: ProcessorChain, ids: Tensor, logits: Tensor, forced_ids: Tensor
    ) -> tuple[ProcessedScores, Tensor]:
        """Run `chain` through a step whose tokens are already known.

        `ids` is ``[n, t]``, `logits` is ``[n, vocab]``, and `forced_ids` is ``[n, t + 1]``: the same rows with their
        next tokens. Returns the processed scores, and the `End` of each row that the stopping criteria saw.
        """
        processed = chain.apply(ids, logits)
        # The stopping criteria get as many rows as in an ordinary step, so the rows are repeated.
        criteria_rows = self.traits.judged or self.plan.per_beam * self.plan.width
        rows = torch.arange(criteria_rows, device=ids.device) % len(forced_ids)
        return processed, chain.criteria.ends(forced_ids[rows])

    def request(self, keys: np.ndarray, **arrays: np.ndarray) -> Request:
        """Make the request for the logits after some nodes of one depth. `arrays` go to the device with it."""
        if self.traits.reads_places and self.chain.are_rowwise:
            # Rows with equal prefixes get equal scores, so `_apply_rules` need only process the first of each.
            _, arrays["first_rows"], arrays["inverse"] = np.unique(keys, return_index=True, return_inverse=True)
        return Request.of(self.plan.prompt, *self.path_cache.paths_to(keys), self.session.device, **arrays)

    def ids(self, tokens: np.ndarray | Sequence[Sequence[int]]) -> Tensor:
        """Put the prompt before rows of generated tokens, and move them to the device."""
        return torch.tensor(with_start(self.plan.prompt, np.asarray(tokens, np.int64)), device=self.session.device)

    def commit(self, pending: PendingStep, logits: Tensor) -> StepResult:
        """Apply the rules to ``[rows, vocab]`` logits, let the strategy choose, and add the candidates to the tree.

        Scores that hold NaN or +inf end the search, so that it can still be drawn and diagnosed. A plain function has
        nothing to diagnose, so for one they raise `ValueError`.
        """
        self.replayed = self._rules_position = None
        processed = self._apply_rules(pending.request, logits)
        if self.traits.needs_falling_sums:
            self.chain.require_only_lowering(processed)
        result = self.commit_scores(pending, processed)
        if not result.is_invalid:
            self._rules_position = pending.taken + 1
        return result

    def commit_scores(
        self, pending: PendingStep, processed: ProcessedScores, better: np.ndarray | None = None
    ) -> StepResult:
        """Do what `commit` does once the rules have been applied.

        If the tables hold only a few tokens, `better` says how many of the whole vocabulary outscore each row's pick.
        """
        turn, selection = self._select(self._make_turn(pending, processed), processed)
        if better is not None:
            selection.arrays["better"] = better
        if selection.has_invalid_scores:
            problem = f"The scores at step {len(pending.steps) + 1} hold NaN or +inf"
            if self.session.execution.function:
                raise ValueError(f"{problem}. Check what your function and your logits processors return.")
            reason = f"{problem}, so no token can be chosen and the search ends. Call diagnose() to find the cause."
            return StepResult(self.recorder.write_empty(turn, reason), is_invalid=True)
        decision = self.strategy.settle(turn, selection.entries.copy(), selection.arrays)
        stop = _stop_reason(turn, decision, self.chain, processed, self.plan.width)
        step = self.recorder.write(turn, selection, decision, stop, self._randomness.state())
        self.path_cache.expect(
            turn.frontier.rows["key"], selection.entries["key"], selection.picks.row, selection.picks.token
        )
        return StepResult(step, decision.departure)

    def _apply_rules(self, request: Request, logits: Tensor) -> ProcessedScores:
        """Apply the rules, only once for each distinct prefix if the request says which rows are equal."""
        if "inverse" not in request.device_batch.arrays:
            return self.chain.apply(request.ids, logits)
        rows = request.device_batch["first_rows"]
        processed = self.chain.apply(request.ids[rows], logits[rows])
        return replace(processed, places=request.device_batch["inverse"])

    def _make_turn(self, pending: PendingStep, processed: ProcessedScores) -> Turn:
        ids = pending.request.ids
        criteria = self.chain.criteria
        assert pending.frontier is not None
        return Turn(
            frontier=pending.frontier,
            steps=pending.steps,
            depth=pending.request.tokens.shape[1] + 1,
            tokens=pending.request.tokens,
            raw=processed.raw,
            scores=processed.scores,
            sums=pending.request.device_batch["sums"],
            places=processed.places,
            finals=pending.request.device_batch["finals"],
            ends=lambda rows, new: criteria.ends(torch.cat([ids[rows], new[:, None]], 1), self.traits.judged),
            rescore=lambda start: self.chain.apply_to(ids, start, processed.raw).scores,
            generator=self._randomness.resume(pending.random_state, len(pending.steps)),
            exact_ties=bool(criteria.instances),  # a tie would otherwise call the user's criteria a second time
            baseline=pending.baseline,
            drawn=pending.drawn,
        )

    def _select(self, turn: Turn, processed: ProcessedScores) -> tuple[Turn, Selection]:
        """Have the strategy choose candidates. If it reports a tie, ask again with ties broken as in `generate`."""
        selection = self.recorder.observe(turn, processed, self.strategy.select(turn))
        if selection.picks.tied and not turn.exact_ties:
            return self._select(replace(turn, exact_ties=True), processed)
        return turn, selection


def _stop_reason(
    turn: Turn, decision: Decision, chain: ProcessorChain, processed: ProcessedScores, width: int
) -> str | None:
    """Say why the search ends with this step, or return None if it goes on.

    The strategy usually gives the reason. This adds the cases in which no beam is left to extend.
    """
    frontier = decision.frontier
    stop = decision.stop_reason
    if len(frontier.live):
        return stop
    if not is_real(decision.entries).any() and (stop is None or not len(frontier.finished)):
        culprits = chain.culprits(processed, is_real(turn.frontier.rows))
        cause = f"{' and '.join(culprits)} left" if culprits else "the model gives"
        return f"Dead end at step {len(turn.steps) + 1}: {cause} no token that any live beam could take."
    if stop:
        return stop
    return "Every beam has finished." if width > 1 else "The text has finished."


def _check_repeats(step: Step, selection: Selection, snapshots: Sequence[ProcessorSnapshot], tolerance: float) -> None:
    """Raise `ValueError` if the user's code scores or ends the rows of a replayed step differently than before."""
    recorded = np.sort(step.top_logprobs["after"].clip(RULED_OUT).ravel())
    repeated = np.sort(selection.top_logprobs["after"].clip(RULED_OUT).ravel())
    competed = step.entries[step.entries["fate"] != Fate.BANNED]
    _, old, new = np.intersect1d(competed["key"], selection.entries["key"], return_indices=True)
    same_ends = (competed["end"][old] == selection.entries["end"][new]).all()
    if (
        same_ends
        and recorded.shape == repeated.shape
        and np.allclose(recorded, repeated, atol=tolerance, rtol=tolerance)
    ):
        return
    suspects = [snapshot for snapshot in snapshots if snapshot.variables] or snapshots
    causes = " or ".join(f"{snapshot.name}, which {snapshot.state_words()}," for snapshot in suspects)
    raise ValueError(
        f"Step {step.number} cannot be repeated: {causes} does not act as it did. To be rewound, code must keep all "
        "its state where it can be copied, and draw no global random numbers."
    )
