"""Small models that join stock layers in every way that a stack has a rule for, and in some more.

Each takes examples of shape (6, 6) and gives two scores. Where it needs tokens or a length, it
takes them from the signs of the values.
"""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence


class Joined(nn.Module):
    """`how` joins the `parts`, and a linear layer takes all that it gives."""

    def __init__(self, how, **parts):
        super().__init__()
        self.how = how
        for name, part in parts.items():
            setattr(self, name, part)
        with torch.no_grad():
            self.head = nn.Linear(how(self, torch.ones(1, 6, 6)).numel(), 2)
            # Norms and attention start with ones and zeros, behind which a fault could hide.
            for weight in self.parameters():
                weight += 0.05 * torch.randn_like(weight)

    def forward(self, inputs):
        scores = self.head(self.how(self, inputs.view(-1, 6, 6)).flatten(1))
        # So that NaN spoils a gradient also where `how` reads only signs.
        return scores + 0 * inputs.flatten(1)[:, :1]


def through(*layers, shape=(6, 6)):
    return Joined(lambda m, x: m.body(x.view(-1, *shape)), body=nn.Sequential(*layers))


def on_images(*layers):
    return through(nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), *layers, shape=(1, 6, 6))


def weight(*shape):
    return nn.Parameter(0.3 * torch.randn(shape))


def tokens(x):
    return (x > 0).sum(dim=2)


def lengths(x):
    return (x[:, :, 0] > 0).sum(dim=1).clamp(min=1)


def final(state):
    """All of a recurrent layer's last state, an example a row."""
    parts = state if isinstance(state, tuple) else (state,)
    return torch.cat([part.transpose(0, 1).flatten(1) for part in parts], dim=1)


def recurrent(kind, width=5, **options):
    def how(m, x):
        x = m.first(x)
        outputs, state = m.layer(x if m.layer.batch_first else x.transpose(0, 1))
        outputs = outputs if m.layer.batch_first else outputs.transpose(0, 1)
        # torch's own LSTM does not let a model write to its outputs.
        outputs = functional.relu(outputs, inplace=kind is not nn.LSTM)
        return torch.cat([outputs.flatten(1), final(state)], dim=1)

    return Joined(how, first=nn.Linear(6, 6), layer=kind(6, width, **options))


def packed(kind, read, listed=False, **options):
    def how(m, x):
        each = lengths(x).tolist() if listed else lengths(x).cpu()
        return read(*m.layer(pack_padded_sequence(m.first(x), each, True, enforce_sorted=False)))

    return Joined(how, first=nn.Linear(6, 6), layer=kind(6, 5, **options))


def padded_in_full(outputs, state):
    return pad_packed_sequence(outputs, True, padding_value=0.5, total_length=7)[0]


def mean_by_length(outputs, state):
    doubled = PackedSequence(2 * outputs.data, *outputs[1:])
    steps, each = pad_packed_sequence(doubled, True)
    return steps.sum(dim=1) / each[:, None]


def packing_if_short(m, x):
    if (lengths(x) == 6).all():
        return m.layer(x)[0][:, -1]
    outputs, _ = m.layer(pack_padded_sequence(x, lengths(x), True, enforce_sorted=False))
    return pad_packed_sequence(outputs, True)[0][:, -1]


def encoder_and_decoder(m, x):
    start = m.start.expand(1, len(x), -1).contiguous()
    return m.layer(x.flip(1), m.layer(x, start)[1])[0]


def stepping(kind, width=5):
    def how(m, x):
        state = None
        for step in x.unbind(1):
            state = m.cell(step, state)
        return torch.cat(state, dim=1) if isinstance(state, tuple) else state

    return Joined(how, cell=kind(6, width))


def attending(how, width=8, **options):
    layer = nn.MultiheadAttention(width, 2, batch_first=True, **options)
    return Joined(lambda m, x: how(m.layer, m.first(x), x), first=nn.Linear(6, width), layer=layer)


def hidden(x):
    return torch.arange(6) >= lengths(x)[:, None]


def with_weights(layer, h, x):
    outputs, weights = layer(h, h, h, hidden(x), attn_mask=LATER, average_attn_weights=False)
    return torch.cat([outputs.flatten(1), weights.flatten(1)], dim=1)


def across(layer, h, x):
    return layer(h[:, :2], h, h, need_weights=False)[0]


def translating(m, x):
    masks = {"src_key_padding_mask": hidden(x), "memory_key_padding_mask": hidden(x)}
    return m.body(x, x.flip(2), tgt_mask=LATER, **masks)


def tied(vocabulary, head):
    def how(m, x):
        h = m.table(tokens(x)) + m.places(torch.arange(6))
        return head(h.tanh()[:, -2:], m.table.weight)

    return Joined(how, table=nn.Embedding(vocabulary, 24, 3), places=nn.Embedding(6, 24))


def sharing(width):
    first, second = nn.Linear(width, width), nn.Linear(width, width)
    second.weight = first.weight
    return through(nn.Linear(36, width), first, nn.Tanh(), second, nn.Tanh(), first, shape=(36,))


def residual(m, x):
    h = m.first(x.flatten(1)).relu_()
    out = m.second(h)
    out += h
    return m.norm(out)


def teaching(m, x):
    with torch.no_grad():
        target = m.layer(x.flip(1))
    return m.layer(x) * target


def penalised(m, x):
    return m.layer(x) + sum(w.square().sum() for w in m.layer.parameters() if w.requires_grad)


def writes_through_a_view(m, x):
    images = m.layer(x.view(-1, 4, 3, 3))
    images.view(len(x), -1)[:, :5] *= 3
    return images


def with_ties(m, x):
    tied = x.sign() + m.scale - m.scale.data
    return x * (tied.max() + 2 * torch.min(tied) + 4 * tied.median())


def frozen(layer, *names):
    for name in names:
        layer.get_parameter(name).requires_grad_(False)
    return layer


LATER = torch.ones(6, 6, dtype=torch.bool).triu(1)
DEEP = {"num_layers": 2, "bidirectional": True}

MODULES = {
    "residual": lambda: Joined(
        residual, first=nn.Linear(36, 600), second=nn.Linear(600, 600), norm=nn.LayerNorm(600)
    ),
    "linear_on_steps": lambda: through(nn.Linear(6, 64), nn.ReLU(True), nn.Linear(64, 64, False)),
    "tied_and_twice": lambda: sharing(5),
    "tied_and_twice_wide": lambda: sharing(40),
    "plain_parameters": lambda: Joined(
        lambda m, x: torch.einsum("bij,jk->bik", x @ m.a, m.b) @ m.b.t() * m.c + m.a.sum(),
        a=weight(6, 8),
        b=weight(8, 3),
        c=weight(),
    ),
    "no_grad": lambda: Joined(teaching, layer=nn.Linear(6, 4)),
    "penalty": lambda: Joined(penalised, layer=nn.Linear(6, 4)),
    "unused": lambda: Joined(lambda m, x: x, spare=nn.Linear(3, 3)),
    "branching": lambda: Joined(
        lambda m, x: m.a(x) if x.sum() > 0 else m.b(x), a=nn.Linear(6, 4), b=nn.Linear(6, 4)
    ),
    "ties": lambda: Joined(with_ties, scale=weight(6)),
    "weight_norm": lambda: through(nn.utils.parametrizations.weight_norm(nn.Linear(6, 4))),
    "bilinear": lambda: Joined(lambda m, x: m.layer(x, x.flip(1)), layer=nn.Bilinear(6, 6, 2)),
    "conv1d": lambda: through(
        nn.Conv1d(6, 4, 3, 2, 2, 2), nn.PReLU(4), nn.Conv1d(4, 3, 2, padding="same")
    ),
    "conv2d": lambda: on_images(nn.Conv2d(4, 3, (3, 2), (2, 1), (1, 0), (1, 2)), nn.ReLU(True)),
    "conv2d_wide": lambda: on_images(nn.Conv2d(4, 32, 3, 2), nn.Conv2d(32, 32, 2, padding=1)),
    "conv2d_padded": lambda: on_images(
        nn.Conv2d(4, 4, (2, 3), padding="same"),
        nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"),
        nn.Conv2d(2, 2, 3, padding="valid", bias=False),
    ),
    "conv2d_grouped": lambda: on_images(nn.Conv2d(4, 8, 3, groups=4), nn.Conv2d(8, 6, 2, groups=2)),
    "conv2d_on_frames": lambda: Joined(
        lambda m, x: m.layer(x.view(-1, 2, 3, 2)).view(len(x), -1), layer=nn.Conv2d(2, 3, 2, 1, 1)
    ),
    "conv2d_written": lambda: Joined(writes_through_a_view, layer=nn.Conv2d(4, 3, 2)),
    "conv3d": lambda: through(nn.Conv3d(2, 3, 2, (1, 2, 1), 1), shape=(2, 3, 3, 2)),
    "conv_transposed": lambda: on_images(
        nn.ConvTranspose2d(4, 4, 3, 2, 1, 1), nn.ConvTranspose2d(4, 2, 2, groups=2, dilation=2)
    ),
    "conv_transposed_wide": lambda: through(nn.ConvTranspose1d(18, 8, 3, 2), shape=(18, 2)),
    "group_norm": lambda: on_images(nn.GroupNorm(2, 4), nn.ReLU(True), nn.MaxPool2d(2)),
    "instance_norm": lambda: on_images(nn.InstanceNorm2d(4, affine=True)),
    "layer_norm": lambda: through(nn.LayerNorm((6, 6)), nn.Tanh(), nn.LayerNorm(6, bias=False)),
    "rms_norm": lambda: through(nn.Linear(6, 6), nn.RMSNorm(6)),
    "embedding": lambda: Joined(lambda m, x: m.table(tokens(x)), table=nn.Embedding(7, 2, 3)),
    "embedding_wide": lambda: Joined(
        lambda m, x: m.table(tokens(x)).relu_(), table=nn.Embedding(90, 16, -87, sparse=True)
    ),
    "embedding_by_frequency": lambda: Joined(
        lambda m, x: m.table(tokens(x)), table=nn.Embedding(7, 2, scale_grad_by_freq=True)
    ),
    "embedding_derived": lambda: Joined(
        lambda m, x: functional.embedding(tokens(x), 2 * m.table, 3), table=weight(7, 2)
    ),
    "embedding_bag": lambda: Joined(lambda m, x: m.table(tokens(x)), table=nn.EmbeddingBag(7, 3)),
    "embedding_bag_padded": lambda: Joined(
        lambda m, x: m.table(tokens(x).flatten(), 6 * torch.arange(len(x))),
        table=nn.EmbeddingBag(90, 16, padding_idx=3),
    ),
    "embedding_tied": lambda: tied(7, functional.linear),
    "embedding_tied_wide": lambda: tied(200, lambda h, table: h @ table.T),
    "attention": lambda: attending(with_weights),
    "attention_causal": lambda: attending(
        lambda layer, h, x: layer(h, h, h, None, False, LATER, is_causal=True)[0], bias=False
    ),
    "attention_across": lambda: attending(across),
    "attention_across_wide": lambda: attending(across, 32),
    "attention_apart": lambda: attending(lambda layer, h, x: layer(h, x, x)[0], kdim=6, vdim=6),
    "attention_rare": lambda: attending(across, add_bias_kv=True, add_zero_attn=True),
    "transformer": lambda: Joined(
        translating, body=nn.Transformer(6, 2, 1, 1, 8, 0, batch_first=True)
    ),
    "rnn": lambda: recurrent(nn.RNN, batch_first=True),
    "rnn_relu": lambda: recurrent(nn.RNN, nonlinearity="relu", bias=False, **DEEP),
    "gru": lambda: recurrent(nn.GRU, **DEEP),
    "gru_wide": lambda: recurrent(nn.GRU, 32, bias=False),
    "gru_twice": lambda: Joined(
        encoder_and_decoder, layer=nn.GRU(6, 5, batch_first=True), start=weight(5)
    ),
    "gru_on_parts": lambda: Joined(
        lambda m, x: m.layer(x.view(-1, 3, 6))[0].reshape(len(x), -1),
        layer=nn.GRU(6, 5, batch_first=True),
    ),
    "lstm": lambda: recurrent(nn.LSTM, batch_first=True, **DEEP),
    "lstm_wide": lambda: recurrent(nn.LSTM, 32),
    # Large enough for oneDNN, and long enough that its gradients are formed.
    "lstm_long": lambda: Joined(
        lambda m, x: m.layer(x.view(-1, 36, 1))[0][:, -1], layer=nn.LSTM(1, 40, batch_first=True)
    ),
    "gru_large": lambda: recurrent(nn.GRU, 48, num_layers=2),
    "lstm_projected": lambda: recurrent(nn.LSTM, proj_size=3, **DEEP),
    "lstm_half_frozen": lambda: Joined(
        lambda m, x: m.layer(x.transpose(0, 1))[1][1][0],
        layer=frozen(nn.LSTM(6, 5), "weight_hh_l0", "bias_ih_l0"),
    ),
    "lstm_cell": lambda: stepping(nn.LSTMCell, 32),
    "gru_cell": lambda: stepping(nn.GRUCell),
    "rnn_cell": lambda: stepping(nn.RNNCell),
    "packed": lambda: packed(nn.LSTM, lambda _, state: final(state), **DEEP),
    "packed_and_padded": lambda: packed(nn.GRU, padded_in_full, **DEEP),
    "packed_mean": lambda: packed(nn.LSTM, mean_by_length),
    "packed_last_step": lambda: packed(nn.GRU, lambda o, _: pad_packed_sequence(o)[0][-1]),
    "packed_if_short": lambda: Joined(packing_if_short, layer=nn.GRU(6, 5, batch_first=True)),
    "packed_by_a_list": lambda: packed(nn.GRU, lambda _, state: final(state), listed=True),
}
