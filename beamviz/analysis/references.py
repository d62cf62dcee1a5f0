"""Turn the differences from a reference into changes that an experiment can try."""

from collections.abc import Sequence
from difflib import SequenceMatcher

from beamviz.answers.difference import Difference
from beamviz.experiments import Change, Edit
from beamviz.record.vocabulary import Vocabulary
from beamviz.text.words import quote, shared_length

#: For each part in which a call can differ, the kind of its finding.
_KINDS = {"tensor": "weights", "generation_config": "setting"}
_SHORTEST_AGREEMENT = 3  # tokens; fewer between two stretches are taken for chance
_MOST_TRIED_ALONE = 3


def kind_of(difference: Difference) -> str:
    """Give the kind of the finding for a difference."""
    return difference.name if difference.part == "model" else _KINDS.get(difference.part, difference.part)


def model_changes(differences: Sequence[Difference]) -> list[Change]:
    """Make a change for each difference that a copy of the model can undo. All the tensors are one group.

    Most tensors may have been changed on purpose, so that undoing all of them fails too. Those outside the layers,
    such as the head, are therefore also tried alone, and so are any few.
    """
    changes = [Change.undoing(each) for each in differences if each._undo is not None]
    tensors = tuple(each for each in changes if each.difference and each.difference.part == "tensor")
    outside_layers = [each for each in tensors if not any(part.isdigit() for part in each.name.split("."))]
    alone = tensors if len(tensors) <= _MOST_TRIED_ALONE else outside_layers[:_MOST_TRIED_ALONE]
    groups = dict.fromkeys([tensors, *((each,) for each in alone)]) if tensors else ()
    others = [
        Change(each.name, parts=(each,)) for each in changes if each.difference and each.difference.part != "tensor"
    ]
    return others + [Change("weights", parts=group) for group in groups]


def prompt_changes(
    vocabulary: Vocabulary,
    ids: Sequence[int],
    positions: Sequence[int],
    reference: Sequence[int],
    texts: Sequence[str],
    source: str,
) -> tuple[Change, ...]:
    """Make a change for each stretch of a prompt's `ids` that is missing, added or split otherwise in a `reference`.

    `positions` says where each id is among the prompt's ``input_ids``, and `texts` has the reference's tokens as text.
    """
    changes = []
    for start, stop, other_start, other_stop in _stretches(list(ids), list(reference)):
        own, other = list(map(vocabulary.name, ids[start:stop])), texts[other_start:other_stop]
        separator = "|" if "".join(own) == "".join(other) else ""  # then only the split differs
        value, other_value = (quote(separator.join(each), 120) if each else "nothing" for each in (own, other))
        place = "at its end" if stop == len(ids) else f"at token {start + 1}" if start else "at its start"
        at = positions[start] if start < len(ids) else positions[-1] + 1
        edit = Edit(tuple(positions[start:stop]), inserted=tuple(reference[other_start:other_stop]), at=at)
        changes.append(Change(place, edit=edit, difference=Difference("prompt", place, value, other_value, source)))
    return tuple(changes)


def _stretches(ids: list[int], other: list[int]) -> list[tuple[int, int, int, int]]:
    """Find where two lists differ, as a start and a stop in each."""
    head = shared_length(ids, other)
    tail = shared_length(ids[head:][::-1], other[head:][::-1])
    middles = ids[head : len(ids) - tail], other[head : len(other) - tail]
    stretches: list[tuple[int, int, int, int]] = []
    # Long prompts are matched with difflib's own shortcut, without which the time grows with the square.
    for operation, *ends in SequenceMatcher(None, *middles, autojunk=len(middles[0]) > 2000).get_opcodes():
        start, stop, other_start, other_stop = (head + end for end in ends)
        if operation == "equal":
            continue
        if stretches and start - stretches[-1][1] < _SHORTEST_AGREEMENT:
            start, _, other_start, _ = stretches.pop()
        stretches.append((start, stop, other_start, other_stop))
    return stretches
