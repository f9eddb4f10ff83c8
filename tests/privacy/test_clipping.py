import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from privacy.plans import plan_for

from fl_dp.privacy.clipping import clip
from fl_dp.privacy.contributions import Dense, clip_and_sum, product
from fl_dp.privacy.mechanism import clipped_change, privatise
from fl_dp.privacy.sensitivity import Clipper


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    values=st.lists(st.floats(width=32) | st.floats(-3, 3, width=32), min_size=5, max_size=5),
    bound=st.sampled_from([1e-9, 1.0, 1e30]),
    order=st.sampled_from([1, 2]),
    scope=st.sampled_from(["global", "per_layer"]),
)
def test_whatever_goes_in_comes_out_finite_and_bounded(values, bound, order, scope):
    clipper, vector = Clipper(bound, order, scope, (3, 2)), torch.tensor(values)
    stacked = [Dense(part[None]) for part in vector.split([3, 2])]
    for clipped in (clip(clipper, vector)[0], clip_and_sum(clipper, stacked)[0]):
        for part in clipped.split([3, 2] if scope == "per_layer" else [5]):
            size = math.hypot(*part.tolist()) if order == 2 else sum(map(abs, part.tolist()))
            assert size <= bound * (1 + 1e-6)


@pytest.mark.parametrize(
    ("size", "dtype"), [(1.0, torch.float32), (1e30, torch.float32), (1e200, torch.float64)]
)
def test_a_finite_update_keeps_its_direction_however_large(size, dtype):
    clipper, vector = Clipper(1.0, 2, "global", (2,)), size * torch.tensor([3, -4], dtype=dtype)
    for clipped in (clip(clipper, vector)[0], clip_and_sum(clipper, [Dense(vector[None])])[0]):
        assert clipped.tolist() == pytest.approx([0.6, -0.8], rel=1e-5)


@pytest.mark.parametrize("value", [0.0, math.nan, math.inf])
@pytest.mark.parametrize("scope", ["global", "per_layer"])
def test_a_zero_or_non_finite_update_becomes_zero(value, scope):
    vector = torch.tensor([value, 0.0, 1.0 if value else 0.0])
    assert clip(Clipper(1.0, 2, scope, (2, 1)), vector)[0].tolist() == [0, 0, 0]


def test_a_tiny_slope_times_a_huge_input_is_still_clipped():
    slopes, inputs = torch.full((1, 1, 4), 1e-25), torch.full((1, 1, 3), 1e30)
    total, _ = clip_and_sum(Clipper(1.0, 2, "global", (12,)), [product(slopes, inputs)])
    assert total.norm() <= 1


@pytest.mark.parametrize("mechanism", ["update_gaussian", "post_training_gaussian"])
@pytest.mark.parametrize("value", [0.1, 5.0, float("nan")])
def test_the_change_before_noise_is_that_of_the_release(mechanism, value):
    plan = plan_for(tensors=(4,), mechanism=mechanism, noise_multiplier=0.0)
    start, trained = torch.full((4,), 0.2).double(), torch.full((4,), value).double()
    released = privatise(plan, start, trained, plan.stream("noise", 0, 1)).weights
    torch.testing.assert_close(clipped_change(plan, start, trained), released - start)


def test_no_row_raises_however_strict_numpy_is_set():
    rows = Dense(torch.tensor([[1e307, 1e307], [math.nan, 0], [3, 4]], dtype=torch.float64))
    with np.errstate(all="raise"):
        total, _ = clip_and_sum(Clipper(1.0, 2, "global", (2,)), [rows], np.array([0.1, 1, 1]))
    assert total.tolist() == pytest.approx([0.6 + 0.1 * 0.5**0.5, 0.8 + 0.1 * 0.5**0.5])
