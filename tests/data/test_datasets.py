import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.data.datasets import from_datasets, stacked

PAIRS = [([float(i)], i % 2) for i in range(50)]


class Endless(Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return torch.tensor([index]), index


class Streamed(IterableDataset):
    def __iter__(self):
        return ((torch.tensor([i]), i) for i in range(3))


class Refilled(Endless):
    buffer = torch.zeros(1, dtype=torch.int64)

    def __getitem__(self, index):
        return self.buffer.fill_(index), index


@pytest.mark.parametrize(
    "pairs", [Endless(), Streamed(), Refilled(), TensorDataset(*[torch.arange(3)[:, None]] * 2)]
)
def test_kinds_of_dataset(pairs):
    examples = stacked(pairs, "data")
    assert examples.inputs.tolist() == [[0], [1], [2]]
    assert examples.targets.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("given", "kept"),
    [("int64", torch.int64), ("float16", torch.float32), ("float64", torch.float64)],
)
def test_input_types(given, kept):
    assert stacked([(np.ones(2, given), 0)], "data").inputs.dtype == kept


def test_stacked_takes_empty_and_non_finite_sets():
    assert len(stacked([], "data")) == 0
    assert stacked([([np.nan], 0)], "data").inputs.isnan().all()


def test_tuning_never_sees_the_test_split():
    plain, tuned = (
        from_datasets(PAIRS, None, DataConfig()),
        from_datasets(PAIRS, None, DataConfig(validation=0.25)),
    )
    assert (len(plain.held_out), len(tuned.held_out), len(tuned.train)) == (10, 10, 30)
    assert not torch.isin(plain.held_out.inputs, tuned.held_out.inputs).any()
    assert not torch.isin(plain.held_out.inputs, tuned.train.inputs).any()
    assert "test split" in plain.caveats[0]
    assert not any(
        "split" in caveat for caveat in from_datasets(PAIRS, PAIRS, DataConfig()).caveats
    )


def test_float_targets_have_no_classes():
    data = from_datasets([(x, y / 2) for x, y in PAIRS], None, DataConfig())
    assert (data.classes, data.train.targets.dtype) == ((), torch.float32)


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        ([], None, "train_data is empty"),
        (PAIRS[:1], None, "too few"),
        (5, None, "must be a Dataset"),
        ([1, 2], None, r"train_data\[0\] is not a pair"),
        ([*PAIRS, ([np.inf], 0)], None, r"input of train_data\[50\] holds a NaN"),
        ([([1.0], "cat")], None, "label of train_data.*str"),
        (PAIRS, [([1.0], -1)], "test_data has the label -1"),
        (PAIRS, [([1.0], 10**9)], "classes, and the limit"),
        (PAIRS, [([1.0, 2.0], 1)], r"test_data has float inputs of shape \(2,\)"),
    ],
)
def test_bad_datasets(train, test, message):
    with pytest.raises(InputError, match=message):
        from_datasets(train, test, DataConfig())
