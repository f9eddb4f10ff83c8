"""Chats, pairs and tagged words mean the same in every format, whatever the other rows hold."""

import json
from decimal import Decimal
from types import SimpleNamespace

import datasets
import numpy as np
import pandas as pd
import pyarrow.json
import pyarrow.parquet
import pytest

from fl_dp.base.config.compose import load_config
from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.base.notes import codes
from fl_dp.data.choice import load_data
from fl_dp.data.keys import SurveyedConfig
from fl_dp.data.tables.json_records import read_record_rows
from fl_dp.data.tables.layouts import Wanted
from fl_dp.data.tables.parquet import read_parquet_rows
from fl_dp.training.tasks import dialogue
from fl_dp.training.text_choice import suggested_text_task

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


def written(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize("key", ["a", "a.b", "a.c[1]"])
@pytest.mark.parametrize(
    ("usual", "text"), [(True, "true"), (18.0, "18"), (1.5, "1.5"), (2**53 + 1, "9007199254740993")]
)
@pytest.mark.parametrize("odd", ["unsure", 0.25, False, 10**30])
def test_one_answer_does_not_change_how_the_others_are_spelled(tmp_path, usual, text, odd, key):
    def row(question, answer):
        return {"q": question, "a": answer if key == "a" else {"b": answer, "c": [0, answer]}}

    path = written(tmp_path / "a.jsonl", [row("a", odd)] + [row("b", usual)] * 30)
    data = load_data(SurveyedConfig(name="file", path=str(path), text=["q", key]), "language_model")
    read = [*data.train.read(), *data.held_out.read()]
    assert sum(pair == ("b", text) for pair in read) == 30
    assert "found_form" not in codes(data.caveats)


@pytest.mark.parametrize("form", ["regular", "folders", "kinds"])
def test_a_table_whose_form_one_row_can_change_says_so(tmp_path, form):
    rows = [{"line": f"line {n}", "mood": n % 2} for n in range(30)]
    path = written(
        tmp_path / "a.jsonl", [*rows, {"line": "x", "mood": "1" if form == "kinds" else 1}]
    )
    if form == "folders":
        pd.DataFrame(rows).to_parquet(path := tmp_path / "parts", partition_cols=["mood"])
    data = loaded(path, "classification", text="line", label="mood", classes=["0", "1"])
    assert ("found_form" in codes(data.caveats)) == (form != "regular")


def calling(arguments):
    call = {"function": {"name": "move", "arguments": arguments}}
    return [CHAT[0], {"role": "assistant", "tool_calls": [call]}]


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        (calling({"to": "e4", "by": "pawn"}), calling({"by": "rook", "takes": "b", "to": "a1"})),
        *(
            ([CHAT[0], CHAT[1] | {"weight": weight}], [CHAT[0], CHAT[1] | {"weight": 0.5}])
            for weight in (0, 10**10)
        ),
    ],
)
def test_one_chat_does_not_change_the_others_in_parquet(tmp_path, usual, odd):
    def last_rendered(first):
        path = saved(tmp_path, [{"messages": chat} for chat in (first, *[usual] * 30)], "a.parquet")
        messages = loaded(path, "language_model", text="messages").train.read()[-1]
        assert (messages[1].get("weight") == 0) == (usual[1].get("weight") == 0)
        return json.dumps(dialogue._as_chat(messages, "user"))

    assert last_rendered(usual) == last_rendered(odd)


@pytest.mark.parametrize("usual", [7, 10**10, 2**53 + 1, True, Decimal("1.5")])
@pytest.mark.parametrize("odd", ["alike", "gap"])
@pytest.mark.parametrize("form", ["cell", "field", "words", "content", "call"])
def test_parquet_gives_only_its_strings_as_text(tmp_path, usual, odd, form):
    """Beside a gap, pandas stores whole numbers as floats, which lose digits."""
    cell = {
        "field": lambda value: {"b": value},
        "words": lambda value: [value],
        "content": lambda value: [{"role": "assistant", "content": value}],
        "call": lambda value: calling({"to": value}),
    }.get(form, lambda value: value)
    rows = [{"a": cell(usual)}] * 30 + [{"a": cell(usual if odd == "alike" else None)}]
    path, key = saved(tmp_path, rows, "a.parquet"), "a.b" if form == "field" else "a"
    with pytest.raises(InputError, match=f"row 1, column '{key}'.*not stored as text"):
        loaded(path, "language_model", text=key, missing="drop")
    ((on_a_node,),) = read_parquet_rows(path, Wanted([key], (), 1, True, texts=[key]))
    assert on_a_node.text().to_pylist()[:30] == [""] * 30


def test_a_number_in_one_chat_costs_a_node_only_that_row(tmp_path):
    rows = [{"a": calling({"to": "e4"})}, {"a": calling({"by": 2})}]
    path = saved(tmp_path, rows, "a.parquet")
    ((cells,),) = read_parquet_rows(path, Wanted(["a"], (), 1, True, texts=["a"]))
    assert [*map(bool, cells.text().to_pylist())] == [True, False]


def test_a_node_reads_the_numbers_in_a_chat_as_numbers(tmp_path):
    chat = [CHAT[0], CHAT[1] | {"weight": 0}]
    path = written(tmp_path / "a.jsonl", [{"messages": chat, "id": 1e3}])
    ((messages, ids),) = read_record_rows(path, Wanted(["messages", "id"], (), 1, True))
    assert json.loads(messages.cells[0].as_py()) == chat and ids.cells[0].as_py() == "1000.0"


@pytest.mark.parametrize("place", [0, -1])
def test_no_one_example_chooses_the_task(place):
    rows = [{"text": "good", "label": 1}] * 9
    base = SimpleNamespace(is_text_to_text=False, takes_images=False)
    assert suggested_text_task(load_config(""), None, base, rows) is None
    rows[place] = {"text": "good"}
    with pytest.raises(InputError, match="only some have a label"):
        suggested_text_task(load_config(""), None, base, rows)


def test_chats_in_which_arrow_has_found_dates_are_refused(tmp_path):
    chat = [CHAT[0], CHAT[1] | {"day": "2024-05-01"}]
    table = pyarrow.json.read_json(written(tmp_path / "a.jsonl", [{"messages": chat}] * 30))
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(InputError, match="not stored as text"):
        loaded(tmp_path / "a.parquet", "language_model", text="messages")
    # A node that dropped them instead would use all or none, as one row decides.
    wanted = Wanted(["messages"], (), 1, True, texts=["messages"])
    with pytest.raises(InputError, match="holds dates"):
        list(read_parquet_rows(tmp_path / "a.parquet", wanted))


def test_a_row_that_cannot_be_read_has_no_say_in_the_task():
    class Damaged(list):
        def __getitem__(self, row):
            if row == 4:
                raise OSError
            return super().__getitem__(row)

    base = SimpleNamespace(is_text_to_text=False, takes_images=False)
    assert suggested_text_task(load_config(""), None, base, Damaged(["a"] * 9)) == "language_model"
