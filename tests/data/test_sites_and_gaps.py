"""Missing values, files without a header, folders of sites, and groups."""

import numpy as np
import pandas as pd
import pytest
import torch
from data.clinic import SCHEMA, loaded, saved, visits

from fl_dp.base.config.schema import PartitionConfig
from fl_dp.base.errors import InputError
from fl_dp.data.partition import partition

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
GAPS = "x,kind,outcome\n1,a,0\n?,b,1\n3,NA,0\n8,,1\n4,a,1\n"
PLAIN = {"ignore": [], "normalize": False}


@pytest.fixture
def gapped(tmp_path):
    def load(train=GAPS, test=GAPS, **keys):
        test_path = saved(tmp_path / "b.csv", test)
        return loaded(saved(tmp_path / "a.csv", train), test_path=test_path, **PLAIN | keys)

    return load


def test_a_refusal_names_the_key(gapped):
    with pytest.raises(InputError, match=r"row 3, column 'x'.*data\.missing=impute"):
        gapped()


def test_imputing_takes_the_training_mean_and_says_so(gapped):
    data = gapped(test="x,kind,outcome\n,?,0\n100,c,1", missing="impute")
    assert data.train.inputs.T.tolist() == [
        [1, 4, 3, 8, 4],
        [1, 0, 0, 0, 1],
        [0, 1, 0, 0, 0],
        [0, 0, 1, 1, 0],
    ]
    assert data.held_out.inputs.tolist() == [[4, 0, 0, 1], [100, 0, 0, 0]]
    assert any("filled with a mean" in caveat for caveat in data.caveats)


def test_dropping_counts_the_rows_and_says_so(gapped):
    with pytest.warns(UserWarning, match="3 of 5 rows were dropped"):
        data = gapped(missing="drop")
    assert data.train.inputs.tolist() == data.held_out.inputs.tolist() == [[1, 1], [4, 1]]
    assert len(data.slots) == 5 and data.slots.filled.sum() == 2
    with pytest.raises(InputError, match=r"every row .* 'x'"):
        gapped("x,kind,outcome\n?,a,0\n?,b,1", missing="drop")


def test_a_label_is_never_made_up(gapped):
    data = gapped(GAPS + "9,b,?", missing="impute")
    assert len(data.train) == 5
    assert data.slots.filled.tolist() == [True] * 5 + [False]


def test_text_among_numbers_is_not_taken_for_a_gap(gapped):
    with pytest.raises(InputError, match="row 7, column 'x': 'high'"):
        gapped(GAPS + "high,b,1", missing="impute")


@pytest.mark.parametrize("keys", [{"columns": ["x", "k", "y"], "label": "y"}, {"label": "2"}])
def test_files_like_the_adult_census(gapped, keys):
    train, test = "1, a, <=5K\n2, ?, >5K\n" * 2, "|1x3 Cross validator\n3, ?, >5K.\n4, a, <=5K.\n"
    data = gapped(train, test, header=False, missing="impute", **keys)
    assert data.classes == ("<=5K", ">5K")
    assert data.held_out.inputs.tolist() == [[3, 0, 1], [4, 1, 0]]
    assert data.held_out.targets.tolist() == [1, 0]


@pytest.fixture
def folder(tmp_path):
    """Each site's dose is its number. The second has one class, and its columns reversed."""
    saved(tmp_path / "sites/Acre St. 2.csv", visits(20).assign(dose=0))
    saved(tmp_path / "sites/b.tsv", visits(10, 1).assign(dose=1, outcome=1).iloc[:, ::-1], sep="\t")
    saved(tmp_path / "sites/c.csv.gz", visits(5, 2).assign(dose=2))
    for name in ("README.txt", "schema.yaml", ".DS_Store", "~$b.xlsx", "._b.tsv"):
        saved(tmp_path / "sites" / name, "clutter")
    return tmp_path / "sites"


def doses(data):
    rows = data.held_out_clients
    return {name: data.held_out.inputs[rows[name], 1].tolist() for name in rows}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("keys", [{}, {"schema": SCHEMA}])
def test_each_table_of_a_folder_is_a_site_with_its_own_split(folder, keys):
    data = loaded(folder, normalize=False, **keys)
    assert data.client_names == ("Acre St. 2", "b", "c")
    assert data.owners.tolist() == data.train.inputs[:, 1].tolist()
    assert doses(data) == {"Acre St. 2": [0] * 4, "b": [1] * 2, "c": [2]}
    assert partition(PartitionConfig("natural"), data, None, 0).sizes().tolist() == [16, 8, 4]
    with pytest.raises(InputError, match="partition=natural"):
        partition(PartitionConfig("iid"), data, None, 0)
    saved(folder / "A.csv", visits(7, 3))
    more = loaded(folder, normalize=False, **keys)
    assert torch.equal(more.held_out.inputs[1:], data.held_out.inputs)


def test_the_test_set_of_a_folder(folder, tmp_path):
    inside = saved(folder / "held.csv", visits(6))
    data = loaded(folder, test_path=inside, schema=SCHEMA)
    assert (len(data.train), len(data.client_names), doses(data), data.caveats) == (35, 3, {}, ())
    inside.unlink()
    saved(tmp_path / "tests/C.csv", visits(2).assign(dose=2))
    saved(tmp_path / "tests/a.csv", visits(3))
    with pytest.warns(UserWarning, match="no site named 'a'"):
        data = loaded(folder, test_path=tmp_path / "tests", normalize=False)
    assert (len(data.held_out), doses(data)) == (5, {"c": [2, 2]})


def test_a_site_that_cannot_be_read_is_named(folder):
    saved(folder / "d.xls", "old")
    with pytest.warns(UserWarning, match=r"no site was made of 'd\.xls'"):
        loaded(folder)
    with pytest.raises(InputError, match="no table of a known type"):
        loaded(saved(folder.parent / "old/d.xls", "old").parent)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"b.csv": visits()}, "name one site"),
        ({"d.csv": visits().drop(columns="age")}, r"d\.csv has the column 'age'"),
        ({"train.csv": visits(), "test.csv": visits()}, "splits, not sites"),
    ],
)
def test_folders_that_are_refused(folder, files, message):
    for name, table in files.items():
        saved(folder / name, table)
    with pytest.raises(InputError, match=message):
        loaded(folder)


def test_a_site_of_one_row_trains_on_it(folder):
    saved(folder / "d.csv", visits(1))
    data = loaded(folder)
    assert (data.owners == data.client_names.index("d")).sum() == 1
    with pytest.raises(InputError, match="The site 'd' cannot be split"):
        loaded(folder, stratify=True)


def test_a_client_column_gives_names_and_held_out_rows(tmp_path):
    table = visits().assign(site=["007", "North"] * 20, dose=[0, 1] * 20)
    path, keys = saved(tmp_path / "a.csv", table), {"client": "site", "normalize": False}
    data = loaded(path, **keys)
    assert (data.owner_names, data.client_ids) == (("007", "North"), ())
    assert doses(data) == {"007": [0] * 4, "North": [1] * 4}
    test = saved(tmp_path / "b.csv", table[:3].assign(site=["", "north", "South"]))
    assert doses(loaded(path, test_path=test, **keys)) == {"North": [1]}


def test_a_crowd_of_clients_is_not_scored_one_by_one(tmp_path):
    data = loaded(saved(tmp_path / "a.csv", visits(1500)), client="id", ignore=[])
    assert (len(data.owner_names), data.held_out_clients) == (1500, {})


@pytest.mark.parametrize("keys", [{"ignore": ["id", "sex"]}, {"schema": SCHEMA}])
def test_groups_have_the_values_as_written(tmp_path, keys):
    table = visits(4).assign(sex=["F", "?", "M", ""], ward=["1.0", "1", "3", "1"])
    train, test = saved(tmp_path / "a.csv", table), saved(tmp_path / "b.csv", table)
    groups = loaded(train, test_path=test, groups=["sex", "ward"], **keys).held_out_groups
    assert {name: {v: r.tolist() for v, r in rows.items()} for name, rows in groups.items()} == {
        "sex": {"F": [0], "M": [2], "(missing)": [1, 3]},
        "ward": {"1": [0, 1, 3], "3": [2]},
    }


def test_groups_that_are_refused(tmp_path):
    path = saved(tmp_path / "a.csv", pd.concat([visits(60), visits(60, 1)]))
    with pytest.raises(InputError, match="'id', which has 120 different values"):
        loaded(path, groups=["id"])
    with pytest.raises(InputError, match=r"data\.groups='wart'.*'ward'"):
        loaded(path, groups=["wart"])
    rows = loaded(path, groups=["outcome"]).held_out_groups["outcome"]
    assert sorted(np.concatenate([*rows.values()])) == list(range(24))
