"""Put the causes that many rows share into words."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from beamviz.analysis.diagnose.findings import Diagnosis
from beamviz.analysis.diagnose.kinds import Symptom
from beamviz.analysis.diagnose.many_rows import CompleteFix, SharedCause
from beamviz.analysis.diagnose.outcomes import Row
from beamviz.analysis.diagnose.suspect import Proof
from beamviz.render.sentences.diagnosis import finding_sentence, fix_advice, symptom_sentence, what_remains
from beamviz.text.words import count, listed_rows

_MOST_HINTS = 3
COMPLETE_FIX = "The complete fix:"


@dataclass(frozen=True)
class ReportCause:
    """A cause that some `rows` share. `headline` says what it spoils, and `details` give the evidence and the fix."""

    kind: str
    setting: str | None
    rows: tuple[int, ...]
    headline: str
    details: tuple[str, ...] = ()


def report_cause(
    cause: SharedCause, diagnosis: Diagnosis, fix: CompleteFix | None, total: int, location: str
) -> ReportCause:
    """Word a cause that was looked for in `total` rows. `diagnosis` and `location` are those of its first row."""
    suspect, rows = cause.suspect, tuple(sorted(cause.conclusions))
    headline = f"{_subject(cause)} spoils {len(rows)} of {count(total, 'row')}{_effect_of_fix(cause, fix)}."
    sentence = finding_sentence(
        diagnosis.case, cause.conclusions[cause.first_row], is_whole_fix=len(diagnosis.causes) < 2
    )
    details = [f"Row {cause.first_row}: {sentence}"]
    where = f" The call is at {location}." if location else ""
    details.append(f"It affects {listed_rows(rows)}.{where}")
    return ReportCause(suspect.kind, suspect.setting, rows, headline, tuple(details))


def complete_fix_sentence(fix: CompleteFix, diagnoses: Mapping[int, Diagnosis]) -> str:
    """Give the changes for all the causes together, and what they did on all the rows."""
    advice = fix_advice([(diagnoses[cause.first_row].case, cause.suspect) for cause in fix.causes])
    verb = "passes" if len(fix.passing) == 1 else "pass"
    return f"{COMPLETE_FIX} {advice} With it, {len(fix.passing)} of {count(len(fix.rows), 'row')} {verb}{_harm(fix)}."


def dismissed_cause(cause: SharedCause) -> str:
    """Say why something that seemed to be a cause in some rows is none. It is a note, so it gives no advice."""
    subject, helped = _subject(cause), count(len(cause.conclusions), "row")
    if cause.is_refuted:
        return f"{subject} seemed to spoil {helped}, but that did not hold when it was run as generate runs it."
    return f"{subject} is not counted as a cause: changing it helps {helped} and harms {cause.harmed}."


def ignored_cause(cause: SharedCause) -> str:
    """Say that a cause was found which the user has asked not to count."""
    return f"{cause.suspect.kind} was found in {count(len(cause.conclusions), 'row')}, and is ignored."


def why_not_checked(row: Row) -> str | None:
    """Say what could not be done that might have shown a fault in a row."""
    if row.failure is not None or not row.untried:
        return row.failure
    suspect, reason = row.untried[0]
    if suspect.proof is Proof.UNCHECKED:
        return reason
    sentence = reason[:1].upper() + reason[1:].rstrip(".")
    return f"The rerun for {suspect.setting or suspect.kind} could not be made. {sentence}."


def open_questions(rows: Sequence[Row], with_cause: Set[int]) -> list[str]:
    """Say which rows failed without a cause, were not checked, or passed with a note.

    `with_cause` holds the numbers of the rows that have a cause.
    """
    templates: dict[tuple[str, str], list[int]] = {}  # the rows of each note, by the words before and after them
    hints: dict[str, str] = {}  # one of each kind
    for row in rows:
        if row.problems and row.number not in with_cause:
            opening = "No cause was found for" if row.is_investigated else "No cause was looked for in"
            templates.setdefault((opening, f" ({', '.join(sorted(row.problems))})."), []).append(row.number)
            for sentence in _hints(row):
                hints.setdefault(sentence.partition(":")[0], f"Row {row.number}: {sentence}")
        if (reason := why_not_checked(row)) is not None:
            opening = "Not fully checked:" if row.problems or row.number in with_cause else "Not checked:"
            templates.setdefault((opening, f". {reason}"), []).append(row.number)
        elif row.no_reruns is not None:
            templates.setdefault(("No rerun was made for", f". {row.no_reruns}"), []).append(row.number)
        elif row.status(row.number in with_cause) == "passed" and row.notes:
            ending = f", which passed ({', '.join(row.notes)})."
            templates.setdefault(("diagnose() has a note on", ending), []).append(row.number)
    notes = [f"{opening} {listed_rows(numbers)}{ending}" for (opening, ending), numbers in templates.items()]
    return notes + list(hints.values())[:_MOST_HINTS]


def _hints(row: Row) -> list[str]:
    """Say what is known of a row that failed with no cause: the error of `expected`, and what helped."""
    assert row.diagnosis is not None
    case, hints = row.diagnosis.case, [what_remains(row.diagnosis)]
    if row.judge is not None and row.judge.error(case.output_text):
        hints.append(symptom_sentence(case, Symptom.UNEXPECTED))
    hints += [finding_sentence(case, each) for each in row.diagnosis.conclusions if each.is_workaround]
    return list(filter(None, hints))


def more_requests(rows: int, requests: int) -> str:
    """Say what more could be learned of some rows that were judged by their replies alone."""
    return (
        f"The replies alone were checked in {count(rows, 'row')}. About {count(requests, 'more request')} would give "
        "each token's probability and rivals, and would try which setting causes a failure."
    )


def _subject(cause: SharedCause) -> str:
    return (cause.suspect.subject or cause.suspect.kind).rstrip(",")


def _effect_of_fix(cause: SharedCause, fix: CompleteFix | None) -> str:
    """With several causes, what their fixes do together is told once, at the end."""
    if fix is None or fix.causes != [cause]:
        return ""
    how = "without it" if cause.suspect.subject and not any(cause.suspect.settings.values()) else "with the fix"
    passing = len(fix.passing & cause.conclusions.keys())
    return f"; {how} {passing} of them {'passes' if passing == 1 else 'pass'}{_harm(fix)}"


def _harm(fix: CompleteFix) -> str:
    if fix.worse:
        return f", but {listed_rows(fix.worse)} {'gets' if len(fix.worse) == 1 else 'get'} worse"
    return " and none gets worse" if fix.others_changed else ""
