"""What DP-SGD needs of a model and a loss: that each example's gradient is its own."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves

from fl_dp.data.examples import AnyExamples
from fl_dp.errors import InputError
from fl_dp.learning.network import Network
from fl_dp.learning.resident import digest_of
from fl_dp.tasks.supervised import Supervised, outputs_of


def fit_for_single_examples(network: Network, sample: AnyExamples) -> list[str]:
    """Refuse what cannot be bounded, mend what can be mended, and return warnings of the rest."""
    _check_statistics(network, sample)
    task = network.given_task
    if not isinstance(task, Supervised):
        return []
    # Padding changes outputs and means, but under DP-SGD nothing is padded.
    singles = (tree_leaves(network.batch(sample[row : row + 1])) for row in range(len(sample)))
    unpadded = len({tuple(getattr(leaf, "shape", None) for leaf in one) for one in singles}) == 1
    if unpadded:
        _check_outputs_stay_apart(network, sample)
    stock = task.loss_function
    weighted = isinstance(stock, nn.CrossEntropyLoss | nn.NLLLoss) and stock.weight is not None
    if weighted and isinstance(stock, nn.Module):
        network.task = replace(task, loss_function=_KeepingWeights.of(stock))
    elif stock is not None and unpadded and not _is_a_mean(network, sample):
        return [
            "dp=dp_sgd takes the loss of each example alone, and this loss is not the mean of "
            "those, so a part of it is lost. Class weights, for one, cancel in torch's mean: use "
            "cross_entropy(outputs, labels, weight, reduction='none').mean()."
        ]
    return []


@dataclass(frozen=True)
class _KeepingWeights:
    """torch divides by the sum of the class weights, which for one example cancels its weight."""

    given: Any
    unreduced: Any

    @classmethod
    def of(cls, loss: nn.Module) -> "_KeepingWeights":
        unreduced: Any = copy.deepcopy(loss)
        unreduced.reduction = "none"
        return cls(loss, unreduced)

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # The loss that is reported stays the user's own.
        loss = self.unreduced if torch.is_grad_enabled() else self.given
        return loss(outputs, targets).mean()


def check_layers(network: Network) -> None:
    network.load(network.initial, training=True)
    for name, layer in network.module.named_modules():
        mixes = isinstance(layer, _BatchNorm) and not layer.track_running_stats
        if mixes or (layer in network.running_norms and layer.training):
            raise InputError(
                f"dp=dp_sgd cannot bound one example's effect through the layer {name} "
                f"({type(layer).__name__}), which takes statistics over examples. Use GroupNorm or "
                "LayerNorm, or freeze it with finetune.freeze."
            )
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            raise InputError(
                f"dp=dp_sgd cannot run the layer {name}: max_norm rewrites the rows that the data "
                "looks up, without noise. Remove max_norm."
            )


def _check_statistics(network: Network, sample: AnyExamples) -> None:
    network.load(network.initial, training=True)
    before = {name: digest_of(tensor) for name, tensor in network.tensors().items()}
    with network.seeded(0), torch.enable_grad():
        network.loss(network.batch(sample[np.arange(len(sample))]))
    for name, tensor in network.tensors().items():
        if digest_of(tensor) != before.get(name):
            raise InputError(
                f"dp=dp_sgd cannot run this model: its forward pass writes to {name}, and only "
                "noised gradients may change a model. Remove the layer that keeps this state, such "
                "as spectral_norm, or use dp=update_gaussian."
            )


def _check_outputs_stay_apart(network: Network, sample: AnyExamples) -> None:
    outputs = []
    for rows in (np.arange(len(sample)), np.arange(1)):
        network.load(network.initial, training=False)
        with network.seeded(0), torch.no_grad(), network.arithmetic():
            found = outputs_of(network.module, network.batch(sample[rows])[0])
        outputs.append([leaf for leaf in tree_leaves(found) if isinstance(leaf, Tensor)])
    for together, alone in zip(*outputs, strict=False):
        if together.dim() and together[:1].shape == alone.shape and len(together) == len(sample):
            coarsest = torch.bfloat16 if network.mixed else alone.dtype
            tolerance = max(
                1e-3, 4 * torch.finfo(coarsest).eps if coarsest.is_floating_point else 0
            )
            tolerance *= max(1, float(alone.abs().max())) if network.mixed else 1
            if not torch.allclose(together[:1], alone, tolerance, tolerance, equal_nan=True):
                raise InputError(
                    "dp=dp_sgd cannot run this model: one example's output depends on the others "
                    "in its batch. Make each layer work on examples one by one."
                )


def _is_a_mean(network: Network, sample: AnyExamples) -> bool:
    """Whether a batch's gradient points where the sum of its examples' gradients does."""

    def gradient(rows: list[int]) -> Tensor:
        network.load(network.initial, training=False)
        with network.seeded(0), torch.enable_grad():
            loss = network.loss(network.batch(sample[np.array(rows)]))
        parts = torch.autograd.grad(loss, network.trainable, materialize_grads=True)
        return torch.cat([part.to_dense().reshape(-1) for part in parts]).double()

    rows = list(range(len(sample)))
    together, apart = gradient(rows), torch.stack([gradient([row]) for row in rows]).sum(dim=0)
    return not together @ apart < 0.999 * together.norm() * apart.norm()
