"""Find which of the differences between a good run and a bad one are why their outputs differ.

The bad run is rerun with the good one's values. If its model is gone or has changed, and that of the good run is still
at hand, the good run gets the bad one's values instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from beamviz.analysis.compare.tokens import share_tokens
from beamviz.analysis.references import model_changes, prompt_changes
from beamviz.answers.base import plain
from beamviz.answers.difference import CAUSE, CHANGES_TEXT, NO_EFFECT, NOT_TRIED, Difference, with_effects
from beamviz.backends.idle_settings import IDLE, without_effect
from beamviz.backends.inspector import EVAL_MODE
from beamviz.experiments import Call, Change, Experiment, Goal, Trial, minimize
from beamviz.experiments.calls import output_of, writes_otherwise
from beamviz.record.record import Record
from beamviz.search import Branch, score
from beamviz.text.code import Unsaved, describe_code
from beamviz.text.words import quote, shared_length

GOOD_RUN = "the good run"
_MOST_RERUNS = 32


@dataclass(eq=False)
class RunCauses:
    """What was found between two runs.

    Attributes
    ----------
    effects
        Each difference, with the bad run's value first, and what it was found to do.
    call, is_reversed
        The run that was rerun, if either could be, and whether that is the good one.
    fix
        The trial whose changes are the causes, if any were found.
    improvement
        Otherwise, the trial that came nearest to the other run's text, if any came nearer than the call.
    agree
        Whether the runs write the same text or, if they sample, draw it with the same probabilities.
    is_chance
        Whether they sample, and the run writes its own text even with the other's probabilities.
    problems
        Why some trials could not be made.
    """

    effects: dict[Difference, str]
    call: Call | None = None
    is_reversed: bool = False
    fix: Trial | None = None
    improvement: Trial | None = None
    agree: bool = False
    is_unrepeatable: bool = False
    is_chance: bool = False
    problems: list[str] = field(default_factory=list)

    @property
    def differences(self) -> list[Difference]:
        return with_effects(self.effects)

    @property
    def has_only_checksums(self) -> bool:
        """Whether some tensors differ whose other values are not at hand."""
        return any(each.part == "tensor" and each._undo is None for each in self.effects)

    def undone_by(self, change: Change) -> list[Difference]:
        """Give the differences that a change undoes, with the bad run's value first."""
        found = [part.difference for part in change.parts if part.difference is not None]
        return list(map(_swapped, found)) if self.is_reversed else found


def can_run(branch: Branch) -> bool:
    """Whether a search's model is at hand, and is still as it was."""
    return branch.has_model and branch.backend.capabilities.can_run and not branch.session.fingerprint.change()


def model_differences(branch: Branch, reference: Branch, *, reads_weights: bool) -> list[Difference]:
    """List how the model of a search differs from that of another. Without `reads_weights`, checksums must do."""
    own, other = branch.description, reference.description
    if own is None or other is None:
        return []
    if not reads_weights or not can_run(branch) or branch.backend.inspector is None:
        return own.entry_differences(other, GOOD_RUN) + own.checksum_differences(other, GOOD_RUN)
    other_inspector = reference.backend.inspector if can_run(reference) else None
    return branch.backend.inspector.differences_from(own, other, other_inspector, GOOD_RUN)


async def find_causes(good: Branch, bad: Branch) -> RunCauses:
    """Compare two finished searches."""
    is_reversed = not can_run(bad) and can_run(good)
    subject, target = (good, bad) if is_reversed else (bad, good)
    in_model = model_differences(subject, target, reads_weights=True)
    if _was_in_training(subject) and not _was_in_training(target):
        in_model.append(replace(EVAL_MODE, value=True, source=GOOD_RUN))
    in_call = [*_prompt_change(subject.record, target.record), *_setting_changes(subject.record, target.record)]
    differences = [*in_model, *(part.difference for change in in_call for part in change.parts if part.difference)]
    found = RunCauses(dict.fromkeys(map(_swapped, differences) if is_reversed else differences, NOT_TRIED))
    found.is_reversed = is_reversed
    is_sampled = target.record.settings.do_sample
    found.agree = not is_sampled and output_of(subject) == output_of(target)
    can_be_scored = not subject.record.execution.is_served and share_tokens(subject.record, target.record)
    if found.agree or not can_run(subject) or (is_sampled and not can_be_scored):
        return found

    async def faults(reruns: Sequence[Branch], changes: Sequence[Change]) -> set[int]:
        return await _other_chances(reruns[0], target.record) if is_sampled else _unmatched_positions(reruns[0], target)

    found.call = Call(subject)
    before = await faults([subject], ())
    found.agree = not before
    if found.agree:
        return found
    in_call = [
        change for change in in_call if not any(isinstance(value, Unsaved) for value in change.settings.values())
    ]
    stages = [[*model_changes(in_model), *in_call]]
    if whole_model := _whole_model(subject, target, in_model):
        stages.append([whole_model, *in_call])
    outcome = await minimize(Experiment([found.call], Goal(faults), _MOST_RERUNS), stages)

    found.fix, found.improvement = next(iter(outcome.fixes), None), outcome.improvement(before)
    if is_sampled and found.fix is not None and not await writes_otherwise(subject, found.fix.reruns[0]):
        found.fix, found.is_chance = None, True
    found.is_unrepeatable = outcome.is_unrepeatable
    found.problems = list(dict.fromkeys(trial.problem for trial in outcome.trials if trial.problem))
    for trial in outcome.trials:
        if len(trial.changes) == 1 and trial.problem is None:
            is_same = trial.faults == before and (is_sampled or output_of(trial.reruns[0]) == output_of(subject))
            undone = found.undone_by(trial.changes[0])
            if is_same and trial.names == ("dtype",):
                continue  # without the unrounded weights at hand, a wider dtype is only a part of that change
            if is_same or len(undone) == 1:
                found.effects |= dict.fromkeys(undone, NO_EFFECT if is_same else CHANGES_TEXT)
    for change in found.fix.changes if found.fix else ():
        found.effects |= dict.fromkeys(found.undone_by(change), CAUSE)
    return found


def _was_in_training(branch: Branch) -> bool:
    captured = branch.record.prompt.captured
    return captured is not None and captured.training


def _unmatched_positions(rerun: Branch, target: Branch) -> set[int]:
    """Give every position in the target's text from the first character that a rerun writes differently."""
    text, wanted = output_of(rerun), output_of(target)
    return set() if text == wanted else set(range(shared_length(text, wanted), len(wanted) + 1))


async def _other_chances(rerun: Branch, target: Record) -> set[int]:
    """Give the steps of the target's sample whose token a rerun draws with another probability. Luck plays no part."""
    tokens = target.winner[: rerun.plan.max_steps]
    if not rerun.record.settings.do_sample or max(tokens, default=0) >= rerun.setup.vocab_size:
        return set(range(len(target.winner) + 1))
    sums = [0.0, *(await score(rerun, tokens)).sums]
    tolerance = max(target.execution.tolerance, rerun.record.execution.tolerance)
    agreeing = set()
    for depth, key in enumerate(target.tree.keys_along(target.root, tokens)[: len(sums) - 1], 1):
        recorded = target.entry(key, depth)
        if recorded is None or abs(sums[depth] - sums[depth - 1] - float(recorded[1]["gain"])) <= tolerance:
            agreeing.add(depth)
    return set(range(1, len(target.winner) + 1)) - agreeing


def _setting_changes(own: Record, other: Record) -> list[Change]:
    idle = {"fast", "seed", *IDLE} | (without_effect(own.settings).keys() & without_effect(other.settings).keys())
    changes = []
    for name in dict.fromkeys([*own.settings, *other.settings]):
        value, wanted = own.settings.value(name), other.settings.value(name)
        is_same_code = Unsaved in (type(value), type(wanted)) and describe_code(value) == describe_code(wanted)
        if name not in idle and value != wanted and not is_same_code:
            difference = Difference("setting", name, plain(value), plain(wanted), GOOD_RUN)
            part = Change(name, {name: wanted}, difference=difference)
            changes.append(replace(part, parts=(part,)))
    return changes


def _prompt_change(own: Record, other: Record) -> list[Change]:
    """Give a prompt the other's tokens, stretch by stretch. Where they have no ids in common, give it the whole."""
    are_served = own.execution.is_served, other.execution.is_served
    if own.prompt.is_all_text and other.prompt.is_all_text and not any(are_served) and share_tokens(own, other):
        (positions, ids), (_, wanted) = _without_left_padding(own), _without_left_padding(other)
        texts = list(map(other.vocabulary.name, wanted))
        parts = prompt_changes(own.vocabulary, ids, positions, wanted, texts, GOOD_RUN)
        return [Change("prompt", parts=parts)] if parts else []
    is_same = own.root == other.root
    if any(are_served):
        is_same = (own.prompt.messages or own.prompt.text) == (other.prompt.messages or other.prompt.text)
    if is_same and own.prompt.text == other.prompt.text:
        return []
    prompt = other.prompt.messages or other.prompt.text if any(are_served) else other.prompt
    if is_same:  # the messages are the same, so the templates differ, and the other's text is sent as it is
        prompt = other.prompt.text
    difference = Difference(
        "prompt", "as a whole", quote(own.prompt.text, 120), quote(other.prompt.text, 120), GOOD_RUN
    )
    return [Change("prompt", prompt=prompt, parts=(Change("prompt", prompt=prompt, difference=difference),))]


def _without_left_padding(record: Record) -> tuple[list[int], list[int]]:
    """Give the positions and the ids of a prompt. Masked padding counts only at the end of a decoder's prompt."""
    mask, ids = record.attention_mask, record.prompt.inputs["input_ids"][0].tolist()
    last_seen = max(position for position, is_seen in enumerate(mask) if is_seen)
    counts_from = len(mask) if record.prompt.encoder_decoder else last_seen
    positions = [position for position, is_seen in enumerate(mask) if is_seen or position > counts_from]
    return positions, [ids[position] for position in positions]


def _whole_model(subject: Branch, target: Branch, in_model: Sequence[Difference]) -> Change | None:
    """Make the change that takes the other run's whole model and tokenizer, for when no part of them is enough."""
    own, other = subject.record.execution, target.record.execution
    if not can_run(target) or own.is_served != other.is_served or subject.lock is target.lock:
        return None
    name, other_name = (f"{each.model} at {each.device}" if each.is_served else each.model for each in (own, other))
    parts = [
        Change("model", backend=target.backend, difference=Difference("model", "model", name, other_name, GOOD_RUN))
    ]
    if own.model == other.model:  # then what could not be undone by itself says more than the names
        parts += [
            Change(each.what, difference=each) for each in in_model if each._undo is None and each.part != "version"
        ]
    return Change("model", parts=tuple(parts), is_divisible=False)


def _swapped(difference: Difference) -> Difference:
    return replace(difference, value=difference.reference, reference=difference.value)
