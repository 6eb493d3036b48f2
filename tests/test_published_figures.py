import pytest

from benchmarks.publish import PAGES, with_tables


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_tables_are_those_of_the_recorded_runs(page):
    text = page.read_text("utf-8")
    assert "<!-- table:" in text
    assert with_tables(text) == text, "run python -m benchmarks.publish"
