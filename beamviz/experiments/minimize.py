"""The standard of proof. A question supplies changes and a goal, and these five rules decide what is a cause.

1. **Control.** The unchanged call must repeat its failure. If it does not, nothing is blamed (`Experiment.control`).
   A row that fails only in its batch has a control of its own (`Experiment.try_outside_batch`).
2. **Enough and needed.** The causes together meet the goal, and putting any one of them back fails it (`minimize` and
   `Experiment.shrink`). A group, such as many tensors, is halved to the part that matters (`Experiment.narrow`). If no
   set meets the goal, the outcome has the set that improved most, and no cause. A success is repeated as `generate`
   would run it (`Experiment.confirm`).
3. **Hiding is not curing.** A change that `is_workaround` may be part of a fix, and is never one of `Outcome.causes`.
4. **A measurement does not end the search.** What is always a mistake is corrected first, and the search goes on from
   there until every symptom is explained. Such a finding is a cause without meeting the goal in only three ways:

   - Its check declares it certain (`Proof.MEASURED`), as for an adapter of zeros. No rerun tests that.
   - A rerun without it writes another text than an unchanged rerun does (`Experiment.try_without_mistakes`). Between
     two calls that are meant to be equal, every difference is such a mistake.
   - A loss, a norm or a distance looks wrong, the output fails and does so again, and no experiment explains that
     (`Experiment.allows_thresholds`).
5. **Samples are judged by their rate,** with the test in `rates` (`Experiment.try_each`). Where the probabilities on
   both sides are known, they give the rate exactly (`rates.chance_of_another_token`).
"""

import itertools
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace

from beamviz.experiments.calls import Call, moves_scores, writes_otherwise
from beamviz.experiments.changes import Change
from beamviz.experiments.rates import LOOKS, Rates, Sampler
from beamviz.search import Branch, RerunFailed, gather

Changes = tuple[Change, ...]

_MOST_NARROWINGS = 24  # trials; one tensor among a thousand takes at most 20
#: With these settings the model writes the greedy text twice, as a batch of two rows.
_IN_A_BATCH = {"do_sample": True, "top_k": 1, "num_return_sequences": 2, "fast": False}


@dataclass(frozen=True)
class Goal:
    """What the outputs are meant to be.

    Attributes
    ----------
    faults
        Given a rerun of each call, and the changes that are on trial, it names what is still wrong. The goal is met if
        that is nothing.
    count_failures
        For a single call that samples, it counts the samples of a search that fail. The goal is then met if a change
        cures most of those failures. Without it, a change is judged by one rerun with the call's own random numbers.
    """

    faults: Callable[[Sequence[Branch], Changes], Awaitable[Set[Hashable]]]
    count_failures: Callable[[Branch], int] | None = None


@dataclass(frozen=True, eq=False)
class Trial:
    """Some `changes`, a rerun of each call with them, and the `faults` that were left.

    If the reruns could not be made, `problem` says why. For samples, `rates` holds what fresh draws showed.
    """

    changes: Changes
    reruns: Sequence[Branch] = ()
    faults: Set[Hashable] = frozenset()
    problem: str | None = None
    rates: Rates | None = None

    @property
    def meets_goal(self) -> bool:
        return self.problem is None and (not self.faults if self.rates is None else self.rates.is_cure)

    def is_as_good_as(self, other: "Trial") -> bool:
        """Whether it meets the goal or, where the other does not either, as over many rows, leaves no more faults."""
        if self.meets_goal or other.meets_goal:
            return self.meets_goal
        return self.problem is None and len(self.faults) <= len(other.faults)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(change.name for change in self.changes)


@dataclass(frozen=True)
class Outcome:
    """What `minimize` found.

    Attributes
    ----------
    fixes
        The trials that meet the goal and have no change to spare, the preferred one first.
    trials
        Every trial, including those that could not be made.
    is_unrepeatable
        Whether the unchanged call did not repeat its failure. There is then no fix.
    """

    fixes: list[Trial]
    trials: list[Trial]
    is_unrepeatable: bool = False

    @property
    def causes(self) -> Changes:
        """The changes of the preferred fix, unless it is a workaround."""
        changes = self.fixes[0].changes if self.fixes else ()
        return () if any(change.is_workaround for change in changes) else changes

    @property
    def leaves_unexplained(self) -> bool:
        """Whether the failure has no cause yet, so that it is worth looking further."""
        return not self.causes and not self.is_unrepeatable

    def improvement(self, faults: Set[Hashable]) -> Trial | None:
        """Give the trial that removed most of the call's `faults` and brought no new one, if there is no fix."""
        better = [each for each in self.trials if each.problem is None and set() < set(each.faults) < set(faults)]
        return None if self.fixes else min(better, key=lambda each: (len(each.faults), len(each.changes)), default=None)


@dataclass(eq=False)
class Experiment:
    """Tries sets of changes on some `calls`, in shared passes, and judges each by the `goal`.

    Attributes
    ----------
    budget
        After how many trials no further combination is searched. The single changes of a later stage still get their
        turn, and so do the trials that show whether a change is needed. No set is tried twice.
    given
        The changes that every rerun has, such as the corrections of mistakes.
    """

    calls: Sequence[Call]
    goal: Goal
    budget: int
    given: Changes = ()
    trials: dict[frozenset[Change], Trial] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._sampler = None if self.goal.count_failures is None else Sampler(self.calls[0], self.goal.count_failures)

    async def try_each(self, sets: Iterable[Changes], room: int | None = None) -> list[Trial]:
        """Try some sets of changes together. At most `room` new sets are run; a single change beyond that is noted."""
        wanted = {frozenset(changes): changes for changes in sets}
        new = [changes for key, changes in wanted.items() if key not in self.trials]
        trials = await self._with_rates(await gather(map(self._run, new[:room])))
        problem = f"the budget of {self.budget} reruns was spent"
        trials += [Trial(changes, problem=problem) for changes in new[len(trials) :] if len(changes) == 1]
        self.trials |= {frozenset(trial.changes): trial for trial in trials}
        return [self.trials[key] for key in wanted if key in self.trials]

    async def confirm(self, trial: Trial) -> Trial:
        """Repeat a successful trial as `generate` would run it. Rounding is lost among the draws of a rate."""
        if trial.meets_goal and trial.rates is None:
            trial = self.trials[frozenset(trial.changes)] = await self._run(trial.changes, exact=True)
        return trial

    async def control(self) -> bool:
        """Whether the calls still fail when they are run again unchanged. Raise `RerunFailed` if they cannot be run."""
        if all(not call.own(self.given) and call.was_extended() for call in self.calls):
            return True
        # A copy of the model is run on the reference path, so in half precision only that path's rounding will do.
        runs_a_copy = any(
            change.variant and call.branch.record.execution.is_half_precision
            for trial in self.trials.values()
            for call in self.calls
            for change in call.own(trial.changes)
        )
        for exact in (True,) if runs_a_copy else (False, True):
            for call in self.calls if exact else ():  # the fastest path has its own rounding, cache and attention
                call.needs_reference_path = True
            trial = await self._run((), exact=exact, is_control=True)
            if trial.problem is not None:
                raise RerunFailed(f"the unchanged call could not be run again. {trial.problem}")
            if trial.faults:
                return True
        for draws in LOOKS:
            if self._sampler is not None and await self._sampler.failures(self.given, draws):
                return True
        return False

    async def is_unrepeatable(self) -> bool:
        """Whether the control could be made, and did not fail."""
        with suppress(RerunFailed):
            return not await self.control()
        return False

    async def allows_thresholds(self, outcome: Outcome) -> bool:
        """Whether a measurement that looks wrong may be taken for the cause, now that the changes have been tried."""
        with suppress(RerunFailed):
            return outcome.leaves_unexplained and await self.control()
        return False

    async def try_outside_batch(self, alone: Change) -> Branch | None:
        """Give the rerun of a row that fails in its batch and not `alone`, if the batch can be shown to be why.

        It is shown if the row alone scores the same text alike, so that a near tie went the other way, or if the row
        fails again in a batch.
        """
        [call] = self.calls
        with suppress(RerunFailed):
            rerun = await call.rerun([alone], exact=True)
            if not await moves_scores(call.branch, rerun):
                return rerun
            if await self.goal.faults([await call.rerun([replace(alone, settings=_IN_A_BATCH)])], ()):
                return rerun
        return None

    async def shrink(self, trial: Trial) -> Trial:
        """Put back each change that is not needed, until putting back any that is left would make things worse."""
        while len(trial.changes) > (1 if trial.meets_goal else 0):  # the control has ruled out no change at all
            smaller = await self.try_each(itertools.combinations(trial.changes, len(trial.changes) - 1))
            enough = [each for each in smaller if each.is_as_good_as(trial)]
            if not enough:
                break
            # Mostly, all the changes that can go one at a time can also go together.
            needed = tuple(change for change in trial.changes if all(change in each.changes for each in enough))
            shortcut = await self.try_each([needed]) if needed else []
            trial = shortcut[0] if shortcut and shortcut[0].meets_goal else enough[0]
        return trial

    async def narrow(self, trial: Trial) -> Trial:
        """Cut each group down to the fewest of its parts that still meet the goal, as delta debugging does."""
        last_trial = len(self.trials) + _MOST_NARROWINGS
        for index, group in enumerate(trial.changes):
            parts, pieces = group.parts, 2
            while group.is_divisible and pieces < 2 * len(parts) and len(self.trials) < last_trial:
                for fewer in _subsets(parts, pieces)[: last_trial - len(self.trials)]:
                    changes = (*trial.changes[:index], replace(group, parts=fewer), *trial.changes[index + 1 :])
                    if (smaller := (await self.try_each([changes]))[0]).meets_goal:
                        trial, parts, pieces = smaller, fewer, 2
                        break
                else:
                    pieces *= 2
        return trial

    async def try_without_mistakes(self, mistakes: Changes) -> tuple[Trial, Changes]:
        """Rerun with some mistakes corrected, and give those of them that make a difference to the text.

        Of several, one makes a difference if correcting it alone, or leaving it alone uncorrected, changes the text.
        """

        async def control(call: Call) -> Branch:
            return await call.rerun([], exact=call.confirms) if call.own(mistakes) else call.branch

        async def reruns_with(changes: Changes) -> Sequence[Branch]:
            if not changes:
                return unchanged
            trial = self.trials[frozenset(changes)] = await self._run(changes, exact=True)
            return trial.reruns

        whole = self.trials[frozenset(mistakes)] = await self._run(mistakes, exact=True)
        if whole.problem:
            return whole, ()
        try:
            unchanged = await gather(map(control, self.calls))
        except RerunFailed as error:
            return Trial(mistakes, problem=f"the unchanged call could not be run again. {error}"), ()
        matter = []
        for mistake in mistakes:
            others = tuple(other for other in mistakes if other is not mistake)
            alone, without = await reruns_with((mistake,)), await reruns_with(others)
            if await _differ(unchanged, alone) or await _differ(without, whole.reruns):
                matter.append(mistake)
        return whole, tuple(matter)

    async def _run(self, changes: Changes, *, exact: bool = False, is_control: bool = False) -> Trial:
        async def rerun(call: Call) -> Branch:
            own = call.own((*self.given, *changes))
            if not own and not is_control:
                return call.branch
            return await call.rerun(own, exact=exact and (call.confirms or is_control))

        try:
            reruns = await gather(map(rerun, self.calls))
        except RerunFailed as error:
            return Trial(changes, problem=str(error))
        return Trial(changes, reruns, await self.goal.faults(reruns, changes))

    async def _with_rates(self, trials: list[Trial]) -> list[Trial]:
        sampled = list(filter(self._needs_rates, trials))
        if self._sampler is None or not sampled:
            return trials
        try:
            rates = await self._sampler.compare(self.given, [(*self.given, *trial.changes) for trial in sampled])
            judged = {trial: replace(trial, rates=each) for trial, each in zip(sampled, rates, strict=True)}
        except RerunFailed as error:
            judged = {trial: Trial(trial.changes, problem=str(error)) for trial in sampled}
        return [judged.get(trial, trial) for trial in trials]

    def _needs_rates(self, trial: Trial) -> bool:
        """A higher limit goes on with the very same draws, and a greedy rerun has none, so neither can be lucky."""
        if self._sampler is None or trial.problem is not None:
            return False
        is_only_longer = all(change.settings.keys() == {"max_new_tokens"} for change in trial.changes)
        return trial.reruns[0].record.settings.do_sample and not is_only_longer


async def minimize(experiment: Experiment, stages: Iterable[Sequence[Change]], *, every: bool = False) -> Outcome:
    """Find the fewest changes under which the calls meet the goal.

    Each of the `stages` lists changes, the likeliest first, and is tried only if the earlier ones gave no fix. With
    `every`, the outcome has a fix for each setting or pair of settings that gives one, and not only the first.
    """
    for changes in stages:
        for number, wave in enumerate(_waves(changes)):
            room = experiment.budget if number < 2 else max(0, experiment.budget - len(experiment.trials))
            successes = [trial for trial in await experiment.try_each(wave, room) if trial.meets_goal]
            try:
                if successes and not await experiment.control():
                    return Outcome([], list(experiment.trials.values()), is_unrepeatable=True)
            except RerunFailed as error:  # without a control, a success shows nothing
                experiment.trials |= {
                    frozenset(each.changes): Trial(each.changes, problem=str(error)) for each in successes
                }
                return Outcome([], list(experiment.trials.values()))
            fixes: dict[tuple[str, ...], Trial] = {}
            for trial in successes:
                if trial.names not in fixes and (every or not fixes):
                    confirmed = await experiment.confirm(await experiment.narrow(await experiment.shrink(trial)))
                    if confirmed.meets_goal:
                        fixes.setdefault(confirmed.names, confirmed)
            if fixes:
                return Outcome(list(fixes.values()), list(experiment.trials.values()))
    return Outcome([], list(experiment.trials.values()))


def _waves(changes: Sequence[Change]) -> Iterator[list[Changes]]:
    """Yield the sets to try: each change alone, then all that are no workarounds together, and then pairs and triples.

    The last two are for a call that needs one of its settings, so that switching off all of them fails too.
    """
    yield [(change,) for change in changes]
    together: list[Change] = []
    for change in changes:
        if not change.is_workaround and all(map(change.combines_with, together)):
            together.append(change)
    yield [tuple(together)] if len(together) > 1 else []

    by_name = [list(alternatives) for _, alternatives in itertools.groupby(changes, lambda change: change.name)]
    # Of a setting's many values, the nearest and the three farthest are paired.
    few = [[first, *others[::-1][:3]] for first, *others in by_name]
    by_pair = [list(itertools.product(one, other)) for one, other in itertools.combinations(few, 2)]
    # Every pair of settings gets one trial before any gets a second.
    pairs = (pair for turn in itertools.zip_longest(*by_pair) for pair in turn if pair)
    yield [pair for pair in pairs if pair[0].combines_with(pair[1])]
    yield list(itertools.combinations(together, 3))


def _subsets(parts: Changes, pieces: int) -> list[Changes]:
    """Cut some parts into about so many pieces, and list each piece and then all that is left without each."""
    size = -(-len(parts) // pieces)
    starts = range(0, len(parts), size)
    alone = [parts[start : start + size] for start in starts]
    return list(dict.fromkeys(alone + [parts[:start] + parts[start + size :] for start in starts]))


async def _differ(before: Sequence[Branch], after: Sequence[Branch]) -> bool:
    """Whether any call writes another text. Reruns that could not be made are an empty list, and show nothing."""
    return any([await writes_otherwise(one, other) for one, other in zip(before, after, strict=False)])
