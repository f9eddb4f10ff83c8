"""Trains a chain of layers by plain SGD, with matrix products over many clients at once.

Flat activations hold all clients' batches end to end. Each layer multiplies a client's values by
that client's weights alone, so examples of different clients never meet.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fl_dp.base.config.schema import TrainConfig
from fl_dp.data.examples import Examples
from fl_dp.privacy.contributions import Contributions, Dense, product
from fl_dp.training.network import Network


class Step(NamedTuple):
    """One step of the leading clients, or of all."""

    # Rows of the training set, a client a row. A short batch is padded with its own last example.
    rows: Tensor
    lengths: Tensor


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
        return sizes if even else padded_sizes(sizes, self._settings.batch_size)

    def values_held(self, examples: int) -> int:
        """Estimate the memory, in values, of one client with so many examples."""
        rows = examples * self._settings.epochs
        held = min(examples, self._settings.batch_size) * self._values_per_example
        for layer, _ in self._stages:
            factored = isinstance(layer, nn.Linear) and _factoring_pays(layer, rows)
            held += rows * (sum(layer.weight.shape) + rows) if factored else layer.weight.numel()
        return held

    def updates(self, orders: list[NDArray[np.int64]], size: int) -> list[Contributions]:
        """Return the clients' updates. `orders` holds each one's rows, an epoch a row."""
        steps = _padded_steps(orders, size, self._settings.batch_size)
        clients, rows = len(orders), size * self._settings.epochs
        first, *others = (layer for layer, _ in self._stages)
        stacks = [_stacked(layer, clients, rows) for layer in others]
        if isinstance(first, nn.Linear) and _factoring_pays(first, rows):
            inputs = self._inputs(torch.cat([step.rows for step in steps], dim=1).view(-1))
            stacks.insert(0, FirstLinear(first, inputs.view(clients, rows, -1)))
        else:
            stacks.insert(0, _stacked(first, clients, rows))
        for step in steps:
            self._step(stacks, step)
        return [update for stack in stacks for update in stack.updates()]

    def _inputs(self, rows: Tensor) -> Tensor:
        return self._prelude(self._network.on_device(self._examples[rows]).inputs)

    def _step(self, stacks: "list[Stacked]", step: Step) -> None:
        clients, rows = len(step.rows), step.rows.view(-1)
        spans: list[tuple[Tensor, Tensor]] = []
        # Autograd covers only the layers without weights, from each product to the next.
        for stack, (_, following) in zip(stacks, self._stages, strict=True):
            if isinstance(stack, FirstLinear):
                product = stack.next_outputs(step.rows.shape[1])
            elif spans:
                product = stack.forward(spans[-1][1].detach(), clients)
            else:
                inputs = self._inputs(rows)
                product = stack.forward(
                    _abreast(inputs, clients) if inputs.dim() == 4 else inputs, clients
                )
            activations = product.requires_grad_()
            for layer in following:
                if isinstance(layer, nn.Flatten) and activations.dim() == 4:
                    activations = _end_to_end(activations, clients)
                activations = layer(activations)
            spans.append((product, activations))
        logits = spans[-1][1].detach()
        targets = self._examples.targets[rows].to(logits.device)
        changes: Any = self._logit_changes(logits, targets, step)
        for stack, (product, activations) in zip(stacks[::-1], spans[::-1], strict=True):
            (changes,) = torch.autograd.grad(activations, product, changes)
            changes = stack.backward(changes, clients, to_inputs=stack is not stacks[0])

    def _logit_changes(self, logits: Tensor, targets: Tensor, step: Step) -> Tensor:
        """Return -lr times the gradient of each client's mean cross-entropy, and 0 for padding."""
        lengths = step.lengths[:, None].to(logits)
        is_real = torch.arange(step.rows.shape[1], device=logits.device) < lengths
        weights = (is_real / lengths.clamp(min=1) * -self._settings.lr).view(-1, 1)
        errors = logits.softmax(dim=1).scatter_add_(1, targets[:, None], -torch.ones_like(weights))
        return errors.mul_(weights)


def padded_sizes(sizes: NDArray[np.int64], batch_size: int) -> NDArray[np.int64]:
    """Round each size up to one of a few, so that clients of like size can share their shapes."""
    in_batches = _rounded_up(-(-sizes // batch_size)) * batch_size
    few = sizes < 2 * batch_size
    return np.where(few, np.minimum(_rounded_up(sizes), in_batches), in_batches)


def _rounded_up(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Keep two significant bits. More sizes would cost more in steps than they save in padding."""
    unit = 2 ** np.maximum(np.frexp(counts)[1] - 2, 0)
    return np.asarray(-(-counts // unit) * unit)


def _padded_steps(orders: Sequence[NDArray[np.int64]], size: int, batch_size: int) -> list[Step]:
    """Return the steps of a client of `size`, for clients of up to that size. All take each one."""
    sizes = np.array([order.shape[1] for order in orders])
    places = (np.cumsum(sizes) - sizes)[:, None] + np.minimum(np.arange(size), sizes[:, None] - 1)
    return [
        Step(
            torch.from_numpy(np.ascontiguousarray(epoch[:, first : first + batch_size])),
            torch.from_numpy(np.clip(sizes - first, 0, batch_size)),
        )
        for epoch in np.concatenate(orders, axis=1)[:, places]
        for first in range(0, size, batch_size)
    ]


class StackedLinear:
    """Keeps each client's weight matrix, transposed: products are faster that way round."""

    def __init__(self, layer: nn.Linear, clients: int) -> None:
        self._weight = layer.weight.detach()
        self._bias = None if layer.bias is None else layer.bias.detach()
        self._bias_changes = self._weight.new_zeros(clients, 1, layer.out_features)
        self._allocate(clients)

    def forward(self, inputs: Tensor, clients: int) -> Tensor:
        return self._with_bias(self._multiply(inputs.view(clients, -1, inputs.shape[-1])))

    def backward(self, changes: Tensor, clients: int, *, to_inputs: bool) -> Tensor | None:
        """Take the step, given the output gradients times -lr, and pass them on if asked."""
        changes = changes.reshape(clients, -1, changes.shape[-1])
        passed_on = self._multiply_back(changes).flatten(0, 1) if to_inputs else None
        self._step(changes)
        self._bias_changes += changes.sum(dim=1, keepdim=True)
        return passed_on

    def updates(self) -> list[Contributions]:
        biases = [] if self._bias is None else [Dense(self._bias_changes[:, 0])]
        return [self._weight_updates(), *biases]

    def _with_bias(self, outputs: Tensor) -> Tensor:
        if self._bias is not None:
            outputs += self._bias + self._bias_changes
        return outputs.flatten(0, 1)

    def _allocate(self, clients: int) -> None:
        self._weights = self._weight.T.repeat(clients, 1, 1)

    def _multiply(self, inputs: Tensor) -> Tensor:
        self._inputs = inputs
        return inputs @ self._weights

    def _multiply_back(self, changes: Tensor) -> Tensor:
        return changes @ self._weights.mT

    def _step(self, changes: Tensor) -> None:
        self._weights.baddbmm_(self._inputs.mT, changes)

    def _weight_updates(self) -> Contributions:
        return Dense(self._weights.mT.sub_(self._weight))


class FactoredLinear(StackedLinear):
    """Keeps a client's update as GᵀA, where A holds its inputs so far and G its output changes.

    A later step computes xWᵀ + (xAᵀ)G with the shared W, and the products xAᵀ add up to AAᵀ,
    which the update's norm needs.
    """

    def __init__(self, layer: nn.Linear, clients: int, rows: int) -> None:
        self._rows = rows
        super().__init__(layer, clients)

    def _allocate(self, clients: int) -> None:
        outputs, inputs = self._weight.shape
        self._seen = self._weight.new_empty(clients, self._rows, inputs)
        self._gram = self._weight.new_empty(clients, self._rows, self._rows)
        self._changes = self._weight.new_empty(clients, self._rows, outputs)
        self._used = 0

    def _multiply(self, inputs: Tensor) -> Tensor:
        past, end = self._used, self._used + inputs.shape[1]
        self._seen[:, past:end] = inputs
        overlaps = inputs @ self._seen[:, :end].mT
        self._gram[:, past:end, :end] = overlaps
        outputs = inputs @ self._weight.T
        if past:
            self._gram[:, :past, past:end] = overlaps[:, :, :past].mT
            outputs.baddbmm_(overlaps[:, :, :past], self._changes[:, :past])
        return outputs

    def _multiply_back(self, changes: Tensor) -> Tensor:
        passed_on, past = changes @ self._weight, self._used
        if past:
            passed_on.baddbmm_(changes @ self._changes[:, :past].mT, self._seen[:, :past])
        return passed_on

    def _step(self, changes: Tensor) -> None:
        past, self._used = self._used, self._used + changes.shape[1]
        self._changes[:, past : self._used] = changes

    def _weight_updates(self) -> Contributions:
        return product(self._changes, self._seen, self._gram)


class FirstLinear(FactoredLinear):
    """A first layer. Its inputs are the data, so those of all steps are multiplied beforehand."""

    def __init__(self, layer: nn.Linear, inputs: Tensor) -> None:
        super().__init__(layer, *inputs.shape[:2])
        self._seen, self._gram = inputs, inputs @ inputs.mT
        self._shared = inputs @ self._weight.T

    def next_outputs(self, rows: int) -> Tensor:
        past, now = slice(self._used), slice(self._used, self._used + rows)
        outputs = self._shared[:, now].baddbmm(self._gram[:, now, past], self._changes[:, past])
        return self._with_bias(outputs)


class StackedConvolution:
    """One grouped convolution, with a group for each client, on images laid `_abreast`."""

    def __init__(self, layer: nn.Conv2d, clients: int) -> None:
        self._layer, self._clients = layer, clients
        self._start = [weight.detach() for weight in layer.parameters()]
        self._weights = [torch.cat([weight] * clients) for weight in self._start]
        self._weights[0] = self._weights[0].to(memory_format=torch.channels_last)
        self._geometry = layer.stride, layer.padding, layer.dilation, False, (0, 0), clients

    def forward(self, images: Tensor, clients: int) -> Tensor:
        self._images = images
        kernels, bias = (*self._weights, None)[:2]
        return torch.ops.aten.convolution(images, kernels, bias, *self._geometry)

    def backward(self, changes: Tensor, clients: int, *, to_inputs: bool) -> Tensor | None:
        kernels, wanted = self._weights[0], [to_inputs, True, self._layer.bias is not None]
        passed_on, *steps = torch.ops.aten.convolution_backward(
            changes, self._images, kernels, [len(kernels)], *self._geometry, wanted
        )
        for weight, step in zip(self._weights, steps, strict=False):
            weight += step
        return passed_on if to_inputs else None

    def updates(self) -> list[Contributions]:
        stacks = (weight.unflatten(0, (self._clients, -1)) for weight in self._weights)
        return [Dense(stack.sub_(start)) for stack, start in zip(stacks, self._start, strict=True)]


Stacked = StackedLinear | StackedConvolution


def _stacked(layer: nn.Linear | nn.Conv2d, clients: int, rows: int) -> Stacked:
    """`rows` is how many examples a client sees over all its steps."""
    if isinstance(layer, nn.Conv2d):
        return StackedConvolution(layer, clients)
    if _factoring_pays(layer, rows):
        return FactoredLinear(layer, clients, rows)
    return StackedLinear(layer, clients)


def _factoring_pays(layer: nn.Linear, rows: int) -> bool:
    return rows * (layer.in_features + layer.out_features) <= 2 * layer.weight.numel()


def _abreast(images: Tensor, clients: int) -> Tensor:
    """Turn all clients' batches into one batch with all their channels, in channels-last order."""
    pixels = images.unflatten(0, (clients, -1)).permute(1, 3, 4, 0, 2).contiguous()
    return pixels.flatten(3).permute(0, 3, 1, 2)


def _end_to_end(images: Tensor, clients: int) -> Tensor:
    return images.unflatten(1, (clients, -1)).transpose(0, 1).flatten(0, 1)
