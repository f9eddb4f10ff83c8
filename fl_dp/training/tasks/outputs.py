"""How a built-in task calls a model, and what its outputs show of how they were made."""

import inspect
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fl_dp.base.hugging_face import transformer_in

_AFTERTHOUGHTS = (
    *("Squeeze", "Unsqueeze", "View", "Reshape", "Select", "Slice"),
    *("ToCopy", "Clone", "Clamp"),
)
# No token has this id.
_PADDING = -1


class Arguments(NamedTuple):
    """What a model's `forward` takes."""

    names: set[str]
    any_keyword: bool
    by_position: float


def outputs_of(model: nn.Module, inputs: Any) -> Any:
    """A dict goes in by keyword and a tuple by position, as far as `forward` takes them."""
    if (decoder := _without_padding(model)) is not None:
        return _by_last_token(model, decoder, inputs)
    return _called(model, inputs)


def keywords_for(model: nn.Module, inputs: Mapping[str, Any]) -> dict[str, Any]:
    names, any_keyword, _ = arguments_of(model)
    return {key: value for key, value in inputs.items() if any_keyword or key in names}


def arguments_of(model: Any) -> Arguments:
    """Those of the model itself, inside what compiles it or spreads it over GPUs."""
    while isinstance(model, nn.DataParallel) or "_orig_mod" in vars(model).get("_modules", ()):
        model = model.module if isinstance(model, nn.DataParallel) else model._orig_mod
    if isinstance(model, torch.jit.ScriptModule):
        _, *taken = model._c._get_method("forward").schema.arguments
        return Arguments({argument.name for argument in taken}, False, len(taken))
    kind: Any = type(model)
    return _arguments(kind)


def named_logits(outputs: Any) -> Tensor | None:
    is_dict = isinstance(outputs, Mapping)
    return outputs.get("logits") if is_dict else getattr(outputs, "logits", None)


def ends_in(outputs: Tensor, operation: str) -> bool:
    """Whether `operation` made `outputs`, but for a change of shape or a clamp."""
    step = outputs.grad_fn
    while step is not None and step.name().startswith(_AFTERTHOUGHTS):
        step = step.next_functions[0][0]
    return step is not None and step.name().startswith(operation)


def steps_of(result: Tensor) -> Iterator[Any]:
    """Each node of the graph that made `result`."""
    seen, waiting = set(), [result.grad_fn]
    while waiting:
        step = waiting.pop()
        if step is not None and step not in seen:
            seen.add(step)
            waiting += [following for following, _ in step.next_functions]
            yield step


def weights_in(result: Tensor) -> set[int]:
    leaves = (getattr(step, "variable", None) for step in steps_of(result))
    return {id(leaf) for leaf in leaves if isinstance(leaf, nn.Parameter)}


def _called(model: nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, Tensor):
        return model(inputs)
    if isinstance(inputs, Mapping):
        if keywords := keywords_for(model, inputs):
            return model(**keywords)
        tensors = [value for value in inputs.values() if isinstance(value, Tensor)]
        return model(tensors[0] if len(tensors) == 1 else inputs)
    several = isinstance(inputs, tuple) and arguments_of(model).by_position > 1
    return model(*inputs) if several else model(inputs)


def _without_padding(model: nn.Module) -> Any:
    """The decoder in `model`, if it classifies sequences and knows no token for padding."""
    inner = transformer_in(model)
    if inner is None or "score" not in inner._modules or "Sequence" not in type(inner).__name__:
        return None
    return inner if getattr(inner.config.get_text_config(), "pad_token_id", None) is None else None


def _by_last_token(model: nn.Module, decoder: Any, inputs: Any) -> Any:
    """It takes the last token that is no padding. Any real id for that could also end a text."""
    if isinstance(inputs, Mapping) and {"input_ids", "attention_mask"} <= inputs.keys():
        ids = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, _PADDING)
        inputs = {**inputs, "input_ids": ids}
    settings, table = vars(decoder.config.get_text_config()), decoder.get_input_embeddings()
    settings["pad_token_id"] = _PADDING
    try:
        with table.register_forward_pre_hook(lambda _, given: given[0].clamp(min=0)):
            return _called(model, inputs)
    finally:
        settings["pad_token_id"] = None


@lru_cache(maxsize=32)
def _arguments(kind: type[nn.Module]) -> Arguments:
    _, *taken = inspect.signature(kind.forward).parameters.values()
    kinds = [parameter.kind for parameter in taken]
    positions = torch.inf if inspect.Parameter.VAR_POSITIONAL in kinds else len(taken)
    return Arguments({p.name for p in taken}, inspect.Parameter.VAR_KEYWORD in kinds, positions)
