"""LEAF's JSON, MedMNIST's archives, and images in Hugging Face's Parquet."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.data.choice import load_data

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 28, 28), dtype=np.uint8)
Y = np.arange(20) % 2
USER = {"x": [[1, 2], [3, 4]], "y": [0, 1]}


def load(path, task="auto", **keys):
    return load_data(DataConfig(name="file", path=str(path), **keys), task)


def write_leaf(path, data, **more):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"users": list(data), "user_data": data} | more))


def writer(rows):
    return {"x": (PIXELS[rows].reshape(-1, 784) / 255).tolist(), "y": Y[rows].tolist()}


def test_leaf_folders_keep_their_writers(tmp_path):
    write_leaf(tmp_path / "train/all_0_train_9.json", {"007": writer(slice(4))})
    write_leaf(tmp_path / "train/all_1_train_9.json", {"b": writer(slice(4, 10))})
    tested = {"b": writer(slice(10, 12)), "new": writer(slice(12, 15))}
    write_leaf(tmp_path / "test/all_0_test_9.json", tested)
    data = load(tmp_path, normalize=False)
    torch.testing.assert_close(data.train.inputs, torch.tensor(PIXELS[:10, None]) / 255)
    assert (data.owner_names, data.owners.tolist()) == (("007", "b"), [0] * 4 + [1] * 6)
    assert (len(data.held_out), data.held_out_clients["b"].tolist()) == (5, [0, 1])
    data = load(tmp_path / "train", test_path=str(tmp_path / "test/all_0_test_9.json"))
    assert np.array_equal(data.encoding.inputs(tmp_path / "test"), data.held_out.inputs)


@pytest.mark.parametrize(
    ("user", "more", "message"),
    [
        (USER | {"y": [0]}, {}, "user 'b', has 2 in `x` but 1 in `y`"),
        (USER | {"y": [0, None]}, {}, "a null in `y`"),
        (USER | {"x": [[1], [2]]}, {}, "the same shape"),
        (USER | {"x": [[1, 2], [3, np.nan]]}, {}, r"x\[1, 1\] is missing"),
        (USER | {"x": ["to be", "or not"]}, {}, "has text"),
        (USER, {"users": ["a"]}, "'b' in only one of"),
        ({}, {}, "Cannot read .* as LEAF's JSON"),
    ],
)
def test_leaf_refusals(tmp_path, user, more, message):
    write_leaf(tmp_path / "leaf.json", {"a": USER, "b": user}, **more)
    with pytest.raises(InputError, match=message):
        load(tmp_path / "leaf.json")


def test_leaf_never_trains_on_its_test_files(tmp_path):
    for name in ("my_train.json", "my_test.json"):
        write_leaf(tmp_path / name, {"a": USER})
    with pytest.raises(InputError, match="for training and for testing"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("images", "labels", "task", "shape"),
    [
        (PIXELS, Y[:, None], "auto", (1, 28, 28)),
        (PIXELS[..., None].repeat(3, 3), Y[:, None], "auto", (3, 28, 28)),
        (PIXELS[:, None].repeat(28, 1), Y[:, None], "auto", (28, 28, 28)),
        (PIXELS, np.column_stack([Y, 1 - Y, Y]), "multilabel", (1, 28, 28)),
    ],
)
def test_medmnist(tmp_path, images, labels, task, shape):
    parts = {"train": slice(10), "val": slice(10, 13), "test": slice(13, 20)}
    arrays = {f"{part}_images": images[rows] for part, rows in parts.items()}
    arrays |= {f"{part}_labels": labels[rows].astype(np.uint8) for part, rows in parts.items()}
    np.savez_compressed(tmp_path / "set.npz", **arrays)
    data = load(tmp_path / "set.npz", task, normalize=False)
    assert (data.train.inputs.shape, len(data.held_out)) == ((10, *shape), 7)
    assert torch.equal(data.held_out.inputs[:, 0], torch.tensor(PIXELS[13:]) / 255)
    assert data.held_out.targets.flatten().tolist() == labels[13:].flatten().tolist()
    without_test = load(tmp_path / "set.npz", task, ignore=["test_images", "test_labels"])
    assert len(without_test.held_out) == 3


def test_a_column_of_images(tmp_path):
    def cell(pixels):
        Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
        return {"bytes": content.getvalue(), "path": None}

    table = pa.table({"image": [*map(cell, PIXELS)], "label": Y, "writer": list("abcd") * 5})
    pq.write_table(table, path := tmp_path / "train.parquet")
    pq.write_table(table[:3], test := tmp_path / "test.parquet")
    with pytest.raises(InputError, match=r"other features: 'writer'.*data\.ignore"):
        load(path, label="label")
    data = load(path, label="label", client="writer", test_path=str(test), normalize=False)
    assert torch.equal(data.train.inputs, torch.tensor(PIXELS[:, None]) / 255)
    assert (data.train.targets.tolist(), data.owner_names) == (Y.tolist(), tuple("abcd"))
    assert np.array_equal(data.encoding.inputs(test), data.held_out.inputs)
    assert load(path, label="label", ignore=["image"]).train.inputs.shape == (16, 4)
    pq.write_table(pa.table({"image": [cell(PIXELS[0]), None], "label": [0, 1]}), path)
    with pytest.raises(InputError, match="row 2, column 'image', has no image"):
        load(path, label="label")
