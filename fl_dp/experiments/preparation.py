"""Turn a config into the data, model and plan of a run. Bad input is refused here."""

import warnings
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from fl_dp.base.config.requested import Asked
from fl_dp.base.config.schema import (
    UNNAMED_PEOPLE,
    AdaptiveConfig,
    ClientsConfig,
    Config,
    EvaluateConfig,
    ProjectionConfig,
)
from fl_dp.base.errors import InputError
from fl_dp.base.hugging_face import transformer_in
from fl_dp.base.notes import Note, codes
from fl_dp.data.choice import load_data
from fl_dp.data.datasets import by_number, from_datasets, is_indexable
from fl_dp.data.examples import Data, Examples, Partition
from fl_dp.data.images.features import with_features
from fl_dp.data.keys import TOKEN_TASKS
from fl_dp.data.partition import most_clients, partition, partition_caveats, with_blank
from fl_dp.data.people import ByPerson, names_persons
from fl_dp.data.tables.loading import dropped_caveat
from fl_dp.experiments.closing import closing_queries, leaves_odds_raw
from fl_dp.experiments.personal import held_out_by_client
from fl_dp.experiments.queries import (
    Preparing,
    by_unit,
    explaining_width,
    prepared,
    prepares_privately,
)
from fl_dp.federation.defaults import Federation, model_kind, with_rates, with_schedule
from fl_dp.federation.engines.base import SimulatedClients
from fl_dp.federation.engines.choice import fastest_engine
from fl_dp.federation.recipe import Recipe
from fl_dp.federation.unused_keys import Facts, unused_in_data, without_unused_keys
from fl_dp.privacy.choices import mechanism_of
from fl_dp.privacy.cohorts import Sampler
from fl_dp.privacy.combinations import check_combination
from fl_dp.privacy.copying.generators import seeded
from fl_dp.privacy.copying.surroundings import Watch
from fl_dp.privacy.noise import Noise
from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.privacy.planning import check_can_run, make_plan
from fl_dp.results.checkpoint import Checkpoint, restore_frozen
from fl_dp.results.folder import COLUMNS
from fl_dp.results.identity import described, fingerprint, of_data, of_model, of_object
from fl_dp.results.resume import check_same_cohorts, check_same_noise, kept_noise, kept_strategy
from fl_dp.results.scores import TWO_CLASS_SCORES, check_objective
from fl_dp.results.setup_advice import precision_warnings, unit_advice
from fl_dp.training.algorithms import (
    Algorithm,
    clipped_sizes,
    personalises,
    requested_algorithm,
    sums,
    trains_plainly,
)
from fl_dp.training.checks.state import check_source, rows_with_code, watch_of
from fl_dp.training.devices import choose_device
from fl_dp.training.layout import Layout
from fl_dp.training.modelling import (
    Modelled,
    modelled,
    pinned_base,
    public_kind,
    reading_for,
    requested_task,
    sizes_model,
    task_for,
)
from fl_dp.training.network import Network
from fl_dp.training.personal import personal_layers
from fl_dp.training.preparation import network_for_run
from fl_dp.training.pretrained import Base, Pretrained
from fl_dp.training.tasks.base import Loss, Task
from fl_dp.training.tasks.builtin import Regression
from fl_dp.training.text_choice import (
    suggested_text_task,
    token_task,
    with_found_tags,
    with_models_tags,
)

# More whole numbers than this may well be a quantity.
_MANY_CLASSES = 20
# Clients that all take part in every round are a few sites, and not a crowd of devices.
_DEFAULT_SITES = 5
# Results hold these beside a task's scores.
_RESERVED_NAMES = {*COLUMNS, "examples", "pooled", "verdict"} - {"accuracy", "loss"}


@dataclass(frozen=True)
class Given:
    """The user's own objects, which take the place of what the config names."""

    model: nn.Module | None = None
    train_data: Any = None
    test_data: Any = None
    loss: Loss | None = None
    task: Task | None = None
    algorithm: Algorithm | None = None
    noise: Noise | None = None
    sampler: Sampler | None = None

    def __post_init__(self) -> None:
        for role in ("train_data", "test_data"):
            object.__setattr__(self, role, by_number(getattr(self, role), role))

    def roles(self) -> frozenset[str]:
        roles = [role for role, value in vars(self).items() if value is not None]
        train = self.train_data
        has_clients = (
            bool(train.sites) if isinstance(train, ByPerson) else isinstance(train, Mapping)
        )
        return frozenset(roles + ["clients"] * has_clients)

    def names(self) -> dict[str, str]:
        """Name each object by its role, and an algorithm, noise or sampler with its settings."""
        given = {role: value for role, value in vars(self).items() if value is not None}
        names = {role: getattr(v, "__name__", type(v).__name__) for role, v in given.items()}
        with_settings = given.keys() & {"algorithm", "noise", "sampler"}
        return names | {role: described(given[role]) for role in with_settings}


@dataclass(frozen=True)
class Setup:
    """All that a run needs before its first round."""

    recipe: Recipe
    data: Data
    partition: Partition
    given: dict[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    score_names: tuple[str, ...] = ()
    pretrained: Pretrained | None = None
    # Notices when the user's code writes to what all clients share.
    watch: Watch = field(default_factory=Watch)
    # By role, a digest of what the config does not describe.
    identity: dict[str, str] = field(default_factory=dict)
    preparing: Preparing = field(default_factory=Preparing)
    # On real nodes: the sites, and who submitted the run.
    deployment: dict[str, Any] | None = None

    @property
    def clients(self) -> SimulatedClients:
        return SimulatedClients(self.recipe, self._examples, self.partition, self.data.client_ids)

    @property
    def rows(self) -> Partition:
        """Each client's rows, where `partition` may have its people."""
        by_person = self.recipe.plan.by_person and self.data.persons
        return self.partition.of_rows(by_person) if by_person else self.partition

    @cached_property
    def _examples(self) -> Any:
        train = self.data.train
        if self.recipe.plan.by_person:
            return by_unit(self.recipe.plan, self.data, train)
        has_blanks = self.partition.rows.max(initial=-1) == len(train)
        return with_blank(train) if has_blanks and isinstance(train, Examples) else train

    def fingerprint(self) -> str:
        return fingerprint(self.recipe, self.data, self.partition, self.given)


def prepare(
    config: Config,
    given: Given | None = None,
    asked: Asked | None = None,
    *,
    sample_features: bool = False,
) -> Setup:
    """Check the settings, read and divide the data, build and try the model, and plan the noise.

    With `sample_features`, only a few examples get their features, which is enough for the plan.
    """
    # The settings, and the objects that they choose.
    config, given = _with_persons(config, given or Given())
    config = _with_sampler(config, given)
    asked = replace(asked or Asked(), given=given.roles())
    config, unused = without_unused_keys(config, asked)
    config = _for_glm(config, given, asked)
    as_asked = config
    check_combination(config)
    check_can_run(config)
    algorithm = requested_algorithm(config, given.algorithm)
    resumed = Checkpoint.load(Path(config.resume)) if config.resume else None
    if resumed and resumed.default_task and given.loss is None:
        config = replace(config, task={"name": resumed.default_task})
    requested = requested_task(config, given.task, given.loss)
    config, base = pinned_base(config)
    if requested == "auto" and given.loss is None:
        requested = suggested_text_task(config, given.model, base, given.train_data) or requested
    if requested == "tagging":
        config = with_models_tags(config, given.model, base)

    # The data, its clients and its task.
    data, watch, data_warnings = _read(config, given, requested, base, resumed)
    identity = _identity(config, given, data, algorithm)
    config, data, division = _divided(config, given, data)
    data, division, preparing, notices = _prepared(
        config, given, data, division, resumed, sums(algorithm)
    )
    # Whether a key has an effect may depend on the steps that the rules chose.
    steps: Any = {key: getattr(config.train, key) for key in ("batch_size", "steps")}
    as_asked = replace(as_asked, train=replace(as_asked.train, **steps))
    task, data = _task(requested, given, data, division, config)
    data = _first_examples(data) if sample_features else data
    data = with_features(data, config.features, choose_device(config.device))

    # The model.
    made = modelled(config, given.model, base, task, data)
    if not sizes_model(config, given.model):
        identity["model"] = of_model(made.model if given.model is None else given.model)
    with explaining_width(preparing, data, own_model=not sizes_model(config, given.model)):
        network, data, scores, model_warnings = _tried(made, config, division, resumed)
    if resumed is not None:
        restore_frozen(network.resident, resumed, Path(config.resume or ""))
    if isinstance(requested, Task):
        identity["task"] = of_object(requested, network.task_counters)

    # The privacy plan.
    queries = preparing.queries + closing_queries(
        config,
        network,
        division.sizes(),
        preparing.queries,
        resumed,
        obstacle=_obstacle_to_recalibration(config, given, data),
        own_data=given.train_data is not None or config.data.is_users,
        summed=sums(algorithm),
    )
    clipped = _clipped_layout(config, network, algorithm)
    federation, size = _federation(config, given, division), sum(clipped.sizes)
    kind = public_kind(task, data, given.loss)
    regression, raw_odds = issubclass(kind, Regression), leaves_odds_raw(kind, network, queries)
    config = with_rates(config, federation, size, regression=regression, raw_odds=raw_odds)
    # A sampler may draw from the global generators, and must give the same cohorts on resume.
    with nullcontext() if given.sampler is None else seeded(config.seed % 2**32, network.device):
        plan = make_plan(
            config,
            clipped_sizes(algorithm, clipped, config),
            division.sizes(),
            kept_noise(config, resumed),
            names=data.client_names,
            noise=given.noise,
            sampler=given.sampler,
            summed=sums(algorithm),
            kept_strategy=kept_strategy(resumed),
            may_project=True,
            queries=queries,
        )
    if resumed is not None:
        check_same_noise(config, resumed, plan)
        check_same_cohorts(config, resumed, plan)

    # What to warn of.
    has_tokens = given.train_data is None or network.fed_task is not None
    facts = Facts(plan.sampler.per_round, int(division.sizes().max()), data.unread, has_tokens)
    facts = replace(facts, has_batch_norm=network.batch_norm is not None)
    all_warnings = (
        *(unused_in_data(as_asked, asked, facts) | unused).values(),
        *data_warnings,
        *notices,
        *model_warnings,
        *precision_warnings(plan, network.layout.flatten(network.initial).numpy()),
        *unit_advice(plan, data),
    )
    setup = Setup(
        Recipe(config, plan, network, algorithm),
        data,
        division,
        given=_names(given, made.task, network),
        warnings=all_warnings,
        score_names=tuple(scores),
        pretrained=made.pretrained,
        watch=watch + watch_of(network) if plan.private else watch,
        identity=identity,
        preparing=preparing,
    )
    if setup.recipe.has_personal_models and not sample_features:
        # Refuses now what could not be scored afterwards.
        held_out_by_client(config, data, setup.rows)
    return _with_fastest_engine(setup) if config.engine == "auto" else setup


def plan_only(config: Config) -> PrivacyPlan:
    """Return the plan that `prepare` makes, without the wait for every example's features."""
    return prepare(config, sample_features=True).recipe.plan


def released_sizes(config: Config) -> tuple[int, ...]:
    """Return the sizes of the tensors that are clipped, whatever the population."""
    plain = replace(config.dp, target_epsilon=None, min_replies=None, bands=1, correlation="sqrt")
    few = replace(
        config,
        rounds=0,
        engine="inprocess",
        data=replace(config.data, prepare="exact"),
        server=replace(config.server, recalibrate=False),
        clients=ClientsConfig(sampling="cyclic"),
        dp=replace(plain, laplace_scale=1.0, noise_multiplier=1.0, adaptive=AdaptiveConfig()),
        projection=ProjectionConfig(),
        evaluate=EvaluateConfig(),
    )
    return plan_only(few).clipper.sizes


def check_score_names(names: list[str]) -> None:
    for name in sorted(_RESERVED_NAMES.intersection(names)):
        raise InputError(f"task: a score cannot be named {name!r}, which results use. Rename it.")


def _with_persons(config: Config, given: Given) -> tuple[Config, Given]:
    """A mapping names people if it has a level of sites above them, or `data.person` says so."""
    train, test = given.train_data, given.test_data
    if not (names_persons(train) or (config.data.person and train is not None)):
        if names_persons(test):
            raise InputError("test_data names people, and train_data does not. Give both alike.")
        return config, given
    if not isinstance(train, Mapping):
        raise InputError(
            "data.person needs train_data as a mapping from each person to their examples, or from "
            "each site to such a mapping."
        )
    if names_persons(test) or (isinstance(test, Mapping) and not names_persons(train)):
        test = ByPerson(test, "test_data")
    config = replace(config, data=replace(config.data, person=config.data.person or UNNAMED_PEOPLE))
    return config, replace(given, train_data=ByPerson(train, "train_data"), test_data=test)


def _with_sampler(config: Config, given: Given) -> Config:
    """Say in the config that the cohorts are a sampler's, so that nothing takes them for others."""
    if given.sampler is None:
        return config
    if not isinstance(given.sampler, Sampler):
        raise InputError(
            f"sampler={given.sampler!r} is not valid. Give an instance of a subclass of "
            "fl_dp.Sampler, or put clients.sampling=NAME among the overrides."
        )
    if config.resume and config.clients.sampling != "custom":
        raise InputError(f"resume: {config.resume} was trained without a sampler. Leave it out.")
    if config.clients.sampling not in ("auto", "custom"):
        raise InputError(
            f"clients.sampling={config.clients.sampling} and sampler= both choose the cohorts. "
            "Leave one out."
        )
    return replace(config, clients=replace(config.clients, sampling="custom"))


def _for_glm(config: Config, given: Given, asked: Asked) -> Config:
    """Coefficients come from all rows, unless scores are asked for."""
    if not config.is_glm:
        return config
    own = given.roles() & {"model", "noise", "algorithm", "sampler"}
    if own or config.features.get("name") != "none":
        raise InputError(
            "model=glm is fitted in its own way, on the columns as they are. Leave out features=, "
            "and any model, noise, algorithm or sampler of your own."
        )
    keeps = config.resume or config.evaluate.epsilon or config.data.validation
    if (
        keeps
        or config.data.test_path
        or asked.sets("data.test_fraction", config.data.test_fraction)
    ):
        return config
    return replace(config, data=replace(config.data, test_fraction=0.0))


def _read(
    config: Config, given: Given, task: Task | str, base: Base | None, resumed: Checkpoint | None
) -> tuple[Data, Watch, list[str]]:
    """Check any Datasets and read the data. Return it, a watch on their code, and warnings."""
    private = mechanism_of(config.dp).private
    # Each row is read from a copy of its own, unless no ε rests on that. A run that is noted for
    # sharing its Datasets claims none, and could not find its examples again otherwise.
    in_order = not private or (resumed is not None and "old_datasets" in codes(resumed.warnings))
    watch, written = Watch(), list[Note]()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        for source in (given.train_data, given.test_data):
            if config.data.lazy or isinstance(source, Mapping) or not in_order:
                watch += check_source(source, private=private)
        watch = watch if private else Watch()
        with watch.reporting_to(written.append):
            data = _data(config, given, task, base, in_order=in_order)
    if private and _made_by_code(given.train_data):
        data = _with_caveats(data, [Note("own_reading")])
    return data, watch, [*(str(w.message) for w in caught if w.category is UserWarning), *written]


def _made_by_code(source: Any) -> bool:
    is_iterable = source is not None and not (isinstance(source, Mapping) or is_indexable(source))
    return is_iterable or bool(rows_with_code(source))


def _data(
    config: Config, given: Given, task: Task | str, base: Base | None, *, in_order: bool = False
) -> Data:
    if given.train_data is None:
        if given.test_data is not None:
            raise InputError("test_data was given without train_data. Give both, or neither.")
        labels_as = task if isinstance(task, str) else task.labels_as
        pictures, unprepared = base is not None and base.takes_images, prepares_privately(config)
        return load_data(config.data, labels_as, pictures=pictures, unprepared=unprepared)
    if config.data.client and "clients" not in given.roles():
        raise InputError(
            f"data.client={config.data.client} names a column of a file, and would not keep one "
            "client's examples together here. Give train_data as a mapping from each client to its "
            "examples."
        )
    built_in = sizes_model(config, given.model)
    needs_labels = built_in or config.partition.name in ("dirichlet", "shards")
    if task == "auto" and config.data.classes:
        task = "classification"
    how = reading_for(task, lazy=config.data.lazy, needs_labels=needs_labels)
    collates = how.collates or base is not None
    how = replace(how, collates=collates, sizes_model=built_in, in_order=in_order)
    data = from_datasets(given.train_data, given.test_data, config.data, how)
    # The last layer of the user's own model says how many classes they mean.
    if built_in and task == "auto" and len(data.classes) > _MANY_CLASSES:
        warnings.warn(
            f"The labels are whole numbers up to {data.classes[-1]}, and are taken for classes. If "
            "they are quantities, set task=regression; if not, task=classification.",
            stacklevel=1,
        )
    return data


def _identity(config: Config, given: Given, data: Data, algorithm: Algorithm) -> dict[str, str]:
    """Digest the user's data and objects, but for the model and the task, which come later."""
    is_own = given.algorithm is not None or "_target_" in config.algorithm
    objects = {role: getattr(given, role) for role in ("loss", "noise", "sampler")}
    objects["algorithm"] = algorithm if is_own else None
    identity = {role: of_object(each) for role, each in objects.items() if each is not None}
    if given.train_data is not None or config.data.is_users:
        identity["data"] = of_data(data)
    return identity


def _divided(config: Config, given: Given, data: Data) -> tuple[Config, Data, Partition]:
    """Divide the data among clients, and write their number and schedule into the config."""
    if config.partition.name == "auto":
        chosen: Any = "iid" if data.owners is None else "natural"
        config = replace(config, partition=replace(config.partition, name=chosen))
    if data.client_ids:
        config = replace(config, partition=replace(config.partition, name="natural"))
    count = config.clients.count
    if count is None and config.is_glm and data.owners is None:
        count = 1
    if count is None and config.clients.per_round == "all" and data.owners is None:
        count = min(_DEFAULT_SITES, most_clients(data))
    # A public size must not follow the rows' values. Text has no example that adds nothing.
    keeps_sizes = data.slots is not None and mechanism_of(config.dp).sizes_are_public
    blanks = keeps_sizes and isinstance(data.train, Examples)
    division = partition(config.partition, data, count, config.seed, blanks=blanks)
    if data.persons is not None and not mechanism_of(config.dp).clips_examples:
        division = division.of_rows(data.persons)
    own_data = given.train_data is not None or config.data.is_users
    caveats = partition_caveats(config.partition, own_data=own_data)
    if config.partition.name == "iid" and len(division) > most_clients(data):
        caveats += (Note("ordered_by_class"),)
    if keeps_sizes and not blanks:
        caveats += (dropped_caveat(config.data.missing),)
    config = with_schedule(config, _federation(config, given, division))
    check_combination(config)
    return config, _with_caveats(data, caveats), division


def _prepared(
    config: Config,
    given: Given,
    data: Data,
    division: Partition,
    resumed: Checkpoint | None,
    summed: bool,
) -> tuple[Data, Partition, Preparing, list[str]]:
    own = {"own_model": not sizes_model(config, given.model), "own_noise": given.noise is not None}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        found = prepared(config, data, division, resumed, **own, summed=summed)
    return *found, [str(each.message) for each in caught if each.category is UserWarning]


def _clipped_layout(config: Config, network: Network, algorithm: Algorithm) -> Layout:
    """Personal layers are no part of an update, but they are of an example's gradient."""
    personal = personal_layers(config, network)
    if personal and (personalises(algorithm) or not trains_plainly(algorithm)):
        raise InputError(
            f"personal.layers cannot go with {type(algorithm).__name__}, which has its own "
            "train or personal. It can keep layers itself, with client.named and client.state."
        )
    return personal.shared if personal and not network.by_example else network.layout


def _obstacle_to_recalibration(config: Config, given: Given, data: Data) -> str | None:
    if config.personal.layers:
        return "with personal.layers there is no one model to correct"
    if not sizes_model(config, given.model):
        return "a model of your own is never altered after training"
    if given.noise is not None:
        return "it needs Gaussian noise"
    return None if isinstance(data.train, Examples) else "it needs examples of one shape in memory"


def _federation(config: Config, given: Given, division: Partition) -> Federation:
    kind = model_kind(config)
    if given.model is not None and kind != "pretrained":
        is_transformer = isinstance(given.model, nn.Module) and transformer_in(given.model)
        kind = "pretrained" if is_transformer else "other"
    sizes = division.sizes().tolist() if mechanism_of(config.dp).sizes_are_public else []
    return Federation(len(division), sizes, kind)


def _task(
    requested: Task | str, given: Given, data: Data, division: Partition, config: Config
) -> tuple[Task, Data]:
    if isinstance(requested, Task):
        return requested, data
    own_model = not sizes_model(config, given.model)
    if requested in TOKEN_TASKS:
        data = data if own_model or requested != "tagging" else with_found_tags(data, config.data)
        return token_task(requested, config.data, data.classes), data
    task, caveats = task_for(
        requested, data, division, given.loss, config.data, own_model=own_model
    )
    return task, _with_caveats(data, caveats)


def _first_examples(data: Data) -> Data:
    persons = data.held_out_persons
    persons = persons and replace(persons, of_rows=persons.of_rows[:4])
    few: Any = {"train": data.train[:4], "held_out": data.held_out[:4]}
    return replace(data, **few, held_out_owners=None, held_out_sites=None, held_out_persons=persons)


def _tried(
    made: Modelled, config: Config, division: Partition, resumed: Checkpoint | None
) -> tuple[Network, Data, list[str], list[str]]:
    """Try the model on a few examples. Return its network, data, scores' names and warnings."""
    data = made.data
    if made.pretrained:
        # It has taken any starting weights already.
        config = replace(config, finetune=replace(config.finetune, weights=None))
    released = resumed.strategy["model"].keys() if resumed else ()
    network, found, scores, caveats = network_for_run(
        made.model, made.task, config, data, division.sizes(), released
    )
    check_score_names(scores)
    # A few examples may have too few classes for an AUC.
    check_objective(config.objective, scores, TWO_CLASS_SCORES if len(data.classes) == 2 else ())
    return network, _with_caveats(data, caveats), scores, found


def _names(given: Given, task: Task, network: Network) -> dict[str, str]:
    if given.task is None:
        return given.names()
    # What the trial changed is a counter or a cache, and no setting.
    return given.names() | {"task": described(task, vars(task).keys() - network.task_counters)}


def _with_fastest_engine(setup: Setup) -> Setup:
    """Name the engine in the config, so that a resumed run keeps it."""
    engine: Any = fastest_engine(setup.clients)
    config = replace(setup.recipe.config, engine=engine)
    return replace(setup, recipe=replace(setup.recipe, config=config))


def _with_caveats(data: Data, caveats: Iterable[Note]) -> Data:
    return replace(data, caveats=(*data.caveats, *caveats))
