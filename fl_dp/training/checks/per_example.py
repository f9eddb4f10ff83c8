"""Checks that each example's gradient is its own, as DP-SGD needs of a model and a loss."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves

from fl_dp.base.errors import InputError
from fl_dp.data.examples import AnyExamples
from fl_dp.privacy.copying.checksums import digest_of
from fl_dp.training.checks.gradients import COMPARING, trial_loss
from fl_dp.training.class_weights import keep_weights
from fl_dp.training.layout import kind_of
from fl_dp.training.network import Network
from fl_dp.training.tasks.supervised import Supervised, outputs_of

_FREEZE = "'finetune.freeze=*running_*'"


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
    if keep_weights(network, sample):
        return []
    if task.loss_function is not None and unpadded and not _is_a_mean(network, sample):
        return [
            "dp=dp_sgd takes the loss of each example alone, and this loss is not the mean of "
            "those, so a part of it is lost. Class weights, for one, cancel in torch's mean: give "
            f"them as loss=nn.CrossEntropyLoss(weight), whose weights act. {COMPARING}"
        ]
    return []


def check_layers(network: Network) -> None:
    """Refuse layers that take statistics over examples, or rewrite their weights."""
    network.load(network.initial, training=True)
    for name, layer in network.module.named_modules():
        kind = kind_of(layer)
        mixes = issubclass(kind, _BatchNorm) and not getattr(layer, "track_running_stats", True)
        if mixes or (layer in network.current.norms and layer.training):
            freezing = "" if mixes else f", or freeze the statistics of all such with {_FREEZE}"
            auto = "model.batch_norm=auto, " * (issubclass(kind, _BatchNorm) and not mixes)
            raise InputError(
                f"dp=dp_sgd cannot bound one example's effect through the layer {name} "
                f"({kind.__name__}), which takes statistics over examples. Use {auto}GroupNorm or "
                f"LayerNorm{freezing}."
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
        network.loss(network.trial_batch(sample))
    for name, tensor in network.tensors().items():
        if digest_of(tensor) != before.get(name):
            raise InputError(
                f"dp=dp_sgd cannot run this model: its forward pass writes to {name}, and only "
                "noised gradients may change a model. Remove the layer that keeps this state, such "
                "as spectral_norm, or use dp=update_gaussian."
            )


def _check_outputs_stay_apart(network: Network, sample: AnyExamples) -> None:
    def first_outputs(rows: Any, training: bool) -> list[Tensor]:
        network.load(network.initial, training=training)
        with network.seeded(0), torch.no_grad(), network.arithmetic():
            found = outputs_of(network.module, network.batch(sample[np.array(rows)])[0])
        tensors = (leaf for leaf in tree_leaves(found) if isinstance(leaf, Tensor))
        return [
            leaf[:1] if leaf.shape[:1] == (len(rows),) else leaf.new_zeros(0) for leaf in tensors
        ]

    def agree(one: list[Tensor], other: list[Tensor]) -> bool:
        return all(_is_close(*pair, network.mixed) for pair in zip(one, other, strict=False))

    rows = range(len(sample))
    stay_apart = agree(first_outputs(rows, False), first_outputs([0], False))
    # Dropout takes the same values from batches of one shape.
    trained = first_outputs(rows, True)
    if not agree(trained, first_outputs([0] * len(rows), True)):
        stay_apart &= not agree(trained, first_outputs(rows, True))
    if not stay_apart:
        raise InputError(
            "dp=dp_sgd cannot run this model: one example's output depends on the others in its "
            "batch. Make each layer work on examples one by one."
        )


def _is_close(one: Tensor, other: Tensor, mixed: bool) -> bool:
    if one.shape != other.shape or not one.numel():
        return True
    coarsest = torch.bfloat16 if mixed else one.dtype
    tolerance = max(1e-3, 4 * torch.finfo(coarsest).eps if coarsest.is_floating_point else 0)
    tolerance *= max(1, float(other.abs().max())) if mixed else 1
    return torch.allclose(one, other, tolerance, tolerance, equal_nan=True)


def _is_a_mean(network: Network, sample: AnyExamples) -> bool:
    """Return whether mixed batches give the gradient that batches of one repeated example give.

    Each example takes each place once in both, so dropout does the same to them.
    """

    def total(batches: Any) -> Tensor:
        each = [network.flat_gradient(trial_loss(network, sample[rows])) for rows in batches]
        return torch.stack(each).sum(0)

    rows = np.arange(len(sample))
    mixed, repeated = total(np.roll(rows, n) for n in rows), total(rows * 0 + n for n in rows)
    return not mixed.double() @ repeated.double() < 0.999 * mixed.norm() * repeated.norm()
