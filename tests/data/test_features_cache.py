import stat
import subprocess
import sys

import pytest
import torch

from fl_dp.base.errors import InputError
from fl_dp.data.images.features import cache_folder, cached

ROWS = torch.arange(12.0).view(4, 3)

# Stops in the middle of its entry until it is sent a line.
JOB = """
import sys, torch
from fl_dp.data.images.features import cached

def batches():
    yield torch.ones(2, 3)
    print("computing", file=sys.stderr)
    sys.stdin.readline()
    yield torch.ones(2, 3)

print(cached("key", (4, 3), batches()).sum().item(), file=sys.stderr)
"""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture
def start_job():
    jobs = []

    def start():
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
        jobs.append(subprocess.Popen([sys.executable, "-c", JOB], text=True, **pipes))
        return jobs[-1]

    yield start
    for job in jobs:
        with job:
            job.kill()


def fetch(key="key", rows=ROWS):
    return cached(key, (4, 3), rows.split(3))


def test_a_whole_entry_is_reused_and_a_callers_changes_do_not_reach_it():
    fetch().zero_()
    assert torch.equal(fetch(rows=-ROWS), ROWS)


def test_only_the_owner_can_read_it():
    fetch()
    assert stat.S_IMODE(cache_folder().stat().st_mode) == 0o700
    assert stat.S_IMODE((cache_folder() / "key.v1").stat().st_mode) == 0o600


def test_the_default_folder_is_under_home(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache_folder() == tmp_path / ".cache" / "fl-dp" / "features"


def test_any_damage_is_rebuilt():
    fetch()
    entry = cache_folder() / "key.v1"
    whole = entry.read_bytes()
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(len(whole))]
    for damaged in (*flipped, b"", whole[:30], whole + b"\0", bytes(len(whole))):
        entry.write_bytes(damaged)
        assert torch.equal(fetch(), ROWS)
        assert entry.read_bytes() == whole


def test_an_entry_under_another_key_is_rebuilt():
    fetch("other", -ROWS)
    (cache_folder() / "other.v1").rename(cache_folder() / "key.v1")
    assert torch.equal(fetch(), ROWS)


def test_no_rows():
    assert cached("key", (0, 3), []).shape == (0, 3)


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "fl-dp").touch()
    with pytest.raises(InputError, match=r"Cannot keep features in .*fl-dp.*Set XDG_CACHE_HOME"):
        fetch()


@pytest.mark.slow
def test_two_jobs_compute_it_once(start_job):
    first = start_job()
    assert first.stderr.readline() == "computing\n"
    second = start_job()
    assert second.stderr.readline().startswith("Waiting for another job")
    assert first.communicate("\n", timeout=60)[1] == "12.0\n"
    assert second.communicate("\n", timeout=60)[1] == "12.0\n"


@pytest.mark.slow
def test_what_a_killed_job_left_is_cleared_and_rebuilt(start_job):
    job = start_job()
    assert job.stderr.readline() == "computing\n"
    job.kill()
    job.wait()
    assert list(cache_folder().glob("*.tmp"))
    assert torch.equal(fetch(), ROWS)
    assert not list(cache_folder().glob("*.tmp"))
