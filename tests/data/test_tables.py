"""Forms of scikit-learn's breast cancer table: each reads the same, or is refused by name."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_breast_cancer

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.data.choice import load_data
from fl_dp.data.limits import LIMITS

CANCER = load_breast_cancer(as_frame=True)
TABLE = CANCER.data.assign(diagnosis=CANCER.target_names[CANCER.target])
CLEAN = TABLE.to_csv(index=False, lineterminator="\n")
HEADER, *ROWS = CLEAN.splitlines()
SEMICOLONS = CLEAN.replace(",", ";")
ROW_NUMBERS = np.arange(len(TABLE))


@pytest.fixture
def load(tmp_path):
    def written(content, name):
        if isinstance(content, pd.DataFrame) and name.endswith(".parquet"):
            content.to_parquet(tmp_path / name)
        elif isinstance(content, pd.DataFrame):
            content.to_csv(tmp_path / name, index=False)
        else:
            (tmp_path / name).write_bytes(content.encode() if type(content) is str else content)
        return str(tmp_path / name)

    def load(content, name="table.csv", test=None, **keys):
        test_path = None if test is None else written(test, "test.csv")
        keys = {"label": "diagnosis", "path": written(content, name), "test_path": test_path} | keys
        return load_data(DataConfig(name="file", **keys))

    return load


@pytest.fixture(scope="module")
def assert_clean(tmp_path_factory):
    path = tmp_path_factory.mktemp("clean") / "table.csv"
    path.write_text(CLEAN)
    clean = load_data(DataConfig(name="file", path=str(path), label="diagnosis"))

    def check(data):
        assert tuple(map(str.lower, data.classes)) == ("benign", "malignant")
        for ours, theirs in ((data.train, clean.train), (data.held_out, clean.held_out)):
            assert torch.equal(ours.inputs, theirs.inputs)
            assert torch.equal(ours.targets, theirs.targets)

    return check


def lines(*rows):
    return "\n".join(rows) + "\n"


def with_cell(value, column="mean area", table=TABLE):
    """The table with one cell changed, in row 7 of the file."""
    changed = table.astype({column: object})
    changed.loc[5, column] = value
    return changed


def test_values_and_labels_arrive_unchanged(load):
    data = load(CLEAN, test=CLEAN, normalize=False)
    assert torch.equal(data.train.inputs, torch.tensor(CANCER.data.to_numpy()).float())
    assert [data.classes[i] for i in data.train.targets] == TABLE.diagnosis.tolist()
    assert data.caveats == ("The set of labels was taken from the data, outside the guarantee.",)


@pytest.mark.parametrize(("validation", "sizes"), [(0, (455, 114)), (0.2, (364, 91))])
def test_scaling_is_fitted_on_training_rows_and_declared(load, validation, sizes):
    data = load(CLEAN, validation=validation)
    assert (len(data.train), len(data.held_out)) == sizes
    assert data.train.inputs.mean(0).abs().max() < 1e-5
    assert (data.train.inputs.std(0, correction=0) - 1).abs().max() < 1e-5
    for words in ("scaled", "labels", f"{data.held_out_name} split"):
        assert any(words in line and "outside the guarantee" in line for line in data.caveats)


SAME = {
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "bom": "\ufeff" + TABLE.iloc[:, np.roll(range(31), 1)].to_csv(index=False),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "capitals": CLEAN.upper(),
    "blank rows": lines("", HEADER, *ROWS[:9], "", "  ", "," * 30, *ROWS[9:], ""),
    "title": lines("Breast cancer, diagnosis", "Exported,2024", "", HEADER, *ROWS),
    "separator line": "sep=;\n" + SEMICOLONS,
    "unnamed index": TABLE.to_csv(),
    "index saved twice": TABLE.rename_axis("Unnamed: 0").reset_index().to_csv(),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator in the header": lines(HEADER + ",", *ROWS),
    "quotes": TABLE.to_csv(index=False, quoting=1),
    "spaces": CLEAN.replace(",", " , "),
    "NUL padding in the header": lines(HEADER + "\0\0", *ROWS),
    "repeated header": lines(HEADER, *ROWS[:9], HEADER, *ROWS[9:]),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", SAME)
def test_forms_that_need_no_key(load, assert_clean, form):
    assert_clean(load(SAME[form]))


def test_parquet(load, assert_clean):
    indexed = TABLE.astype({"diagnosis": "category"}).set_axis(list(ROW_NUMBERS**2))
    assert_clean(load(indexed, "TABLE.parquet"))
    nested = TABLE.assign(scan=[[1] * (1 + i % 2) for i in ROW_NUMBERS])
    with pytest.raises(InputError, match=r"'scan'.*data\.ignore"):
        load(nested, "table.parquet")
    assert_clean(load(nested, "table.parquet", ignore=["scan"]))
    with pytest.raises(InputError, match=r"row 6, column 'mean area'.*missing"):
        load(with_cell(None), "table.parquet")
    with pytest.raises(InputError, match=r"Cannot read .* as Parquet"):
        load(CLEAN, "table.parquet")


SETTLED = {
    "decimal commas": (SEMICOLONS.replace(".", ","), {"decimal": "comma"}),
    "quoted decimal commas": (TABLE.to_csv(index=False, decimal=","), {"decimal": "comma"}),
    "thousands": (CLEAN.replace(",1001.0,", ',"1,001.0",'), {"decimal": "point"}),
    "ids": (TABLE.assign(name=[f"case {i}" for i in ROW_NUMBERS]), {"ignore": ["Name"]}),
    "dates": (TABLE.assign(seen="31/01/2024"), {"ignore": ["seen"]}),
    "empty column": (TABLE.assign(notes=""), {"ignore": ["notes"]}),
}


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("form", SETTLED)
def test_forms_that_a_named_key_settles(load, assert_clean, form):
    content, keys = SETTLED[form]
    with pytest.raises(InputError, match=f"data.{next(iter(keys))}"):
        load(content)
    assert_clean(load(content, **keys))


def test_a_point_among_semicolons_may_mark_thousands(load):
    content = lines("x;diagnosis", *["1.234;a", "987;b"] * 5)
    with pytest.raises(InputError, match=r"row 2.*data\.decimal"):
        load(content)
    for decimal, values in (("comma", [987, 1234]), ("point", [1.234, 987])):
        inputs = load(content, decimal=decimal, normalize=False).train.inputs
        assert inputs.unique().tolist() == pytest.approx(values)


@pytest.mark.parametrize("cell", ["", "NA", "nan", "?", "abc", "12 mm", "#DIV/0!", "inf", "1e99"])
def test_an_odd_cell_is_placed(load, cell):
    with pytest.raises(InputError, match="row 7, column 'mean area'"):
        load(with_cell(cell))


NUMBERED = TABLE.assign(diagnosis=CANCER.target)
REFUSED = [
    ("", {}, "is empty"),
    (HEADER, {}, "no rows"),
    (lines(*ROWS), {}, "data.label='diagnosis' is not among"),
    (lines(*ROWS), {"label": "malignant"}, "Add a header"),
    (lines(*ROWS[:3], HEADER, *ROWS[3:]), {}, "row 1, looks like an example"),
    (CLEAN.encode("utf-16"), {}, "UTF-8"),
    (CLEAN.replace(",", " "), {}, "one column"),
    (CLEAN.rsplit(",", 5)[0], {}, "row 570, has 26 cells"),
    (CLEAN.replace(".", ","), {}, "row 2, has 61 cells"),
    (lines(HEADER, ROWS[0], '"' + ROWS[1], *ROWS[2:]), {}, "row 3.*quotation mark"),
    (lines(HEADER, "", ROWS[0], "x" + ROWS[1]), {}, "row 4, column 'mean radius'"),
    (CLEAN.replace("mean area", "Mean Radius"), {}, "two columns named"),
    (CLEAN.replace("mean radius", ""), {}, "column 1 has values but no name"),
    (CLEAN, {"label": None}, "data.label is not set.*'diagnosis'"),
    (CLEAN, {"label": "diagnosys"}, "Did you mean 'diagnosis'"),
    (CLEAN, {"label": "mean area"}, "a measurement, not a class"),
    (CLEAN, {"client": "diagnosis"}, "data.label and data.client"),
    (CLEAN, {"ignore": ["age"]}, "data.ignore='age'"),
    (CLEAN, {"decimal": "comma"}, "row 2.*data.decimal=point"),
    (CLEAN, {"classes": 2}, "data.classes"),
    (CLEAN, {"path": None}, "needs data.path"),
    (CLEAN, {"test_path": "nowhere.csv"}, "data.test_path=nowhere.csv"),
    (CLEAN, {"name": "table.ods"}, "unknown type"),
    (CLEAN, {"test": TABLE.drop(columns="mean area")}, "Only one of.*'mean area'"),
    (CLEAN, {"test": with_cell("other", "diagnosis")}, "test.csv, row 7.*lacks"),
    (CLEAN, {"test": with_cell("x")}, "test.csv, row 7"),
    (with_cell("", "diagnosis"), {}, "row 7, column 'diagnosis'.*missing"),
    (with_cell("l", "diagnosis", NUMBERED), {}, "row 7, column 'diagnosis'"),
    (TABLE.assign(diagnosis="benign"), {}, "only the class"),
    (TABLE.assign(diagnosis=ROW_NUMBERS), {}, "like ids"),
    (TABLE.assign(dose=[f"{i % 9} mg" for i in ROW_NUMBERS]), {}, "'dose'.*data.categorical"),
    (TABLE.assign(cost=[f"${i % 9}.50" for i in ROW_NUMBERS]), {}, "'cost'.*not a plain"),
    (with_cell("N/A", "side", TABLE.assign(side="left")), {}, "row 7, column 'side'.*missing"),
]


@pytest.mark.parametrize(("content", "keys", "message"), REFUSED, ids=[r[2] for r in REFUSED])
def test_refusals(load, content, keys, message):
    with pytest.raises(InputError, match=message):
        load(content, **keys)


def test_spellings_of_a_label_are_merged_aloud(load, assert_clean):
    changed = with_cell("MALIGNANT", "diagnosis")
    with pytest.warns(UserWarning, match="'malignant', 'MALIGNANT' are read as one"):
        assert_clean(load(changed))
    with pytest.warns(UserWarning, match="only one example of 'MALIGNANT'"):
        assert len(load(changed, categorical=["diagnosis"]).classes) == 3


def test_numeric_labels_sort_by_size(load):
    assert load(TABLE.assign(diagnosis=CANCER.target * 8 + 2)).classes == ("2", "10")


def test_a_numeric_id_draws_a_warning(load):
    with pytest.warns(UserWarning, match="'Patient_ID'.*data.ignore"):
        load(TABLE.assign(Patient_ID=ROW_NUMBERS))


def test_categories_come_from_training_and_columns_match_by_name(load):
    train = lines("age,ward,diagnosis", *["40-49,2,a", "30-39,1,b"] * 2)
    test = lines("Diagnosis;Ward;Age", "b;2;30-39", "b;3;50-59")
    data = load(train, test=test, categorical=["ward"])
    assert data.train.inputs[:2].tolist() == [[0, 1, 0, 1], [1, 0, 1, 0]]
    assert data.held_out.inputs.tolist() == [[1, 0, 0, 1], [0, 0, 0, 0]]
    assert data.held_out.targets.tolist() == [1, 1]
    assert "categories" in data.caveats[0]


@pytest.mark.parametrize("name", ["table.csv", "table.parquet"])
def test_the_client_column_is_no_feature(load, name):
    # Ids this long are equal as floats.
    table = TABLE.assign(copy=ROW_NUMBERS % 7, site=2**60 + ROW_NUMBERS % 7)
    data = load(table, name, client="site", normalize=False, validation=0.1)
    assert data.train.inputs.shape[1] == 31
    assert data.owners.tolist() == data.train.inputs[:, -1].tolist()


def test_large_offsets_and_constants_survive_scaling(load):
    table = TABLE.assign(time=10**15 + ROW_NUMBERS, constant=0.1)
    inputs = load(table).train.inputs
    assert len(inputs[:, -2].unique()) == 455
    assert not inputs[:, -1].any()


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("name", ["table.csv", "table.parquet"])
@pytest.mark.parametrize("what", ["rows", "columns", "classes", "categories", "values", "bytes"])
def test_limits(load, monkeypatch, name, what):
    monkeypatch.setitem(LIMITS, what, 1)
    with pytest.raises(InputError, match=f"{what}, and the limit is 1"):
        load(TABLE.assign(side=np.where(ROW_NUMBERS % 2, "left", "right")), name)


def test_too_many_rows_are_refused_before_parsing(load):
    with pytest.raises(InputError, match="rows, and the limit is 20,000,000"):
        load("x,diagnosis\n" + "1\n" * 20_000_001)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.integers(0, 60), st.text(',;\t"\n\r .-e19aé\0\ufeff', max_size=5))
def test_damage_gives_a_message_or_finite_data(load, place, damage):
    content = lines("x,kind,diagnosis", *["1.5,u,a", "-2,v,b"] * 4)
    with suppress(InputError):
        assert load(content[:place] + damage + content[place:]).train.inputs.isfinite().all()
