"""The norms from Gram matrices bound what is summed, whatever the factors hold."""

import pytest
import torch

from fl_dp.privacy.contributions import SequenceGhost, Use, clip_and_sum
from fl_dp.privacy.sensitivity import Clipper

ROWS, COLUMNS, EXAMPLES = 11, 7, 4
CLIPPER = Clipper(1.0, 2, "global", (ROWS * COLUMNS,))


def uses(dtype, seed=0):
    """A lookup and two products of one matrix, as a tied embedding has."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(EXAMPLES, *shape, generator=generator, dtype=dtype)

    lookup = Use(torch.randint(3, (EXAMPLES, 5), generator=generator), normal(5, COLUMNS))
    first, second = (Use(normal(n, ROWS), normal(n, COLUMNS)) for n in (2, 6))
    return [first, lookup, second]


def formed(all_uses):
    def left(use):
        return use.left if use.left.is_floating_point() else torch.eye(ROWS)[use.left]

    return sum(left(use).double().mT @ use.right.double() for use in all_uses)


@pytest.mark.parametrize(("dtype", "slack"), [(torch.float32, 1e-5), (torch.float64, 1e-12)])
def test_the_norms_are_tight_upper_bounds(dtype, slack):
    for seed in range(20):
        ghost, true = SequenceGhost(uses(dtype, seed), ROWS), formed(uses(dtype, seed))
        ratios = ghost.norms(2) / true.flatten(1).norm(dim=1).numpy()
        assert ((ratios >= 1) & (ratios <= 1 + slack)).all()
        assert torch.allclose(ghost.dense().double(), true, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("gap", [0, 1e-7, 1e-4, 1e-2, 1])
@pytest.mark.parametrize(
    ("left", "right"),
    [(1e4, 1e4), (1e30, 1e-25), (1e-42, 1e37), (1e37, 1e37), (1e-165, 1e160), (torch.nan, 1)],
)
def test_one_example_moves_the_sum_by_at_most_the_bound(left, right, gap, dtype):
    others = SequenceGhost([Use(*(part[1:] for part in use)) for use in uses(dtype)], ROWS)
    hostile = uses(dtype)
    first, lookup, second = hostile
    # Its two large products cancel, but for the gap.
    first.left[0, 1], first.right[0, 1] = -first.left[0, 0] * (1 + gap), first.right[0, 0]
    first.left[0], first.right[0] = first.left[0].double() * left, first.right[0].double() * right
    lookup.right[0], second.right[0] = 0, 0
    moved = clip_and_sum(CLIPPER, [SequenceGhost(hostile, ROWS)])[0]
    assert (moved - clip_and_sum(CLIPPER, [others])[0]).norm() <= 1 + 1e-5
