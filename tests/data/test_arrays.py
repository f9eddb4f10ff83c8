import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.data.choice import load_data
from fl_dp.data.limits import LIMITS

DIGITS = load_digits()
X, Y = DIGITS.data[:100], DIGITS.target[:100]
IMAGES = (DIGITS.images[:100] * 15).astype(np.uint8)


@pytest.fixture
def load(tmp_path):
    def load(arrays, **keys):
        np.savez_compressed(tmp_path / "set.npz", **arrays)
        return load_data(DataConfig(name="file", path=str(tmp_path / "set.npz"), **keys))

    return load


@pytest.mark.parametrize(
    ("arrays", "keys"),
    [
        ({"X": np.asfortranarray(X), "Y": Y[:, None]}, {}),
        ({"features": X.astype(">f8"), "labels": Y.astype(float)}, {}),
        ({"x": X.astype(int), "y": Y.astype(str)}, {}),
        ({"x": X, "y": Y.astype(bytes)}, {}),
        ({"arr_0": X, "arr_1": Y}, {"label": "arr_1"}),
        ({"x": X, "y": Y, "names": np.array([{}])}, {"ignore": ["names"]}),
    ],
)
def test_forms_of_one_archive(load, arrays, keys):
    clean, data = load({"x": X, "y": Y}), load(arrays, **keys)
    assert data.classes == clean.classes == tuple("0123456789")
    assert torch.equal(data.train.inputs, clean.train.inputs)
    assert torch.equal(data.train.targets, clean.train.targets)


@pytest.mark.parametrize("images", [IMAGES, IMAGES[:, None], IMAGES[..., None]])
def test_pixels_and_a_test_set_in_one_archive(load, images):
    arrays = {"x_train": images[:70], "y_train": Y[:70], "x_test": images[70:], "y_test": Y[70:]}
    data = load(arrays, normalize=False)
    assert torch.equal(data.held_out.inputs, torch.tensor(IMAGES[70:, None]) / 255)
    assert data.held_out.targets.tolist() == Y[70:].tolist()


def test_a_separate_test_archive_and_clients(load, tmp_path):
    np.savez(tmp_path / "test.npz", x=X[:9], y=Y[:9])
    arrays = {"x": X, "y": Y, "site": np.arange(100) % 3}
    data = load(arrays, client="site", test_path=str(tmp_path / "test.npz"))
    assert data.owners.tolist() == arrays["site"].tolist()
    assert torch.equal(data.held_out.inputs, data.train.inputs[:9])


def test_token_ids_stay_integers_without_scaling(load):
    assert load({"x": X.astype(np.int16), "y": Y}, normalize=False).train.inputs.dtype == torch.long


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({}, "no arrays"),
        ({"a": X, "b": Y}, "data.label is not set"),
        ({"x": X, "y": Y, "z": X}, "data.ignore"),
        ({"x": X, "y": Y[1:]}, r"shape \(99,\)"),
        ({"x": X, "y": np.eye(10)[Y]}, "argmax"),
        ({"x": X[:0], "y": Y[:0]}, "a row for each"),
        ({"x": X.astype(object), "y": Y}, "Python objects"),
        ({"x": X.astype(str), "y": Y}, "as numbers"),
        ({"x": np.where(X == 13, np.nan, X), "y": Y}, r"x\[0, 3\] is missing"),
        ({"x": X, "y": np.where(Y == 4, np.nan, Y)}, "row 4.*missing"),
        ({"x": X, "y": Y, "x_test": X[:, 1:], "y_test": Y}, "the same way"),
    ],
)
def test_refusals(load, arrays, message):
    with pytest.raises(InputError, match=message):
        load(arrays)


def test_size_and_damage(load, monkeypatch, tmp_path):
    monkeypatch.setitem(LIMITS, "values", 1000)
    with pytest.raises(InputError, match="6,400 values"):
        load({"x": X, "y": Y})
    path = tmp_path / "set.npz"
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match=r"Cannot read .*set\.npz"):
        load_data(DataConfig(name="file", path=str(path)))
