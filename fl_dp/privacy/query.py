"""A query: a bounded vector from each client, of which the server learns the noised sum.

It is released and summed as a model's update is, under the plan that `PrivacyPlan.for_query` gives.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from fl_dp.base.config.schema import Section
from fl_dp.privacy.combinations import GREATEST_SCALE, LEAST_BOUND

if TYPE_CHECKING:
    from torch import Tensor

MOST_QUERY_VALUES = 2**20


def _class_counts(inputs: Tensor, targets: Tensor, size: int) -> Tensor:
    # A plan names its statistics, and is made without torch.
    import torch

    return targets.reshape(-1, 1) == torch.arange(size, device=targets.device)


def _input_sums(inputs: Tensor, targets: Tensor, size: int) -> Tensor:
    return inputs.reshape(len(inputs), -1)


# Each gives a row of `size` values for each example. A row must follow from its own example alone,
# and no value may make the function raise. A node runs no statistic but these.
STATISTICS: dict[str, Callable[[Tensor, Tensor, int], Tensor]] = {
    "class_counts": _class_counts,
    "input_sums": _input_sums,
}


@dataclass(frozen=True)
class Query(Section):
    """The sum of a statistic over all clients' examples, with Gaussian noise.

    Attributes:
        statistic: A key of `STATISTICS`.
        size: The number of values in the sum.
        bound: The L2 norm to which one unit's contribution is clipped: one example's row under
            `dp_sgd`, and otherwise the sum of a client's rows.
        noise: The noise multiplier, in units of `bound`. The run's trust model says who adds it.
    """

    statistic: str
    size: Annotated[int, Field(ge=1, le=MOST_QUERY_VALUES)]
    bound: Annotated[float, Field(ge=LEAST_BOUND, le=GREATEST_SCALE**0.5)]
    noise: Annotated[float, Field(gt=0, le=GREATEST_SCALE**0.5)]
