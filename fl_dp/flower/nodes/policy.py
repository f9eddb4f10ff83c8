"""A node's policy: the file in which its operator says what it holds and what it allows."""

import os
import re
import tomllib
from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field

from fl_dp.base.config.schema import (
    Classes,
    Count,
    DataConfig,
    Mechanism,
    Names,
    OneOrTwo,
    Positive,
    Probability,
    Section,
    Trust,
    validated,
)
from fl_dp.base.errors import InputError
from fl_dp.data.keys import TOKEN_TASKS
from fl_dp.data.limits import check_depth, check_nesting, check_settings_size, naming_depth
from fl_dp.flower.nodes.keys import Name, PublicKey
from fl_dp.privacy.choices import MECHANISMS, TRUSTS
from fl_dp.privacy.ledger.releases import Budget, ReleaseLedger
from fl_dp.privacy.query import Purpose

FORMAT = 1
TARGET, PRETRAINED = "_target_", "pretrained"
_TABLE_KEYS = ("label", "header", "decimal", "columns", "ignore", "time", "person", "person_sites")
_ARRAY_KEYS = ("input_shape", "classes", "targets", "vocabulary", "raw")
_TEXT_KEYS = ("text", "max_length")
_BESIDE_TEXT = ("label", "classes", "person", "person_sites")
_SUM_KEYS = ("peers", "min_colluders")
_MODELS = ("linear", "mlp", "cnn", "additive", "glm")
_KEY_PART = r"""\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*')[ \t]*"""
# Shown only where they are set.
OPTIONAL_KEYS = (
    "name",
    "invitation",
    "submitters",
    "schema",
    *_TEXT_KEYS,
    *_TABLE_KEYS,
    *_ARRAY_KEYS,
)

# A built-in one by its name, the operator's own as a `_target_` and its arguments, or the folder of
# a `pretrained` model.
Entry = str | dict[str, Any]

FileName = Annotated[str, Field(min_length=1)]


class OperatorsFault(Exception):
    """A fault of the operator's code or files. Its text may hold paths, and stays on the node."""


def _entry(*built_in: str, pretrained: bool = False) -> BeforeValidator:
    def checked(entry: Any) -> Any:
        if pretrained and is_pretrained(entry):
            return entry
        target = entry.get(TARGET) if isinstance(entry, dict) else None
        is_name = isinstance(target, str) and all(map(str.isidentifier, target.split(".")))
        if not is_name and entry not in built_in:
            raise ValueError(
                f"It must be one of {', '.join(built_in)}, or your own as in "
                f'{{{TARGET} = "my_file.MyClass", argument = 1}}'
                + (f', or a folder as in {{{PRETRAINED} = "t5-small"}}' if pretrained else "")
            )
        return entry

    return BeforeValidator(checked)


def is_pretrained(entry: Any) -> bool:
    is_table = isinstance(entry, dict) and entry.keys() == {PRETRAINED}
    return is_table and isinstance(entry[PRETRAINED], str) and bool(entry[PRETRAINED])


def name_of(entry: Entry) -> str:
    """A refusal may quote it, so it is no path."""
    if isinstance(entry, dict) and TARGET not in entry:
        return Path(entry[PRETRAINED]).name
    return entry if isinstance(entry, str) else str(entry[TARGET])


ModelEntry = Annotated[Entry, _entry(*_MODELS, pretrained=True)]
TaskEntry = Annotated[
    Entry, _entry("classification", "regression", "multilabel", "survival", *TOKEN_TASKS)
]
AlgorithmEntry = Annotated[Entry, _entry("fedavg", "scaffold", "median", "trimmed_mean")]


@dataclass(frozen=True, kw_only=True)
class Policy(Section):
    """What a node holds and allows. Each refusal follows from this, and never from the data."""

    # For `fl-dp node`: what the site is called, its server, and who may spend its budget.
    name: Name | None = None
    invitation: FileName | None = None
    submitters: list[PublicKey] | None = None
    # A node that runs its user's own Flower app reads its data itself, and names none.
    data: FileName | None = None
    # For a table.
    schema: FileName | None = None
    label: Names | None = None
    time: str | None = None
    # The column of people's ids, and the most sites that hold one of them, by default 1.
    person: str | None = None
    person_sites: Annotated[Count, Field(le=1000)] | None = None
    header: bool | None = None
    decimal: Literal["point", "comma"] | None = None
    # Without a schema: the columns that it offers, by default those of the file's header.
    columns: Annotated[list[str], Field(min_length=2)] | None = None
    ignore: list[str] | None = None
    # For text, with any `label` and its `classes`. A run may take 512 tokens unless this is set.
    text: OneOrTwo | None = None
    max_length: Annotated[Count, Field(ge=2)] | None = None
    # For arrays.
    input_shape: Annotated[list[Count], Field(min_length=1)] | None = None
    classes: Classes = None
    targets: Count | None = None
    vocabulary: Annotated[Count, Field(ge=2)] | None = None
    # What `x` holds, if a run is to scale it.
    raw: Literal["numbers", "pixels"] | None = None
    ledger: FileName
    max_epsilon: Positive
    delta: Probability
    min_noise: Positive
    max_releases: Count | None = None
    epoch_hours: Count | None = None
    trust: list[Trust] = field(default_factory=lambda: ["local"])
    mechanisms: list[Mechanism] = field(default_factory=lambda: ["update_gaussian"])
    models: list[ModelEntry] = field(default_factory=lambda: [*_MODELS])
    tasks: Annotated[list[TaskEntry], Field(min_length=1)] = field(
        default_factory=lambda: ["classification"]
    )
    algorithms: list[AlgorithmEntry] = field(default_factory=list)
    queries: list[Purpose] = field(default_factory=lambda: [*get_args(Purpose)])
    max_min_replies: Annotated[Count, Field(ge=2)] | None = None
    # The public keys of the nodes with which it shares noise. Without them it believes the server.
    peers: Annotated[list[PublicKey], Field(min_length=1)] | None = None
    # By default 1 with `peers`. Without them a server could invent any number.
    min_colluders: Annotated[int, Field(ge=0)] | None = None
    # On a GPU one example's fault cannot be contained, and costs the whole round.
    device: Literal["cpu", "cuda"] = "cpu"
    # Where the file is. It is no key.
    folder: str = field(default=".", compare=False)

    @property
    def labels(self) -> list[str]:
        return DataConfig(label=self.label, time=self.time).labels

    @property
    def class_count(self) -> int | None:
        return len(DataConfig(classes=self.classes).class_names) or None

    @property
    def is_raw(self) -> bool:
        """Whether a run must find, by a survey, how the data becomes examples."""
        return self.raw is not None or (self.label is not None and not (self.schema or self.text))

    @property
    def protects_examples(self) -> bool:
        """Whether its unit is one example or person, and not the whole node."""
        return any(MECHANISMS[name].clips_examples for name in self.mechanisms)

    @property
    def unit(self) -> str:
        return "client" if not self.protects_examples else "person" if self.person else "example"

    @property
    def lists_own_code(self) -> bool:
        return not all(isinstance(e, str) for e in (*self.models, *self.tasks, *self.algorithms))

    @property
    def budget(self) -> Budget:
        return Budget(self.max_epsilon, self.max_releases, self.delta)

    def opened_ledger(self) -> ReleaseLedger:
        """The node's ledger, which is made on first use."""
        return ReleaseLedger.open(Path(self.ledger), self.budget)

    @property
    def allows_masking(self) -> bool:
        return any(TRUSTS[name].needs_secure_sum for name in self.trust)

    @property
    def least_colluders(self) -> int:
        return int(self.peers is not None) if self.min_colluders is None else self.min_colluders

    def epoch(self, now: float) -> str | None:
        """The ledger epoch at a Unix time, as its start and length. None is one that never ends."""
        if self.epoch_hours is None:
            return None
        start = datetime.fromtimestamp(now - now % (3600 * self.epoch_hours), UTC)
        return f"{start:%Y-%m-%dT%H:%MZ}/PT{self.epoch_hours}H"


class OpenLedger:
    """Keeps a node's ledger open, since opening it verifies every entry."""

    def __init__(self) -> None:
        self._ledger: ReleaseLedger | None = None
        self._opened_as: object = None

    def of(self, policy: Policy) -> ReleaseLedger:
        """The policy's ledger. It is opened anew if the caps change, or the file is replaced."""
        try:
            file = os.stat(policy.ledger)
        except OSError as error:
            raise InputError(f"Cannot use the ledger {policy.ledger}: {error.strerror}.") from None
        wanted = (policy.ledger, file.st_dev, file.st_ino, policy.budget)
        if self._ledger is None or wanted != self._opened_as:
            self.close()
            self._ledger, self._opened_as = policy.opened_ledger(), wanted
        return self._ledger

    def close(self) -> None:
        if self._ledger is not None:
            self._ledger.close()
        self._ledger = None


def read_policy(path: Path) -> Policy:
    """The policy, with its paths taken from the file's own folder."""
    try:
        policy = _checked(toml_values(path))
    except OSError as error:
        raise InputError(
            f"Cannot read the policy {path}: {error.strerror}. Check the path."
        ) from None
    except InputError as error:
        raise InputError(f"The policy {path}: {error}") from None
    except ValueError as error:
        remedy = "Save it as UTF-8" if isinstance(error, UnicodeError) else "Correct it"
        raise InputError(f"The policy {path} is not TOML in UTF-8: {error}. {remedy}.") from None
    folder = path.absolute().parent
    named = {key: getattr(policy, key) for key in ("data", "schema", "ledger", "invitation")}
    paths: dict[str, Any] = {
        key: str(folder / os.path.expanduser(name)) for key, name in named.items() if name
    }
    for key in ("data", "schema"):
        if key in paths and not os.path.isfile(paths[key]):
            raise InputError(
                f"The policy {path}: there is no file {paths[key]}. Check the key {key}."
            )
    return replace(policy, **paths, folder=str(folder))


def check_names_data(policy: Policy) -> None:
    """Refuse a policy that lacks the keys about data which fl-dp's own node needs."""
    if policy.data is None:
        raise InputError(
            "The policy has no data, so it serves only a Flower app of your own with PrivacyMod. "
            "For fl-dp's own node, name a file in the key data."
        )
    if not (policy.schema or policy.label or policy.text or policy.input_shape):
        raise InputError(
            "The policy does not say what its data holds. For a table set schema and label, or "
            "label alone, for text set text, and for an .npz file input_shape and classes."
        )


def toml_values(path: Path) -> dict[str, Any]:
    check_settings_size("it", path.stat().st_size)
    text = path.read_text(encoding="utf-8-sig")
    # The parser's memory grows with the square of a key's parts.
    for dotted in re.finditer(f"(?:{_KEY_PART})++", text):
        check_depth("it", len(re.findall(_KEY_PART, dotted[0])))
    with naming_depth("it"):
        values = tomllib.loads(text)
    check_nesting("it", values)
    return values


def _checked(values: dict[str, object]) -> Policy:
    found = values.pop("format", None)
    if found is None:
        raise InputError(f"format is missing. Begin the file with format = {FORMAT}.")
    if type(found) is not int or found != FORMAT:
        raise InputError(
            f"format={found!r} is unknown: this fl-dp reads format = {FORMAT}, without quotes. "
            "A later format needs a later fl-dp."
        )
    keys = [known.name for known in fields(Policy) if known.compare]
    for key in sorted(values.keys() - keys):
        raise InputError(f"{key!r} is not a policy key. Use those of {', '.join(keys)}.")
    policy = validated(Policy, ({"tasks": ["survival"]} if "time" in values else {}) | values)
    if not all(MECHANISMS[name].private for name in policy.mechanisms):
        raise InputError("mechanisms has 'none', which no budget can pay for. Remove it.")
    if len({MECHANISMS[name].clips_examples for name in policy.mechanisms}) > 1:
        raise InputError(
            "mechanisms has dp_sgd, which protects one example and reveals their number, beside "
            "others that protect the whole node. Allow one kind."
        )
    _check_form(policy, values.keys())
    if policy.person and not policy.protects_examples:
        raise InputError('person makes people the units, which needs mechanisms = ["dp_sgd"].')
    if policy.person_sites and not policy.person:
        raise InputError("person_sites counts the sites of one person. Set person, or drop it.")
    has_times = policy.time or ("survival" in policy.tasks and policy.input_shape is None)
    if has_times and not (policy.tasks == ["survival"] and policy.time and len(policy.labels) == 2):
        raise InputError('time, one label for the event and tasks = ["survival"] go together.')
    if policy.classes and (policy.targets or 1) > 1:
        raise InputError("classes is for one label an example, and targets for several. Drop one.")
    for key in (key for key in _SUM_KEYS if key in values and not policy.allows_masking):
        raise InputError(f'{key} is for secure sums. Add "distributed" to trust, or drop {key}.')
    if policy.epoch_hours is not None and policy.max_releases is None:
        raise InputError("epoch_hours only says when max_releases renews. Set that, or drop it.")
    return policy


def _check_form(policy: Policy, keys: Collection[str]) -> None:
    if policy.text is not None:
        return _check_text(policy, keys)
    if "max_length" in keys or isinstance(policy.classes, list):
        raise InputError("max_length and names of classes are for text. Set text, or drop them.")
    if any(map(is_pretrained, policy.models)) or any(t in TOKEN_TASKS for t in policy.tasks):
        raise InputError("A pretrained model and its tasks need text. Name its column in text.")
    has_schema = policy.schema is not None
    is_table = has_schema or (policy.label is not None and policy.input_shape is None)
    for key in (key for key in _TABLE_KEYS if key in keys and not is_table):
        raise InputError(
            f"{key} is for a table, which has a label or a schema, and no input_shape. Correct "
            f"those, or drop {key}."
        )
    for key in (key for key in _ARRAY_KEYS if key in keys and is_table):
        raise InputError(f"{key} is for an .npz file, and the policy describes a table. Drop it.")
    for key in (key for key in ("columns", "ignore") if key in keys and has_schema):
        raise InputError(f"{key} is for a table without a schema. Say it there, and drop {key}.")
    if policy.is_raw and policy.header is False and policy.columns is None:
        raise InputError("header = false leaves the columns without names. List them in columns.")
    if policy.raw and policy.vocabulary:
        raise InputError("raw is for values to scale, and vocabulary for token ids. Drop one.")
    if policy.raw == "pixels" and len(policy.input_shape or ()) not in (2, 3):
        raise InputError('raw = "pixels" needs the input_shape of one image, such as [28, 28].')


def _check_text(policy: Policy, keys: Collection[str]) -> None:
    for key in ("schema", *_TABLE_KEYS, *_ARRAY_KEYS):
        if key in keys and key not in _BESIDE_TEXT:
            raise InputError(f"{key} has no use beside text. Drop it.")
    if not policy.models or not all(map(is_pretrained, policy.models)):
        raise InputError(
            f'text needs pretrained models alone, as in models = [{{{PRETRAINED} = "FOLDER"}}].'
        )
    if not all(task in ("classification", *TOKEN_TASKS) for task in policy.tasks):
        raise InputError(f"text is for the tasks classification, {', '.join(TOKEN_TASKS)}.")
