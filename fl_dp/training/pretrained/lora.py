"""LoRA (Hu et al. 2022) through peft, and an adapter in the files that peft loads."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from fl_dp.base.config.schema import LoraConfig
from fl_dp.base.errors import InputError
from fl_dp.base.hugging_face import is_adapted, is_conv1d, library, loading, transformer_in
from fl_dp.data.keys import listed

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_ALL_LINEAR = "all-linear"


def with_lora(
    model: nn.Module, settings: LoraConfig, new: Collection[str] = (), revision: str | None = None
) -> nn.Module:
    """`model`, changed in place and wrapped. Its head, and any layer with `new` tensors, train."""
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
    """With the tensors of `state`. None if the adapter would lack one that was `trained`."""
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
    inner = transformer_in(model)
    if inner is not None and inner.can_generate() and not inner.config.is_encoder_decoder:
        return "CAUSAL_LM"
    return "SEQ_CLS" if type(model).__name__.endswith("SequenceClassification") else None
