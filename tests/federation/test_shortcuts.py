"""What makes `inprocess` quick changes no bit of what a client computes."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import prune
from torch.utils.data import TensorDataset
from training.stacked.test_batched import UNEQUAL, change, prepared

from fl_dp.base.config.compose import load_config
from fl_dp.base.machine import threads
from fl_dp.data.examples import Examples
from fl_dp.federation.engines.inprocess import InProcessEngine
from fl_dp.training.chain import DenseChain
from fl_dp.training.kernels import quick_pooling
from fl_dp.training.network import Network


def network_of(*layers, settings=""):
    return Network(nn.Sequential(*layers), load_config(f"device=cpu {settings}"))


def same_bits(ours, theirs):
    torch.testing.assert_close(list(ours), list(theirs), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("count", [1, 7, 40])
def test_a_dense_chain_gives_autograds_gradients(precision, count):
    torch.manual_seed(count)
    hidden = nn.Sequential(nn.Linear(128, 9, bias=False), nn.Linear(9, 64), nn.ReLU())
    layers = nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), hidden, nn.Linear(64, 10)
    network = network_of(*layers, settings=f"precision={precision}")
    inputs = torch.randn(count, 1, 28, 28, dtype=network.dtype)
    targets = torch.randint(10, (count,))
    # torch's loss leaves such an example out.
    targets[3:4] = -100
    dense = DenseChain.of(network, Examples(inputs, targets))
    loss = cross_entropy(network.module(inputs), targets)
    ours = network.layout.split(dense.gradient(inputs, targets))
    same_bits(ours, torch.autograd.grad(loss, network.trainable))


def test_any_other_model_is_left_to_autograd():
    examples = Examples(torch.ones(2, 4), torch.tensor([0, 1]))
    hooked = nn.Linear(4, 3)
    hooked.register_forward_hook(lambda layer, inputs, outputs: 2 * outputs)
    reversed_ = prune.remove(prune.identity(nn.Linear(4, 3), "weight"), "weight")
    patched = nn.Sequential(nn.Linear(4, 3))
    patched.forward = torch.sin
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        under_a_global_hook = network_of(nn.Linear(4, 3))
    others = [
        network_of(reversed_),
        network_of(patched),
        under_a_global_hook,
        network_of(nn.ReLU(), nn.Linear(4, 3)),
        network_of(nn.Linear(4, 3), nn.Tanh()),
        network_of(nn.Linear(4, 3), nn.Dropout()),
        network_of(nn.Linear(4, 1)),
        network_of(hooked),
        network_of(nn.Linear(4, 3), settings="finetune.freeze=[0.bias]"),
        network_of(nn.Linear(4, 3), settings="precision=bfloat16"),
    ]
    assert [DenseChain.of(network, examples) for network in others] == [None] * len(others)
    plain = network_of(nn.Linear(4, 3))
    assert DenseChain.of(plain, examples)
    assert not DenseChain.of(plain, replace(examples, targets=torch.eye(3)[:2]))


@pytest.mark.parametrize(
    "pool",
    [
        nn.MaxPool2d(2),
        nn.MaxPool2d(2, stride=1),
        nn.MaxPool2d((3, 2), (2, 1), padding=1, dilation=(1, 2), ceil_mode=True),
        nn.MaxPool2d(9),
    ],
    ids=str,
)
def test_quick_pooling_gives_torchs_values_slopes_and_layout(pool):
    torch.manual_seed(0)
    network = network_of(pool, nn.Conv2d(19, 2, 1))
    # Few levels, so that most windows have ties.
    images = torch.randint(3, (3, 19, 9, 9)).float()
    images[0, 0], images[1, 2, 4:6, 4] = -torch.inf, torch.nan
    images.requires_grad_()

    def passes():
        pooled = network.module[0](images)
        weights = torch.linspace(-1, 1, pooled.numel()).view_as(pooled)
        (slopes,) = torch.autograd.grad(pooled, images, weights)
        return pooled, slopes, torch.tensor([pooled.stride(), slopes.stride()])

    plain = passes()
    with quick_pooling(network):
        quick = passes()
        mapped = torch.vmap(network.module[0])(images[None])
        by_keyword = network.module[0](input=images)
    assert type(quick[0].grad_fn) is not type(plain[0].grad_fn)
    same_bits([*quick, mapped[0], by_keyword], [*plain, plain[0], plain[0]])
    assert "forward" not in vars(network.module[0])


@pytest.mark.slow
def test_noise_that_is_drawn_ahead_is_each_clients_own():
    def after_a_round(cores):
        with threads(cores):
            return change(f"{UNEQUAL} rounds=2 train.batch_size=4 dp.noise_multiplier=1")

    same_bits([after_a_round(2)], [after_a_round(1)])


def test_convolutions_count_as_more_than_their_weights_when_threads_are_chosen():
    model = nn.Sequential(nn.Conv2d(1, 64, 28), nn.Flatten(), nn.Linear(64, 10))
    clients = prepared(
        "clients.count=2 clients.per_round=2 train.batch_size=20", model=model
    ).clients
    assert not InProcessEngine(clients)._steps_are_tiny(0)


def test_parallel_trains_on_an_image_on_which_the_channels_last_kernel_crashes(run):
    narrow = nn.Conv2d(3, 8, (3, 1), stride=2, padding=1, dilation=2)
    rows = TensorDataset(torch.randn(16, 3, 16, 1), torch.arange(16) % 2)
    given = {"model": nn.Sequential(narrow, nn.Flatten(), nn.Linear(112, 2)), "train_data": rows}
    settings = "dp=none rounds=1 clients.count=2 clients.per_round=2"
    quick, plain = (
        run(f"{settings} engine={engine}", test_data=rows, **given).state_dict
        for engine in ("parallel", "inprocess")
    )
    torch.testing.assert_close(quick, plain)
