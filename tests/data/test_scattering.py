import pytest
import torch
from kymatio.scattering2d.frontend.torch_frontend import ScatteringTorch2D

from fl_dp.base.config.compose import load_config
from fl_dp.base.config.schema import DataConfig
from fl_dp.data.choice import load_data
from fl_dp.data.examples import Data
from fl_dp.data.images.features import with_features
from fl_dp.data.images.scattering import Scattering


def by_kymatio(images):
    return ScatteringTorch2D(J=2, shape=images.shape[2:])(images.contiguous()).flatten(1, 2)


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize(
    "shape", [(19, 1, 28, 28), (7, 3, 32, 32), (2, 2, 13, 22), (1, 1, 5, 7), (2, 1, 120, 115)]
)
def test_agrees_with_kymatio(shape):
    images = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    # Second-order values are near 1e-3, so an absolute 1e-4 would say little about them.
    torch.testing.assert_close(
        Scattering(*shape[2:])(images), by_kymatio(images), rtol=1e-4, atol=1e-6
    )


def test_features_of_real_digits_agree_with_kymatio_and_group_norm(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    digits = load_data(DataConfig(normalize=False))
    data = Data(digits.train[::100], digits.held_out[::100], digits.classes)
    features = with_features(data, {"name": "scattering"}, torch.device("cpu"))
    assert features.train.inputs.shape == (40, 81, 7, 7)
    for got, given in ((features.train, data.train), (features.held_out, data.held_out)):
        expected = torch.nn.functional.group_norm(by_kymatio(given.inputs), 27)
        torch.testing.assert_close(got.inputs, expected, rtol=0, atol=1e-4)


def test_an_image_does_not_touch_its_neighbours():
    images = torch.rand(5, 1, 12, 12, generator=torch.Generator().manual_seed(0))
    scattering = Scattering(12, 12)
    before = scattering(images)
    images[0] = torch.nan
    assert torch.equal(scattering(images)[1:], before[1:])


def test_scattering_takes_unit_pixels_unless_told_otherwise():
    assert not load_config("features=scattering data=fashion_mnist").data.normalize
    assert load_config("features=scattering data.normalize=true").data.normalize
