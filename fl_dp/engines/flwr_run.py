"""`make flwr-run`: `flwr run . --stream` on a SuperLink of its own, inside the guard."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path

from fl_dp.engines.guard import free_port, log_tail, quiet_environment, supervised
from fl_dp.errors import RunError

_START_SECONDS = 120


def flwr_run(arguments: list[str]) -> int:
    """`arguments` go to `flwr run`. Unlike it, this exits 1 when the run fails."""
    with quiet_environment() as environment:
        port, control_port = free_port(), free_port()
        environment["FLWR_LOCAL_SUPERLINK_HTTP_API_PORT"] = str(port)
        environment["FLWR_LOCAL_CONTROL_API_PORT"] = str(control_port)
        log = Path(environment["HOME"], "superlink.log")
        # `flwr run` would start one itself, but detached, and leave it running.
        superlink = ["flower-superlink", "--insecure", "--simulation", "--host", "127.0.0.1"]
        superlink += ["--port", str(port), "--control-api-address", f"127.0.0.1:{control_port}"]
        with supervised(superlink, log, env=environment) as process:
            wait_for_port(port, process, log)
            submitted = subprocess.run(
                ["flwr", "run", ".", "--stream", *arguments], env=environment
            )
            if submitted.returncode:
                return submitted.returncode
            return 0 if final_status(environment) == "finished:completed" else 1


def wait_for_port(port: int, process: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.2)
    raise RunError(f"The SuperLink did not start:\n{log_tail(log)}")


def final_status(environment: dict[str, str]) -> str:
    listing = subprocess.run(
        ["flwr", "list", "--format", "json"], env=environment, capture_output=True, check=True
    )
    return str(json.loads(listing.stdout)["runs"][0]["status"])


if __name__ == "__main__":
    sys.exit(flwr_run(sys.argv[1:]))
