import re
from pathlib import Path

import pytest
from base.name_tests import lines_in, misplaced

import fl_dp

PACKAGE = Path(fl_dp.__file__).parent


def test_only_privacy_tests_the_name_of_a_mechanism_or_trust_model():
    assert misplaced(PACKAGE) == []


@pytest.mark.parametrize(
    "source",
    [
        'config.dp.mechanism == "none"',
        'name != "dp_sgd"',
        'kind in ("local", "central")',
        'settings.get("dp.mechanism") == "none"',
        'dp.mechanism.startswith("post_training")',
        'plan.unit == "example"',
        'plan.mechanism.clips == "weights"',
        "plan.laplace",
        "is_laplace(dp)",
        "isinstance(plan.distribution, noise.Laplace)",
        "type(plan.trust) is Central",
        'check_allowed("dp", "dp_sgd", policy.mechanisms)',
        'match name:\n case "central": pass',
    ],
)
def test_each_way_to_test_a_name_is_found(source):
    assert lines_in(source) == [1]


@pytest.mark.parametrize(
    "source", ["plan.trust.needs_secure_sum", "stream.laplace(3)", 'features["name"] == "none"']
)
def test_asking_an_object_is_not_a_name_test(source):
    assert lines_in(source) == []


def test_only_the_strategy_and_its_round_write_the_spending_log():
    writes = re.compile(r"\.record_(releases|aggregate)\(|\blog\.\w+(\[.*\])? [-+]?= ")
    writers = {path.name for path in PACKAGE.rglob("*.py") if writes.search(path.read_text())}
    assert writers == {"round.py", "strategy.py"}
