from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fl_dp.base.config.schema import PartitionConfig
from fl_dp.base.errors import InputError
from fl_dp.data.examples import Data, Examples
from fl_dp.data.partition import partition


def labelled(size):
    examples = Examples(torch.zeros(size, 1), torch.arange(size) % 10)
    return Data(examples, examples, tuple("0123456789"))


def class_counts(config, size, count):
    clients = partition(config, labelled(size), count, 0)
    return np.array([np.bincount(clients[i] % 10, minlength=10) for i in range(count)])


OWNED = replace(labelled(5), owners=np.array([1, 0, 1, 2, 1]))


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    st.sampled_from(["iid", "dirichlet", "shards"]),
    st.integers(-300, 300),
    st.integers(1, 40),
    st.integers(0, 200),
)
def test_each_example_has_one_client(name, exponent, count, spare):
    size = 2 * count + spare
    clients = partition(PartitionConfig(name, 10.0**exponent), labelled(size), count, 0)
    assert len(clients) == count
    assert sorted(row for i in range(count) for row in clients[i]) == list(range(size))


@pytest.mark.parametrize("name", ["iid", "dirichlet", "shards"])
def test_the_seed_decides(name):
    a, b, c = (partition(PartitionConfig(name), labelled(100), 5, s).rows for s in (1, 1, 2))
    assert a.tolist() == b.tolist() != c.tolist()


@pytest.mark.parametrize(("size", "count"), [(3, 1), (455, 113), (60_000, 1000)])
def test_default_count_and_even_sizes(size, count):
    sizes = partition(PartitionConfig(), labelled(size), None, 0).sizes()
    assert len(sizes) == count
    assert np.ptp(sizes) <= 1


def test_shards_limit_the_classes_of_a_client():
    assert (class_counts(PartitionConfig("shards"), 1000, 50) > 0).sum(axis=1).max() == 2


def test_extreme_alphas():
    skewed = class_counts(PartitionConfig("dirichlet", 1e-300), 1000, 20)
    assert skewed.max(axis=0).tolist() == [100] * 10
    assert len(set(skewed.argmax(axis=0))) > 1
    assert (class_counts(PartitionConfig("dirichlet", 1e300), 1000, 20) == 5).all()


@pytest.mark.parametrize("alpha", [0.1, 1, 10])
def test_shares_have_the_variance_of_a_dirichlet(alpha):
    shares = class_counts(PartitionConfig("dirichlet", alpha), 200_000, 400) / 20_000
    assert shares.var() == pytest.approx(399 / (400**2 * (400 * alpha + 1)), rel=0.2)


def test_natural_follows_the_owners():
    clients = partition(PartitionConfig("natural"), OWNED, None, 0)
    assert [clients[i].tolist() for i in range(len(clients))] == [[1], [0, 2, 4], [3]]


@pytest.mark.parametrize(
    ("name", "data", "count", "message"),
    [
        ("iid", labelled(5), 6, "clients.count=6"),
        ("shards", labelled(5), 3, "partition.shards_per_client"),
        ("dirichlet", replace(labelled(5), classes=()), 2, "partition=iid"),
        ("natural", labelled(5), None, "data.client"),
        ("natural", OWNED, 2, "names 3 clients"),
        ("iid", OWNED, None, "partition=natural"),
    ],
)
def test_impossible_partitions(name, data, count, message):
    with pytest.raises(InputError, match=message):
        partition(PartitionConfig(name), data, count, 0)
