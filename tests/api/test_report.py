"""`Runs.report` groups the rows by cause, and tells what each fix does to all of them."""

import json
import re

import pytest
import torch

import beamviz
from beamviz.analysis.diagnose import many_rows
from beamviz.answers.line import Line
from beamviz.experiments import Call
from tests.support import ROOT
from tests.support.scripts import PROMPTS, SPOILED, WORDS, captured, counting_model

pytestmark = pytest.mark.filterwarnings("ignore::beamviz.NoticeWarning")
BAN = {"suppress_tokens": [4]}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [1, 2])
def test_the_counts_come_first_and_then_the_setting_and_what_its_fix_does(dtype, width):
    runs = captured(model=counting_model().to(dtype), repetition_penalty=1.01, num_beams=width, **BAN)
    report = runs.report(expected=["4 5"] * 3 + [None] * 2, progress=False)
    cause = "suppress_tokens=[4] (which you set) spoils 3 of 5 rows; without it 3 of them pass and none gets worse."
    assert report.splitlines()[:2] == ["2 passed, 3 failed, 0 not checked.", cause]
    assert "Pass suppress_tokens=None." in report
    assert "The call is at scripts.py:" in report
    assert (report.ok, list(report.causes.values())) == (False, [SPOILED])
    assert list(report.to_dataframe().status) == ["failed"] * 3 + ["passed"] * 2
    assert report.findings[2][0].fixed.results[0].text.startswith("4 5 6 7 8")
    assert json.loads(json.dumps(report.to_dict()))["causes"][0]["rows"] == SPOILED


def test_each_row_has_the_cause_that_diagnose_gives_it():
    runs = captured(max_new_tokens=5, **BAN)
    for search, findings in zip(runs, runs.report(progress=False).findings, strict=True):
        causes = [
            [(each.kind, each.setting) for each in found if each.is_cause] for found in (search.diagnose(), findings)
        ]
        assert causes[0] == causes[1]


def test_a_setting_without_effect_fails_rows_that_have_no_symptom():
    assert captured(temperature=0.5).report(progress=False).causes == {"idle_rule": [0, 1, 2, 3, 4]}


def test_a_sound_script_is_ok_and_a_failure_reads_whole_in_pytest():
    report = captured().report(progress=False)
    assert (report.ok, report.causes, str(report)) == (True, {}, "5 passed, 0 failed, 0 not checked.")
    report = captured(**BAN).report(progress=False)
    with pytest.raises(AssertionError) as failure:
        assert report.ok, report
    assert all(line.strip() in str(failure.value) for line in report.splitlines())


@pytest.mark.parametrize(("prompts", "is_cause"), [([1, 2, 3], True), ([1, 3], False)])
def test_harm_shows_and_a_fix_that_harms_as_many_is_no_cause(prompts, is_cause):
    expected = ["4 5"] * (len(prompts) - 1) + [lambda text: "4" not in text]
    report = captured(prompts, max_new_tokens=9, **BAN).report(expected, progress=False)
    assert bool(report.causes) == is_cause
    assert ("but row 2 gets worse" if is_cause else "changing it helps 1 row and harms 1") in report
    assert any(finding.is_cause for findings in report.findings for finding in findings) == is_cause


def test_the_cause_of_most_rows_comes_first():
    model = counting_model()
    with beamviz.capture(WORDS) as runs:
        model.generate(torch.tensor([[1]]), max_new_tokens=16, **BAN)
        model.generate(torch.tensor([[5], [6]]), max_new_tokens=1)
    report = runs.report(progress=False)
    assert list(report.causes.items()) == [("cut_off", [1, 2]), ("rule_pressure", [0])]
    assert runs.report(ignore=["cut_off"], progress=False).causes == {"rule_pressure": [0]}
    ignoring = runs.report(ignore=["cut_off", "suppress_tokens"], progress=False)
    assert ignoring.ok
    assert "cut_off was found in 2 rows, and is ignored." in ignoring


def test_a_sample_holds_the_rare_problem_and_says_that_it_is_one(monkeypatch):
    monkeypatch.setattr(many_rows, "MOST_ROWS", 4)
    report = captured([6] * 20 + [2] + [7] * 20, **BAN).report(progress=False)
    assert list(report.causes.values()) == [[20]]
    assert "spoils 1 of 4 rows" in report
    assert "No rerun was made for rows" in report
    assert report.counts == {"passed": 40, "failed": 1, "not checked": 0}


def test_an_interrupt_keeps_the_rows_that_are_done():
    def interrupt(case):
        if case.may_run and case.prompt_ids == [6]:
            raise KeyboardInterrupt

    beamviz.checks.append(interrupt)
    try:
        report = captured([5, 7, 6]).report(progress=False)
    finally:
        beamviz.checks.remove(interrupt)
    assert (report.ok, report.interrupted) == (False, True)
    assert "interrupted, after experiments on 2 rows" in report


def test_rows_that_cannot_be_checked_are_named():
    model = counting_model()
    with beamviz.capture(WORDS) as runs:
        model.generate(torch.tensor([[5]]), max_new_tokens=9, max_time=99.0)
    assert not runs.report(progress=False).ok
    runs = captured(model=model, **BAN)
    model.lm_head.weight.data *= 2
    assert "No rerun was made for rows 0, 1, 2, 3, 4. The model has changed" in runs.report(progress=False)


def test_a_wrong_output_with_no_cause_fails_its_row_and_the_report():
    report = captured().report(expected=["never written"] + [None] * 4, progress=False)
    assert (report.ok, report.causes) == (False, {})
    assert list(report.to_dataframe().status) == ["failed"] + ["passed"] * 4
    assert "No cause was found for row 0" in report


def test_bad_arguments():
    with pytest.raises(ValueError, match="2 items for 5 rows"):
        captured().report(["a", re.compile("b")])
    with pytest.raises(ValueError, match="No call was captured"):
        captured([]).report()


def test_saved_runs_open_with_and_without_their_model(tmp_path):
    model, path = counting_model(), tmp_path / "runs.beamviz"
    with beamviz.capture(WORDS) as runs:
        model.generate(torch.tensor(PROMPTS)[:, None], max_new_tokens=16, **BAN)
        model.generate(torch.tensor([[5]]), max_new_tokens=9, max_time=99.0)
    runs[1].why_not("3 4")
    runs.save(path)

    loaded = beamviz.load(path)
    assert repr(loaded) == repr(runs)
    assert [search.results for search in loaded[:5]] == [search.results for search in runs[:5]]
    assert loaded[1].explanations == runs[1].explanations
    with pytest.raises(ValueError, match=r"Run 5 cannot be stepped.*max_time"):
        loaded[5]
    with pytest.raises(ValueError, match="without its model"):
        loaded.report(progress=False)
    assert beamviz.load(path, model, WORDS).report(progress=False).causes == runs.report(progress=False).causes
    loaded.save(tmp_path / "again")
    assert repr(beamviz.load(tmp_path / "again")) == repr(runs)

    model.lm_head.weight.data *= 2
    with pytest.raises(ValueError, match="not the same model"):
        beamviz.load(path, model, WORDS)[3]


def test_the_saved_runs_of_version_3_open():
    runs = beamviz.load(ROOT / "tests/data/version3-runs.beamviz")
    assert [search.results for search in runs] == [search.results for search in captured(**BAN)]


def test_an_output_of_only_special_tokens_is_shown():
    assert Line("a", "", 1, None, (), spelled="<pad><pad></s>").shown_output(40) == "<pad><pad></s>"


def test_a_refrain_that_the_fix_leaves_alone_is_no_harm():
    def count_late(ids, scores):
        """Make a text that begins with 5 repeat that for twenty tokens, and then count on."""
        if ids[0, 0] == 5 and ids.shape[1] <= 20:
            scores[:, 5] += 50
        return scores

    report = captured([1, 2, 3, 5], logits_processor=[count_late], **BAN).report(
        ignore=["cut_off", "count_late"], progress=False
    )
    assert report.splitlines()[1].endswith("3 of them pass and none gets worse.")


@pytest.mark.parametrize(("failing", "rows"), [({1}, [[1, 2]]), ({1, 2, 3}, [])])
def test_a_row_whose_fix_does_not_hold_on_the_reference_path_has_no_cause(monkeypatch, failing, rows):
    rerun = Call.rerun

    async def rerun_with_rounding(call, changes, *, exact=False):
        """On the reference path, the fix makes no difference to the failing prompts."""
        has_no_effect = exact and call.branch.record.prompt.start[0] in failing
        return await rerun(call, () if has_no_effect else changes)

    monkeypatch.setattr(Call, "rerun", rerun_with_rounding)
    report = captured(**BAN).report(progress=False)
    assert list(report.causes.values()) == rows
    assert not any(finding.is_cause for finding in report.findings[0])
