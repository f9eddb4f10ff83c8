import json

import pandas as pd
import pytest

from fl_dp.base.config.compose import load_config
from fl_dp.base.errors import InputError
from fl_dp.data.choice import load_data

# What a reader of numbers would take for missing, for a number, or for the end of a cell.
TEXTS = [
    "NA",
    "?",
    "007",
    'She said, "no".',
    "two\nlines",
    "a;b\tc|d",
    "=1+1",
    "Ünïcödé 文",
    "null",
    "1,5",
]
FRAME = pd.DataFrame(
    {"user": ["ann", "bo"] * 5, "note": None, "text": TEXTS, "mood": ["up"] * 5 + ["down"] * 5}
)


def loaded(path, more="", task="auto", source="file"):
    config = load_config(f"data={source} data.path='{path}' data.text=text {more}").data
    return load_data(config, task)


def all_examples(data):
    return [*data.train.read(), *data.held_out.read()]


@pytest.mark.parametrize(
    "name",
    ["t.csv", "t.csv.gz", "crlf.csv", "bom.csv", "semi.csv", "t.tsv", "t.jsonl", "t.parquet"],
)
def test_text_stays_text_in_every_format(name, tmp_path):
    path = tmp_path / name
    if name.endswith("jsonl"):
        FRAME.to_json(path, orient="records", lines=True)
    elif name.endswith("parquet"):
        FRAME.to_parquet(path)
    else:
        separator = {"semi.csv": ";", "t.tsv": "\t"}.get(name, ",")
        FRAME.to_csv(
            path, index=False, sep=separator, encoding="utf-8-sig" if "bom" in name else None
        )
    if "crlf" in name:
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert sorted(all_examples(loaded(path))) == sorted(TEXTS)
    data = loaded(path, "data.label=mood data.client=user")
    assert {text: data.classes[label] for text, label in all_examples(data)} == dict(
        zip(TEXTS, FRAME.mood, strict=True)
    )
    assert data.owner_names == ("ann", "bo")
    assert data.encoding.inputs(path).tolist() == TEXTS


@pytest.mark.parametrize("header", [True, False])
def test_a_lone_column_is_not_cut_at_its_commas_or_spaces(header, tmp_path):
    lines = ["Well, well, well", "so it goes", "and, then"]
    (path := tmp_path / "lines.tsv").write_text("\n".join(["text"] * header + lines))
    data = loaded(path, "" if header else "data.header=false data.columns=[text]")
    assert sorted(all_examples(data)) == sorted(lines)
    assert data.encoding.inputs(path).tolist() == lines


def test_an_empty_text_is_refused_dropped_or_kept(tmp_path):
    FRAME.assign(text=["", *TEXTS[1:]]).to_csv(path := tmp_path / "t.csv", index=False)
    with pytest.raises(InputError, match=r"row 2, column 'text'.*is no text"):
        loaded(path)
    with pytest.warns(UserWarning, match="1 of 10 rows were dropped"):
        dropped = loaded(path, "data.missing=drop")
    assert len(all_examples(dropped)) == 9
    assert dropped.slots.filled.tolist() == [False] + [True] * 7
    assert "" in all_examples(loaded(path, "data.missing=impute"))


def test_a_column_of_lists_is_no_text(tmp_path):
    chat = {"text": [{"role": "user", "content": "hello"}], "user": "ann"}
    (path := tmp_path / "chats.jsonl").write_text(f"{json.dumps(chat)}\n" * 3)
    with pytest.raises(InputError, match="Join each row's parts into one text"):
        loaded(path)


def test_each_table_of_a_folder_is_a_client(tmp_path):
    for user, own in FRAME.groupby("user"):
        own.to_csv(tmp_path / f"{user}.csv", index=False)
    data = loaded(tmp_path, "data.label=mood data.groups=[mood]")
    assert data.owner_names == ("ann", "bo")
    assert len(data.held_out_clients["ann"]) == 1


@pytest.mark.parametrize("text", [True, False])
def test_clients_are_held_out_whole_and_tuning_never_sees_the_test_ones(text, tmp_path):
    rows = [(f"user{n % 20}", n % 20, n % 3) for n in range(200)]
    pd.DataFrame(rows, columns=["user", "text", "y"]).to_csv(
        path := tmp_path / "t.csv", index=False
    )
    keys = "data.client=user data.label=y data.split=clients data.test_fraction=0.25"
    keys += "" if text else " data.text=null data.normalize=false"

    def users(examples):
        return {int(x) for x, _ in examples.read()} if text else {*examples.inputs[:, 0].tolist()}

    plain, tuned = loaded(path, keys), loaded(path, f"{keys} data.validation=0.2")
    assert (len(users(plain.held_out)), len(plain.held_out)) == (7, 70)
    assert len(loaded(path, f"{keys} data.stratify=true").held_out) == 50
    assert users(plain.train).isdisjoint(users(plain.held_out))
    assert {f"user{user:.0f}" for user in users(plain.train)} == set(plain.owner_names)
    assert len(users(tuned.held_out)) == 3
    assert users(tuned.train) | users(tuned.held_out) == users(plain.train)
    with pytest.raises(InputError, match=r"whole clients out, and .* names none"):
        loaded(path, f"{keys} data.client=null data.ignore=[user]")


class TestThroughDatasets:
    @pytest.fixture(autouse=True)
    def datasets(self, tmp_path, monkeypatch):
        import datasets

        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
        return datasets

    def test_a_saved_set_keeps_its_classes_and_skips_a_test_split_without_labels(
        self, datasets, tmp_path
    ):
        kinds = {
            "text": datasets.Value("string"),
            "label": datasets.ClassLabel(names=["no", "aye"]),
        }

        def split(texts, labels):
            return datasets.Dataset.from_dict(
                {"text": texts, "label": labels}, datasets.Features(kinds)
            )

        splits = {
            "train": split(TEXTS, [0, 1] * 5).shuffle(seed=0),
            "validation": split(["seen", "late"], [1, 0]),
            "test": split(["secret"], [-1]),
        }
        datasets.DatasetDict(splits).save_to_disk(tmp_path / "set")
        data = loaded(tmp_path / "set", "data.label=label", source="huggingface")
        assert data.classes == ("no", "aye")
        assert [text for text, _ in data.train.read()] == list(splits["train"]["text"])
        assert [(text, int(label)) for text, label in data.held_out.read()] == [
            ("seen", 1),
            ("late", 0),
        ]

    def test_a_folder_of_files_is_read_and_an_error_names_it(self, tmp_path):
        (folder := tmp_path / "set").mkdir()
        FRAME.to_json(folder / "train.jsonl", orient="records", lines=True)
        data = loaded(folder, "data.client=user data.split=clients", source="huggingface")
        assert (len(data.train), len(data.held_out), len(data.owner_names)) == (5, 5, 1)
        with pytest.raises(
            InputError, match=rf"columns of {folder} \(train\)\. Did you mean 'user'"
        ):
            loaded(folder, "data.client=users", source="huggingface")
        with pytest.raises(InputError, match="no such folder"):
            loaded(tmp_path / "nowhere", source="huggingface")


@pytest.mark.parametrize("name", ["t.csv", "t.tsv", "t.txt"])
@pytest.mark.parametrize("odd", ["a; b", "a, b", "a | b", "text"])
def test_no_row_of_a_lone_column_decides_how_the_others_are_read(tmp_path, name, odd):
    texts = [f"well, line {row}" for row in range(40)]
    if name == "t.txt":
        texts[9] = '"Go, he said'
        content = "\n".join(["text", odd, *texts])
    else:
        texts[::4] = [f"{text}\nand more" for text in texts[::4]]
        separator = "\t" if name == "t.tsv" else ","
        content = pd.DataFrame({"text": [odd, *texts]}).to_csv(sep=separator, index=False)
    (tmp_path / name).write_text(content)
    assert set(all_examples(loaded(tmp_path / name))) - {odd} == set(texts)


def test_stray_marks_in_a_lone_column_swallow_no_run_of_rows(tmp_path):
    lines = ["text", *(f"line {row}" for row in range(40))]
    lines[4], lines[30] = '"so it begins', 'the screen is 15"'
    (tmp_path / "t.csv").write_text("\n".join(lines))
    with pytest.raises(InputError, match=r"row 5.*27 lines"):
        loaded(tmp_path / "t.csv")


@pytest.mark.parametrize("name", ["t.csv", "t.tsv"])
@pytest.mark.parametrize("last", [5, 6, 13])
def test_one_stray_mark_in_a_lone_column_swallows_no_line(tmp_path, name, last):
    lines = ["text", *(f"line {row}" for row in range(40))]
    lines[last] = 'the screen is 15"'
    (path := tmp_path / name).write_text("\n".join(lines))
    assert sorted(all_examples(loaded(path))) == sorted(lines[1:])
    lines[4] = '"so it begins'
    path.write_text("\n".join(lines))
    with pytest.raises(InputError, match=rf"row 5.*{last - 3} lines"):
        loaded(path)


def test_several_texts_of_two_lines_are_refused_beside_a_stray_mark(tmp_path):
    content = "text\n" + '"one\ntwo"\nthree\n' * 5
    (path := tmp_path / "t.csv").write_text(content)
    assert len(all_examples(loaded(path))) == 10
    path.write_text(content + 'a 5" nail\n')
    with pytest.raises(InputError, match=r"row 2.*2 lines"):
        loaded(path)


def test_where_every_line_is_quoted_a_single_text_may_have_two(tmp_path):
    texts = ["one\ntwo", *"abcd"]
    pd.DataFrame({"text": texts}).to_csv(path := tmp_path / "t.csv", index=False, quoting=1)
    assert sorted(all_examples(loaded(path))) == sorted(texts)
