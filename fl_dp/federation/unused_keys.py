"""Finding the config keys that have no effect in a run, and warning of them.

If the user set such a key, a warning names it. It passes in silence if a built-in preset set it, or
if it has an effect in another job of the sweep. Where ignoring it would give another privacy than
the one asked for, it stays in the config, and the check of that key refuses the run.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, is_dataclass, replace
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from fl_dp.base.atomic import expanded
from fl_dp.base.config.compose import Overrides, load_config, override_list
from fl_dp.base.config.requested import Asked
from fl_dp.base.config.schema import (
    CHOICES_KEYS,
    DEFAULTS,
    GROUP_KEYS,
    OPEN_GROUPS,
    PRIVACY_OF_DATA,
    Config,
    flattened,
)
from fl_dp.base.notes import Note
from fl_dp.federation.defaults import for_lone_party, with_default_cohort
from fl_dp.privacy.choices import mechanism_of, shares_steps, trust_of
from fl_dp.privacy.combinations import (
    check_combination,
    has_no_noise,
    is_calibrated,
    noise_key,
    samples_by_poisson,
)

Known = TypeVar("Known")

_GROUPS = {key: group for group, key in GROUP_KEYS.items()}
_SWEEPS = ("sweep", "search")
_OF_A_SIMULATION = "engine flower.* partition.* compare_sites"
_OF_ANY_SOURCE = "!data.name !data.validation !data.stratify !data.normalize"
_OF_A_DATASET = (
    "!data.validation !data.stratify !data.split !data.test_fraction !data.classes !data.lazy "
    "!data.text !data.max_length !data.person*"
)


@dataclass(frozen=True)
class Cause(Generic[Known]):
    """A case in which some keys have no effect, with the reason to give and what to do."""

    # Shell-style patterns, with spaces between them. One that begins with ! is an exception.
    keys: str
    applies: Callable[[Config, Known], object]
    # Formatted with the config as `c`, and what else is known as `k`.
    reason: str
    # "clear" puts the default back, where a check or a reader would trip over the key. "refuse" is
    # for a key without which the privacy is another: the check of that key refuses a lone run.
    then: Literal["keep", "clear", "refuse"] = "keep"

    def covers(self, key: str) -> bool:
        return _covers(self.keys, key)


@cache
def _covers(patterns: str, key: str) -> bool:
    matches = [each for each in patterns.split() if fnmatchcase(key, each.lstrip("!"))]
    return bool(matches) and not any(each.startswith("!") for each in matches)


@dataclass(frozen=True)
class Facts:
    """What shows only once the data is read and divided. None is not known."""

    cohort: int | None = None
    # The examples of the largest client.
    examples: int | None = None
    # The `data.*` keys that this kind of source does not read.
    unread: Mapping[str, str] = field(default_factory=dict)
    has_tokens: bool = True
    has_batch_norm: bool = True


def without_unused_keys(config: Config, asked: Asked) -> tuple[Config, dict[str, Note]]:
    """Reset the unused keys that would get in the way. Return that config, and the warnings."""
    values, notes, cleared = _values(config, asked), {}, config
    for key, cause in _unused(values, CAUSES, config, asked):
        is_asked = _is_set(key, config, values, asked) and not _serves_another_job(key, asked)
        if is_asked and cause.then == "refuse":
            continue
        if is_asked:
            notes[key] = _note(key, values[key], cause.reason.format(c=config))
        if cause.then != "keep":
            cleared = _cleared(cleared, key.split("."), DEFAULTS.get(key))
    if samples_by_poisson(cleared) != samples_by_poisson(config):
        # A baseline has the cohorts of the run that it is compared with.
        cleared = replace(cleared, clients=replace(cleared.clients, sampling="cyclic"))
    return cleared, notes


def check_settled(config: Config, asked: Asked) -> Config:
    """Return the settled config, or refuse it for its privacy settings before any data loads."""
    config = without_unused_keys(config, asked)[0]
    check_combination(config)
    return config


def unused_in_data(config: Config, asked: Asked, facts: Facts) -> dict[str, Note]:
    """Return the warnings for a settled `config` that only its data shows."""
    values = _values(config, asked)
    causes = [Cause[Facts](key, lambda c, f: True, why) for key, why in facts.unread.items()]
    notes = {
        key: _note(key, values[key], cause.reason.format(c=config, k=facts))
        for key, cause in _unused(values, [*causes, *CAUSES_IN_DATA], config, facts)
        if _is_set(key, config, values, asked)
    }
    if "algorithm.trim" in notes:
        notes.pop("algorithm.name", None)
    return notes


def warned_of_unused_keys(config: Config, asked: Asked, warn: Callable[[str], object]) -> Config:
    """Settle a config and pass its warnings to `warn`, for a caller that reads no data."""
    config, notes = without_unused_keys(config, asked)
    count, cohort = config.clients.count, config.clients.cohort
    facts = Facts(with_default_cohort(config, count).clients.cohort if count else cohort)
    for note in (unused_in_data(config, asked, facts) | notes).values():
        warn(note)
    return config


def config_of_objects(overrides: Overrides) -> Config:
    """Load the config of a `from_overrides`, and report unused keys by Python's warnings."""
    asked = Asked(override_list(overrides), "objects", frozenset({"model", "train_data"}))
    warn = partial(warnings.warn, stacklevel=4)
    return for_lone_party(warned_of_unused_keys(load_config(overrides), asked, warn))


def setting_text(key: str, value: Any) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value).removesuffix(".0")
    return f"{_GROUPS.get(key, key)}={text}"


def _values(config: Config, asked: Asked) -> dict[str, Any]:
    hydras = {key: value for key, value in asked.named.items() if key.startswith("hydra.")}
    return flattened(asdict(config)) | hydras


def _unused(
    values: Mapping[str, Any], causes: Iterable[Cause[Known]], config: Config, known: Known
) -> Iterator[tuple[str, Cause[Known]]]:
    causes = list(causes)
    for key in (key for key, value in values.items() if not _asks_for_nothing(key, value)):
        if cause := next((c for c in causes if c.covers(key) and c.applies(config, known)), None):
            yield key, cause


def _asks_for_nothing(key: str, value: Any) -> bool:
    is_off = not value or value in ("constant", "shared") or (key, value) == ("dp.bands", 1)
    return value in ("auto", "none", None) or (is_off and value == DEFAULTS.get(key))


def _is_set(key: str, config: Config, values: Mapping[str, Any], asked: Asked) -> bool:
    # A resumed run has had its warnings.
    return key in asked.named if config.resume else asked.sets(key, values[key])


def _serves_another_job(key: str, asked: Asked) -> bool:
    return any(
        (values := _values(job, asked)).get(key) is not None
        and not _asks_for_nothing(key, values[key])
        and not any(_unused({key: values[key]}, CAUSES, job, asked))
        for job in asked.jobs_beside(key)
    )


def _note(key: str, value: Any, reason: str) -> Note:
    return Note("idle", key=key, setting=setting_text(key, value), reason=reason)


def _cleared(section: Any, path: list[str], default: Any) -> Any:
    if not is_dataclass(section):
        return {name: value for name, value in section.items() if name != path[0]}
    value = _cleared(getattr(section, path[0]), path[1:], default) if path[1:] else default
    return replace(section, **{path[0]: value})  # type: ignore[type-var]


# When each key has no effect


def _is_private(c: Config) -> bool:
    return mechanism_of(c.dp).private


def _is_public_set(c: Config, asked: Asked) -> bool:
    return not c.data.is_users and "train_data" not in asked.given


def _has_test_set(c: Config, asked: Asked) -> bool:
    if "train_data" in asked.given:
        return "test_data" in asked.given
    return not c.data.is_users or c.data.test_path is not None


def _is_pretrained_folder(c: Config) -> bool:
    return c.is_pretrained and expanded(str(c.model.get("pretrained"))).is_dir()


def _trust_draws_cohorts(c: Config) -> bool:
    return trust_of(c.dp).trusts_server and c.clients.sampling == "auto"


def _given(role: str, keys: str) -> Cause[Asked]:
    return Cause(
        keys,
        lambda c, a: role in a.given and not (role == "model" and c.is_pretrained),
        f"the {role} given from Python takes its place.",
    )


def _of_other_choices(group: str, choice: str | None) -> Cause[Asked]:
    """Cover keys of a group's other choices, which a sweep or a plus sign lets through."""
    others = " ".join(f"!{key}" for key in CHOICES_KEYS.get(choice or "", ()))
    owners = [name for name, keys in CHOICES_KEYS.items() if keys[0].startswith(f"{group}.")]
    return Cause(
        f"{group}.* !{group}.name !model.batch_norm {others}",
        lambda c, a: (
            (name := getattr(c, group).get("name")) is not None
            and (name == choice if choice else name not in owners)
        ),
        f"it belongs to another choice of {group}=.",
        "refuse",
    )


# The first that applies to a key counts.
CAUSES: tuple[Cause[Asked], ...] = (
    Cause(
        f"{_OF_A_SIMULATION} data.* features.* model.* task.* train.* finetune.* !finetune.freeze "
        "device precision eval_every objective",
        lambda c, a: a.door == "app",
        "your Flower app trains and scores by itself.",
    ),
    Cause(
        f"{_OF_A_SIMULATION} features.* finetune.lora.* eval_every objective",
        lambda c, a: a.door == "objects",
        "from_overrides makes one client or strategy, of the model and the data as they are.",
    ),
    Cause(
        "rounds train.* server.* algorithm.* finetune.* personal.* features.* model.* "
        "engine flower.* "
        "compare_sites eval_every objective evaluate.* partition.* clients.per_round "
        "clients.dropout clients.sampling dp.clip* dp.calibrate dp.bands dp.correlation "
        "dp.adaptive.* data.test_* data.validation data.split data.stratify data.groups "
        "data.missing data.prepare data.classes",
        lambda c, a: a.door == "description",
        "a description trains nothing, and is of all rows in data.path.",
        "clear",
    ),
    Cause("personal.lr", lambda c, a: not c.personal.epochs, "it is for personal.epochs."),
    Cause(_OF_A_SIMULATION, lambda c, a: a.door == "nodes", "each node trains on its own data."),
    Cause(
        "evaluate.*",
        lambda c, a: a.door in ("app", "objects", "tune") or has_no_noise(c.dp),
        "it is for the final model of a run with noise.",
        "clear",
    ),
    Cause(
        "rounds train.* server.* algorithm.* finetune.* personal.* eval_every clients.dropout "
        "clients.sampling dp.clip* dp.calibrate dp.bands dp.correlation dp.adaptive.*",
        lambda c, a: c.is_glm and "model" not in a.given and a.door not in ("app", "objects"),
        "model=glm is fitted by a few Newton's steps, on all clients.",
        "clear",
    ),
    Cause("data.person_sites", lambda c, a: not c.data.person, "data.person is not set.", "refuse"),
    Cause("engine flower.*", lambda c, a: a.door == "grid", "`flwr run` has its own workers."),
    Cause(
        "train.lr server.lr dp.clipping_norm",
        lambda c, a: a.door == "tune",
        "`fl-dp tune` searches for it, within ranges of its own.",
    ),
    Cause(
        "eval_every compare_sites",
        lambda c, a: a.door == "tune",
        "`fl-dp tune` scores each trial once.",
    ),
    Cause("flower.*", lambda c, a: c.engine != "flower", "it is for engine=flower."),
    Cause(
        "hydra.run.dir",
        lambda c, a: (
            c.resume and Path(c.resume).resolve() != Path(str(a.named["hydra.run.dir"])).resolve()
        ),
        "a resumed run keeps its folder. To fork it, copy the folder and resume the copy.",
    ),
    Cause("hydra.run.dir", lambda c, a: a.door in _SWEEPS, "a sweep's folder is hydra.sweep.dir."),
    Cause(
        "hydra.sweep.*", lambda c, a: a.door not in _SWEEPS, "one run's folder is hydra.run.dir."
    ),
    *(_given(role, f"{role}.* !model.batch_norm") for role in OPEN_GROUPS if role != "features"),
    Cause(
        "model.batch_norm",
        lambda c, a: not ("model" in a.given or "_target_" in c.model or c.is_pretrained),
        "no built-in model has BatchNorm.",
    ),
    Cause(
        "data.client",
        lambda c, a: "train_data" in a.given and "clients" not in a.given,
        "it is for data=file.",
        "refuse",
    ),
    _given("train_data", f"data.* !data.normalize !data.label {_OF_A_DATASET}"),
    Cause(
        "data.label",
        # It then says which key of a dict holds the tags.
        lambda c, a: "train_data" in a.given and c.task.get("name") != "tagging",
        "the train_data given from Python takes its place.",
    ),
    *(_of_other_choices(group, None) for group in OPEN_GROUPS),
    *(_of_other_choices(keys[0].partition(".")[0], name) for name, keys in CHOICES_KEYS.items()),
    Cause(
        "data.normalize",
        lambda c, a: "train_data" in a.given and c.data.normalize,
        "a Dataset is never scaled.",
    ),
    Cause(
        "data.lazy",
        lambda c, a: "train_data" not in a.given,
        "it is for a Dataset given from Python, and files are always read whole.",
        "clear",
    ),
    Cause(
        "data.classes",
        lambda c, a: (
            c.task.get("name")
            in ("regression", "multilabel", "survival", "language_model", "seq2seq")
            and "task" not in a.given
        ),
        "task={c.task[name]} has no classes.",
        "clear",
    ),
    Cause(
        " ".join(f"data.{key}" for key in PRIVACY_OF_DATA if key != "classes"),
        _is_public_set,
        "it is for data=file.",
        "refuse",
    ),
    Cause(
        f"data.* !data.root {_OF_ANY_SOURCE}",
        _is_public_set,
        "it is for data=file, and this is data={c.data.name}.",
        "clear",
    ),
    Cause(
        "data.root",
        lambda c, a: c.data.is_users or c.data.name == "mnist_5k",
        "data={c.data.name} is not read from there.",
    ),
    Cause("data.subset", lambda c, a: c.data.name == "file", "it is for data=huggingface."),
    Cause("data.test_fraction", _has_test_set, "there is a test set, so none is cut."),
    Cause(
        "data.stratify data.split",
        lambda c, a: _has_test_set(c, a) and not c.data.validation,
        "there is a test set and no data.validation, so nothing is split.",
    ),
    Cause(
        "data.channels",
        lambda c, a: c.is_pretrained,
        "a pretrained model chooses its own channels.",
        "clear",
    ),
    Cause(
        "partition.*",
        lambda c, a: "clients" in a.given and c.partition.name != "natural",
        "train_data says which client holds what.",
        "clear",
    ),
    Cause(
        "partition.alpha",
        lambda c, a: c.partition.name != "dirichlet",
        "it is for partition=dirichlet, and this is partition={c.partition.name}.",
    ),
    Cause(
        "partition.shards_per_client",
        lambda c, a: c.partition.name != "shards",
        "it is for partition=shards, and this is partition={c.partition.name}.",
    ),
    Cause(
        "model.revision",
        lambda c, a: _is_pretrained_folder(c),
        "it is for the hub, and model.pretrained is a folder.",
        "clear",
    ),
    Cause(
        "finetune.lora.*",
        lambda c, a: c.finetune.lora.rank is None,
        "LoRA is off without finetune.lora.rank.",
    ),
    Cause(
        "train.momentum",
        lambda c, a: c.train.optimizer != "sgd",
        "it is for train.optimizer=sgd.",
    ),
    Cause("train.epochs", lambda c, a: c.train.steps, "train.steps takes its place."),
    Cause(
        "train.round_schedule",
        lambda c, a: c.rounds in (0, 1),
        "the first round has the whole train.lr. Raise rounds.",
    ),
    Cause(
        "dp.target_epsilon dp.client_epsilon budget.max_epsilon",
        lambda c, a: has_no_noise(c.dp),
        "there is no noise.",
        "refuse",
    ),
    Cause(
        "dp.bands dp.correlation dp.adaptive.enabled",
        lambda c, a: not _is_private(c),
        "dp=none neither clips nor adds noise.",
        "clear",
    ),
    Cause(
        "dp.clip* dp.noise_multiplier dp.laplace_scale dp.adaptive.* noise.*",
        lambda c, a: not _is_private(c),
        "dp=none neither clips nor adds noise.",
    ),
    Cause(
        "dp.trust",
        lambda c, a: not (_is_private(c) or _trust_draws_cohorts(c)),
        "dp=none protects against no one.",
    ),
    Cause(
        "dp.delta dp.target_adversary dp.calibrate",
        lambda c, a: has_no_noise(c.dp),
        "there is no noise, and so no guarantee.",
    ),
    Cause(
        "dp.noise_multiplier",
        lambda c, a: noise_key(c.dp) != "noise_multiplier",
        "dp={c.dp.mechanism} takes dp.laplace_scale.",
    ),
    Cause(
        "dp.laplace_scale",
        lambda c, a: noise_key(c.dp) != "laplace_scale",
        "dp={c.dp.mechanism} takes dp.noise_multiplier. Laplace noise is dp=update_laplace.",
    ),
    Cause(
        "dp.noise_multiplier dp.laplace_scale",
        lambda c, a: c.dp.has_target and not has_no_noise(c.dp),
        "the target chooses the noise in place of it. To use it, set dp.target_epsilon=null.",
    ),
    Cause(
        "dp.delta",
        lambda c, a: (
            noise_key(c.dp) == "laplace_scale" and "name" in c.noise and "noise" not in a.given
        ),
        "Laplace noise has δ=0.",
    ),
    Cause(
        "dp.target_adversary",
        lambda c, a: not is_calibrated(c.dp),
        "the noise is given, and not chosen for dp.target_epsilon.",
    ),
    Cause(
        "dp.calibrate",
        lambda c, a: not (mechanism_of(c.dp).clips_examples and is_calibrated(c.dp)),
        "it is for dp=dp_sgd, where a target chooses the noise.",
        "clear",
    ),
    Cause(
        "dp.calibrate",
        lambda c, a: shares_steps(c.dp),
        "under dp.trust={c.dp.trust} all clients' examples have one noise.",
        "clear",
    ),
    Cause(
        "dp.colluders dp.bits",
        lambda c, a: not trust_of(c.dp).needs_secure_sum,
        "it is for dp.trust=distributed.",
    ),
    Cause(
        "dp.min_replies",
        lambda c, a: trust_of(c.dp).trusts_server and _is_private(c),
        "under central trust every round adds noise and counts.",
    ),
    Cause(
        "dp.adaptive.*",
        lambda c, a: not c.dp.adaptive.enabled,
        "the bound is fixed without dp.adaptive.enabled=true.",
    ),
    Cause(
        "dp.correlation",
        lambda c, a: not c.dp.correlated,
        "the noise is independent unless dp.bands is above 1.",
    ),
    Cause("dp.bands", lambda c, a: c.dp.buffered, "dp.correlation=blt has no bands."),
    Cause(
        "budget.period_rounds",
        lambda c, a: c.budget.max_releases is None,
        "it renews only budget.max_releases, which is not set.",
        "clear",
    ),
)


def _takes_one_step(c: Config, facts: Facts) -> bool:
    if facts.examples is None or c.train.steps or c.train.epochs > 1:
        return False
    if mechanism_of(c.dp).clips_examples:
        return facts.examples < 2 * c.train.batch_size
    return min(facts.examples, c.train.max_examples or facts.examples) <= c.train.batch_size


def _trims_no_one(c: Config, facts: Facts) -> bool:
    trim = c.algorithm.get("trim") if c.algorithm.get("name") == "trimmed_mean" else None
    replies = (facts.cohort or 0) * (1 - c.clients.dropout)
    return bool(facts.cohort) and isinstance(trim, int | float) and trim * replies < 1


# No other job of a sweep can vouch for these: its data may differ.
CAUSES_IN_DATA: tuple[Cause[Facts], ...] = (
    Cause(
        "algorithm.name algorithm.trim",
        _trims_no_one,
        "algorithm.trim={c.algorithm[trim]} of the replies from {k.cohort} clients trims no one, "
        "which leaves the plain mean. Raise it, or clients.per_round.",
    ),
    Cause(
        "algorithm.name",
        lambda c, f: c.algorithm.get("name") == "median" and f.cohort in (1, 2),
        "the median of two replies or fewer is their mean. Raise clients.per_round.",
    ),
    Cause(
        "train.momentum train.proximal_mu train.schedule",
        lambda c, f: c.train.steps == 1,
        "each client takes just one step a round. Raise train.steps.",
    ),
    Cause(
        "train.momentum train.proximal_mu train.schedule",
        _takes_one_step,
        "each client takes just one step a round. Raise train.epochs, or lower train.batch_size.",
    ),
    Cause(
        "train.max_examples",
        lambda c, f: f.examples is not None and f.examples <= (c.train.max_examples or 0),
        "no client holds more.",
    ),
    Cause("data.text data.max_length", lambda c, f: not f.has_tokens, "no text is tokenised."),
    Cause("model.batch_norm", lambda c, f: not f.has_batch_norm, "the model has no BatchNorm."),
)
