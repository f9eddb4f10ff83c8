"""The quicker matrix products give what float64 gives, and keep their rows apart."""

import pytest
import torch

from fl_dp.privacy.products import linear, repeated_linear, summed_outer_products

WIDTHS = [(3, 5), (64, 64), (200, 33), (33, 200), (1, 4096), (4096, 1)]


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_close(found, wanted):
    assert found.shape == wanted.shape and (found - wanted).norm() <= 1e-5 * wanted.norm()


@pytest.mark.parametrize("rows", [0, 1, 31, 32, 77])
@pytest.mark.parametrize(("inputs", "outputs"), WIDTHS)
def test_products_are_right_for_any_number_of_rows(rows, inputs, outputs):
    left, right = drawn(rows, inputs), drawn(rows, 2 * outputs)[:, ::2]
    assert_close(summed_outer_products(left, right), left.double().T @ right.double())
    bias = drawn(2 * outputs)[::2]
    for weight in (
        drawn(outputs, inputs),
        drawn(inputs, outputs).T,
        drawn(outputs, 2 * inputs)[:, ::2],
        drawn(outputs, inputs + 3)[:, 3:],
        drawn(inputs, outputs + 3)[:, 3:].T,
        drawn(1, inputs).expand(outputs, -1),
        drawn(outputs, 1).expand(-1, inputs),
    ):
        wanted = left.double() @ weight.double().T
        assert_close(linear(left, weight, bias), wanted + bias)
        if rows:
            assert_close(repeated_linear(weight)(left[None])[0], wanted)


@pytest.mark.parametrize("view", [lambda t: t[:, ::2], lambda t: t[0].unfold(0, 94, 2)[:40]])
def test_a_sum_takes_rows_with_odd_gaps_or_overlaps(view):
    left, right = drawn(40, 64), view(drawn(40, 187))
    assert_close(summed_outer_products(left, right), left.double().T @ right.double())


@pytest.mark.parametrize(("inputs", "outputs"), WIDTHS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e38])
def test_a_row_changes_no_bit_of_another(inputs, outputs, value):
    rows, weight = drawn(37, inputs), drawn(outputs, inputs)
    before, rows[20] = linear(rows, weight), value
    others = torch.arange(37) != 20
    assert linear(rows, weight)[others].equal(before[others])
