"""Each new row gets inputs, however empty it is, so that predictions line up with the rows."""

import numpy as np
import pandas as pd
import pytest
from data.clinic import loaded, saved, visits

from fl_dp.data.tables.texts import TextEncoding

FORMATS = {
    "a.csv": lambda table, path: table.to_csv(path, index=False),
    "indexed.csv": lambda table, path: table.to_csv(path),
    "quoted.csv.gz": lambda table, path: table.to_csv(path, index=False, quoting=1),
    "a.tsv": lambda table, path: table.to_csv(path, index=False, sep="\t"),
    "bare.csv": lambda table, path: table.to_csv(path, index=False, header=False),
    "a.xlsx": lambda table, path: table.to_excel(path, index=False),
    "bare.xlsx": lambda table, path: table.to_excel(path, index=False, header=False),
    "a.jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "a.json": lambda table, path: table.to_json(path, orient="records"),
    "a.parquet": lambda table, path: table.to_parquet(path),
}
NEW = visits(9, 1).drop(columns=["id", "outcome"]).astype(object)


@pytest.fixture
def encoding(tmp_path):
    return loaded(saved(tmp_path / "train.csv", visits())).encoding


@pytest.mark.parametrize("name", FORMATS)
def test_rows_of_missing_values_keep_their_places(encoding, tmp_path, name):
    table, expected = NEW.copy(), encoding.frame_inputs(NEW)
    table.iloc[[0, 3, 8]], expected[[0, 3, 8]] = None, 0
    FORMATS[name](table, tmp_path / name)
    with pytest.warns(UserWarning, match=r"row [12] \(and 2 more\), has no value"):
        assert np.array_equal(encoding.inputs(tmp_path / name), expected)


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("column", ["dose", "country"])
def test_an_empty_column_is_named(encoding, tmp_path, name, column):
    # Without a header, an empty last column cannot be told from a separator that ends each row.
    FORMATS[name](visits(9, 1).assign(**{column: None}), tmp_path / name)
    with pytest.warns(UserWarning, match=f"no value in any row for '{column}'"):
        assert len(encoding.inputs(tmp_path / name)) == 9


@pytest.mark.filterwarnings("error")
def test_an_empty_line_is_no_row(encoding, tmp_path):
    path = saved(tmp_path / "a.csv", NEW.to_csv(index=False).replace("\n", "\n\n  \n"))
    assert np.array_equal(encoding.inputs(path), encoding.frame_inputs(NEW))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_within_a_lone_column_an_empty_line_is_a_row(tmp_path):
    path = saved(tmp_path / "a.csv", "text\nso\n\nit goes\n\n")
    assert TextEncoding().inputs(path).tolist() == ["so", "", "it goes"]
    saved(path, pd.DataFrame({"text": ["", "so", ""]}))
    assert TextEncoding().inputs(path).tolist() == ["", "so", ""]
