import hashlib
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from experiments.runs.run_cases import examples, resume, start, tiny_model
from results.handover.clinics import PRIVATE, patients, rewrite, tables_in

from fl_dp import predict
from fl_dp.results.handover.recording import write_preparation

SECURE = "dp.secure_rng=true dp.noise_multiplier=8"
FILES = {"model.pt", "preparation.json", "statement.html", "statement.yaml"}


def names_in(folder):
    return {file.name for file in Path(folder).iterdir()}


def test_an_export_predicts_alone_and_holds_nothing_else(run, fl_dp, tmp_path):
    (private := tmp_path / "private").mkdir()
    public = f"data.schema={private}/schema.yaml data.label=outcome seed=918273645"
    result = run(f"{tables_in(private)} {public} {PRIVATE}")
    ended = fl_dp(f"export {result.folder} out/export")
    assert (ended.code, ended.err.count("preparation")) == (0, 0)
    assert names_in("out") == {"export"} and names_in("out/export") == FILES
    shutil.rmtree(private)
    shutil.rmtree(result.folder)
    test = patients(61, 1)
    assert (predict("out/export", test).prediction == test.outcome).mean() == result.accuracy
    everything = b"".join(Path("out/export", name).read_bytes() for name in FILES)
    for secret in (tmp_path.name, "train.csv", "schema.yaml", "918273645", repr(result.loss)[:8]):
        assert secret.encode() not in everything
    statement = yaml.safe_load(Path("out/export/statement.yaml").read_text())
    digest = hashlib.sha256(Path("out/export/model.pt").read_bytes()).hexdigest()
    assert statement["model_sha256"] == digest and not statement["preparation_from_data"]


def test_under_a_schema_the_preparation_is_the_same_for_any_data(run, fl_dp, tmp_path):
    found = []
    for seed in (0, 1):
        files = tables_in(tmp_path, patients(90 + seed, seed), patients(30 + seed, 5))
        folder = run(f"{files} data.schema=schema.yaml data.label=outcome {PRIVATE}").folder
        fl_dp(f"export {folder} {seed}")
        stored = json.loads(Path(f"{seed}/preparation.json").read_text())
        # Both digests follow from the model.
        found.append(stored | {"model_sha256": 0, "sha256": 0})
    assert found[0] == found[1]


def test_an_export_does_not_tell_whether_a_row_lacked_its_label(run, fl_dp, tmp_path):
    found = []
    for number, label in enumerate(("ill", None)):
        train = patients(90, 0)
        train.loc[0, "outcome"] = label
        public = "data.schema=schema.yaml data.label=outcome data.missing=impute"
        folder = run(f"{tables_in(tmp_path, train)} {public} {PRIVATE}").folder
        fl_dp(f"export {folder} {number}")
        stated = yaml.safe_load(Path(f"{number}/statement.yaml").read_text())
        found.append(stated | {"model_sha256": 0})
    assert found[0] == found[1]
    assert any("no label or client" in limit for limit in stated["outside_the_guarantee"])


def test_starting_weights_are_warned_of(fl_dp, tmp_path):
    start(tmp_path / "plain", "dp=none")
    start(tmp_path / "run", f"{SECURE} rounds=0 finetune.weights={tmp_path}/plain/model.pt")
    ended = fl_dp("export run out")
    assert ended.code == 0 and "Warning: Training began from stored weights" in ended.err
    assert "plain" not in Path("out/statement.yaml").read_text()
    assert "further limit" not in Path("out/statement.yaml").read_text()


@pytest.mark.parametrize(
    ("overrides", "remedy"),
    [("", "dp.secure_rng=true"), ("dp=none dp.secure_rng=true", "no privacy guarantee")],
)
def test_a_model_without_protection_is_refused(fl_dp, tmp_path, overrides, remedy):
    start(tmp_path / "run", overrides)
    ended = fl_dp("export run out")
    assert ended.code == 2 and remedy in ended.err and names_in(".") == {"run"}


def test_a_folder_in_use_and_a_failed_write_leave_all_as_it_was(fl_dp, tmp_path, monkeypatch):
    start(tmp_path / "run", SECURE)
    Path("used").mkdir()
    Path("used/notes.txt").write_text("mine")
    for place in ("used", "used/notes.txt", "run", "."):
        assert "not empty" in fl_dp(f"export run {place}").err

    def full_disk(statement):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("fl_dp.results.handover.export.statement_files", full_disk)
    assert "No space left" in fl_dp("export run out").err
    assert names_in(".") == {"run", "used"} and names_in("used") == {"notes.txt"}


def test_the_files_must_be_of_one_ending(fl_dp, tmp_path):
    folder = start(tmp_path / "run", SECURE).folder
    shutil.copytree(folder, "earlier")
    during = []
    resume(folder, "rounds=6", on_round=lambda row: during.append(fl_dp("export run out")))
    assert during[0].code == 2 and "still running, or was killed" in during[0].err
    for names in (["model.pt"], ["model.pt", "preparation.json"], ["metrics.csv"]):
        mixed = shutil.copytree("earlier", "mixed", dirs_exist_ok=True)
        for name in names:
            shutil.copy(folder / name, mixed)
        ended = fl_dp("export mixed out")
        assert ended.code == 2 and "resume=mixed" in ended.err and not Path("out").exists()


def test_a_result_that_was_edited_to_look_secure_is_refused(fl_dp, tmp_path):
    result = start(tmp_path / "run")
    config = result.config | {"dp": result.config["dp"] | {"secure_rng": True}}
    rewrite(result.folder / "result.json", seeded_noise=False, config=config)
    assert "is not the result" in fl_dp("export run out").err


def test_so_is_an_edit_to_anything_else_that_a_statement_reads(fl_dp, tmp_path):
    result = start(tmp_path / "run", f"{SECURE} dp=dp_sgd train.batch_size=54")
    path = result.folder / "result.json"
    written = path.read_text()
    for change in (
        {"warnings": ["another"]},
        {"per_client": {"0": {"examples": 0, "epsilon": 0.01}}},
        {"risk": {"server": None, "public": None}},
        {"noise_multiplier": 80.0},
    ):
        path.write_text(written)
        rewrite(path, **change)
        assert "is not the result" in fl_dp("export run out").err


def test_a_model_that_fl_dp_did_not_feed_is_exported_once_it_is_tied_to_its_result(fl_dp, tmp_path):
    folder = start(tmp_path / "run", SECURE).folder
    expected = predict(folder, examples(3, 0).tensors[0], model=tiny_model())
    (folder / "preparation.json").unlink()
    assert "no preparation.json" in fl_dp("export run out").err
    write_preparation(folder)
    assert fl_dp("export run out").code == 0
    with pytest.warns(UserWarning, match="as they are"):
        outputs = predict("out", examples(3, 0).tensors[0], model=tiny_model())
    assert isinstance(outputs, pd.DataFrame)
    assert outputs.to_numpy().argmax(axis=1).tolist() == expected.prediction.tolist()


def test_a_frozen_view_does_not_take_the_rest_of_its_memory_along(fl_dp, tmp_path):
    model, records = tiny_model(), torch.full((100_000,), 4711.0)
    records[:20_000] = 0
    model.register_buffer("table", records[:20_000])
    start(tmp_path / "run", f"{SECURE} finetune.freeze=[table]", model=model)
    assert fl_dp("export run out").code == 0
    assert records[-4:].numpy().tobytes() not in Path("out/model.pt").read_bytes()
    assert torch.equal(torch.load("out/model.pt")["table"], model.table)
