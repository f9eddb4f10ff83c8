"""Linear and convolutional layers with different weights for each client.

Flat activations hold all clients' batches end to end. Each layer multiplies a client's values by
that client's weights alone, so examples of different clients never meet.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from fl_dp.learning.products import times
from fl_dp.privacy.contributions import Contributions, Dense, product


class StackedLinear:
    """Keeps each client's weight matrix, transposed: products are faster that way round."""

    def __init__(self, weight: Tensor, bias: Tensor | None, clients: int) -> None:
        self._weight, self._bias = weight, bias
        self._bias_changes = weight.new_zeros(clients, 1, len(weight))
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

    def __init__(self, weight: Tensor, bias: Tensor | None, clients: int, rows: int) -> None:
        self._rows = rows
        super().__init__(weight, bias, clients)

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
        outputs = times(inputs, self._weight.T)
        if past:
            self._gram[:, :past, past:end] = overlaps[:, :, :past].mT
            outputs.baddbmm_(overlaps[:, :, :past], self._changes[:, :past])
        return outputs

    def _multiply_back(self, changes: Tensor) -> Tensor:
        passed_on, past = times(changes, self._weight), self._used
        if past:
            passed_on.baddbmm_(changes @ self._changes[:, :past].mT, self._seen[:, :past])
        return passed_on

    def _step(self, changes: Tensor) -> None:
        past, self._used = self._used, self._used + changes.shape[1]
        self._changes[:, past : self._used] = changes

    def _weight_updates(self) -> Contributions:
        return replace(product(self._changes, self._seen, self._gram), multiply=times)


class FirstLinear(FactoredLinear):
    """Its inputs are the data, so those of all steps are known, and multiplied, beforehand."""

    def __init__(self, layer: nn.Linear, inputs: Tensor) -> None:
        super().__init__(layer.weight.detach(), _bias_of(layer), *inputs.shape[:2])
        self._seen, self._gram = inputs, inputs @ inputs.mT
        self._shared = times(inputs, self._weight.T)

    def next_outputs(self, rows: int) -> Tensor:
        past, now = slice(self._used), slice(self._used, self._used + rows)
        outputs = self._shared[:, now].baddbmm(self._gram[:, now, past], self._changes[:, past])
        return self._with_bias(outputs)


class StackedConvolution:
    """One grouped convolution, with a group for each client. Its images lie abreast."""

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


def abreast(images: Tensor, clients: int) -> Tensor:
    """From all clients' batches end to end, to one batch with all their channels, channels last."""
    pixels = images.unflatten(0, (clients, -1)).permute(1, 3, 4, 0, 2).contiguous()
    return pixels.flatten(3).permute(0, 3, 1, 2)


def end_to_end(images: Tensor, clients: int) -> Tensor:
    return images.unflatten(1, (clients, -1)).transpose(0, 1).flatten(0, 1)


Stacked = StackedLinear | StackedConvolution


def factoring_pays(layer: nn.Linear, rows: int) -> bool:
    return rows * (layer.in_features + layer.out_features) <= 2 * layer.weight.numel()


def stacked(layer: nn.Linear | nn.Conv2d, clients: int, rows: int) -> Stacked:
    """`rows` is how many examples a client sees over all its steps."""
    if isinstance(layer, nn.Conv2d):
        return StackedConvolution(layer, clients)
    if factoring_pays(layer, rows):
        return FactoredLinear(layer.weight.detach(), _bias_of(layer), clients, rows)
    return StackedLinear(layer.weight.detach(), _bias_of(layer), clients)


def _bias_of(layer: nn.Linear | nn.Conv2d) -> Tensor | None:
    return None if layer.bias is None else layer.bias.detach()
