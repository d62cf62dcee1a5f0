"""`beamviz check` runs an unchanged script, reports on its calls, and exits with a code that CI can use."""

import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from beamviz.cli import app
from tests.support import ROOT
from tests.support.stand_in import serving

pytestmark = pytest.mark.filterwarnings("ignore::beamviz.NoticeWarning")
SCRIPT = """
import sys, torch
from tests.support.scripts import PROMPTS, counting_model

if __name__ == "__main__":
    print("arguments:", sys.argv[1:])
    model = counting_model()
    for prompt in [] if "--idle" in sys.argv else PROMPTS:
        model.generate(torch.tensor([[prompt]]), max_new_tokens=16, suppress_tokens=[4 if "--ban" in sys.argv else 0])
    if "--crash" in sys.argv:
        raise KeyError("the script's own mistake")
    sys.exit(7 if "--fail" in sys.argv else 0)
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "evaluation.py").write_text(SCRIPT)
    return lambda *arguments: CliRunner().invoke(app, ["check", *arguments])


@pytest.mark.parametrize("script", [["evaluation.py"], ["-m", "evaluation"]])
def test_a_cause_fails_the_build_and_the_corrected_script_passes(script, check):
    result = check(*script, "--ban", "--json", "--help")
    own_output, counts, first_line, *details = result.stdout.splitlines()
    assert (result.exit_code, own_output) == (1, "arguments: ['--ban', '--json', '--help']")
    assert counts == "2 passed, 3 failed, 0 not checked."
    assert first_line.startswith("suppress_tokens=[4] (which you set) spoils 3 of 5 rows")
    assert "The call is at evaluation.py:9." in details[1]
    assert check(*script).exit_code == 0


def test_ignore_html_and_json(check, tmp_path):
    assert check("--ignore", "rule_pressure", "evaluation.py", "--ban").exit_code == 0
    result = check("--json", "--html", "report.html", "evaluation.py", "--ban")
    assert json.loads(result.stdout)["causes"][0]["setting"] == "suppress_tokens"
    assert "arguments:" in result.stderr
    assert "spoils 3 of 5 rows" in (tmp_path / "report.html").read_text("utf-8")


def test_the_scripts_failure_passes_through_and_its_calls_are_still_reported(check):
    crashed = check("evaluation.py", "--crash")
    assert crashed.exit_code == 1
    assert "KeyError" in crashed.stderr
    assert "runpy" not in crashed.stderr
    assert "5 passed" in crashed.stdout
    assert check("evaluation.py", "--fail", "--ban").exit_code == 7


def test_a_script_without_a_call_is_an_error(check):
    result = check("evaluation.py", "--idle")
    assert result.exit_code == 2
    assert "No call was captured" in result.stderr
    assert "There is no file" in str(check("missing.py").exception)


LOCAL = """
import sys, threading, torch
from concurrent.futures import ThreadPoolExecutor
from tests.support.scripts import counting_model
model, ids = counting_model(), torch.tensor([[5]])
def call(prompt=ids, **settings):
    return model.generate(prompt, **{"max_new_tokens": 16} | settings)
"""
SERVED = """
import asyncio, sys, openai
options = {"base_url": sys.argv[1] + "/v1", "api_key": "none"}
client = openai.OpenAI(**options)
def call(client=client, **request):
    return client.chat.completions.create(model="tiny", messages=[{"role": "user", "content": "Hi"}], **request)
"""
SOUND_LOCAL = {
    "beams": "call(num_beams=3, num_return_sequences=2)",
    "samples": "torch.manual_seed(0); call(do_sample=True, num_return_sequences=4)",
    "bfloat16": "model.bfloat16(); call()",
    "a left-padded batch": "batch = torch.tensor([[0, 5], [2, 3]]); call(batch, attention_mask=batch != 0)",
    "harmless settings": "call(repetition_penalty=1.1, no_repeat_ngram_size=3, suppress_tokens=[1])",
    "training afterwards": "call(); model.lm_head.weight.data *= 2",
    "a pool that is left open": "pool = ThreadPoolExecutor(2); list(pool.map(call, [ids] * 3))",
    "a thread that is not joined": "threading.Timer(0.3, call).start()",
    "two models": "call(); model = counting_model(); call()",
}
SOUND_SERVED = {
    "default settings": "[call() for _ in range(50)]",
    "a stream": "list(call(stream=True))",
    "async": "async def main(): await call(openai.AsyncOpenAI(**options))\nasyncio.run(main())",
    "a format": "call(response_format={'type': 'json_object'})",
}


def run_as_script(check, code, *arguments, options=()):
    with open("script.py", "w", encoding="utf-8") as file:
        file.write(code)
    return check(*options, "script.py", *arguments)


@pytest.mark.parametrize("name", SOUND_LOCAL)
def test_a_sound_local_script_exits_with_0(name, check):
    result = run_as_script(check, LOCAL + SOUND_LOCAL[name])
    assert (result.exit_code, "0 failed, 0 not checked." in result.stdout) == (0, True), result.output


@pytest.mark.parametrize("name", SOUND_SERVED)
def test_a_sound_script_for_a_paid_service_exits_with_0_and_costs_nothing(name, check):
    with serving("openai") as served:
        served.choices["Hi"] = [{"message": {"content": "Hello there."}, "logprobs": None}]
        result = run_as_script(check, SERVED + SOUND_SERVED[name], served.url, options=["--json"])
    assert (result.exit_code, len(json.loads(result.stdout)["rows"])) == (0, len(served.generations())), result.output


@pytest.mark.parametrize("kind", ["llama.cpp", "ollama", "vllm"])
def test_a_sound_script_for_a_self_hosted_server_exits_with_0(kind, check):
    with serving(kind) as served:
        code = SERVED + "client.completions.create(model='tiny', prompt='The cat', temperature=0, max_tokens=300)"
        result = run_as_script(check, code, served.url)
    assert (result.exit_code, f"sent {len(served.seen) - 1} requests" in result.stdout) == (0, True), result.output


@pytest.mark.parametrize(
    ("code", "exit_code", "counts"),
    [
        ("call(); call(max_time=9.0)", 2, "1 passed, 0 failed, 1 not checked."),
        ("call(max_time=9.0); call(ids - 3, suppress_tokens=[4])", 1, "0 passed, 1 failed, 1 not checked."),
        ("call(); threading.Timer(0.3, lambda: call(ids - 3, suppress_tokens=[4])).start()", 1, "1 passed, 1 failed"),
        ("call(); ThreadPoolExecutor().submit(call, ids - 3, suppress_tokens=[4])", 1, "1 passed, 1 failed"),
    ],
)
def test_the_exit_code_tells_a_failure_from_what_was_not_checked(code, exit_code, counts, check):
    result = run_as_script(check, LOCAL + code)
    assert (result.exit_code, result.stdout.startswith(counts)) == (exit_code, True), result.output
    assert check("--ignore", "not_checked", "script.py").exit_code == exit_code % 2


def test_an_option_after_the_script_gets_a_hint_and_an_unknown_name_is_refused(check):
    assert "--html went to the script" in check("evaluation.py", "--html", "out.html").stderr
    misspelled = check("--ignore", "right-padding", "evaluation.py")
    assert ("Did you mean right_padding" in str(misspelled.exception), misspelled.stdout) == (True, "")
    assert "'nonsense'" in str(check("--ignore", "nonsense", "evaluation.py").exception)


@pytest.mark.more
def test_a_model_that_the_script_drops_is_freed_and_its_rows_are_still_reported(check):
    code = """
import gc, weakref
alive, kept, passes = weakref.WeakSet(), model, []
kept.register_forward_hook(lambda *_: passes.append(1))
call(num_beams=2)
seen = len(passes)
for number in range(4):
    model = counting_model().bfloat16()
    alive.update([model, model.lm_head])
    gc.collect()
    assert len(alive) <= 4
    state = torch.get_rng_state()
    call(ids - 3, suppress_tokens=[4] if number == 1 else [0], num_beams=2)
    assert torch.equal(state, torch.get_rng_state()) and len(passes) == seen
"""
    result = run_as_script(check, LOCAL + code, options=["--json", "--html", "page.html"])
    statuses = [row["status"] for row in json.loads(result.stdout)["rows"]]
    assert (statuses, "Error" in result.stderr) == (["passed", "passed", "failed", "passed", "passed"], False)


def test_the_script_sets_up_its_libraries_and_a_call_in_a_new_process_is_counted(tmp_path):
    (tmp_path / "script.py").write_text(f"""
import os, subprocess, sys
assert not {{"torch", "numpy", "transformers", "huggingface_hub", "openai"}} & set(sys.modules)
assert "HF_HUB_VERBOSITY" not in os.environ
os.environ["HF_HOME"] = "elsewhere"
{LOCAL}
import huggingface_hub.constants
assert huggingface_hub.constants.HF_HOME == "elsewhere"
call()
if len(sys.argv) == 1:
    subprocess.run([sys.executable, __file__, "child"], check=True)
""")
    environment = {name: value for name, value in os.environ.items() if name != "HF_HUB_VERBOSITY"}
    command = [sys.executable, "-c", "from beamviz.cli import main; main()", "check", tmp_path / "script.py"]
    result = subprocess.run(command, env=environment | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert (result.returncode, result.stdout.splitlines()[0]) == (2, "1 passed, 0 failed, 1 not checked."), result


@pytest.mark.hub
def test_the_readmes_script_passes_once_it_is_corrected(check):
    result = check(str(ROOT / "docs/evaluate.py"), "1.0")
    assert result.exit_code == 0, result.output


def test_a_baseline_fails_the_build_with_the_cause_of_a_changed_output(check, tmp_path):
    script = LOCAL + "model.lm_head.weight.data[7] *= float(sys.argv[1])\ncall(repetition_penalty=float(sys.argv[2]))"
    assert run_as_script(check, script, "1", "1.0", options=["--save", "good.beamviz"]).exit_code == 0
    assert check("--baseline", "good.beamviz", "script.py", "1", "1.01").exit_code == 0

    (tmp_path / "good.bin").write_bytes((tmp_path / "good.beamviz").read_bytes())
    for option in (["--baseline", "good.beamviz"], ["--baseline=good.bin"]):
        misplaced = check("script.py", "1", "0.5", *option)
        assert ("Put it before script.py" in str(misplaced.exception), misplaced.stdout) == (True, "")
    assert check("script.py", "1", "1.0", "--baseline", "gpt2").exit_code == 0  # the script's own option

    result = check("--baseline", "good.beamviz", "--json", "--html", "page.html", "script.py", "1", "0.5")
    [cause] = json.loads(result.stdout)["baseline"]["causes"]["findings"]
    assert (result.exit_code, cause["setting"], cause["rows"]) == (1, "repetition_penalty", [0])
    assert "In the reference" in (tmp_path / "page.html").read_text("utf-8")

    result = check("--baseline", "good.beamviz", "script.py", "-1", "1.0")
    assert (result.exit_code, "not tried: tensor lm_head.weight" in result.stdout) == (1, True), result.stdout


def test_a_wrong_baseline_is_refused_before_the_script_runs(check):
    result = check("--baseline", str(ROOT / "tests/data/version3.beamviz"), "evaluation.py")
    assert ("holds one search" in str(result.exception), result.stdout) == (True, "")
