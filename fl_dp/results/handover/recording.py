"""Write the `preparation.json` of a run, once its model and result are written."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from fl_dp.base.errors import InputError
from fl_dp.data.encoding import Encoding, encoding_from
from fl_dp.data.examples import Data, Examples
from fl_dp.federation.recipe import Recipe
from fl_dp.results.folder import ADAPTER, ADAPTER_FILES, MODEL, RESULT
from fl_dp.results.handover.preparation import (
    Preparation,
    StoredBase,
    StoredBaseline,
    StoredModule,
    StoredTask,
    read_preparation,
    result_digest,
)
from fl_dp.training.models import architecture
from fl_dp.training.pretrained import Pretrained
from fl_dp.training.tasks.base import Task
from fl_dp.training.tasks.builtin import Classification, Multilabel, Regression
from fl_dp.training.tasks.feeds import TokenFeed
from fl_dp.training.tasks.language import LanguageModel, Seq2Seq
from fl_dp.training.tasks.supervised import Supervised
from fl_dp.training.tasks.survival import Survival
from fl_dp.training.tasks.tagging import Tagging

_TASK_NAMES = {
    LanguageModel: "language_model",
    Seq2Seq: "seq2seq",
    Tagging: "tagging",
    Classification: "classification",
    Multilabel: "multilabel",
    Regression: "regression",
    Survival: "survival",
}


def write_preparation(
    folder: Path,
    recipe: Recipe | None = None,
    data: Data | None = None,
    pretrained: Pretrained | None = None,
    baseline: dict[str, Any] | None = None,
) -> None:
    """Write the file. Without a recipe and data, it only ties `model.pt` to the result."""
    record = json.loads((folder / RESULT).read_bytes())
    model_sha256 = _sha256(folder / MODEL)
    known = {} if recipe is None or data is None else _parts(recipe, data, record["given"])
    known["personal_layers"] = bool(recipe and recipe.config.personal.layers)
    if baseline is not None:
        known["task"] = known["task"].model_copy(update={"baseline": StoredBaseline(**baseline)})
    if recipe is not None and pretrained is not None:
        lora = asdict(recipe.config.finetune.lora)
        known["base"] = StoredBase(**pretrained.as_json(), head=pretrained.head, lora=lora)
        known["outputs"] = pretrained.outputs or None
    known["adapter_sha256"] = {
        name: _sha256(path) for name in ADAPTER_FILES if (path := folder / ADAPTER / name).exists()
    }
    Preparation(**known, model_sha256=model_sha256, result_sha256=result_digest(record)).save(
        folder
    )


def edited_weights(folder: Path) -> list[Path]:
    """Return the files of weights that differ from what the run wrote when it last ended."""
    digests = {}
    with suppress(InputError):
        if stored := read_preparation(folder):
            digests = {folder / ADAPTER / Path(n).name: d for n, d in stored.adapter_sha256.items()}
            digests[folder / MODEL] = stored.model_sha256
    return [path for path, digest in digests.items() if path.is_file() and _sha256(path) != digest]


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def meaning_of(data: Data) -> dict[str, str]:
    """Digest what the model's inputs and outputs stand for, under the words that name each part."""
    return _meaning(data.encoding, data.classes, data.target_names, data.target_scale)


def recorded_meaning(folder: Path) -> dict[str, str] | None:
    """Return the same from `preparation.json`, if that can be read and has the data's encoding."""
    with suppress(InputError):
        if (stored := read_preparation(folder)) and stored.encoding is not None:
            task, encoding = stored.task, encoding_from(stored.encoding)
            return _meaning(encoding, task.classes, task.target_names, task.target_scale)
    return None


def _meaning(
    encoding: Encoding | None, classes: Sequence[str], targets: Sequence[str], scale: Any
) -> dict[str, str]:
    inputs = {} if encoding is None else encoding.as_json() | {"public": None}
    parts = {
        # A table's columns that are no input may come and go.
        "names, units or categories of the inputs": inputs.get("fields", inputs),
        "names of the classes": classes,
        "names or units of the targets": [targets, scale],
    }
    return {part: _digest(value) for part, value in parts.items()}


def _digest(value: Any) -> str:
    # Another processor may round a mean's last digits otherwise.
    rounded = json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.6g}"))
    return hashlib.sha256(json.dumps(rounded, sort_keys=True).encode()).hexdigest()


def _parts(recipe: Recipe, data: Data, given: dict[str, str]) -> dict[str, Any]:
    config, task, encoding = recipe.config, recipe.network.task, data.encoding
    model = StoredModule() if "model" in given else StoredModule.of(architecture(config.model))
    parts: dict[str, Any] = {
        "from_data": (encoding is not None and not encoding.public)
        or any(note.kind.in_preparation for note in data.caveats),
        "encoding": None if encoding is None else encoding.as_json(),
        "features": StoredModule.of(config.features or {"name": "none"}),
        "model": model,
        "group_norm": recipe.network.batch_norm == "group_norm",
        "precision": config.precision,
        "task": _stored_task(task, data, _names_classes(recipe, given)),
    }
    if isinstance(feed := getattr(task, "feed", None), TokenFeed):
        parts |= {"max_length": feed.max_length, "pair": list(feed.pair)}
    if config.is_pretrained or feed is not None:
        return parts
    if (inputs := _some_inputs(recipe, data, model)) is not None:
        parts["input_shape"] = list(inputs.shape[1:])
        parts["integer_inputs"] = model.name is None and not inputs.is_floating_point()
    if model.name is not None:
        *_, last_layer = recipe.network.module.children()
        parts["outputs"] = last_layer.out_features
    return parts


def _some_inputs(recipe: Recipe, data: Data, model: StoredModule) -> Tensor | None:
    """Return a batch of inputs if all have one shape, which lazy examples need not."""
    if isinstance(data.held_out, Examples):
        return data.held_out.inputs
    if model.name is not None:
        # A set that cannot be read may be what ended the run.
        with suppress(Exception):
            leaves = tree_leaves(recipe.network.batch(data.held_out[:1]))
            return next(leaf for leaf in leaves if isinstance(leaf, Tensor))
    return None


def _names_classes(recipe: Recipe, given: dict[str, str]) -> bool:
    """Whether the data names the classes. With the user's own Datasets and model it need not."""
    config = recipe.config
    own_model = "model" in given or "_target_" in config.model
    return not (own_model and "train_data" in given) or bool(config.data.classes)


def _stored_task(task: Task, data: Data, names_classes: bool) -> StoredTask:
    """Describe the task. One with a label for each position gets no name, as it fits no table."""
    name: Any = _TASK_NAMES.get(type(task))
    form = task if isinstance(task, Supervised) else Supervised()
    if isinstance(task, Classification) and not task.single_labels:
        labels = data.known_labels
        name = name if labels is not None and labels.is_floating_point() else None
    classes = task.classes if isinstance(task, Classification) else data.classes
    return StoredTask(
        name=name,
        classes=list(classes) if names_classes else [],
        target_names=list(data.target_names),
        target_scale=[list(scale) for scale in data.target_scale],
        output=form.output,
        probabilities=form.probabilities,
    )
