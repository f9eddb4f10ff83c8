"""Runs with more rows than a checkpoint holds while they are under way."""

import csv
import shutil
import stat

import psutil
import pytest
from experiments.runs.run_cases import (
    STATEFUL,
    assert_same_run,
    files_in,
    interrupt_after,
    resume,
    start,
)

from fl_dp.base.errors import InputError
from fl_dp.results.checkpoint import Checkpoint
from fl_dp.results.report.reading import read_run

ROUNDS, KILLED_AFTER = 60, 40
LONG = f"{STATEFUL} rounds={ROUNDS} clients.per_round=1 train.batch_size=9"


def rounds_in(folder):
    with (folder / "metrics.csv").open(newline="") as file:
        return [int(row["round"]) for row in csv.DictReader(file)]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """Beside its folder lie copies, as a kill after some of the rounds would have left it."""
    base = tmp_path_factory.mktemp("long")

    def copy(row):
        if row["round"] in (20, KILLED_AFTER):
            shutil.copytree(base / "whole", base / str(row["round"]))

    return start(base / "whole", LONG, on_round=copy)


@pytest.fixture
def killed(whole, tmp_path):
    return shutil.copytree(whole.folder.with_name(str(KILLED_AFTER)), tmp_path / "killed")


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(psutil.Process, "io_counters"), reason="no count of bytes")
def test_late_rounds_write_no_more_than_early_ones(tmp_path):
    written = []
    start(
        tmp_path,
        f"{LONG} rounds=160",
        on_round=lambda _: written.append(psutil.Process().io_counters().write_chars),
    )
    early, late = written[48] - written[16], written[159] - written[127]
    assert 0 < late < 1.05 * early


@pytest.mark.slow
def test_a_killed_run_resumes_exactly_whatever_was_being_written(whole, killed):
    assert stat.S_IMODE((killed / "checkpoint.rows").stat().st_mode) == 0o600
    assert rounds_in(killed) == list(range(1, KILLED_AFTER + 1))
    for name in ("checkpoint.rows", "metrics.csv"):
        with (killed / name).open("a") as file:
            file.write("41,0.")
    assert read_run(killed).status == "unfinished"
    assert_same_run(resume(killed), whole)
    assert rounds_in(killed) == list(range(1, ROUNDS + 1))


@pytest.mark.slow
def test_rows_that_the_checkpoint_does_not_vouch_for_are_void(whole, killed):
    shutil.copy(whole.folder.with_name("20") / "checkpoint.pt", killed)
    assert len(Checkpoint.load(killed).rows) == 20
    assert_same_run(resume(killed), whole)


@pytest.mark.parametrize(
    "damage",
    [None, lambda rows: rows[:-9], lambda rows: rows.replace(b'"replies": 1', b'"replies": 0', 1)],
)
def test_lost_or_changed_rows_are_refused_by_name(damage, killed):
    path = killed / "checkpoint.rows"
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    before = files_in(killed)
    with pytest.raises(InputError, match=r"checkpoint\.rows.*Restore it"):
        resume(killed)
    assert files_in(killed) == before


@pytest.mark.slow
def test_the_checkpoint_of_a_run_that_ended_needs_no_other_file(whole, killed, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        resume(killed, on_round=interrupt_after(50))
    for ended in (killed, whole.folder):
        assert not (ended / "checkpoint.rows").exists()
        (alone := tmp_path / f"{ended.name}-alone").mkdir()
        shutil.copy(ended / "checkpoint.pt", alone)
        assert_same_run(resume(alone), whole)


@pytest.mark.slow
def test_files_deleted_or_saved_again_during_a_run_lose_nothing(whole, killed):
    metrics, seen = killed / "metrics.csv", []

    def meddle(row):
        seen.append((rounds_in(killed), len(Checkpoint.load(killed).rows)))
        if row["round"] == 42:
            metrics.unlink()
        if row["round"] == 44:
            metrics.write_text(metrics.read_text().replace(",", ";"))
        if row["round"] == 46:
            (killed / "checkpoint.rows").unlink()

    metrics.unlink()
    assert_same_run(resume(killed, on_round=meddle), whole)
    assert seen == [(list(range(1, n + 1)), n) for n in range(KILLED_AFTER + 1, ROUNDS + 1)]


def test_a_torn_line_after_a_result_means_that_the_run_went_on(whole, tmp_path):
    folder = shutil.copytree(whole.folder, tmp_path / "copy")
    with (folder / "metrics.csv").open("a") as file:
        file.write("61,0.")
    assert read_run(folder).status == "unfinished"


def test_a_changed_byte_anywhere_in_a_checkpoint_is_refused(whole, tmp_path):
    intact = (whole.folder / "checkpoint.pt").read_bytes()
    for place in [*range(0, len(intact), len(intact) // 25), -65, -1]:
        changed = bytearray(intact)
        changed[place] ^= 1
        (tmp_path / "checkpoint.pt").write_bytes(changed)
        with pytest.raises(InputError, match="damaged"):
            Checkpoint.load(tmp_path)
