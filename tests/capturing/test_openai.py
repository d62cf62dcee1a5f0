import asyncio
import contextlib
import json
import sys

import openai
import pytest

import beamviz
from beamviz import Search, Server
from tests.support import stand_in
from tests.support.stand_in import KEY, TOKENIZER, client_of, serving

pytestmark = pytest.mark.filterwarnings("ignore::beamviz.NoticeWarning", "ignore:deprecated:DeprecationWarning")
CHAT = [{"role": "user", "content": "<i>Hi</i> 世界"}]
ASK = {"model": "tiny", "max_tokens": 6, "temperature": 0}


def every_way(served):
    """Call the server in each way that the client has, and return the texts."""
    client = client_of(served)
    chat = client.chat.completions
    texts = [
        chat.create(messages=CHAT, **ASK).choices[0].message.content,
        "".join(chunk.choices[0].delta.content for chunk in chat.create(messages=CHAT, stream=True, **ASK)),
        chat.with_raw_response.create(messages=CHAT, **ASK).parse().choices[0].message.content,
        client.completions.create(prompt="The cat", **ASK).choices[0].text,
        "".join(chunk.choices[0].text for chunk in client.completions.create(prompt="A dog", stream=True, **ASK)),
    ]

    async def ask():
        async with client_of(served, openai.AsyncOpenAI) as client:
            texts.append((await client.completions.create(prompt="A cow", **ASK)).choices[0].text)
            stream = await client.chat.completions.create(messages=CHAT, stream=True, logprobs=True, **ASK)
            texts.append("".join([chunk.choices[0].delta.content async for chunk in stream]))

    asyncio.run(ask())
    return texts


@pytest.mark.parametrize("kind", ["llama.cpp", "openai"])
def test_every_call_is_captured_unchanged_and_no_request_is_added(kind):
    before = openai.OpenAI.request
    with serving(kind, key=KEY) as served:
        expected = every_way(served)
        plain, served.seen = served.seen, []
        with beamviz.capture(max_requests=2000) as runs:
            texts = every_way(served)
        assert runs.to_dataframe()["output"].tolist() == texts == expected
        assert "<i>" not in runs._repr_html_()
        assert served.seen == plain
        assert [run.results[0].text for run in runs] == expected
    assert openai.OpenAI.request is before
    local = Search(stand_in.model(), CHAT, TOKENIZER, num_beams=1, max_new_tokens=6).run()
    assert runs[0].results[0].log_prob == pytest.approx(local.results[0].log_prob, abs=1e-4)


@pytest.mark.parametrize("kind", ["llama.cpp", "ollama", "openai"])
def test_samples_without_logprobs_keep_their_text(kind):
    with serving(kind, top_k=5) as served, beamviz.capture(max_requests=2000) as runs:
        reply = client_of(served).chat.completions.create(model="tiny", messages=CHAT, max_tokens=5)
        runs.servers[0].max_requests = 1
        with pytest.raises(beamviz.ServerError, match="max_requests=1 "):
            runs[0]
        runs.servers[0].max_requests = 100
        assert runs[0].results[0].text == reply.choices[0].message.content
        assert runs[0].settings.do_sample
        assert len(runs) == 1  # beamviz's own requests are no runs


def test_a_default_penalty_of_the_server_is_the_cause_of_a_captured_difference():
    with serving("ollama", repeat_penalty=9.0) as served:
        with beamviz.capture(max_requests=2000) as runs:
            client_of(served).chat.completions.create(messages=CHAT, **ASK | {"max_tokens": 16})
        local = Search(stand_in.model(), CHAT, TOKENIZER, num_beams=1, max_new_tokens=16)
        [cause] = beamviz.compare(local, runs[0]).causes
    assert cause.setting == "repetition_penalty"
    assert "the server's default" in cause.sentence


def test_failed_calls_are_rows_that_say_why_and_hold_no_key(tmp_path):
    with serving("openai") as served:
        chat = client_of(served).chat.completions
        served.faults += [500, "dropped"]
        with beamviz.capture(max_requests=2000) as runs:
            with pytest.raises(openai.InternalServerError):
                chat.create(messages=CHAT, **ASK)
            with contextlib.suppress(Exception):
                list(chat.create(messages=CHAT, stream=True, **ASK))
            chat.create(messages=CHAT, response_format={"type": "json_object"}, **ASK)
            chat.create(messages=CHAT, **ASK)
        problems = runs.to_dataframe()["problem"].tolist()
        runs.report(progress=False).to_html(tmp_path / "report.html")
        runs.save(tmp_path / "runs.beamviz")
    for problem, words in zip(problems, ["InternalServerError", "dropped", "response_format"], strict=False):
        assert words in problem
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.iterdir())
    assert KEY not in repr(runs)
    assert beamviz.load(tmp_path / "runs.beamviz")[3].results == runs[3].results


def test_the_command_line_checks_a_script_and_takes_a_url(tmp_path, monkeypatch, capsys):
    from beamviz.cli import main

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["beamviz", *arguments])
        monkeypatch.setattr("warnings.formatwarning", None)  # so that the command's own is undone
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capsys.readouterr().out

    with serving("ollama", context=60, key=KEY) as served:
        script = tmp_path / "ask.py"
        script.write_text(
            f"import openai\nclient = openai.OpenAI(base_url='{served.url}/v1', api_key='{KEY}')\n"
            "client.chat.completions.create(model='tiny', messages=[{'role': 'user', 'content': 'a ' * 60}], "
            "temperature=0, max_tokens=3)"
        )
        code, output = command("check", str(script))
        assert (code, "truncated_prompt" in output) == (1, True)
        monkeypatch.setenv("BEAMVIZ_API_KEY", KEY)
        code, output = command("run", served.url, "The cat", "-b", "2", "-n", "3", "-s", "model=tiny", "--json")
    expected = Search(stand_in.model(), "The cat", TOKENIZER, num_beams=2, max_new_tokens=3).run()
    assert (code, json.loads(output)["results"][0]["text"]) == (0, expected.results[0].text)


@pytest.fixture(scope="module")
def logged():
    """Two entries, of which only the first has log-probabilities."""
    requests = [ASK | {"messages": CHAT, "logprobs": True, "top_logprobs": 5}, ASK | {"messages": CHAT}]
    server = stand_in.StandIn("openai", noise=0.2)
    return [{"request": request, "response": server.reply("/v1/chat/completions", request)} for request in requests]


FORMS = {
    "lines": lambda entries: "\n".join(map(json.dumps, entries)).encode(),
    "array": lambda entries: json.dumps(entries, indent=2, ensure_ascii=False).encode("utf-8-sig"),
    "utf-16": lambda entries: "\r\n\r\n".join(map(json.dumps, entries)).encode("utf-16"),
    "alternating": lambda entries: "\n".join(json.dumps(part) for entry in entries for part in entry.values()).encode(),
    "nested": lambda entries: json.dumps(
        [{"Request": json.dumps(entry["request"]), "Response": {"body": entry["response"]}} for entry in entries]
    ).encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_log_opens_with_no_server(form, logged, tmp_path):
    (tmp_path / "log").write_bytes(FORMS[form](logged))
    runs = beamviz.read_log(tmp_path / "log")
    choice = logged[0]["response"]["choices"][0]
    assert runs.to_dataframe()["output"].tolist() == [choice["message"]["content"]] * 2
    assert runs[0].results[0].log_prob == pytest.approx(sum(each["logprob"] for each in choice["logprobs"]["content"]))
    with pytest.raises(ValueError, match="no log-probabilities"):
        runs[1]
    with pytest.raises(ValueError, match="model= to read_log"):
        runs[0].seek(0).fork(num_beams=2)


def test_a_log_is_examined_with_a_local_model_or_a_server(logged, tmp_path):
    path = tmp_path / "log.jsonl"
    path.write_bytes(FORMS["lines"](logged))
    text = logged[1]["response"]["choices"][0]["message"]["content"]
    local = Search(stand_in.model(), CHAT, TOKENIZER, num_beams=1, max_new_tokens=6).run()
    followed = beamviz.read_log(path, stand_in.model(), TOKENIZER)[1]
    assert followed.results[0].text == text != local.results[0].text
    assert followed.results[0].log_prob == pytest.approx(local.why_not(TOKENIZER.encode(text)).log_prob, abs=1e-4)
    assert any("differs from the logged text" in notice for notice in followed.notices)

    offline = beamviz.compare(local, beamviz.read_log(path)[0])
    assert (offline.causes, "weights (note)" in str(offline)) == ([], True)
    with serving("openai", noise=0.2) as served:
        online = beamviz.compare(local, beamviz.read_log(path, Server(served.url))[0])
        assert [cause.kind for cause in online.causes] == ["weights"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no request"),
        ('{"request": {}}\n{"a": 1,}', "not JSON at line 2"),
        ('{"a": 1}', "entry 1 has no request"),
    ],
)
def test_a_bad_log_is_refused_with_its_cause(text, message, tmp_path):
    (tmp_path / "log").write_text(text)
    with pytest.raises(ValueError, match=message):
        beamviz.read_log(tmp_path / "log")


def test_a_log_that_lists_no_rivals_gives_no_bound(tmp_path):
    request = ASK | {"messages": CHAT, "logprobs": True}
    reply = stand_in.StandIn("openai").reply("/v1/chat/completions", request)
    (tmp_path / "log").write_text(json.dumps({"request": request, "response": reply}))
    answer = beamviz.read_log(tmp_path / "log")[0].why_not("zz")
    assert answer.verdict == "undecided"
    assert "an unknown probability" in str(answer)


@pytest.mark.parametrize("kind", ["llama.cpp", "ollama", "openai"])
def test_a_stop_string_that_the_reply_leaves_out_is_no_difference(kind):
    whole = Search(stand_in.model(), CHAT, TOKENIZER, num_beams=1, max_new_tokens=16).run()
    stop = whole.results[0].text[6:8]
    with serving(kind) as served:
        with beamviz.capture(max_requests=2000) as runs:
            client_of(served).chat.completions.create(messages=CHAT, stop=[stop], **ASK | {"max_tokens": 16})
        stopped = Search(stand_in.model(), CHAT, TOKENIZER, num_beams=1, max_new_tokens=20, stop_strings=[stop])
        assert beamviz.compare(stopped, runs[0]).causes == []
        assert [cause.setting for cause in beamviz.compare(whole, runs[0]).causes] == ["stop_strings"]


@pytest.mark.parametrize("kind", ["llama.cpp", "ollama", "openai"])
def test_a_text_that_the_server_does_not_repeat_gets_no_cause(kind):
    with serving(kind, noise=0.2) as served:
        with beamviz.capture(max_requests=2000) as runs:
            client_of(served).chat.completions.create(messages=CHAT, **ASK | {"max_tokens": 16})
        served.noise = 0.0
        comparison = beamviz.compare(Search(stand_in.model(), CHAT, TOKENIZER, num_beams=1, max_new_tokens=16), runs[0])
        assert comparison.causes == []
        assert "unrepeatable (note)" in str(comparison)


@pytest.mark.parametrize("kind", ["llama.cpp", "ollama", "openai"])
def test_a_limit_that_the_request_leaves_to_the_server_is_the_servers(kind):
    with serving(kind) as served:
        with beamviz.capture(max_requests=2000) as runs:
            chat = client_of(served).chat.completions
            chat.create(model="tiny", messages=CHAT, temperature=0)
            list(chat.create(model="tiny", messages=CHAT, temperature=0, stream=True))
        assert "max_new_tokens=16, the server's default, cut" in str(runs[0].diagnose(rerun=False))
        local = Search(stand_in.model(), CHAT, TOKENIZER, num_beams=1, max_new_tokens=20)
        assert [cause.setting for cause in beamviz.compare(local, runs[0]).causes] == ["max_new_tokens"]
        with pytest.raises(ValueError, match="Pass max_tokens"):
            runs[1]


def write_log(folder, *entries):
    (folder / "log").write_text("\n".join(map(json.dumps, entries)))
    return folder / "log"


def test_choices_that_are_cut_off_after_different_numbers_of_tokens_are_all_kept(tmp_path):
    texts = ["abcdef", "ghijk"]
    choices = [{"finish_reason": "length", "message": {"content": text}} for text in texts]
    path = write_log(tmp_path, {"messages": CHAT, "max_tokens": 6, "n": 2}, {"choices": choices})
    with serving("llama.cpp") as served:
        search = beamviz.read_log(path, Server(served.url))[0]
        assert ([result.text for result in search.results], search.notices) == (texts, ())
        path = write_log(tmp_path, {"messages": CHAT, "max_tokens": 5, "n": 2}, {"choices": choices})
        assert "“abcdef” could not be followed" in beamviz.read_log(path, Server(served.url))[0].notices[0]


def test_a_tool_call_is_the_text_that_its_tokens_spell(tmp_path):
    request = ASK | {"messages": CHAT, "logprobs": True}
    [choice] = stand_in.StandIn("llama.cpp").reply("/v1/chat/completions", request)["choices"]
    text = choice["message"]["content"]
    choice["message"] = {"content": None, "tool_calls": [{"function": {"name": text[1:3], "arguments": "{}"}}]}
    path = write_log(tmp_path, request, {"choices": [choice]})
    assert beamviz.read_log(path, stand_in.model(), TOKENIZER)[0].results[0].text == text
    with serving("llama.cpp") as served:
        assert beamviz.read_log(path, Server(served.url))[0].results[0].text == text

    choice["message"] = {"content": text, "reasoning": "Let me think."}
    with pytest.raises(ValueError, match="reasoning out of the text, and out of its logprobs"):
        beamviz.read_log(write_log(tmp_path, request, {"choices": [choice]}))[0]


def test_ollama_is_given_the_arguments_of_an_earlier_tool_call_as_an_object():
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Paris"}'}}
    history = [*CHAT, {"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "Sun"}]
    with serving("ollama") as served:
        Search(Server(served.url), history, num_beams=1)
    sent = dict(served.seen)["/api/chat"]["messages"][1]["tool_calls"][0]
    assert sent["function"]["arguments"] == {"city": "Paris"}


def test_a_failing_server_costs_a_report_and_a_file_only_what_it_could_not_answer(tmp_path):
    with serving("llama.cpp") as served:
        with beamviz.capture(max_requests=2000) as runs:
            for text in "ab":
                client_of(served).completions.create(prompt=text, logprobs=5, **ASK)
        served.faults += [429]
        with pytest.raises(beamviz.ServerError, match="429"):
            runs[0]
        assert runs[0].seek(0).fork(num_beams=2).run().results  # the run has its server after all

        served.faults += [503] * 100
        asked = len(served.seen)
        runs.save(tmp_path / "runs.beamviz")
        assert len(served.seen) == asked
        report = runs.report(progress=False)
        assert (report.ok, report.counts["not checked"], "HTTP 503" in report) == (False, 2, True)
        assert report.requests == len(served.seen) - asked == 1
        served.faults.clear()
        assert None not in runs.report(progress=False).findings
    saved = beamviz.load(tmp_path / "runs.beamviz")
    assert saved[0].results == runs[0].results
    assert saved.lines[1].output == runs.lines[1].output


def test_a_log_may_hold_streams_retries_errors_and_a_loggers_own_fields(logged, tmp_path):
    request, response = logged[0].values()
    [choice] = response["choices"]
    text, ending = choice["message"]["content"], {"delta": {}, "finish_reason": "length"}
    chunks = [{"choices": [{"delta": {"content": text}, "logprobs": choice["logprobs"]}]}, {"choices": [ending]}]
    annotated = request | {"timestamp": "2026-01-01", "timeout": 30, "extra_body": {"repetition_penalty": 1.5}}
    entries = [request, chunks, request, {"error": {"message": KEY}}, request, request, response, annotated, response]
    runs = beamviz.read_log(write_log(tmp_path, *entries))
    assert [line.output for line in runs.lines] == [text, None, None, text, text]
    assert "an error in place" in runs.lines[1].problem
    assert KEY not in repr(runs)
    assert runs[0].results == runs[3].results
    assert runs[4].settings.value("repetition_penalty") == 1.5
    with pytest.raises(ValueError, match="follows two requests"):
        beamviz.read_log(write_log(tmp_path, request, annotated, response))


@pytest.mark.parametrize("examiner", ["local", "server"])
def test_a_reply_that_goes_on_past_its_stop_string_is_judged_whole(examiner, tmp_path):
    request = ASK | {"messages": CHAT, "max_tokens": 200}
    reply = stand_in.StandIn("openai").reply("/v1/chat/completions", request)
    text = reply["choices"][0]["message"]["content"]
    log = write_log(tmp_path, {"request": request | {"stop": text[2:4]}, "response": reply})
    with serving("llama.cpp") as served:
        runs = beamviz.read_log(log, *([stand_in.model(), TOKENIZER] if examiner == "local" else [Server(served.url)]))
        assert runs[0].results[0].text == text
        assert "The request has stop, which the server ignores at this endpoint." in runs[0].notices
        assert not runs.report(expected=lambda output: text[2:4] not in output, progress=False).ok


def test_a_reply_that_cannot_be_followed_is_judged_as_the_client_got_it(tmp_path):
    # The empty token reads as the model's end token, so the search stops before "b".
    tokens = [{"token": piece, "logprob": -1.0, "top_logprobs": []} for piece in ("a", "", " b")]
    choice = {"finish_reason": "stop", "message": {"content": "a b"}, "logprobs": {"content": tokens}}
    entry = {"request": ASK | {"messages": CHAT}, "response": {"choices": [choice]}}
    runs = beamviz.read_log(write_log(tmp_path, entry))
    assert "could not be followed" in runs[0].notices[-1]
    assert runs.report(expected="b", progress=False).ok
    assert not runs.report(expected=lambda text: "b" not in text, progress=False).ok


def test_a_reply_that_was_logged_with_model_dump(tmp_path):
    request = ASK | {"prompt": "The cat", "logprobs": 2}
    reply = stand_in.StandIn("openai")._choices("The cat", request, 2)  # llama-server gives the chat form here too
    dumped = openai.types.Completion.construct(**reply).model_dump()
    assert dumped["choices"][0]["logprobs"]["tokens"] is None
    [run] = beamviz.read_log(write_log(tmp_path, {"request": request, "response": dumped}))
    assert run.results[0].text == reply["choices"][0]["text"]


def test_logged_samples_that_were_cut_off_get_no_end_token(tmp_path):
    texts = [("abcdef", "length"), ("ab\ufffd", "length"), ("abc", "stop")]
    reply = {"choices": [{"finish_reason": reason, "message": {"content": text}} for text, reason in texts]}
    log = write_log(tmp_path, {"request": {"messages": CHAT, "n": 3, "max_tokens": 6}, "response": reply})
    [run] = beamviz.read_log(log, stand_in.model(), TOKENIZER)
    written = {(TOKENIZER.decode(result.tokens), result.finish_reason) for result in run.results}
    assert written == {("abcdef", "length"), ("ab", "length"), ("abc<|im_end|>", "eos")}
