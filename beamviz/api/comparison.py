"""`compare`, and the objects that it returns for two searches and for two `Odds`."""

import os
import warnings
from collections.abc import Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, overload

from beamviz.analysis.compare import searches, tokens
from beamviz.analysis.compare.other_engine import compare_with_text
from beamviz.analysis.compare.served.calls import ServedComparison, ServedDifference
from beamviz.analysis.compare.served.stages import compare_served
from beamviz.analysis.expected import Expected
from beamviz.answers.base import Answer, plain
from beamviz.answers.comparison import ComparisonSummary, Rescoring, TextComparison
from beamviz.answers.finding import Finding, Findings
from beamviz.answers.odds import Odds, OddsComparison
from beamviz.api.causes import causes_between
from beamviz.api.runs import Runs
from beamviz.api.runs_comparison import RunsComparison, compare_runs
from beamviz.api.search import NoticeWarning, Path, Search
from beamviz.record.atomic import replacing
from beamviz.record.settings import SAMPLER_OFF
from beamviz.render import image, page, plot
from beamviz.render.scene import Rival, View
from beamviz.render.sentences.compare import ComparisonWording, missing_kl, text_comparison
from beamviz.render.sentences.served import difference_sentence, side_by_side, summary
from beamviz.search import Branch, Overrides, run, start_rerun
from beamviz.text.words import quote

if TYPE_CHECKING:
    import pandas as pd
    import plotly.graph_objects as go


class Comparison(Answer):
    """How two searches differ; made by `compare`. ``str()`` tells it in plain words.

    Attributes
    ----------
    step
        The first step at which one search drops a beam that the other keeps, or None. Of a wider search, only as many
        of its best beams count as the narrower one has.
    margin
        The difference of running sums that decided that.
    flip, rounding
        The number, from 1, of the first token in which the winners differ, and whether rounding explains that. Each
        is None if the winners do not differ or it cannot be told.
    results
        Both lists of results.
    dropped
        What each search did with the other's winner: its ``outcome``, ``step``, ``rank`` and ``margin``. None where
        they have the same winner.
    searches, labels
        The two searches, and what sets each apart from the other.
    """

    _fields = ("labels", "step", "margin", "flip", "rounding")

    def __init__(self, a: Search, b: Search) -> None:
        self.searches = a, b
        self._differences = differences = searches.compare(a._branch, b._branch)
        self._wording = ComparisonWording(a.record, b.record, differences)
        self.labels = self._wording.labels
        self.results = differences.results
        self.dropped = differences.dropped
        self.step = differences.step
        self.margin = differences.lost_beam.margin if differences.lost_beam else None
        self.flip = differences.flip.steps[0] if differences.flip else None
        self.rounding = differences.flip.rounding if differences.flip else None

    def __repr__(self) -> str:
        return self._wording.text() if self._known_causes is None else f"{self._known_causes!r}\n{self._wording.text()}"

    def html(self) -> str:
        if self._is_served_against_local:
            return self._findings.html() + side_by_side(self._served) + self._wording.html()
        causes = "" if self._known_causes is None else self._known_causes.html()
        scores_differ = any(change and abs(change) > 0.01 for change in self._rescoring.changes())
        return causes + self._wording.html() + (self._rescoring.html() if scores_differ else "")

    def to_dict(self) -> dict[str, Any]:
        """It also has the ``tokens``, unless one side is served, and the ``causes`` if they have been looked for."""
        data = super().to_dict()
        if not self._is_served_against_local:
            data["tokens"] = plain(self.tokens.to_dict("records"))
        return data if self._known_causes is None else data | {"causes": plain(list(self.causes))}

    @cached_property
    def causes(self) -> Findings:
        """Why B does not write what A does: the fewest of their differences that must be undone, found by reruns.

        ``causes.differences`` has all that differs, in the models, the prompts and the settings. Between a served model
        and the same one in transformers, the causes are in the order in which they were removed.
        """
        if self._is_served_against_local:
            return Findings([finding for finding in self._findings if finding.is_cause], (), self._findings.summary)
        causes = causes_between(*self.searches)
        self.searches[1].record.keep_answer(causes)
        return causes

    @property
    def _known_causes(self) -> Findings | None:
        """Those of a served model are always looked for, and others only once they are asked for."""
        return self._findings if self._is_served_against_local else vars(self).get("causes")

    @property
    def tokens(self) -> "pd.DataFrame":
        """A row per token of A's winner: its ``text``, each model's own log-probability, and the ``kl`` from A to B.

        If the tokenizers differ, the text is cut wherever both of them end a token. ``log_prob_b`` is then B's sum
        for each part, in the row of that part's last token.
        """
        import pandas as pd  # slow to import

        columns = ("log_prob_a", "log_prob_b", "kl")
        table = {name: getattr(self._rescoring, name) for name in ("text", *columns)}
        a, b = self.searches
        with a._working(), b._working():
            obstacle = tokens.kl_obstacle(a._branch, b._branch) if None in self._rescoring.kl else None
        if obstacle is not None:
            warnings.warn(missing_kl(obstacle), NoticeWarning, stacklevel=2)
        return pd.DataFrame(table).astype(dict.fromkeys(columns, float))

    @property
    def rival(self) -> Rival:
        """What a figure needs in order to draw B over A."""
        if self._differences.overlay is None:
            raise ValueError("The two searches use different tokenizers, so they share no tree; see tokens.")
        return Rival(self._differences.overlay, self.labels, self.step)

    def figure(self, *, first_step: int | None = None, width: int = 1100) -> "go.Figure":
        """Draw the best texts of both searches as one tree, around the step at which they begin to differ."""
        return plot.figure(self.searches[0].record, View(rival=self.rival), first_step, None, width)

    def to_image(
        self, path: Path, *, steps: Sequence[int] | None = None, chart: bool = True, font_size: float = 11
    ) -> None:
        """Write that tree as ``.svg``, ``.pdf`` or ``.png``; see `Search.to_image`."""
        record = self.searches[0].record
        suffix = os.path.splitext(path)[1]
        with replacing(path) as file:
            file.write(image.image(record, View(rival=self.rival), suffix, steps, chart, font_size, str(self)))

    def to_html(self, path: Path) -> None:
        """Write one offline page with the comparison and every branch of both searches."""
        records = dict.fromkeys(branch.record for search in self.searches for branch in search.branches)
        rival = None if self._differences.overlay is None else self.rival  # without one, it is among A's answers
        with replacing(path) as file:
            file.write(page.render(list(records), self.searches[0].record, rival, str(self)).encode())

    @property
    def _is_served_against_local(self) -> bool:
        """Whether one side is served, the other is local, and both can be rerun."""
        a, b = self.searches
        if not all(search.record.prompt.is_all_text and not search.record.prompt.encoder_decoder for search in (a, b)):
            return False
        return a.execution.is_served != b.execution.is_served and a._branch.has_model and b._branch.has_model

    @cached_property
    def _served(self) -> ServedComparison:
        local, served = sorted(self.searches, key=lambda search: search.execution.is_served)
        with local._working(), served._working():
            return run(compare_served(local._branch, served._branch))

    @cached_property
    def _findings(self) -> Findings:
        local, served = sorted(self.searches, key=lambda search: search.execution.is_served)
        findings = [_finding(local, served, difference) for difference in self._served.differences]
        return Findings(sorted(findings, key=lambda finding: not finding.is_cause), (), summary(self._served))

    @cached_property
    def _rescoring(self) -> Rescoring:
        a, b = self.searches
        with a._working(), b._working():
            rescoring = tokens.rescore(a._branch, b._branch, self.labels)
            a.record.answers.append(rescoring)
        return rescoring


def _finding(local: Search, served: Search, difference: ServedDifference) -> Finding:
    """Make the finding for one difference. Its fixed search becomes a branch of the side that was rerun."""
    rerun = difference.rerun

    def make_branch() -> Branch:
        branch = rerun
        if branch is None:  # the setting was only measured, so the server has yet to run with the local value
            change = Overrides({str(difference.setting): difference.local})
            branch = start_rerun(served._branch, change).run_to_end()
        branch.record.name = f"{difference.setting or difference.kind} fixed"
        return branch

    owner = local if rerun is not None and not rerun.record.execution.is_served else served
    has_fix = difference.is_cause and (rerun is not None or difference.setting in SAMPLER_OFF)
    return Finding(
        difference.kind,
        difference.is_cause,
        difference_sentence(local.record, served.record, difference),
        setting=difference.setting,
        _make_fixed=partial(owner._adopt_fixed, make_branch) if has_fix else None,
    )


@overload
def compare(a: Search, b: Search) -> Comparison: ...
@overload
def compare(a: Search, b: str | list[int]) -> TextComparison: ...
@overload
def compare(a: Odds, b: Odds) -> OddsComparison: ...
@overload
def compare(a: Runs, b: Runs, expected: Expected | Sequence[Expected | None] | None = None) -> RunsComparison: ...
def compare(
    a: Search | Odds | Runs,
    b: Search | Odds | Runs | str | list[int],
    expected: Expected | Sequence[Expected | None] | None = None,
) -> Comparison | TextComparison | OddsComparison | RunsComparison:
    """Find where two searches begin to differ. They may have different prompts, settings and models.

    Both are run to their ends, but their cursors do not move. `b` may instead be the text or the token ids that another
    inference engine wrote for `a`'s call. Or `a` and `b` may both be `Odds`.

    They may also both be `Runs`, from before and after a change. `expected` then says which outputs pass, as in
    `Runs.report`.
    """
    if isinstance(a, Runs) and isinstance(b, Runs):
        return compare_runs(a, b, expected)
    if expected is not None:
        raise TypeError("expected is for comparing two Runs.")
    if isinstance(a, Odds) and isinstance(b, Odds):
        return OddsComparison(a, b)
    if isinstance(a, Search) and isinstance(b, str | list):
        with a._changing():
            with_text = text_comparison(a.record, compare_with_text(a._branch, b))
            a.record.keep_answer(ComparisonSummary(f"the text {quote(str(b))}", str(with_text)))
            return with_text
    if not isinstance(a, Search) or not isinstance(b, Search):
        raise TypeError("compare takes two Search objects, a Search and a text, two Odds, or two Runs.")
    with a._changing(), b._changing():
        comparison = Comparison(a, b)
        a.record.keep_answer(ComparisonSummary("another search", str(comparison)))
        return comparison
