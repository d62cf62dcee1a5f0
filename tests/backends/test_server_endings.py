"""How a reply ended that may have met a stop string, on a table that can be checked on paper and on a stand-in."""

import json
import math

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
        assert "eos" in {run.results[0].finish_reason for run in ended}
        for run in ended:
            assert (run.results[0].finish_reason == "eos") != (GUESSED_ENDING in run.notices)


@pytest.mark.parametrize("start", [0, 4])
def test_a_logged_text_that_met_a_stop_string_is_followed_by_a_local_model(start, tmp_path):
    whole = Search(stand_in.model(), CHAT, TOKENIZER, num_beams=1, max_new_tokens=8).run().results[0].text
    stop = whole[start : start + 2]
    request = {"model": "tiny", "messages": CHAT, "temperature": 0, "max_tokens": 200, "stop": ["世", stop]}
    reply = stand_in.StandIn("openai").reply("/v1/chat/completions", request)
    (tmp_path / "log").write_text(json.dumps({"request": request, "response": reply}))

    [run] = beamviz.read_log(tmp_path / "log", stand_in.model(), TOKENIZER)
    assert (run.results[0].text, run.results[0].finish_reason) == (whole[: start + 2], "stop_string")
    assert not any("differs" in notice for notice in run.notices)
    # The client never got the stop string, so that does not count as part of the output.
    assert [each.setting for each in run.diagnose(stop) if each.is_cause] == ["stop_strings"]
