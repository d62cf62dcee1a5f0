"""What counts as the expected output."""

import pytest

from beamviz.analysis.expected import read_expected, read_expected_rows


@pytest.mark.parametrize(
    ("expected", "output"),
    [
        ("4", "2 + 2 = 4."),
        ("4", "4.0"),
        ("4", "3,4,5"),
        ("4", "答案是4个"),
        ("3.14", "Pi is 3.14, roughly"),
        ("room 4", "In room 4b"),
        ("apple", "apples"),
        ("f(x)[0]", "y = f(x)[0]"),
    ],
)
def test_a_text_is_found_anywhere(expected, output):
    assert read_expected(expected)(output)


@pytest.mark.parametrize(
    ("expected", "output"),
    [("4", "14"), ("4", "42"), ("4", "0.4"), ("4", "4.05"), ("3.14", "3.1415"), ("room 4", "room 41"), ("a.c", "abc")],
)
def test_a_part_of_another_number_is_not_the_text(expected, output):
    assert not read_expected(expected)(output)


@pytest.mark.parametrize("expected", [{"France?": "Paris", "Peru?": "Lima"}, {"Paris", "Lima"}])
def test_a_dict_or_a_set_is_not_taken_for_a_list_of_rows(expected):
    with pytest.raises(TypeError, match="expected must be"):
        read_expected_rows(expected, 2)
