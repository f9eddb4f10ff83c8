"""Every config key, with its type, range, default and meaning. Imports neither Hydra nor torch.

The text under each field is its entry in docs/config.md, which `python docs/generate_config.py`
writes.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any, Literal, TypeVar

import yaml
from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from fl_dp.base.errors import InputError

# The most clients that a plan can be made for, and the most that can take part in a run.
MAX_POPULATION, MAX_CLIENTS = 10_000_000_000, 10_000_000
_MOST_CLASSES = 10_000
# The groups whose choice may be `custom`, with a `_target_`.
OPEN_GROUPS = ("model", "features", "task", "algorithm", "noise")
# The key that each group's choice sets.
GROUP_KEYS = {"dp": "dp.mechanism"} | {
    group: f"{group}.name" for group in ("data", "partition", *OPEN_GROUPS)
}
# The keys that only one built-in choice of its group has.
CHOICES_KEYS = {
    "huggingface": ("model.pretrained", "model.revision", "model.dropout"),
    "trimmed_mean": ("algorithm.trim",),
}
# Without these keys of `data` the ε would be about other data or another unit, or rest on facts
# taken from the data.
PRIVACY_OF_DATA = ("path", "client", "schema", "classes", "text", "person", "time")
# `data.person` where a mapping has people, and the user has not said who they are.
UNNAMED_PEOPLE = "(unnamed)"
# The keys that rules choose where they are null. Until then, and for a party that plans alone, such
# a key holds its field's default.
RULED_KEYS = (
    "rounds",
    "clients.per_round",
    *(f"train.{key}" for key in ("epochs", "steps", "batch_size", "lr", "momentum", "optimizer")),
    *(f"server.{key}" for key in ("lr", "momentum", "optimizer", "averaging")),
    *(f"dp.{key}" for key in ("clipping_norm", "calibrate")),
)

Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Probability = Annotated[float, Field(gt=0, lt=1)]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Population = Annotated[int, Field(ge=1, le=MAX_POPULATION)]
# Hydra reads `data.label=3` as a number.
Text = Annotated[str, BeforeValidator(lambda v: str(v) if type(v) is int else v)]
Texts = Annotated[list[Text], BeforeValidator(lambda v: [v] if type(v) in (str, int) else v)]


def _one_or_several(value: Any) -> Any:
    """One name stays a plain string, as stored configs have it."""
    names = value if isinstance(value, list) else [value]
    if not names or any(type(name) not in (str, int) for name in names):
        raise ValueError("It must be a name, or a list of names such as [a,b]")
    return [*map(str, names)] if names[1:] else str(names[0])


Names = Annotated[str | list[str], BeforeValidator(_one_or_several)]


def _one_or_two(value: Any) -> Any:
    names = _one_or_several(value)
    if isinstance(names, list) and not len(names) == len(set(names)) == 2:
        raise ValueError("It must be a name, or two different names such as [a,b]")
    return names


OneOrTwo = Annotated[str | list[str], BeforeValidator(_one_or_two)]


def _count_or_names(value: Any) -> Any:
    if value is None or (type(value) is int and 2 <= value <= _MOST_CLASSES):
        return value
    if isinstance(value, list) and all(type(name) in (str, int, bool) for name in value):
        names = [*map(str, value)]
        if 2 <= len(set(names)) == len(names) <= _MOST_CLASSES:
            return names
    raise ValueError(
        f"It must be a number of classes from 2 to {_MOST_CLASSES:,}, or a list of their different "
        "names such as [no,yes]"
    )


Classes = Annotated[int | list[str] | None, BeforeValidator(_count_or_names)]


def _unquoted(value: Any) -> Any:
    """Hydra takes few characters in a key, so the whole mapping may come as one quoted text."""
    if not isinstance(value, str):
        return value or None if isinstance(value, dict) else value
    try:
        return {name: float(text) for name, text in yaml.load(value, yaml.BaseLoader).items()}
    except (yaml.YAMLError, AttributeError, TypeError, ValueError):
        raise ValueError("It must give each id a number, as in {north: 1, south: 3}") from None


def _count_or_all(value: Any) -> Any:
    if value != "all" and not (type(value) is int and 1 <= value <= MAX_POPULATION):
        raise ValueError(f"It must be a whole number from 1 to {MAX_POPULATION:,}, or all")
    return value


CountOrAll = Annotated[int | Literal["all"], BeforeValidator(_count_or_all)]
ByClient = Annotated[dict[str, Positive] | None, BeforeValidator(_unquoted)]

Mechanism = Literal[
    "update_gaussian",
    "update_laplace",
    "post_training_gaussian",
    "post_training_laplace",
    "dp_sgd",
    "none",
]
Trust = Literal["local", "distributed", "central"]
Adversary = Literal["server", "public"]
ClipScope = Literal["global", "per_layer"]
Optimizer = Literal["sgd", "adam"]
Schedule = Literal["constant", "linear", "cosine"]
BatchNorm = Literal["auto", "keep", "freeze", "group_norm"]
Precision = Literal["float32", "float64", "bfloat16"]
DataName = Literal["mnist_5k", "mnist", "fashion_mnist", "cifar10", "file", "huggingface"]


class Section:
    """Base of all settings: an unknown key, a NaN or an infinity is refused."""

    __pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False)


@dataclass(frozen=True)
class DataConfig(Section):
    name: DataName = "mnist_5k"
    """Where the examples come from."""
    root: Text | None = None
    """The folder for public data sets. By default `~/.cache/fl-dp/data`."""
    normalize: bool = True
    """Standardise the inputs, and a regression's targets. A `Dataset` is never scaled.
    `features=scattering` makes the default false."""
    validation: Fraction = 0.0
    """The fraction of the training set to evaluate on, in place of the test set."""
    lazy: bool = False
    """Read a single `Dataset` as clients train, and not once at the start."""
    path: Text | None = None
    """The file or folder for `data=file`, or the set's name or folder for `data=huggingface`."""
    test_path: Text | None = None
    """A test set of the same kind."""
    label: Names | None = None
    """The column or array of labels, or of each word's tags. A regression or a multilabel task may
    list several."""
    client: Text | None = None
    """The column or array of client ids. It needs `partition=natural`."""
    ignore: Texts = field(default_factory=list)
    """Columns or arrays to leave out."""
    categorical: Texts = field(default_factory=list)
    """Columns whose values are categories exactly as written, even `3` or `NA`."""
    decimal: Literal["point", "comma"] | None = None
    """Whether a table writes 1,234.5 or 1.234,5."""
    image_size: Annotated[int, Field(ge=1, le=4096)] | None = None
    """Resize every image to this many pixels a side."""
    header: bool = True
    """Whether a table's first row holds the columns' names."""
    columns: Texts = field(default_factory=list)
    """Names for a table without a header. By default the schema's, or 0, 1, 2 and so on."""
    missing: Literal["refuse", "drop", "impute"] = "refuse"
    """What to do with a table's missing values."""
    schema: Text | None = None
    """A YAML file with a table's public ranges, categories and classes."""
    groups: Texts = field(default_factory=list)
    """Columns whose values each get scores of their own."""
    text: OneOrTwo | None = None
    """The column of text or of chats. Two, as in `[A,B]`, are a pair to classify, a prompt and its
    completion, or a source and its target."""
    max_length: Annotated[int, Field(ge=2, lt=2**31)] | None = None
    """The most tokens in an example, or in each of a source and its target. By default 512, or the
    model's limit."""
    split: Literal["rows", "clients"] = "rows"
    """Whether the test and validation splits hold out rows or whole clients."""
    test_fraction: Fraction = 0.2
    """How much of your own data is held out, where there is no test set. `model=glm` holds none
    out, unless this or `evaluate.epsilon` is set."""
    subset: Text | None = None
    """For `data=huggingface`, which of a set's configurations to read."""
    stratify: bool = False
    """Keep the classes' shares in a split. The ε then does not hold."""
    classes: Classes = None
    """The classes' names or their number, where no schema gives them. Otherwise they are read from
    the data."""
    channels: Literal[1, 3] | None = None
    """Make every image grey or colour. Otherwise this is read from the images."""
    prepare: Literal["private", "exact"] = "private"
    """Where the ranges, scaling, categories and classes of your own files come from, if no schema
    gives them: noised statistics within the ε, or the records as they are, which bars export."""
    person: Text | None = None
    """The column of people's ids. Under `dp_sgd` all rows with one id are then one unit."""
    person_sites: Annotated[int, Field(ge=1, le=1000)] = 1
    """The most sites that hold one person."""
    time: Text | None = None
    """For `task=survival`, the column of times until the event in `data.label`, or censoring."""

    @property
    def is_users(self) -> bool:
        """Whether it names data of the user's choosing, and not a public set of ours."""
        return self.name in ("file", "huggingface")

    @property
    def keeps_rows_apart(self) -> bool:
        """Whether no row may have a say in how the others are read, since an ε rests on that."""
        return self.schema is not None

    @property
    def labels(self) -> list[str]:
        """The columns of targets. A time comes before its event."""
        labels = [self.label] if isinstance(self.label, str) else self.label or []
        return [self.time, *labels] if self.time and labels else labels

    @property
    def texts(self) -> tuple[str, ...]:
        return (self.text,) if isinstance(self.text, str) else tuple(self.text or ())

    @property
    def ids(self) -> list[str]:
        """The columns that say whose a row is, and are no features."""
        return [name for name in (self.client, self.person) if name]

    @property
    def class_names(self) -> tuple[str, ...]:
        """Empty unless `classes` states them. A count names them by their numbers from 0."""
        count_or_names = self.classes or ()
        return tuple(
            map(str, range(count_or_names) if isinstance(count_or_names, int) else count_or_names)
        )


@dataclass(frozen=True)
class PartitionConfig(Section):
    name: Literal["iid", "dirichlet", "shards", "natural", "auto"] = "iid"
    """How the training examples are divided among clients."""
    alpha: Positive = 0.5
    """For `dirichlet`. Lower is less even."""
    shards_per_client: Count = 2
    """For `shards`, how many runs of sorted examples a client gets."""


@dataclass(frozen=True)
class PretrainedConfig(Section):
    """What `model` holds under `model=huggingface`."""

    name: Literal["huggingface"] = "huggingface"
    pretrained: Text | None = None
    """Under `model=huggingface`, a model's name on the hub, or a folder."""
    revision: Text | None = None
    """That model's branch, tag or commit."""
    dropout: bool = True
    """False turns that model's dropout off."""
    batch_norm: BatchNorm = "auto"
    """For any model: leave BatchNorm as it is, freeze its statistics, or put GroupNorm in its
    place. `auto` keeps it, but under `dp_sgd` freezes trained statistics and replaces new ones."""


@dataclass(frozen=True)
class LoraConfig(Section):
    rank: Annotated[int, Field(ge=1, le=4096)] | None = None
    """Adds a LoRA adapter of this rank."""
    alpha: Positive | None = None
    """The adapter is scaled by alpha / rank. By default twice the rank."""
    targets: Texts = field(default_factory=list)
    """The ends of the names of the layers to adapt, or `all-linear`. By default peft's choice for
    the model, or else its linear layers, or else its convolutions."""
    freeze_a: bool = False
    """Keep A at its random start, and train only B."""


@dataclass(frozen=True)
class FinetuneConfig(Section):
    weights: Text | None = None
    """A file of starting weights, such as a `state_dict` or an earlier run's `model.pt`."""
    freeze: Texts = field(default_factory=list)
    """Shell-style patterns of tensors or layers to freeze."""
    lora: LoraConfig = field(default_factory=LoraConfig)


@dataclass(frozen=True)
class PersonalConfig(Section):
    layers: Texts = field(default_factory=list)
    """Shell-style patterns of tensors or layers that each client keeps, and never releases."""
    epochs: Annotated[int, Field(ge=0, le=10_000)] = 0
    """Each client fine-tunes the final model for so many passes before it is scored."""
    lr: Positive | None = None
    """The rate of that fine-tuning. By default `train.lr`, or 0.05 for SGD under `dp_sgd`."""

    @property
    def is_on(self) -> bool:
        return bool(self.layers or self.epochs)


@dataclass(frozen=True)
class ClientsConfig(Section):
    count: Population | None = None
    """By default one client for every 4 examples, up to 1,000, or five with
    `clients.per_round=all`. Data that names its clients sets it."""
    per_round: CountOrAll | None = None
    """A number, or `all`. Under Poisson sampling it is the expected number."""
    sampling: Literal["auto", "cyclic", "poisson", "uniform", "custom"] = "auto"
    """Clients take turns, are sampled independently in secret, or are drawn afresh in cohorts of
    one size. `auto` is Poisson under central trust without correlated noise or `dp_sgd`, and
    otherwise cyclic. `fl_dp.run(sampler=...)` sets `custom`."""
    dropout: Fraction = 0.0
    """The chance that a chosen client does not answer."""

    @property
    def cohort(self) -> int | None:
        """The clients in a round, if the config says how many."""
        return self.count if self.per_round == "all" else self.per_round


@dataclass(frozen=True)
class TrainConfig(Section):
    epochs: Count = 1
    """Passes over a client's data in a round."""
    batch_size: Count = 32
    """Examples in a batch. Under `dp_sgd` it is the expected number: at each client under local
    trust, and otherwise at all of a round's clients together."""
    lr: NonNegative = 0.5
    """The clients' learning rate."""
    momentum: Fraction = 0.0
    """The momentum of `sgd`."""
    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    """The clients' optimiser. Its state starts afresh in each round."""
    proximal_mu: NonNegative = 0.0
    """FedProx: adds μ/2·‖w − global‖² to the loss."""
    max_examples: Count | None = None
    """The most examples that a client trains on in a round, drawn afresh each time."""
    schedule: Schedule = "constant"
    """How `train.lr` falls towards 0 over each round's steps."""
    weight_decay: NonNegative | None = None
    """As in torch: added to the gradient by `sgd` and `adam`, and applied to the weights by
    `adamw`. By default 0.01 for `adamw`, and otherwise 0."""
    steps: Count | None = None
    """Local steps in a round, in place of `train.epochs`."""
    round_schedule: Schedule = "constant"
    """How `train.lr` falls towards 0 over the rounds."""


@dataclass(frozen=True)
class ServerConfig(Section):
    lr: NonNegative = 0.3
    """The step on the averaged update: v = momentum·v + mean, then w += lr·v."""
    momentum: Fraction = 0.7
    """`server.lr=1 server.momentum=0` is plain FedAvg."""
    optimizer: Optimizer = "sgd"
    """Adam takes `server.momentum` as β₁ and 0.99 as β₂, and needs a far smaller `server.lr`, such
    as 0.01."""
    schedule: Schedule = "constant"
    """How `server.lr` falls towards 0 over the rounds."""
    averaging: Fraction = 0.0
    """The decay of a running average of the global models. If set, that average is evaluated and
    saved. It costs no privacy."""
    recalibrate: bool | None = None
    """After training, spend a part of the ε on making a built-in model's predictions right on
    average. By default for your own data, where the noise is chosen for an ε."""


@dataclass(frozen=True)
class AdaptiveConfig(Section):
    enabled: bool = False
    """Move the clipping norm towards a quantile of the updates' norms."""
    quantile: Probability = 0.5
    """That quantile."""
    lr: Annotated[float, Field(gt=0, le=10)] = 0.2
    """How fast the logarithm of the clipping norm moves."""
    count_std: Positive | None = None
    """The noise on the count of unclipped updates. By default a twentieth of the cohort, and at
    least the noise multiplier."""


@dataclass(frozen=True)
class DpConfig(Section):
    mechanism: Mechanism = "update_gaussian"
    """What is clipped, and which noise is added."""
    trust: Trust = "local"
    """Who adds the noise: each client, each client a share, or the server."""
    clipping_norm: Positive = 1.0
    """The bound C on one contribution, from 1e-9 to 1e30."""
    clip_scope: ClipScope = "global"
    """Whether C bounds all tensors together, or each on its own."""
    noise_multiplier: NonNegative | None = None
    """The Gaussian standard deviation, in units of C. With no target either, the noise is that for
    ε = 8."""
    laplace_scale: NonNegative | None = None
    """The Laplace scale, in units of C. Laplace mechanisms need it, or a target."""
    delta: Probability | None = None
    """By default 1e-5, or the next power of ten below one over the number of units, if that is
    smaller."""
    target_epsilon: Positive | None = None
    """Chooses the noise that keeps the whole run within this ε, in place of any that is set."""
    target_adversary: Adversary | None = None
    """Whom the target is against. By default the server, but the public under central trust."""
    min_replies: Count | None = None
    """A round with fewer replies is aborted. By default 1, or as many as 99% of rounds will get
    where the noise counts on other clients. Central trust never aborts."""
    adaptive: AdaptiveConfig = field(default_factory=AdaptiveConfig)
    bands: Count = 1
    """More than 1 correlates the server's noise across that many rounds."""
    secure_rng: bool = True
    """Keep noise and samples secret. With false they follow from `seed`, so the run repeats and
    protects nobody. Always true in deployment."""
    calibrate: Literal["shared", "per_client"] = "shared"
    """Under `dp_sgd`, whether all clients add the same noise, or each what its own size and target
    need."""
    client_epsilon: ByClient = None
    """Targets for single clients, as `{ID:ε,...}`. It implies `dp.calibrate=per_client`."""
    correlation: Literal["sqrt", "optimised", "blt"] = "sqrt"
    """The strategy matrix of correlated noise."""
    colluders: Annotated[int, Field(ge=0, lt=2**31)] = 1
    """Under distributed trust, how many clients may tell the server their noise, with the ε still
    true."""
    bits: Annotated[int, Field(ge=8, le=48)] = 32
    """Under distributed trust, the bits of each value that a client sends."""

    @property
    def buffered(self) -> bool:
        return self.correlation == "blt"

    @property
    def correlated(self) -> bool:
        return self.buffered or self.bands > 1

    @property
    def correlated_by(self) -> str:
        """The setting that makes it so, for messages."""
        return "dp.correlation=blt" if self.buffered else f"dp.bands={self.bands}"

    @property
    def has_target(self) -> bool:
        return self.target_epsilon is not None or bool(self.client_epsilon)

    @property
    def per_client(self) -> bool:
        """Whether a target gives each client a noise of its own."""
        return self.calibrate == "per_client" or bool(self.client_epsilon)


@dataclass(frozen=True)
class BudgetConfig(Section):
    max_epsilon: Positive | None = None
    """Each client's lifetime cap on ε, at `dp.delta`."""
    max_releases: Count | None = None
    """Each client's cap on releases in one ledger epoch."""
    period_rounds: Count | None = None
    """The rounds in a ledger epoch. By default the whole run is one."""


@dataclass(frozen=True)
class EvaluateConfig(Section):
    epsilon: Positive | None = None
    """Sites score the final model on their own held-out rows, at this ε. It comes on top of the
    target, and the run's ε includes it."""


@dataclass(frozen=True)
class ProjectionConfig(Section):
    population: Population | None = None
    """Simulate with the noise of a deployment that has this many clients."""
    per_round: Population | None = None
    """That deployment's clients in a round. By default the same share as in the simulation."""


@dataclass(frozen=True)
class FlowerConfig(Section):
    address: Text | None = None
    """`HOST:PORT` of a running Ray cluster. Without it, the run starts its own Ray."""
    cpus: Count = 1
    """CPUs for each worker. Raise it to have fewer workers, and use less memory."""
    gpus: Annotated[float, Field(ge=0.01, le=1)] | None = None
    """The fraction of a GPU for each worker. By default a quarter, when training on one."""


@dataclass(frozen=True)
class Config(Section):
    name: Text | None = None
    """What to call this setting in legends and tables."""
    seed: Annotated[int, Field(ge=0, lt=2**64)] = 0
    """Fixes the partition, the starting weights, the schedule and, with `dp.secure_rng=false`, the
    noise."""
    rounds: Annotated[int, Field(ge=0, lt=2**31)] = 40
    """The number of rounds. 0 gives the initial model."""
    eval_every: Count = 1
    """Rounds between evaluations. The last round is always evaluated."""
    report: bool = True
    """Write `report.html`."""
    compare_sites: bool = False
    """Score each site with the federated model, alone, and with all data pooled."""
    engine: Literal["inprocess", "flower", "batched", "parallel", "auto"] = "inprocess"
    """What runs a round's clients. `auto` takes the fastest that is exact."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to train. `auto` takes a GPU if there is one."""
    precision: Precision = "float32"
    """The type of the model's arithmetic. Noise is always drawn in float64."""
    resume: Text | None = None
    """A run folder to continue."""
    data: DataConfig = field(default_factory=DataConfig)
    partition: PartitionConfig = field(default_factory=PartitionConfig)
    # Either {"name": a built-in} or {"_target_": a factory, and its arguments}.
    features: dict[str, Any] = field(default_factory=dict)
    """A fixed transform of each input, applied before training."""
    model: dict[str, Any] = field(default_factory=lambda: {"batch_norm": "auto"})
    """`mlp` has 128 and 64 hidden units. `cnn` is Tramèr and Boneh's, for images of 16×16 or
    more. `glm` is fitted by Newton's steps, and gives coefficients with intervals."""
    task: dict[str, Any] = field(default_factory=dict)
    """The loss and the scores."""
    algorithm: dict[str, Any] = field(default_factory=dict)
    """Local training, and the rule that combines replies. `trimmed_mean` drops the fraction
    `algorithm.trim` of them at each end, by default 0.1."""
    noise: dict[str, Any] = field(default_factory=dict)
    """`auto` is the noise that `dp=` implies. `skellam` is integer noise, for distributed trust."""
    finetune: FinetuneConfig = field(default_factory=FinetuneConfig)
    personal: PersonalConfig = field(default_factory=PersonalConfig)
    clients: ClientsConfig = field(default_factory=ClientsConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    server: ServerConfig = field(default_factory=ServerConfig)
    dp: DpConfig = field(default_factory=DpConfig)
    budget: BudgetConfig = field(default_factory=BudgetConfig)
    evaluate: EvaluateConfig = field(default_factory=EvaluateConfig)
    flower: FlowerConfig = field(default_factory=FlowerConfig)
    projection: ProjectionConfig = field(default_factory=ProjectionConfig)
    objective: Text | None = None
    """The score that the headline, each site's verdict, a sweeper and `fl-dp tune` go by."""
    # No key, but a record of those that were left to the rules.
    left_open: list[str] = field(default_factory=list)

    @property
    def projects(self) -> bool:
        return self.projection != ProjectionConfig()

    @property
    def engine_may_sum(self) -> bool:
        """Whether the engine may draw the noise of a cohort's sum, and form no single release."""
        return self.engine in ("batched", "parallel", "auto")

    @property
    def has_skellam_noise(self) -> bool:
        return self.noise == {"name": "skellam"}

    @property
    def has_built_in_noise(self) -> bool:
        return self.noise in ({}, {"name": "auto"}) or self.has_skellam_noise

    @property
    def is_glm(self) -> bool:
        return self.model.get("name") == "glm"

    @property
    def is_pretrained(self) -> bool:
        return self.model.get("name") == PretrainedConfig.name


SectionT = TypeVar("SectionT", bound=Section)


def validated(section: type[SectionT], values: Mapping[str, Any], prefix: str = "") -> SectionT:
    """Check `values`, and return them as a `section`.

    Nothing is coerced, interpolated or imported. An error names the first bad key, after `prefix`.
    """
    kind: type = section
    adapter: TypeAdapter[SectionT] = _adapter(kind)
    try:
        return adapter.validate_json(json.dumps(values, default=str), strict=True)
    except ValidationError as error:
        problem = error.errors()[0]
    key = prefix + ".".join(map(str, problem["loc"]))
    if problem["type"] == "unexpected_keyword_argument":
        raise unknown_key(key)
    if problem["type"] == "missing":
        raise InputError(f"{key} is missing. Set it.")
    remedy = problem["msg"].removeprefix("Value error, ").replace("Input should be", "It must be")
    raise InputError(f"{key}={problem['input']!r} is not valid. {remedy}.")


@cache
def _adapter(section: type) -> TypeAdapter[Any]:
    """Cache the adapter, since building one takes far longer than a check."""
    return TypeAdapter(section)


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested settings into dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and f"{prefix}{key}" == "dp.client_epsilon":
            # One setting, whose keys are ids: they may have dots of their own.
            pairs = sorted(f"{name}:{target}" for name, target in value.items())
            flat[f"{prefix}{key}"] = "{" + ",".join(pairs) + "}"
        elif isinstance(value, Mapping):
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def unset_config() -> dict[str, Any]:
    """Return every key as it is before any override, with null for those that rules choose."""
    values = asdict(Config())
    del values["left_open"]
    for key in RULED_KEYS:
        section, _, name = key.rpartition(".")
        (values[section] if section else values)[name] = None
    return values


def from_given(values: dict[str, Any]) -> Config:
    """Check the `values` that were composed, and record which of them are left to the rules."""
    left_open = []
    for key in RULED_KEYS:
        section, _, name = key.rpartition(".")
        holder = values.get(section, {}) if section else values
        if isinstance(holder, dict) and holder.get(name) is None:
            holder.pop(name, None)
            left_open.append(key)
    return validated(Config, values | {"left_open": left_open})


DEFAULTS = flattened(asdict(Config()))
del DEFAULTS["left_open"]


def unknown_key(key: str) -> InputError:
    group = key.partition(".")[0]
    for choice in (choice for choice, keys in CHOICES_KEYS.items() if key in keys):
        return InputError(f"{key} is a key of {group}={choice}. Add that, or leave it out.")
    if group in OPEN_GROUPS and group != key:
        return InputError(
            f"{key} is not a config key. With {group}=custom, set {group}._target_ "
            f"and add each argument as +{group}.NAME=VALUE."
        )
    nearest = get_close_matches(key, DEFAULTS, n=1)
    remedy = f"Did you mean {nearest[0]}?" if nearest else "`fl-dp --help` lists the keys."
    return InputError(f"{key} is not a config key. {remedy}")


def rate_left(schedule: Schedule, done: int, total: int) -> float:
    """Return the share of the learning rate for the step that follows `done` of `total`."""
    progress = min(done / max(total, 1), 1.0)
    shares = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }
    return shares[schedule]
