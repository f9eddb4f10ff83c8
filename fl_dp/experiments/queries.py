"""The queries that come before training: the survey of the data, and its whitening.

Public facts settle which are asked and what they cost, before any is answered.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from fl_dp.base.config.schema import BudgetConfig, Config, validated
from fl_dp.base.errors import InputError
from fl_dp.base.notes import Note
from fl_dp.data import whitening
from fl_dp.data.examples import Data, Examples, Partition
from fl_dp.data.survey import survey
from fl_dp.data.survey.applying import Surveyed, too_small
from fl_dp.data.survey.cells import Outline
from fl_dp.data.survey.survey import Findings
from fl_dp.data.tables.encoding import TableEncoding
from fl_dp.data.tables.splines import with_splines
from fl_dp.data.whitening import Whitening
from fl_dp.federation.engines.base import ClientStates
from fl_dp.federation.inquiry import Inquiry, Respondents
from fl_dp.privacy.choices import mechanism_of
from fl_dp.privacy.combinations import has_gaussian_noise, is_calibrated, stated_noise
from fl_dp.privacy.copying.checksums import digest_of
from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.privacy.query import BEFORE_TRAINING, Ask, Query
from fl_dp.privacy.query_costs import Prices
from fl_dp.results.checkpoint import Checkpoint

# A "signal" is the number of units over the noise on a count of them.
# For one column of the survey: the least that is of use, a fair one, and one that names rare words.
_LEAST_SIGNAL, _FAIR_SIGNAL, _GOOD_SIGNAL = 12, 40, 500
# The survey's share of μ²: the least, the most for a good signal, and the most at all.
_LEAST_SHARE, _USUAL_SHARE, _MOST_SHARE = 0.02, 0.2, 0.4
# Whitening takes up to this share, and pays with at least so much signal for the root of the width.
_WHITENING_SHARE, _WHITENING_SIGNAL = 0.1, 10
_MOST_WHITENING_VALUES = 10**8
# All of a target. Each noise is rounded, which must not take their sum past it.
ALL = 0.9998


@dataclass(frozen=True)
class Preparing:
    """The queries that came before training, and what they told."""

    queries: tuple[Query, ...] = ()
    findings: Findings | None = None
    as_one: bool = False
    whitening: Whitening | None = None
    # The clients' ledgers, which have paid for them.
    client_states: ClientStates = field(default_factory=ClientStates)

    def stored(self) -> dict[str, Any]:
        return {
            "findings": self.findings and asdict(self.findings),
            "as_one": self.as_one,
            "whitening": self.whitening and vars(self.whitening),
        }

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Preparing":
        """A resumed run asks none of them again."""
        stored = checkpoint.preparation
        findings, found = stored.get("findings"), stored.get("whitening")
        return cls(
            tuple(Query(**q) for q in checkpoint.queries if q["purpose"] in BEFORE_TRAINING),
            findings and validated(Findings, findings),
            stored.get("as_one", False),
            found and Whitening(**found),
        )


def prepares_privately(config: Config) -> bool:
    """Without noise the statistics are exact, and a projection's would have next to none."""
    dp = config.dp
    has_noise = mechanism_of(dp).private and (is_calibrated(dp) or bool(stated_noise(dp)))
    return config.data.prepare == "private" and has_noise and not config.projects


def by_unit(plan: PrivacyPlan, data: Data, rows: Any) -> Any:
    """Return something with a row for each of `data.train`, as the plan's clients count it."""
    return data.persons.holding(rows) if data.persons and plan.by_person else rows


def prepared(
    config: Config,
    data: Data,
    division: Partition,
    resumed: Checkpoint | None,
    *,
    own_model: bool,
    own_noise: bool,
    summed: bool,
) -> tuple[Data, Partition, Preparing]:
    """Return the examples as the model takes them, having asked what no schema gives."""
    is_additive = not own_model and config.model.get("name") == "additive"
    done = Preparing.of(resumed) if resumed else Preparing()
    is_gaussian = has_gaussian_noise(config) and not own_noise
    if data.unprepared is not None:
        if resumed is None and Surveyed(data).outline.columns:
            if not is_gaussian:
                raise too_small("Private preparation needs Gaussian noise.", _remedy(data))
            done = _surveyed(config, data, division, summed)
        data, division = Surveyed(data, done.as_one).prepared(
            done.findings or Findings(),
            division,
            additive=is_additive,
            blanks=mechanism_of(config.dp).sizes_are_public,
        )
        check_suits_weights(config, done.findings or Findings())
    data = with_splines(data) if is_additive else data
    if resumed is None and is_gaussian and not own_model:
        done = _whitened(config, data, division, done)
    if done.whitening is not None:
        sides = data.tensors("Whitening")
        digest = digest_of(*(side.inputs for side in sides))
        train, held_out = map(done.whitening.applied, sides)
        data = replace(data, train=train, held_out=held_out, plain_digest=digest)
    notes = [Note("private_preparation")] * bool(done.queries)
    return replace(data, caveats=(*data.caveats, *notes)), division, done


def check_suits_weights(config: Config, findings: Findings) -> None:
    if config.finetune.weights and any(isinstance(each, survey.Names) for each in findings.inputs):
        raise too_small(
            "finetune.weights needs the same inputs as the run that made them, and private "
            "preparation may keep other categories each time."
        )


@contextmanager
def explaining_width(done: Preparing, data: Data, *, own_model: bool) -> Iterator[None]:
    """Add to a model's refusal that its number of inputs cannot be known beforehand."""
    try:
        yield
    except InputError as error:
        found = done.findings.inputs if done.findings else ()
        if not (own_model and any(isinstance(each, survey.Names) for each in found)):
            raise
        assert isinstance(data.encoding, TableEncoding)
        raise InputError(
            f"{error} A row has {data.encoding.width} inputs this time, as private preparation "
            "keeps only the common categories. For a fixed number, list them in a data.schema."
        ) from error


def _remedy(data: Data) -> str:
    if isinstance(data.encoding, TableEncoding):
        return "data.schema"
    return "data.classes, data.channels for images, and data.normalize=false"


def survey_queries(prices: Prices, outline: Outline, *, has_target: bool) -> tuple[Query, ...]:
    """Choose a survey's share of μ². There are no queries if the most would be too little."""
    root = math.sqrt(survey.effective_columns(outline))
    if prices.share_for(_LEAST_SIGNAL * root) > _MOST_SHARE:
        return ()
    good = _GOOD_SIGNAL if outline.may_count else _GOOD_SIGNAL / 3
    # On top of a given multiplier, it spends no more than it has use for.
    share = min(max(prices.share_for(good * root), _LEAST_SHARE * has_target), _USUAL_SHARE)
    share = max(share, min(prices.share_for(_FAIR_SIGNAL * root), _MOST_SHARE))
    return prices.queries("preparation", share, survey.PARTS)


def surveyed(ask: Ask, prices: Prices, queries: Sequence[Query], outline: Outline) -> Findings:
    plan = replace(prices.plan, queries=tuple(queries))
    if not plan.can_afford_queries():
        raise InputError(
            "budget.* leaves too little for private preparation. Raise it, or give a schema."
        )
    signal = prices.signal_of(queries) / math.sqrt(survey.effective_columns(outline))
    return survey.survey(ask, outline, plan.units, plan.sampler.population, signal)


def too_few_units(prices: Prices, outline: Outline, remedy: str) -> InputError:
    plan, root = prices.plan, math.sqrt(survey.effective_columns(outline))
    factor = math.sqrt(prices.share_for(_LEAST_SIGNAL * root) / _MOST_SHARE)
    return too_small(
        f"{plan.units:,} {plan.unit}s are too few to prepare privately at this ε and trust: the "
        f"noise would hide their ranges and categories. It takes {math.ceil(10 * factor) / 10:g} "
        "times as many, at the least.",
        remedy,
    )


def takes_one_scale(prices: Prices, outline: Outline) -> bool:
    """Many columns of an array, such as pixels, may do with one scale."""
    wanted = prices.share_for(_FAIR_SIGNAL * math.sqrt(outline.columns))
    return wanted > _USUAL_SHARE and outline.inputs > survey.MANY_COLUMNS


def _surveyed(config: Config, data: Data, division: Partition, summed: bool) -> Preparing:
    prices = Prices.of(config, division.sizes(), summed=summed)
    source = Surveyed(data, takes_one_scale(prices, Surveyed(data).outline))
    queries = survey_queries(prices, source.outline, has_target=is_calibrated(config.dp))
    if not queries:
        raise too_few_units(prices, source.outline, _remedy(data))
    states = ClientStates()
    plan = replace(prices.plan, queries=queries)
    engine = Respondents(by_unit(plan, data, source.cells()), division)
    ask = Inquiry(plan, range(len(queries)), engine, states)
    findings = surveyed(ask, prices, queries, source.outline)
    return Preparing(queries, findings, source.as_one, client_states=states)


def may_spend(config: Config) -> bool:
    """Whether to ask what only makes the model better. A given noise or a cap is for training."""
    has_plain_budget = config.budget == BudgetConfig() and not config.projects
    return mechanism_of(config.dp).private and is_calibrated(config.dp) and has_plain_budget


def _may_whiten(config: Config, data: Data) -> bool:
    """Whether a dense built-in model starts afresh, under `dp_sgd`, on files that fl-dp scaled."""
    is_dense = config.model.get("name") in ("linear", "additive", "mlp")
    is_fresh = not (config.finetune.weights or config.finetune.freeze)
    is_scaled = config.data.is_users and config.data.normalize and data.encoding is not None
    has_inputs = config.features.get("name") == "none" and isinstance(data.train, Examples)
    is_wanted = prepares_privately(config) and may_spend(config) and config.rounds > 0
    by_example = mechanism_of(config.dp).clips_examples
    return is_dense and is_fresh and is_scaled and has_inputs and is_wanted and by_example


def _whitening_queries(prices: Prices, width: int) -> tuple[Query, ...]:
    """There are none unless the examples are enough for it to pay, and the inputs few enough."""
    least = prices.share_for(_WHITENING_SIGNAL * math.sqrt(width))
    values = prices.plan.sampler.population * width**2
    if least > _WHITENING_SHARE or width > whitening.MOST_INPUTS or values > _MOST_WHITENING_VALUES:
        return ()
    return prices.queries("whitening", min(100 * least, _WHITENING_SHARE), whitening.PARTS)


def _whitened(config: Config, data: Data, division: Partition, done: Preparing) -> Preparing:
    if not _may_whiten(config, data):
        return done
    train, _ = data.tensors("Whitening")
    columns = len(data.encoding.fields) if isinstance(data.encoding, TableEncoding) else 0
    width = train.inputs[0].numel()
    # The cost must follow from public facts, and a survey found the categories and the colour.
    found_channels = 3 if done.findings and done.findings.colour else 1
    prices = Prices.of(config, division.sizes())
    more = _whitening_queries(prices, 4 * columns or width // found_channels)
    queries = done.queries + more
    if not more or width > whitening.MOST_INPUTS:
        return replace(done, queries=queries)
    plan = replace(prices.plan, queries=queries)
    engine = Respondents(by_unit(plan, data, train), division)
    ask = Inquiry(plan, range(len(done.queries), len(queries)), engine, done.client_states)
    found = whitening.found_whitening(ask, width, math.sqrt(columns or width), plan.units)
    return replace(done, queries=queries, whitening=found)
