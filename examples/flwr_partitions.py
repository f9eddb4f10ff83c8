"""Clients from a partitioner of flwr-datasets, so that a run has the split of a Flower baseline.

Run it with `python examples/flwr_partitions.py`, after `pip install flwr-datasets`. It divides
scikit-learn's digits. For a set on the hub, use `FederatedDataset(...).load_partition` likewise.

The ε takes the clients as given. This partitioner reads all labels to make them, so it serves to
simulate skewed clients, and not to divide private data.
"""

import sys

from datasets import Dataset
from flwr_datasets.partitioner import DirichletPartitioner
from sklearn.datasets import load_digits

import fl_dp

SETTINGS = "model=linear task=classification dp=dp_sgd dp.target_epsilon=8 rounds=20 report=false"


def digits():
    images, labels = load_digits(return_X_y=True)
    # fl-dp scales no Dataset. That a pixel is at most 16 is public.
    return Dataset.from_dict({"pixels": (images / 16).tolist(), "label": labels.tolist()})


def pairs(rows):
    """Read the rows once, which is far quicker than decoding them in every round."""
    return [(row["pixels"], row["label"]) for row in rows.with_format("torch")]


def clients_of(partitioner):
    """Return each partition's training rows and its held-out rows, by client."""
    train, test = {}, {}
    for number in range(partitioner.num_partitions):
        split = partitioner.load_partition(number).train_test_split(test_size=0.2, seed=0)
        train[f"site {number}"], test[f"site {number}"] = map(
            pairs, (split["train"], split["test"])
        )
    return train, test


if __name__ == "__main__":
    partitioner = DirichletPartitioner(num_partitions=5, partition_by="label", alpha=0.5, seed=0)
    partitioner.dataset = digits()
    train, test = clients_of(partitioner)
    result = fl_dp.run([*SETTINGS.split(), *sys.argv[1:]], train_data=train, test_data=test)
    print(result)
    for name, own in result.per_client.items():
        print(f"{name}: {len(train[name])} training rows, accuracy {own['accuracy']:.3f}")
