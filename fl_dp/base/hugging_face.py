"""The libraries of the `hf` extra, and how to know their models without importing them."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import nn

from fl_dp.base.errors import InputError, cause_of, is_out_of_memory

_EXTRA = ("transformers", "peft", "safetensors", "datasets")
# Or else transformers asks a remote service to convert a model that has only .bin weights.
_NO_CONVERSION = "DISABLE_SAFETENSORS_CONVERSION"


def library(name: str) -> Any:
    """Import a library of the `hf` extra, or say how to install it."""
    if find_spec(name.partition(".")[0]) is None:
        lacking = ", ".join(each for each in _EXTRA if find_spec(each) is None)
        raise InputError(
            f"Hugging Face's models and data need the extra hf, and this Python lacks {lacking}. "
            "In fl-dp's folder, run: pip install '.[hf]'"
        )
    return import_module(name)


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the libraries' bars, logs and warnings inside."""
    logging = library("transformers").logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


@contextmanager
def loading(what: str, remedy: str) -> Iterator[None]:
    """Load `quietly`, and turn what the libraries raise into one line."""
    is_set = _NO_CONVERSION in os.environ
    os.environ.setdefault(_NO_CONVERSION, "1")
    try:
        with quietly():
            yield
    except Exception as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        reason = " ".join(cause_of(error).split())[:300]
        raise InputError(f"Cannot load {what} ({reason}). {remedy}") from error
    finally:
        if not is_set:
            os.environ.pop(_NO_CONVERSION, None)


def is_adapted(model: nn.Module) -> bool:
    """Whether peft has wrapped it."""
    return _descends_from(model, "peft", "PeftModel")


def transformer_in(model: object) -> Any:
    """The model of transformers that `model` is or that peft wrapped in it, or else None."""
    inner: Any = model
    if isinstance(model, nn.Module) and is_adapted(model):
        inner = inner.get_base_model()
    return inner if _descends_from(inner, "transformers", "PreTrainedModel") else None


def is_causal_language_model(model: object) -> bool:
    inner = transformer_in(model)
    return inner is not None and inner.can_generate() and not inner.config.is_encoder_decoder


def is_text_to_text(model: object) -> bool:
    """Whether it has an encoder for tokens, and not for sound or pictures, and a decoder."""
    inner = transformer_in(model)
    writes = inner is not None and inner.can_generate() and inner.config.is_encoder_decoder
    return bool(writes and inner.main_input_name == "input_ids")


def is_tagger(model: object) -> bool:
    return type(transformer_in(model)).__name__.endswith("ForTokenClassification")


def is_library_layer(layer: nn.Module) -> bool:
    return type(layer).__module__.partition(".")[0] in ("torch", "transformers", "peft")


def is_conv1d(layer: nn.Module) -> bool:
    """Whether it is GPT-2's linear layer, whose weight is transposed."""
    return type(layer).__name__ == "Conv1D" and is_library_layer(layer)


def _descends_from(value: object, package: str, name: str) -> bool:
    return any(
        kind.__name__ == name and kind.__module__.startswith(f"{package}.")
        for kind in type(value).__mro__
    )
