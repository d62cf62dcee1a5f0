"""The Findings tab: causes with their fixes, notes and notices, each said once."""

import functools
from typing import Any

import ipywidgets as w

from beamviz.api import Finding
from beamviz.backends.idle_settings import is_default_beam_sampling, notices, without_effect
from beamviz.backends.user_call import PADDED_ON_THE_RIGHT
from beamviz.record.record import Record
from beamviz.record.settings import WARPERS, Settings
from beamviz.render.answers import all_findings, other_notices
from beamviz.render.prompt_tokens import prompt_pieces
from beamviz.text.code import as_keywords
from beamviz.widget import panels
from beamviz.widget.controls import (
    Action,
    Part,
    Shared,
    Suggestion,
    SuggestionList,
    button,
    row,
    set_shown,
    styled,
)
from beamviz.widget.row_list import RowList, is_finding_of

_SOME_BEAMS = 4


class FindingsTab(Part):
    """Lists what is wrong with the current branch and, if there are captured `rows`, the causes that they share.

    `count` is the number of things that it lists. Only a cause or a workaround has a button that applies it.
    """

    def __init__(self, shared: Shared, rows: RowList | None) -> None:
        super().__init__(shared)
        self._rows = rows
        self.count = 0
        self._list = SuggestionList(self._run_action, "bv-notice")
        self._summary = w.HTML()
        tooltip = "Rerun the call with changes, to find the fewest that put it right"
        self._find = button("Find the cause", self._run_action, self._find_cause, tooltip)
        tooltip = "Diagnose all the rows together, and group them by cause"
        self._find_all = button("Find the causes in all rows", self._run_action, self._find_causes, tooltip)
        self.widget = styled(w.VBox([self._list.widget, self._summary, row(self._find_all, self._find)]), "bv-findings")

    def update(self) -> None:
        """Set the list and the buttons from the view model."""
        view_model, record = self._view_model, self._view_model.record
        findings = view_model.findings()
        report = None if self._rows is None else self._rows.runs.latest_report
        shared, own = self._shared_causes(findings)
        suggestions = [*shared, *((_words(finding), self._actions(finding)) for finding in own)]
        suggestions += self._notices(other_notices(record, findings))
        self._list.show((record, list(map(id, findings)), id(report)), suggestions)
        self.count = len(suggestions)

        diagnosis = all_findings(record)[1]
        if report is not None:
            sentences = [report.splitlines()[0], *report.notes]
        elif diagnosis is not None and diagnosis.has_reruns:
            has_several = diagnosis.fix is not None and sum(finding.is_cause for finding in diagnosis) > 1
            sentences = [diagnosis.fix.sentence if diagnosis.fix and has_several else "", diagnosis.summary]
        elif suggestions:
            sentences = []
        else:
            sentences = [
                "Nothing was noticed without a rerun." if view_model.search.done else "The search has not ended."
            ]
        self._summary.value = panels.block("bv-summary", " ".join(filter(None, sentences)))
        has_fix = diagnosis is not None and diagnosis.has_reruns and any(each.can_be_fixed for each in findings)
        set_shown(self._find, view_model.has_model and not has_fix)
        set_shown(self._find_all, self._rows is not None and view_model.has_model)  # a server may have failed midway

    def _shared_causes(self, findings: list[Finding]) -> tuple[list[Suggestion], list[Finding]]:
        """Describe each cause of the report, by this row if it has it. Also return the findings that are left."""
        rows = self._rows
        if rows is None or rows.runs.latest_report is None:
            return [], findings
        suggestions: list[Suggestion] = []
        for group in rows.runs.latest_report.groups:
            own = next((finding for finding in findings if is_finding_of(finding, group)), None)
            findings = [finding for finding in findings if finding is not own]
            actions = {} if own is None else self._actions(own)
            words = f"{group.headline} {group.details[0] if own is None else own.sentence}"
            if rows.open_fixes(group):
                actions = {"Fix these rows": functools.partial(rows.fix, group)} | actions
            elif rows.has_fixed(group):
                words = f"{group.headline} Its fix was run in new branches of those rows."
            suggestions.append((words, actions))
        return suggestions, findings

    def _actions(self, finding: Finding) -> dict[str, Action]:
        view_model = self._view_model
        actions: dict[str, Action] = {}
        if (finding.is_cause or finding.is_workaround) and finding.can_be_fixed:
            label = "Fix it" if finding.is_cause else "Use the workaround"
            actions[label] = functools.partial(view_model.apply_finding_fix, finding)
        if finding.positions:
            actions["Show in the prompt"] = functools.partial(view_model.show_prompt, finding)
        if finding.step and finding.step <= len(view_model.record.steps):
            actions[f"Show step {finding.step}"] = functools.partial(view_model.show_step, finding.step)
        return actions

    def _notices(self, sentences: list[str]) -> list[Suggestion]:
        """Give each notice the actions that follow its advice. Those about settings share one entry."""
        record, run_with = self._view_model.record, self._view_model.run_with
        about_settings = [sentence for sentence in notices(record.settings) if sentence in sentences]
        suggestions: list[Suggestion] = []
        if about_settings:
            advised = _advised_settings(record.settings)
            actions: dict[str, Action] = {
                f"Set {as_keywords(each)}": functools.partial(run_with, **each) for each in advised
            }
            suggestions.append((" ".join(about_settings), actions))
        for sentence in sentences:
            if sentence == PADDED_ON_THE_RIGHT and (ids := _without_right_padding(record)):
                suggestions.append((sentence, {"Leave out the padding": functools.partial(run_with, prompt=ids)}))
            elif sentence not in about_settings:
                suggestions.append((sentence, {}))
        return suggestions if self._view_model.has_model else [(sentence, {}) for sentence, _ in suggestions]

    def _find_cause(self) -> None:
        self._apply_edits()
        self._show_status("Running the call again, with changes…")
        self._view_model.find_cause()

    def _find_causes(self) -> None:
        assert self._rows is not None
        self._show_status("Running the rows again, with changes…")
        self._rows.runs.report(progress=False)


def _words(finding: Finding) -> str:
    return finding.sentence if finding.is_cause else f"Note: {finding.sentence}"


def _advised_settings(settings: Settings) -> list[dict[str, Any]]:
    """List the changes that would give an idle setting its effect, or turn beam sampling into plain sampling."""
    idle = {name for name in without_effect(settings) if settings[name].origin != "pipeline"}
    advised: list[dict[str, Any]] = []
    if settings.strategy != "beam":
        return advised
    if idle & {*WARPERS, "seed"}:
        advised.append({"do_sample": True})
    if idle & {"length_penalty", "early_stopping"}:
        advised.append({"num_beams": max(_SOME_BEAMS, settings.samples)})
    if "diversity_penalty" in idle and settings.num_beams > 1:
        advised.append({"num_beam_groups": settings.num_beams})
    if is_default_beam_sampling(settings):
        advised.append({"num_beams": 1})
    return advised


def _without_right_padding(record: Record) -> list[int]:
    """The ids that the model would be given if the prompt were not padded. There are none unless it ends in padding."""
    if record.prompt.encoder_decoder or not record.prompt.is_all_text:
        return []
    pieces = prompt_pieces(record)
    if not pieces or not (pieces[-1].kind == "padding" or pieces[-1].is_masked):
        return []
    return [token for piece in pieces if piece.kind != "padding" and not piece.is_masked for token in piece.tokens]
