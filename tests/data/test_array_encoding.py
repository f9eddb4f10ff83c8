"""New arrays and images become, bit for bit, the inputs that training had."""

import json

import numpy as np
import pytest
from PIL import Image

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.data.choice import load_data
from fl_dp.data.encoding import encoding_from

RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(0, 256, (12, 6, 8, 3), dtype=np.uint8)
Y = np.arange(12) % 2


def stored(data):
    return encoding_from(json.loads(json.dumps(data.encoding.as_json())))


def assert_same(inputs, tensor):
    assert (inputs.shape, inputs.dtype) == (tensor.shape, tensor.numpy().dtype)
    assert inputs.tobytes() == tensor.numpy().tobytes()


def trained(folder, x, **keys):
    np.savez(folder / "set.npz", x_train=x, y_train=Y, x_test=x[:5], y_test=Y[:5])
    return load_data(DataConfig(name="file", path=str(folder / "set.npz"), **keys))


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(
    "x",
    [
        RANDOM.normal(1e9, 1, (12, 3)),
        RANDOM.normal(5, 2, (12, 3, 4)).astype(np.float32),
        RANDOM.normal(5, 2, (12, 2, 5, 5)).astype(np.float16),
        RANDOM.integers(0, 99, 12),
        np.full((12, 2), 0.1, np.float32),
        PIXELS,
        PIXELS[..., 0],
    ],
)
def test_arrays(tmp_path, x, normalize):
    data = trained(tmp_path, x, normalize=normalize)
    encoding, before = stored(data), x.copy()
    assert encoding.public != normalize
    np.save(tmp_path / "new.npy", x)
    np.savez(tmp_path / "new.npz", anything=x, y=Y)
    for name in ("new.npy", "new.npz"):
        assert_same(encoding.inputs(tmp_path / name), data.train.inputs)
    assert_same(encoding.encode(x[3]), data.train.inputs[3:4])
    assert_same(encoding.encode(x), data.train.inputs)
    assert (x == before).all()
    with pytest.warns(UserWarning, match="Only 'x_test' is read"):
        assert_same(encoding.inputs(tmp_path / "set.npz"), data.held_out.inputs)


@pytest.mark.parametrize("side", [None, 5])
def test_images(tmp_path, side):
    forms = [PIXELS[0], PIXELS[1, ..., 0], PIXELS[2, ..., 0].astype(np.uint16) * 4, PIXELS[3]]
    names = ["2/a.png", "2/b.png", "10/c.png", "10/d/e.png"]
    for part in ("train", "test"):
        for pixels, name in zip(forms, names, strict=True):
            (tmp_path / part / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(tmp_path / part / name)
    root = tmp_path / "train"
    keys = {"path": str(root), "test_path": str(tmp_path / "test"), "image_size": side}
    data = load_data(DataConfig(name="file", **keys))
    encoding = stored(data)
    assert (encoding.names(root), encoding.public) == (names, False)
    assert_same(encoding.inputs(root), data.train.inputs)
    assert_same(encoding.inputs(root / "2"), data.train.inputs[:2])
    for row, name in enumerate(names):
        assert_same(encoding.inputs(root / name), data.train.inputs[row : row + 1])


def test_the_digits_take_raw_pixels(tmp_path):
    raw = (load_data(DataConfig(normalize=False)).held_out.inputs[:20] * 255).round().byte().numpy()
    data = load_data(DataConfig())
    encoding = stored(data)
    assert encoding.public
    for form in (raw, raw[:, 0], raw.reshape(20, 784).astype(float), raw.tolist()):
        assert_same(encoding.encode(form), data.held_out.inputs[:20])
    Image.fromarray(raw[0, 0]).save(tmp_path / "digit.png")
    assert_same(encoding.inputs(tmp_path / "digit.png"), data.held_out.inputs[:1])
    Image.fromarray(PIXELS[0]).save(tmp_path / "photo.png")
    with pytest.warns(UserWarning, match="turned grey"):
        assert encoding.inputs(tmp_path / "photo.png").shape == (1, 1, 28, 28)


@pytest.mark.parametrize(
    ("x", "new", "message"),
    [
        (PIXELS, PIXELS / 255, "raw pixels"),
        (PIXELS, PIXELS[:, 1:], r"each input of the run has shape \(3, 6, 8\)"),
        (PIXELS / 255, PIXELS, "uint8 pixels"),
        (Y / 2, [0.5, np.nan], r"\[1\] is missing"),
        (Y / 2, [1e300], "too large"),
        (Y / 2, ["a"], "as numbers"),
        (Y / 2, [], "is empty"),
    ],
)
def test_other_inputs_are_refused(tmp_path, x, new, message):
    with pytest.raises(InputError, match=message):
        trained(tmp_path, x).encoding.encode(new)


@pytest.mark.parametrize(
    "damage",
    [{"shape": []}, {"shape": [2, 6, 8]}, {"scaling": [[0.0, 0.0, 1.0]] * 3}, {"dtype": "O"}],
)
def test_a_damaged_encoding_is_refused(tmp_path, damage):
    with pytest.raises(InputError, match=rf"encoding\.{next(iter(damage))}"):
        encoding_from(trained(tmp_path, PIXELS).encoding.as_json() | damage)
