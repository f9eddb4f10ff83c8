"""At these shapes, oneDNN's kernels for channels-last order crash or read stale memory."""

import os
import subprocess
import sys

import pytest
import torch
from federation.parts import built
from torch import nn
from torch.utils.data import TensorDataset

ODD = {
    "one channel, one column": ((1, 16, 3, (1, 3)), (1, 19, 5)),
    "a strided 1x1 kernel": ((8, 3, 1, 2), (8, 8, 28)),
    "the shortcut of a first block": ((3, 16, 1, 2), (3, 28, 28)),
    "windows of padding": ((3, 4, 1, (1, 3), (2, 1)), (3, 1, 1)),
}
SETTINGS = (
    "rounds=2 clients.count=1 clients.per_round=1 train.optimizer=sgd train.lr=0.1 "
    "train.batch_size=16 dp.noise_multiplier=0 dp.secure_rng=false"
)


@pytest.mark.parametrize(
    "way", ["dp=dp_sgd", "engine=batched", "engine=parallel train.momentum=0.5"]
)
@pytest.mark.parametrize("name", ODD)
def test_float32_trains_as_float64_does(run, name, way):
    arguments, shape = ODD[name]
    images = torch.randn(32, *shape, generator=torch.Generator().manual_seed(0))
    rows = TensorDataset(images, torch.arange(32) % 2)

    def model():
        body = nn.Sequential(nn.Conv2d(*arguments), nn.Tanh(), nn.Flatten())
        return body.append(nn.Linear(body(images).shape[1], 2))

    narrow, wide = (
        run(f"{SETTINGS} {way} precision={p}", model=built(model), train_data=rows, test_data=rows)
        for p in ("float32", "float64")
    )
    torch.testing.assert_close(
        narrow.state_dict, wide.state_dict, check_dtype=False, rtol=0, atol=1e-5
    )


@pytest.mark.slow
def test_so_it_does_with_the_kernels_for_avx2():
    """oneDNN chooses its instructions once in a process."""
    test = f"{__file__}::test_float32_trains_as_float64_does"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", test]
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stdout[-2000:]
