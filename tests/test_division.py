"""Each case is in the quick set or in the slow one, and a stale pattern is an error."""

import pytest

TABLE = """
import pytest

@pytest.mark.slow_except({})
@pytest.mark.parametrize("number", [1, 2, 3])
@pytest.mark.parametrize("letter", "ab")
def test_table(letter, number): ...
"""
CASES = {f"{letter}-{number}" for letter in "ab" for number in (1, 2, 3)}


@pytest.fixture
def collected(pytester):
    pytester.makeini("[pytest]\nmarkers =\n  slow\n  slow_except")

    def collect(arguments, *options):
        pytester.makepyfile(test_table=TABLE.format(arguments))
        _, record = pytester.inline_genitems("-p", "division", *options)
        items = record.getcall("pytest_collection_finish").session.items
        return [item.callspec.id for item in items], record.getfailedcollections()

    return collect


@pytest.mark.parametrize(
    ("arguments", "quick"),
    [
        ("'a-1', '*-3'", {"a-1", "a-3", "b-3"}),
        ("every=4", {"a-1", "b-2"}),
        ("first_with=lambda letter, number: {letter, number}", {"a-1", "a-2", "a-3", "b-1"}),
    ],
    ids=["patterns", "every", "traits"],
)
def test_the_two_sets_share_out_the_cases_and_the_slow_come_last(collected, arguments, quick):
    assert set(collected(arguments, "-m", "not slow")[0]) == quick
    assert set(collected(arguments, "-m", "slow")[0]) == CASES - quick
    assert set(collected(arguments)[0][: len(quick)]) == quick


def test_a_pattern_that_matches_nothing_is_an_error(collected):
    _, (failure,) = collected("'c-*'")
    assert "No case of test_table matches 'c-*'" in failure.longreprtext
