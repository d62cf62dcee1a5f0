"""Make the `Findings` of a comparison between a good run and a bad one, or between many of each."""

from functools import partial

from beamviz.analysis.compare.causes import RunCauses, find_causes
from beamviz.analysis.references import kind_of
from beamviz.answers.finding import Finding, Findings
from beamviz.api.search import Search
from beamviz.experiments import Change
from beamviz.render.sentences.causes import cause_sentence, causes_summary
from beamviz.search import Branch, run


def causes_between(good: Search, bad: Search) -> Findings:
    """Find why two searches write other texts. The list has only causes, and its summary tells of the rest."""
    with good._working(), bad._working():
        found = run(find_causes(good._branch.run_to_end(), bad._branch.run_to_end()))
    findings = [_finding(found, change, bad) for change in found.fix.changes] if found.fix else []
    return Findings(findings, (), causes_summary(found), None, found.call is not None, found.differences)


def _finding(found: RunCauses, change: Change, bad: Search) -> Finding:
    first = found.undone_by(change)[0]

    def make_branch() -> Branch:
        assert found.call is not None
        branch = run(found.call.rerun([change], exact=True))
        branch.record.name = f"{change.name} fixed"
        return branch

    return Finding(
        kind_of(first),
        is_cause=True,
        sentence=cause_sentence(found, change),
        setting=None if first.part in ("prompt", "tensor", "model") else first.name,
        _make_fixed=None if found.is_reversed else partial(bad._adopt_fixed, make_branch),
    )
