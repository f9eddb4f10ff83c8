"""Tables as they are published: each gives the clean CSV's inputs, or says what is in the way."""

import gzip
import json
from datetime import date, timedelta

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.data.choice import load_data
from fl_dp.data.tables.files import first_row, is_table, read_table, table_stem

ROWS = np.arange(40)
TABLE = pd.DataFrame(
    {
        "age": 20 + ROWS * 7 % 50,
        "dose": ROWS / 8,
        "ward": np.array(["north", "far south"])[ROWS // 3 % 2],
        "y": np.array(["ill", "well"])[ROWS % 2],
    }
)
NAMES = list(TABLE)
CSV = TABLE.to_csv(index=False, lineterminator="\n")
BARE = CSV.partition("\n")[2]
LINES = TABLE.to_json(orient="records", lines=True)


@pytest.fixture
def load(tmp_path):
    def load(name, content=None, task="auto", **keys):
        if content is not None:
            raw = content.encode()
            (tmp_path / name).write_bytes(gzip.compress(raw) if name.endswith(".gz") else raw)
        keys = {"label": "y", "normalize": False} | keys
        return load_data(DataConfig(name="file", path=str(tmp_path / name), **keys), task)

    return load


@pytest.fixture
def assert_clean(load):
    def check(data):
        clean = load("clean.csv", CSV)
        assert torch.equal(data.train.inputs, clean.train.inputs)
        assert torch.equal(data.train.targets, clean.train.targets)

    return check


def workbook(path, **sheets):
    book = openpyxl.Workbook(write_only=True)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(list(row))
    book.save(path)


NAMED = {
    "uci.data": CSV,
    "set.csv.gz": CSV,
    "set.TSV.gz": CSV.replace(",", "\t"),
    "joined.csv": "".join("\ufeff" + rows.to_csv(index=False) for rows in (TABLE[:9], TABLE[9:])),
    "set.jsonl": LINES,
    "windows.jsonl.gz": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "mac.jsonl": LINES.replace("\n", "\r"),
    "lines.json": LINES,
    "list.json": TABLE.to_json(orient="records", indent=2),
    "mixed.jsonl": LINES.replace('"age":27', '"age":"27"'),
}


@pytest.mark.parametrize("name", NAMED)
def test_formats(load, assert_clean, name):
    assert_clean(load(name, NAMED[name]))


HEADERLESS = {
    "plain": BARE,
    "census": "|1x3 Cross validator\n" + BARE.replace(",", ", ").replace("\n", ".\n") + "\n",
    "semicolons": BARE.replace(",", ";").replace("125", "1250"),
    "trailing separator": BARE.replace("\n", ",\n"),
    "lined up": "".join(
        f"  {row}\n" for row in BARE.replace(" ", "_").replace(",", "  ").split("\n")
    ),
}


@pytest.mark.parametrize("form", HEADERLESS)
def test_a_file_without_a_header(load, assert_clean, form):
    assert_clean(load("set.test", HEADERLESS[form], header=False, label="3"))
    assert_clean(load("set.test", header=False, columns=NAMES))


def test_a_header_that_repeats_the_given_names_is_no_example(load, assert_clean):
    assert_clean(load("set.csv", CSV, header=False, columns=NAMES))


@pytest.mark.parametrize(
    ("content", "label"),
    [
        ("1,148,0,33.6\n" + "0,85,1,26.6\n1,183,0,23.3\n" * 9, "0"),
        ("?,1,0,7\n" + "85,0,1,2\n183,1,0,3\n" * 9, "0"),
        ("p,x,s\ne,b,y\n" * 9, "p"),
        ("p,x,s\ne,b,y\nq,c,z\n" * 9, "p"),
        ("p,x,s\ne,x,y\np,b,y\ne,b,s\n" * 9, "p"),
        (BARE, "ill"),
        (BARE, "well"),
        (BARE, "y"),
        (BARE, None),
    ],
)
def test_an_example_is_never_taken_for_the_header(load, content, label):
    with pytest.raises(InputError, match=r"data\.header=false"):
        load("set.csv", content, label=label)


@pytest.mark.parametrize("names", ["0,1,2,3", "2000,2005,2010,2015", "1990,2001,place,2019"])
def test_numbered_columns_are_taken_aloud(load, assert_clean, names):
    with pytest.warns(UserWarning, match=r"data\.header=false"):
        assert_clean(load("set.csv", f"{names}\n{BARE}", label=names.split(",")[-1]))


def test_a_header_of_words_above_words(load):
    words = TABLE[["ward", "y"]]
    joined = "".join(words[start : start + 10].to_csv(index=False) for start in range(0, 40, 10))
    assert len(load("set.csv", joined).train) == 32
    with pytest.warns(UserWarning, match=r"data\.header=false"):
        data = load("set.csv", words.to_csv(index=False, header=["ward", "ill"]), label="ill")
    assert (data.classes, len(data.train)) == (("ill", "well"), 32)


@pytest.mark.parametrize(
    ("name", "content", "keys", "message"),
    [
        ("a.csv", BARE, {"header": False, "columns": NAMES[1:]}, "4 columns, but data.columns"),
        ("a.csv", CSV, {"columns": NAMES}, "Add data.header=false"),
        ("a.csv", "1,2\n" + BARE, {"header": False, "label": "3"}, "row 1, has 2 cells"),
        ("a.csv", CSV.replace("\n27,", "\n?,"), {}, "row 3, column 'age'.*data.missing"),
        ("a.csv", CSV.replace(",ill", ',"ill', 2), {}, "row 2.*quotation mark"),
        ("a.csv.bz2", CSV, {}, "Cannot read"),
        ("a.xlsx", CSV, {}, "as an Excel workbook"),
        ("a.jsonl", LINES[:-9], {}, "Cannot read .* as JSON.*line 40"),
        ("a.json", TABLE.to_json(), {}, 'orient="records"'),
        ("a.json", TABLE.to_json(orient="split"), {}, 'orient="records"'),
        ("a.json", TABLE.to_json(orient="values"), {}, 'orient="records"'),
        ("a.jsonl", LINES.replace('"age":27,', ""), {}, "row 2, column 'age'.*missing"),
    ],
)
def test_refusals(load, name, content, keys, message):
    with pytest.raises(InputError, match=message):
        load(name, content, **keys)


@pytest.mark.parametrize("texts", [['"so', "it", 'goes"'], ['"so" it', "goes", 'on "']])
def test_quotation_marks_in_a_tsv_may_be_text(tmp_path, texts):
    (path := tmp_path / "a.tsv").write_text("text\ty\n" + "".join(f"{t}\t1\n" for t in texts))
    assert read_table(path, DataConfig(label="y"))[0].text().to_pylist() == texts


def test_under_a_schema_one_row_cannot_change_the_quoting_of_others(tmp_path):
    (path := tmp_path / "a.tsv").write_text('text\ty\n"a"\t1\n"b" c\t0\n')
    with pytest.raises(InputError, match=r"row 3.*quotation mark"):
        read_table(path, DataConfig(label="y", schema="schema.yaml"))


def test_missing_cells_are_marked_and_keep_their_rows(tmp_path):
    (path := tmp_path / "a.csv").write_text("n,t,y\n1,a,0\n\n ? ,N/a,1\n,none,0\n4,,1\n")
    numbers, texts, _ = read_table(path, DataConfig(label="y"))
    assert numbers.missing().tolist() == [False, True, True, False]
    assert texts.missing().tolist() == [False, True, False, True]
    assert numbers.take(~numbers.missing()).rows.tolist() == [2, 6]


def test_the_first_row_shows_whether_columns_have_names(tmp_path):
    config, path = DataConfig(), tmp_path / "processed.va.data"
    assert table_stem(path) == table_stem(tmp_path / "processed.va.csv.gz") == "processed.va"
    path.write_text("Exported,today\n" + TABLE[["ward", "age"]].to_csv(index=False))
    assert first_row(path, config, NAMES) == ["ward", "age"]
    for form in ("census", "lined up", "trailing separator"):
        path.write_text(HEADERLESS[form])
        assert first_row(path, config, NAMES)[:3] == ["20", "0.0", "north"]


def test_json_keeps_long_ids_and_guesses_no_dates(tmp_path):
    ids = [2**60, None, 2**60 + 1]
    lines = (json.dumps({"patient": n, "timestamp": 1_700_000_000}) for n in ids)
    (path := tmp_path / "a.jsonl").write_text("\n".join(lines))
    columns = read_table(path, DataConfig())
    assert [column.cells.to_pylist() for column in columns] == [ids, [1_700_000_000] * 3]


def test_workbooks(load, assert_clean, tmp_path):
    rows = [["Visits"], [], NAMES, *TABLE.values[:9].tolist(), [], *TABLE.values[9:].tolist()]
    workbook(path := tmp_path / "a.xlsx", visits=rows, empty=[])
    assert_clean(load("a.xlsx"))
    assert_clean(load("a.xlsx", decimal="comma"))
    workbook(path, notes=[["Ask", "Ada"]], visits=rows)
    with pytest.warns(UserWarning, match="Only 'visits' is read"):
        assert_clean(load("a.xlsx"))
    workbook(path, north=rows, south=rows)
    with pytest.raises(InputError, match="the sheets 'north', 'south'"):
        load("a.xlsx")
    workbook(path, bare=TABLE.values)
    assert_clean(load("a.xlsx", header=False, columns=NAMES))
    for seen in (date(2024, 1, 31), timedelta(days=3)):
        workbook(path, visits=[[*NAMES, "seen"], *([*row, seen] for row in TABLE.values)])
        with pytest.raises(InputError, match=r"row 2, column 'seen'.*a date or a time"):
            load("a.xlsx")


def test_a_merged_cell_fills_its_rows(load, assert_clean, tmp_path):
    TABLE.to_excel(path := tmp_path / "a.xlsx", index=False, startrow=1)
    book = openpyxl.load_workbook(path)
    book.active["A1"] = "y"
    for cells in ("A1:D1", *(f"C{row}:C{row + 2}" for row in range(3, 40, 3))):
        book.active.merge_cells(cells)
    book.save(path)
    assert_clean(load("a.xlsx", missing="impute"))


def test_a_formula_that_was_never_calculated_is_no_missing_value(load, assert_clean, tmp_path):
    TABLE.assign(twice="=2*A2").to_excel(tmp_path / "a.xlsx", index=False, engine="openpyxl")
    with pytest.raises(InputError, match="formulas, such as in cell E2"):
        load("a.xlsx", missing="impute")
    assert_clean(load("a.xlsx", ignore=["twice"]))


def test_an_index_of_pandas_is_a_column_only_when_a_key_names_it(load, assert_clean, tmp_path):
    types = {"age": "Int16", "dose": "Float32", "ward": "category", "y": "string"}
    index = pd.Index(ROWS**2 % 5, name="record")
    TABLE.astype(types).set_axis(index).to_parquet(tmp_path / "a.parquet")
    assert_clean(load("a.parquet"))
    assert_clean(load("a.parquet", ignore=["record"]))
    assert load("a.parquet", client="record").owner_names == ("0", "1", "4")


@pytest.mark.parametrize(
    ("values", "inputs"),
    [
        (["001", "002", "010", "100"], 4),
        (["90210", "10001", "60601", "94105"], 4),
        (pd.Categorical([1, 2, 3, 4]), 4),
        ([True, False, True, False], 2),
        ([90210, 10001, 60601, 94105], 1),
        (["1.5", "2", "3", "4"], 1),
    ],
)
def test_parquet_keeps_its_types(load, tmp_path, values, inputs):
    extra = pd.Series(values).iloc[ROWS % 4].array
    TABLE[["age", "y"]].assign(extra=extra).to_parquet(tmp_path / "a.parquet")
    assert load("a.parquet").train.inputs.shape[1] == 1 + inputs


def test_the_parts_of_spark_are_one_table(load, assert_clean, tmp_path):
    (folder := tmp_path / "out.parquet").mkdir()
    for number, part in enumerate((TABLE[:15], TABLE[15:])):
        part.to_parquet(folder / f"part-0000{number}-c000.snappy.parquet", index=False)
    for name in ("_SUCCESS", ".part-00000-c000.snappy.parquet.crc"):
        (folder / name).touch()
    assert_clean(load("out.parquet"))
    TABLE.assign(more=1).to_parquet(folder / "part-00002.parquet")
    with pytest.raises(InputError, match="only some parts have the column 'more'"):
        load("out.parquet")
    TABLE.to_parquet(folder / "clinic.parquet")
    assert not is_table(folder)


def test_a_partition_is_a_column(load, tmp_path):
    TABLE.to_parquet(tmp_path / "out", partition_cols=["ward"])
    data = load("out", client="ward")
    assert (data.owner_names, data.train.inputs.shape) == (("far south", "north"), (32, 2))


def test_the_names_of_partitions_stay_as_written(load, tmp_path):
    sites = ["007", "7", "08", None]
    TABLE.assign(site=sites * 10).to_parquet(tmp_path / "out", partition_cols=["site"])
    with pytest.warns(UserWarning, match="10 of 40 rows were dropped"):
        data = load("out", client="site", categorical=["site"], missing="drop")
    assert data.owner_names == ("007", "7", "08")


def test_parts_keep_the_order_of_their_numbers(load, assert_clean, tmp_path):
    (tmp_path / "out").mkdir()
    for part in range(20):
        TABLE[2 * part : 2 * part + 2].to_parquet(tmp_path / f"out/part.{part}.parquet")
    assert_clean(load("out"))


def test_class_labels_have_their_names_in_their_order(load, tmp_path):
    features = {"y": {"names": ["well", "ill"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.table({"age": ROWS, "y": np.where(ROWS == 5, -1, ROWS % 2)}, metadata=metadata)
    pq.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(InputError, match=r"row 6, column 'y'.*missing"):
        load("a.parquet")
    pq.write_table(table[6:], tmp_path / "a.parquet")
    data = load("a.parquet")
    assert data.classes == ("well", "ill")
    assert torch.equal(data.train.targets, data.train.inputs[:, 0].long() % 2)


@pytest.mark.parametrize("kind", [pa.list_(pa.float64()), pa.list_(pa.float32(), 2), "object"])
def test_lists_and_objects_are_spread(load, assert_clean, tmp_path, kind):
    pairs = TABLE[["age", "dose"]]
    cells = pairs.to_dict("records") if kind == "object" else pa.array(pairs.values.tolist(), kind)
    pq.write_table(pa.table({"e": cells, **TABLE[["ward", "y"]]}), path := tmp_path / "a.parquet")
    assert_clean(load("a.parquet"))
    assert read_table(path, DataConfig())[1].name == ("e.dose" if kind == "object" else "e[1]")


def test_a_null_list_is_missing_in_each_place(tmp_path):
    pq.write_table(pa.table({"e": [[1, 2], None, [3, 4]]}), path := tmp_path / "a.parquet")
    assert [c.cells.to_pylist() for c in read_table(path, DataConfig())] == [
        [1, None, 3],
        [2, None, 4],
    ]
