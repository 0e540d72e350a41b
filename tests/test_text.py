"""Alignment of tables in a terminal."""

import pytest

from properly.text import format_table


@pytest.mark.parametrize(("name", "width"), [("東京", 4), ("e\u0301", 1), ("\u0e01\u0e31", 1)])
def test_columns_are_aligned_by_display_width(name, width):
    lines = format_table({"location": [name], "n": [1]}).splitlines()
    assert lines == ["location  n", "--------  -", name + " " * (10 - width) + "1"]
