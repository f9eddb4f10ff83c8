"""`preparation.json`: all that it takes, beside `model.pt`, to predict. Reading needs no torch."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from fl_dp.base.atomic import write_text
from fl_dp.base.config.schema import Precision
from fl_dp.base.errors import InputError
from fl_dp.results.folder import MODEL, PREPARATION
from fl_dp.results.schema import first_problem

PREPARATION_FORMAT = 1
_SEAL = "sha256"
# What a statement is made from. A resumed run changes at least one of them with its ε.
_STATED_KEYS = (
    *("status", "rounds_completed", "privacy", "risk", "per_client", "guarantee_revision"),
    *("seeded_noise", "noise_multiplier", "laplace_scale"),
    *("caveats", "warnings", "config", "versions"),
)
_LATER_KEYS = ("notes", "deployment", "date", "losses", "private_scores", "coefficients")
# Stored only where they are set.
_OPTIONAL_KEYS = (
    *("base", "max_length", "pair", "adapter_sha256", "onnx_sha256"),
    *("group_norm", "personal_layers"),
)

TaskName = Literal[
    "classification", "multilabel", "regression", "survival", "language_model", "seq2seq", "tagging"
]
Size = Annotated[int, Field(ge=1, lt=2**31)]


class _Part(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True)


class StoredModule(_Part):
    """A model or its features: a built-in one by `name`, or else the user's own."""

    name: str | None = None
    # For messages, and to compare with what the user names. It is never imported unasked.
    factory: str | None = None
    arguments: dict[str, Any] = {}
    # The names of arguments that are not stored.
    withheld: list[str] = []

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        if "_target_" not in settings:
            return cls(name=settings.get("name"))
        given = {key: value for key, value in settings.items() if key != "_target_"}
        plain = {key: value for key, value in given.items() if _is_plain(key, value)}
        withheld = sorted(given.keys() - plain.keys())
        return cls(factory=settings["_target_"], arguments=plain, withheld=withheld)

    @model_validator(mode="after")
    def _holds_plain_arguments(self) -> Self:
        if not all(_is_plain(key, value) for key, value in self.arguments.items()):
            raise ValueError("an argument is more than numbers and words")
        return self


class StoredBaseline(_Part):
    """The hazard at a time is that of its interval, times the exponential of `slope` × output."""

    # Where each interval but the last ends.
    times: list[float]
    hazards: list[float]
    slope: float


class StoredTask(_Part):
    """How to read the model's outputs."""

    # None where only the user's own task or loss knows what they mean.
    name: TaskName | None = None
    classes: list[str] = []
    target_names: list[str] = []
    # Each target's mean and deviation, if it was standardised.
    target_scale: list[Annotated[list[float], Field(min_length=2, max_length=2)]] = []
    # As in `Supervised`.
    output: Annotated[int, Field(ge=0)] = 0
    probabilities: bool = False
    # Under `task=survival`, unless the hazard is taken to be constant.
    baseline: StoredBaseline | None = None

    @property
    def output_scale(self) -> list[list[float]]:
        """What turns outputs into the user's units."""
        return self.target_scale if self.name == "regression" else []


class StoredBase(_Part):
    """The pretrained model that `model.pt` is a part of."""

    # On the hub, or the path of a folder. An export has no path.
    name: str | None
    revision: str | None
    digest: str
    head: Literal["language_model", "text", "images", "tagging", "seq2seq"]
    # As `finetune.lora`.
    lora: dict[str, Any]


class Preparation(_Part):
    format: int = PREPARATION_FORMAT
    # Whether any of this was taken from the data, and so lies outside the guarantee.
    from_data: bool = False
    # None where the examples came as the model takes them.
    encoding: dict[str, Any] | None = None
    features: StoredModule = StoredModule(name="none")
    # Of one example after its features. None unless that is one tensor of a fixed shape.
    input_shape: list[Size] | None = None
    integer_inputs: bool = False
    model: StoredModule = StoredModule()
    # Whether GroupNorm took the place of its BatchNorm.
    group_norm: bool = False
    # Whether some of its layers stayed with the clients, and are here as they began.
    personal_layers: bool = False
    # How many a built-in model gives.
    outputs: Size | None = None
    precision: Precision = "float32"
    task: StoredTask = StoredTask()
    base: StoredBase | None = None
    # Where the model takes tokens: the most that a text gives.
    max_length: Size | None = None
    # What the two texts were called, where an example is a pair.
    pair: list[str] = []
    # Of each file in `adapter/`.
    adapter_sha256: dict[str, str] = {}
    model_sha256: str
    # Of an export's `model.onnx`.
    onnx_sha256: str | None = None
    # It ties a run's files together. An export has none, as it is a digest of the seed too.
    result_sha256: str | None = None

    def save(self, folder: Path) -> None:
        unused: dict[str, Any] = {key: True for key in _OPTIONAL_KEYS if not getattr(self, key)}
        unused |= {} if self.task.baseline else {"task": {"baseline"}}
        stored = self.model_dump(exclude=unused)
        stored[_SEAL] = _seal_on(stored)
        write_text(folder / PREPARATION, json.dumps(stored, indent=2) + "\n")

    def check_model(self, stored: bytes, folder: Path) -> None:
        if hashlib.sha256(stored).hexdigest() != self.model_sha256:
            raise InputError(
                f"{folder / MODEL} is not the model that {PREPARATION} was written for. Copy the "
                "whole folder again or, if it is a run's, rewrite both with "
                f"`fl-dp resume={folder}`."
            )


def read_preparation(folder: Path) -> Preparation | None:
    path = folder / PREPARATION
    if not path.exists():
        return None
    try:
        text = path.read_text("utf-8-sig")
        stored = json.loads(text)
    except (OSError, ValueError, RecursionError) as error:
        raise damaged(folder, str(error)) from None
    if not isinstance(stored, dict) or type(stored.get("format")) is not int:
        raise damaged(folder, "it states no format")
    if stored["format"] != PREPARATION_FORMAT:
        raise InputError(f"{path} has the unknown format {stored['format']}. Upgrade fl-dp.")
    try:
        preparation = Preparation.model_validate(stored)
    except ValidationError as error:
        raise damaged(folder, first_problem(error)) from None
    # Those of version 0.2 have none.
    if _SEAL in stored and stored[_SEAL] != _seal_on(stored):
        raise InputError(
            f"{path} has been changed since fl-dp wrote it, so the model's inputs or answers could "
            f"be wrong. Copy it again, or have a run rewrite its own with `fl-dp resume={folder}`."
        )
    return preparation


def _seal_on(stored: Mapping[str, Any]) -> str:
    sealed = {key: value for key, value in stored.items() if key != _SEAL}
    return hashlib.sha256(json.dumps(sealed, sort_keys=True).encode()).hexdigest()


def damaged(folder: Path, cause: str) -> InputError:
    return InputError(f"{folder / PREPARATION} is not as fl-dp wrote it ({cause}). Copy it again.")


def model_bytes(folder: Path) -> bytes:
    try:
        return (folder / MODEL).read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot read {folder / MODEL}: {error.strerror}. Copy the whole folder."
        ) from None


def result_digest(record: Mapping[str, Any]) -> str:
    """Digest what a statement takes from `result.json`, as it is stored."""
    keys = (*_STATED_KEYS, *(key for key in _LATER_KEYS if key in record))
    return hashlib.sha256(json.dumps([*map(record.get, keys)]).encode()).hexdigest()


def _is_plain(key: str, value: Any) -> bool:
    """Whether an argument is safe to store: no seed, no path, and nothing that Hydra would run."""
    if not key.isidentifier() or key.startswith("_") or "seed" in key.lower():
        return False
    if isinstance(value, list):
        return all(_is_plain(key, each) for each in value)
    if isinstance(value, str):
        return bool(re.fullmatch(r"[\w-]*", value))
    return value is None or isinstance(value, int | float)
