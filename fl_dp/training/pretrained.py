"""Pretrained models from Hugging Face's hub or a folder, with a task's head and LoRA.

None of the code that a repository holds or names is ever run.
"""

import copy
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fl_dp.base.atomic import expanded
from fl_dp.base.config.schema import FinetuneConfig, LoraConfig, PretrainedConfig
from fl_dp.base.errors import InputError
from fl_dp.base.hugging_face import (
    is_adapted,
    is_causal_language_model,
    is_conv1d,
    is_tagger,
    is_text_to_text,
    library,
    loading,
    transformer_in,
)
from fl_dp.base.notes import Note
from fl_dp.data.keys import listed
from fl_dp.privacy.copying.checksums import digest_of
from fl_dp.training.models import load_weights, seeded_weights, stored_weights

Head = Literal["language_model", "text", "images", "tagging", "seq2seq"]

PRETRAINED_CAVEAT = Note("pretrained_model")
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_ALL_LINEAR = "all-linear"
# What loads each head, and what a message calls it.
_AUTO_CLASSES = {
    "language_model": ("AutoModelForCausalLM", "a causal language model"),
    "text": ("AutoModelForSequenceClassification", "a classifier"),
    "images": ("AutoModelForImageClassification", "a classifier"),
    "tagging": ("AutoModelForTokenClassification", "a tagger"),
    "seq2seq": ("AutoModelForSeq2SeqLM", "an encoder and a decoder"),
}
_REMEDY = (
    "model.pretrained must be a model's name on the hub, or a folder that save_pretrained wrote. "
    "Check it, model.revision and the network."
)


@dataclass(frozen=True)
class Base:
    """A pretrained model as it was published, with its tokeniser and its preprocessing."""

    # A name on the hub, or the whole path of a folder.
    name: str
    # The commit, for a model from the hub.
    revision: str | None = None

    @classmethod
    def of(cls, settings: PretrainedConfig) -> "Base":
        """Find the model and pin it to one commit, so that each later load gets the same files."""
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

    @property
    def is_text_to_text(self) -> bool:
        return type(self.settings) in library("transformers").MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING

    @property
    def can_be_causal(self) -> bool:
        return type(self.settings) in library("transformers").MODEL_FOR_CAUSAL_LM_MAPPING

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
        """Load it in float32. Also return the names of the tensors that the checkpoint lacks."""
        settings = copy.deepcopy(self.settings)
        # A config may name an attention kernel on the hub.
        settings._attn_implementation = None
        settings.use_cache = False
        if outputs and settings.num_labels != outputs:
            settings.num_labels = outputs
        for key, value in vars(settings).items() if not dropout else ():
            if "drop" in key and isinstance(value, float):
                setattr(settings, key, 0.0)
        model, found = self._loaded(
            *_AUTO_CLASSES[head],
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
    if (folder / ADAPTER_CONFIG).exists():
        raise InputError(
            f"{folder} holds an adapter, and no whole model. Name its base model and go on from "
            "the run's model.pt with finetune.weights, or merge the adapter and save that."
        )
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} has no config.json. {_REMEDY}")


@dataclass(frozen=True)
class Pretrained:
    """What a run records of its base, so that it need store only the tensors of its own."""

    base: Base
    head: Head
    outputs: int
    # Of the tensors that came from the base.
    digest: str
    # The tensors that the base supplies, or that nothing uses, unless they are trained.
    supplied: frozenset[str]

    def own_part(self, state: Mapping[str, Tensor], trained: Collection[str]) -> dict[str, Tensor]:
        return {n: t for n, t in state.items() if n in trained or n not in self.supplied}

    def as_json(self) -> dict[str, Any]:
        return {"name": self.base.name, "revision": self.base.revision, "digest": self.digest}


def build_pretrained(
    base: Base,
    head: Head,
    outputs: int,
    finetune: FinetuneConfig,
    *,
    seed: int = 0,
    dropout: bool = True,
) -> tuple[nn.Module, Pretrained]:
    """Load `base` with this head, and with the adapter and the weights that `finetune` asks for."""
    with seeded_weights(seed):
        model, new = base.model(head, outputs, dropout=dropout)
        state = model.state_dict(keep_vars=True)
        loaded = {name: tensor for name, tensor in sorted(state.items()) if name not in new}
        if 2 * sum(map(Tensor.numel, loaded.values())) < sum(
            tensor.numel() for tensor in model.base_model.state_dict().values()
        ):
            raise InputError(
                f"{base.name} lacks most of the weights of its {type(model).__name__}, such as "
                f"{listed(sorted(new), most=4)}. Check that its files belong together."
            )
        _choose_padding(model, base, head)
        model = with_lora(model, finetune.lora, new, base.revision)
    theirs = set(map(id, loaded.values()))
    supplied = {
        name
        for name, tensor in model.state_dict(keep_vars=True).items()
        # peft keeps the head as it first was, beside the one that trains.
        if id(tensor) in theirs or ".original_module." in name
    }
    if finetune.weights:
        supplied -= _load_own_part(model, finetune.weights, supplied)
    return model, Pretrained(base, head, outputs, digest_of(*loaded.values()), frozenset(supplied))


def _choose_padding(model: Any, base: Base, head: Head) -> None:
    """Name a token for padding, by which a decoder finds the last token, which it classifies."""
    if head == "text" and getattr(model.config, "pad_token_id", None) is None:
        known = (base.tokenizer.pad_token_id, base.tokenizer.eos_token_id, 0)
        model.config.pad_token_id = next(token for token in known if token is not None)


def _load_own_part(model: nn.Module, path: str, supplied: set[str]) -> set[str]:
    """Load an earlier run's `model.pt`, and return the names in it."""
    state = model.state_dict()
    stored = stored_weights(path, state)
    own = stored if isinstance(stored, Mapping) else {}
    load_weights(
        model, path, {name: state[name] for name in supplied} | dict(own) if own else stored
    )
    return set(own)


# LoRA (Hu et al. 2022), through peft


def with_lora(
    model: nn.Module, settings: LoraConfig, new: Collection[str] = (), revision: str | None = None
) -> nn.Module:
    """Change `model` in place and wrap it. Its head, and any layer with `new` tensors, train."""
    if settings.rank is None:
        return model
    if is_adapted(model):
        raise InputError("The model has an adapter already. Leave finetune.lora.rank out.")
    peft, whole = library("peft"), _trained_whole(model, new)
    lora = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,
        target_modules=_targets(model, settings.targets),
        modules_to_save=whole or None,
        task_type=_task_type(model),
    )
    with loading("LoRA into the model", "Check finetune.lora.targets."):
        adapted: nn.Module = peft.get_peft_model(model, lora, revision=revision)
    for name, weight in adapted.named_parameters():
        # peft starts an embedding's adapter the other way round, with A at zero.
        if settings.freeze_a and {"lora_A", "lora_embedding_B"} & {*name.split(".")}:
            weight.requires_grad_(False)
    return adapted


def adapter_files(
    model: Any, state: Mapping[str, Tensor], trained: Collection[str]
) -> dict[str, bytes] | None:
    """Return peft's files for `state`, or None if they would lack a tensor that was `trained`."""
    tensors = library("peft").get_peft_model_state_dict(
        model, dict(state), model.active_adapter, save_embedding_layers=False
    )
    held = set(map(id, tensors.values()))
    if not all(id(state[name]) in held for name in trained):
        return None
    apart = {name: tensor.clone().contiguous() for name, tensor in tensors.items()}
    settings = model.active_peft_config.to_dict() | {"inference_mode": True}
    return {
        ADAPTER_CONFIG: json.dumps(settings, indent=2, sort_keys=True, default=sorted).encode(),
        ADAPTER_WEIGHTS: library("safetensors.torch").save(apart, {"format": "pt"}),
    }


def _targets(model: nn.Module, named: list[str]) -> list[str] | str:
    if named == [_ALL_LINEAR]:
        return _ALL_LINEAR
    layers = dict(model.named_modules())
    # peft passes over a name that matches nothing, as long as another does.
    for target in named:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            kinds = nn.Linear | nn.Conv2d
            linear = (n for n, m in layers.items() if isinstance(m, kinds) or is_conv1d(m))
            endings = dict.fromkeys(name.rpartition(".")[2] for name in linear)
            raise InputError(
                f"finetune.lora.targets: no layer's name ends in {target!r}. Choose from "
                f"{listed(list(endings), most=16)}, or {_ALL_LINEAR}."
            )
    usual = library("peft.utils").TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    inner = transformer_in(model)
    if chosen := named or (inner and usual.get(inner.config.model_type)):
        return list(chosen)
    if inner is None or any(
        isinstance(layer, nn.Linear) or is_conv1d(layer) for layer in inner.base_model.modules()
    ):
        return _ALL_LINEAR
    # Such as a ResNet, whose one linear layer is its head.
    return [n for n, layer in layers.items() if isinstance(layer, nn.Conv2d) and layer.groups == 1]


def _trained_whole(model: nn.Module, new: Collection[str]) -> list[str]:
    inner = transformer_in(model)
    heads = [
        name
        for name, layer in model.named_children()
        if inner is not None
        and "Classification" in type(inner).__name__
        and layer is not inner.base_model
        and list(layer.parameters())
    ]
    others = {name.rpartition(".")[0] for name in new if name.partition(".")[0] not in heads}
    return heads + sorted(others)


def _task_type(model: nn.Module) -> str | None:
    if is_causal_language_model(model):
        return "CAUSAL_LM"
    if is_text_to_text(model):
        return "SEQ_2_SEQ_LM"
    if is_tagger(model):
        return "TOKEN_CLS"
    return "SEQ_CLS" if type(model).__name__.endswith("SequenceClassification") else None
