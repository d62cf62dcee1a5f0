"""SmolLM2 on a real llama-server and a real Ollama, against the same model in transformers."""

import openai
import pytest

import beamviz
from beamviz import Search, Server
from tests.support import real_servers

pytestmark = [pytest.mark.servers, pytest.mark.hub, pytest.mark.filterwarnings("ignore::beamviz.NoticeWarning")]
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "Who are you?"}]
WITH_SYSTEM = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a fruit."}]
GREEDY = {"num_beams": 1, "max_new_tokens": 16}


@pytest.fixture(scope="module")
def llama(gguf_file):
    with real_servers.llama_server(gguf_file, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--top-k", "3") as url:
        yield url


def causes(local, served):
    return [cause.setting or cause.kind for cause in beamviz.compare(local, served).causes]


@pytest.mark.parametrize("prompt", ["The capital of France is", "Привет, как", "你好，世界 😀🌈", QUESTION])
def test_beam_search_on_llama_server_equals_generate(llama, pretrained, search_with, prompt):
    model, tokenizer = pretrained(NAME)
    settings = {"num_beams": 3, "max_new_tokens": 8, "num_return_sequences": 3}
    if isinstance(prompt, str):
        inputs = tokenizer(prompt, return_tensors="pt")
    else:
        inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
    expected = model.generate(**inputs, **settings, output_scores=True, return_dict_in_generate=True)
    search = Search(Server(llama), prompt, **settings).run()
    rows = expected.sequences[:, inputs["input_ids"].shape[1] :].tolist()
    for result, row, score in zip(search.results, rows, expected.sequences_scores, strict=True):
        assert list(result.tokens) == row[: len(result.tokens)]
        assert result.score == pytest.approx(float(score), abs=1e-3)
    assert causes(search_with(NAME, prompt, **settings), search) == []


def test_characters_of_several_tokens_survive_both_servers(llama, ollama, search_with):
    prompt, settings = "😀🌈😀🌈😀🌈😀🌈", {"num_beams": 1, "max_new_tokens": 6}
    expected = search_with(NAME, prompt, **settings).run().results[0]
    assert expected.text == "😀🌈"
    for url in (llama, ollama):
        result = Search(Server(url), prompt, **settings).run().results[0]
        assert (result.text, result.log_prob) == (expected.text, pytest.approx(expected.log_prob, abs=0.05))


def test_a_llama_server_with_a_folder_of_models(gguf_file, search_with, tmp_path):
    for name in ("one", "two"):
        (tmp_path / f"{name}.gguf").symlink_to(gguf_file)
    with real_servers.llama_server(tmp_path) as url:
        with beamviz.capture() as runs:
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
            client.chat.completions.create(model="one", messages=WITH_SYSTEM, temperature=0)
        assert runs.report(progress=False).ok
        assert causes(search_with(NAME, QUESTION, **GREEDY), Search(Server(url, "two"), QUESTION, **GREEDY)) == []


def test_four_bit_weights_are_named_first(gguf_file, search_with):
    real_servers.quantize(gguf_file, gguf_file.with_name("q4.gguf"), "Q4_0")
    with real_servers.llama_server(gguf_file.with_name("q4.gguf")) as url:
        assert causes(search_with(NAME, QUESTION, **GREEDY), Search(Server(url), QUESTION, **GREEDY)) == ["weights"]


def test_a_differing_default_is_named_first(llama, search_with):
    prompt, settings = "Once upon a time, a", GREEDY | {"do_sample": True, "seed": 0}
    assert causes(search_with(NAME, prompt, **settings), Search(Server(llama), prompt, **settings))[0] == "top_k"


def test_ollamas_missing_system_message_is_named_first(ollama, search_with):
    client = openai.OpenAI(base_url=f"{ollama}/v1", api_key="none")
    with beamviz.capture() as runs:
        reply = client.chat.completions.create(model="smol", messages=QUESTION, temperature=0, max_tokens=16)
    assert runs[0].results[0].text == reply.choices[0].message.content
    first = beamviz.compare(search_with(NAME, QUESTION, **GREEDY), runs[0]).causes[0]
    assert first.kind == "template"
    assert "You are a helpful AI assistant named SmolLM" in first.sentence


def test_ollamas_cut_prompt_is_named_first(ollama, search_with):
    long = [{"role": "user", "content": "The code word is zebra. " + "Some filler here. " * 40 + "The code word is?"}]
    settings = {"num_beams": 1, "max_new_tokens": 8}
    assert causes(search_with(NAME, long, **settings), Search(Server(ollama), long, **settings)) == ["truncated_prompt"]


def test_ollama_equals_transformers_on_the_same_prompt(ollama, search_with):
    for settings in ({"num_beams": 2, "max_new_tokens": 4}, {"num_beams": 1, "max_new_tokens": 40}):
        local = search_with(NAME, WITH_SYSTEM, **settings).run()
        served = Search(Server(ollama), WITH_SYSTEM, **settings).run()
        assert (served.results[0].text, served.results[0].finish_reason) == (
            local.results[0].text,
            local.results[0].finish_reason,
        )
    answer = served.why_not("Zeppelin")
    assert (answer.is_bound, answer.verdict in ("model_error", "undecided")) == (True, True)


def test_a_frequency_penalty_that_overrides_a_sure_model_is_noted(llama):
    chat = [{"role": "user", "content": 'Continue this JSON list of ten fruits: ["apple", "pear", "plum",'}]
    with beamviz.capture() as runs:
        client = openai.OpenAI(base_url=f"{llama}/v1", api_key="none")
        client.chat.completions.create(model="smol", messages=chat, temperature=0, frequency_penalty=2, max_tokens=40)
    assert ("rule_pressure", "frequency_penalty") in [(each.kind, each.setting) for each in runs[0].diagnose()]


def test_an_ollama_model_whose_template_is_the_bare_prompt(gguf_file):
    with real_servers.ollama(gguf_file, {"smol": "PARAMETER num_ctx 128", "bare": "TEMPLATE {{ .Prompt }}"}) as url:
        search = Search(Server(url, "bare"), [{"role": "user", "content": "Hello"}], **GREEDY)
        first = search.diagnose()[0]
    assert (first.kind, first.is_cause) == ("no_chat_template", True)


def captured(url, question="What is the capital of France?", **fields):
    """Capture one chat call, and return its runs and the texts that the client got."""
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    messages = [{"role": "user", "content": question}]
    with beamviz.capture() as runs:
        reply = client.chat.completions.create(model="smol", messages=messages, **{"temperature": 0} | fields)
    return runs, [choice.message.content for choice in reply.choices]


@pytest.mark.parametrize("stop", ["Paris", "ari", "Paris.", " is", "The"])
def test_a_stop_string_is_the_cause_wherever_in_a_token_it_begins(llama, stop):
    runs, [received] = captured(llama, stop=[stop], max_tokens=12)
    assert "Paris" not in received
    assert runs[0].notices == ()
    assert runs[0].results[0].log_prob > -1
    assert [each.setting for each in runs[0].diagnose("Paris") if each.is_cause] == ["stop_strings"]


@pytest.mark.parametrize("stop", ["Paris", "ari", "The"])
def test_an_unseeded_sample_ends_in_the_token_that_holds_its_stop_string(llama, stop):
    greedy, _ = captured(llama, stop=[stop], max_tokens=12)
    runs, _ = captured(llama, temperature=1.0, extra_body={"top_k": 1}, stop=[stop], max_tokens=12)
    assert runs[0].results[0].tokens == greedy[0].results[0].tokens
    assert (runs[0].results[0].finish_reason, runs[0].notices) == ("stop_string", ())


def test_a_stream_that_holds_text_back_keeps_its_tokens(llama):
    client = openai.OpenAI(base_url=f"{llama}/v1", api_key="none")
    request = {"prompt": "1, 2, 3,", "extra_body": {"top_k": 1}, "max_tokens": 16, "logprobs": 5, "stop": [", 6"]}
    with beamviz.capture() as runs:
        received = "".join(part.choices[0].text for part in client.completions.create(model="", stream=True, **request))
    assert runs[0].results[0].text == received == " 4, 5"


def test_a_sample_goes_on_past_the_place_where_a_stop_string_ended_another(llama):
    runs, received = captured(llama, temperature=1.0, n=4, seed=1, stop=["."], max_tokens=12, extra_body={"top_k": 40})
    assert any(one != other and one.startswith(other) for one in received for other in received)
    assert [result.text for result in runs[0].results] == received


def test_a_text_that_is_cut_off_inside_a_character_has_no_cause(llama, search_with):
    question = "请用中文介绍一下北京。"
    local = search_with(NAME, [{"role": "user", "content": question}], num_beams=1, max_new_tokens=11).run()
    assert local.results[0].text.endswith("›")
    runs, _ = captured(llama, question, max_tokens=11)
    assert runs[0].results[0].tokens == local.results[0].tokens
    assert repr(beamviz.compare(local, runs[0])).startswith("The two write the same text.\n")


def test_what_a_request_leaves_to_the_server_and_what_the_server_ignores(llama):
    runs, _ = captured(llama, temperature=openai.omit, max_tokens=2)
    assert (runs[0].settings.do_sample, runs[0].settings["do_sample"].origin) == (True, "server")
    runs, _ = captured(llama, max_tokens=12, extra_body={"repetition_penalty": 1.3})
    assert runs.report(progress=False).causes == {"idle_rule": [0]}
    runs, _ = captured(llama, max_tokens=2, extra_body={"repeat_penalty": 1.3})
    assert runs.lines[0].problem is None


def test_a_full_context_is_blamed_and_not_the_limit(gguf_file, search_with):
    question = "apple " * 215 + "What is the capital of France?"
    local = search_with(NAME, [{"role": "user", "content": question}], **GREEDY)
    with real_servers.llama_server(gguf_file, "-c", "256", "-np", "1") as url:
        for limit in (30, openai.omit):
            runs, _ = captured(url, question, max_tokens=limit)
            [cause] = runs[0].diagnose()
            assert cause.is_cause
            assert "fill the server's context of 256 tokens" in cause.sentence
            assert causes(local, runs[0]) == ["cut_off"]


def test_advice_that_an_ollama_request_cannot_follow_names_the_modelfile(gguf_file):
    lines = {"smol": 'PARAMETER stop "Paris"\nPARAMETER repeat_penalty 3'}
    with real_servers.ollama(gguf_file, lines) as url:
        runs, _ = captured(url, max_tokens=40)
        advice = " ".join(each.sentence for each in runs[0].diagnose("France is Paris") if each.is_cause)
    assert "Put PARAMETER repeat_penalty 1.0 in the model's Modelfile" in advice
    assert "Take the stop strings out of the model's Modelfile" in advice
    assert "extra_body" not in advice
