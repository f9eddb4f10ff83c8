"""The larger models of the benchmarks."""

from functools import partial

from torch import Tensor, nn

VOCABULARY, LENGTH, CHANNELS, COLUMNS = 90, 40, 16, 200


def cifar_cnn() -> nn.Module:
    """That of pfl-research's CIFAR-10 benchmark."""
    return nn.Sequential(
        nn.Conv2d(3, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Dropout(0.25),
        nn.Flatten(),
        nn.Linear(64 * 14 * 14, 128),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Linear(128, 10),
    )


def _normed(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(4, outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first, self.second = _normed(inputs, outputs, 3, stride), _normed(outputs, outputs, 3)
        self.shortcut = nn.Identity() if stride == 1 else _normed(inputs, outputs, 1, stride)

    def forward(self, images: Tensor) -> Tensor:
        return (self.second(self.first(images).relu()) + self.shortcut(images)).relu()


def resnet() -> nn.Module:
    return nn.Sequential(
        _normed(3, 16, 3),
        nn.ReLU(),
        Block(16, 16, 1),
        Block(16, 32, 2),
        Block(32, 64, 2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    )


class Lstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, 8), nn.Linear(256, 10)
        self.lstm = nn.LSTM(8, 256, num_layers=2, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(tokens))[0][:, -1])


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, 96), nn.Linear(96, 10)
        self.places = nn.Embedding(LENGTH, 96)
        layer = nn.TransformerEncoderLayer(96, 4, 384, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.encoder(self.embedding(tokens) + self.places.weight).mean(dim=1))


class ResidualMlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(COLUMNS, 512), nn.Linear(512, 512)
        self.norm, self.head = nn.LayerNorm(512), nn.Linear(512, 10)

    def forward(self, rows: Tensor) -> Tensor:
        hidden = self.first(rows).relu()
        return self.head(self.norm(hidden + self.second(hidden).relu()))


class Recurrent(nn.Module):
    def __init__(self, kind: type[nn.RNNBase], dropout: float) -> None:
        super().__init__()
        self.cells = kind(CHANNELS, 96, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(96, 10))

    def forward(self, series: Tensor) -> Tensor:
        return self.head(self.cells(series)[0][:, -1])


ON_IMAGES = {"cifar_cnn": cifar_cnn, "resnet": resnet}
ON_TOKENS = {"lstm": Lstm, "transformer": Transformer}
ON_ROWS = {"residual_mlp": ResidualMlp}
ON_SERIES = {
    "small_lstm": partial(Recurrent, nn.LSTM, 0),
    "gru": partial(Recurrent, nn.GRU, 0.2),
}
ALL = ON_IMAGES | ON_TOKENS | ON_ROWS | ON_SERIES
