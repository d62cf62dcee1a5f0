"""The table of a step: each candidate's arithmetic, where the cut line fell, and what was banned.

This module builds the rows, and viewer.js draws them.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

from beamviz.answers.explanation import Explanation
from beamviz.record.characters import Group, group_tokens, readable, unfinished_bytes
from beamviz.record.entries import RULED_OUT, SURVIVING, End, Fate, final_score
from beamviz.record.record import Record
from beamviz.record.step import NextToken, Step
from beamviz.render.node_index import IndexedCandidate, NodeIndex, node_index_of
from beamviz.render.sentences.steps import CLOSE_CALL_WORDS, LEAST_READABLE
from beamviz.render.style import group_name
from beamviz.text.numbers import percent, written_scores
from beamviz.text.words import count, visible, visible_mid_text

_LEAST_WRITTEN = math.log(1e-6)  # as a percentage, even beside likelier candidates
_TAIL_BYTES = 72
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_MOST_RIVALS = 11  # viewer.js shortens a longer ranking
_BY_FORKS: dict[str | None, str] = {"ban": "banned by you", "force": "another is forced"}
_NOTES: dict[int, str] = {
    Fate.FINISHED: "finished",
    Fate.CUT_OFF: "",
    Fate.EOS_RANKED_LOW: "dropped, since only the best few may end",
    Fate.EVICTED: "finished, but the results are all better",
}


class RankingRow(NamedTuple):
    """One row of a ranking. viewer.js reads the fields by position.

    Attributes
    ----------
    kind
        ``kept``, ``pruned``, ``banned`` or ``taken``, perhaps followed by ``wanted``; each word becomes a CSS class. A
        row of kind ``cut`` or ``group`` is a divider and has only a `note`.
    before, token
        The end of the text before the candidate, and the candidate's token.
    cells
        What it has in each of the ranking's columns.
    target
        What a click on the row sends, such as ``node:<key>``. It is empty if the row cannot be clicked.
    """

    kind: str
    rank: int | str = ""
    before: str = ""
    token: str = ""
    cells: Sequence[str] = ()
    note: str = ""
    target: str = ""


class Ranking(NamedTuple):
    """A table. `title` heads its column of texts. A column that has a sign such as ``×`` has no heading."""

    title: str
    columns: list[str]
    rows: list[RankingRow]


class _Arithmetic:
    """Writes beam × token = together for the candidates of one step, or adds logarithms where those are too small.

    There is a column for the rules if any acted, and there are two for a length penalty if any text ends.
    """

    def __init__(self, candidates: list[IndexedCandidate], penalty: float) -> None:
        ranked = [candidate for candidate in candidates if candidate.fate != Fate.BANNED]
        sums = [candidate.score for candidate in ranked]
        self._penalty = penalty
        self._in_logs = max(sums, default=0) < LEAST_READABLE or min(sums, default=0) < _LEAST_WRITTEN
        self._has_rule = any(
            candidate.rule or abs(candidate.gain - candidate.log_prob) > 1e-3 for candidate in candidates
        )
        self._has_samples = any(candidate.count for candidate in ranked)
        finals = [final_score(each.score, each.depth, penalty) for each in ranked if _is_scored(each) and penalty]
        self._scores = written_scores(finals, 2)
        self.columns = ["beam", "", "token", *(["", "rule"] if self._has_rule else []), ""]
        self.columns += ["log sum"] if self._in_logs else ["together", "log"]
        if self._has_samples:
            self.columns.append("samples")
        elif finals:
            self.columns += ["length penalty", "score"]

    def cells(self, candidate: IndexedCandidate) -> list[str]:
        """A figure that is only an upper bound, because a server did not list a token, starts with ``<``."""
        assert candidate.parent is not None
        is_banned = candidate.fate == Fate.BANNED
        total = -math.inf if is_banned else candidate.score
        beam = candidate.parent.score if is_banned else total - candidate.gain
        write, sign = (_logarithm, "+") if self._in_logs else (_percentage, "×")
        cells = [
            "<" * candidate.parent.sum_is_bound + write(beam),
            sign,
            "<" * candidate.is_bound + write(candidate.log_prob),
        ]
        if self._has_rule:
            change = -math.inf if is_banned else candidate.gain - candidate.log_prob
            cells += [sign, _logarithm(change) if self._in_logs else f"{math.exp(min(change, 700)):.2g}"]
        cells += ["=", "<" * candidate.sum_is_bound + write(total)]
        if not self._in_logs:
            cells.append(_logarithm(total))
        if self._has_samples:
            cells.append(str(candidate.count))
        elif _is_scored(candidate) and self._scores:
            score = final_score(total, candidate.depth, self._penalty)
            cells += [f"÷ {candidate.depth**self._penalty:.4g} =", self._scores[score]]
        return cells


def _is_scored(candidate: IndexedCandidate) -> bool:
    """Whether a candidate ends a text, and so competes by its final score."""
    return candidate.fate in (Fate.FINISHED, Fate.CUT_OFF, Fate.EVICTED)


def _percentage(log_prob: float) -> str:
    percentage = 100 * math.exp(min(log_prob, 700))
    if 99.5 <= percentage < 99.95:
        return f"{percentage:.1f}%"
    return f"{percentage:.0f}%" if percentage >= 9.95 else f"{percentage:.2g}%"


def _logarithm(value: float) -> str:
    return "-∞" if value == -math.inf else f"{round(value, 2) + 0.0:.2f}"  # adding zero turns -0.0 into 0.0


def step_ranking(record: Record, node_index: NodeIndex, number: int, wanted: Explanation | None = None) -> Ranking:
    """Rank the candidates of step `number`, one beam group after another, and mark the `wanted` text among them."""
    step = record.steps[number - 1]
    candidates = node_index.steps[number - 1]
    arithmetic = _Arithmetic(candidates, record.settings_at(number).length_penalty)
    ranked = [candidate for candidate in candidates if candidate.fate != Fate.BANNED]
    groups = sorted({candidate.group for candidate in ranked})
    rows: list[RankingRow] = []
    for group in groups:
        if len(groups) > 1:
            rows.append(RankingRow("group", note=f"group {group_name(group)}"))
        members = [candidate for candidate in ranked if candidate.group == group]
        members.sort(key=lambda candidate: (-candidate.count, candidate.rank))
        listed = [_row(record, node_index, each, arithmetic) for each in members]
        rows += listed if step.counted else _with_cut(record, step, members, listed)
    rows += [_row(record, node_index, each, arithmetic) for each in candidates if each.fate == Fate.BANNED]
    if wanted is not None:
        rows = _with_wanted(record, step, rows, wanted)
    return Ranking(f"Step {number}", arithmetic.columns, rows)


def next_token_ranking(record: Record, title: str, parent: int, tokens: Sequence[NextToken]) -> Ranking:
    """List the likeliest tokens after the node `parent`. A click on one forks from it."""
    node_index = node_index_of(record)
    candidate = node_index.by_key[parent]
    rows = []
    for each in tokens:
        character = node_index.character_after(candidate, each.token)
        rows.append(_token_row(record, parent, character, each, _has_bound(candidate, each.token)))
    return Ranking(title, ["probability"], rows)


def alternatives(record: Record, candidate: IndexedCandidate) -> Ranking:
    """List what the model might have written instead of a candidate, and the candidate itself.

    If the candidate ends a character of several tokens, the model could have gone another way at each of them. So every
    row is a text from the start of the character, with the joint probability of its tokens.
    """
    node_index = node_index_of(record)
    path = candidate.last(len(node_index.character(candidate)))
    rivals: list[tuple[float, RankingRow]] = []
    written: Group = ()
    log_prob = gain = 0.0
    is_bound = False
    for each in path:
        assert each.parent is not None
        step = record.steps[each.step - 1]
        top_logprobs = step.top_logprobs[step.top_logprobs["parent"] == each.parent.key]
        for entry in record.read_top_logprobs(top_logprobs, step.rules):
            if entry.token != each.token:
                joint = replace(entry, before=log_prob + entry.before, after=gain + entry.after)
                rival_is_bound = is_bound or _has_bound(each.parent, entry.token)
                row = _token_row(record, each.parent.key, (*written, entry.token), joint, rival_is_bound)
                rivals.append((joint.before, row))
        written += (each.token,)
        log_prob += each.log_prob
        gain += each.gain
        is_bound = is_bound or each.is_bound

    rule = next((each.rule for each in path if each.rule), None)
    taken = _token_row(record, 0, written, NextToken(candidate.token, "", log_prob, gain, rule), is_bound)
    rivals = heapq.nlargest(_MOST_RIVALS, rivals, key=itemgetter(0))
    rows = sorted([(log_prob, taken._replace(kind="taken", target="")), *rivals], key=itemgetter(0), reverse=True)
    if len(path) == 1:
        title = f"Token {candidate.depth}, “{node_index.name(candidate)}”, and its rivals"
    else:
        title = f"Tokens {path[0].depth} to {candidate.depth}, “{node_index.name(candidate)}”, and their rivals"
    return Ranking(title, ["probability"], [row for _, row in rows])


def _has_bound(parent: IndexedCandidate, token: int) -> bool:
    """Whether the recorded probability of `token` after `parent` is only an upper bound."""
    return any(child.is_bound and child.token == token for child in parent.kept)


def _token_row(record: Record, parent: int, tokens: Group, entry: NextToken, is_bound: bool) -> RankingRow:
    """The row for a possible token after the node `parent`. It shows `tokens`, of which that token is the last."""
    kind = "kept"
    figure = percent(entry.before)
    notes = []
    if is_bound:
        figure = "<" + figure.removeprefix("<")
        notes.append("not listed by the server")
    if begun := unfinished_bytes(record.vocabulary, tokens):
        notes.append(f"a character that starts with {begun.hex(' ').upper()}")
    if entry.after <= RULED_OUT / 2:
        kind = "banned"
        notes.append(_ban_words(entry.rule))
    elif entry.rule:
        notes.append(f"{entry.rule} made it {percent(entry.after)}")
    name = visible(_text(record, tokens)) or "∅"
    target = f"from:{parent}:{entry.token}"
    return RankingRow(kind, "", "", name, [figure], "; ".join(notes), target)


def _text(record: Record, tokens: Group) -> str:
    """The text of a character's tokens, or the id of a token whose text is not known."""
    data = b"".join(map(record.vocabulary.piece, tokens))
    return readable(data) if tokens[-1] in record.vocabulary.pieces else record.vocabulary.name(tokens[-1])


def _ban_words(rule: str | None) -> str:
    return _BY_FORKS.get(rule) or f"banned by {rule or 'the model'}"


def _row(record: Record, node_index: NodeIndex, candidate: IndexedCandidate, arithmetic: _Arithmetic) -> RankingRow:
    before, token = _split(record, node_index, candidate)
    cells, target = arithmetic.cells(candidate), f"node:{candidate.key}"
    if candidate.fate == Fate.BANNED:
        return RankingRow("banned", "⊘", before, token, cells, _ban_words(candidate.rule), target)
    kind = "kept" if candidate.fate in SURVIVING else "pruned"
    ending = "" if candidate.end == End.LENGTH else _NOTES.get(candidate.fate, "")
    note = "; ".join(filter(None, [candidate.rule and f"changed by {candidate.rule}", ending]))
    return RankingRow(kind, "" if candidate.count else candidate.rank, before, token, cells, note, target)


def _split(record: Record, node_index: NodeIndex, candidate: IndexedCandidate) -> tuple[str, str]:
    """Return the end of the text before a candidate's character, and that character, both ready to show."""
    character = node_index.character(candidate)
    parent = candidate.parent if len(character) == 1 else candidate.last(len(character))[0].parent
    assert parent is not None
    tail = _tail(record, parent)
    is_clipped = len(tail) == _TAIL_BYTES
    before = readable(tail.lstrip(_CONTINUATION_BYTES) if is_clipped else tail)
    if is_clipped:
        before = "…" + before[before.find(" ", 0, 12) + 1 :]
    elif record.vocabulary.trims:
        before = before.removeprefix(" ")
    name = readable(b"".join(map(record.vocabulary.piece, character)))
    if not name.strip():
        return visible(before), visible(name, spaces=True) or node_index.name(candidate)
    return visible(before), visible_mid_text(name)


def _tail(record: Record, candidate: IndexedCandidate) -> bytes:
    """The last bytes of a candidate's text. They are cached on each candidate, so a long text is decoded once."""
    unknown = []
    while candidate.tail is None and candidate.parent is not None:
        unknown.append(candidate)
        candidate = candidate.parent
    tail = candidate.tail or b""
    for each in reversed(unknown):
        each.tail = tail = (tail + record.vocabulary.piece(each.token))[-_TAIL_BYTES:]
    return tail


def _with_cut(
    record: Record, step: Step, candidates: list[IndexedCandidate], rows: list[RankingRow]
) -> list[RankingRow]:
    """Insert the cut line under the last candidate that survived, with the gap between the rows on either side.

    There is no such line if a candidate above that one was pruned, which can happen when beams are sampled.
    """
    last = max((rank for rank, candidate in enumerate(candidates, 1) if candidate.fate in SURVIVING), default=0)
    if not 0 < last < len(candidates) or any(candidate.fate == Fate.PRUNED for candidate in candidates[:last]):
        return rows
    kept = sum(candidate.fate == Fate.KEPT for candidate in candidates)
    words = f"{count(kept, record.shape.row)} kept" if kept else "the rest are dropped"
    if step.margin is not None:
        gap = candidates[last - 1].score - candidates[last].score
        is_close_call = step.close_call is not None and math.isclose(gap, step.margin, abs_tol=1e-6)
        words += (
            f"; the next missed by {CLOSE_CALL_WORDS[str(step.close_call)] if is_close_call else f'{gap:.3f} in log'}"
        )
    return [*rows[:last], RankingRow("cut", note=words), *rows[last:]]


def _with_wanted(record: Record, step: Step, rows: list[RankingRow], wanted: Explanation) -> list[RankingRow]:
    """Highlight the wanted text's row. If the text was lost at this step without being a candidate, add a row."""
    tokens = wanted.tokens[: step.depth]
    if len(tokens) < step.depth:
        return rows
    target = f"node:{record.key_of(tokens)}"
    if any(row.target == target for row in rows) or step.depth != wanted.step:
        return [row._replace(kind=f"{row.kind} wanted") if row.target == target else row for row in rows]
    character = group_tokens(record.vocabulary, tokens)[-1]
    before = visible(record.vocabulary.spell(tokens[: -len(character)]))[-_TAIL_BYTES:]
    token = visible_mid_text(_text(record, character))
    if wanted.verdict == "banned" or len(wanted.sums) < step.depth:
        return [*rows, RankingRow("banned wanted", "⊘", before, token, note=_ban_words(wanted.rule))]
    note = f"the wanted text, with a log-probability of {wanted.sums[step.depth - 1]:.2f}"
    return [*rows, RankingRow("pruned wanted", wanted.rank or "", before, token, note=note)]
