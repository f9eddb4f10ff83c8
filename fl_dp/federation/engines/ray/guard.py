"""Child processes in which Ray and Flower contact nobody, and that leave nothing running."""

import itertools
import os
import re
import site
import socket
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from fl_dp.base.errors import MEMORY_REMEDY
from fl_dp.federation.engines.ray import reaper

# The exit code of a host whose cluster is gone.
CLUSTER_LOST = 75
LOST_RAY = (
    "Ray's cluster has died, or has lost a worker or a machine, most often because it ran out of "
    "memory. Check that it is up, raise flower.cpus to have fewer workers, and resume the run."
)
_SILENT_SECONDS = 30
# Flower passes on an error of Ray's as its class and text.
_RAYS_ERROR = re.compile(r"<class 'ray\.exceptions\.(\w+)'>")
_LOSSES = re.compile(r"Died|Unavailable|Crashed|Lost|Unschedulable|RayActorError|RpcError")

_GRACE_SECONDS = 10
# Ray's sockets lie 85 characters below this folder, and a socket's path may have 103.
_LONGEST_TEMP_FOLDER = 18


def exit_when_lost(has_all_workers: Callable[[], bool]) -> None:
    """End this process once `has_all_workers` denies it, or gives no answer for a while."""
    silent = itertools.count()

    def ask() -> None:
        nonlocal silent
        while True:
            with suppress(Exception):
                if not has_all_workers():
                    os._exit(CLUSTER_LOST)
                silent = itertools.count()
            time.sleep(1)

    def wait() -> None:
        # Ticks and not the clock, which jumps when a machine wakes from sleep.
        while next(silent) < _SILENT_SECONDS:
            time.sleep(1)
        os._exit(CLUSTER_LOST)

    for task in (ask, wait):
        threading.Thread(target=task, daemon=True).start()


def plain_reason(reason: str) -> str:
    """Why a simulated node failed, in one line if the failure is Ray's own."""
    if not (found := _RAYS_ERROR.match(reason)):
        return reason
    if found[1] in ("OutOfMemoryError", "ObjectStoreFullError"):
        return f"Ray ran out of memory ({found[1]}). {MEMORY_REMEDY}"
    return f"{LOST_RAY} Ray says {found[1]}." if _LOSSES.search(found[1]) else reason


@contextmanager
def quiet_environment() -> Iterator[dict[str, str]]:
    """The environment for anything that starts Ray or a SuperLink. Its HOME is a scratch folder."""
    parent = None if len(tempfile.gettempdir()) <= _LONGEST_TEMP_FOLDER else "/tmp"
    with tempfile.TemporaryDirectory("", "fl-dp-", parent, ignore_cleanup_errors=True) as scratch:
        # Without this file Ray asks cloud metadata addresses who hosts it, at every start.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}\n")
        environment = {
            # What would otherwise move with HOME.
            "XDG_CACHE_HOME": str(Path.home() / ".cache"),
            "PYTHONUSERBASE": site.getuserbase(),
            **os.environ,
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),
            "HOME": scratch,
            "FLWR_HOME": str(Path(scratch, ".flwr")),
            "RAY_TMPDIR": scratch,
            "RAY_USAGE_STATS_ENABLED": "0",
            # Despite its name, this keeps a local Ray on loopback on any system.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        }
        environment.pop("RAY_ADDRESS", None)
        # Flower's processes talk to each other over HTTP, which must not go through a proxy.
        direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "localhost"
        environment["no_proxy"] = environment["NO_PROXY"] = f"{direct},127.0.0.1"
        yield environment


@contextmanager
def supervised(
    command: Sequence[str], log: Path, **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """Run `command` in the background, and end it and all its descendants on leaving."""
    with log.open("ab") as output:
        # In its own session, so that Ctrl-C reaches us alone and we end it in order.
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            **options,
        )
    with tethered(process):
        yield process


@contextmanager
def tethered(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """End `process` and its descendants on leaving, and also if we are killed before that."""
    watcher = subprocess.Popen(
        [sys.executable, "-P", reaper.__file__, str(process.pid)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield
    finally:
        try:
            end_tree(process)
        finally:
            watcher.communicate(b"\n")


def end_tree(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is not None:
        return
    # Listed first: some have their own process group, and an orphan cannot be traced.
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_SECONDS)
    process.kill()
    process.wait()
    reaper.kill_all(set(descendants))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def log_tail(log: Path) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-15:])
