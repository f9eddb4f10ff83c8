"""Each example's gradient in a pretrained transformer, from one backward pass over a bucket.

Such a model branches on its masks, so vmap cannot run it. Instead hooks record each layer's inputs,
and autograd gives the gradients of its outputs. That holds only for a model that treats a batch row
by row, so it is kept to the library's own layers, and `trains_in_buckets` tries them first.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.func import functional_call, vjp, vmap
from torch.nn.functional import layer_norm
from torch.utils._python_dispatch import TorchDispatchMode

from fl_dp.base.errors import is_out_of_memory
from fl_dp.base.hugging_face import is_conv1d, is_library_layer, transformer_in
from fl_dp.privacy.contributions import Contributions, Factors, Use
from fl_dp.privacy.randomness import Floats
from fl_dp.training.chain import is_plain_convolution
from fl_dp.training.class_weights import class_weights
from fl_dp.training.convolving import Window
from fl_dp.training.copies import has_hooks, has_stock_layers
from fl_dp.training.local import most_positions
from fl_dp.training.network import Network
from fl_dp.training.tasks.feeds import Encoded, FedTask
from fl_dp.training.tasks.supervised import Supervised
from fl_dp.training.trials import are_close, on_trial
from fl_dp.training.vmapped.convolutions import kernel_gradients
from fl_dp.training.vmapped.layers import combined, lookup_use

# By the name of each of a layer's parameters, its examples' gradients or their factors.
_ByName = dict[str, Any]

# A transformer may have so many weights in a layer whose gradient is formed for every example.
_MOST_FORMED = 2**20
# A batch is spread over about so many buckets, and filling a wider micro-batch would be waste.
_BUCKETS = 8
_ROUTING = ("topk", "sort", "argsort", "nonzero", "masked_select", "unique", "histc", "bincount")
_TRIAL_LENGTHS = (7, 5, 6)
# How far a gradient may be from a plain loop's, in float32 and in bfloat16, and from itself.
_AS_LOOP, _AS_LOOP_MIXED, _AS_ITSELF = 1e-3, 0.2, 1e-5


@dataclass(frozen=True)
class Buckets:
    """Groups texts by the padded widths that each one's own lengths set.

    In bfloat16, where rounding is not small, each group is also filled to one shape, so that
    nothing in an example's arithmetic follows from the others.
    """

    network: Network
    task: FedTask
    # The expected size of a batch, which is public.
    batch_size: float

    def groups(self, examples: Iterable[Encoded]) -> Iterator[list[Encoded]]:
        waiting: dict[tuple[int, int], list[Encoded]] = defaultdict(list)
        for example in examples:
            width = self.task.feed.bucket(example.length)
            waiting[shape := (width, example.decoded)].append(example)
            if len(waiting[shape]) == self._rows(width):
                yield waiting.pop(shape)
        yield from waiting.values()

    def gradients(self, group: Sequence[Encoded]) -> list[Contributions]:
        width, filled = self.task.feed.bucket(group[0].length), list(group)
        if self.network.mixed:
            # Always one more, since transformers takes another kernel if no row has padding.
            filler = self.task.stand_in(1, torch.Generator().manual_seed(0))
            filled += [filler] * (self._rows(width) + 1 - len(group))
        batch = self.network.moved(self.task.stacked(filled, width))
        gradients = _row_gradients(self.network, self.task, batch, len(group))
        weights = class_weights(self.network.task)
        return weights.weighted(gradients, batch[1][: len(group), None]) if weights else gradients

    def treats_rows_alike(self, group: Sequence[Encoded]) -> bool:
        """Return whether this shape rounds a made-up example alike in every row."""
        if not self.network.mixed:
            return True
        width = self.task.feed.bucket(group[0].length)
        shape = (self._rows(width), width, group[0].decoded, torch.get_num_threads())
        known = self.network.fast_paths.even_rounding
        if shape not in known:
            known[shape] = self._rounds_evenly(*shape[:3])
        return known[shape]

    def _rows(self, width: int) -> int:
        rows = max(1, most_positions(self.network) // width)
        return min(rows, 1 + int(self.batch_size // _BUCKETS)) if self.network.mixed else rows

    def _rounds_evenly(self, rows: int, width: int, decoded: int) -> bool:
        generator = torch.Generator().manual_seed(0)
        examples = [self.task.stand_in(width, generator) for _ in range(rows)]
        if decoded:
            examples = [
                one._replace(label=one.label[:decoded], decoded=decoded) for one in examples
            ]
        try:
            with on_trial(self.network) as tried:
                before = replace(self, network=tried)._norms(examples)
                after = replace(self, network=tried)._norms(examples[1:] + examples[:1])
        except Exception:
            # A private example has led here, so this must not end the run.
            return False
        return np.allclose(before, np.roll(after, 1), rtol=_AS_ITSELF / 10, atol=0)

    def _norms(self, group: Sequence[Encoded]) -> Floats:
        return np.hypot.reduce([tensor.norms(2) for tensor in self.gradients(group)])


def bucket_task(network: Network) -> FedTask | None:
    """Return the task if it feeds a transformer, and its loss is built in or has class weights."""
    task, weights = network.task, class_weights(network.task)
    if weights and isinstance(task, Supervised) and task.feed and has_stock_layers(weights.given):
        return task
    return network.fed_task


def trains_in_buckets(network: Network) -> bool:
    """Return whether one pass gives each made-up example the gradient that it has alone."""
    task, layers = bucket_task(network), list(network.module.modules())
    if task is None or transformer_in(network.module) is None:
        return False
    if not all(map(is_library_layer, layers)) or any(map(has_hooks, layers)):
        return False
    kernels = (w for w in network.trainable if w.dim() > 2)
    if any(weight.numel() > _MOST_FORMED for weight in kernels):
        return False
    # LayerDrop tosses one coin for a whole batch.
    holders = (holder for layer in layers for holder in (layer, vars(layer).get("config", layer)))
    if any("layerdrop" in key and rate for one in holders for key, rate in vars(one).items()):
        return False
    network.load(network.initial, training=False)
    try:
        with on_trial(network) as tried:
            return _agrees_with_loop(tried, task)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return False


def draws_in_training(network: Network, task: FedTask) -> bool:
    """Return whether a pass takes random numbers. Comparing losses would miss a rare coin."""
    example = task.stand_in(_TRIAL_LENGTHS[0], torch.Generator().manual_seed(0))
    batch = network.moved(task.stacked([example] * 2, example.length))

    def next_draws(passes: int) -> list[float]:
        with on_trial(network) as tried, torch.no_grad():
            tried.set_mode(training=True)
            for _ in range(passes):
                tried.loss(batch)
            return [float(torch.rand((), device=device)) for device in ("cpu", network.device)]

    return next_draws(0) != next_draws(1)


def _agrees_with_loop(network: Network, task: FedTask) -> bool:
    generator = torch.Generator().manual_seed(0)
    examples = [task.stand_in(length, generator) for length in _TRIAL_LENGTHS * 2]
    width, half = task.feed.bucket(examples[0].length), len(_TRIAL_LENGTHS)

    unit, tolerance = examples[1], _AS_LOOP_MIXED if network.mixed else _AS_LOOP
    alone = network.moved(task.stacked([unit], unit.length))

    def gradient(batch: Any, row: int) -> list[Tensor]:
        rows = len(batch[1])
        chosen = Factors(np.eye(rows)[row])
        # Batches of one shape then have the same dropout.
        with network.seeded(0):
            found = _row_gradients(network, task, batch, rows)
        return [tensor.weighted_sum(chosen, 2) for tensor in found]

    def looped() -> list[Tensor]:
        own = network.fork()
        with own.seeded(0):
            return own.gradients(own.loss(alone))

    among, among_others = (
        network.moved(task.stacked(group, width))
        for group in (examples[:half], [examples[3], unit, examples[5]])
    )
    if not are_close(gradient(among, 1), looped(), tolerance):
        return False
    network.set_mode(training=True)
    with torch.no_grad(), network.arithmetic(), _WithoutRouting():
        task.example_losses(network.fork().module, among)
    stays_apart = are_close(gradient(among_others, 1), gradient(among, 1), _AS_ITSELF)
    return stays_apart and are_close(gradient(alone, 0), looped(), tolerance)


class _WithoutRouting(TorchDispatchMode):
    """Raises if the model routes tokens, as a mixture of experts does.

    The size of a token's product then follows from the other examples. That moves the rounding of
    only a few of them, so comparing gradients would miss it.
    """

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function.overloadpacket.__name__.lstrip("_").startswith(_ROUTING):
            raise ValueError(f"The model routes tokens, with {function}.")
        return function(*args, **kwargs or {})


# Hooks


class _Call(NamedTuple):
    layer: nn.Module
    activations: Tensor
    output: GradientEdge


def _row_gradients(
    network: Network, task: FedTask, batch: Any, examples: int
) -> list[Contributions]:
    """Return, for each trainable tensor, the gradients of the first `examples` of `batch`."""
    network = network.fork() if network.is_copied else network
    losses, calls = _recorded(network, task, batch)
    found = torch.autograd.grad(losses.sum(), [call.output for call in calls], allow_unused=True)
    uses: dict[int, list[Use | Tensor]] = defaultdict(list)
    with torch.no_grad():
        for (layer, activations, _), output_gradients in zip(calls, found, strict=True):
            if output_gradients is not None:
                pair = (t[:examples] for t in (activations, output_gradients))
                # Under autocast they are in bfloat16, which is too coarse for clipping.
                pair = (t.to(network.dtype) if t.is_floating_point() else t for t in pair)
                by_name = _rule_for(layer)(layer, *pair)
                for name, weight in _trained_in(layer).items():
                    uses[id(weight)].append(by_name[name])
        return [combined(weight, uses[id(weight)], examples) for weight in network.trainable]


def _recorded(network: Network, task: FedTask, batch: Any) -> tuple[Tensor, list[_Call]]:
    """Return the examples' losses, and each call of a layer that has trainable weights."""
    calls: list[_Call] = []
    rows = len(batch[1])

    def record(layer: nn.Module, given: tuple[Tensor], output: Tensor) -> Tensor:
        (activations,) = given
        output = output.requires_grad_()
        if len(activations) == len(output) == 1:
            # Such as the positions' embeddings, which all examples share.
            activations, output = (t.expand(rows, *t.shape[1:]) for t in (activations, output))
        if not len(activations) == len(output) == rows:
            raise ValueError(f"{type(layer).__name__} does not get an example a row.")
        calls.append(_Call(layer, activations.detach(), get_gradient_edge(output)))
        return output

    with ExitStack() as stack:
        for layer in filter(_trained_in, network.module.modules()):
            stack.enter_context(layer.register_forward_hook(record))
        stack.enter_context(network.kernels.in_use(weight_gradients=False))
        stack.enter_context(network.arithmetic())
        return task.example_losses(network.module, batch), calls


def _trained_in(layer: nn.Module) -> dict[str, Tensor]:
    return {n: w for n, w in layer._parameters.items() if w is not None and w.requires_grad}


# The rules. Each takes a layer, its inputs and the gradients of its outputs, an example a row.


def _rule_for(layer: nn.Module) -> Callable[[Any, Tensor, Tensor], _ByName]:
    if type(layer) is nn.Linear or is_conv1d(layer):
        return _of_linear
    if is_plain_convolution(layer):
        return _of_convolution
    return {nn.Embedding: _of_embedding, nn.LayerNorm: _of_layer_norm}.get(type(layer), _of_any)


def _of_linear(layer: Any, activations: Tensor, gradients: Tensor) -> _ByName:
    left, right = (t.reshape(len(t), -1, t.shape[-1]) for t in (gradients, activations))
    # GPT-2's Conv1D is a linear layer whose weight is transposed.
    weight = Use(left, right) if type(layer) is nn.Linear else Use(right, left)
    return {"weight": weight, "bias": left.sum(dim=1) if "bias" in _trained_in(layer) else None}


def _of_convolution(layer: Any, images: Tensor, gradients: Tensor) -> _ByName:
    kernels = kernel_gradients(images, gradients, len(images), layer.weight, Window.of(layer))
    return {"weight": kernels, "bias": gradients.sum(dim=(2, 3))}


def _of_embedding(layer: Any, tokens: Tensor, gradients: Tensor) -> _ByName:
    return {"weight": lookup_use(tokens, gradients, layer.padding_idx)}


def _of_layer_norm(layer: Any, activations: Tensor, gradients: Tensor) -> _ByName:
    shape = (len(activations), -1, *layer.normalized_shape)
    normalised = layer_norm(activations, layer.normalized_shape, eps=layer.eps)
    return {
        "weight": (gradients * normalised).reshape(shape).sum(dim=1),
        "bias": gradients.reshape(shape).sum(dim=1),
    }


def _of_any(layer: Any, activations: Tensor, gradients: Tensor) -> _ByName:
    """Run the layer again on each example, under vmap."""
    weights = {name: weight.detach() for name, weight in _trained_in(layer).items()}
    if list(layer.children()) or sum(map(Tensor.numel, weights.values())) > _MOST_FORMED:
        raise ValueError(f"{type(layer).__name__} has no rule for its examples' gradients.")

    def of_one(inputs: Tensor, of_outputs: Tensor) -> Any:
        pull_back = vjp(lambda own: functional_call(layer, own, (inputs[None],)), weights)[1]
        return pull_back(of_outputs[None])[0]

    return vmap(of_one)(activations, gradients)
