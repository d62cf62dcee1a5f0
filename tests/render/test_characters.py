"""A character that spans several tokens is one unit in the tree, the text view and the lists."""

import html
import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from wcwidth import iter_graphemes

from beamviz import compare
from beamviz.render import style
from beamviz.render.hover import tooltips
from beamviz.render.layout import layout
from beamviz.render.listing import tokens_html
from beamviz.render.marks import tree_marks
from beamviz.render.node_index import node_index_of
from beamviz.render.prose import prose
from beamviz.render.ranking import alternatives, next_token_ranking, step_ranking
from beamviz.render.scene import View
from beamviz.render.sentences.steps import step_sentence
from beamviz.text.words import clip, visible
from tests.support.tiny import writing

FAMILY, SCOTLAND = "👨‍👩‍👧", "🏴\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f"
SCRIPTS = {
    "Chinese": ["你好", "，", "世界", "𠮷"],
    "Thai": ["สวัสดี", "น้ำ", "ที่"],
    "Arabic": ["مَرْحَبًا", "،", "می\u200cخواهم"],
    "combining marks": ["cafe\u0301", "Vie\u0323\u0302t", "क्षि", "x"],
    "joined emoji": ["😀", "❤️", FAMILY, "👍🏽", "🇫🇷", "🇩🇪", "1️⃣", "🏳️‍🌈", SCOTLAND],
}


@st.composite
def split_texts(draw, words):
    """A text, its bytes cut at any places, and rivals for some of the pieces."""
    text = "".join(draw(st.lists(st.sampled_from(words), min_size=1, max_size=3)))
    data = text.encode()
    cuts = [index for index in range(1, len(data)) if draw(st.booleans())]
    pieces = [data[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(data)])]
    others = st.sampled_from([b"\x9c", b"\xe4\xb8", "\u0301".encode(), b"z", *pieces])
    return text, pieces, draw(st.dictionaries(st.integers(0, len(pieces) - 1), others, max_size=4))


def assert_spells(parts, text):
    """Check that the parts add up to the text, and that none of them ends within a character."""
    assert "".join(parts) == text
    ends = set(itertools.accumulate(map(len, iter_graphemes(text))))
    assert set(itertools.accumulate(map(len, parts))) <= ends


def end_of(search):
    return node_index_of(search.record).by_key[search.results[0].key]


def winner_row(scene):
    """The labels of the top row, without the sign for "no space before" and with joiners written as themselves."""
    marks = [mark for layer in tree_marks(scene) if layer.uid.startswith("labels") for mark in layer.marks]
    return [unnamed(mark[3]).lstrip("…") for mark in sorted(marks, key=lambda mark: mark[1]) if mark[2] == 14][1:]


def unnamed(text):
    """A non-joiner at the end of a label has nothing to keep apart there, and is shown by its name."""
    return text.replace("‹U+200C›", "\u200c")


@pytest.mark.parametrize("script", SCRIPTS)
@settings(max_examples=25)
@given(data=st.data())
def test_the_winners_row_and_its_prose_spell_its_text_in_whole_characters(script, data):
    text, pieces, rivals = data.draw(split_texts(SCRIPTS[script]))
    search = writing(pieces, rivals, num_beams=data.draw(st.sampled_from([1, 3])), min_new_tokens=len(pieces))
    focus = data.draw(st.sampled_from([None, *range(1, len(pieces) + 1)]))
    assert_spells(winner_row(layout(search.record, View(focus=focus))), text)
    spans = re.findall(r">([^<]*)</span>", prose(search.record, end_of(search)))
    assert_spells([unnamed(html.unescape(span)) for span in spans], text)
    for skip in range(len(pieces)):
        assert not re.search("‹[0-9A-F]{2}[ ›]", tokens_html(search.record, search.results[0].tokens, skip))


def world():
    """The model writes 界 in two tokens. Its rivals are “x” for the first, and the last byte of 畜 for the second."""
    return writing([b"\xe7\x95", b"\x8c"], {0: b"x", 1: b"\x9c"})


def test_a_character_has_its_joint_probability_and_lists_its_tokens():
    search = world()
    scene = layout(search.record)
    (bar,) = (mark for layer in tree_marks(scene) if layer.uid.startswith("bars") for mark in layer.marks)
    assert bar[3] - bar[1] == round(0.36 * style.BAR_PX)
    lines = tooltips(search.record, View(), scene)[f"node:{search.results[0].key}"].splitlines()
    assert lines[:2] == ["界", "2 tokens, joint probability 0.36"]
    assert [line.split(", log")[0] for line in lines[2:4]] == [
        "‹E7 95›: id 2, probability 0.6",
        "‹8C›: id 3, probability 0.6",
    ]


def test_rivals_are_characters_with_joint_probabilities():
    search = world()
    record, end = search.record, end_of(search)
    rows = alternatives(record, end).rows
    assert [(row.token, *row.cells) for row in rows] == [
        ("界", "36%"),
        ("x", "30%"),
        ("畜", "18%"),
        ("</s>", "10%"),
        ("◌</s>", "6.0%"),
    ]
    assert [row.target for row in rows[:3]] == ["", f"from:{record.root}:4", f"from:{end.parent.key}:5"]
    assert alternatives(record, end.parent).rows[0].note == "a character that starts with E7 95"
    following = next_token_ranking(record, "", end.parent.key, record.next_tokens(end.parent.key))
    assert [row.token for row in following.rows[:2]] == ["界", "畜"]
    assert step_ranking(record, node_index_of(record), 2).rows[0][2:4] == ("", "界")


def test_a_branch_that_leaves_a_character_unextended_still_spells_it():
    search = writing(["❤".encode(), "\ufe0f".encode(), b"!"], {1: b"?"}, num_beams=2, min_new_tokens=3)
    assert sorted(node.label for node in layout(search.record).nodes.values() if node.depth == 2) == ["❤?", "❤️"]


def test_a_wanted_text_that_the_search_never_reached_is_drawn_in_characters():
    search = writing([b"x", b"y"], {0: b"\xe7\x95", 1: b"\x8c"})
    scene = layout(search.record, View(wanted=search.why_not([4, 5])))
    assert [node.label for node in scene.nodes.values() if node.highlight and node.length] == ["界"]


def here():
    """The model writes 在 in three tokens. With the rival of the second it would write 周, and with the third's 地."""
    return writing([b"\xe5", b"\x9c", b"\xa8", b"!"], {1: b"\x91", 2: b"\xb0"})


def test_the_sentence_about_a_step_shows_no_lone_byte():
    record = here().record
    assert " “◌” is dropped" in step_sentence(record, 2)
    assert " “地” is dropped" in step_sentence(record, 3)


def test_why_not_names_a_byte_by_the_character_that_it_goes_on_to():
    answer = str(here().why_not([2, 6, 4]))
    assert "At step 2 the model gave the start of “周” 30% and chose the start of “在” (60%)." in answer


@pytest.mark.parametrize(
    ("forced", "words"),
    [([2, 3, 7], "“在” in A and “地” in B"), ([2, 6, 4], "the start of “在” in A and the start of “周” in B")],
)
def test_a_flip_within_a_character_names_both_characters(forced, words):
    search = here()
    other = search.seek(0).fork(prompt=[1]).fork(force=forced)
    assert words in str(compare(search, other))


def test_joiners_are_hidden_only_where_they_shape_a_character():
    assert visible(f"{FAMILY} {SCOTLAND}") == f"{FAMILY} {SCOTLAND}"
    assert visible("pay\u200dpal é\u200dé 😀\u200d") == "pay‹U+200D›pal é‹U+200D›é 😀‹U+200D›"
    assert visible("😀\U000e0067") == "😀‹U+E0067›"
    assert clip(FAMILY * 4, 6) == FAMILY * 2 + "…"
