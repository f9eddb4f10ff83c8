"""One pass over a stack gives each member the gradient that a plain loop gives it."""

import copy

import numpy as np
import pytest
import torch
from federation.parts import built
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint
from training.vmapped.modules import MODULES, Joined, lengths, through, tokens

from fl_dp.base.config.schema import Config, DpConfig
from fl_dp.data.examples import Examples, Records
from fl_dp.privacy.contributions import Dense, Ghost, SequenceGhost, clip_and_sum
from fl_dp.privacy.sensitivity import Clipper
from fl_dp.training import dp_sgd
from fl_dp.training.convolving import Window
from fl_dp.training.network import Network
from fl_dp.training.vmapped.convolutions import kernel_gradients
from fl_dp.training.vmapped.examples import room, stacking_of
from fl_dp.training.vmapped.passes import client_gradients

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:LSTM with proj")

BOUND, COUNT = 0.01, 6
INPUTS = torch.randn(COUNT, 6, 6, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(COUNT) % 2
# These read values in Python, or take a view that a stack of convolutions does not give.
NOT_FOR_CLIENTS = "packed", "branching", "conv2d_on_frames"


def loaded(model, mechanism="dp_sgd", **settings):
    config = Config(device="cpu", dp=DpConfig(mechanism=mechanism), **settings)
    network = Network(model, config, whole=False)
    network.load(network.initial, training=True)
    return network


def plain_gradient(model, inputs, labels):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    loss = cross_entropy(model(inputs.clone()), labels)
    found = torch.autograd.grad(loss, weights, materialize_grads=True)
    return torch.cat([part.to_dense().flatten() for part in found]).double()


def clipped_in_a_loop(model):
    pairs = zip(INPUTS[:, None], LABELS[:, None], strict=True)
    each = [plain_gradient(copy.deepcopy(model), *pair) for pair in pairs]
    assert all(gradient.norm() > BOUND for gradient in each)
    return torch.stack([gradient * BOUND / gradient.norm() for gradient in each])


def chunks(network, inputs=INPUTS, lazy=False, errors=None):
    examples = Examples(inputs, LABELS)
    examples = Records.of(list(zip(inputs, LABELS, strict=True))) if lazy else examples
    on_error = pytest.fail if errors is None else errors.append
    return list(dp_sgd.example_gradients(network, examples, torch.arange(COUNT), 0, on_error))


def clipped(network, *arguments, **options):
    """Each example's share of the sum, in the order of the chunks."""
    clipper = Clipper(BOUND, 2, "global", tuple(network.layout.sizes))
    return torch.stack(
        [
            clip_and_sum(clipper, chunk, alone)[0]
            for chunk in chunks(network, *arguments, **options)
            for alone in np.eye(len(chunk[0].norms(2)))
        ]
    )


def assert_each_is_found(wanted, found):
    distances = (wanted[:, None] - found[None]).norm(dim=2)
    assert distances.amin(dim=1).max() <= 1e-5 * BOUND
    assert len(found) == COUNT and found.norm(dim=1).max() <= BOUND


@pytest.fixture
def without_the_loop(monkeypatch):
    monkeypatch.setattr(dp_sgd, "_looped", lambda *_, **__: pytest.fail("It took the loop."))


@pytest.mark.parametrize("name", MODULES)
def test_each_clipped_gradient_is_that_of_a_plain_loop(name, without_the_loop):
    model = built(MODULES[name])
    network, wanted = loaded(model), clipped_in_a_loop(model)
    assert_each_is_found(wanted, clipped(network))
    # And the others' stay so beside one that is not finite.
    spoilt = INPUTS.clone()
    spoilt[2, 0], spoilt[2, 1] = torch.nan, torch.inf
    assert_each_is_found(wanted[torch.arange(COUNT) != 2], clipped(network, spoilt))


@pytest.mark.parametrize("name", ["residual", "transformer", "lstm", "packed"])
def test_so_it_is_with_a_dataset(name, without_the_loop):
    model = built(MODULES[name])
    assert_each_is_found(clipped_in_a_loop(model), clipped(loaded(model), lazy=True))


@pytest.mark.parametrize("name", [n for n in MODULES if not n.startswith(NOT_FOR_CLIENTS)])
def test_each_client_of_a_stack_gets_the_gradient_at_its_own_weights(name):
    models = [built(MODULES[name]) for _ in range(2)]
    with torch.no_grad():
        for weight in models[1].parameters():
            weight *= 0.9 if weight.requires_grad else 1
    network = loaded(models[0], "update_gaussian")
    each = ([w for w in model.parameters() if w.requires_grad] for model in models)
    weights = [torch.stack(pair).detach() for pair in zip(*each, strict=True)]
    batches = [INPUTS.view(2, -1, 6, 6).clone(), LABELS.view(2, -1)]
    found = client_gradients(network, weights, batches, torch.arange(2), None)
    for n, model in enumerate(models):
        wanted = plain_gradient(model, batches[0][n], batches[1][n])
        own = torch.cat([stack[n].flatten() for stack in found])
        assert (own - wanted).norm() <= 1e-5 * wanted.norm()


@pytest.mark.parametrize(
    ("name", "weight", "form"),
    [
        ("residual", "second.weight", Ghost),
        ("linear_on_steps", "body.0.weight", Dense),
        ("linear_on_steps", "body.2.weight", SequenceGhost),
        ("tied_and_twice", "body.1.weight", Dense),
        ("tied_and_twice_wide", "body.1.weight", SequenceGhost),
        ("conv2d_wide", "body.0.weight", Dense),
        ("conv2d_wide", "body.3.weight", SequenceGhost),
        ("conv_transposed_wide", "body.0.weight", SequenceGhost),
        ("embedding", "table.weight", Dense),
        ("embedding_wide", "table.weight", SequenceGhost),
        ("embedding_tied_wide", "table.weight", SequenceGhost),
        ("attention_across_wide", "layer.in_proj_weight", SequenceGhost),
        ("gru_wide", "layer.weight_ih_l0", Dense),
        ("gru_wide", "layer.weight_hh_l0", SequenceGhost),
        ("lstm_wide", "layer.weight_hh_l0", SequenceGhost),
        ("lstm_cell", "cell.weight_hh", SequenceGhost),
        # Weights that no rule sees are formed, and leave the others their factors.
        ("plain_parameters", "b", Dense),
        ("plain_parameters", "head.weight", Ghost),
    ],
)
def test_each_weight_takes_the_cheaper_form(name, weight, form):
    network = loaded(built(MODULES[name]))
    (chunk,) = chunks(network)
    assert type(chunk[network.trained_names.index(weight)]) is form


@pytest.mark.parametrize("name", ["packed", "packed_and_padded", "packed_mean"])
def test_packed_sequences_of_any_length_share_one_pass(name):
    assert len(chunks(loaded(built(MODULES[name])))) == 1


def test_a_model_that_mixes_a_batch_gets_each_example_alone(without_the_loop):
    model = built(lambda: Joined(lambda m, x: m.a(x + x.sum(0) - x.flip(0)), a=nn.Linear(6, 3)))
    assert_each_is_found(clipped_in_a_loop(model), clipped(loaded(model)))


def forgiving(m, x):
    try:
        return m.table(tokens(x))
    except IndexError:
        return m.table(tokens(x) * 0)


def forgiving_a_branch(m, x):
    try:
        sign = 1 if x.sum() > 0 else -1
    except Exception:
        sign = 7
    return m.table(tokens(x) // 2) * sign


def with_its_own_vmap(m, x):
    return torch.vmap(m.a, in_dims=1, out_dims=1)(x)


def masking_its_weights(m, x):
    with torch.no_grad():
        m.a.weight.masked_fill_(x[0, :3] > 1, 0)
    return m.a(x)


def with_a_gradient(m, x):
    with torch.enable_grad():
        x = x.clone().requires_grad_()
        return torch.autograd.grad(m.a(x).tanh().sum(), x, create_graph=True)[0]


def with_an_older_hook(m, x):
    m.last = nn.Tanh()
    m.last.register_backward_hook(lambda _, of_inputs, __: (-of_inputs[0],))
    return m.last(m.a(x))


@pytest.mark.filterwarnings("ignore:Use of masked_fill_", "ignore:Using a non-full backward")
@pytest.mark.parametrize(
    "how",
    [
        forgiving,
        forgiving_a_branch,
        with_its_own_vmap,
        masking_its_weights,
        with_a_gradient,
        with_an_older_hook,
        lambda m, x: m.a(x) * (1 + x.sum(2, keepdim=True) * (m.a(x).grad_fn is None)),
        lambda m, x: checkpoint(m.a, x, use_reentrant=False),
        lambda m, x: m.a(x) * x.mean().item(),
        lambda m, x: torch.autocast("cpu")(m.a.forward)(x).float(),
    ],
)
def test_what_a_stack_cannot_do_exactly_is_done_for_each_example_alone(how):
    model = built(lambda: Joined(how, table=nn.Embedding(4, 2), a=nn.Linear(6, 3)))
    assert_each_is_found(clipped_in_a_loop(model), clipped(loaded(model)))


@pytest.mark.parametrize("derived", [False, True])
@pytest.mark.parametrize("token", [-1, 7])
def test_a_token_out_of_range_reads_no_other_examples_table(token, derived):
    def how(m, x):
        table = 2 * m.table.weight if derived else m.table.weight
        return nn.functional.embedding(tokens(x).where(x[:, 0] != 5, token), table)

    model, errors = built(lambda: Joined(how, table=nn.Embedding(7, 2))), []
    spoilt = INPUTS.clone()
    spoilt[2, 0, 0] = 5
    found = clipped(loaded(model), spoilt, errors=errors)
    assert_each_is_found(clipped_in_a_loop(model)[torch.arange(COUNT) != 2], found)
    assert [type(error) for error in errors] == [IndexError]


def test_each_example_has_its_own_dropout_between_recurrent_layers():
    model = built(lambda: Joined(lambda m, x: m.a(x[0])[0][None], a=nn.GRU(6, 5, 2, dropout=0.5)))
    found = clipped(loaded(model), INPUTS[:1].repeat(COUNT, 1, 1))[::2]
    assert torch.pdist(found).min() > 0.01 * BOUND


def test_a_branch_on_a_coin_keeps_its_odds():
    """If examples that disagree on it tossed again, the rare side would get rarer."""

    def how(m, x):
        return m.a(x) if torch.rand(()) < 0.2 else m.b(x)

    network = loaded(built(lambda: Joined(how, a=nn.Linear(6, 1), b=nn.Linear(6, 1))))
    examples = Examples(torch.ones(200, 6, 6), torch.zeros(200, dtype=torch.int64))
    with network.seeded(0):
        found = list(dp_sgd.example_gradients(network, examples, torch.arange(200), 0, pytest.fail))
    assert 28 <= sum(int((chunk[0].norms(2) > 1e-9).sum()) for chunk in found) <= 52


def test_the_weights_at_which_a_form_first_comes_do_not_decide_its_way():
    """With a bias of zero, padding that stayed in would lose every maximum, and so be hidden."""

    def how(m, x):
        steps = pack_padded_sequence(x, lengths(x), True, enforce_sorted=False)
        return m.norm(pad_packed_sequence(m.layer(steps)[0], True)[0]).relu().max(dim=1)[0]

    model = built(lambda: Joined(how, layer=nn.LSTM(6, 16), norm=nn.LayerNorm(16)))
    network, late = loaded(model), loaded(model)
    with torch.no_grad():
        network.module.norm.bias.zero_()
    chunks(network)
    network.load(network.initial, training=True)
    assert_each_is_found(clipped_in_a_loop(model), clipped(network))
    assert torch.equal(clipped(network), clipped(late))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_frozen_encoder_that_drops_its_padding_still_does():
    def how(m, x):
        with torch.no_grad():
            hidden = torch.arange(6) >= (x[:, :, 0] > 0).sum(dim=1, keepdim=True).clamp(1, 5)
            return m.body.eval()(x, src_key_padding_mask=hidden).mean(dim=1)

    def build():
        layer = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
        body = nn.TransformerEncoder(layer, 1, mask_check=False).requires_grad_(False)
        return Joined(how, body=body)

    model = built(build)
    assert_each_is_found(clipped_in_a_loop(model), clipped(loaded(model)))


def test_a_faint_image_keeps_its_digits_in_group_norm():
    def build():
        layers = nn.Upsample(40), nn.Conv2d(1, 16, 3), nn.GroupNorm(16, 16), nn.MaxPool2d(19)
        return through(*layers, shape=(1, 6, 6))

    model, faint = built(build), 0.7 + 0.05 * INPUTS
    wanted = clipped(loaded(copy.deepcopy(model), precision="float64"), faint)
    assert (clipped(loaded(model), faint) - wanted).norm(dim=1).max() <= 2e-5 * BOUND


def test_an_image_on_which_the_channels_last_kernel_crashes_is_trained():
    def build():
        narrow = nn.Conv2d(32, 8, (3, 1), (1, 3), (1, 2), (1, 2))
        return through(nn.Conv2d(1, 32, (1, 6)), narrow, shape=(1, 6, 6))

    model = built(build)
    assert_each_is_found(clipped_in_a_loop(model), clipped(loaded(model)))


@pytest.mark.parametrize(
    ("layers", "values"),
    [
        (
            lambda: [
                nn.Upsample(100),
                nn.Conv2d(1, 32, 1).requires_grad_(False),
                nn.MaxPool2d(100),
            ],
            320_000,
        ),
        (
            lambda: [
                nn.Upsample((200, 8)),
                nn.Flatten(1, 2),
                nn.TransformerEncoderLayer(8, 4, 8, batch_first=True),
            ],
            480_000,
        ),
    ],
    ids=["frozen", "attention"],
)
def test_values_that_no_rule_sees_limit_a_stack_too(layers, values):
    network = loaded(built(lambda: through(*layers(), shape=(1, 6, 6))))
    assert stacking_of(network, [INPUTS[:1], LABELS[:1]]).most * values <= room(network)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "geometry", [(3, 1, 1), (3, 1, 0), (3, 2, (0, 2)), (1, 2, 0), (2, 1, 1, 2), (6, 1, 0)], ids=str
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_member_with_nan_spoils_no_others_kernel_gradient(geometry, order, batch, dtype):
    layer, members = built(lambda: nn.Conv2d(2, 4, *geometry)).to(dtype), 5
    images = torch.randn(members * batch, 2, 6, 6, generator=torch.Generator().manual_seed(0))
    images = images.to(dtype)
    images[0] = torch.nan
    given, gradients = images.clone(memory_format=order), layer(images).detach().cos()
    found = kernel_gradients(given, gradients, members, layer.weight, Window.of(layer))
    pairs = zip(images.split(batch), gradients.split(batch), strict=True)
    wanted = [torch.autograd.grad(layer(x), layer.weight, g)[0] for x, g in pairs]
    torch.testing.assert_close(found[1:], torch.stack(wanted[1:]))
    torch.testing.assert_close(given, images, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_members_taken_a_few_at_a_time_keep_their_order(monkeypatch, dtype):
    monkeypatch.setattr("fl_dp.training.vmapped.convolutions._VALUES_IN_CACHE", 1)
    layer = built(lambda: nn.Conv2d(2, 4, 3, padding=1)).to(dtype)
    images = torch.randn(13, 2, 6, 6, generator=torch.Generator().manual_seed(0)).to(dtype)
    images = images.to(memory_format=torch.channels_last)
    gradients = layer(images).detach().cos()
    found = kernel_gradients(images, gradients, len(images), layer.weight, Window.of(layer))
    pairs = zip(images.split(1), gradients.split(1), strict=True)
    wanted = [torch.autograd.grad(layer(x), layer.weight, g)[0] for x, g in pairs]
    torch.testing.assert_close(found, torch.stack(wanted))


def test_the_strides_of_the_first_example_do_not_decide_the_way():
    def way(inputs):
        model = built(lambda: Joined(lambda m, x: m.a(x.view(len(x), -1)), a=nn.Linear(36, 2)))
        return stacking_of(loaded(model), [inputs, LABELS[:1]])

    assert way(INPUTS[:1].mT) == way(INPUTS[:1]) is not None


@pytest.mark.parametrize("penalty", [0, 1])
def test_padding_stays_in_only_if_training_ignores_it(penalty):
    def how(m, x):
        steps = pack_padded_sequence(x, lengths(x), True, enforce_sorted=False)
        outputs = m.drop(pad_packed_sequence(m.layer(steps)[0], True)[0])
        return outputs.sum(dim=1) + penalty * m.training * outputs.mean(dim=1)

    model = built(lambda: Joined(how, layer=nn.LSTM(6, 4, 2, dropout=0.1), drop=nn.Dropout()))
    assert stacking_of(loaded(model), [INPUTS[:1], LABELS[:1]]).shortcuts.pads == (not penalty)
