"""Join the parts of the graph, describe it, and try it before anyone gets it."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
import torch
from numpy.typing import NDArray

from fl_dp.base.errors import InputError
from fl_dp.data.arrays import ArrayEncoding
from fl_dp.data.encoding import encoding_from
from fl_dp.data.images.features import feature_module, features_of
from fl_dp.data.tables.encoding import Choice, TableEncoding
from fl_dp.privacy.copying.generators import seeded
from fl_dp.results.handover.fed import is_fed
from fl_dp.results.handover.model import model_from
from fl_dp.results.handover.onnx.answers import add_answers
from fl_dp.results.handover.onnx.graph import Graph
from fl_dp.results.handover.onnx.inputs import array_inputs, input_name, table_inputs
from fl_dp.results.handover.onnx.network import Served, exported, failing_as
from fl_dp.results.handover.onnx.trial import as_written, check, made_up_array, made_up_table
from fl_dp.results.handover.prediction import (
    answers_for,
    as_trained,
    feature_settings,
    new_inputs,
)
from fl_dp.results.handover.preparation import Preparation

_CPU = torch.device("cpu")
_ARRAY = "inputs"


def onnx_file(
    folder: Path,
    preparation: Preparation,
    weights: bytes,
    statement: Mapping[str, Any],
    model: str | None = None,
    features: str | None = None,
) -> bytes:
    """Return the contents of `model.onnx`. `model` and `features` are as `predict` takes them."""
    try:
        with seeded(0, _CPU), torch.no_grad(), warnings.catch_warnings():
            # They would speak of the made-up examples, or of the exporter's insides.
            warnings.simplefilter("ignore")
            return _converted(folder, preparation, weights, statement, model, features)
    except InputError as error:
        raise InputError(
            f"Cannot export as ONNX. {error} Without --onnx, the export serves fl-dp predict."
        ) from error


def _converted(
    folder: Path,
    preparation: Preparation,
    weights: bytes,
    statement: Mapping[str, Any],
    model: str | None,
    features: str | None,
) -> bytes:
    encoding, task = _raw_form(preparation), preparation.task
    settings = feature_settings(preparation, features)
    network = model_from(weights, folder, preparation, model)
    graph, encoded, feed, examples = _begun(encoding, preparation.encoding is None)

    inputs, _ = new_inputs(examples, preparation, folder)
    expected = answers_for(inputs, network, settings, preparation, folder, _CPU)

    # Not one row, which the exporter would take for a fixed size.
    some = inputs[:3]
    dtype = as_trained(features_of(some, settings, _CPU), preparation).dtype
    served = Served(feature_module(some, settings), network, dtype, task.output)
    width = served(some).shape[1]
    names = add_answers(graph, graph.through(exported(served, some), encoded), width, task)

    whole = graph.model()
    public = statement["privacy"]["public"]
    described = {
        "task": task.name,
        "inputs": _kinds(encoding),
        **names,
        **{key: public[key] for key in ("epsilon", "delta", "unit", "relation")},
        **{key: statement[key] for key in ("cautions", "model_sha256")},
    }
    onnx.helper.set_model_props(whole, {key: json.dumps(v) for key, v in described.items()})
    with failing_as("The converted model is no valid file of at most 2 GB"):
        content: bytes = whole.SerializeToString()
        onnx.checker.check_model(content)
    check(content, feed, expected, task)
    return content


def _raw_form(preparation: Preparation) -> TableEncoding | ArrayEncoding:
    """Return what the graph takes, or refuse a run that no graph can serve."""
    if is_fed(preparation):
        raise InputError(
            "The model takes text or has a pretrained base, and a graph of standard operators "
            "cannot hold its tokenizer or image processor."
        )
    if preparation.precision == "bfloat16":
        raise InputError(
            "Under precision=bfloat16, no other runtime rounds as predict does. Train it again "
            "with precision=float32."
        )
    if preparation.features.name == "scattering":
        raise InputError("torch's exporter cannot convert features=scattering.")
    if preparation.encoding is not None:
        encoding = encoding_from(preparation.encoding)
        if not isinstance(encoding, TableEncoding | ArrayEncoding):
            raise InputError("Only a pretrained model's own processor can prepare its pictures.")
        return encoding
    if preparation.features.name != "none" or not preparation.input_shape:
        raise InputError(
            "The run did not record the shape of its examples: they had features, were not one "
            "tensor of a fixed shape, or were fed by your own code. Load model.pt into the "
            "model, and call torch.onnx.export with one of them."
        )
    # Examples that came ready are described as arrays with no scaling.
    dtype: Any = "int64" if preparation.integer_inputs else preparation.precision
    return ArrayEncoding(tuple(preparation.input_shape), dtype)


def _begun(
    encoding: TableEncoding | ArrayEncoding, came_ready: bool
) -> tuple[Graph, str, dict[str, NDArray[Any]], Any]:
    """Return a graph that encodes, its result, and made-up examples for it and for `predict`."""
    if isinstance(encoding, TableEncoding):
        columns = made_up_table(encoding)
        feed = {input_name(name): values for name, values in columns.items()}
        graph = Graph(feed)
        return graph, table_inputs(graph, encoding), feed, as_written(encoding, columns)
    graph, examples = Graph([_ARRAY]), made_up_array(encoding)
    raw = graph.input(_ARRAY, examples.dtype, encoding.shape)
    return (
        graph,
        raw if came_ready else array_inputs(graph, encoding, raw),
        {_ARRAY: examples},
        examples,
    )


def _kinds(encoding: TableEncoding | ArrayEncoding) -> dict[str, dict[str, Any]]:
    if isinstance(encoding, ArrayEncoding):
        return {_ARRAY: {"kind": "pixels" if encoding.dtype == "pixels" else "array"}}
    return {
        input_name(field.name): {"kind": "category", "categories": field.categories}
        if isinstance(field, Choice)
        else {"kind": "number", "bounds": field.bounds}
        for field in encoding.fields
    }
