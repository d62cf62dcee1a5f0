"""A finished search as the subject of experiments. It makes each rerun once, however many questions need it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from beamviz.answers.difference import Difference
from beamviz.backends.inspector import NoVariant
from beamviz.backends.protocol import Backend
from beamviz.experiments.changes import Change, combined_settings, edited_prompt
from beamviz.record.record import Prompt, Record
from beamviz.search import Branch, Overrides, RerunFailed, rerun, score
from beamviz.search.reruns import can_rerun_from_start, with_valid_return_count

_NOTICEABLE = 0.5  # a change in a token's log-probability that rounding does not reach


@dataclass(eq=False)
class Call:
    """Reruns a `branch` with changes.

    Attributes
    ----------
    give_up
        It is asked after each step of a rerun, and stops one whose outcome is already clear.
    from_step
        How many recorded steps each rerun keeps.
    confirms
        Whether a rerun that meets a goal is repeated as `generate` would run it.
    needs_reference_path
        Whether the fault may lie in the model's own cache or attention, which the shared-prefix path does not use.
    """

    branch: Branch
    give_up: Callable[[Record], bool] | None = None
    from_step: int = 0
    confirms: bool = True
    needs_reference_path: bool = False
    _reruns: dict[tuple[frozenset[Change], bool], Branch] = field(default_factory=dict)
    _variants: dict[frozenset[Difference], Backend] = field(default_factory=dict)

    def own(self, changes: Sequence[Change]) -> tuple[Change, ...]:
        """Give the forms that some changes take in this call, with each group of changes taken apart."""
        forms = (change if change.by_call is None else change.by_call.get(self) for change in changes)
        return tuple(part for form in forms if form is not None for part in form.parts or (form,))

    async def rerun(self, changes: Sequence[Change], *, exact: bool = False) -> Branch:
        """Run the search with some changes on the fastest path, or raise `RerunFailed`.

        With `exact`, the text is the one that `generate` would write, even where rounding decides.
        """
        own = self.own(changes)
        key = frozenset(own)
        known = self._reruns.get((key, True)) or self._reruns.get((key, False))
        if known is None:
            # In half precision every text would have to be repeated, so the fast run is skipped.
            is_exact = exact and (self.needs_reference_path or self.branch.record.execution.is_half_precision)
            known = self._reruns[key, is_exact] = await self._run(own, exact=is_exact)
        may_differ = self.needs_reference_path or _may_round_otherwise(known.record)
        if exact and may_differ and known.record.execution.path == "shared_prefix":
            known = self._reruns[key, True] = await self._run(own, exact=True)
        return known

    async def _run(self, changes: Sequence[Change], *, exact: bool) -> Branch:
        overrides = self.overrides(changes)
        # With no setting at all a fork would keep its session, in which a server's reply is written down.
        settings = {**overrides.settings} if changes else {"max_new_tokens": self.branch.plan.max_steps}
        settings |= {"fast": False} if exact and not self.branch.record.execution.is_served else {}
        return await rerun(self.branch, replace(overrides, settings=settings), self.give_up)

    async def draw(self, changes: Sequence[Change], seed: int, samples: int) -> Branch:
        """Run the search with some changes and other random numbers."""
        overrides = self.overrides(changes)
        settings = {**overrides.settings, "seed": seed}
        if not self.branch.record.settings.is_ranked_list:
            settings["num_return_sequences"] = samples
        drawn = await rerun(self.branch, replace(overrides, settings=settings))
        _release(drawn)
        return drawn

    def overrides(self, changes: Sequence[Change]) -> Overrides:
        """Combine some changes into the arguments of one rerun, or raise `RerunFailed`."""
        record = self.branch.record
        changes = self.own(changes)
        if not self.can_rerun(changes):
            raise RerunFailed("a rerun would change more than that")
        settings = with_valid_return_count(record.settings, combined_settings(record.settings, changes))
        prompt: Any = next((change.prompt for change in changes if change.prompt is not None), None)
        if prompt is None and (edits := [change.edit for change in changes if change.edit is not None]):
            prompt = edited_prompt(record, edits)
        if prompt is not None and record.settings.limit == "max_length":
            # max_length counts the prompt, and a prompt of another length must not move the limit.
            settings.setdefault("max_new_tokens", self.branch.plan.max_steps)
        lifted = tuple(banned for change in changes for banned in change.lifted_bans)
        backend = next((change.backend for change in changes if change.backend is not None), None)
        overrides = Overrides(settings, None, prompt, backend, self.from_step, lifted_bans=lifted)
        if not (undone := [change.variant for change in changes if change.variant is not None]):
            return overrides
        try:
            # The copy is run only once or twice, which does not pay for making the shared-prefix path ready.
            return replace(overrides, settings=settings | {"fast": False}, backend=self.variant(undone))
        except NoVariant as error:
            raise RerunFailed(str(error)) from error

    def keywords(self, changes: Sequence[Change]) -> dict[str, Any]:
        """Give some changes as keywords for `Search.fork`. Another copy of the model cannot be among them."""
        overrides = self.overrides([replace(change, variant=None) for change in self.own(changes)])
        is_new_prompt = overrides.prompt is not None and not isinstance(overrides.prompt, Prompt)
        return {**overrides.settings, "prompt": overrides.prompt} if is_new_prompt else dict(overrides.settings)

    def can_rerun(self, changes: Sequence[Change]) -> bool:
        """Whether a rerun would differ from the call in these changes and in nothing else.

        The user's own code may tell the rows of a batch apart, so such a row cannot be run outside its batch.
        """
        record, captured = self.branch.record, self.branch.record.prompt.captured
        leaves_its_batch = any(each.prompt is not None or each.edit or each.variant for each in self.own(changes))
        if leaves_its_batch and captured is not None and captured.batch > 1 and record.settings.has_code:
            return False
        return bool(self.from_step) or can_rerun_from_start(record)

    def variant(self, undone: Collection[Difference]) -> Backend:
        """Get a copy of the model with some differences undone, which is made once, or raise `NoVariant`."""
        assert self.branch.backend.inspector is not None
        if (key := frozenset(undone)) not in self._variants:
            self._variants[key] = self.branch.backend.inspector.variant(undone, self.branch.session.fingerprint)
        return self._variants[key]

    def was_extended(self) -> bool:
        """Whether a rerun with only a higher limit has begun with the call's text, and so has repeated the call."""
        text = self.branch.record.winner
        return self.branch.record.settings.is_greedy and any(
            [set(change.settings) for change in changes] == [{"max_new_tokens"}]
            and again.record.winner[: len(text)] == text
            for (changes, _), again in self._reruns.items()
        )

    def release(self) -> None:
        """Free the caches of the search and of its reruns, which all still work afterwards."""
        for branch in (self.branch, *self._reruns.values()):
            _release(branch)


def _release(branch: Branch) -> None:
    """A function's answers are kept, since they have a bound of their own and it is to see each prefix once."""
    if branch.session.logits_cache is None:
        branch.session.release()


async def writes_otherwise(before: Branch, after: Branch) -> bool:
    """Whether two runs differ in their texts, apart from the white space around them.

    Samples on another prompt or model are drawn with other random numbers, so there the probabilities are compared.
    """
    a, b = before.record, after.record
    if bool(a.invalid_at) != bool(b.invalid_at):
        return True
    if a.settings.do_sample and a.tree is not b.tree:
        return await moves_scores(before, after)
    return [_comparable_text(a, each) for each in a.outputs()] != [_comparable_text(b, each) for each in b.outputs()]


def _comparable_text(record: Record, tokens: Sequence[int]) -> str:
    """An output without white space around it or a stop string, which transformers returns and a server does not."""
    return record.settings.before_stop(record.vocabulary.text(tokens)).strip()


async def moves_scores(before: Branch, after: Branch) -> bool:
    """Whether the model of `after` scores the text of `before` otherwise, by more than rounding explains."""
    record = before.record
    if not record.winner:
        return False
    recorded = record.tree[record.tree.keys_along(record.root, record.winner)]["log_prob"].tolist()
    scored = await score(after, record.winner, with_rules=False)
    return any(abs(new - old) > _NOTICEABLE for new, old in zip(scored.log_probs, recorded, strict=True))


def _may_round_otherwise(record: Record) -> bool:
    """Whether `generate` might write another text: in half precision, or after a step as close as rounding."""
    return record.execution.is_half_precision or any(step.close_call for step in record.steps)


def output_of(branch: Branch) -> str:
    """Give a search's best text, or its ranked list with a line for each text."""
    record = branch.record
    outputs = record.outputs() if record.settings.is_ranked_list else [record.winner]
    return "\n".join(_comparable_text(record, tokens) for tokens in outputs)
