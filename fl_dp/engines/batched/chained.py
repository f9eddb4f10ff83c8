"""Trains a plain chain of layers by plain SGD, with matrix products over all clients at once."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fl_dp.config.schema import TrainConfig
from fl_dp.data.examples import Examples
from fl_dp.engines.batched.layers import (
    FirstLinear,
    Stacked,
    abreast,
    end_to_end,
    factoring_pays,
    stacked,
)
from fl_dp.engines.batched.steps import Step, padded_sizes, padded_steps
from fl_dp.learning.chain import through
from fl_dp.learning.network import Network
from fl_dp.privacy.contributions import Contributions


class ChainTrainer:
    # Whether the order of examples within a batch can only change rounding.
    ignores_order = True

    def __init__(
        self, network: Network, examples: Examples, settings: TrainConfig, layers: list[nn.Module]
    ) -> None:
        self._network, self._examples, self._settings = network, examples, settings
        # The layers before the first weights, then each weighted layer with those that follow it.
        self._prelude: list[nn.Module] = []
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
        """The size that each client trains as, which its own size decides."""
        return sizes if even else padded_sizes(sizes, self._settings.batch_size)

    def values_held(self, examples: int) -> int:
        """Roughly, for one client of that size."""
        rows = examples * self._settings.epochs
        held = min(examples, self._settings.batch_size) * self._values_per_example
        for layer, _ in self._stages:
            factored = isinstance(layer, nn.Linear) and factoring_pays(layer, rows)
            held += rows * (sum(layer.weight.shape) + rows) if factored else layer.weight.numel()
        return held

    def updates(self, orders: list[NDArray[np.int64]], size: int) -> list[Contributions]:
        steps = padded_steps(orders, size, self._settings.batch_size)
        clients, rows = len(orders), size * self._settings.epochs
        first, *others = (layer for layer, _ in self._stages)
        stacks = [stacked(layer, clients, rows) for layer in others]
        if isinstance(first, nn.Linear) and factoring_pays(first, rows):
            inputs = self._inputs(torch.cat([step.rows for step in steps], dim=1).view(-1))
            stacks.insert(0, FirstLinear(first, inputs.view(clients, rows, -1)))
        else:
            stacks.insert(0, stacked(first, clients, rows))
        for step in steps:
            self._step(stacks, step)
        return [update for stack in stacks for update in stack.updates()]

    def _inputs(self, rows: Tensor) -> Tensor:
        return through(self._prelude, self._network.on_device(self._examples[rows]).inputs)

    def _step(self, stacks: list[Stacked], step: Step) -> None:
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
                    abreast(inputs, clients) if inputs.dim() == 4 else inputs, clients
                )
            activations = product.requires_grad_()
            for layer in following:
                if isinstance(layer, nn.Flatten) and activations.dim() == 4:
                    activations = end_to_end(activations, clients)
                activations = through([layer], activations)
            spans.append((product, activations))
        logits = spans[-1][1].detach()
        targets = self._examples.targets[rows].to(logits.device)
        changes: Tensor | None = self._logit_changes(logits, targets, step)
        for stack, (product, activations) in zip(stacks[::-1], spans[::-1], strict=True):
            (slopes,) = torch.autograd.grad(activations, product, changes)
            changes = stack.backward(slopes, clients, to_inputs=stack is not stacks[0])

    def _logit_changes(self, logits: Tensor, targets: Tensor, step: Step) -> Tensor:
        """-lr times the gradient of each client's mean cross-entropy, and 0 for padding."""
        lengths = step.lengths[:, None].to(logits)
        is_real = torch.arange(step.rows.shape[1], device=logits.device) < lengths
        weights = (is_real / lengths.clamp(min=1) * -self._settings.lr).view(-1, 1)
        errors = logits.softmax(dim=1).scatter_add_(1, targets[:, None], -torch.ones_like(weights))
        return errors.mul_(weights)
