"""A local row passes only if it was checked, and a report or a file takes, loses and shows nothing unasked."""

import os
import re
import threading

import pytest
import torch
import transformers as tf

import beamviz
from beamviz.analysis.diagnose import many_rows
from beamviz.analysis.diagnose.checks import references
from beamviz.analysis.diagnose.kinds import KINDS
from beamviz.analysis.diagnose.suspect import Proof
from beamviz.backends.hf import variants
from tests.support import ROOT
from tests.support.scripts import WORDS, captured, counting_model

pytestmark = pytest.mark.filterwarnings("ignore::beamviz.NoticeWarning")
BAN = {"suppress_tokens": [4]}


def counts(runs, *expected, **options):
    report = runs.report(*expected, progress=False, **options)
    assert report.ok == (report.counts["passed"] == sum(report.counts.values())) or "ignore" in options
    return tuple(report.counts.values())


def right_padded(model):
    """The second row goes on from padding, and so counts from 1 and not from 6."""
    ids = torch.tensor([[4, 5], [5, 0]])
    with beamviz.capture(WORDS) as runs:
        model.generate(ids, attention_mask=ids != 0, max_new_tokens=16)
    return runs


def test_rows_that_fail_with_no_cause_fail_the_report():
    assert counts(captured(), "never written") == (0, 5, 0)
    assert captured().report("never written", ignore="unexpected", progress=False).ok


@pytest.mark.parametrize("change", [lambda model: model.lm_head.weight.data.mul_(2), lambda model: model.bfloat16()])
def test_a_suspicion_that_can_no_longer_be_tried_is_not_a_pass(change):
    model = counting_model()
    runs, beams = right_padded(model), captured([5, 2], model, num_beams=2, **BAN)
    assert counts(right_padded(model)) == (1, 1, 0)
    change(model)
    assert counts(runs) == (1, 0, 1)
    assert counts(runs, ignore="right_padding") == (2, 0, 0)
    assert counts(beams, "6") == (0, 1, 1)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), MemoryError()])
@pytest.mark.parametrize("width", [1, 2])
def test_a_rerun_that_runs_out_of_memory_is_named(error, width):
    model, is_full = counting_model(), False

    def allocate(*_):
        if is_full:
            raise error

    model.lm_head.register_forward_hook(allocate)
    ids = torch.tensor([[5, 0]])
    with beamviz.capture(WORDS) as runs:
        model.generate(ids, attention_mask=ids != 0, max_new_tokens=16, num_beams=width)
    is_full = True
    report = runs.report(progress=False)
    assert (report.ok, report.counts["not checked"], "out of memory" in report) == (False, 1, True)


def test_every_row_gets_its_experiments_until_a_cause_is_found(monkeypatch):
    def one_row_only(case):
        if case.may_run and case.prompt_ids == [7]:
            yield beamviz.Suspect("rare", "It is rare.", "Ban 8.", {"suppress_tokens": [8]}, proof=Proof.CHANGES_OUTPUT)

    monkeypatch.setattr(many_rows, "MOST_ROWS", 2)
    beamviz.checks.append(one_row_only)
    try:
        for place in (0, 4, 8):
            report = captured([*[6] * place, 7, *[6] * (8 - place)], max_new_tokens=5).report(progress=False)
            assert report.causes == {"rare": [place]}
    finally:
        beamviz.checks.remove(one_row_only)


def test_a_call_in_a_forked_process_or_in_a_thread_that_runs_on_is_not_checked():
    model, may_go_on = counting_model(), threading.Event()
    with beamviz.capture(WORDS) as runs:
        model.generate(torch.tensor([[5]]), max_new_tokens=9)
        if (child := os.fork()) == 0:
            try:
                model.generate("no ids")
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        threading.Thread(target=may_go_on.wait).start()
    may_go_on.set()
    assert counts(runs) == (1, 0, 2)
    assert ["another process" in runs.notices[0], "still running" in runs.notices[1]] == [True, True]


def test_ignore_takes_known_names_only():
    def my_rule(ids, scores):
        return scores

    runs = captured(logits_processor=[my_rule], **BAN)
    for name in ("loop", "rule_pressure", "suppress_tokens"):
        assert runs.report(ignore=[name, "my_rule", "top_k"], progress=False).ok
    for name, hint in [("right-padding", "right_padding"), ("Loop", "loop"), ("my_rul", "my_rule")]:
        with pytest.raises(ValueError, match=f"{name}.*Did you mean {hint}"):
            runs.report(ignore=name)


def test_the_names_that_can_be_ignored_are_those_of_the_checks():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "beamviz/analysis/diagnose/checks").glob("*.py"))
    named = set(re.findall(r'(?:Suspect\(|_mistake\(|_threshold\(case,|_differing\(case,)\s*"(\w+)"', source))
    assert named | {"setting", "tokens", *references._ADVICE} == set(KINDS)


def test_all_the_rows_of_a_report_share_one_float32_copy(monkeypatch):
    copies, convert = [], tf.GPT2LMHeadModel.float
    monkeypatch.setattr(tf.GPT2LMHeadModel, "float", lambda model: copies.append(1) or convert(model))
    runs = captured(model=counting_model().bfloat16())
    report = runs.report("never written", progress=False)
    assert (report.counts["failed"], "float32" in report.findings[4].summary, len(copies)) == (5, True, 1)
    monkeypatch.setattr(variants, "free_memory", lambda: 0)
    assert "are free" in captured(model=counting_model().bfloat16()).report("never written", progress=False)


def test_a_file_keeps_every_row_after_the_model_has_changed(tmp_path):
    model = counting_model()
    runs = captured([5], model, num_beams=2, num_return_sequences=2)
    expected = model.generate(torch.tensor([[5]]), max_new_tokens=16, num_beams=2, num_return_sequences=2)
    model.lm_head.weight.data *= 2
    with pytest.warns(beamviz.NoticeWarning, match="row 0, but no tree. The model has changed"):
        runs.save(tmp_path / "runs")
    [line] = beamviz.load(tmp_path / "runs").lines
    assert [text.split() for text in line.received] == [
        [WORDS[token] for token in row[1 : row.tolist().index(9) + 1]] for row in expected
    ]
    assert (line.whole_prompt.strip(), line.settings["num_beams"], line.settings["eos_token_id"]) == ("5", 2, 9)


def test_a_models_folder_is_in_no_page_or_file(tmp_path):
    counting_model().save_pretrained(tmp_path / "private" / "counter")
    model = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "private" / "counter")
    runs, out = captured(model=model, **BAN), tmp_path / "out"
    out.mkdir()
    runs.report(progress=False).to_html(out / "report.html")
    runs[0].to_html(out / "search.html")
    runs.save(out / "runs")
    beamviz.audit(model, [([1], [2])], tokenizer=WORDS, out=out / "journal", max_new_tokens=2, progress=False)
    assert runs[0].execution.model == "counter"
    assert not any(tmp_path.name in path.read_text("latin-1") for path in out.iterdir())


def test_the_saved_runs_of_each_version_equal_a_new_capture():
    for version in (3, 4, 5):
        assert beamviz.compare(beamviz.load(ROOT / f"tests/data/version{version}-runs.beamviz"), captured(**BAN)).ok
