"""The widget's state and the actions that change it. Nothing here knows about controls, so it can be tested alone."""

import re
import time
from collections.abc import Callable
from typing import Any, Literal

from beamviz.answers.attribution import Attribution
from beamviz.answers.explanation import Explanation, Fix
from beamviz.api import Comparison, Finding, Search, compare
from beamviz.record.entries import Fate
from beamviz.record.step import NextToken
from beamviz.render.answers import all_findings
from beamviz.render.node_index import IndexedCandidate, node_index_of
from beamviz.render.prose import writes_one_text
from beamviz.render.scene import View
from beamviz.render.sentences.steps import close_calls
from beamviz.widget.prompt_view import PromptView

_RUN_SLICE = 0.4  # seconds of stepping between two frames of "Run to end", which bounds how long Pause takes

Mode = Literal["play", "run"]


class ViewModel:
    """The search that the widget shows, and how the user is looking at it.

    Attributes
    ----------
    view
        What `layout` is asked to draw.
    mode
        ``play`` or ``run`` while the search advances without further clicks, and otherwise None.
    as_text
        Whether the search is shown as prose instead of as a tree.
    shows_prompt, highlight
        Whether the Prompt view takes the place of both, and the finding or attribution that it points at.
    selected, next_tokens
        The node whose details are shown, and the likeliest tokens after it.
    picked_end
        The last token of the text that the user picked to read as prose. If it is None, the best text is shown.
    chosen_tab
        The panel's tab, if the user or an action has chosen one. See `tab`.
    has_stepped
        Whether the latest move was a single step forward, which the browser plays in two halves.
    attribution, flip_attributions
        Which words of the prompt favour the selected token, and which favour each side's token in the `comparison`.
    scroll_count, scroll_key
        How many times the browser has been asked to scroll, and the node to scroll to. The browser scrolls only when
        the count changes, so other redraws leave the tree where the user dragged it.
    """

    def __init__(self, search: Search) -> None:
        self.scroll_count = 0
        self.shows_prompt = False
        self.prompt_view = PromptView()
        self._prefers_text: dict[bool, bool] = {}  # the user's last choice, by whether a search writes one text
        self.chosen_tab: str | None = None
        self._checked: set[Search] = set()  # the searches that have been diagnosed without reruns
        # A fix that changes the model has branches of its own. This lists all that a search has led to.
        self._originals: dict[Search, list[Search]] = {}
        self.show(search)

    def show(self, search: Search) -> None:
        """Switch to a search, and reset everything that belonged to the previous one."""
        self.search = search
        self.record = search.record
        self.view = View(odds=View.of(search.record).odds)
        self.mode: Mode | None = None
        self.attribution: Attribution | None = None
        self.highlight: Finding | Attribution | None = None
        self._prefers_results = search.done
        self.selected: IndexedCandidate | None = None
        self.picked_end: IndexedCandidate | None = None
        self.next_tokens: list[NextToken] | None = None
        self.comparison: Comparison | None = None
        self.flip_attributions: list[Attribution] = []
        one_text = writes_one_text(self.record)
        self.as_text = self._prefers_text.get(one_text, one_text)
        self.follow()
        if search.explanations:
            showed_prompt, chosen_tab = self.shows_prompt, self.chosen_tab
            self.show_answer(search.explanations[-1])
            self.shows_prompt, self.chosen_tab = showed_prompt, chosen_tab or self.chosen_tab

    @property
    def branches(self) -> list[Search]:
        """The branches that the user can switch to."""
        first = self.search.branches[0]
        return [branch for original in self._originals.get(first, [first]) for branch in original.branches]

    @property
    def tab(self) -> str:
        """The panel's tab. Unless one was chosen, it is the one that goes with what is on show."""
        if self.chosen_tab is not None:
            return self.chosen_tab
        if self.shows_prompt:
            return "Settings"
        has_results = self._prefers_results and self.search.done and self.view.focus is None
        return "Results" if has_results and self.comparison is None and not self.as_text else "Step"

    def choose_tab(self, name: str) -> None:
        self.chosen_tab = name

    def choose_view(self, name: str) -> None:
        """Switch to the ``Tree``, the ``Text`` or the ``Prompt``."""
        if name == "Prompt":
            self.show_prompt()
        else:
            self.read_as_text(name == "Text")

    def choose_detail(self, name: str) -> None:
        """Draw ``tokens`` or an ``overview``, or with ``fit`` whichever suits the pane."""
        self.view.overview = {"tokens": False, "overview": True, "fit": None}[name]
        self.view.block = None
        self.focus_on(self.view.focus, self.view.selected)

    def open_block(self, key: int, skip: int) -> None:
        self.view.block = key, skip

    @property
    def has_model(self) -> bool:
        """Whether the search can run its model. One that was opened from a file without it can only be looked at."""
        return self.search.max_steps is not None

    def follow(self) -> None:
        """Leave any comparison or step in focus, and scroll to the step at the cursor."""
        self._leave_comparison()
        if self.picked_end is not None and not self.picked_end.end and self.picked_end.step < self.record.position:
            self.picked_end = None  # it was a live beam, which the search has left behind
        self.focus_on(None)

    def drop_hidden_selection(self) -> None:
        """Clear the selection if its node is not in view: it is past the cursor, or not in the text being read."""
        if self.view.selected is None or self.comparison is not None:
            return
        candidate = node_index_of(self.record).by_key.get(self.view.selected)
        is_taken = candidate is not None and candidate.step <= self.record.position
        if not is_taken or (self.as_text and all(each is not candidate for each in self.text_end().path_to_root())):
            self._deselect()

    def _deselect(self) -> None:
        self.selected = self.view.selected = self.next_tokens = self.attribution = None

    def focus_on(self, step: int | None, key: int | None = None) -> None:
        """Put a step in focus, and scroll to the node `key` or, without one, to that step."""
        self.has_stepped = False
        self.view.focus = step
        self.scroll_key = key
        self.scroll_count += 1

    def read_as_text(self, as_text: bool) -> None:
        """Switch to prose or to the tree. The choice is remembered for other searches of the same kind."""
        self.as_text = self._prefers_text[writes_one_text(self.record)] = as_text
        self.shows_prompt = False
        if as_text:
            self._leave_comparison()
        self.focus_on(self.view.focus, self.view.selected)

    def show_prompt(self, highlight: Finding | Attribution | None = None) -> None:
        """Pause, and switch to the Prompt view, at the place of a finding or an attribution if one is given."""
        self.mode = None
        self.shows_prompt = True
        self.highlight = highlight
        self.scroll_count += 1

    def show_step(self, step: int) -> None:
        """Put a recorded step in focus."""
        self.seek(max(self.record.position, step))
        self.focus_on(step)

    def inspect_step(self, step: int) -> None:
        """Put a step in focus, and show its table."""
        self.focus_on(step)
        self.chosen_tab = "Step"

    def _show_tree(self) -> None:
        self.as_text = self.shows_prompt = False

    def _leave_comparison(self) -> None:
        if self.comparison is not None:
            self._deselect()  # it may be a node of the other search
        self.view.rival = self.comparison = None
        self.flip_attributions = []

    def seek(self, position: int) -> None:
        """Pause, and move the cursor."""
        self.mode = None
        self.shows_prompt = False
        self.search.seek(max(0, min(position, len(self.record.steps))))
        self.follow()

    def step(self) -> None:
        """Pause, and take one step unless the search has ended."""
        self.mode = None
        self.advance()

    def advance(self) -> None:
        """Take one step or, when running to the end, as many as fit in the time between two frames."""
        self.shows_prompt = False
        before = self.record.position
        deadline = time.monotonic() + (_RUN_SLICE if self.mode == "run" else 0)
        while not self.search.done:
            self.search.step()
            if time.monotonic() >= deadline:
                break
        self._prefers_results = self.mode == "run"
        if self._prefers_results and self.chosen_tab == "Step":
            self.chosen_tab = None
        if self.search.done:
            self.mode = None
        self.follow()
        self.has_stepped = not self._prefers_results and self.record.position > before

    def start(self, mode: Mode) -> None:
        """Start playing, or running to the end. Playing a search that has ended starts it from step 0."""
        if self.search.done and mode == "play":
            self.search.seek(0)
        self.mode = mode
        self.advance()

    def next_close_call(self) -> None:
        """Focus on the next close call, or on the first after the last. The cursor moves only if it is behind that."""
        if calls := close_calls(self.record):
            after = self.view.focus or self.record.position
            number = next((number for number in calls if number > after), calls[0])
            self.show_step(number)

    def deselect(self) -> None:
        """Let go of the selected node, and go back to reading the best text."""
        self.select(None)
        self.picked_end = None

    def select(self, key: int | None) -> None:
        """Show a node's details and focus on its step. None, or the node that is already selected, deselects."""
        candidate = None
        if key is not None and not self.comparison:
            candidate = node_index_of(self.record).by_key.get(key)
        if candidate is self.selected:
            candidate = None
        self.mode = None
        self._deselect()
        self.selected = candidate
        # A comparison highlights the node, but has no details to show.
        self.view.selected = key if candidate is not None or self.comparison else None
        if candidate is None:
            self.picked_end = self.picked_end if self.as_text else None
            return
        self.chosen_tab = "Step"
        if candidate.step <= self.record.position:
            self.focus_on(candidate.step or None, key)
        if self.as_text:
            return
        if candidate.parent is not None and candidate not in self.text_end().path_to_root():
            self.picked_end = candidate.deepest_descendant(self.record.position)
        if not candidate.end or candidate.fate == Fate.KEPT:
            source = self.search if self.has_model else self.record
            self.next_tokens = source.next_tokens(candidate.key)

    def text_end(self) -> IndexedCandidate:
        """The last token of the text to show as prose: the picked text up to the cursor, or else the best text."""
        position = self.record.position
        if self.picked_end is not None:
            for candidate in self.picked_end.path_to_root():
                if candidate.step <= position:
                    return candidate
        return node_index_of(self.record).by_key[self.record.leader(position)]

    def pick_text(self, key: int, _depth: int = 0) -> None:
        """Highlight a text up to a node, and make it the one to show as prose. Picking it again undoes that.

        The blocks of one text differ only in their `_depth`.
        """
        was_picked = key == self.view.selected
        self._deselect()
        self.view.selected = None if was_picked else key
        candidate = None if was_picked else node_index_of(self.record).by_key.get(key)
        self.picked_end = candidate and candidate.deepest_descendant(self.record.position)
        opened = self.view.block and self.view.block[0]
        if candidate is not None and all(each.key != opened for each in candidate.path_to_root()):
            self.view.block = None
        self.focus_on(self.view.focus, key)

    def toggle_fold(self, key: int) -> None:
        """Open or close the folded branches of a node."""
        self.view.opened ^= {key}

    def ask(self, text: str, **options: Any) -> None:
        """Call `Search.why_not` with these options, and show the answer."""
        answer = self.search.why_not(text, **options)
        self.seek(len(self.record.steps))
        self.select(None)
        self.show_answer(answer)

    def show_answer(self, answer: Explanation) -> None:
        """Draw the wanted text of an answer, and scroll to where it was lost.

        If an earlier question about the same text found the smallest width that returns it, that is still shown.
        """
        self.view.wanted = self.record.latest_with_fix(answer)
        self.view.block = None
        self.chosen_tab = "Ask"
        self._show_tree()
        depth = min(answer.step or len(answer.tokens), len(answer.tokens))
        if depth and (depth <= self.record.position or self.search.done):
            key = self.record.key_of(answer.tokens[:depth])
            self.focus_on(View.of(self.record).focus, key)

    def findings(self) -> list[Finding]:
        """What is known to be wrong with this branch. Once it has ended, it is checked without any rerun."""
        if self.search.done and self.has_model and self.search not in self._checked:
            self._checked.add(self.search)
            if not all_findings(self.record)[0]:
                self.search.diagnose(rerun=False)
        return all_findings(self.record)[0]

    def find_cause(self) -> None:
        """Call `Search.diagnose` with its reruns."""
        self.search.diagnose()
        self.highlight = None
        self.search.seek(len(self.record.steps))
        self.follow()

    def fixed(self, finding: Finding, original: Search) -> Search:
        """Make the branch in which a finding is fixed. It is listed with those of the `original` search."""
        originals = self._originals.setdefault(original, [original])
        if (first := finding.fixed.branches[0]) not in originals:
            originals.append(first)
            self._originals[first] = originals
        return finding.fixed

    def apply_finding_fix(self, finding: Finding) -> None:
        """Switch to the branch in which a finding is fixed, and run it."""
        self.show(self.fixed(finding, self.branches[0]))
        self.start("run")

    def apply_fix(self, fix: Fix) -> None:
        """Run a branch with one of the fixes that `Search.why_not` found."""
        if fix.lifted_bans:
            self.show(self.search.fork_without(ban=list(fix.lifted_bans)))
        if fix.settings:
            self.fork(0, **fix.settings)
        self.start("run")

    def run_with(self, at: int = 0, **changes: Any) -> None:
        """Run a branch in which the prompt or some settings are changed, from step `at` on."""
        self.fork(at, **changes)
        self.start("run")

    def run_without(self, **steering: Any) -> None:
        """Run a branch without the forced text or a ban. The arguments are those of `Search.fork_without`."""
        self.show(self.search.fork_without(**steering))
        self.start("run")

    def draw_samples(self, samples: int) -> None:
        """Run a branch that draws independent samples, with the other settings as they are."""
        settings = self.record.settings
        wanted = {"do_sample": True, "num_beams": 1, "num_return_sequences": samples, "strategy": "beam"}
        changes: dict[str, Any] = {name: value for name, value in wanted.items() if settings.value(name) != value}
        if settings.num_beam_groups > 1:
            changes |= {"num_beam_groups": None, "diversity_penalty": None}
        self.run_with(**changes)

    def find_odds(self, outcome: str | list[str] | re.Pattern[str] | Callable[[str], bool]) -> None:
        """Call `Search.odds`, and colour the tree by the outcome."""
        self.view.odds = self.search.odds(outcome, progress=False)
        self._show_tree()
        self.seek(len(self.record.steps))

    def attribute_selected(self, apply_edits: Callable[[], object]) -> None:
        """Find which words of the prompt favour the selected token over the likeliest alternative to it.

        `apply_edits` may switch to a branch with another prompt, which is then asked about the same two texts.
        """
        candidate = self.selected
        if candidate is None or candidate.parent is None:
            return
        tokens = list(candidate.tokens())
        siblings = self.record.next_tokens(candidate.parent.key) or []
        instead_of = None
        if others := [each for each in siblings if each.token != candidate.token]:
            instead_of = [*tokens[:-1], max(others, key=lambda each: each.before).token]
        apply_edits()
        self.attribution = _attribute(self.search, tokens, instead_of)
        self.chosen_tab = "Ask"

    def attribute_flip(self) -> None:
        """Find which words make each side of the comparison prefer its own token, where their winners first differ."""
        comparison = self.comparison
        if comparison is None or comparison.flip is None:
            return
        a, b = comparison.searches
        text_a, text_b = (list(search.record.winner[: comparison.flip]) for search in (a, b))
        found = [_attribute(a, text_a, text_b)]
        if a.record.root != b.record.root:
            found.append(_attribute(b, text_b, text_a))
        self.flip_attributions = found

    def show_attribution(self, search: Search, attribution: Attribution) -> None:
        """Switch to the Prompt view of a search, tinted by one of its attributions."""
        if search is not self.search:
            self.show(search)
        self.show_prompt(attribution)

    def clear_answer(self) -> None:
        """Stop drawing the wanted text."""
        self.view.wanted = self.view.focus = None

    def fork(self, at: int | None = None, **request: Any) -> None:
        """Fork at step `at`, by default the cursor's, switch to the fork, and step it through any forced text.

        `request` holds the arguments of `Search.fork`. The cursor of the original search stays where it was.
        """
        search, position = self.search, self.search.position
        try:
            branch = search.seek(position if at is None else at).fork(**request)
        finally:
            search.seek(position)
        self.show(branch)
        while not branch.done and branch.position < len(self.record.steering.force):
            branch.step()

    def force(self, text: str) -> None:
        """Fork with a forced text.

        It continues the selected node if there is one, and otherwise the best beam. If nothing is selected and the
        search has ended, the text is forced from the start.
        """
        node = None if self.selected is None else self.selected.key
        self.fork(0 if self.search.done else None, force=text, node=node)

    def continue_selected(self) -> None:
        """Fork from the selected node."""
        if self.selected is not None:  # after a double click, the first fork has already cleared the selection
            self.fork(node=self.selected.key)
            self._finish_if_reading()

    def continue_with_token(self, key: int, token: int) -> None:
        """Fork from a node with one more token."""
        self.fork(0, node=key, force=[token])
        self._finish_if_reading()

    def ban_selected(self) -> None:
        """Fork from just before the selected node, with its token banned."""
        if self.selected is not None:
            self.fork(self.selected.depth - 1, ban=self.selected.token)
            self.step()
            self._finish_if_reading()

    def _finish_if_reading(self) -> None:
        """Run a new fork to its end if it is shown as prose, since the reader wants the whole text."""
        if self.as_text and not self.search.done:
            self.start("run")

    def compare_with(self, other: Search | None) -> None:
        """Overlay another search, or go back to this one alone."""
        self.select(None)
        self.follow()
        if other is not None:
            self.comparison = compare(self.search, other)
            self.chosen_tab = None
            self._show_tree()
            self.view.rival = self.comparison.rival


def _attribute(search: Search, text: list[int], instead_of: list[int] | None) -> Attribution:
    search.attribute(text, instead_of, progress=False)
    return next(each for each in reversed(search.answers) if isinstance(each, Attribution))
