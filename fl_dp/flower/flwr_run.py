"""`make flwr-run`: `flwr run . --stream` on a SuperLink of its own, inside the guard."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path

from fl_dp.base.errors import RunError
from fl_dp.base.signals import exit_code, stoppable
from fl_dp.federation.engines.ray.guard import (
    free_port,
    log_tail,
    quiet_environment,
    supervised,
    tethered,
)

_START_SECONDS = 120
_STATUS_SECONDS = 30
# With an address of its own, `flwr` never starts a SuperLink, which it would leave running.
_CONNECTION = """\
[superlink]
default = "own"

[superlink.own]
address = "127.0.0.1:{port}"
insecure = true
"""


def flwr_run(arguments: list[str]) -> int:
    """Call `flwr run` with `arguments`. Unlike it, this exits 1 when the run fails."""
    with quiet_environment() as environment:
        port, flower_home = free_port(), Path(environment["FLWR_HOME"])
        flower_home.mkdir()
        (flower_home / "config.toml").write_text(_CONNECTION.format(port=port))
        log = Path(environment["HOME"], "superlink.log")
        superlink = ["flower-superlink", "--insecure", "--simulation", "--host", "127.0.0.1"]
        superlink += ["--port", str(port), "--control-api-address", f"127.0.0.1:{free_port()}"]
        # Flower's default of 2 halves the workers, and leaves none on one core.
        command = ["flwr", "run", ".", "--stream"]
        command += ["--federation-config", "client-resources-num-cpus=1", *arguments]
        with supervised(superlink, log, env=environment) as process:
            wait_for_port(port, process, log)
            submission = subprocess.Popen(command, env=environment)
            with tethered(submission):
                if submission.wait():
                    return submission.returncode
            status = final_status(environment)
            if status != "finished:completed":
                raise RunError(f"The run ended as {status}. The log above has the cause.")
    return 0


def wait_for_port(port: int, process: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.2)
    raise RunError(f"The SuperLink did not start:\n{log_tail(log)}")


def final_status(environment: dict[str, str]) -> str:
    """Wait for the newest run's status, which can be set a moment after its log ends."""
    deadline = time.monotonic() + _STATUS_SECONDS
    while True:
        listing = subprocess.run(
            ["flwr", "list", "--format", "json"], env=environment, capture_output=True, text=True
        )
        runs = json.loads(listing.stdout or "{}").get("runs")
        if not runs:
            raise RunError(f"The SuperLink lists no run: {listing.stdout}{listing.stderr}")
        status = str(runs[0]["status"])
        if status.startswith("finished") or time.monotonic() > deadline:
            return status


if __name__ == "__main__":
    try:
        with stoppable():
            sys.exit(flwr_run(sys.argv[1:]))
    except RunError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt as stop:
        sys.exit(exit_code(stop))
