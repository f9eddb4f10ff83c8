import numpy as np
import pytest

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.data.splits import Units, split


def cut(units, has_test=False, strata=None, **keys):
    strata = np.zeros(units.size, np.int64) if strata is None else strata
    return split(units, strata, DataConfig(**keys), has_test=has_test, source="It")


def clients(count, rows):
    return Units(count * rows, np.arange(count * rows) % count, [f"u{n}" for n in range(count)])


@pytest.mark.parametrize("fraction", [0.01, 0.2, 0.3, 0.5, 0.75])
def test_the_share_is_the_fraction_and_more_rows_move_none(fraction):
    few, many = (cut(Units(size), test_fraction=fraction) for size in (777, 2000))
    assert abs(len(many.held_out) - 2000 * fraction) <= 2
    assert sorted([*many.train, *many.held_out]) == [*range(2000)]
    assert few.held_out.tolist() == [row for row in many.held_out if row < 777]


@pytest.mark.parametrize("period", [2, 5, 10])
def test_the_split_is_in_step_with_no_order_of_the_rows(period):
    counts = np.bincount(cut(Units(10_000)).held_out % period)
    assert counts == pytest.approx([2000 / period] * period, rel=0.2)


@pytest.mark.parametrize(("rows", "unit"), [(1, "rows"), (3, "rows"), (3, "clients")])
def test_many_small_clients_give_the_fraction_too(rows, unit):
    held = cut(clients(4000, rows), split=unit).held_out
    assert len(held) / (4000 * rows) == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize("units", [Units(1000), clients(10, 100)])
def test_validation_rows_come_from_the_training_rows(units):
    plain, tuned = cut(units), cut(units, validation=0.25)
    assert sorted([*tuned.train, *tuned.held_out]) == plain.train.tolist()
    assert len(tuned.held_out) == pytest.approx(200, abs=5)


def test_a_client_keeps_its_coin_however_its_id_is_spelled():
    owners = np.arange(60) % 3
    first, second = (cut(Units(60, owners, ids)) for ids in (["1", "Al", "b"], ["1.0", "AL", "b"]))
    assert first.held_out.tolist() == second.held_out.tolist()


def test_tiny_sets_are_split_or_refused():
    for fraction in (0.001, 0.2, 0.999):
        two = cut(Units(2), test_fraction=fraction)
        assert (two.train.tolist(), two.held_out.tolist()) == ([0], [1])
        assert len(cut(clients(2, 3), split="clients", test_fraction=fraction).clients) == 1
    for units, keys in ((Units(1), {}), (clients(1, 9), {"split": "clients"})):
        with pytest.raises(InputError, match="too few"):
            cut(units, **keys)
    with pytest.raises(InputError, match=r"data\.validation=0\.01 holds out 0"):
        cut(Units(10), validation=0.01)


def test_a_test_set_leaves_every_row_to_train():
    whole = cut(Units(9), has_test=True)
    assert (len(whole.train), whole.held_out, whole.caveats) == (9, None, ())
