"""Each kind of server has its own ways, which the stand-in plays. The model's own numbers are the oracle."""

import asyncio
import functools
import json
import math
import os
import signal
import threading
import time

import openai
import pytest

import beamviz
from beamviz import Search, Server, ServerError
from beamviz.backends.protocol import ModelChanged
from tests.support import stand_in
from tests.support.stand_in import TOKENIZER, client_of, serving

pytestmark = pytest.mark.filterwarnings("ignore::beamviz.NoticeWarning")
CHAT = [{"role": "user", "content": "Hi"}]
GREEDY = {"num_beams": 1, "max_new_tokens": 12}


def text_of(search):
    return search.run().results[0].text


def local(prompt, **settings):
    return Search(stand_in.model(), prompt, TOKENIZER, **GREEDY | settings)


def logged(folder, *entries, ending=""):
    (folder / "log").write_text("\n".join(map(json.dumps, entries)) + ending)
    return beamviz.read_log(folder / "log")


def reply(text, **fields):
    return {"choices": [{"finish_reason": "stop", "message": {"content": text}, **fields}]}


@pytest.mark.parametrize("pieces", [["您", "可以", "在", "", "猫", "美", "衣"], ["", "", "您", "好", "", "", "", "😀"]])
def test_an_empty_token_inside_a_text_is_part_of_a_character(pieces, tmp_path):
    entries = [{"token": piece, "bytes": list(piece.encode()), "logprob": -0.25} for piece in pieces]
    content = [entry | {"top_logprobs": [entry, {"token": "x", "logprob": -3}]} for entry in entries]
    response = reply("".join(pieces), logprobs={"content": content}, finish_reason="length")
    [result] = logged(tmp_path, {"messages": CHAT, "temperature": 0}, response)[0].results
    assert (result.text, result.log_prob) == ("".join(pieces), pytest.approx(-0.25 * len(pieces)))


def test_a_sampled_token_that_is_listed_first_is_no_bound_for_the_others(tmp_path):
    values, tokens = stand_in.log_probs(TOKENIZER.encode("The cat")).topk(90)
    ranks = {TOKENIZER.decode(token): rank for rank, token in enumerate(tokens)}
    request = {"prompt": "The cat", "temperature": 5, "max_tokens": 1, "logprobs": 3}
    replies = (stand_in.StandIn("vllm").reply("/v1/completions", request | {"seed": seed}) for seed in range(99))
    response = next(each for each in replies if ranks.get(each["choices"][0]["text"], 0) > 30)
    wanted = next(text for text, rank in ranks.items() if rank > 3 and text.isalpha())
    answer = logged(tmp_path, request, response)[0].why_not(wanted)
    assert answer.is_bound
    assert math.log(answer.probability) == pytest.approx(float(values[1]))


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_penalty_from_the_generation_config_is_in_a_captured_call_and_in_no_other_search(kind):
    with serving(kind, repeat_penalty=9.0) as served:
        assert text_of(Search(Server(served.url), CHAT, **GREEDY)) == text_of(local(CHAT))
        with beamviz.capture() as runs:
            answer = client_of(served).chat.completions.create(
                model="tiny", messages=CHAT, temperature=0, max_tokens=12
            )
        assert text_of(runs[0]) == answer.choices[0].message.content != text_of(local(CHAT))
        assert any("did not take its likeliest token" in notice for notice in runs[0].notices)


@pytest.mark.parametrize("tokenizer", [None, TOKENIZER])
@pytest.mark.parametrize(("prompt", "wanted"), [("The cat ", "sat on the old mat"), (CHAT, "Hello, 世界 and you")])
def test_vllm_scores_a_whole_text_in_one_request(prompt, wanted, tokenizer):
    with serving("vllm") as served:
        search = Search(Server(served.url, tokenizer=tokenizer), prompt, num_beams=1, max_new_tokens=30).run()
        before = len(served.generations())
        answer = search.why_not(wanted)
        assert len(served.generations()) - before <= (2 if tokenizer is None else 7)  # a tokenizer gives two spellings
    same_tokens = TOKENIZER.encode(search.record.vocabulary.spell(answer.tokens, start=False))
    assert not answer.is_bound
    assert answer.log_prob == pytest.approx(local(prompt, max_new_tokens=30).why_not(same_tokens).log_prob, abs=1e-3)
    assert search.record.prompt.text == local(prompt).record.prompt.text


def test_only_a_server_that_shows_its_template_can_be_said_to_drop_tools():
    tools = [{"type": "function", "function": {"name": "weather"}}]
    for kind, is_dropped in [("vllm", True), ("openai", False)]:
        with serving(kind) as served:
            findings = Search(Server(served.url), CHAT, tools=tools, **GREEDY).diagnose(rerun=False)
        assert ("dropped_tools" in [finding.kind for finding in findings]) == is_dropped


@pytest.mark.parametrize(
    ("version", "penalty"), [("0.24.0", 1.1), ("0.32.9", 1.1), ("0.32.10", None), ("0.34.1", None)]
)
def test_ollamas_defaults_go_by_its_version_and_typical_p_is_not_sent(version, penalty):
    with serving("ollama") as served:
        served.version, served.shown, served.refused = version, {"parameters": ""}, {"typical_p": "It is gone."}
        search = Search(Server(served.url), CHAT, do_sample=True, max_new_tokens=3).run()
    assert search.settings.value("repetition_penalty") == penalty
    assert served.generations()[0]["options"]["repeat_penalty"] == (penalty or 1.0)


def test_a_limit_that_the_server_ignores_is_not_blamed():
    with serving("ollama") as served, beamviz.capture() as runs:
        chat = client_of(served).chat.completions
        answer = chat.create(model="tiny", messages=CHAT, temperature=0, max_completion_tokens=3)
        assert text_of(runs[0]) == answer.choices[0].message.content
    limit = runs[0].settings["max_new_tokens"]
    assert (limit.value, limit.origin) == (16, "server")
    assert any("max_completion_tokens, which the server ignores" in notice for notice in runs[0].notices)


def test_a_llama_server_with_several_models():
    with serving("llama.cpp") as served:
        served.models = ["small", "large"]
        assert text_of(Search(Server(served.url, "large"), CHAT, **GREEDY | {"num_beams": 2})) == text_of(
            local(CHAT, num_beams=2)
        )
    assert served.loaded == {"large"}


@pytest.mark.parametrize("kind", ["llama.cpp", "ollama"])
def test_a_search_does_not_go_on_with_another_model(kind):
    with serving(kind) as served:
        search = Search(Server(served.url), "The cat", num_beams=2, max_new_tokens=4).run()
        served.noise = 0.5
        with pytest.raises(ModelChanged):
            search.seek(0).fork(num_beams=4).run()
        served.noise = 0.0
        assert text_of(search.fork(num_beams=4)) == text_of(local("The cat", num_beams=4, max_new_tokens=4))


def test_what_a_service_refuses_is_shown_and_is_asked_only_once():
    with serving("openai") as served:
        served.refused = {"continue_final_message": "Unknown: continue_final_message"}
        served.refused["max_tokens"] = "Use max_completion_tokens."
        server = Server(served.url)
        assert text_of(Search(server, CHAT, **GREEDY)) == text_of(local(CHAT))
        for word in "abc":
            with pytest.raises(ValueError, match="Unknown: continue_final_message"):
                Search(server, [{"role": "user", "content": word}], **GREEDY).fork(force=text_of(local(CHAT))[0]).run()
        assert sum("continue_final_message" in body for body in served.generations()) == 1

        served.refused = {"top_logprobs": "No logprobs for this model.", "prompt": "This is a chat model."}
        server, asked = Server(served.url), len(served.generations())
        for _ in range(3):
            with pytest.raises(ValueError, match="No logprobs for this model"):
                Search(server, CHAT)
        assert len(served.generations()) - asked == 4


@pytest.mark.parametrize("kind", [openai.OpenAI, openai.AsyncOpenAI])
def test_reruns_go_through_the_captured_client_even_after_it_is_closed(kind):
    hooked = []

    async def hook(request):
        hooked.append(request)

    async def call():
        is_async = kind is openai.AsyncOpenAI
        http = openai.DefaultAsyncHttpxClient if is_async else openai.DefaultHttpxClient
        options = {"default_headers": {"X-Team": "blue"}, "default_query": {"api-version": "1"}}
        client = client_of(
            served, kind, http_client=http(event_hooks={"request": [hook if is_async else hooked.append]}), **options
        )
        once = {"extra_headers": {"X-Route": "east", "Idempotency-Key": "one"}, "extra_query": {"tier": "low"}}
        answer = client.chat.completions.with_raw_response.create(model="tiny", messages=CHAT, temperature=0, **once)
        if is_async:
            await answer
        closing = client.close()
        if is_async:
            await closing

    with serving("llama.cpp") as served:
        with beamviz.capture() as runs:
            asyncio.run(call())
        assert text_of(runs[0].seek(0).fork(num_beams=2)) == text_of(local(CHAT, num_beams=2, max_new_tokens=16))
    assert {(each["x-team"], each["x-route"], each.get("idempotency-key")) for each in served.headers[1:]} == {
        ("blue", "east", None)
    }
    assert all(query == {"api-version": "1", "tier": "low"} for query in served.queries)
    assert len(hooked) == len(served.seen) == runs.servers[0].requests + 1


def test_a_server_takes_an_azure_client():
    with serving("openai") as served:
        served.prefix = "/openai/deployments/mine"
        reply_at = served.reply
        served.reply = lambda path, body: reply_at(f"/v1{path}", body)
        client = openai.AzureOpenAI(azure_endpoint=served.url, api_key="secret", api_version="2026-01-01")
        assert text_of(Search(Server(client, "mine"), CHAT, **GREEDY)) == text_of(local(CHAT))
        with pytest.raises(ValueError, match="api_key cannot be given"):
            Server(client, api_key="other")
    assert {each["api-key"] for each in served.headers} == {"secret"}


def test_the_clients_retries_wait_as_told_and_count_against_the_limit(monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    with serving("openai") as served:
        served.retry_after, served.faults = "7", [429] * 2
        server = Server(served.url)
        Search(server, CHAT)
        assert (waits, server.requests) == ([7, 7], len(served.seen))
        served.faults, server.max_requests = [429] * 9, server.requests + 2
        with pytest.raises(ServerError, match="max_requests"):
            Search(server, CHAT)
    assert len(served.seen) == server.max_requests


def test_the_timeout_is_that_of_the_captured_call():
    with serving("llama.cpp") as served:
        with beamviz.capture() as runs:
            client_of(served).chat.completions.create(model="tiny", messages=CHAT, max_tokens=1, timeout=2)
        served.faults.append("timeout")
        with pytest.raises(ServerError, match="timeout=2 seconds"):
            runs[0]


def test_an_interrupt_does_not_wait_for_a_server_that_hangs(request):
    # A process that was started in the background ignores the signal.
    request.addfinalizer(
        functools.partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
    )

    def interrupt_once_it_hangs():
        while served.faults:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    with serving("openai") as served:
        search = Search(Server(served.url), "The cat", num_beams=3, max_new_tokens=4)
        search.step()
        served.faults += [None] + ["timeout"] * 3
        threading.Thread(target=interrupt_once_it_hangs).start()
        with pytest.raises(KeyboardInterrupt):
            search.step()
        # The requests still hang. Had the step waited for them to fail, they would have been sent again.
        assert (len(search.steps), len(set(map(str, served.seen[-3:]))), served.seen[-4][0]) == (1, 3, "/v1/models")


def test_a_late_reply_goes_to_the_request_with_its_id(tmp_path):
    first, second = ({"id": number, "request": {"messages": CHAT, "seed": number}} for number in (1, 2))
    late, last = {"id": 1, "response": reply("one")}, {"id": 2, "response": reply("two")}
    for between in ([], [{"id": 1, "error": "timeout"}], [{"error": "timeout"}]):
        assert [line.output for line in logged(tmp_path, first, *between, second, late).lines] == ["one", None]
        assert [line.output for line in logged(tmp_path, first, *between, second, late, last).lines] == ["one", "two"]


def test_a_half_written_line_and_a_loggers_fields_get_notices(tmp_path):
    entry = {"messages": CHAT, "latency_ms": 12, "temperature": 0, "response": reply("one")}
    runs = logged(tmp_path, entry, entry | {"response_format": {"type": "json_object"}}, ending='\n{"messages": [{"ro')
    assert (runs.lines[0].problem, "response_format" in runs.lines[1].problem) == (None, True)
    assert ("latency_ms" in runs.lines[0].notices[0], "half written" in runs.notices[0]) == (True, True)
    assert runs.report(progress=False).counts == {"passed": 2, "failed": 0, "not checked": 1}
