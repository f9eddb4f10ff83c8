"""Each example's gradient from one backward pass, by layers' activations and output gradients.

It holds only for a model that treats a batch row by row, which `bucketed` tries beforehand.

An example is padded to a bucket that its own length sets. In bfloat16, where rounding is not small,
each micro-batch is also filled to one shape, so nothing in its arithmetic follows from the others.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.func import functional_call, vjp, vmap
from torch.nn.functional import layer_norm
from torch.utils._python_dispatch import TorchDispatchMode

from fl_dp.base.errors import is_out_of_memory
from fl_dp.base.hugging_face import is_conv1d, is_library_layer, transformer_in
from fl_dp.privacy.contributions import Contributions, Dense, SequenceGhost, Use
from fl_dp.training.micro_batches import most_positions
from fl_dp.training.network import Network
from fl_dp.training.resident import has_hooks
from fl_dp.training.tasks.feeds import Encoded, FedTask

# A layer of no known kind has its gradient formed for every example, so it must be small.
_MOST_FORMED = 2**20
# A norm's allowance for rounding grows with the length of a row.
_ROW_LENGTH = 32


class _Call(NamedTuple):
    layer: nn.Module
    activations: Tensor
    output: GradientEdge


def layer_gradients(
    network: Network, task: FedTask, batch: Any, examples: int
) -> list[Contributions]:
    """Those of the first `examples` of `batch`, for each trainable tensor."""
    network = network.fork()
    losses, calls = _recorded(network, task, batch)
    outputs = [call.output for call in calls]
    found = torch.autograd.grad(losses.sum(), outputs, allow_unused=True)
    uses: dict[int, list[Use | Tensor]] = defaultdict(list)
    with torch.no_grad():
        for (layer, activations, _), output_gradients in zip(calls, found, strict=True):
            if output_gradients is not None:
                pair = network.moved([activations[:examples], output_gradients[:examples]])
                for weight, use in _uses(layer, *pair):
                    uses[id(weight)].append(use)
        return [_combined(weight, uses[id(weight)], examples) for weight in network.trainable]


def _recorded(network: Network, task: FedTask, batch: Any) -> tuple[Tensor, list[_Call]]:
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
        for layer in network.trainable_layers:
            stack.enter_context(layer.register_forward_hook(record))
        stack.enter_context(network.kernels.in_use(weight_gradients=False))
        stack.enter_context(network.arithmetic())
        return task.example_losses(network.module, batch), calls


def _uses(
    layer: Any, activations: Tensor, output_gradients: Tensor
) -> Iterator[tuple[Tensor, Use | Tensor]]:
    """For each trainable tensor of `layer`, its examples' gradients or their factors."""
    own = {name: w for name, w in layer.named_parameters(recurse=False) if w.requires_grad}
    examples = len(activations)
    found: dict[str, Any]
    if type(layer) is nn.Linear or is_conv1d(layer):
        pair = [t.reshape(examples, -1, t.shape[-1]) for t in (output_gradients, activations)]
        found = {"weight": Use(*pair) if type(layer) is nn.Linear else Use(*pair[::-1])}
        found |= {"bias": pair[0].sum(dim=1)} if "bias" in own else {}
    elif type(layer) is nn.Embedding:
        tokens = activations.reshape(examples, -1).long()
        rows = output_gradients.reshape(examples, -1, layer.embedding_dim)
        if layer.padding_idx is not None:
            rows = rows.masked_fill((tokens == layer.padding_idx)[:, :, None], 0)
        found = {"weight": Use(tokens, rows)}
    elif type(layer) is nn.LayerNorm:
        shape = (examples, -1, *layer.normalized_shape)
        normalised = layer_norm(activations, layer.normalized_shape, eps=layer.eps)
        found = {
            "weight": (output_gradients * normalised).reshape(shape).sum(dim=1),
            "bias": output_gradients.reshape(shape).sum(dim=1),
        }
    else:
        found = _by_running_again(layer, own, activations, output_gradients)
    return ((weight, found[name]) for name, weight in own.items())


def _by_running_again(
    layer: nn.Module, weights: dict[str, Tensor], activations: Tensor, output_gradients: Tensor
) -> dict[str, Tensor]:
    if list(layer.children()) or sum(map(Tensor.numel, weights.values())) > _MOST_FORMED:
        raise ValueError(f"{type(layer).__name__} has no rule for its examples' gradients.")

    def of_one(inputs: Tensor, gradients: Tensor) -> dict[str, Tensor]:
        plain = {name: weight.detach() for name, weight in weights.items()}
        pull_back = vjp(lambda own: functional_call(layer, own, (inputs[None],)), plain)[1]
        found: dict[str, Tensor] = pull_back(gradients[None])[0]
        return found

    return vmap(of_one)(activations, output_gradients)


def _combined(weight: Tensor, uses: list[Use | Tensor], examples: int) -> Contributions:
    """Ghost clipping where the factors are smaller than the gradient. Their shapes alone decide."""
    factored = [use for use in uses if isinstance(use, Use)]
    if len(factored) == len(uses) and weight.dim() == 2:
        positions = sum(use.right.shape[1] for use in factored)
        looks_up = not all(use.left.is_floating_point() for use in factored)
        if uses and (looks_up or 2 * positions * sum(weight.shape) < weight.numel()):
            return SequenceGhost(factored, len(weight))
    formed = [use.left.mT @ use.right if isinstance(use, Use) else use for use in uses]
    total = sum(formed[1:], formed[0]) if formed else weight.new_zeros(examples, *weight.shape)
    return Dense(total.reshape(examples, -1, math.gcd(weight.numel(), _ROW_LENGTH)))


# A batch is spread over about so many buckets, and filling a wider micro-batch would be waste.
_BUCKETS = 8
_ROUTING = ("topk", "sort", "argsort", "nonzero", "masked_select", "unique", "histc", "bincount")
_TRIAL_LENGTHS = (7, 5, 6)
# How far a gradient may be from a plain loop's, in float32 and in bfloat16, and from itself.
_AS_LOOP, _AS_LOOP_MIXED, _AS_ITSELF = 1e-3, 0.2, 1e-5


@dataclass(frozen=True)
class Buckets:
    network: Network
    task: FedTask
    # The expected size of a batch, which is public.
    batch_size: float

    def groups(self, examples: Iterable[Encoded]) -> Iterator[list[Encoded]]:
        waiting: dict[int, list[Encoded]] = defaultdict(list)
        for example in examples:
            width = self.task.feed.bucket(example.length)
            waiting[width].append(example)
            if len(waiting[width]) == self._rows(width):
                yield waiting.pop(width)
        yield from waiting.values()

    def gradients(self, group: Sequence[Encoded]) -> list[Contributions]:
        width, filled = self.task.feed.bucket(group[0].length), list(group)
        if self.network.mixed:
            # Always one more, since transformers takes another kernel if no row has padding.
            filler = self.task.stand_in(1, torch.Generator().manual_seed(0))
            filled += [filler] * (self._rows(width) + 1 - len(group))
        batch = self.network.moved(self.task.stacked(filled, width))
        return layer_gradients(self.network, self.task, batch, len(group))

    def treats_rows_alike(self, group: Sequence[Encoded]) -> bool:
        """Whether a row's place leaves its rounding alone. It is tried on made-up examples."""
        if not self.network.mixed:
            return True
        width = self.task.feed.bucket(group[0].length)
        shape = (self._rows(width), width, torch.get_num_threads())
        if shape not in self.network.steady_shapes:
            self.network.steady_shapes[shape] = self._is_steady(*shape[:2])
        return self.network.steady_shapes[shape]

    def _rows(self, width: int) -> int:
        rows = max(1, most_positions(self.network) // width)
        return min(rows, 1 + int(self.batch_size // _BUCKETS)) if self.network.mixed else rows

    def _is_steady(self, rows: int, width: int) -> bool:
        generator = torch.Generator().manual_seed(0)
        examples = [self.task.stand_in(width, generator) for _ in range(rows)]
        try:
            with _on_trial(self.network) as tried:
                buckets = replace(self, network=tried)
                before, after = (
                    torch.stack([tensor.norms(2) for tensor in buckets.gradients(order)]).norm(
                        dim=0
                    )
                    for order in (examples, examples[1:] + examples[:1])
                )
        except Exception:
            # A private example has led here, so this must not end the run.
            return False
        return torch.allclose(before, after.roll(1), rtol=_AS_ITSELF / 10, atol=0)


def trains_in_buckets(network: Network) -> bool:
    """Whether one pass gives each example the gradient that it has alone, on made-up examples."""
    task, layers = network.fed_task, list(network.module.modules())
    if task is None or transformer_in(network.module) is None:
        return False
    if not all(map(is_library_layer, layers)) or any(map(has_hooks, layers)):
        return False
    # LayerDrop tosses one coin for a whole batch.
    holders = (holder for layer in layers for holder in (layer, vars(layer).get("config", layer)))
    if any("layerdrop" in key and rate for one in holders for key, rate in vars(one).items()):
        return False
    network.load(network.initial, training=False)
    try:
        with _on_trial(network) as tried:
            return _agrees_with_loop(tried, task)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return False


def draws_in_training(network: Network, task: FedTask) -> bool:
    """Whether a pass takes random numbers. Comparing losses would miss a rare coin."""
    example = task.stand_in(_TRIAL_LENGTHS[0], torch.Generator().manual_seed(0))
    batch = network.moved(task.stacked([example] * 2, example.length))

    def next_draws(passes: int) -> list[float]:
        with _on_trial(network) as tried, torch.no_grad():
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
        chosen = torch.eye(rows, dtype=torch.float64, device=network.device)[row]
        # Batches of one shape then have the same dropout.
        with network.seeded(0):
            return [t.weighted_sum(chosen, 2) for t in layer_gradients(network, task, batch, rows)]

    def looped() -> list[Tensor]:
        own = network.fork()
        with own.seeded(0):
            return own.gradients(own.loss(alone))

    among, among_others = (
        network.moved(task.stacked(group, width))
        for group in (examples[:half], [examples[3], unit, examples[5]])
    )
    if not _are_close(gradient(among, 1), looped(), tolerance):
        return False
    network.set_mode(training=True)
    with torch.no_grad(), network.arithmetic(), _WithoutRouting():
        task.example_losses(network.fork().module, among)
    stays_apart = _are_close(gradient(among_others, 1), gradient(among, 1), _AS_ITSELF)
    return stays_apart and _are_close(gradient(alone, 0), looped(), tolerance)


def _are_close(found: Sequence[Tensor], wanted: Sequence[Tensor], tolerance: float) -> bool:
    """Tensor by tensor, but for those whose gradient is no more than rounding."""
    norms = torch.stack([tensor.norm() for tensor in wanted])
    pairs = zip(found, wanted, strict=True)
    errors = torch.stack([(one.flatten() - other.flatten()).norm() for one, other in pairs])
    return bool(norms.any() and (errors <= tolerance * (norms + 0.01 * norms.norm())).all())


class _WithoutRouting(TorchDispatchMode):
    """Where tokens are routed, as among experts, each one's product has the others' number of rows.

    That moves the rounding of only a few examples, so comparing gradients would miss it.
    """

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function.overloadpacket.__name__.lstrip("_").startswith(_ROUTING):
            raise ValueError(f"The model routes tokens, with {function}.")
        return function(*args, **kwargs or {})


@contextmanager
def _on_trial(network: Network) -> Iterator[Network]:
    """A copy without dropout, at weights that follow from the first ones, whenever it is made."""
    tried, generator = network.fork(), torch.Generator().manual_seed(0)
    first = network.layout.split(network.layout.flatten(network.initial))
    for weight, initial in zip(tried.trainable, first, strict=True):
        # An adapter starts with zeros, behind which a wrong gradient would hide.
        weight.data = (initial + 0.01 * torch.randn(weight.shape, generator=generator)).to(weight)
    tried.set_mode(training=False)
    with tried.seeded(0), torch.enable_grad():
        yield tried
