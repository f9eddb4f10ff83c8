"""A pytest plugin that divides a parametrised test between `make test` and `make test-slow`.

`@pytest.mark.slow_except("*-local", ...)` marks as slow each case whose id matches no pattern.
`@pytest.mark.slow_except(every=5)` keeps the first case, the sixth and so on in the quick set.
`@pytest.mark.slow_except(first_with=traits)` keeps the first case that has each trait, where
`traits(**parameters)` gives a set. So a table that grows keeps its new kinds in the quick set.
"""

from fnmatch import fnmatchcase

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Sees all cases of a test, whichever of them the command line names."""
    cases = yield
    if isinstance(cases, list) and cases and (mark := cases[0].get_closest_marker("slow_except")):
        quick = _quick_cases(cases, *mark.args, **mark.kwargs)
        for case in cases:
            if case not in quick:
                case.add_marker("slow")
    return cases


def pytest_collection_modifyitems(items):
    """Puts the slow cases of divided tests last. They are short, so no core idles at the end."""
    items.sort(key=lambda item: all(map(item.get_closest_marker, ("slow", "slow_except"))))


def _quick_cases(cases, *patterns, every=None, first_with=None):
    quick, seen = set(cases[::every] if every else ()), set()
    for pattern in patterns:
        if not (matching := [case for case in cases if fnmatchcase(case.callspec.id, pattern)]):
            raise ValueError(f"No case of {cases[0].originalname} matches {pattern!r}.")
        quick.update(matching)
    for case in cases if first_with else ():
        if not (traits := first_with(**case.callspec.params)) <= seen:
            quick.add(case)
            seen |= traits
    return quick
