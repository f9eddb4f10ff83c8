"""Every config key, with its type, range and default. Imports neither Hydra nor torch."""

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

# That a plan can be made for, and that can take part in a run.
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
Precision = Literal["float32", "float64", "bfloat16"]
DataName = Literal["mnist_5k", "mnist", "fashion_mnist", "cifar10", "file", "huggingface"]


class Section:
    """Base of all settings: an unknown key, a NaN or an infinity is refused."""

    __pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False)


@dataclass(frozen=True)
class DataConfig(Section):
    name: DataName = "mnist_5k"
    root: Text | None = None
    normalize: bool = True
    validation: Fraction = 0.0
    lazy: bool = False
    path: Text | None = None
    test_path: Text | None = None
    label: Names | None = None
    client: Text | None = None
    ignore: Texts = field(default_factory=list)
    categorical: Texts = field(default_factory=list)
    decimal: Literal["point", "comma"] | None = None
    image_size: Annotated[int, Field(ge=1, le=4096)] | None = None
    header: bool = True
    columns: Texts = field(default_factory=list)
    missing: Literal["refuse", "drop", "impute"] = "refuse"
    schema: Text | None = None
    groups: Texts = field(default_factory=list)
    text: Text | None = None
    max_length: Annotated[int, Field(ge=2, lt=2**31)] | None = None
    split: Literal["rows", "clients"] = "rows"
    test_fraction: Probability = 0.2
    subset: Text | None = None
    stratify: bool = False
    classes: Classes = None
    channels: Literal[1, 3] | None = None

    @property
    def is_users(self) -> bool:
        """Whether it names data of the user's choosing, and not a public set of ours."""
        return self.name in ("file", "huggingface")

    @property
    def labels(self) -> list[str]:
        return [self.label] if isinstance(self.label, str) else self.label or []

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
    alpha: Positive = 0.5
    shards_per_client: Count = 2


@dataclass(frozen=True)
class PretrainedConfig(Section):
    """What `model` holds under `model=huggingface`."""

    name: Literal["huggingface"] = "huggingface"
    pretrained: Text | None = None
    revision: Text | None = None
    dropout: bool = True


@dataclass(frozen=True)
class LoraConfig(Section):
    rank: Annotated[int, Field(ge=1, le=4096)] | None = None
    alpha: Positive | None = None
    targets: Texts = field(default_factory=list)
    freeze_a: bool = False


@dataclass(frozen=True)
class FinetuneConfig(Section):
    weights: Text | None = None
    freeze: Texts = field(default_factory=list)
    lora: LoraConfig = field(default_factory=LoraConfig)


@dataclass(frozen=True)
class ClientsConfig(Section):
    count: Population | None = None
    per_round: CountOrAll | None = None
    sampling: Literal["auto", "cyclic", "poisson"] = "auto"
    dropout: Fraction = 0.0

    @property
    def cohort(self) -> int | None:
        """The clients in a round, if the config says how many."""
        return self.count if self.per_round == "all" else self.per_round


@dataclass(frozen=True)
class TrainConfig(Section):
    epochs: Count = 1
    batch_size: Count = 32
    lr: NonNegative = 0.5
    momentum: Fraction = 0.0
    optimizer: Optimizer = "sgd"
    proximal_mu: NonNegative = 0.0
    max_examples: Count | None = None
    schedule: Schedule = "constant"


@dataclass(frozen=True)
class ServerConfig(Section):
    lr: NonNegative = 0.3
    momentum: Fraction = 0.7
    optimizer: Optimizer = "sgd"
    schedule: Schedule = "constant"
    averaging: Fraction = 0.0


@dataclass(frozen=True)
class AdaptiveConfig(Section):
    enabled: bool = False
    quantile: Probability = 0.5
    lr: Annotated[float, Field(gt=0, le=10)] = 0.2
    count_std: Positive | None = None


@dataclass(frozen=True)
class DpConfig(Section):
    mechanism: Mechanism = "update_gaussian"
    trust: Trust = "local"
    clipping_norm: Positive = 1.0
    clip_scope: ClipScope = "global"
    # With no target either, that for ε=8.
    noise_multiplier: NonNegative | None = None
    laplace_scale: NonNegative | None = None
    # By default 1e-5, or less for many units.
    delta: Probability | None = None
    target_epsilon: Positive | None = None
    target_adversary: Adversary | None = None
    min_replies: Count | None = None
    adaptive: AdaptiveConfig = field(default_factory=AdaptiveConfig)
    bands: Count = 1
    secure_rng: bool = True
    calibrate: Literal["shared", "per_client"] = "shared"
    client_epsilon: ByClient = None
    correlation: Literal["sqrt", "optimised", "blt"] = "sqrt"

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
    max_releases: Count | None = None
    period_rounds: Count | None = None


@dataclass(frozen=True)
class ProjectionConfig(Section):
    population: Population | None = None
    per_round: Population | None = None


@dataclass(frozen=True)
class FlowerConfig(Section):
    # HOST:PORT of a running Ray cluster's head. Without one, the run starts its own Ray.
    address: Text | None = None
    # What each worker reserves. By default, a quarter of a GPU when training on one.
    cpus: Count = 1
    gpus: Annotated[float, Field(ge=0.01, le=1)] | None = None


@dataclass(frozen=True)
class Config(Section):
    # What to call this setting in legends and tables.
    name: Text | None = None
    seed: Annotated[int, Field(ge=0, lt=2**64)] = 0
    rounds: Annotated[int, Field(ge=0, lt=2**31)] = 40
    eval_every: Count = 1
    report: bool = True
    compare_sites: bool = False
    engine: Literal["inprocess", "flower", "batched", "parallel", "auto"] = "inprocess"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Precision = "float32"
    resume: Text | None = None
    data: DataConfig = field(default_factory=DataConfig)
    partition: PartitionConfig = field(default_factory=PartitionConfig)
    # Either {"name": a built-in} or {"_target_": a factory, and its arguments}.
    features: dict[str, Any] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)
    # Likewise. Runs of version 0.1 have none of these three, which means the default.
    task: dict[str, Any] = field(default_factory=dict)
    algorithm: dict[str, Any] = field(default_factory=dict)
    noise: dict[str, Any] = field(default_factory=dict)
    finetune: FinetuneConfig = field(default_factory=FinetuneConfig)
    clients: ClientsConfig = field(default_factory=ClientsConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    server: ServerConfig = field(default_factory=ServerConfig)
    dp: DpConfig = field(default_factory=DpConfig)
    budget: BudgetConfig = field(default_factory=BudgetConfig)
    flower: FlowerConfig = field(default_factory=FlowerConfig)
    projection: ProjectionConfig = field(default_factory=ProjectionConfig)
    objective: Text | None = None

    @property
    def projects(self) -> bool:
        return self.projection != ProjectionConfig()

    @property
    def engine_may_sum(self) -> bool:
        """Whether the engine may draw the noise of a cohort's sum, and form no single release."""
        return self.engine in ("batched", "parallel", "auto")

    @property
    def is_pretrained(self) -> bool:
        return self.model.get("name") == PretrainedConfig.name


SectionT = TypeVar("SectionT", bound=Section)


def validated(section: type[SectionT], values: Mapping[str, Any], prefix: str = "") -> SectionT:
    """`values` as a checked `section`. Nothing is coerced, interpolated or imported.

    An error names the first bad key, after `prefix`.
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
    """Building one takes far longer than a check."""
    return TypeAdapter(section)


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under their dotted keys."""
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


DEFAULTS = flattened(asdict(Config()))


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


# Without these the ε would be about other data, another unit, or facts taken from the data.
PRIVACY_OF_DATA = ("path", "client", "schema", "classes", "text")


def rate_left(schedule: Schedule, done: int, total: int) -> float:
    """The share of the rate for the step that follows `done` of `total`."""
    progress = min(done / max(total, 1), 1.0)
    shares = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }
    return shares[schedule]
