"""What the figure holds, whichever browser draws it."""

import html
import itertools
import xml.etree.ElementTree as ElementTree

import pytest

from beamviz import Search
from beamviz.figures import figure, style
from beamviz.figures.svg import to_svg
from beamviz.record.vocabulary import Vocabulary
from tests import tiny
from tests.tiny import on_table


def labels(drawn):
    """(column, row) -> label."""
    traces = (trace for trace in drawn.data if trace.uid.startswith("labels"))
    return {(round(x), y): html.unescape(text) for t in traces for x, y, text in zip(t.x, t.y, t.text, strict=True)}


def test_the_paper_table():
    drawn = on_table().run().figure()
    assert [label for (column, _), label in sorted(labels(drawn).items()) if column == 2] == [
        "·dog",
        "·cat",
        "·</s>",
        "·cat",
    ]
    (targets,) = (trace for trace in drawn.data if trace.uid == "targets")
    hover = dict(zip(zip(targets.x, targets.y, strict=True), targets.hovertext, strict=True))[2, 1]
    assert "sum: -0.511 - 1.050 = -1.561" in hover
    assert "rank 3, pruned: 0.134 below the cut" in hover
    (cuts,) = (trace for trace in drawn.data if trace.uid == "cuts")
    assert cuts.y[3] == pytest.approx(-1.4271)


def test_positions_are_stable_and_edges_never_cross():
    search, places = Search(tiny.random_table(1, vocab=9), [1], eos_token_id=0, max_new_tokens=14), {}
    while not search.done:
        search.step()
        drawn = search.figure()
        assert all(places.setdefault(place, label) == label for place, label in labels(drawn).items())
        edges = [
            (t.x[i], t.y[i], t.y[i + 3]) for t in drawn.data if t.uid.startswith("edge") for i in range(0, len(t.x), 5)
        ]
        assert not any(a[0] == b[0] and (a[1] - b[1]) * (a[2] - b[2]) < 0 for a, b in itertools.combinations(edges, 2))


def test_the_window_is_small_and_reaches_everything():
    search = Search(tiny.random_table(1, vocab=70), [1], num_beams=32, max_new_tokens=20).run()
    windows = [labels(search.figure(first_step=step, first_row=row)) for step in (0, 7, 14) for row in range(0, 64, 16)]
    assert max(map(len, windows)) <= 200
    assert len(set().union(*windows)) == 1 + 20 * 64
    assert max(labels(search.figure()))[0] == 20


def test_fates_differ_without_colour():
    assert len({(look.dash, look.glyph) for look in style.LOOKS.values()}) == len(style.LOOKS)


def test_bans_evictions_and_wanted_texts_are_drawn():
    search = on_table(bad_words_ids=[[2, 4]]).run()
    search.why_not("a dog the")
    assert {"struck", "wanted", "wanted-sums", "fell"} <= {trace.uid for trace in search.figure().data}
    searches = (
        Search(tiny.random_table(seed), [1], num_beams=2, eos_token_id=0, max_new_tokens=7).run() for seed in range(30)
    )
    search, step = next((search, step) for search in searches for step in search.steps if step.evicted)
    assert ["later evicted" in str(search.seek(n).figure().to_dict()) for n in (step.number - 1, step.number)] == [
        False,
        True,
    ]


def test_labels_hide_nothing():
    pieces = [b"\n", b" a b", b"\xe2\x80\xaeevil", b"\x00", b"", b"\xf0\x9f", b"\x98\x80", b"\xc2\xa0"]
    vocabulary = Vocabulary(dict(enumerate(pieces)))
    shown = [vocabulary.label(token, range(token)) for token in range(len(pieces))]
    assert shown == ["↵", "·a·b", "‹U+202E›evil", "‹U+0000›", "∅", "‹F0 9F›", "😀", "‹U+00A0›"]


def test_the_still_picture_is_well_formed_whatever_the_tokens():
    words = ["<s>", "</svg>", "]]>", "&amp;", "\x01", '"><g']
    search = Search(tiny.table, [0], words).run().seek(3)
    picture = ElementTree.fromstring(to_svg(figure.build(search._record, figure.View())[0]))
    assert {"·]]>", "·&amp;", "·</svg>"} <= set(picture.itertext())
