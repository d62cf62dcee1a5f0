"""What a candidate's tooltip says: its fate, and the arithmetic behind it."""

import math

from beamviz.analysis.narrate import CLOSE_CALL_WORDS, END_WORDS, FATE_WORDS, arithmetic, count, rule_words
from beamviz.figures.layout import Cell
from beamviz.record.entries import End, Fate
from beamviz.record.record import Record


def explain_cell(record: Record, cell: Cell) -> list[str]:
    """Lines of plain text about one candidate."""
    step = record.steps[cell.step - 1]
    entry, fate = step.entries[cell.place], Fate(cell.fate)
    rule = step.rule_name(int(entry["rule"]))
    lines = [f"id {cell.token}, probability {math.exp(cell.log_prob):.3g}, log {cell.log_prob:.3f}"]
    if fate == Fate.BANNED:
        return [*lines, f"banned by {rule_words(record, str(rule), record.tree.tokens(cell.key))}"]
    if rule:
        lines.append(f"{rule} made that {cell.gain:.3f}")
    before = round(cell.score - cell.gain, 3) + 0.0
    lines.append(f"sum: {before:.3f} {'+' if cell.gain > 0 else '-'} {abs(cell.gain):.3f} = {cell.score:.3f}")
    if step.counted:
        return [*lines, f"drawn by {count(int(entry['priority']), 'sample')}"]
    verdict = f"rank {entry['rank']}, {FATE_WORDS[fate]}"
    if step.cut is not None and fate in (Fate.KEPT, Fate.PRUNED):
        gap = cell.score - step.cut
        verdict += f": {abs(gap):.3f} {'above' if gap > 0 else 'below'} the cut" if gap else ": on the cut line"
        if step.close_call and step.margin is not None and abs(gap) <= step.margin:
            verdict += f", by {CLOSE_CALL_WORDS.get(step.close_call)}"
    lines.append(verdict)
    if entry["end"] and fate != Fate.PRUNED:
        penalty = record.settings_at(cell.step).length_penalty
        lines.append(f"{END_WORDS[End(entry['end'])]}; score {arithmetic(cell.score, step.depth, penalty)}")
    return lines
