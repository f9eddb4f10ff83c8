"""A pretrained model, its tokeniser and its preprocessing, from the hub or from a folder.

None of the code that a repository holds or names is ever run.
"""

import copy
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch

from fl_dp.base.atomic import expanded
from fl_dp.base.config.schema import PretrainedConfig
from fl_dp.base.errors import InputError
from fl_dp.base.hugging_face import library, loading

Head = Literal["language_model", "text", "images"]

_AUTO_CLASSES = {
    "language_model": "AutoModelForCausalLM",
    "text": "AutoModelForSequenceClassification",
    "images": "AutoModelForImageClassification",
}
_REMEDY = (
    "model.pretrained must be a model's name on the hub, or a folder that save_pretrained wrote. "
    "Check it, model.revision and the network."
)


@dataclass(frozen=True)
class Base:
    # A name on the hub, or the whole path of a folder.
    name: str
    # The commit, for a model from the hub.
    revision: str | None = None

    @classmethod
    def of(cls, settings: PretrainedConfig) -> "Base":
        """Pinned to one commit, so that each later load gets the same files."""
        hub = library("transformers.utils.hub")
        library("peft")
        if not settings.pretrained:
            raise InputError(
                "model=huggingface needs model.pretrained: a name on the hub, such as "
                "distilbert/distilgpt2, or a folder."
            )
        name, folder = settings.pretrained, expanded(settings.pretrained)
        if folder.is_dir():
            _check_folder(folder, settings.revision)
            return cls(str(folder.resolve()))
        if folder.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            raise InputError(f"model.pretrained={name}: there is no such folder. Check the path.")
        with loading(f"the model {name}", _REMEDY):
            file = hub.cached_file(name, "config.json", revision=settings.revision)
        if file is None:
            raise InputError(f"The model {name} has no config.json. {_REMEDY}")
        return cls(name, hub.extract_commit_hash(file, None))

    @cached_property
    def settings(self) -> Any:
        """The model's own config."""
        return self._loaded("AutoConfig", "the config")

    @property
    def takes_images(self) -> bool:
        transformers = library("transformers")
        return type(self.settings) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self._loaded("AutoTokenizer", "the tokeniser")
        # Without its files, transformers makes one that knows only the special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(
                f"{self.name} has no tokeniser. Save the model's own there, with "
                "tokenizer.save_pretrained."
            )
        tokenizer.truncation_side = "right"
        return tokenizer

    @cached_property
    def image_processor(self) -> Any:
        return self._loaded("AutoImageProcessor", "the preprocessing")

    def model(self, head: Head, outputs: int, *, dropout: bool = True) -> tuple[Any, set[str]]:
        """In float32, with the names of the tensors that are new, and not the checkpoint's."""
        settings = copy.deepcopy(self.settings)
        # A config may name an attention kernel on the hub.
        settings._attn_implementation = None
        settings.use_cache = False
        if head != "language_model" and settings.num_labels != outputs:
            settings.num_labels = outputs
        for key, value in vars(settings).items() if not dropout else ():
            if "drop" in key and isinstance(value, float):
                setattr(settings, key, 0.0)
        model, found = self._loaded(
            _AUTO_CLASSES[head],
            f"a {'causal language model' if head == 'language_model' else 'classifier'}",
            config=settings,
            dtype=torch.float32,
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        return model, {*found["missing_keys"], *(name for name, *_ in found["mismatched_keys"])}

    def _loaded(self, auto_class: str, what: str, **options: Any) -> Any:
        with loading(f"{what} of {self.name}", _REMEDY):
            return getattr(library("transformers"), auto_class).from_pretrained(
                self.name, revision=self.revision, trust_remote_code=False, **options
            )


def _check_folder(folder: Path, revision: str | None) -> None:
    if revision is not None:
        raise InputError(f"model.revision is for the hub, and {folder} is a folder. Leave it out.")
    if (folder / "adapter_config.json").exists():
        raise InputError(
            f"{folder} holds an adapter, and no whole model. Name its base model and go on from "
            "the run's model.pt with finetune.weights, or merge the adapter and save that."
        )
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} has no config.json. {_REMEDY}")
