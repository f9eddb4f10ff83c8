"""From the user's file or Dataset on, a change to one unit moves and alters no other."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

from fl_dp.base.config.compose import load_config
from fl_dp.base.notes import codes
from fl_dp.data.examples import Examples
from fl_dp.experiments.preparation import Given, _data, _divided

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# Sorted by class, with the clients' rows mixed. `n` tells a row, and is its first input.
ROWS = pd.DataFrame({"n": range(48), "x": np.arange(48) * 7 % 50.0, "y": np.arange(48) // 16})
ROWS["who"] = [f"c{n % 6}" for n in range(48)]
SCHEMA = """format: 1
columns: {n: {range: [0, 255]}, x: {range: [0, 255]}, y: {classes: [0, 1, 2]}, who: ignore}"""


def saved(path, rows):
    rows.to_csv(path, index=False)
    return path


def table(rows, folder):
    (folder / "schema.yaml").write_text(SCHEMA)
    return {"path": saved(folder / "t.csv", rows), "schema": folder / "schema.yaml"}


def sites(rows, folder):
    (folder / "schema.yaml").write_text(SCHEMA)
    for who, own in rows.groupby("who"):
        saved(folder / f"{who}.csv", own)
    return {"path": folder, "schema": folder / "schema.yaml"}


def texts(rows, folder):
    said = rows.assign(said=[f"{n} {x}" if x >= 0 else "" for n, x in rows[["n", "x"]].values])
    return {"path": saved(folder / "t.csv", said), "text": "said", "label": "y"}


def arrays(rows, folder):
    np.savez(folder / "a.npz", x=rows[["n", "x"]], y=rows.y, who=rows.who.to_numpy(str))
    return {"path": folder / "a.npz", "normalize": False}


def leaf(rows, folder):
    own = {who: rows[rows.who == who] for who in ROWS.who.unique()}
    users = {w: {"x": r[["n", "x"]].values.tolist(), "y": r.y.tolist()} for w, r in own.items()}
    (folder / "a.json").write_text(json.dumps({"users": [*users], "user_data": users}))
    return {"path": folder / "a.json", "normalize": False}


def images(rows, folder, name=str):
    for row in rows.itertuples():
        (folder / str(row.y)).mkdir(exist_ok=True)
        Image.fromarray(np.uint8([[row.n, row.x]])).save(folder / f"{row.y}/{name(row.n)}.png")
    return {"path": folder, "normalize": False}


def images_named_alike(rows, folder):
    """The first two classes number their files from 0."""
    return images(rows, folder, lambda n: n % 16 if n < 32 else n)


def dataset(rows):
    return TensorDataset(torch.tensor(rows[["n", "x"]].values), torch.tensor(rows.y.values))


def datasets(rows, form=lambda own: own):
    return {who: form(dataset(rows[rows.who == who])) for who in ROWS.who.unique()}


@dataclass(frozen=True)
class Source:
    # Writes the files and returns the keys of `data`, or else makes `train_data`.
    made: Callable
    keys: tuple[tuple[str, object], ...] = ()
    # From a row's first input back to `n`.
    number: Callable[[float], float] = float
    has_gaps: bool = False


def unscaled(value):
    return (value + 2) * 255 / 4


BY_WHO = (("client", "who"),)
POOLED = {
    "dataset": Source(lambda rows, _: dataset(rows)),
    "lazy dataset": Source(lambda rows, _: dataset(rows), (("lazy", True),)),
    "arrays": Source(arrays, (("ignore", ["who"]),)),
    "table": Source(table, (), unscaled, has_gaps=True),
    "text": Source(texts, has_gaps=True),
    "images": Source(images, (), lambda value: value * 255),
    "images named alike": Source(images_named_alike, (), lambda value: value * 255),
}
OWNED = {
    "datasets": Source(lambda rows, _: datasets(rows)),
    "lazy datasets": Source(lambda rows, _: datasets(rows, list)),
    "arrays by client": Source(arrays, BY_WHO),
    "table by client": Source(table, BY_WHO, unscaled, has_gaps=True),
    "sites": Source(sites, (), unscaled, has_gaps=True),
    "text by client": Source(texts, BY_WHO, has_gaps=True),
    "leaf": Source(leaf),
}
SOURCES = POOLED | OWNED
composed = cache(load_config)


@pytest.fixture
def divided(tmp_path_factory):
    def divided(source, rows, overrides="", **keys):
        made = source.made(rows, tmp_path_factory.mktemp("source"))
        given, keys = Given(nn.Identity(), made), dict(source.keys) | keys
        if isinstance(made, dict) and "path" in made:
            paths = {key: str(made[key]) for key in ("path", "schema") if key in made}
            given, keys = Given(), {"name": "file"} | made | paths | keys
        config = composed(f"partition=auto {overrides}")
        config = replace(config, data=replace(config.data, **keys))
        return _divided(config, given, _data(config, given, "auto", None))[1:]

    return divided


def places(source, data, division):
    """For each row's `n`: its client or side, and all that a model gets of it."""

    def read(examples):
        pairs = zip(examples.inputs, examples.targets, strict=True) if is_plain else examples.read()
        for inputs, label in pairs:
            values = [*map(float, inputs.split() if isinstance(inputs, str) else inputs.flatten())]
            yield round(source.number(values[0])), (values, data.classes[label])

    is_plain = isinstance(data.train, Examples)
    found = {n: ("held out", got) for n, got in read(data.held_out)}
    train = list(read(data.train))
    for client in range(len(division)):
        rows = [train[row] for row in division[client] if row < len(train)]
        found |= {n: ((client, len(division)), got) for n, got in rows}
    return found


def changed(column, value, which):
    rows = ROWS.astype({"y": "Int64"}) if value is None else ROWS.copy()
    rows.loc[which, column] = value
    return rows


def without(found, numbers):
    return {n: place for n, place in found.items() if n not in numbers}


@pytest.mark.parametrize("validation", [0, 0.25])
@pytest.mark.parametrize("name", SOURCES)
def test_one_rows_label_value_or_gap_changes_no_other_row(divided, name, validation):
    source = SOURCES[name]
    keys = {"validation": validation} | ({"missing": "drop"} if source.has_gaps else {})
    before = places(source, *divided(source, ROWS, "dp=dp_sgd", **keys))
    assert len(before) > 30 and len({place for place, _ in before.values()}) > 5
    row = min(n for n, (place, _) in before.items() if place != "held out")
    for column, value in [("y", 2), ("x", 200), *[("y", None), ("x", None)] * source.has_gaps]:
        after = places(source, *divided(source, changed(column, value, [row]), "dp=dp_sgd", **keys))
        assert after != before and without(after, [row]) == without(before, [row])


@pytest.mark.parametrize("split", ["rows", "clients"])
@pytest.mark.parametrize("name", OWNED)
def test_one_clients_rows_change_no_other_client(divided, name, split):
    source, own = OWNED[name], ROWS.who == "c0"
    keys = {"validation": 0.25, "split": split} | ({"missing": "drop"} if source.has_gaps else {})
    more = ROWS[own].assign(n=lambda rows: rows.n + 100)
    neighbours = [changed("y", 2, own), ROWS[~own | (ROWS.n == 42)], pd.concat([more, ROWS])]
    if source.has_gaps:
        neighbours.append(changed("x", None, own & (ROWS.n > 0)))
    if "datasets" in name or name == "leaf":
        neighbours.append(ROWS[~own])
    before, numbers = places(source, *divided(source, ROWS, **keys)), {*ROWS.n[own], *more.n}
    assert len({place for place, _ in without(before, numbers).values()}) > 2
    for rows in neighbours:
        after = places(source, *divided(source, rows, **keys))
        assert without(after, numbers) == without(before, numbers)


@pytest.mark.parametrize("name", ["table", "table by client", "sites"])
def test_a_size_that_counts_as_public_ignores_gaps(divided, name):
    sizes = [
        divided(SOURCES[name], rows, "dp=dp_sgd", missing="drop")[1].sizes().tolist()
        for rows in (ROWS, changed("x", None, range(0, 48, 5)))
    ]
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize(
    ("name", "overrides", "code"),
    [
        ("dataset", "data.stratify=true", "stratified_split"),
        ("arrays", "partition=shards", "partition_by_label"),
        ("images named alike", "clients.count=36", "ordered_by_class"),
    ],
)
def test_a_choice_that_does_move_others_is_noted(divided, name, overrides, code):
    source = SOURCES[name]
    data, division = divided(source, ROWS, overrides)
    assert code in codes(data.caveats)
    before = places(source, data, division)
    assert any(
        without(places(source, *divided(source, changed("y", 2, [n]), overrides)), [n])
        != without(before, [n])
        for n in range(4)
    )


PLAIN = (
    "dp=dp_sgd dp.secure_rng=false dp.noise_multiplier=1 dp.clipping_norm=1 rounds=1 "
    "clients.count=1 train.batch_size=1000 train.lr=1 train.optimizer=sgd train.epochs=1 "
    "server.optimizer=sgd server.lr=1 server.momentum=0 server.averaging=0"
)


def moved(first, second):
    parts = [(first.state_dict[key] - second.state_dict[key]).flatten() for key in first.state_dict]
    return float(torch.cat(parts).norm())


def test_one_label_moves_only_its_own_gradient(run):
    inputs = torch.randn(400, 30, generator=torch.Generator().manual_seed(0))
    model, labels = nn.Linear(30, 2), torch.arange(400) % 2
    first, second = (
        run(PLAIN, model=model, train_data=TensorDataset(inputs, targets))
        for targets in (labels, labels.index_fill(0, torch.tensor(0), 1))
    )
    # Two clipped gradients, in the mean over 320 rows.
    assert 0 < moved(first, second) * 320 <= 2.001


@pytest.mark.parametrize("engine", ["inprocess", "batched"])
def test_a_dropped_row_takes_away_only_its_own_gradient(run, divided, tmp_path, engine):
    size = len(divided(SOURCES["table"], ROWS)[0].train)

    def trained(rows):
        keys = " ".join(f"data.{key}={value}" for key, value in table(rows, tmp_path).items())
        return run(f"{PLAIN} model=linear engine={engine} data=file data.missing=drop {keys}")

    assert 0 < moved(trained(ROWS), trained(changed("x", None, [0]))) * size <= 1.001
