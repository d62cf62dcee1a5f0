import math
import time
import traceback
from collections import Counter

import pytest
import torch

import beamviz
from beamviz import Search, Server, ServerError
from beamviz.backends.server import connection
from tests.support import stand_in, tiny
from tests.support.seeds import more
from tests.support.stand_in import END, TOKENIZER, serving

pytestmark = pytest.mark.filterwarnings("ignore::beamviz.NoticeWarning")
every_kind = pytest.mark.parametrize("kind", ["llama.cpp", "ollama", "openai", "vllm"])
CHAT = [{"role": "user", "content": "你好 😀"}]
SAMPLING = {"do_sample": True, "max_new_tokens": 6}


def ids_of(prompt):
    if isinstance(prompt, str):
        return TOKENIZER.encode(prompt)
    return TOKENIZER.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)


def ranked(prompt):
    """The characters that the model may write first, likeliest first, with their log-probabilities."""
    values, tokens = stand_in.log_probs(ids_of(prompt)).topk(90)
    return [
        (TOKENIZER.decode(token), float(value)) for value, token in zip(values, tokens, strict=True) if token != END
    ]


def texts(search):
    return [result.text for result in search.run().results]


@every_kind
@pytest.mark.parametrize("prompt", ["The cat", CHAT])
@pytest.mark.parametrize("width", [1, 3])
def test_a_search_equals_generate(kind, prompt, width):
    ids = torch.tensor([ids_of(prompt)])
    settings = {"num_beams": width, "max_new_tokens": 12, "num_return_sequences": width}
    expected = stand_in.model().generate(ids, **settings, output_scores=True, return_dict_in_generate=True)
    with serving(kind) as served:
        search = Search(Server(served.url), prompt, **settings).run()
    assert texts(search) == TOKENIZER.batch_decode(expected.sequences[:, ids.shape[1] :], skip_special_tokens=True)
    if width > 1:
        assert [result.score for result in search.results] == pytest.approx(
            expected.sequences_scores.tolist(), abs=1e-4
        )


@every_kind
def test_each_prefix_is_asked_for_once_by_all_searches_of_a_server(kind):
    with serving(kind) as served:
        server = Server(served.url + "/v1/")
        search = Search(server, "The cat", num_beams=3, max_new_tokens=6).run()
        banned = search.results[0].text[2]
        search.seek(2).fork(ban=banned).run()
        search.why_not(ranked("The cat")[8][0], max_width=5, progress=False)
        Search(server, "The cat", num_beams=4, max_new_tokens=6).run()
    asked = [
        body for _, body in served.seen if body.get("options", body).get("temperature") in (0, 1) and "prompt" in body
    ]
    one_token = [body for body in asked if 1 in (body.get("n_predict"), body.get("max_tokens"), "format" in body)]
    counts = Counter(str((body["prompt"], body.get("logit_bias"))) for body in one_token)
    assert len(counts) > 20
    assert set(counts.values()) == {1}
    assert server.requests == len(served.seen)


def test_no_request_of_a_step_goes_out_before_all_are_ready(monkeypatch):
    monkeypatch.setattr(connection, "_LONGEST_WAIT", 60)
    with serving("llama.cpp") as served:
        client = connection.Connection(stand_in.client_of(served), connection.RequestCount())

        def count_then_ask(delay):
            time.sleep(delay)
            arrived = len(served.seen)
            client.ask("/tokenize", {"content": "a", "add_special": False}, dict)
            return arrived

        assert client.together(count_then_ask, [0, 0, 0.3]) == [0, 0, 0]
    assert len(served.seen) == 3


def test_a_call_that_makes_no_request_does_not_block_the_others():
    with serving("llama.cpp") as served:
        client = connection.Connection(stand_in.client_of(served), connection.RequestCount())

        def ask(text):
            return text and client.ask("/tokenize", {"content": text, "add_special": False}, bool)

        assert client.together(ask, ["", *"abcdefghijk"]) == ["", *[True] * 11]


@pytest.mark.parametrize("kind", ["llama.cpp", "ollama"])
def test_samples_are_the_servers_own_draws_under_its_defaults(kind):
    with serving(kind, temperature=0.7, top_k=3) as served:
        search = Search(Server(served.url), "The cat", **SAMPLING, seed=5, num_return_sequences=6).run()
        own = served.reply("/v1/completions", {"prompt": "The cat", "seed": 5, "max_tokens": 6})
    assert search.results[0].text == own["choices"][0]["text"]
    assert len(set(texts(search))) > 1
    assert {text[0] for text in texts(search) if text} <= {text for text, _ in ranked("The cat")[:3]}
    assert (search.settings["top_k"].value, search.settings["top_k"].origin) == (3, "server")
    first = search.results[0]
    assert search.nodes[search.record.key_of(first.tokens[:1])]["log_prob"] == pytest.approx(
        dict(ranked("The cat"))[first.text[0]]
    )


def test_a_ban_is_honoured_by_drawing_again():
    (best, _), (second, _) = ranked("The cat")[:2]
    with serving("llama.cpp") as served:
        server = Server(served.url)
        sampled = Search(server, "The cat", **SAMPLING, seed=0, top_k=2, num_return_sequences=3).fork(ban=best)
        assert {text[0] for text in texts(sampled)} == {second}
        assert texts(Search(server, "The cat", num_beams=1, max_new_tokens=1).fork(ban=best)) == [second]


@pytest.mark.parametrize("kind", ["ollama", "openai"])
@pytest.mark.parametrize("tokenizer", [None, TOKENIZER])
@pytest.mark.parametrize("width", [1, 2])
def test_a_token_outside_the_top_k_has_a_bound(kind, tokenizer, width):
    rare, true_value = ranked(CHAT)[70]
    bound = float(stand_in.log_probs(ids_of(CHAT)).topk(20).values[-1])
    with serving(kind) as served:
        search = Search(Server(served.url, tokenizer=tokenizer), CHAT, num_beams=width, max_new_tokens=1).run()
        answer = search.why_not(rare if tokenizer is None else tokenizer.encode(rare))
        forced = search.seek(0).fork(force=rare).run()
    assert (answer.verdict, answer.is_bound, answer.rank) == ("model_error", True, None)
    assert math.log(answer.probability) == pytest.approx(bound)
    assert true_value < bound
    assert "below" in str(answer)
    assert (forced.results[0].text, forced.results[0].log_prob) == (rare, pytest.approx(bound))
    assert any("upper bounds" in notice for notice in forced.notices)


def test_a_bound_never_shows_a_search_error():
    with serving("ollama") as served:
        search = Search(Server(served.url), "The cat", num_beams=1, max_new_tokens=4).run()
        verdicts = {search.why_not(text).verdict for text, _ in ranked("The cat")[25:45] if text != " "}
    assert verdicts <= {"model_error", "undecided"}


def test_llama_server_gives_the_exact_probability_of_any_token():
    true_value = float(stand_in.log_probs(ids_of("The cat"))[TOKENIZER.encode("\t")[0]])
    with serving("llama.cpp") as served:
        answer = Search(Server(served.url), "The cat", num_beams=1, max_new_tokens=1).why_not(TOKENIZER.encode("\t"))
    assert (answer.is_bound, math.log(answer.probability)) == (False, pytest.approx(true_value))


def test_a_penalty_of_the_server_is_convicted_by_a_rerun():
    with serving("ollama", repeat_penalty=9.0) as served:
        server = Server(served.url)
        plain = Search(server, CHAT, num_beams=1, max_new_tokens=12).run()
        penalized = Search(server, CHAT, repetition_penalty=9.0, max_new_tokens=12)
        answer = penalized.why_not(plain.results[0].text)
    assert any("repetition_penalty=9.0 by default" in notice for notice in plain.notices)
    assert (answer.verdict, answer.rule) == ("setting_error", "repetition_penalty")


def test_odds_count_the_servers_samples():
    best = ranked("The cat")[0][0]
    with serving("llama.cpp", top_k=2) as served:
        search = Search(
            Server(served.url), "The cat", do_sample=True, max_new_tokens=1, seed=0, num_return_sequences=40
        )
        odds = search.odds(lambda text: text == best, rollouts=0)
        assert search.why_not(ranked("The cat")[5][0]).verdict == "undecided"
        with pytest.raises(ValueError, match="budget=0"):
            search.odds(best, budget=5)
    assert 0 < odds.estimate == texts(search).count(best) / 40 < 1
    assert odds.bounds == (0, 1)


def test_attribution_equals_that_of_the_local_model():
    with serving("llama.cpp") as served:
        table = Search(Server(served.url), "The old cat", num_beams=1).attribute("xy", progress=False)
    local = Search(stand_in.model(), "The old cat", TOKENIZER, num_beams=1).attribute("xy", progress=False)
    assert table["effect"].tolist() == pytest.approx(local["effect"].tolist(), abs=1e-3)


@every_kind
def test_diagnose_and_the_audit_take_a_server(kind):
    with serving(kind) as served:
        server = Server(served.url)
        whole = Search(server, CHAT, num_beams=1, max_new_tokens=300).run().results[0]
        findings = Search(server, CHAT, num_beams=1, max_new_tokens=2).diagnose()
        audit = beamviz.audit(
            server, [(CHAT, whole.text), (CHAT, "~~")], num_beams=1, max_new_tokens=300, progress=False
        )
    assert whole.finish_reason == "eos"
    assert [(finding.kind, finding.is_cause) for finding in findings][:1] == [("cut_off", True)]
    assert audit.to_dataframe()["verdict"][0] == "found"
    assert audit.to_dataframe()["verdict"][1] in ("model_error", "undecided")


def test_diagnose_names_a_prompt_that_ollama_cut():
    with serving("ollama", context=60) as served:
        server = Server(served.url)
        long, short = (Search(server, "a b " * count, num_beams=1, max_new_tokens=3).diagnose() for count in (40, 4))
    assert (long[0].kind, long[0].is_cause) == ("truncated_prompt", True)
    assert "truncated_prompt" not in [finding.kind for finding in short]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_beams": 11}, "num_beams=11 needs the top 22"),
        ({"no_repeat_ngram_size": 2}, "no_repeat_ngram_size is not supported on Ollama"),
        ({"strategy": "exact"}, "strategy is not supported"),
        ({"num_beams": 2, "do_sample": True}, "do_sample needs num_beams=1"),
        ({"num_beams": 2, "repetition_penalty": 1.2}, "repetition_penalty needs num_beams=1"),
        ({"dtype": "float16"}, "dtype cannot be given"),
    ],
)
def test_what_a_server_cannot_do_is_refused_by_name(settings, message):
    with serving("ollama") as served, pytest.raises(ValueError, match=message):
        Search(Server(served.url), "The cat", **settings)


def test_a_server_is_refused_for_what_it_turns_out_to_lack():
    with serving("openai") as served:
        served.continues_answers = False
        assert texts(Search(Server(served.url), CHAT, num_beams=1, max_new_tokens=3))
        with pytest.raises(ValueError, match="begun answer"):
            Search(Server(served.url), CHAT, num_beams=2).run()
        with pytest.raises(ValueError, match=r"no model 'other'\. It lists: tiny"):
            Search(Server(served.url, "other"), CHAT)
        served.gives_logprobs = False
        with pytest.raises(ValueError, match="no top log-probabilities"):
            Search(Server(served.url), CHAT)


@every_kind
@pytest.mark.parametrize("fault", [429, 503, 307, more("timeout"), "dropped", "not JSON", "wrong shape"])
def test_a_failed_request_leaves_the_last_whole_step(kind, fault):
    expected = Search(stand_in.model(), "The cat", TOKENIZER, num_beams=3, max_new_tokens=5).run()
    with serving(kind) as served:
        server = Server(stand_in.client_of(served, timeout=3) if fault == "timeout" else served.url)
        search = Search(server, "The cat", num_beams=3, max_new_tokens=5)
        search.step(), search.step()
        is_retried = fault in (429, 503, "dropped")
        served.faults += [None] * 3 + [fault] * (20 if is_retried else 1)
        with pytest.raises(ServerError):
            search.run()
        assert len(search.steps) == 2
        served.faults.clear()
        assert texts(search) == texts(expected)
    assert "/elsewhere" not in [path for path, _ in served.seen]


def test_max_requests_stops_any_question_and_nothing_is_lost():
    with serving("llama.cpp") as served:
        server = Server(served.url, max_requests=12)
        search = Search(server, "The cat", num_beams=3, max_new_tokens=6)
        for question in (search.run, search.diagnose, lambda: search.why_not("a", fix=True)):
            with pytest.raises(ServerError, match="max_requests=12"):
                question()
        assert len(served.seen) == 12
        server.max_requests = 100
        search.run()
    assert set(Counter(served.prefixes).values()) == {1}
    tiny.assert_same(
        search.results, tiny.pairs(Search(stand_in.model(), "The cat", TOKENIZER, num_beams=3, max_new_tokens=6).run())
    )


def test_a_key_is_never_shown_or_saved_and_a_file_contacts_no_server(tmp_path, monkeypatch):
    key = "sk-" + "secret" * 3
    monkeypatch.setenv("OPENAI_API_KEY", "for another server")
    monkeypatch.setenv("OPENAI_ORG_ID", "for another server")
    with serving("openai", key=key) as served:
        with pytest.raises(ServerError, match="401"):
            Search(Server(served.url), CHAT)
        server = Server(served.url, api_key=key)
        search = Search(server, CHAT, num_beams=2, max_new_tokens=3).run()
        served.faults += [500] * 3
        with pytest.raises(ServerError, match="hidden") as caught:
            search.seek(0).fork(num_beams=5).run()
        asked = len(served.seen)
        search.save(tmp_path / "search.beamviz")
        search.to_html(tmp_path / "search.html")
        loaded = beamviz.load(tmp_path / "search.beamviz")
        with pytest.raises(ValueError, match="cannot be opened with a Server"):
            beamviz.load(tmp_path / "search.beamviz", server)
        assert len(served.seen) == asked
    assert loaded.seek(3).results == search.seek(3).results
    assert caught.value.__context__ is None
    shown = [repr(server), repr(search.execution), "".join(traceback.format_exception(caught.value))]
    assert not any(
        key.encode() in data for data in [*map(str.encode, shown), *(p.read_bytes() for p in tmp_path.iterdir())]
    )
    assert "for another server" not in str(served.headers)


def test_a_new_search_notices_that_another_model_is_served():
    with serving("ollama") as served:
        server = Server(served.url)
        before = Search(server, "The cat", num_beams=2, max_new_tokens=4).run()
        served.noise = 0.5
        after = Search(server, "The cat", num_beams=2, max_new_tokens=4).run()
    assert texts(after) == texts(Search(stand_in.model(0.5), "The cat", TOKENIZER, num_beams=2, max_new_tokens=4))
    assert texts(after) != texts(before)


@pytest.mark.parametrize("kind", ["llama.cpp", "ollama", "openai"])
def test_a_greedy_text_is_asked_for_once(kind):
    with serving(kind) as served:
        server = Server(served.url)
        first = Search(server, "abc", num_beams=1, max_new_tokens=5).run()
        computed = len(served.prefixes)
        assert Search(server, "abc", num_beams=1, max_new_tokens=5).run().results == first.results
        assert len(served.prefixes) == computed


def test_an_unlisted_word_of_several_tokens_is_not_taken_for_a_closed_turn():
    with serving("openai") as served:
        search = Search(Server(served.url), [{"role": "user", "content": "Hi"}], num_beams=1, max_new_tokens=6)
        assert search.fork(force="世界éé").run().results[0].text.startswith("世界éé")


@pytest.mark.parametrize("credentials", ["user@", "user:secret@", ":secret@"])
def test_a_url_with_credentials_is_refused_without_showing_them(credentials):
    with serving("openai") as served, pytest.raises(ValueError, match="no user name, password") as refusal:
        Server(served.url.replace("//", f"//{credentials}"))
    assert "secret" not in str(refusal.value)
