"""Put the causes that many rows share into words."""

from collections.abc import Mapping
from dataclasses import dataclass

from beamviz.analysis.diagnose.findings import Diagnosis
from beamviz.analysis.diagnose.many_rows import CompleteFix, SharedCause
from beamviz.render.sentences.diagnosis import finding_sentence, fix_advice
from beamviz.text.words import count, listed_rows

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
