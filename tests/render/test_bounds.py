"""A token that a server does not list has only an upper bound, which is never shown as its probability."""

import pytest

import beamviz
from beamviz.render.hover import tooltip
from beamviz.render.node_index import node_index_of
from beamviz.render.ranking import alternatives
from beamviz.text.numbers import probability
from tests.support import stand_in

pytestmark = pytest.mark.filterwarnings("ignore::beamviz.NoticeWarning")


def winner_path(record):
    return node_index_of(record).by_key[record.key_of(record.winner)].last(len(record.winner))


def tips(record):
    return [tooltip(record, node_index_of(record), each, len(record.steps)) for each in winner_path(record)]


@pytest.mark.parametrize("width", [1, 2])
def test_a_forced_token_outside_the_top_k_is_shown_as_a_bound(width, tmp_path):
    values, tokens = stand_in.log_probs(stand_in.TOKENIZER.encode("The cat")).topk(70)
    with stand_in.serving("ollama") as served:
        server = beamviz.Server(served.url, tokenizer=stand_in.TOKENIZER)
        search = beamviz.Search(server, "The cat", num_beams=width, max_new_tokens=2)
        forced = search.fork(force=[int(tokens[-1])]).run()
        longer = forced.seek(1).fork(max_new_tokens=3).run()
        listed = search.fork(force=[int(tokens[19])]).run()  # its exact value is the other token's bound
        longer.save(tmp_path / "longer.beamviz")

    for each in (forced, longer, beamviz.load(tmp_path / "longer.beamviz")):
        first, second, *_ = tips(each.record)
        assert f"probability below {probability(float(values[19]))}" in first
        assert "sum: at most" in first
        assert "sum: at most" in second
        assert "probability below" not in second
        rows = alternatives(each.record, winner_path(each.record)[0]).rows
        (bounded,) = (row for row in rows if "not listed by the server" in row.note)
        assert (bounded.kind, bounded.cells[0][0]) == ("taken", "<")
    assert not any("at most" in tip or "probability below" in tip for tip in tips(listed.record))
