"""Say why sampling did not write a text: how likely the text was, and at which step another token was drawn."""

import math
import sys

from beamviz.answers.explanation import Explanation
from beamviz.record.entries import SURVIVING
from beamviz.record.record import Record
from beamviz.render.sentences.tokens import token_at
from beamviz.text.numbers import probability
from beamviz.text.words import count, quote

_MIN_P = 0.1
_NEGLIGIBLE_CHANCE = 1e-4


def unlucky_draw(record: Record, answer: Explanation) -> str:
    """Say how likely a text was that could have been drawn, and was not."""
    chance = answer.chance or 0.0
    samples = record.settings.samples
    words = f"{quote(answer.text)} was not drawn. Under these settings a sample has {_chance(chance)} of writing it"
    if chance < _NEGLIGIBLE_CHANCE:
        words += ", so more tries will hardly help"
    else:
        if samples > 1:
            words += f", and {count(samples, 'sample')} {_chance(1 - (1 - chance) ** samples)}"
        needed = 1 if chance >= 0.95 else math.ceil(math.log(0.05) / math.log1p(-chance))
        if needed > 1:
            words += f"; within {needed:,} tries it is 95%"
    return f"{words}.{_what_was_drawn(record, answer)}"


def _what_was_drawn(record: Record, answer: Explanation) -> str:
    """Say which token was drawn in place of the wanted one, and whether `min_p` would have removed it."""
    if answer.step is None:
        return ""
    before = answer.tokens[: answer.step - 1]
    step = record.steps[answer.step - 1]
    parent = record.key_of(before)
    drawn = [
        entry for entry in step.entries if entry["fate"] in SURVIVING and record.tree[entry["key"]]["parent"] == parent
    ]
    if not drawn:
        return ""
    taken = max(drawn, key=lambda entry: entry["priority"])
    gain = answer.sums[answer.step - 1] - (answer.sums[answer.step - 2] if before else 0)
    wanted = token_at(record, answer.tokens, answer.step)
    other = token_at(record, record.tree.tokens(taken["key"]))
    who = "the last samples on its path" if record.settings.samples > 1 else "the draw"
    words = f" At step {answer.step}, {wanted} had {probability(gain)}, and {who} took {other}, which had"
    words += f" {probability(taken['gain'])}."
    top = float(step.top_logprobs["after"][step.top_logprobs["parent"] == parent].max())
    if taken["gain"] - top < math.log(_MIN_P) <= gain - top:
        words += f" min_p={_MIN_P} removes that token and keeps yours."
    return words


def _chance(chance: float) -> str:
    # The text is possible, even if its chance is too small for a float.
    return f"a chance of {probability(math.log(max(chance, sys.float_info.min)))}"
