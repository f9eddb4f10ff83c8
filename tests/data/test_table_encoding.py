"""A stored encoding gives new rows the inputs that the run would have given them."""

import json

import numpy as np
import pandas as pd
import pytest
from data.clinic import FIXTURES, SCHEMA, loaded, saved, visits

from fl_dp.base.errors import InputError
from fl_dp.data.encoding import encoding_from

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
STORED = json.loads((FIXTURES / "table_encoding_v1.json").read_text())
NEW = visits(9, 1)
NEW.loc[0, ["age", "ward", "country"]] = ["?", "4", "dk"]
NEW.loc[1, "country"] = "SE"
KEYS = [{}, {"normalize": False}, {"categorical": ["ward"]}, {"schema": SCHEMA}]


@pytest.fixture(scope="module", params=KEYS, ids=lambda keys: "".join(keys))
def evaluated(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train, test = saved(folder / "a.csv", visits()), saved(folder / "b.csv", NEW)
    data = loaded(train, test_path=test, missing="impute", **request.param)
    text = json.dumps(data.encoding.as_json(), allow_nan=False)
    assert str(folder) not in text
    return encoding_from(json.loads(text)), data.held_out.inputs.numpy()


FORMS = {
    "as it was": (NEW, {}),
    "reversed, with more columns": (NEW.assign(note="x").iloc[:, ::-1], {"sep": ";"}),
    "in capitals, with an index": (NEW.rename(columns=str.upper), {"index": True}),
    "without the label": (NEW.drop(columns="outcome"), {}),
    "with an empty label": (NEW.assign(outcome=""), {"header": False}),
    "by position": (NEW, {"header": False}),
    "by position, without the label": (NEW.drop(columns="outcome"), {"header": False}),
    "by position, features alone": (NEW.drop(columns=["id", "outcome"]), {"header": False}),
}


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("form", FORMS)
def test_new_rows_get_the_inputs_of_the_run(evaluated, tmp_path, form):
    (encoding, inputs), (table, options) = evaluated, FORMS[form]
    path = saved(tmp_path / "new.csv", table, **options)
    assert encoding.inputs(path).tobytes() == inputs.tobytes()
    header = 0 if options.get("header", True) else None
    frame = pd.read_csv(path, sep=options.get("sep", ","), header=header)
    assert encoding.frame_inputs(frame).tobytes() == inputs.tobytes()


def test_a_lacking_column_is_named(evaluated, tmp_path):
    encoding, table = evaluated[0], NEW.drop(columns="dose")
    with pytest.raises(InputError, match="no column named 'dose'"):
        encoding.inputs(saved(tmp_path / "new.csv", table))
    with pytest.raises(InputError, match="no column named 'dose'"):
        encoding.frame_inputs(table)
    with pytest.raises(InputError, match=r"has 3 columns.*'age', 'dose', 'ward', 'country'"):
        encoding.inputs(saved(tmp_path / "new.csv", table.iloc[:, :3], header=False))


def test_a_gap_is_filled_though_training_had_none(tmp_path):
    encoding = loaded(saved(tmp_path / "a.csv", visits())).encoding
    assert not encoding.public
    assert encoding.inputs(saved(tmp_path / "new.csv", NEW[:1]))[0, [0, 3, 4]].tolist() == [0, 0, 0]
    with pytest.raises(InputError, match="row 2, column 'age': 'old'"):
        encoding.inputs(saved(tmp_path / "new.csv", NEW[:1].assign(age="old")))


@pytest.mark.parametrize("row", ["0,1", "1,0,2", "0,1,2"])
def test_a_first_row_is_not_taken_for_numbered_columns(tmp_path, row):
    train = saved(tmp_path / "a.csv", "5,6,0\n7,8,1\n" * 3)
    encoding = loaded(train, header=False, label="2", ignore=[], normalize=False).encoding
    inputs = encoding.inputs(saved(tmp_path / "new.csv", row))
    assert inputs.tolist() == [[*map(int, row.split(",")[:2])]]


def test_a_category_that_is_also_a_name_makes_no_header(tmp_path):
    train = saved(tmp_path / "a.csv", "smoker,x,outcome\n" + "smoker,1,0\nnever,2,1\n" * 3)
    encoding = loaded(train, ignore=[], normalize=False).encoding
    inputs = encoding.inputs(saved(tmp_path / "new.csv", "smoker,3\nnever,4"))
    assert inputs.tolist() == [[0, 1, 3], [1, 0, 4]]


def test_a_stored_encoding_still_opens(tmp_path):
    encoding = encoding_from(STORED)
    inputs = encoding.inputs(saved(tmp_path / "new.csv", "ward,age\nWest,60\n?,\nnorth,30"))
    assert np.array_equal(inputs, [[1, 0, 1, 0], [0, 0, 0, 1], [-2, 0, 0, 0]])
    assert encoding.as_json() == STORED


@pytest.mark.parametrize(
    "change",
    [
        {"kind": "sound"},
        {"fields": []},
        {"columns": ["age"]},
        {"more": 1},
        {"fields": [STORED["fields"][0] | {"divisors": [0]}]},
        {"fields": [STORED["fields"][0] | {"fill": float("nan")}]},
        {"fields": [STORED["fields"][0]] * 2},
    ],
)
def test_a_damaged_encoding_is_refused(change):
    with pytest.raises(InputError, match="stored encoding"):
        encoding_from(STORED | change)


def test_a_new_category_is_named(evaluated, tmp_path):
    with pytest.warns(UserWarning, match=r"row 2, column 'country': 'Peru' \(and 8 more\) is not"):
        evaluated[0].inputs(saved(tmp_path / "new.csv", NEW.assign(country="Peru")))
