"""What a diagnosis returns: its causes, workarounds and notes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from html import escape
from typing import Any

from beamviz.answers.base import Answer, plain
from beamviz.answers.difference import Difference, as_table
from beamviz.answers.explanation import Fix
from beamviz.text.html import literal


@dataclass(unsafe_hash=True, repr=False)
class Finding(Answer):
    """A cause of what is wrong with a call, or a note about the call. ``str()`` gives it in plain words.

    Attributes
    ----------
    kind
        A short name, such as ``right_padding``, or ``setting`` for any setting that has no kind of its own.
    is_cause
        Whether a rerun or a measurement showed it to be a cause. If not, it is a note, which is a fact with no
        advice, or a workaround.
    sentence
        The evidence. For a cause it goes on with what to change, and with what a rerun then wrote.
    step
        The step of the output at which it shows, if there is one.
    setting
        The name of the setting at fault, if there is one.
    symptoms
        What it was shown to cause, such as ``empty`` or ``loop``.
    positions
        Where in the prompt it is, as indices into the ``input_ids``. It is empty if it has no one place there.
    is_workaround
        Whether its change hides the fault without showing where that comes from, as a ban on repetition ends a loop.
    rows
        In a comparison of two sets of runs, the rows that have it.
    """

    kind: str
    is_cause: bool
    sentence: str
    step: int | None = None
    setting: str | None = None
    symptoms: tuple[str, ...] = ()
    _make_fixed: Callable[[], Any] | None = field(default=None, compare=False)
    positions: tuple[int, ...] = ()
    is_workaround: bool = False
    rows: tuple[int, ...] = ()

    @property
    def can_be_fixed(self) -> bool:
        """Whether `fixed` is a search."""
        return self._make_fixed is not None

    @property
    def label(self) -> str:
        """The kind, and what the finding is if it is no cause."""
        return self.kind if self.is_cause else f"{self.kind} ({'workaround' if self.is_workaround else 'note'})"

    @cached_property
    def fixed(self) -> Any:
        """The `Search` with this one thing changed, or None if there is none. Taking it adds it to the branches.

        Any other causes are among that search's ``answers``, and their fixes add to this one.
        """
        return None if self._make_fixed is None else self._make_fixed()

    def __str__(self) -> str:
        return self.sentence

    def __repr__(self) -> str:
        return f"{self.label}: {self.sentence}"


class Findings(list[Finding], Answer):
    """A list of the causes and then the notes. It prints as sentences.

    Attributes
    ----------
    symptoms
        What is wrong with the output, worst first, such as ``empty`` or ``loop``.
    summary
        Whether no cause was found, and which reruns were made.
    fix
        The changes for all the causes together, if a rerun was made with them. With several, it is printed last.
    has_reruns
        Whether experiments were made.
    differences
        How the call differs from what it was compared with, and whether each of those differences mattered.
    """

    _fields = ("symptoms", "summary", "fix", "has_reruns", "differences")

    def __init__(
        self,
        findings: Iterable[Finding],
        symptoms: tuple[str, ...],
        summary: str,
        fix: Fix | None = None,
        has_reruns: bool = True,
        differences: Iterable[Difference] = (),
    ) -> None:
        super().__init__(findings)
        self.symptoms = symptoms
        self.summary = summary
        self.fix = fix
        self.has_reruns = has_reruns
        self.differences = list(differences)

    def to_dict(self) -> dict[str, Any]:
        return {"findings": plain(list(self))} | super().to_dict()

    def __repr__(self) -> str:
        before, after = self._summary_lines()
        return "\n".join([*before, *map(repr, self), *after])

    def html(self) -> str:
        items = []
        for finding in self:
            label = f"<b>{escape(finding.kind)}</b>" if finding.is_cause else escape(finding.label)
            items.append(f"<li>{label}: {literal(finding.sentence)}</li>")
        before, after = ("".join(f"<p>{literal(line)}</p>" for line in lines) for lines in self._summary_lines())
        return before + (f"<ul>{''.join(items)}</ul>" if items else "") + after + as_table(self.differences)

    def _summary_lines(self) -> tuple[list[str], list[str]]:
        """Return the lines to print before and after the findings. The summary comes first if there is no cause."""
        lines = [self.summary] if self.summary else []
        causes = sum(finding.is_cause for finding in self)
        if self.fix is not None and causes > 1:
            lines.append(self.fix.sentence)
        return ([], lines) if causes else (lines, [])
