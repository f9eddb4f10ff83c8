"""Trains a chain of layers by plain SGD, with matrix products over many clients at once.

Flat activations have the shape (client, example, value). Each layer multiplies a client's values by
that client's weights alone, so examples of different clients never meet.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fl_dp.base.config.schema import TrainConfig
from fl_dp.data.examples import Examples
from fl_dp.privacy.contributions import Contributions, Dense, product
from fl_dp.privacy.products import linear
from fl_dp.training.convolving import Window, abreast, bears_channels_last, in_plain_order
from fl_dp.training.local import at_share
from fl_dp.training.network import Network


class ChainTrainer:
    # Whether the order of examples within a batch can only change rounding.
    ignores_order = True

    def __init__(
        self, network: Network, examples: Examples, settings: TrainConfig, layers: list[nn.Module]
    ) -> None:
        self._network, self._examples, self._settings = network, examples, settings
        # The layers before the first weights, then each weighted layer with those that follow it.
        self._prelude = nn.Sequential()
        self._stages: list[tuple[nn.Linear | nn.Conv2d, list[nn.Module]]] = []
        self._values_per_example = 0
        activations = network.on_device(examples[:1]).inputs
        for layer in layers:
            if isinstance(layer, nn.Linear | nn.Conv2d):
                self._stages.append((layer, []))
            else:
                (self._stages[-1][1] if self._stages else self._prelude).append(layer)
            activations = layer(activations)
            self._values_per_example += 2 * activations.numel()

    def padded(self, sizes: NDArray[np.int64], *, even: bool) -> NDArray[np.int64]:
        """Return the size that each client trains as, which its own size decides."""
        settings = self._settings
        padded = sizes if even else padded_sizes(sizes, settings.batch_size)
        # With a number of steps, clients differ only in the length of a batch.
        return padded if settings.steps is None else np.minimum(padded, settings.batch_size)

    def values_held(self, examples: int) -> int:
        """Estimate the memory, in values, of one client with so many examples."""
        rows = examples * (self._settings.steps or self._settings.epochs)
        held = min(examples, self._settings.batch_size) * self._values_per_example
        for layer, _ in self._stages:
            factored = isinstance(layer, nn.Linear) and _factoring_pays(layer, rows)
            held += rows * (sum(layer.weight.shape) + rows) if factored else layer.weight.numel()
        return held

    def updates(
        self, orders: list[NDArray[np.int64]], size: int, share: float = 1
    ) -> list[Contributions]:
        """Return the clients' updates, at this `share` of the learning rate.

        `orders` holds each one's rows, an epoch a row.
        """
        settings, network, clients = at_share(self._settings, share), self._network, len(orders)
        padded, shares, lengths = (
            _padded_steps(orders, size, settings.batch_size)
            if settings.steps is None
            else _counted_steps(orders, size, settings.batch_size, settings.steps)
        )
        rows, seen = torch.from_numpy(padded), padded.shape[1]
        targets = self._examples.targets[rows].to(network.device)[..., None]
        rates = torch.from_numpy(-settings.lr * shares[..., None]).to(network.device, network.dtype)
        first, *others = (layer for layer, _ in self._stages)
        stacks = [_stacked(layer, clients, seen) for layer in others]
        if isinstance(first, nn.Linear) and _factoring_pays(first, seen):
            stacks.insert(0, FirstLinear(first, self._inputs(rows)))
        else:
            stacks.insert(0, _stacked(first, clients, seen))
        for step in zip(*(each.split(lengths, 1) for each in (rows, targets, rates)), strict=True):
            self._step(stacks, *step)
        return [update for stack in stacks for update in stack.updates()]

    def _inputs(self, rows: Tensor) -> Tensor:
        inputs = self._prelude(self._network.on_device(self._examples[rows.reshape(-1)]).inputs)
        if inputs.dim() == 4:
            return abreast(inputs.unflatten(0, rows.shape))
        return inputs.view(*rows.shape, -1)

    def _step(self, stacks: "list[Stacked]", rows: Tensor, targets: Tensor, rates: Tensor) -> None:
        """`rates` is -lr times each example's share of its client's mean cross-entropy."""
        activations: Any = None
        ways_back = []
        for stack, (_, following) in zip(stacks, self._stages, strict=True):
            if isinstance(stack, FirstLinear):
                outputs = stack.next_outputs(rows.shape[1])
            else:
                outputs = stack.forward(self._inputs(rows) if activations is None else activations)
            activations, way_back = _through(following, outputs, rows.shape[0])
            ways_back.append(way_back)
        changes = activations.softmax(dim=2).scatter_add_(2, targets, torch.full_like(rates, -1))
        changes *= rates
        for stack, way_back in zip(stacks[::-1], ways_back[::-1], strict=True):
            changes = stack.backward(way_back(changes), to_inputs=stack is not stacks[0])


def _through(
    layers: list[nn.Module], inputs: Tensor, clients: int
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Run layers without weights. Return their outputs, and what takes gradients back through."""
    # For the usual ones, autograd would take longer than they do.
    if not layers:
        return inputs, lambda changes: changes
    if [type(layer) for layer in layers] == [nn.ReLU]:
        return inputs.relu_(), lambda changes: torch.ops.aten.threshold_backward(changes, inputs, 0)
    outputs = inputs.requires_grad_()
    for layer in layers:
        if not isinstance(layer, nn.Flatten):
            outputs = layer(outputs)
        elif outputs.dim() == 4:
            outputs = outputs.unflatten(1, (clients, -1)).transpose(0, 1).flatten(2)
    return outputs.detach(), lambda changes: torch.autograd.grad(outputs, inputs, changes)[0]


def padded_sizes(sizes: NDArray[np.int64], batch_size: int) -> NDArray[np.int64]:
    """Round each size up to one of a few, so that clients of like size can share their shapes."""
    in_batches = _rounded_up(-(-sizes // batch_size)) * batch_size
    few = sizes < 2 * batch_size
    return np.where(few, np.minimum(_rounded_up(sizes), in_batches), in_batches)


def _rounded_up(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Keep two significant bits. More sizes would cost more in steps than they save in padding."""
    unit = 2 ** np.maximum(np.frexp(counts)[1] - 2, 0)
    return np.asarray(-(-counts // unit) * unit)


def _padded_steps(
    orders: Sequence[NDArray[np.int64]], size: int, batch_size: int
) -> tuple[NDArray[np.int64], NDArray[np.float64], list[int]]:
    """Lay out the steps of a client of `size`, for clients of up to that size, a client a row.

    Returns:
        The rows of the training set, padded with each epoch's last. Each one's share of its batch,
        which is 0 for padding. How many of those columns each step takes.
    """
    sizes = np.array([order.shape[1] for order in orders])[:, None]
    columns, epochs = np.arange(size), len(orders[0])
    places = np.cumsum(sizes, axis=0) - sizes + np.minimum(columns, sizes - 1)
    rows = np.concatenate(np.concatenate(orders, axis=1)[:, places], axis=1)
    shares = (columns < sizes) / np.clip(sizes - columns // batch_size * batch_size, 1, batch_size)
    lengths = [min(batch_size, size - first) for first in range(0, size, batch_size)]
    return rows, np.tile(shares, epochs), lengths * epochs


def _counted_steps(
    orders: Sequence[NDArray[np.int64]], width: int, batch_size: int, steps: int
) -> tuple[NDArray[np.int64], NDArray[np.float64], list[int]]:
    """Do as `_padded_steps` for so many `steps`, each padded to `width`."""
    # The axes are the client, the step and the place in the batch.
    sizes = np.array([order.shape[1] for order in orders])[:, None, None]
    starts = np.cumsum([0, *(order.size for order in orders[:-1])])[:, None, None]
    epoch, batch = np.divmod(np.arange(steps)[:, None], -(-sizes // batch_size))
    lengths, columns = np.minimum(sizes - batch * batch_size, batch_size), np.arange(width)
    places = starts + epoch * sizes + batch * batch_size + np.minimum(columns, lengths - 1)
    rows, shares = np.concatenate(orders, axis=None)[places], (columns < lengths) / lengths
    return rows.reshape(len(orders), -1), shares.reshape(len(orders), -1), [width] * steps


class StackedLinear:
    """Keeps each client's weight matrix, transposed: products are faster that way round."""

    def __init__(self, layer: nn.Linear, clients: int) -> None:
        self._weight, self._bias = _detached(layer)
        self._weights = self._weight.T.repeat(clients, 1, 1)
        self._bias_changes = self._weight.new_zeros(clients, 1, layer.out_features)

    def forward(self, inputs: Tensor) -> Tensor:
        self._inputs = inputs
        if self._bias is None:
            return inputs.bmm(self._weights)
        return (self._bias + self._bias_changes).baddbmm(inputs, self._weights)

    def backward(self, changes: Tensor, *, to_inputs: bool) -> Tensor | None:
        """Take the step, given the output gradients times -lr, and pass them on if asked."""
        passed_on = changes.bmm(self._weights.mT) if to_inputs else None
        self._weights.baddbmm_(self._inputs.mT, changes)
        self._bias_changes += changes.sum(dim=1, keepdim=True)
        return passed_on

    def updates(self) -> list[Contributions]:
        biases = [] if self._bias is None else [Dense(self._bias_changes[:, 0])]
        return [Dense(self._weights.mT.sub_(self._weight)), *biases]


class FactoredLinear:
    """Keeps a client's update as GᵀA, where A holds its inputs so far and G its output changes.

    A later step computes xWᵀ + b + (xAᵀ + 1)G, with the shared W and b. The 1 is a bias's input.
    """

    def __init__(self, layer: nn.Linear, seen: Tensor) -> None:
        """`seen` has room for the inputs of all steps."""
        self._weight, self._bias = _detached(layer)
        self._seen, self._used = seen, 0
        self._changes = seen.new_empty(*seen.shape[:2], layer.out_features)
        # AAᵀ, which the update's norm needs, if it is at hand.
        self._gram: Tensor | None = None

    def forward(self, inputs: Tensor) -> Tensor:
        past = self._used
        self._seen.narrow(1, past, inputs.shape[1]).copy_(inputs)
        outputs = linear(inputs, self._weight, self._bias)
        if not past:
            return outputs
        overlaps = self._with_bias(inputs.bmm(self._seen.narrow(1, 0, past).mT))
        return outputs.baddbmm_(overlaps, self._changes.narrow(1, 0, past))

    def backward(self, changes: Tensor, *, to_inputs: bool) -> Tensor | None:
        past, passed_on = self._used, linear(changes, self._weight.T) if to_inputs else None
        if past and passed_on is not None:
            overlaps = changes.bmm(self._changes.narrow(1, 0, past).mT)
            passed_on.baddbmm_(overlaps, self._seen.narrow(1, 0, past))
        self._changes.narrow(1, past, changes.shape[1]).copy_(changes)
        self._used += changes.shape[1]
        return passed_on

    def updates(self) -> list[Contributions]:
        biases = [] if self._bias is None else [Dense(self._changes.sum(dim=1))]
        return [product(self._changes, self._seen, self._gram), *biases]

    def _with_bias(self, overlaps: Tensor) -> Tensor:
        return overlaps if self._bias is None else overlaps + 1


class FirstLinear(FactoredLinear):
    """A first layer. Its inputs are the data, so those of all steps are multiplied beforehand."""

    def __init__(self, layer: nn.Linear, inputs: Tensor) -> None:
        super().__init__(layer, inputs)
        self._gram = _gram(inputs)
        self._overlaps = self._with_bias(self._gram)
        self._shared = linear(inputs, self._weight, self._bias)

    def next_outputs(self, rows: int) -> Tensor:
        past = self._used
        overlaps = self._overlaps[:, past : past + rows, :past]
        return self._shared.narrow(1, past, rows).baddbmm(
            overlaps, self._changes.narrow(1, 0, past)
        )


def _gram(rows: Tensor) -> Tensor:
    """Return rows·rowsᵀ. It is symmetric, so one corner is copied from the other."""
    # Whole vector registers are quickest.
    if not (cut := rows.shape[1] // 24 * 16):
        return rows @ rows.mT
    first, lower = rows[:, :cut], rows[:, cut:] @ rows.mT
    return torch.cat([torch.cat([first @ first.mT, lower[..., :cut].mT], dim=2), lower], dim=1)


def _detached(layer: nn.Linear) -> tuple[Tensor, Tensor | None]:
    return layer.weight.detach(), None if layer.bias is None else layer.bias.detach()


class StackedConvolution:
    """One grouped convolution, with a group for each client, on images laid `abreast`."""

    def __init__(self, layer: nn.Conv2d, clients: int) -> None:
        self._layer, self._clients = layer, clients
        self._start = [weight.detach() for weight in layer.parameters()]
        self._weights = [torch.cat([weight] * clients) for weight in self._start]
        self._weights[0] = self._weights[0].to(memory_format=torch.channels_last)
        self._geometry = Window.of(layer)._replace(groups=clients)

    def forward(self, images: Tensor) -> Tensor:
        self._is_usual = bears_channels_last(images, self._weights[0], self._geometry)
        if not self._is_usual:
            images, self._weights[0] = in_plain_order(images), in_plain_order(self._weights[0])
        self._images = images
        kernels, bias = (*self._weights, None)[:2]
        return torch.ops.aten.convolution(images, kernels, bias, *self._geometry)

    def backward(self, changes: Tensor, *, to_inputs: bool) -> Tensor | None:
        kernels, wanted = self._weights[0], [to_inputs, True, self._layer.bias is not None]
        changes = changes if self._is_usual else in_plain_order(changes)
        passed_on, *steps = torch.ops.aten.convolution_backward(
            changes, self._images, kernels, [len(kernels)], *self._geometry, wanted
        )
        for weight, step in zip(self._weights, steps, strict=False):
            weight += step
        return passed_on if to_inputs else None

    def updates(self) -> list[Contributions]:
        stacks = (weight.unflatten(0, (self._clients, -1)) for weight in self._weights)
        return [Dense(stack.sub_(start)) for stack, start in zip(stacks, self._start, strict=True)]


Stacked = StackedLinear | FactoredLinear | StackedConvolution


def _stacked(layer: nn.Linear | nn.Conv2d, clients: int, rows: int) -> Stacked:
    """`rows` is how many examples a client sees over all its steps."""
    if isinstance(layer, nn.Conv2d):
        return StackedConvolution(layer, clients)
    if _factoring_pays(layer, rows):
        return FactoredLinear(layer, layer.weight.new_empty(clients, rows, layer.in_features))
    return StackedLinear(layer, clients)


def _factoring_pays(layer: nn.Linear, rows: int) -> bool:
    return rows * (layer.in_features + layer.out_features) <= 2 * layer.weight.numel()
