"""Chats, pairs and tagged words mean the same in every format, whatever the other rows hold."""

import json

import datasets
import numpy as np
import pandas as pd
import pytest

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.base.notes import codes
from fl_dp.data.choice import load_data

CHAT = [{"role": "user", "content": "Is it NA?"}, {"role": "assistant", "content": "It's “é”"}]
ROW = {"messages": CHAT, "words": ["NA", "[", "7"], "tags": ["B", "O", "O"], "reply": '["a"]'}
TAGGING = {"text": "words", "label": "tags"}


def as_json(frame):
    return frame.map(lambda cell: json.dumps(cell) if isinstance(cell, list) else cell)


def as_array(cell):
    return np.array(cell) if isinstance(cell, list) else cell


def spaced(frame):
    return as_json(frame.assign(words=frame.words.map(" ".join), tags=frame.tags.map(" ".join)))


WRITERS = {
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.json": lambda frame, path: frame.to_json(path, orient="records"),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
    "pandas.csv": lambda frame, path: frame.to_csv(path, index=False),
    "numpy.csv": lambda frame, path: frame.map(as_array).to_csv(path, index=False),
    "json.csv": lambda frame, path: as_json(frame).to_csv(path, index=False),
    "spaced.tsv": lambda frame, path: spaced(frame).to_csv(path, sep="\t", index=False),
    "a.xlsx": lambda frame, path: spaced(frame).to_excel(path, index=False),
}


def loaded(path, task, **keys):
    return load_data(DataConfig(name="file", path=str(path), **keys), task)


def saved(tmp_path, rows, name="a.jsonl"):
    WRITERS[name](pd.DataFrame(rows), tmp_path / name)
    return tmp_path / name


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_examples(tmp_path, name):
    path = saved(tmp_path, [ROW] * 30, name)
    assert loaded(path, "language_model", text="messages").train.read()[0] == CHAT
    pairs = loaded(path, "language_model", text=["messages", "reply"])
    assert pairs.train.read()[0] == (CHAT, '["a"]')
    tagged = loaded(path, "tagging", **TAGGING)
    assert tagged.train.read()[0] == (ROW["words"], [0, 1, 1])
    assert (tagged.classes, codes(tagged.caveats) & {"found_labels"}) == (
        ("B", "O"),
        {"found_labels"},
    )


@pytest.mark.parametrize(
    "other",
    [
        "plain text",
        [{"role": "user", "content": [{"type": "text", "text": "in parts"}], "name": "A"}],
        [{"role": "assistant", "content": None, "tool_calls": [{"id": 1}]}],
        [{"role": "user", "content": 7}],
    ],
)
def test_one_row_does_not_change_how_the_others_are_read(tmp_path, other):
    path = saved(tmp_path, [{"messages": cell} for cell in (other, *[CHAT, "[7]"] * 15)])
    data = loaded(path, "language_model", text="messages")
    found = data.train.read() + data.held_out.read()
    assert (found.count(CHAT), found.count("[7]"), len(found)) == (15, 15, 31)


def test_numbers_are_places_among_the_stated_tags(tmp_path):
    path = saved(tmp_path, [ROW | {"tags": [2, -100, 0]}] * 30, "a.parquet")
    for classes, wanted in ((["O", "B", "I"], [2, -100, 0]), (["2", "0"], [0, -100, 1])):
        data = loaded(path, "tagging", **TAGGING, classes=classes)
        assert data.train.read()[0][1] == wanted
        assert "found_labels" not in codes(data.caveats)
    assert loaded(path, "tagging", **TAGGING).classes == ("0", "1", "2")


def test_the_tags_that_a_files_own_types_name_are_public(tmp_path):
    tags = datasets.List(datasets.ClassLabel(names=["O", "B", "I"]))
    made = datasets.Dataset.from_list([{"words": ["a", "b"], "tags": [1, 0]}] * 30)
    made.cast_column("tags", tags).to_parquet(tmp_path / "a.parquet")
    data = loaded(tmp_path / "a.parquet", "tagging", **TAGGING)
    assert (data.classes, data.train.read()[0][1]) == (("O", "B", "I"), [1, 0])
    assert "found_labels" not in codes(data.caveats)


def test_a_target_may_be_named_as_the_label(tmp_path):
    path = saved(tmp_path, [{"a": "NA", "b": "?"}] * 30)
    assert loaded(path, "seq2seq", text="a", label="b").train.read()[0] == ("NA", "?")


@pytest.mark.parametrize(
    ("change", "task", "message"),
    [
        ({"messages": [{"role": "user"}]}, "language_model", "without text"),
        ({"messages": [{"from": "human", "value": "a"}]}, "language_model", "nor a chat"),
        ({"messages": json.dumps(CHAT)[:-9]}, "language_model", "not valid JSON"),
        ({"words": "['a' 'b' ... 'c']"}, "tagging", "not valid JSON"),
        ({"messages": []}, "language_model", "is no text"),
        ({"tags": ["O"]}, "tagging", "1 tags for 3 words"),
        ({"tags": ["O", None, "O"]}, "tagging", "no list of words or tags"),
        ({"tags": None}, "tagging", "missing value"),
        ({"words": {"a": 1}}, "tagging", "no list of words or tags"),
    ],
)
def test_a_bad_cell_is_placed(tmp_path, change, task, message):
    path = saved(tmp_path, [ROW, ROW, ROW | change, ROW])
    keys = TAGGING if task == "tagging" else {"text": "messages"}
    with pytest.raises(InputError, match=f"row 3, column '{next(iter(change))}'.*{message}"):
        loaded(path, task, **keys)
