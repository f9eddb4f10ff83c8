"""Whatever a pass leaves in a model is in neither the next client's copy nor the next example's."""

import io
import logging
import re
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset
from training.models.plain_loops import scripted

import fl_dp
from fl_dp.base.config.schema import Config, DpConfig
from fl_dp.data.examples import Examples, Records
from fl_dp.training.dp_sgd import example_gradients
from fl_dp.training.network import Network

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")


class Span(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


@dataclass
class Moments:
    mean: np.ndarray
    count: int = 0

    def __call__(self, layer, inputs):
        self.count += 1


@dataclass(slots=True)
class Slotted:
    mean: torch.Tensor
    late: int = field(init=False, repr=False)


class Tagged(torch.Tensor):
    __slots__ = ("tag",)

    def new_empty(self, size):
        return super().new_empty(size).as_subclass(Tagged)


class Keeping(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.clip, self.other = nn.Linear(2, 2), nn.Hardtanh(), nn.Identity()
        self.bank = self.other.bank = torch.zeros(2, 2**14)
        self.span, self.hidden = Span(torch.zeros(()), torch.ones(())), torch.zeros(2)
        self.tied, self.row, self.listed = (self.head.weight,), self.bank[0], [self.hidden]
        self.register_buffer("late", None)
        self.register_buffer("unsaved", torch.zeros(2, 2), persistent=False)
        self.other.register_buffer("unsaved", self.unsaved, persistent=False)
        self.pair = torch.zeros(2, 2)
        self.register_buffer("saved", self.pair[0])
        self.first, self.ready, self.scale = self.unsaved[0], False, None
        self.moments, self.options = Moments(np.zeros(2)), SimpleNamespace(level=1)
        self.counts, self.recent, self.met = Counter(a=1), deque([1], 2), {1}
        self.points, self.links = torch.ones(2, requires_grad=True), torch.eye(2).to_sparse()
        self.spare, self.empty = [nn.Linear(1, 1)], torch.empty(0)
        self.other.register_forward_pre_hook(Moments(np.zeros(1)))
        self.slotted, self.prior = Slotted(torch.zeros(1)), torch.distributions.Normal(0.0, 1.0)
        self.method, self.shift = Moments(np.zeros(1)).__call__, partial(torch.add, torch.zeros(1))
        self.stepper = torch.optim.SGD([torch.ones(1, requires_grad=True)], momentum=0.9)
        self.ordered, self.objects = OrderedDict(), np.array([Moments(np.zeros(1))])

    def seen(self):
        plain = {key: value for key, value in vars(self).items() if key != "_modules"}
        parts = self.bank.sum(), self.clip.max_val, self.points.grad, self.spare[0].weight
        extras = vars(self.head.weight), vars(self.ordered), hasattr(self.slotted, "late")
        bias = self.head.bias
        inner = self.stepper.state, self.spare[0].training, bias.requires_grad, bias.grad
        return repr((plain, parts, extras, inner, vars(self.other)))


def step(optimizer):
    optimizer.param_groups[0]["params"][0].sum().backward()
    optimizer.step()


WRITES = {
    "a large tensor in place": lambda model: model.bank.add_(1),
    "a large tensor's data": lambda model: model.bank.data.add_(1),
    "a tensor through NumPy": lambda model: model.hidden.numpy().fill(3),
    "a tensor's data replaced": lambda model: setattr(model.hidden, "data", torch.ones(5)),
    "a tensor's shape": lambda model: model.hidden.unsqueeze_(0),
    "a tensor joined to a graph": lambda model: model.hidden.add_(0 * model.head.bias),
    "a tensor's gradient": lambda model: model.points.sum().backward(),
    "a sparse tensor": lambda model: model.links.mul_(2),
    "a tensor in a tuple": lambda model: model.span.low.fill_(-3),
    "a float of torch's layer": lambda model: setattr(model.clip, "max_val", 7.0),
    "a tensor that becomes None": lambda model: setattr(model, "hidden", None),
    "a NumPy float": lambda model: setattr(model, "scale", np.float32(2)),
    "a flag": lambda model: setattr(model, "ready", True),
    "a buffer that was None": lambda model: setattr(model, "late", torch.ones(2)),
    "a new buffer": lambda model: model.register_buffer("new", torch.ones(2), persistent=False),
    "a view of an unsaved buffer": lambda model: model.first.add_(1),
    "a shared unsaved buffer": lambda model: model.other.unsaved.add_(1),
    "memory beside a saved buffer": lambda model: model.pair[1].add_(1),
    "a list": lambda model: model.listed.append(1),
    "a counter": lambda model: model.counts.update("ab"),
    "a deque": lambda model: model.recent.extend([2, 3]),
    "a set": lambda model: model.met.add(2),
    "an object's array": lambda model: model.moments.mean.fill(1),
    "an object's number": lambda model: setattr(model.moments, "count", 3),
    "a namespace": lambda model: setattr(model.options, "level", 2),
    "a layer in a list": lambda model: model.spare[0].weight.data.add_(1),
    "a hook's own state": lambda model: model.other(torch.ones(1)),
    "a new hook": lambda model: model.other.register_forward_hook(print, with_kwargs=True),
    "a hook removed": lambda model: model.other._forward_pre_hooks.clear(),
    "all hooks replaced": lambda model: setattr(model.other, "_forward_pre_hooks", OrderedDict()),
    "a slot": lambda model: setattr(model.slotted, "mean", torch.ones(1)),
    "a slot that was empty": lambda model: setattr(model.slotted, "late", 1),
    "a slot's tensor": lambda model: model.slotted.mean.add_(1),
    "a distribution": lambda model: model.prior.loc.add_(1),
    "an optimiser's momentum": lambda model: step(model.stepper),
    "a method's object": lambda model: model.method(None, None),
    "a partial's argument": lambda model: model.shift.args[0].add_(1),
    "a weight's attribute": lambda model: setattr(model.head.weight, "mean_input", 1.0),
    "one named as a layer's mode": lambda model: setattr(model.head.weight, "training", 1.0),
    "whether a weight trains": lambda model: model.head.bias.requires_grad_(False),
    "a weight's gradient": lambda model: model.head.bias.sum().backward(),
    "a dict's attribute": lambda model: setattr(model.ordered, "mean", 1.0),
    "an object in an array": lambda model: model.objects[0].mean.fill(1),
    "the mode of a layer in a list": lambda model: model.spare[0].eval(),
}


def copied(network):
    file = io.BytesIO()
    torch.save(network, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("in_a_worker", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_the_next_copy_lacks_it(write, in_a_worker):
    def seen():
        return re.sub(r"0x\w+", "", network.module.seen())

    network = Network(Keeping(), Config(device="cpu"))
    before = seen()
    if in_a_worker:
        WRITES[write](network.module)
        network = copied(network)
    for _ in range(2):
        WRITES[write](network.module)
        assert seen() != before
        network.load(network.initial, training=True)
        assert seen() == before
    model = network.module
    assert model.bank is model.other.bank and model.tied[0] is model.head.weight
    assert model.listed[0] is model.hidden
    model.row.fill_(5)
    assert model.bank[0, 0] == 5


def test_a_copy_keeps_a_tensors_class_and_the_programs_logger():
    model = Keeping()
    model.tagged, model.log = torch.zeros(1).as_subclass(Tagged), logging.getLogger("keeping")
    model.tagged.tag = 0
    network = Network(model, Config(device="cpu"))
    network.module.tagged.tag = 5
    network.load(network.initial, training=True)
    assert network.module.tagged.tag == 0 and network.module.log is model.log


def test_a_large_frozen_weight_is_copied_only_when_it_is_written_to():
    model = nn.Sequential(nn.Linear(256, 256).requires_grad_(False), nn.Linear(256, 2))
    network = Network(model, Config(device="cpu"), whole=False)

    def is_shared():
        weights = network.module[0].weight, network.resident.large["0.weight"]
        return len(set(map(torch._C._data_address, weights))) == 1

    inputs = torch.ones(3, 256, requires_grad=True)
    for write in (lambda w: w.zero_(), lambda w: w.data.zero_(), lambda w: w.numpy().fill(0)):
        network.load(network.initial, training=True)
        with network.kernels.in_use():
            outputs = network.module(inputs)
        outputs.sum().backward()
        network.resident.verify()
        torch.testing.assert_close(outputs, model(inputs))
        assert is_shared()
        write(network.module[0].weight)
        assert not is_shared()


@pytest.mark.slow_except(every=3)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize(
    "unused",
    [
        lambda: torch.empty(3, device="meta"),
        lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
        lambda: [nn.LazyLinear(3)],
    ],
)
def test_a_rare_attribute_changes_nothing(run, unused):
    model, inputs = Aliasing(listed=False), torch.linspace(-1, 1, 16).view(8, 2)
    given = {"model": model, "train_data": TensorDataset(inputs, torch.arange(8) % 2)}
    settings = "engine=batched rounds=1 clients.count=2 clients.per_round=2 dp.noise_multiplier=1"
    settings += " dp.secure_rng=false"
    plain = run(settings, **given)
    model.unused = unused()
    torch.testing.assert_close(run(settings, **given).state_dict, plain.state_dict)


def test_a_worker_can_get_a_model_with_a_recurrent_layer():
    model = Keeping()
    model.memory = nn.LSTM(2, 2)
    network = Network(model, Config(device="cpu"))
    other, inputs = copied(network), torch.ones(1, 2)
    other.load(network.initial, training=True)
    assert torch.equal(other.module.memory(inputs)[0], model.memory(inputs)[0])


class Centring(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = torch.zeros(4)

    def forward(self, inputs):
        self.mean = 0.99 * self.mean + 0.01 * inputs.detach().mean(0)
        return inputs - self.mean


class CentringLate(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", None)

    def forward(self, inputs):
        if self.training:
            self.mean = 0.01 * inputs.detach().mean(0) + (0 if self.mean is None else self.mean)
        return inputs if self.mean is None else inputs - self.mean


@pytest.mark.slow_except("CentringLate-auto")
@pytest.mark.parametrize("engine", ["inprocess", "auto"])
@pytest.mark.parametrize("layer", [CentringLate, lambda: scripted(Centring())])
def test_one_client_moves_the_sum_by_at_most_twice_the_norm(run, layer, engine):
    inputs = torch.randn(20, 4, 4, generator=torch.Generator().manual_seed(0))
    labels, model = (inputs[..., 0] > 0).long(), nn.Sequential(layer(), nn.Linear(4, 2))
    sums = []
    for first in (inputs[0], inputs[0] + 1e4):
        held = zip([first, *inputs[1:]], labels, strict=True)
        result = run(
            f"engine={engine} rounds=1 clients.per_round=20 dp.trust=central "
            "dp.secure_rng=false dp.clipping_norm=0.01 dp.noise_multiplier=1 "
            "server.lr=1 server.momentum=0",
            model=model,
            train_data={f"c{n:02}": TensorDataset(*pair) for n, pair in enumerate(held)},
            test_data=TensorDataset(inputs[1], labels[1]),
        )
        sums.append(20 * torch.cat([t.flatten() for t in result.state_dict.values()]))
    assert 0 < (sums[0] - sums[1]).norm() <= 0.0201


class Peaking(nn.Module):
    """Writes only once it meets a value above 6, which no trial does."""

    def __init__(self, kept_in, size=1):
        super().__init__()
        self.head, start = nn.Linear(2, 2), torch.full((size,), 6.0)
        if kept_in == "a frozen parameter":
            self.peak = nn.Parameter(start, requires_grad=False)
        elif kept_in == "a view of a buffer":
            self.register_buffer("range", start)
            self.peak = self.range[:1]
        else:
            self.range = nn.Parameter(start)
            self.peak = self.range.data

    def forward(self, inputs):
        if inputs.max() > self.peak[0]:
            self.peak.fill_(inputs.max().item())
        return self.head(inputs / self.peak[0])


def gradients_after(first, model, whole, task=None):
    config = Config(device="cpu", dp=DpConfig(mechanism="dp_sgd"))
    network = Network(model, config, task, whole=whole)
    network.load(network.initial, training=True)
    examples = Examples(torch.tensor([[first, 1.0], [1.0, 2.0]]), torch.tensor([0, 1]))
    *_, gradients = example_gradients(network, examples, torch.arange(2), 0, pytest.fail)
    return torch.cat([part.dense()[-1].flatten() for part in gradients])


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("kept_in", ["a frozen parameter", "a view of a buffer", "a weight's data"])
def test_no_example_changes_the_gradient_of_the_next(kept_in, whole):
    model = Peaking(kept_in)
    assert torch.equal(gradients_after(1.0, model, whole), gradients_after(1e4, model, whole))


@pytest.mark.parametrize("whole", [False, True])
def test_nor_through_a_large_frozen_tensor(whole):
    model = Peaking("a frozen parameter", 2**15)
    assert torch.equal(gradients_after(1.0, model, whole), gradients_after(1e4, model, whole))


class Distilling(nn.Module):
    def __init__(self, vectorises):
        super().__init__()
        self.table, self.vectorises = nn.Embedding(3, 2), vectorises

    def forward(self, inputs):
        was = self.training
        self.eval()
        tokens = inputs[:, 0].long()
        teacher = self.table(tokens if self.vectorises else torch.tensor(tokens.numpy()))
        self.train(was)
        return teacher * (3 if self.training else 1)


@pytest.mark.parametrize("vectorises", [False, True])
def test_an_example_that_raises_leaves_the_mode_as_it_was(vectorises):
    network = Network(Distilling(vectorises), Config(device="cpu", dp=DpConfig(mechanism="dp_sgd")))
    errors, of_second = [], []
    for first in (1.0, 9.0):
        network.load(network.initial, training=True)
        examples = Examples(torch.tensor([[first], [2.0]]), torch.tensor([0, 1]))
        *_, (last,) = example_gradients(network, examples, torch.arange(2), 0, errors.append)
        of_second.append(last.dense()[-1])
    assert len(errors) == 1 and any(network.fast_paths.vmap.values()) == vectorises
    torch.testing.assert_close(*of_second)


class Aliasing(nn.Module):
    def __init__(self, listed):
        super().__init__()
        self.head = nn.Linear(2, 2)
        self.weights = [self.head.weight] if listed else []

    def forward(self, inputs):
        return self.head(inputs).tanh() @ (self.weights or [self.head.weight])[0]


class Penalised(fl_dp.Task):
    def loss(self, model, batch):
        (weight,) = model.weights or [model.head.weight]
        return model.head(batch[0]).square().mean() + weight.square().sum()


@pytest.mark.parametrize("task", [None, Penalised()])
def test_a_weight_that_is_used_through_a_list_gets_its_whole_gradient(task):
    listed, plain = Aliasing(listed=True), Aliasing(listed=False)
    plain.load_state_dict(listed.state_dict())
    torch.testing.assert_close(*(gradients_after(1.0, m, False, task) for m in (listed, plain)))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.gate = nn.Linear(2, 2), nn.Parameter(torch.tensor(-1.0))
        self.weights = [self.head.weight]

    def forward(self, inputs):
        scores = self.head(inputs) * self.gate
        return scores + inputs @ self.weights[0].T if self.gate > 0 else scores


def test_an_earlier_example_does_not_decide_whether_a_listed_weight_gets_its_gradient():
    model, records = Gated(), Records.of([(torch.tensor([1.0, 2.0]), 1)] * 2)

    def later_gradients(earlier):
        network = Network(model, Config(device="cpu", dp=DpConfig(mechanism="dp_sgd")))
        network.load(network.initial, training=True)
        if earlier:
            list(example_gradients(network, records, torch.arange(1), 0, pytest.fail))
        network.module.gate.data.fill_(0.1)
        groups = example_gradients(network, records, torch.arange(2), 0, pytest.fail)
        return torch.cat([group[1].dense() for group in groups])

    torch.testing.assert_close(later_gradients(True), later_gradients(False))


class Joining(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.peak = nn.Linear(2, 2), nn.Parameter(torch.ones(1), requires_grad=False)

    def forward(self, inputs):
        scores = self.head(inputs)
        scaled = scores / self.peak.clone()
        if inputs.max() > 6:
            self.peak.copy_(scores.abs().max())
        return scaled


class JoiningBuffer(Aliasing):
    def __init__(self):
        super().__init__(listed=True)
        self.register_buffer("shift", torch.zeros(1))
        self.shifts = [self.shift]

    def forward(self, inputs):
        scores = super().forward(inputs) + self.shifts[0]
        if inputs.max() > 6:
            self.shifts[0].copy_(self.weights[0].square().sum())
        return scores


class Hooking(Aliasing):
    def forward(self, inputs):
        if inputs.max() > 6:
            self.weights[0].register_hook(torch.neg)
        return super().forward(inputs)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("build", [Joining, JoiningBuffer, partial(Hooking, listed=True)])
def test_what_an_example_does_to_a_weights_graph_does_not_reach_the_next(build, whole):
    model = build()
    torch.testing.assert_close(*(gradients_after(first, model, whole) for first in (1.0, 9.0)))


class ScalingBackwards(nn.Linear):
    def forward(self, inputs):
        scores = super().forward(inputs)
        scores.register_hook(lambda slopes: slopes * self.weight.norm())
        return scores


def test_a_hook_that_reads_a_weight_leaves_no_graph_in_the_gradient():
    gradients = gradients_after(1.0, ScalingBackwards(2, 2), whole=False)
    assert not any(gradient.requires_grad for gradient in gradients)


def test_a_scripted_layer_trains_in_bfloat16(run):
    model = nn.Sequential(scripted(Centring()), nn.Linear(4, 2))
    data = TensorDataset(torch.linspace(-1, 1, 32).view(8, 4), torch.arange(8) % 2)
    settings = "precision=bfloat16 dp=none rounds=1 clients.count=2 clients.per_round=2"
    result = run(settings, model=model, train_data=data, test_data=data)
    assert not torch.equal(result.state_dict["1.weight"], model[1].weight)
