"""Child processes in which Ray and Flower contact nobody, and that leave nothing running."""

import os
import site
import socket
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

_GRACE_SECONDS = 10


@contextmanager
def quiet_environment() -> Iterator[dict[str, str]]:
    """The environment for anything that starts Ray or a SuperLink. Its HOME is a scratch folder."""
    with tempfile.TemporaryDirectory(prefix="fl-dp-", ignore_cleanup_errors=True) as scratch:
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
    try:
        yield process
    finally:
        end_tree(process)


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
    for descendant in descendants:
        with suppress(psutil.NoSuchProcess):
            descendant.kill()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def log_tail(log: Path) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-15:])
