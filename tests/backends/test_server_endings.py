"""How a reply ended that may have met a stop string, on a table that can be checked on paper and on a stand-in."""

import json
import math
import re

import pytest

import beamviz
from beamviz import Search, Server
from beamviz.backends.server.endings import GUESSED_ENDING, likeliest_endings
from beamviz.record.vocabulary import Vocabulary
from tests.support import stand_in
from tests.support.stand_in import TOKENIZER, client_of, serving

pytestmark = pytest.mark.filterwarnings("ignore::beamviz.NoticeWarning")
CHAT = [{"role": "user", "content": "Hi"}]
PIECES = ["<end>", "It", " is", " ", " P", " Paris", ".", "\n", "Q", "A"]
#: The probabilities of the tokens that are listed after each token.
NEXT = {
    None: {"It": 0.9, "\n": 0.01, "<end>": 0.02},
    "It": {" is": 0.9},
    " is": {" Paris": 0.9, " P": 0.001, " ": 0.001},
    " Paris": {".": 0.9, "<end>": 0.01},
    ".": {"\n": 0.6, "<end>": 0.3},
    "\n": {"A": 0.9, "Q": 0.01},
}


@pytest.mark.parametrize(
    ("text", "told", "stops", "expected"),
    [
        ("It| is| ", 0, ["Paris"], ["It| is| Paris"]),
        ("It| is| P", 0, ["x", "ari"], ["It| is| Paris"]),
        ("It| is| ", 0, ["Paris."], ["It| is| Paris|."]),
        ("It| is| ", 3, ["Paris"], []),  # the server itself reported the lone space
        ("", 0, ["It"], ["It"]),  # 0.9 against 0.02
        ("", 0, ["\n"], ["<end>", "\n"]),
        ("It| is| Paris", 0, ["."], ["It| is| Paris|."]),
        ("It| is| Paris|.", 0, ["\nA"], ["It| is| Paris|.|\n|A", "It| is| Paris|.|<end>"]),  # 0.54 against 0.3
        ("It| is| Paris|.", 0, ["\nQ"], ["It| is| Paris|.|<end>"]),  # 0.3 against 0.006, although "\n" comes first
    ],
)
def test_the_likeliest_endings_of_a_table(text, told, stops, expected):
    def top_after(tokens):
        listed = NEXT.get(PIECES[tokens[-1]] if tokens else None, {})
        return {PIECES.index(piece): math.log(chance) for piece, chance in listed.items()}

    vocabulary = Vocabulary({token: piece.encode() for token, piece in enumerate(PIECES)})
    tokens = tuple(PIECES.index(piece) for piece in text.split("|") if piece)
    endings = likeliest_endings(tokens, told, stops, [0], vocabulary, top_after)
    assert ["|".join(PIECES[token] for token in ending) for ending in endings] == expected


@pytest.mark.parametrize("kind", ["llama.cpp", "ollama"])
def test_a_sample_that_ends_by_itself_is_not_put_down_to_a_stop_string(kind):
    with serving(kind) as served:
        options = {"num_beams": 1, "do_sample": True, "seed": 0, "num_return_sequences": 6, "max_new_tokens": 24}
        search = Search(Server(served.url), CHAT, stop_strings=["世"], **options).run()
        assert {result.finish_reason for result in search.results} - {"length"} == {"eos"}

        with beamviz.capture() as runs:
            for _ in range(6):
                client_of(served).chat.completions.create(model="tiny", messages=CHAT, stop=["世"], max_tokens=24)
        ended = [run for run in runs if run.results[0].finish_reason != "length"]
        assert {run.results[0].finish_reason for run in ended} == {"eos"}


@pytest.mark.parametrize("start", [0, 4])
def test_a_logged_text_that_met_a_stop_string_is_followed_by_a_local_model(start, tmp_path):
    whole = Search(stand_in.model(), CHAT, TOKENIZER, num_beams=1, max_new_tokens=8).run().results[0].text
    stop = whole[start : start + 2]
    request = {"model": "tiny", "messages": CHAT, "temperature": 0, "max_tokens": 200, "stop": ["世", stop]}
    reply = stand_in.StandIn("openai").reply("/v1/chat/completions", request)
    (tmp_path / "log").write_text(json.dumps({"request": request, "response": reply}))

    [run] = beamviz.read_log(tmp_path / "log", stand_in.model(), TOKENIZER)
    [result] = run.results
    assert (result.text, result.finish_reason) == (reply["choices"][0]["message"]["content"], "stop_string")
    assert TOKENIZER.decode(result.tokens) == whole[: start + 2]
    assert not any("differs" in notice for notice in run.notices)
    # The client never got the stop string, so that does not count as part of the output.
    assert [each.setting for each in run.diagnose(stop) if each.is_cause] == ["stop_strings"]


@pytest.mark.parametrize("kind", ["llama.cpp", "ollama", "openai"])
def test_a_text_can_go_on_from_where_a_stop_string_ended_the_reply(kind):
    first = Search(stand_in.model(), CHAT, TOKENIZER, num_beams=1, max_new_tokens=4).run().results[0]
    ids = TOKENIZER.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    runner_up = stand_in.log_probs([*ids, *first.tokens[:3]]).topk(2).indices[1]
    with serving(kind) as served:
        with beamviz.capture(max_requests=100) as runs:
            request = {"model": "tiny", "messages": CHAT, "temperature": 0, "max_tokens": 8, "stop": [first.text[3]]}
            reply = client_of(served).chat.completions.create(**request)
        assert runs[0].results[0].text == reply.choices[0].message.content == first.text[:3]
        answer = runs[0].why_not(first.text[:3] + TOKENIZER.decode([runner_up]))
        assert (answer.outcome, answer.step) == ("pruned", 4)
        [result] = runs[0].results
        verdicts = [runs[0].why_not(each).verdict for each in (result.text, result.tokens, first.text)]
        assert verdicts == ["found", "found", "unreachable"]


def test_odds_judge_the_texts_that_the_client_got():
    with serving("llama.cpp") as served:
        with beamviz.capture() as runs:
            request = {"model": "tiny", "messages": CHAT, "n": 8, "seed": 0, "max_tokens": 12, "stop": list("aeiou")}
            texts = [each.message.content for each in client_of(served).chat.completions.create(**request).choices]
        assert sorted(result.text for result in runs[0].results) == sorted(texts)
        assert "stop_string" in {result.finish_reason for result in runs[0].results}
        assert runs[0].odds(re.compile("[aeiou]"), progress=False).estimate == 0


def test_an_ending_that_nothing_shows_is_called_a_guess(tmp_path):
    request = {"model": "tiny", "messages": CHAT, "temperature": 0, "logprobs": True, "stop": list("aeiou")}
    reply = stand_in.StandIn("openai").reply("/v1/chat/completions", request)
    (tmp_path / "log").write_text(json.dumps({"request": request, "response": reply}))
    [run] = beamviz.read_log(tmp_path / "log")
    assert run.results[0].text == reply["choices"][0]["message"]["content"]
    assert GUESSED_ENDING in run.notices
