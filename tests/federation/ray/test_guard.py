"""The guard, checked without starting Ray and without any network."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil
import pytest
import torch
from federation.ray.comparison import SMALL, living, wait_until

from fl_dp.base.errors import InputError
from fl_dp.federation.engines.ray.guard import quiet_environment, supervised

# Starts a grandchild in a session of its own, as flower-superexec is, and prints its id.
FAMILY = """
import subprocess, sys, time
sleeper = [sys.executable, "-c", "import time; time.sleep(600)"]
print(subprocess.Popen(sleeper, start_new_session=True).pid, flush=True)
time.sleep(600)
"""


def grandchild_in(log):
    return psutil.Process(int(wait_until(lambda: log.exists() and log.read_text().strip())))


def test_the_environment_overrides_whatever_would_reach_out(monkeypatch):
    for name in ("FLWR_TELEMETRY_ENABLED", "RAY_USAGE_STATS_ENABLED", "RAY_ADDRESS"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("no_proxy", "intranet")
    before = dict(os.environ)
    with quiet_environment() as environment:
        home = Path(environment["HOME"])
        assert home != Path.home() and (home / "ray_bootstrap_config.yaml").is_file()
        assert "RAY_ADDRESS" not in environment
        assert environment["no_proxy"] == "intranet,127.0.0.1"
        required = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        }
        assert required.items() <= environment.items()
    assert not home.exists() and dict(os.environ) == before


def test_with_the_guards_file_ray_does_not_ask_who_hosts_it(monkeypatch):
    from ray._common.usage import usage_lib

    asked = []
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: asked.append(1))
    with quiet_environment() as environment:
        bootstrap = str(Path(environment["HOME"], "ray_bootstrap_config.yaml"))
        usage_lib.get_cluster_config_to_report(bootstrap)
        assert not asked
    usage_lib.get_cluster_config_to_report(bootstrap)
    assert asked


def test_a_long_temp_folder_leaves_room_for_rays_sockets(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with quiet_environment() as environment:
        session = "ray/session_2030-01-01_00-00-00_000000_4194304/sockets/plasma_store.1"
        assert len(f"{environment['RAY_TMPDIR']}/{session}") <= 103


def test_leaving_ends_descendants_in_other_sessions(tmp_path):
    with supervised([sys.executable, "-c", FAMILY], tmp_path / "log") as process:
        grandchild = grandchild_in(tmp_path / "log")
    assert process.poll() is not None and not living([grandchild])


def test_killing_the_supervisor_ends_everything_under_it(tmp_path):
    script = (
        "import pathlib, sys, time\n"
        "from fl_dp.federation.engines.ray.guard import supervised\n"
        "with supervised([sys.executable, '-c', sys.argv[1]], pathlib.Path(sys.argv[2])):\n"
        "    print(flush=True)\n"
        "    time.sleep(600)"
    )
    command = [sys.executable, "-c", script, FAMILY, tmp_path / "log"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as supervisor:
        try:
            supervisor.stdout.readline()
            grandchild = grandchild_in(tmp_path / "log")
            family = psutil.Process(supervisor.pid).children(recursive=True)
        finally:
            supervisor.kill()
    assert grandchild in family
    wait_until(lambda: not living(family), 60)


@pytest.mark.parametrize("address", ["auto", "ray://127.0.0.1:1", "127.0.0.1:x", "6379"])
def test_a_malformed_address_is_refused(address, run):
    with pytest.raises(InputError, match=r"flower\.address=.* Give HOST:PORT"):
        run(f"{SMALL} engine=flower flower.address={address}")


def test_an_address_where_nothing_listens_is_refused(run, tmp_path):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match=r"flower\.address=.* cannot be reached"):
            run(f"{SMALL} engine=flower flower.address=127.0.0.1:{reserved.getsockname()[1]}")
    assert not list(tmp_path.iterdir())


def test_a_loss_that_cannot_be_sent_is_refused(run):
    lock = threading.Lock()

    def loss(outputs, labels):
        with lock:
            return torch.nn.functional.cross_entropy(outputs, labels)

    with pytest.raises(InputError, match="cannot send the model or loss"):
        run(f"{SMALL} engine=flower", loss=loss)
