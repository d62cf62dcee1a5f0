"""Lists the answers that a record holds, so that a page, a picture or a reopened file can show all of them."""

from beamviz.answers.base import Answer
from beamviz.answers.explanation import Explanation
from beamviz.answers.finding import Finding, Findings
from beamviz.answers.odds import Odds
from beamviz.backends.user_call import PADDED_ON_THE_RIGHT
from beamviz.record.record import Record
from beamviz.text.html import literal
from beamviz.text.words import visible


def every_answer(record: Record) -> list[Answer]:
    """The answers of `why_not`, and then the others. A question that was asked again has only its latest answer.

    Findings that were made without reruns are left out once there are findings with them.
    """
    explanations = {(each.text, each.tokens): record.latest_with_fix(each) for each in record.explanations}
    has_reruns = any(isinstance(each, Findings) and each.has_reruns for each in record.answers)
    answers: dict[object, Answer] = {}
    for answer in record.answers:
        if isinstance(answer, Odds):
            answers[answer.outcome, answer.passing] = answer  # two functions can have the same name
        elif not (has_reruns and isinstance(answer, Findings) and not answer.has_reruns):
            answers[answer.html()] = answer
    return [*explanations.values(), *answers.values()]


def all_findings(record: Record) -> tuple[list[Finding], Findings | None]:
    """What the diagnoses of a record have found, causes first and each thing once; and the latest diagnosis."""
    diagnoses = [answer for answer in record.answers if isinstance(answer, Findings)]
    diagnoses = [each for each in diagnoses if each.has_reruns] or diagnoses
    found: dict[tuple[str, str | None], Finding] = {}
    for finding in (finding for diagnosis in reversed(diagnoses) for finding in diagnosis):
        found.setdefault((finding.kind, finding.setting), finding)
    return sorted(found.values(), key=lambda finding: not finding.is_cause), diagnoses[-1] if diagnoses else None


def other_notices(record: Record, findings: list[Finding]) -> list[str]:
    """The record's notices, apart from those that a finding says too."""
    said = [finding.sentence for finding in findings]
    if any(finding.kind == "right_padding" for finding in findings):
        said.append(PADDED_ON_THE_RIGHT)
    return [notice for notice in record.notices if not any(notice in sentence for sentence in said)]


def answer_html(answer: Answer) -> str:
    """An answer as HTML, in which the texts of the user and the model are shown literally."""
    return literal(visible(str(answer))) if isinstance(answer, Explanation) else answer.html()


def answer_lines(answer: Answer) -> list[str]:
    """An answer as paragraphs of plain text."""
    lines = [str(answer)] if isinstance(answer, Explanation) else repr(answer).split("\n")
    return [visible(line.strip()) for line in lines]
