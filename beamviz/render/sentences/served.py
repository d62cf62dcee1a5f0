"""Put into words why a served model differs from the same model in transformers."""

from collections.abc import Sequence
from difflib import SequenceMatcher

from beamviz.analysis.compare.served.calls import ServedComparison, ServedDifference
from beamviz.analysis.compare.served.disagreement import MOST_BY_ROUNDING, Disagreement
from beamviz.record.record import Record
from beamviz.search.phrases import MORE_CONTEXT, ORIGINS, full_context_words
from beamviz.text.code import brief
from beamviz.text.html import tinted
from beamviz.text.words import count, quote

_CELL = 'style="text-align: left; vertical-align: top; white-space: pre-wrap; width: 50%"'
_ADVICE = {
    "prompt": "Give both the same prompt.",
    "template": "Give the server the tokenizer's chat template, or put what is missing into the messages.",
    "tokens": "Check the tokenizer and the special tokens of the served file.",
    "truncated_prompt": MORE_CONTEXT,
    "cut_off": MORE_CONTEXT,
    "weights": "The server has other weights, or they are quantized too coarsely: try a file with more bits.",
}


def difference_sentence(local: Record, served: Record, difference: ServedDifference) -> str:
    """Give the evidence, what a rerun then wrote and, for a cause alone, what to change."""
    if difference.kind == "unrepeatable":
        return (
            f"Asked again with the same settings, the server writes {quote(difference.served)}. Only that text can be "
            "compared, and the reason for the first is unknown."
        )
    if difference.is_served_unknown:
        return (
            f"{difference.setting} is {brief(difference.local)} in transformers. The request leaves it to the server, "
            "which does not tell its defaults."
        )
    sentences = [_evidence(local, served, difference), _rerun(difference)]
    if difference.is_cause:
        sentences.append(_advice(difference))
    return " ".join(filter(None, sentences))


def summary(comparison: ServedComparison) -> str:
    """Say what there is to say if no cause was found."""
    if any(difference.is_cause for difference in comparison.differences):
        return ""
    numbers = comparison.first_numbers
    if comparison.agrees and not comparison.differences:
        words = "The two write the same text."
        return words if numbers is None or numbers.is_rounding else f"{words} Yet {_numbers(numbers)}."
    all_were_tried = all(each.effect is not None or each.rerun is not None for each in comparison.differences)
    if comparison.is_sampled and all_were_tried:
        return "No cause was found. The two sample with other random numbers, so their texts differ by chance."
    return "No cause was found."


def side_by_side(comparison: ServedComparison) -> str:
    """Show the two prompts with their differences marked, and the server's text tinted by disagreement."""
    local, served = comparison.local_text, comparison.prompt.text
    html = ""
    if served is not None:
        cells = ["", ""]
        for is_same, *parts in _aligned(local, served):
            for side, part in enumerate(parts):
                cells[side] += tinted(part, None if is_same else 0.6, "" if is_same else "only on this side")
        html = f"<table><tr><th {_CELL}>The prompt in transformers</th><th {_CELL}>The prompt on the server</th></tr>"
        html += f"<tr><td {_CELL}>{cells[0]}</td><td {_CELL}>{cells[1]}</td></tr></table>"
    if comparison.first_numbers is not None:
        html += comparison.first_numbers.by_token.html("The server's", "transformers")
    return html


def _evidence(local: Record, served: Record, difference: ServedDifference) -> str:
    kind = difference.kind
    if kind == "setting":
        return _setting(served, difference)
    if difference.numbers is not None:
        return _judgement(difference, difference.numbers)
    if kind == "cut_off":
        return full_context_words(difference.served)
    if kind == "truncated_prompt":
        prompt = difference.served
        if prompt.dropped_messages and not prompt.is_cut:
            return f"The server left the first {count(prompt.dropped_messages, 'message')} out of the prompt."
        return (
            f"The server cut the prompt to {count(prompt.length, 'token')}, and gave no error. In transformers it has "
            f"{difference.local:,}."
        )
    if difference.local is None:
        return "The server does not show the prompt that its template makes."
    if isinstance(difference.local, int):
        read = "an unknown number of tokens" if difference.served is None else count(difference.served, "token")
        return f"The server read {read} of prompt, and transformers reads {difference.local:,}."
    if kind == "tokens":
        return _tokens(local, served, difference.local, difference.served)
    subject = "The server's prompt" if kind == "prompt" else "The prompt that the server's template makes"
    _, lacked, added = max(
        _aligned(difference.local, difference.served), key=lambda part: (not part[0], len(part[1] + part[2]))
    )
    if lacked and added:
        return f"{subject} has {quote(added, 120)} where the one in transformers has {quote(lacked, 120)}."
    return f"{subject} lacks {quote(lacked, 120)}." if lacked else f"{subject} adds {quote(added, 120)}."


def _aligned(local: str, served: str) -> list[tuple[bool, str, str]]:
    """Cut two texts into runs of lines that are the same, and runs that differ."""
    lines = local.splitlines(keepends=True), served.splitlines(keepends=True)
    return [
        (operation == "equal", "".join(lines[0][start:stop]), "".join(lines[1][other_start:other_stop]))
        for operation, start, stop, other_start, other_stop in SequenceMatcher(None, *lines).get_opcodes()
    ]


def _tokens(local: Record, served: Record, local_ids: Sequence[int], served_ids: Sequence[int]) -> str:
    blocks = SequenceMatcher(None, local_ids, served_ids, autojunk=False).get_opcodes()
    _, start, stop, served_start, served_stop = next(block for block in blocks if block[0] != "equal")

    def listed(record: Record, ids: Sequence[int]) -> str:
        return ", ".join(f"{quote(record.vocabulary.name(token))} ({token})" for token in ids[:4]) or "nothing"

    return (
        f"The server splits the prompt into other tokens. At token {start + 1} it has "
        f"{listed(served, served_ids[served_start:served_stop])}, and transformers has "
        f"{listed(local, local_ids[start:stop])}."
    )


def _setting(served: Record, difference: ServedDifference) -> str:
    name = difference.setting
    assert name is not None
    if name == "samplers":
        words = "The server applies top_p and min_p before the temperature, and transformers applies them after it."
    else:
        origin = f" ({ORIGINS[served.settings[name].origin]})" if name in served.settings else ""
        if origin and served.settings[name].origin == "default":
            origin = ""
        words = (
            f"{name} is {brief(difference.served)} on the server{origin} and {brief(difference.local)} in transformers."
        )
    if difference.effect is not None:
        words += f" That alone changes a token of a text like this one in {difference.effect:.0%} of samples."
    return words


def _judgement(difference: ServedDifference, numbers: Disagreement) -> str:
    if difference.kind == "weights" and difference.is_cause:
        return f"With the same prompt, {_numbers(numbers)}. Rounding stays below {MOST_BY_ROUNDING} on average."
    if difference.kind == "weights":
        return f"The prompts could not be shown to be the same, and {_numbers(numbers)}."
    if difference.is_cause:
        return (
            f"With the same prompt, {_numbers(numbers)}. That is rounding, as by another dtype or by "
            "8-bit weights, and it decides a near tie the other way."
        )
    return f"The numbers agree as far as rounding allows: {_numbers(numbers)}."


def _numbers(numbers: Disagreement) -> str:
    return (
        f"the log-probabilities differ by {numbers.mean:.2g} on average and by up to {numbers.largest:.2g}, and the "
        f"likeliest token differs at {numbers.flips} of {count(numbers.positions, 'step')}"
    )


def _rerun(difference: ServedDifference) -> str:
    if difference.rerun is None:
        is_untested = difference.numbers is None and difference.effect is None and not difference.is_cause
        return "No rerun without that difference was possible." if is_untested else ""
    record = difference.rerun.record
    if not difference.is_cause:
        return "Removing that difference was not shown to change the output."
    if difference.agrees:
        return "Without that difference, both write the same text."
    side = "the server" if record.execution.is_served else "transformers"
    return f"Without that difference, {side} writes {quote(record.output_text(record.winner))}."


def _advice(difference: ServedDifference) -> str:
    if difference.setting == "samplers":
        return "Use temperature=1 on both, or put the temperature first among the server's samplers."
    if difference.kind == "setting":
        return f"Give both the same {difference.setting}."
    return _ADVICE.get(difference.kind, "")
