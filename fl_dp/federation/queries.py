"""A client's side of a query: which statistics it computes, and how it releases them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, TypeAdapter, ValidationError

from fl_dp.base.errors import InputError, RunError
from fl_dp.data.description.tallies import Tallies
from fl_dp.data.people import People, check_unit
from fl_dp.data.survey.statistics import Counts, Magnitudes, Means, Places, Spellings, Units
from fl_dp.data.whitening import InputMeans, InputProducts
from fl_dp.federation.protocol import Reply, Request
from fl_dp.federation.release import Payer, ReleaseSpec, Update, release
from fl_dp.privacy.clipping import Diagnostics
from fl_dp.privacy.contributions import Contributions, Factors, Placed, Weighted
from fl_dp.privacy.mechanism import NoisySum, noisy_gradient_sum
from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.privacy.query import MOST_QUERY_VALUES, Answer, Statistic
from fl_dp.privacy.randomness import Stream
from fl_dp.training.glm.newton import Newton
from fl_dp.training.layout import Arrays
from fl_dp.training.private_scores import Losses, Ranks, Ties
from fl_dp.training.recalibration import Residuals, ResidualSizes

# A client computes no statistic but these.
_OfCells = Units | Magnitudes | Means | Places | Spellings | Counts | Tallies
_OfOutputs = Residuals | ResidualSizes | Ranks | Losses | Ties
_Known = _OfCells | InputMeans | InputProducts | Newton | _OfOutputs
_QUESTION: TypeAdapter[list[Any]] = TypeAdapter(
    Annotated[
        list[Annotated[_Known, Field(discriminator="kind")]], Field(min_length=1, max_length=16)
    ],
    config={"defer_build": True},
)
_VALUES_AT_ONCE, _ROWS_AT_ONCE = 2**22, 4096
_CPU = torch.device("cpu")


def question(statistics: Sequence[Statistic]) -> bytes:
    """Write `statistics` as the state of a request."""
    return _QUESTION.dump_json(list(statistics))


def statistics_in(request: Request) -> list[Statistic]:
    try:
        statistics = _QUESTION.validate_json(request.state)
    except ValidationError as error:
        raise InputError(
            f"The query asks for no known statistic: {error.errors()[0]['msg']}."
        ) from None
    if (
        not all(each.size for each in statistics)
        or sum(each.size * each.sites for each in statistics) > MOST_QUERY_VALUES
    ):
        raise InputError(f"A query must ask for 1 to {MOST_QUERY_VALUES:,} values.")
    return statistics


def query_spec(plan: PrivacyPlan, request: Request, model: Arrays) -> ReleaseSpec:
    """What `request` asks, as one of the queries of `plan`."""
    assert request.query is not None
    sizes = [each.size * each.sites for each in statistics_in(request)]
    return ReleaseSpec.of_vector(plan.for_query(request.query, sizes), request, model)


def query_reply(
    spec: ReleaseSpec,
    read: Callable[[], Any],
    stream: Callable[[], Stream],
    *,
    account: Payer | None,
    examples: int,
    deployed: bool = False,
) -> Reply:
    """Pay for a query, and release its statistics of the examples that `read` gives.

    Raises:
        Declined: The budget does not allow it.
    """
    return release(
        spec,
        lambda: query_update(spec, read(), stream),
        stream,
        pack=lambda reply: reply,
        account=account,
        examples=examples,
        standby=(lambda: query_update(spec, (), stream)) if deployed else None,
    )


def query_update(spec: ReleaseSpec, examples: Any, stream: Callable[[], Stream]) -> Update:
    """Under `dp_sgd`, the noised sum of the clipped rows. Otherwise their mean, to be noised."""
    plan, statistics, place = spec.plan, statistics_in(spec.request), spec.request.place or 0
    check_unit(examples, plan.by_person)
    if plan.mechanism.clips_examples:
        chunks = _chunks(statistics, examples, place)
        return Update(noisy_gradient_sum(plan, chunks, stream(), _CPU, Diagnostics()))
    total = NoisySum.empty(plan, _CPU)
    for chunk in _chunks(statistics, People.one(examples), place) if len(examples) else ():
        total.add_many(chunk, chunk.shares)
    return Update(total.signal)


def exact_answers(statistics: Sequence[Statistic], examples: Any) -> list[Answer]:
    """Answer without noise or clipping, for a run that has no guarantee."""
    totals = [torch.zeros(each.size, dtype=torch.float64) for each in statistics]
    for chunk in _chunks(statistics, examples, 0):
        for total, rows in zip(totals, chunk, strict=True):
            total += rows.weighted_sum(Factors(chunk.shares), 2).flatten()
    return [Answer(total.numpy(), 0.0) for total in totals]


def _chunks(statistics: Sequence[Statistic], units: Any, place: int) -> Iterator[Weighted]:
    """Yield the statistics' rows, with shares that add up to 1 for each unit."""
    by_row = isinstance(units, People) and not all(each.joins_rows for each in statistics)
    shares = torch.from_numpy(units.shares) if by_row else torch.ones(len(units)).double()
    held = sum(each.values_held for each in statistics)
    step = max(1, min(_ROWS_AT_ONCE, _VALUES_AT_ONCE // held))
    for start in range(0, len(shares), step):
        span = slice(start, start + step)
        some = units.examples[units.rows[span]] if by_row else units[span]
        chunk = [each.rows(some) for each in statistics]
        # Each row is clipped by itself, so an example with two would count twice.
        if any(len(rows.norms(2)) != len(some) for rows in chunk):
            raise RunError("A statistic does not give one row for each example.")
        # Otherwise one chunk could pass where two fail, and so show the number of examples.
        nothing = Factors(np.zeros(len(some)))
        widths = [rows.weighted_sum(nothing, 2).numel() for rows in chunk if not start]
        if widths and widths != [each.size for each in statistics]:
            raise RunError("A statistic's rows do not have its size.")
        placed: list[Contributions] = [
            Placed(rows, place % each.sites, each.sites) if each.sites > 1 else rows
            for each, rows in zip(statistics, chunk, strict=True)
        ]
        yield Weighted(placed, shares[span])
