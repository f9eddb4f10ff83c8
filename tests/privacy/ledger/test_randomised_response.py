import math
import re
import runpy
from collections import Counter
from pathlib import Path

import pytest

from fl_dp import RandomisedResponse
from fl_dp.base.errors import InputError

# The draws cannot be seeded, so each tolerance is over six standard deviations.


def test_the_truth_is_e_to_the_epsilon_times_as_likely_as_another_cell():
    randomise = RandomisedResponse(4, math.log(3))
    counts = Counter(randomise(2) for _ in range(40_000))
    shares = [counts[cell] / 40_000 for cell in range(4)]
    assert shares == pytest.approx([1 / 6, 1 / 6, 1 / 2, 1 / 6], abs=0.016)


def test_the_estimator_inverts_the_expected_reports():
    # Shares of 3/4, 1/4 and 0, each kept with chance 3/5 and sent to another cell with 1/5.
    expected = [0] * 5 + [1] * 3 + [2] * 2
    estimate = RandomisedResponse(3, math.log(3)).estimate(expected)
    assert estimate == pytest.approx([0.75, 0.25, 0])


def test_a_huge_epsilon_does_not_overflow():
    randomise = RandomisedResponse(3, 1e6)
    assert randomise.estimate(map(randomise, [1, 1, 2, 2])) == pytest.approx([0, 0.5, 0.5])


@pytest.mark.parametrize(
    ("categories", "epsilon"), [(1, 1), (2.5, 1), (2, 0), (2, -1), (2, math.nan), (2, math.inf)]
)
def test_bad_settings_are_refused(categories, epsilon):
    with pytest.raises(InputError, match=r"categories|epsilon"):
        RandomisedResponse(categories, epsilon)


def test_cells_out_of_range_are_refused():
    randomise = RandomisedResponse(3, 1)
    for cell in (-1, 3):
        with pytest.raises(InputError, match="from 0 to 2"):
            randomise(cell)
        with pytest.raises(InputError, match="from 0 to 2"):
            randomise.estimate([0, cell])
    with pytest.raises(InputError, match="no reports"):
        randomise.estimate([])


@pytest.mark.slow
def test_the_example_finds_the_histogram_and_averaging_gains_nothing(capsys):
    example = Path(__file__).parents[3] / "examples" / "label_histogram.py"
    runpy.run_path(str(example), run_name="__main__")
    printed = capsys.readouterr().out
    found = re.findall(r"(?m)^ +\d+ +(\S+) +(\S+)$", printed)
    rows = [(float(left), float(right)) for left, right in found]
    true, estimated = zip(*rows[:10], strict=True)
    with_ledger, fresh = zip(*rows[10:], strict=True)
    assert estimated == pytest.approx(true, abs=0.07)
    assert set(with_ledger) == {with_ledger[0]}
    assert with_ledger[0] == pytest.approx(math.e**2 / (math.e**2 + 9), abs=0.045)
    assert fresh[-1] > 0.9
    assert "ε=2 with a ledger" in printed
