import csv
import hashlib
import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from experiments.runs.run_cases import examples, start, tiny_model
from PIL import Image
from results.handover.clinics import QUICK, patients, rewrite, tables_in
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn
from torch.nn.utils import prune

from fl_dp import Task, predict
from fl_dp.results.handover.model import as_csv

FIXTURES = Path(__file__).parents[2] / "fixtures"
OWN_CODE = """from pathlib import Path
from torch import nn

Path("imported").touch()

def make(width=3, note=None):
    return nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 2))

def plain():
    return make(7)

def features():
    return nn.Linear(5, 4)
"""


@pytest.fixture
def trained(run, tmp_path, capsys):
    def train(overrides="data.label=outcome", train=None, test=None, **given):
        result = run(f"{tables_in(tmp_path, train, test)} dp=none {overrides}", **given)
        capsys.readouterr()
        return result

    return train


@pytest.fixture
def own_code(fl_dp, tmp_path):
    (tmp_path / "clinic_code.py").write_text(OWN_CODE)

    def forget():
        sys.modules.pop("clinic_code", None)
        (tmp_path / "imported").unlink(missing_ok=True)

    yield forget
    forget()


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("more", ["", "model=mlp server.averaging=0.5 precision=float64"])
def test_predictions_give_the_scores_of_the_result(trained, fl_dp, more):
    result, test = trained(f"data.label=outcome {more}"), patients(61, 1)
    test[["outcome", "ward", "dose", "age"]].to_csv("shuffled.csv", index=False)
    test.drop(columns="outcome").to_csv("bare.csv", index=False, header=False)
    assert fl_dp(f"predict {result.folder} test.csv --output out.csv").code == 0
    table = pd.read_csv("out.csv")
    assert list(table) == ["prediction", "probability_ill", "probability_well"]
    assert (table.prediction == test.outcome).mean() == result.accuracy > 0.6
    assert roc_auc_score(test.outcome == "well", table.probability_well) == pytest.approx(
        result.auc
    )
    chances = np.where(test.outcome == "ill", table.probability_ill, table.probability_well)
    assert -np.log(chances).mean() == pytest.approx(result.loss, rel=1e-12 if more else 1e-5)
    for name in ("shuffled.csv", "bare.csv"):
        assert fl_dp(f"predict {result.folder} {name}").out == Path("out.csv").read_text()


def test_python_takes_a_path_a_frame_or_an_array(trained, tmp_path):
    folder, test = trained().folder, patients(61, 1)
    expected, state = predict(folder, tmp_path / "test.csv"), torch.get_rng_state()
    pd.testing.assert_frame_equal(predict(str(folder), test.to_numpy()), expected)
    some = predict(folder, test.iloc[[9, 4], ::-1])
    pd.testing.assert_frame_equal(some, expected.iloc[[9, 4]], atol=1e-6)
    assert torch.equal(state, torch.get_rng_state())


def test_a_folder_of_tables_names_each_rows_file(trained, fl_dp):
    folder, test = trained().folder, patients(61, 1)
    Path("sites").mkdir()
    test[:2].to_csv("sites/a.csv", index=False)
    test.iloc[2:5, ::-1].to_csv("sites/b.csv", index=False)
    table = predict(folder, "sites")
    assert table.pop("file").tolist() == ["a.csv"] * 2 + ["b.csv"] * 3
    pd.testing.assert_frame_equal(table, predict(folder, test[:5]))
    assert "overwrite" in fl_dp(f"predict {folder} sites --output sites/a.csv").err


def test_gaps_and_new_categories_get_predictions_and_a_missing_column_its_name(trained, fl_dp):
    folder = trained().folder
    Path("new.csv").write_text("age,dose,ward\n?,3,east\n50,,roof\n")
    assert len(rows_of(fl_dp(f"predict {folder} new.csv").out)) == 2
    Path("new.csv").write_text("age,ward\n50,east\n")
    ended = fl_dp(f"predict {folder} new.csv --output out.csv")
    assert ended.code == 2 and "dose" in ended.err and not Path("out.csv").exists()


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize(
    ("labels", "written"),
    [
        (("007", "NA", "=1+1"), ("007", "NA", "'=1+1")),
        (("<=50K", ">50K", "a,b"), None),
        (("-1", "+1", "-0.5"), None),
        (("+", "-", "-2+3"), ("+", "-", "'-2+3")),
    ],
)
def test_labels_come_back_as_written_unless_a_spreadsheet_would_run_them(
    trained, fl_dp, labels, written
):
    train, test = patients(173, 0, labels), patients(200, 1, labels)
    folder = trained("data.label=outcome data.categorical=outcome rounds=6", train, test).folder
    ended = fl_dp(f"predict {folder} test.csv")
    assert {row["prediction"] for row in rows_of(ended.out)} == set(written or labels)
    assert ("apostrophe" in ended.err) == bool(written)
    assert set(predict(folder, test).prediction) == set(labels)


@pytest.mark.parametrize(("before", "now"), [("comma", "point"), ("point", "comma")])
def test_a_new_table_may_have_another_decimal_mark(run, fl_dp, tmp_path, before, now):
    marks, overrides = {"comma": ",", "point": "."}, tables_in(tmp_path)
    for name, mark in (("train", before), ("test", before), ("new", now)):
        patients(90, 0).to_csv(f"{name}.csv", index=False, sep=";", decimal=marks[mark])
    folder = run(f"{overrides} dp=none data.label=outcome data.decimal={before}").folder
    refused = fl_dp(f"predict {folder} new.csv")
    assert refused.code == 2 and f"--decimal {now}" in refused.err
    assert "data.decimal" not in refused.err
    expected = fl_dp(f"predict {folder} test.csv").out
    assert fl_dp(f"predict {folder} new.csv --decimal {now}").out == expected
    Path("new.csv").write_text("age;dose;ward\n50;1.234;east\n")
    assert predict(folder, "new.csv", decimal="point").equals(
        predict(folder, [[50, 1.234, "east"]])
    )
    with pytest.raises(ValueError, match="'point' or 'comma'"):
        predict(folder, "new.csv", decimal=",")


def test_a_carriage_return_in_a_label_begins_no_row():
    text, _ = as_csv(pd.DataFrame({"prediction": ["a\r=1"], "probability_a\r=1": [1.0]}))
    rows = list(csv.reader(io.StringIO(text, newline="")))
    assert rows == [["prediction", "probability_a\r=1"], ["a\r=1", "1.0"]]


def test_whole_numbers_compare_equal_with_a_frame(trained):
    train, test = (patients(99, seed, (-1, 10)).astype({"outcome": int}) for seed in (0, 1))
    result = trained(train=train, test=test)
    assert (predict(result.folder, test).prediction == test.outcome).mean() == result.accuracy


@pytest.mark.parametrize("targets", [["cost"], ["cost", "days"]])
def test_quantities_are_in_the_users_units(trained, targets):
    train, test = (
        patients(120, seed).assign(cost=lambda t: 9e4 + 50 * t.age, days=lambda t: t.dose - 40)
        for seed in (0, 1)
    )
    result = trained(f"task=regression train.lr=0.1 data.label=[{','.join(targets)}]", train, test)
    table = predict(result.folder, test)
    assert list(table) == (
        ["prediction_cost", "prediction_days"] if targets[1:] else ["prediction"]
    )
    errors = table.to_numpy() - test[targets].to_numpy()
    assert np.sqrt(np.square(errors).mean()) == pytest.approx(result.scores["rmse"], rel=1e-5)


def test_several_labels_have_a_column_each(trained):
    train, test = (
        patients(120, seed).assign(old=lambda t: 1 * (t.age > 50), high=lambda t: 1 * (t.dose > 5))
        for seed in (0, 1)
    )
    result = trained("task=multilabel data.label=[old,high]", train, test)
    table = predict(result.folder, test)
    flags = table[["prediction_old", "prediction_high"]].to_numpy()
    assert f1_score(test[["old", "high"]], flags, average="micro") == result.scores["f1"]
    assert set(table.prediction) == {"", "old", "high", "old|high"}
    assert ((table.probability_old > 0.5) == table.prediction.str.startswith("old")).all()


@pytest.mark.parametrize("last", [nn.Identity, nn.Sigmoid])
def test_one_output_for_two_classes(trained, last):
    model, test = nn.Sequential(nn.Linear(5, 1), last()), patients(61, 1)
    result, before = trained(model=model), model[0].weight.clone()
    table = predict(result.folder, test, model=model)
    assert (table.prediction == test.outcome).mean() == result.accuracy
    chances = np.where(test.outcome == "ill", table.probability_ill, table.probability_well)
    assert -np.log(chances).mean() == pytest.approx(result.loss, rel=1e-5)
    assert torch.equal(model[0].weight, before)


def test_images_keep_their_file_names_through_scattering(run, fl_dp, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    generator = np.random.default_rng(0)
    for split in ("train", "test"):
        for label, top in (("dark", 200), ("light", 256)):
            Path(split, label).mkdir(parents=True)
            for number in range(8):
                pixels = generator.integers(0, top, (8, 8), dtype=np.uint8)
                Image.fromarray(pixels).save(f"{split}/{label}/{number}.png")
    result = run(f"data=file data.path=train data.test_path=test features=scattering {QUICK}")
    kept = {*tmp_path.rglob("*"), tmp_path / "one.csv"}
    table = predict(result.folder, "test")
    truth = table.file.str.partition("/")[0]
    assert len(table) == 16 and (table.prediction == truth).mean() == result.accuracy
    chances = np.where(truth == "dark", table.probability_dark, table.probability_light)
    assert -np.log(chances).mean() == pytest.approx(result.loss, rel=1e-4)
    fl_dp(f"predict {result.folder} test/light/3.png --output one.csv")
    [row] = rows_of(Path("one.csv").read_text())
    assert (row["file"], row["prediction"]) == ("3.png", table.prediction[11])
    assert set(tmp_path.rglob("*")) == kept


def test_arrays_are_scaled_as_in_training(run, tmp_path):
    inputs = np.random.default_rng(0).normal(500, 30, (90, 3))
    labels = 1 * (inputs[:, 0] > 500)
    np.savez(tmp_path / "train.npz", x=inputs[:60], y=labels[:60])
    np.savez(tmp_path / "test.npz", x=inputs[60:], y=labels[60:])
    paths = f"data.path={tmp_path}/train.npz data.test_path={tmp_path}/test.npz"
    result = run(f"data=file {paths} {QUICK} dp=none")
    table = predict(result.folder, inputs[60:])
    assert (table.prediction == labels[60:]).mean() == result.accuracy > 0.8
    pd.testing.assert_frame_equal(predict(result.folder, tmp_path / "test.npz"), table)


def test_a_public_set_takes_raw_pixels(run):
    from fl_dp.data.images.public import _bundled_digits

    result, test = run(f"{QUICK} rounds=1 train.batch_size=500"), _bundled_digits()[1]
    table = predict(result.folder, test.inputs[:, 0])
    assert (table.prediction == test.targets.numpy()).mean() == result.accuracy


@pytest.mark.parametrize("given", [{}, {"model": None, "train_data": {"a": examples(54, 0)}}])
def test_a_run_on_datasets_takes_inputs_as_they_were(tmp_path, given):
    one = "clients.count=1 clients.per_round=1" * bool(given)
    test = examples(30, 1)
    result = start(tmp_path / "run", one, **given, test_data={"a": test} if given else test)
    (inputs, labels), model = test.tensors, None if given else tiny_model()
    np.save(tmp_path / "new.npy", inputs.double())
    for data in (inputs, tmp_path / "new.npy"):
        table = predict(result.folder, data, model=model)
        assert (table.prediction == labels.numpy()).mean() == result.accuracy
    (tmp_path / "new.csv").write_text("a,b,c,d\n1,2,3,4\n")
    for data, cause in (
        (tmp_path / "new.csv", "does not know how to prepare"),
        (inputs[0], r"shape \(4,\)"),
        (inputs[:0], "no examples"),
        (inputs / 0, "Example 0.* not finite"),
        (test, "no array of numbers"),
    ):
        with pytest.raises(ValueError, match=cause):
            predict(result.folder, data, model=model)


def test_a_pruned_model_predicts(tmp_path):
    model, test = tiny_model(), examples(30, 1)
    prune.l1_unstructured(model[0], "weight", 0.3)
    result = start(tmp_path / "run", model=model)
    table = predict(result.folder, test.tensors[0], model=model)
    assert (table.prediction == test.tensors[1].numpy()).mean() == result.accuracy


def test_a_task_of_ones_own_gives_the_outputs_as_they_are(tmp_path):
    class Own(Task):
        def loss(self, model, batch):
            return model(batch[0]).square().mean()

    result, inputs = start(tmp_path, task=Own()), examples(30, 1).tensors[0]
    with pytest.warns(UserWarning, match="own task"):
        table = predict(tmp_path, inputs, model=tiny_model())
    assert list(table) == ["output_0", "output_1", "output_2"]
    assert np.square(table.to_numpy()).mean() == pytest.approx(result.loss, rel=1e-5)
    with pytest.raises(ValueError, match="given in Python"):
        predict(tmp_path, inputs)
    with pytest.raises(ValueError, match="does not fit"):
        predict(tmp_path, inputs, model=nn.Linear(4, 3))


@pytest.mark.slow_except(every=2)
@pytest.mark.parametrize(
    ("overrides", "flag"),
    [
        ("~model.name +model._target_=clinic_code.make +model.width=7", "--model clinic_code.make"),
        (
            "features=custom features._target_=clinic_code.features",
            "--features clinic_code.features",
        ),
    ],
)
def test_code_is_imported_only_when_the_user_names_it(trained, fl_dp, own_code, overrides, flag):
    result = trained(f"data.label=outcome {overrides}")
    own_code()
    refused = fl_dp(f"predict {result.folder} test.csv")
    assert refused.code == 2 and flag.split()[0] in refused.err and not Path("imported").exists()
    table = pd.read_csv(io.StringIO(fl_dp(f"predict {result.folder} test.csv {flag}").out))
    assert (table.prediction == patients(61, 1).outcome).mean() == result.accuracy


def test_arguments_that_may_hold_a_path_or_code_are_neither_stored_nor_read(
    trained, fl_dp, own_code
):
    own = "~model.name +model._target_=clinic_code.make +model.width=7 +model.note=/secret/w.pt"
    folder = trained(f"data.label=outcome {own}").folder
    assert "secret" not in (folder / "preparation.json").read_text()
    assert "'note'" in fl_dp(f"predict {folder} test.csv --model clinic_code.make").err
    assert fl_dp(f"predict {folder} test.csv --model clinic_code.plain").code == 0
    for note in ({"_target_": "builtins.print"}, "${oc.env:HOME}"):
        model = {"factory": "clinic_code.make", "arguments": {"width": 7, "note": note}}
        rewrite(folder / "preparation.json", model=model)
        ended = fl_dp(f"predict {folder} test.csv --model clinic_code.make")
        assert ended.code == 2 and "not as fl-dp wrote it" in ended.err


def test_no_input_is_overwritten(trained, fl_dp):
    folder = trained().folder
    Path("link.csv").symlink_to("test.csv")
    before = {path: path.read_bytes() for path in (Path("test.csv"), *folder.iterdir())}
    for output in ("test.csv", "link.csv", folder / "metrics.csv", folder / "model.pt", "no/a.csv"):
        assert fl_dp(f"predict {folder} test.csv --output {output}").code == 2
    assert before == {path: path.read_bytes() for path in before}


@pytest.fixture
def exported(tmp_path):
    return shutil.copytree(FIXTURES / "export_v1", tmp_path / "export")


def test_format_1_still_predicts(exported):
    expected = pd.read_csv(FIXTURES / "export_v1_predictions.csv")
    pd.testing.assert_frame_equal(predict(exported, patients(5, 2)), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format": 2}, "unknown format 2"),
        ({"precision": "load"}, "precision"),
        ({"model_sha256": "0"}, "not the model"),
        ({"model": {"name": "vast"}}, "unknown model"),
        ({"input_shape": [2**30, 8]}, "does not fit"),
        ({"input_shape": [2**30] * 4}, "no model can have its shape"),
        ({"encoding": {"kind": "sound"}}, "sound"),
        ({"task": {"name": "multilabel", "target_names": list("abc")}}, "does not suit"),
    ],
)
def test_a_changed_preparation_is_refused_by_name(exported, changes, cause):
    rewrite(exported / "preparation.json", **changes)
    with pytest.raises(ValueError, match=cause):
        predict(exported, patients(5, 2))


@pytest.mark.parametrize(
    "state",
    [{"1.weight": Path("object")}, {1: torch.ones(1)}, {"1.bias": torch.ones(2, device="meta")}],
)
def test_weights_that_hold_an_object_are_not_unpickled(exported, state):
    torch.save(state, exported / "model.pt")
    digest = hashlib.sha256((exported / "model.pt").read_bytes()).hexdigest()
    rewrite(exported / "preparation.json", model_sha256=digest)
    with pytest.raises(ValueError, match="more than tensors"):
        predict(exported, patients(5, 2))


def test_an_older_run_predicts_once_it_is_resumed(fl_dp, tmp_path):
    shutil.copytree(FIXTURES / "run_v1", tmp_path, dirs_exist_ok=True)
    refused = fl_dp("predict run table.csv")
    assert refused.code == 2 and "fl-dp resume=run" in refused.err
    assert fl_dp("resume=run report=false").code == 0
    rows = rows_of(fl_dp("predict run table.csv").out)
    assert len(rows) == len(pd.read_csv("table.csv"))
    labels = {
        each["label"] for each in json.loads(Path("run/result.json").read_text())["per_class"]
    }
    assert {row["prediction"] for row in rows} <= labels
