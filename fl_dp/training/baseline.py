"""Ordinary training without noise, to hold a private model against.

A run's own rates are tuned for clipped gradients, so none of its settings is used.
"""

import math
from itertools import islice

import numpy as np
import torch

from fl_dp.base.config.schema import TrainConfig
from fl_dp.data.examples import AnyExamples
from fl_dp.privacy.randomness import seeded_generator
from fl_dp.training.evaluation import scores_on
from fl_dp.training.layout import Arrays
from fl_dp.training.local import ordinary_steps
from fl_dp.training.network import Network
from fl_dp.training.optimizer import LocalOptimizer

# Adam's rate, and the weight of the penalty. The usual pair fits a linear model to the end, and the
# gentler ones keep a larger model from diverging or from learning its examples by heart.
_USUAL = (0.1, 1.0)
_GENTLER = ((0.03, 1.0), (0.01, 30.0), (0.001, 1.0), (0.0001, 1.0))
# Few examples are held out to choose, so a gentler pair must lower their loss by this share.
_MARGIN = 0.15
_LEAST_TO_CHOOSE = 20
_BATCH = 256
_EPOCHS = 5
_LEAST_STEPS, _MOST_STEPS = 200, 2000


def train_baseline(network: Network, examples: AnyExamples, batch_size: int, seed: int) -> Arrays:
    """The run's model from the run's first weights, at settings that a fifth of `examples` choose.

    It minimises the summed loss plus a penalty on the distance from those weights. For a linear
    model that is the usual penalised logistic or ridge regression.
    """
    size = min(batch_size, _BATCH)
    if len(examples) < _LEAST_TO_CHOOSE:
        return _trained(network, examples, *_GENTLER[0], size, seed)
    order = seeded_generator(seed, "baseline split").permutation(len(examples))
    held, kept = (examples[rows] for rows in np.split(order, [len(order) // 5]))

    def held_out_loss(candidate: tuple[float, float]) -> float:
        trained = _trained(network, kept, *candidate, size, seed)
        loss = scores_on(network, trained, held, size)[0]["loss"]
        return math.inf if loss is None else loss

    loss, gentler = min((held_out_loss(candidate), candidate) for candidate in _GENTLER)
    chosen = gentler if loss + _MARGIN * abs(loss) < held_out_loss(_USUAL) else _USUAL
    return _trained(network, examples, *chosen, size, seed)


def _trained(
    network: Network, examples: AnyExamples, rate: float, penalty: float, size: int, seed: int
) -> Arrays:
    """With Adam, and the mean of the weights over the second half of its steps."""
    per_epoch = math.ceil(len(examples) / size)
    count = int(np.clip(_EPOCHS * per_epoch, _LEAST_STEPS, _MOST_STEPS))
    settings = TrainConfig(
        math.ceil(count / per_epoch),
        size,
        rate,
        optimizer="adam",
        proximal_mu=penalty / len(examples),
    )
    network.load(network.initial, training=True)
    optimizer, total = (
        LocalOptimizer(network.trainable, settings),
        torch.zeros_like(network.vector()),
    )
    with ordinary_steps(network, examples, settings, seeded_generator(seed, "baseline")) as steps:
        for step, gradients in enumerate(islice(steps.gradients, count)):
            optimizer.step(gradients)
            if step >= count // 2:
                total += network.vector()
    return network.layout.with_values(network.initial, total.cpu() / (count - count // 2))
