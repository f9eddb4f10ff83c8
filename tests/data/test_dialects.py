"""Text tables as R writes them, and marks in cells that could pass for the table's own."""

import csv

import numpy as np
import pandas as pd
import pytest
from data.clinic import loaded, saved

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.data.tables.files import read_table
from fl_dp.data.tables.fitting import draft_schema
from fl_dp.data.tables.schema import read_schema

ROWS = np.arange(40)
TOWNS = ["New York", 'say "hi", ok', '5" tall', "a;b,c", "C:\\dir\\", None]
TABLE = pd.DataFrame(
    {
        "age": 20 + ROWS * 7 % 50,
        "dose": np.where(ROWS == 3, np.nan, 1 + ROWS / 8),
        "town": [TOWNS[row % 6] for row in ROWS],
        "outcome": np.array(["ill", "well"])[ROWS % 2],
    }
)
WORDS = TABLE.assign(town=TABLE.town.str.replace(r"\W", "", regex=True))


def from_r(table, sep=" ", *, names=ROWS + 1, corner=False, quote='\\"', dec=".", na="NA"):
    """As write.table. `corner` is col.names=NA, and `quote` what a mark in a text becomes."""

    def cell(value):
        if not isinstance(value, str):
            return na if pd.isna(value) else f"{value:g}".replace(".", dec)
        return '"' + value.replace('"', quote) + '"' if quote else value

    rows = table.to_numpy().tolist()
    if names is not None:
        rows = [[str(name), *row] for name, row in zip(names, rows, strict=True)]
    return "".join(sep.join(map(cell, row)) + "\n" for row in [[""] * corner + [*table], *rows])


def results(path, clean):
    """Of training, of training under a schema, of predict, and of drafts."""
    keys, config = {"ignore": [], "missing": "impute"}, DataConfig(label="outcome")
    schema = saved(clean.with_name("s.yaml"), draft_schema(clean, config, "auto"))
    runs = loaded(path, **keys), loaded(path, schema=schema, **keys)
    return (
        [(run.train.inputs.tolist(), run.train.targets.tolist(), run.encoding) for run in runs],
        loaded(clean, **keys).encoding.inputs(path).tolist(),
        [draft_schema(path, given, "auto") for given in (config, DataConfig())],
    )


CSV, CSV2 = {"sep": ",", "quote": '""'}, {"sep": ";", "quote": '""', "dec": ","}
FORMS = {
    "write.table": {},
    "tabs": {"sep": "\t"},
    "commas": {"sep": ","},
    "empty for NA": {"sep": "\t", "na": ""},
    "col.names=NA": {"corner": True},
    "row.names=FALSE": {"names": None},
    "names with spaces": {"names": [f"car no {row}" for row in ROWS]},
    "rows drawn twice": {"names": [f"{row}.1" for row in ROWS]},
    "qmethod=double": {"quote": '""'},
    "write.csv": CSV | {"corner": True},
    "write.csv2": CSV2 | {"corner": True},
    "write.csv2 without row names": CSV2 | {"names": None},
    "no quotes": {"quote": ""},
    "no quotes, tabs": {"quote": "", "sep": "\t"},
    "no quotes or row names": {"quote": "", "names": None},
}


@pytest.mark.slow_except(every=5)
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
def test_a_table_from_r_is_the_clean_one(tmp_path, form):
    table = WORDS if form.startswith("no quotes") else TABLE
    clean = saved(tmp_path / "clean.csv", table)
    path = saved(tmp_path / "r.txt", from_r(table, **FORMS[form]))
    assert results(path, clean) == results(clean, clean)


def test_a_lone_column_from_r(tmp_path):
    path = saved(tmp_path / "r.txt", from_r(TABLE[["town"]][:5], names=range(1, 6)))
    columns = read_table(path, DataConfig(text="town"), ["town"])
    assert columns[-1].text().to_pylist() == TOWNS[:5]


LINES = WORDS.fillna({"dose": 1, "town": "York"}).to_csv(index=False, lineterminator="\n")
NOTED = LINES.replace("\n", ",\n").replace(",\n", "\n", 1).replace(",\n", ",note\n", 1)
DOUBTFUL = {
    "a decimal comma": ("id,dose,outcome\n1,2,5,a\n2,3,5,b\n", "row 2, has 4 cells.*row's name"),
    "a note after a separator": (NOTED.replace(",", ";"), "row 2, has 5 cells"),
    "an empty last column": (from_r(TABLE.assign(more=None), "\t", na=""), "col.names=NA"),
    "an odd name as well": (
        from_r(TABLE.assign(more=None), "\t", na="").replace('"7"', '"7.1"'),
        "col.names=NA",
    ),
    "a row without its name": (from_r(TABLE).replace('"35" ', ""), "row 36, has 4 cells"),
    "only thousands or not": ('"a";"outcome"\n1,250;"x"\n2,125;"y"\n', "data.decimal"),
    "both marks": ('"a";"b";"outcome"\n1,5;0.5;"x"\n2,125;1;"y"\n', "data.decimal"),
}


@pytest.mark.parametrize("form", DOUBTFUL)
def test_what_only_looks_like_r_is_refused(tmp_path, form):
    content, message = DOUBTFUL[form]
    with pytest.raises(InputError, match=message):
        loaded(saved(tmp_path / "a.txt", content), ignore=[])


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("last", [11, 30])
def test_stray_marks_swallow_no_rows(tmp_path, separator, last):
    rows = [line.split(",") for line in LINES.splitlines()]
    rows[10][2], rows[last][2] = '"' + rows[10][2], rows[last][2] + '"'
    path = saved(tmp_path / "a.csv", "\n".join(map(separator.join, rows)))
    with pytest.raises(InputError, match=f"row 11, column 'town'.*mark.*{last - 9} lines"):
        read_table(path, DataConfig(label="outcome", schema="s.yaml"))


def test_texts_of_several_lines_are_no_swallowed_rows(tmp_path):
    texts = ["Well, then\nno", "Act,1\nScene", "a, b\nc, d\ne", "so\nit goes"]
    path = saved(tmp_path / "a.csv", pd.DataFrame({"text": texts, "y": [0, 1, 0, 1]}))
    assert read_table(path, DataConfig(label="y"))[0].text().to_pylist() == texts


NOTES = {
    "uneven": [";".join("abcdefg"[: 2 + row % 5]) for row in ROWS],
    "even": ["a;b;c;d;e;f"] * 40,
    "with the label's name": ["a;outcome;b;c;d;e;f"] * 40,
    "with a feature's name": ["a;age;dose;c;d;e;f"[: 10 + row % 8] for row in ROWS],
}


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("notes", NOTES)
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC])
def test_semicolons_in_text_separate_nothing(tmp_path, notes, quoting):
    table = TABLE.assign(town=NOTES[notes])
    clean = saved(tmp_path / "clean.tsv", table, sep="\t")
    path = saved(tmp_path / "a.csv", table, quoting=quoting)
    assert results(path, clean) == results(clean, clean)
    if quoting or "uneven" in notes:
        saved(path, table, quoting=quoting, header=False)
        assert read_table(path, DataConfig(header=False))[2].text().to_pylist() == NOTES[notes]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_another_encoding_is_named(tmp_path, name, encoding):
    table = TABLE.assign(town="São Paulo")
    lines = table.to_json(orient="records", lines=True, force_ascii=False)
    content = lines if name == "a.jsonl" else table.to_csv(index=False)
    (path := tmp_path / name).write_bytes(content.encode(encoding))
    with pytest.raises(InputError, match="UTF-8"):
        loaded(path, ignore=[])


def test_a_draft_asks_for_the_decimal_mark(tmp_path):
    table = pd.DataFrame({"bmi": ["25,5", "30,1"], "income": ["51.695", "2.100"]})
    table.to_excel(path := tmp_path / "a.xlsx", index=False)
    with pytest.raises(InputError, match=r"data\.decimal=comma"):
        draft_schema(path, DataConfig(), "auto")
    assert "60000" in draft_schema(path, DataConfig(decimal="comma"), "auto")


@pytest.mark.parametrize("entry", ["{ignore: true}", "{range: [0, 1], ignore: yes}"])
def test_a_schema_is_told_how_to_ignore_a_column(tmp_path, entry):
    with pytest.raises(InputError, match=r"line 3: .*'id' out, write only the word ignore"):
        read_schema(saved(tmp_path / "s.yaml", f"format: 1\ncolumns:\n  id: {entry}\n"))


def test_row_numbers_that_r_has_read_back_are_named_as_ids(tmp_path):
    with pytest.warns(UserWarning, match="'X', looks like an id"):
        loaded(saved(tmp_path / "a.csv", TABLE.fillna(1).assign(X=ROWS + 1)), ignore=["town"])
