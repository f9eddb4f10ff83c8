"""Regression and multilabel targets from files, and whole numbers that may not be classes."""

import numpy as np
import pandas as pd
import pytest
import torch

from fl_dp.base.config.compose import load_config
from fl_dp.base.config.schema import DataConfig, validated
from fl_dp.base.errors import InputError
from fl_dp.data.choice import load_data

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ROWS = np.arange(100)
TABLE = pd.DataFrame(
    {
        "x": ROWS,
        "price": 1e9 + ROWS / 4,
        "dose": ROWS**2 * 1e-6,
        "age": ROWS % 25,
        "cough": np.where(ROWS % 2, "Yes", "no"),
        "fever": ROWS % 3 == 0,
        "rash": (ROWS % 5 == 0) * 1.0,
    }
)


@pytest.fixture
def table(tmp_path):
    def load(task, label, frame=TABLE, name="t.csv", **keys):
        path = tmp_path / name
        (frame.to_csv if path.suffix == ".csv" else frame.to_parquet)(path, index=False)
        return load_data(DataConfig(name="file", path=str(path), label=label, **keys), task)

    return load


@pytest.fixture
def archive(tmp_path):
    def load(task, label=None, **arrays):
        np.savez(tmp_path / "a.npz", **arrays)
        path = str(tmp_path / "a.npz")
        return load_data(DataConfig(name="file", path=path, label=label, normalize=False), task)

    return load


def test_targets_are_scaled_by_the_training_rows_and_can_be_turned_back(table):
    names = ["price", "dose"]
    raw, data = table("regression", names, normalize=False), table("regression", names)
    assert (data.classes, data.target_names, raw.target_scale) == ((), ("price", "dose"), ())
    assert (data.train.targets.shape, data.train.targets.dtype) == ((80, 2), torch.float32)
    trained = TABLE[names].to_numpy()[raw.train.inputs[:, 0].long()]
    mean, std = np.array(data.target_scale).T
    np.testing.assert_allclose([mean, std], [trained.mean(axis=0), trained.std(axis=0)])
    held = TABLE[names].to_numpy()[raw.held_out.inputs[:, 0].long()]
    np.testing.assert_allclose(data.held_out.targets, (held - mean) / std, atol=1e-6)
    assert ["targets were scaled" in str(d.caveats) for d in (raw, data)] == [False, True]
    assert "set of labels" not in str(data.caveats)


def test_the_split_ignores_the_targets(table):
    first, second = (table("regression", name, normalize=False) for name in ("dose", "age"))
    assert first.held_out.targets.shape == (20, 1)
    assert torch.equal(first.held_out.inputs[:, 0], second.held_out.inputs[:, 0])


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_labels_are_read_in_each_spelling_and_are_not_features(table, name):
    data = table("multilabel", ["cough", "Fever", "rash"], name=name, normalize=False)
    rows = data.train.inputs[:, 0]
    expected = torch.stack([rows % 2 == 1, rows % 3 == 0, rows % 5 == 0], dim=1).float()
    torch.testing.assert_close(data.train.targets, expected)
    assert (data.target_names, data.train.inputs.shape) == (("cough", "fever", "rash"), (80, 4))


def test_an_archive_gives_a_target_for_each_column(archive):
    flags = np.stack([ROWS % 2 == 0, ROWS % 3 == 0], axis=1)
    sets = {"x_train": ROWS[:70], "y_train": flags[:70], "x_test": ROWS[70:], "y_test": flags[70:]}
    data = archive("multilabel", **sets)
    torch.testing.assert_close(data.held_out.targets, torch.tensor(flags[70:]).float())
    assert data.target_names == ("y_train[0]", "y_train[1]")
    with pytest.raises(InputError, match="has 1 targets, but a training example has 2"):
        archive("multilabel", **sets | {"y_test": flags[70:, 0]})
    with pytest.raises(InputError, match="task=multilabel"):
        archive("auto", **sets)
    data = archive("regression", ["a", "b"], x=ROWS, a=ROWS / 2, b=-ROWS)
    torch.testing.assert_close(data.train.targets, data.train.inputs * torch.tensor([0.5, -1]))
    with pytest.raises(InputError, match=r"row 7, column 'y'.*missing"):
        archive("regression", x=ROWS, y=np.where(ROWS == 7, np.nan, ROWS))


def test_many_whole_numbers_are_classes_only_with_a_warning(table):
    with pytest.warns(UserWarning, match="25 different.*task=regression.*task=classification"):
        guessed = table("auto", "age")
    assert torch.equal(guessed.train.targets, table("classification", "age").train.targets)
    assert len(table("auto", "age", TABLE.assign(age=ROWS % 20)).classes) == 20
    assert len(table("auto", "age", categorical=["age"]).classes) == 25
    with pytest.warns(UserWarning, match="only one example"):
        assert len(table("classification", "x").classes) == 100


def test_a_constant_target_is_named(table):
    with pytest.warns(UserWarning, match="same value for 'dose'"):
        data = table("regression", "dose", TABLE.assign(dose=0.1))
    assert data.target_scale == (pytest.approx((0.1, 1)),)


@pytest.mark.parametrize(
    ("task", "label", "keys", "message"),
    [
        ("auto", "dose", {}, "measurement.*task=regression"),
        ("auto", "x", {}, "like ids.*task=regression.*task=classification"),
        ("auto", ["cough", "fever"], {}, "task=multilabel.*task=regression"),
        ("regression", "cough", {}, "row 2, column 'cough'.*task=classification"),
        ("regression", ["dose", "prize"], {}, "Did you mean 'price'"),
        ("regression", ["dose", "Dose"], {}, "repeats a name"),
        ("regression", "age", {"categorical": ["age"]}, "out of data.categorical"),
        ("multilabel", ["cough", "age"], {}, "row 4, column 'age': '2'.* is not 0 or 1"),
    ],
)
def test_refusals_name_the_remedy(table, task, label, keys, message):
    with pytest.raises(InputError, match=message):
        table(task, label, **keys)


@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_public_sets_and_images_have_only_classes(tmp_path, task):
    for config in (DataConfig(), DataConfig(name="file", path=str(tmp_path))):
        with pytest.raises(InputError, match=f"task={task} does not apply"):
            load_data(config, task)


def test_one_label_is_stored_as_a_plain_name():
    assert load_config("data.label=[a,3]").data.label == ["a", "3"]
    assert [validated(DataConfig, {"label": one}).label for one in ("3", 3, [3])] == ["3"] * 3
    for bad in ([], [["a"]], True):
        with pytest.raises(InputError, match=r"^label=.* is not valid\. It must be a name"):
            validated(DataConfig, {"label": bad})
