"""Tests of the layout and of the contents of figures and images. None of them needs a browser."""

import html
import itertools
import math
import random
import re
import xml.etree.ElementTree as ElementTree

import pytest

import beamviz
from beamviz import Search
from beamviz.record.vocabulary import Vocabulary
from beamviz.render import style
from beamviz.render.chart import CHART_TITLE
from beamviz.render.hover import tooltips
from beamviz.render.layers import TextLayer
from beamviz.render.layout import layout
from beamviz.render.marks import tree_marks
from beamviz.render.node_index import node_index_of
from beamviz.render.prose import prose
from beamviz.render.scene import Rival, View, text_px
from beamviz.widget.view_model import ViewModel
from tests.support import tiny
from tests.support.seeds import seeds
from tests.support.tiny import on_table

WORDS = ["</s>", "a", "internationally", "語", "to", "Mmmm", "i", "the", "and so forth", "x", "yes", "no"]
KINDS = [
    {"num_beams": 1},
    {"num_beams": 3, "no_repeat_ngram_size": 2},
    {"num_beams": 4, "length_penalty": 0.0},
    {"num_beams": 11},
    {"num_beams": 6, "num_beam_groups": 3, "diversity_penalty": 1.0},
    {"num_beams": 1, "do_sample": True, "num_return_sequences": 50},
    {"strategy": "exact", "length_penalty": 0.0},
    {"strategy": "exact", "node_budget": 5},
]


def random_search(seed):
    """Return a finished search of one of the `KINDS`, sometimes forked with a force or a ban, and a random view."""
    rng = random.Random(seed)
    settings = KINDS[seed % len(KINDS)] | {"max_new_tokens": rng.randint(3, 14), "eos_token_id": 0}
    torch_seed = {"seed": seed} if "do_sample" in settings else {}
    search = Search(tiny.random_table(seed, len(WORDS)), [1], WORDS, **settings, **torch_seed).run()
    if rng.random() < 0.4:
        steering = rng.choice([{"force": [2, 4]}, {"ban": search.results[0].tokens[0]}])
        search = search.seek(0).fork(**steering).run()
    keys = [candidate.key for step in search.steps for candidate in step.candidates]
    return search, View(
        position=rng.choice([None, rng.randint(0, len(search.steps))]),
        focus=rng.choice([None, rng.randint(1, len(search.steps))]),
        selected=rng.choice([None, rng.choice(keys)]),
        opened=set(rng.sample(keys, len(keys) // 4)),
        wanted=rng.choice([None, search.why_not(rng.choices(range(1, len(WORDS)), k=3))]),
        rows=rng.choice([None, 3, 16]),
        texts=rng.choice([2, 32]),
        width=rng.choice([None, 1500]),
        overview=False,
    )


def touch(a, b):
    """Whether two boxes, as (left, top, right, bottom), touch."""
    return a[0] <= b[2] and b[0] <= a[2] and a[1] <= b[3] and b[1] <= a[3]


def assert_tidy(scene):
    """Check that no texts overlap, that no edge crosses a label, and that edges touch only if they share a parent."""
    layers = tree_marks(scene)
    words = [
        (x + 1, y - layer.size / 2, x + text_px(text, layer.size) - 1, y + layer.size / 2)
        for layer in layers
        if isinstance(layer, TextLayer)
        for _, x, y, text, *_ in layer.marks
    ]
    assert not any(touch(a, b) for a, b in itertools.combinations(words, 2))
    assert all(right <= scene.width and bottom <= scene.height for *_, right, bottom in words)
    parents = {(scene.columns[node.depth] - 3, node.y): node.parent for node in scene.nodes.values()}
    edges = [mark[1:] for layer in layers if layer.uid.startswith("edges") for mark in layer.marks]
    assert len(edges) == len(scene.nodes) - 1
    pieces = [
        (parents[line[-2], line[-1]], tuple(line[i : i + 4])) for line in edges for i in range(0, len(line) - 2, 2)
    ]
    assert all(a == b or not touch(one, other) for (a, one), (b, other) in itertools.combinations(pieces, 2))
    labels = [
        (scene.columns[n.depth], n.y - 5, scene.columns[n.depth] + n.label_px, n.y + 5) for n in scene.nodes.values()
    ]
    assert not any(touch(piece, label) for _, piece in pieces for label in labels)


@pytest.mark.parametrize("seed", seeds(40, 72))
def test_a_random_tree_is_tidy_with_its_winner_on_one_row_and_every_result_in_reach(seed):
    search, view = random_search(seed)
    assert_tidy(layout(search.record, view))
    view.position = None
    scene = layout(search.record, view)
    texts = [result.tokens for result in search.results]
    winner = max(texts, key=texts.count) if search.settings.do_sample else texts[0]
    rows = {scene.nodes[key].row for key in search.nodes.keys_along(search.record.root, winner)}
    assert rows == {0}
    while closed := {key for key, node in scene.nodes.items() if node.fold.startswith("+")} - view.opened:
        view.opened |= closed
        scene = layout(search.record, view)
    ends = [scene.nodes[search.nodes.keys_along(search.record.root, tokens)[-1]] for tokens in texts]
    assert all(node.note or node.badge for node in ends)
    assert not any(node.fold.startswith("+") for node in scene.nodes.values())


@pytest.mark.parametrize("seed", range(14))
def test_a_comparison_is_tidy_and_has_both_winners(seed):
    a, _ = random_search(seed)
    b = Search(tiny.random_table(seed, 12), [1], WORDS, eos_token_id=0, max_new_tokens=9).run()
    comparison = beamviz.compare(a, b)
    scene = layout(a.record, View(rival=Rival(b.record, comparison.labels, comparison.step)))
    assert_tidy(scene)
    notes = " ".join(node.note + node.badge for node in scene.nodes.values())
    assert {"A", "B"} == set(re.findall(r"([AB]) (?:✂ )?#1 ", notes))


def rows(drawn):
    """A Plotly figure's labels, row by row."""
    traces = (trace for trace in drawn.data if "labels" in trace.uid or "notes" in trace.uid)
    found = sorted((y, x, html.unescape(text)) for t in traces for x, y, text in zip(t.x, t.y, t.text, strict=True))
    return [" ".join(text for *_, text in row) for _, row in itertools.groupby(found, lambda label: label[0])]


def test_the_figure_of_a_search_that_can_be_checked_on_paper():
    search = on_table().run()
    assert rows(search.figure())[0] == "● a cat ■ #1 -1.13"
    drawn = search.seek(2).figure()
    assert rows(drawn) == ["● a cat 36% kept", "the dog 24% kept", "cat 21% dropped", "■ 15% dropped"]
    (targets,) = (trace for trace in drawn.data if trace.uid == "targets")
    (hover,) = (text for text in targets.hovertext if "pruned: 0.134 below the cut" in text)
    assert "sum: -0.511 - 1.050 = -1.561" in hover
    (cuts,) = (trace for trace in drawn.data if trace.uid == "chart-cuts")
    assert cuts.y[3] == pytest.approx(math.log(0.24 / 0.36), abs=1e-3)


def test_fates_differ_without_colour():
    node_styles = [style.leader_style("winner"), style.KEPT, style.DEAD, style.PRUNED, style.BANNED]
    distinct = {(each.dash, each.width, each.bold, each.opacity) for each in node_styles}
    assert len(distinct) == len(node_styles)


@pytest.mark.parametrize("position", [16, 24])
def test_a_tree_is_folded_only_as_far_as_its_rows_run_out(position):
    record = Search(tiny.random_table(5, len(WORDS)), [1], WORDS, max_new_tokens=24).run().record

    def row_count(rows):
        return 1 + max(node.row for node in layout(record, View(position, rows=rows)).nodes.values())

    needed = row_count(None)
    assert needed > 12
    assert not any(node.fold for node in layout(record, View(position, rows=needed)).nodes.values())
    assert all(rows - 2 <= row_count(rows) <= rows for rows in range(9, needed))


def test_turning_points_are_never_folded_and_outcomes_differ_without_colour():
    search = on_table(num_beams=1, do_sample=True, num_return_sequences=100, seed=0).run()
    odds = search.odds("cat", progress=False)
    assert len(odds.turning_points) > 2
    scene = layout(search.record, View(odds=odds, rows=1, texts=1))
    assert any(node.fold for node in scene.nodes.values())
    tips = tooltips(search.record, View(odds=odds), scene)
    for point in odds.turning_points:
        assert scene.nodes[point.key].badge.startswith("◆")
        assert tips[f"node:{point.key}"].endswith(f"takes the odds from {point.before:.0%} to {point.after:.0%}")
    assert_tidy(scene)
    scene = layout(search.record, View(odds=odds, rows=None))
    for result in search.results:
        assert scene.nodes[result.key].note.endswith("pass" if "cat" in result.text else "fail")
    dashes = {(layer.colour, layer.dash) for layer in tree_marks(scene) if layer.uid.startswith("edges")}
    assert dashes == {(style.GREEN, "solid"), (style.GREY, "solid"), (style.RED, "dash")}


def test_bans_forces_evictions_and_wanted_texts_are_drawn(tmp_path):
    search = on_table(bad_words_ids=[[2, 4]]).run()
    search.why_not("the dog")
    assert any(row.endswith("dog ⊘ banned · wanted: banned at step 2") for row in rows(search.figure()))
    search.seek(0).fork(force="the", ban="cat").run().to_image(tmp_path / "steered.svg")
    words = " ".join(ElementTree.parse(tmp_path / "steered.svg").getroot().itertext())
    assert "forced “·the”, banned “·cat”" in words
    searches = (
        Search(tiny.random_table(seed), [1], num_beams=2, eos_token_id=0, max_new_tokens=7).run() for seed in range(30)
    )
    search, step = next((search, step) for search in searches for step in search.steps if step.evicted)
    assert ["✕ evicted" in str(rows(search.seek(n).figure())) for n in (step.number - 1, step.number)] == [False, True]


def test_a_picture_has_the_whole_search_or_the_steps_asked_for(tmp_path):
    def drawn(**options):
        search.to_image(tmp_path / "tree.svg", **options)
        return ElementTree.parse(tmp_path / "tree.svg").getroot()

    search = Search(tiny.random_table(3, len(WORDS)), "yes no", WORDS, max_new_tokens=60).run()
    search.why_not("i i i")
    assert sum("#" in word for word in drawn().itertext()) == 4  # as phrases
    words = list(drawn(overview=False).itertext())
    assert {"“yes no”", "1", "60", CHART_TITLE} <= set(words)
    assert sum("#" in word for word in words) == 4
    assert any("wanted: fell" in word for word in words)
    part = set(drawn(steps=(20, 24), chart=False).itertext())
    assert {word for word in part if word.isdigit()} == {"20", "21", "22", "23", "24"}
    assert CHART_TITLE not in part
    small, large = (float(drawn(steps=range(1, 4), font_size=size).get("width")) for size in (8, 16))
    assert large == pytest.approx(2 * small, abs=2)
    for name, start in (("tree.PDF", b"%PDF"), ("tree.png", b"\x89PNG")):
        search.to_image(tmp_path / name, steps=(1, 5))
        assert (tmp_path / name).read_bytes().startswith(start)
    for name, options, cause in (("a.jpg", {}, "end in .svg"), ("a.svg", {"steps": (5, 61)}, "1 to 60 are on record")):
        with pytest.raises(ValueError, match=cause):
            search.to_image(tmp_path / name, **options)
        assert not (tmp_path / name).exists()


def test_labels_hide_nothing():
    pieces = [b"\n", b" a b", b"\xe2\x80\xaeevil", b"\x00", b"", b"\xf0\x9f", b"\x98\x80", b"\xc2\xa0"]
    pieces.append("\ufe0f".encode())
    vocabulary = Vocabulary(dict(enumerate(pieces)))
    shown = [vocabulary.label(token, range(token)) for token in range(len(pieces))]
    assert shown == ["↵", "·a·b", "‹U+202E›evil", "‹U+0000›", "∅", "‹F0 9F›", "😀", "‹U+00A0›", "◌\ufe0f"]


@pytest.mark.parametrize(("character", "label"), [("語", "語"), ("‹", "‹"), ("\u202e", "‹U+202E›")])
def test_a_token_that_completes_a_character_is_labelled_with_it(character, label):
    record = on_table().record
    record.vocabulary.pieces |= {100: character.encode()[:2], 101: character.encode()[2:]}
    assert node_index_of(record).label_after((101,), (100,)) == label


def test_a_picture_is_well_formed_whatever_the_tokens(tmp_path):
    words = ["<s>", "</svg>", "]]>", "&amp;", "\x01", '"><g']
    Search(tiny.table, [0], words).run().to_image(tmp_path / "tree.svg")
    assert {"␣]]>", "␣&amp;", "␣</svg>"} <= set(ElementTree.parse(tmp_path / "tree.svg").getroot().itertext())


def test_a_text_that_is_being_read_stays_through_back_and_a_cleared_answer_is_not_drawn(tmp_path):
    search = on_table().run()
    view_model = ViewModel(search)
    view_model.pick_text(search.results[1].key)
    view_model.seek(2)
    assert view_model.text_end().tokens() == search.run().results[1].tokens[:2]
    search.why_not("the cat")
    for wanted in (True, False):
        search.to_image(tmp_path / "tree.svg", wanted=wanted)
        assert ("wanted" in (tmp_path / "tree.svg").read_text("utf-8")) == wanted


def test_prose_strikes_out_only_a_ban_that_displaced_a_token():
    def read(ban):
        record = on_table(num_beams=1).fork(ban=ban).run().record
        return prose(record, node_index_of(record).by_key[record.leader(record.position)])

    assert ["<del" in read(ban) for ban in ("dog", "cat")] == [True, False]
