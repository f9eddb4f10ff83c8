"""fl-dp replaces or removes only what it wrote, and opens nothing to more people than it was."""

import errno
import fcntl
import os
import shutil
import stat
from pathlib import Path

import pandas as pd
import pytest
import torch
from command_line import TINY
from experiments.runs.run_cases import resume, start, tiny_model
from results.handover.clinics import PRIVATE, patients, tables_in
from torch import nn

from fl_dp.base.atomic import replacing
from fl_dp.base.errors import InputError, RunError
from fl_dp.privacy.ledger.releases import Budget, ReleaseLedger

pytestmark = pytest.mark.usefixtures("blank_figures")

FIXTURES = Path(__file__).parents[1] / "fixtures"
TAKEN = ["preparation.json", "nodes.json", "checkpoint.rows", "model.pt", "result.json"]
TAKEN += ["metrics.csv", "adapter/adapter_config.json"]
LEFT = ["frozen.pt", "report.html", "statement.html", "statement.yaml", ".notes.tmp", ".lock"]
LEFT += [".notes.txt.0123456789ab.tmp", "adapter/adapter_notes.txt", "summary.csv"]


def plant(folder, *names):
    for path in (Path(folder, name) for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    return lambda: all(Path(folder, name).read_bytes() == b"mine" for name in names)


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def with_frozen_part():
    model = nn.Sequential(*tiny_model(), nn.Linear(3, 9000), nn.Linear(9000, 3))
    model[-2].requires_grad_(False)
    return model


@pytest.mark.parametrize("name", TAKEN)
def test_a_run_refuses_a_folder_with_a_file_of_one_of_its_names(tmp_path, name):
    are_kept = plant(tmp_path, name)
    with pytest.raises(InputError, match=f"{name} is there already"):
        start(tmp_path)
    assert are_kept()


def test_a_run_and_its_resume_leave_all_other_files(tmp_path):
    are_kept = plant(tmp_path, *LEFT)
    start(tmp_path, "rounds=1")
    assert resume(tmp_path, "rounds=2").status == "finished" and are_kept()


def test_a_run_refuses_before_round_1_to_replace_a_page_or_frozen_tensors(tmp_path):
    are_kept = plant(tmp_path, "report.html", "frozen.pt")
    with pytest.raises(InputError, match=r"report\.html is not a file that fl-dp wrote"):
        start(tmp_path, "report=true")
    with pytest.raises(InputError, match=r"frozen\.pt does not hold"):
        start(tmp_path, model=with_frozen_part())
    assert are_kept() and not (tmp_path / "checkpoint.pt").exists()


def test_a_resume_removes_its_own_frozen_tensors_and_no_others(tmp_path):
    model = with_frozen_part()
    start(tmp_path, "rounds=1", model=model)
    assert not (tmp_path / "frozen.pt").exists()
    are_kept = plant(tmp_path, "frozen.pt")
    assert resume(tmp_path, "rounds=2", model=model).status == "finished" and are_kept()


@pytest.mark.slow
def test_a_statement_that_was_edited_outlasts_a_resume_and_a_new_one(fl_dp):
    assert fl_dp(f"{TINY} hydra.run.dir=run").code == fl_dp("statement run").code == 0
    page = Path("run/statement.html")
    page.write_text(signed := page.read_text().replace("<h2>", "<h2>Approved: "))
    assert "statement.html has been changed" in fl_dp("resume=run rounds=3").err
    assert not Path("run/statement.yaml").exists()
    refused = fl_dp("statement run")
    assert refused.code == 2 and "Move it away" in refused.err and page.read_text() == signed


@pytest.mark.slow_except("report.html")
@pytest.mark.parametrize("name", ["report.html", "summary.csv", "summary.tex", "curves.png"])
def test_a_report_replaces_its_own_files_and_no_others(fl_dp, name):
    fl_dp(f"{TINY} rounds=1 hydra.run.dir=run")
    are_kept = plant("paper", name)
    assert name in fl_dp("report run --output paper").err and are_kept()
    assert os.listdir("paper") == [name]
    Path("paper", name).unlink()
    assert [fl_dp("report run --output paper").code for _ in range(2)] == [0, 0]
    with Path("paper", name).open("ab") as file:
        file.write(b"\n% with a note\n")
    assert fl_dp("report run --output paper").code == 2


@pytest.mark.slow
def test_pages_without_their_list_are_known_by_how_they_begin(fl_dp):
    """As earlier versions left them, and as `cp run/*` does."""
    lines = ("report run", "statement run")
    fl_dp(f"{TINY} rounds=1 hydra.run.dir=run")
    for _ in range(2):
        assert [fl_dp(line).code for line in lines] == [0, 0]
        Path("run/.fl-dp-written").unlink()
        with Path("run/summary.tex").open("a") as file:
            file.write("% mine")
    assert Path("run/summary.tex.old").read_text().endswith("% mine")
    shutil.copy(FIXTURES / "export_v1/statement.html", "run")
    assert fl_dp("resume=run rounds=2").code == 0 and not list(Path("run").glob("*.html"))


@pytest.mark.slow_except(every=3)
@pytest.mark.parametrize("name", ["report.html", "tradeoff.pdf", "multirun.yaml"])
def test_a_sweep_refuses_before_its_first_job_to_replace_a_file(fl_dp, name):
    are_kept = plant("mine", name)
    refused = fl_dp(f"-m {TINY} seed=0,1 hydra.sweep.dir=mine")
    assert refused.code == 2 and name in refused.err
    assert are_kept() and os.listdir("mine") == [name]


@pytest.mark.slow
def test_a_sweep_leaves_folders_that_are_named_like_its_own(fl_dp):
    are_kept = plant("mine", ".jobs/0.json", "not-started/0/plan.txt")
    assert fl_dp(f"-m {TINY} rounds=0 seed=0,1 hydra.sweep.dir=mine").code == 0 and are_kept()


def test_an_audit_leaves_a_page_of_the_users(fl_dp):
    are_kept = plant("mine", "audit.html")
    line = f"audit {TINY} report=true rounds=1 --canaries 100 hydra.run.dir=mine"
    assert fl_dp(line).code == 2 and are_kept()


@pytest.fixture
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.slow
@pytest.mark.usefixtures("_usual_umask")
def test_private_folders_stay_private(fl_dp):
    for name in ("run", "refused", "export", "sweep"):
        Path(name).mkdir(0o700)
    assert fl_dp(f"{TINY} dp.secure_rng=true dp.noise_multiplier=9 hydra.run.dir=run").code == 0
    assert fl_dp("rounds=-1 hydra.run.dir=refused").code == 2
    assert fl_dp("-m seed=0,1 roundz=1 hydra.sweep.dir=sweep").code == 2
    assert fl_dp("export run export").code == 0
    assert [mode(name) for name in ("run", "refused", "export", "sweep")] == [0o700] * 4
    assert mode("export/model.pt") == 0o600


@pytest.mark.parametrize(("before", "after"), [(0o644, 0o600), (0o400, 0o400), (0o440, 0o400)])
def test_a_replaced_file_gains_no_right(tmp_path, before, after):
    (path := tmp_path / "file").touch(before)
    with replacing(path) as file:
        file.write(b"new")
    assert (mode(path), path.read_bytes()) == (after, b"new")


@pytest.mark.slow
@pytest.mark.usefixtures("_usual_umask")
def test_predict_replaces_only_predictions_or_an_empty_file(fl_dp, tmp_path):
    fl_dp(f"{tables_in(tmp_path)} data.label=outcome report=false hydra.run.dir=run")
    patients(5, 2).to_csv("new.csv", index=False)
    Path("out.csv").touch(0o600)
    for _ in range(2):
        assert fl_dp("predict run new.csv --output out.csv").code == 0
    assert mode("out.csv") == 0o600
    pd.read_csv("out.csv").assign(checked="yes").to_csv("out.csv", index=False)
    Path("link.csv").symlink_to("test.csv")
    Path("theirs.csv").write_text("file,prediction_doctor\na,ill\n")
    Path("kept.csv").touch(0o400)
    names = "train.csv", "link.csv", "new.csv", "run/metrics.csv", "out.csv"
    for name in (*names, "theirs.csv", "kept.csv"):
        before = Path(name).read_bytes()
        assert fl_dp(f"predict run new.csv --output {name}").code == 2
        assert Path(name).read_bytes() == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new"), [('"ill"', '"fine"'), ('"west"', '"south"'), ("80.0", "90.0")]
)
def test_a_changed_preparation_neither_exports_nor_predicts(fl_dp, tmp_path, old, new):
    public = f"data.schema=schema.yaml data.label=outcome report=false {PRIVATE}"
    fl_dp(f"{tables_in(tmp_path)} {public} hydra.run.dir=run")
    assert fl_dp("export run out").code == 0
    for file in (Path("run/preparation.json"), Path("out/preparation.json")):
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))
    for line in (
        "export run again",
        "statement run",
        "predict run test.csv",
        "predict out test.csv",
    ):
        assert "has been changed since" in fl_dp(line).err
    assert fl_dp("resume=run").code == fl_dp("export run again").code == 0


@pytest.mark.slow
def test_predict_refuses_the_model_that_a_killed_resume_left(fl_dp, run, tmp_path):
    first = run(f"{tables_in(tmp_path)} data.label=outcome")

    def copy_as_a_kill_leaves_it(row):
        if row["round"] == 5:
            shutil.copytree(first.folder, "killed")

    run(f"resume={first.folder} rounds=6", on_round=copy_as_a_kill_leaves_it)
    assert "has not ended" in fl_dp("predict killed test.csv").err
    assert fl_dp("resume=killed").code == fl_dp("predict killed test.csv").code == 0


CHANGES = {
    "inputs": lambda table: table.assign(age=table.age * 2),
    "categories": lambda table: table.replace("west", "westward"),
    "classes": lambda table: table.replace({"ill": "absent", "well": "present"}),
    "targets": lambda table: table.assign(dose=table.dose * 4),
}


@pytest.mark.slow_except("inputs")
@pytest.mark.parametrize("change", CHANGES)
def test_resume_refuses_a_table_with_other_units_or_names(run, tmp_path, change):
    label = "dose task=regression" if change == "targets" else "outcome"
    folder = run(f"{tables_in(tmp_path)} data.label={label}").folder
    (folder / "preparation.json").unlink()
    tables_in(tmp_path, *(CHANGES[change](patients(*size)) for size in ((173, 0), (61, 1))))
    with pytest.raises(InputError, match=f"{change}.* are not those"):
        run(f"resume={folder}")


def test_a_checkpoint_without_the_units_takes_them_from_the_preparation(run, tmp_path, monkeypatch):
    """As one of version 0.2 must."""
    with monkeypatch.context() as patch:
        patch.setattr("fl_dp.experiments.state.meaning_of", lambda data: None)
        folder = run(f"{tables_in(tmp_path)} data.label=outcome").folder
    tables_in(tmp_path, *(CHANGES["inputs"](patients(*size)) for size in ((173, 0), (61, 1))))
    with pytest.raises(InputError, match="units"):
        run(f"resume={folder}")


def test_a_first_checkpoint_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(torch, "save", full_disk)
    with pytest.raises(RunError, match=f"No space left.*{tmp_path}/checkpoint.pt"):
        start(tmp_path)


def test_on_macos_files_and_ledgers_are_flushed_to_the_drive(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, what: asked.append(what))
    with replacing(tmp_path / "file") as file:
        file.write(b"new")
    assert asked == [51]
    with ReleaseLedger.open(tmp_path / "ledger", Budget(max_releases=1)) as ledger:
        assert ledger._store._database.execute("PRAGMA fullfsync").fetchone() == (1,)


def test_a_resume_keeps_a_model_that_was_edited(tmp_path):
    start(tmp_path, "rounds=1")
    resume(tmp_path, "rounds=2")
    assert not list(tmp_path.glob("*.old*"))
    are_kept = plant(tmp_path, "model.pt.old")
    torch.save({"mine": torch.ones(1)}, tmp_path / "model.pt")
    assert "kept as model.pt.old1" in " ".join(resume(tmp_path, "rounds=3").warnings)
    assert are_kept() and [*torch.load(tmp_path / "model.pt.old1")] == ["mine"]


@pytest.mark.slow
@pytest.mark.usefixtures("_usual_umask")
def test_an_export_has_no_right_that_the_umask_withholds(fl_dp):
    Path("open").mkdir()
    Path("open").chmod(0o1777)
    assert fl_dp(f"{TINY} dp.secure_rng=true dp.noise_multiplier=9 hydra.run.dir=run").code == 0
    assert fl_dp("export run open").code == 0 and mode("open/model.pt") == 0o644


@pytest.mark.slow
def test_a_name_may_begin_with_a_tilde(fl_dp, tmp_path):
    fl_dp(f"{tables_in(tmp_path)} data.label=outcome report=false hydra.run.dir=run")
    shutil.copy("test.csv", "~new.csv")
    assert fl_dp("predict run ~new.csv --output ~out.csv").code == 0
    assert fl_dp("schema ~new.csv data.label=outcome").code == 0
