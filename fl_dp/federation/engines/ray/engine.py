"""`engine=flower`: the clients run on Flower's Ray simulation.

The simulation lives in a child process, because Ray must start with another HOME. The strategy
stays here, beside the user's callback, and reaches the child's grid through a pipe.
"""

import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlsplit

import cloudpickle
from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from fl_dp.base.errors import MEMORY_REMEDY, InputError, RunError, cause_of, warn
from fl_dp.federation.engines.base import ClientStates, Results, SimulatedClients
from fl_dp.federation.engines.ray.guard import (
    CLUSTER_LOST,
    LOST_RAY,
    log_tail,
    plain_reason,
    quiet_environment,
    supervised,
)
from fl_dp.federation.engines.ray.node import Answer, Work, diagnostics_in, states_in, states_record
from fl_dp.federation.flower_api import TaskIdentity
from fl_dp.federation.protocol import ClientResult
from fl_dp.federation.round import Round
from fl_dp.federation.secure_sum import (
    ABSENT,
    DECLINES,
    check_secure_sum,
    secure_round,
    uses_secure_sum,
)
from fl_dp.privacy.clipping import Diagnostics
from fl_dp.privacy.plan import PrivacyPlan

# A message holds about this much of replies, and a node has two in flight at most.
_MESSAGE_BYTES = 2**24
_POLL_SECONDS = 0.01
_REGISTRATION_SECONDS = 60
# Measured by benchmarks/secure_sum.py. Flower shares its keys in pure Python, all with all.
_SECURE_SECONDS_PER_CUBED_CLIENT = 0.001
_LONG_SECONDS = 600

_CONNECT_SECONDS = 10
_EXIT_SECONDS = 5
_DEFAULT_GPU_SHARE = 0.25


def check_grid_run(plan: PrivacyPlan) -> None:
    """Before training, refuse what Flower cannot run, and warn of what it will be slow at."""
    check_secure_sum(plan)
    cohort = plan.sampler.per_round
    seconds = _SECURE_SECONDS_PER_CUBED_CLIENT * cohort**3 * plan.rounds
    if uses_secure_sum(plan) and seconds > _LONG_SECONDS:
        warn(
            f"Flower's SecAgg+ may take {seconds / 3600:,.1f} hours for this run: its cost grows "
            f"with the cube of clients.per_round={cohort}. Lower that to about 10, or use "
            "engine=inprocess, which simulates the secure sum and gives the same model and ε."
        )


@dataclass
class GridEngine:
    grid: Grid
    masks_shares: bool = True

    def results(
        self,
        current: Round,
        present: list[int],
        client_states: ClientStates,
        diagnostics: Diagnostics,
    ) -> Results:
        ask = self._masked_round if uses_secure_sum(current.plan) else self._plain_round
        return ask(current, present, client_states, diagnostics)

    def _masked_round(
        self,
        current: Round,
        present: list[int],
        client_states: ClientStates,
        diagnostics: Diagnostics,
    ) -> Results:
        """Each client has a node. Absent ones agree on keys and then drop out, as real ones do."""
        plan = current.plan
        # Retired clients count as absent, so that the rest are asked as on any other engine.
        seats = max(len(current.cohort), plan.min_replies) if present else 0
        nodes = self._nodes(at_least=plan.sampler.per_round)[:seats]
        clients_by_node = dict(zip(nodes, present, strict=False))
        configs: dict[int, dict[str, Any]] = {node: current.request.as_config() for node in nodes}
        for node, client in clients_by_node.items():
            configs[node] |= {"client": client, **states_record(client_states.of([client]))}
        results, replies = secure_round(self.grid, current, configs, clients_by_node)
        for reply in replies:
            if reply.has_error() and reply.error.code not in (ABSENT, DECLINES):
                raise RunError(plain_reason(reply.error.reason or ""))
            if reply.has_content() and "client_states" in reply.content:
                client_states.update(states_in(reply.content.config_records["client_states"]))
                diagnostics.merge(diagnostics_in(reply.content))
        yield from results

    def _plain_round(
        self,
        current: Round,
        present: list[int],
        client_states: ClientStates,
        diagnostics: Diagnostics,
    ) -> Results:
        def taken(message_id: str) -> Results:
            answer = self._answer_to(message_id)
            yield from map(ClientResult._make, sorted(answer.replies.items()))
            client_states.update(answer.client_states)
            diagnostics.merge(answer.diagnostics)

        nodes = self._nodes(at_least=1)
        most = max(1, _MESSAGE_BYTES // sum(array.nbytes for array in current.spec.unchanged))
        waves = math.ceil(len(present) / (most * len(nodes))) or 1
        size = math.ceil(len(present) / (waves * len(nodes))) or 1
        in_flight: deque[str] = deque()
        for turn, start in enumerate(range(0, len(present), size)):
            if len(in_flight) == 2 * len(nodes):
                yield from taken(in_flight.popleft())
            work = Work(
                present[start : start + size], current.spec.model, current.request, client_states
            )
            message = Message(work.as_records(), nodes[turn % len(nodes)], MessageType.TRAIN)
            (message_id,) = self.grid.push_messages([message])
            in_flight.append(message_id)
        # In the order sent, whatever the order of arrival, so that the sum is reproducible.
        for message_id in in_flight:
            yield from taken(message_id)

    def _answer_to(self, message_id: str) -> Answer:
        while not (replies := list(self.grid.pull_messages([message_id]))):
            time.sleep(_POLL_SECONDS)
        if replies[0].has_error():
            raise RunError(plain_reason(replies[0].error.reason or ""))
        return Answer.from_records(replies[0].content)

    def _nodes(self, at_least: int) -> list[int]:
        deadline = time.monotonic() + _REGISTRATION_SECONDS
        while len(nodes := sorted(self.grid.get_node_ids())) < at_least:
            if time.monotonic() > deadline:
                raise RunError(
                    f"Flower has {len(nodes)} nodes, and this run needs {at_least}. Under "
                    f"flwr run, add --federation-config num-supernodes={at_least}."
                )
            time.sleep(10 * _POLL_SECONDS)
        return nodes


def grid_engine(grid: Grid, clients: SimulatedClients) -> AbstractContextManager[GridEngine]:
    """The engine for a simulation that `flwr run` has started."""
    check_grid_run(clients.recipe.plan)
    return nullcontext(GridEngine(grid))


def flower_engine(clients: SimulatedClients) -> AbstractContextManager[GridEngine]:
    """Make the engine, refusing what can be refused without Ray. Ray starts when it is entered."""
    plan, flower = clients.recipe.plan, clients.recipe.config.flower
    check_grid_run(plan)
    if flower.address is not None:
        _check_address(flower.address)
    try:
        # The data is left out: it is large, and always pickles.
        cloudpickle.dumps(clients.recipe)
    except Exception as error:
        raise InputError(
            f"engine=flower cannot send the model or loss to its workers: {cause_of(error)}. "
            "Use engine=inprocess."
        ) from error
    on_gpu = clients.recipe.network.device.type == "cuda"
    gpus = flower.gpus or (_DEFAULT_GPU_SHARE if on_gpu else 0)
    most_asked = plan.sampler.population if plan.queries else plan.sampler.per_round
    settings = {
        "address": flower.address,
        # Secure aggregation needs a node for each client of a round. Otherwise, one a worker.
        "nodes": most_asked if uses_secure_sum(plan) else None,
        # A share must divide one GPU, or Flower would wait for a worker that straddles two.
        "resources": {"num_cpus": flower.cpus, "num_gpus": gpus and 1 / math.floor(1 / gpus)},
    }
    return _hosted(settings, clients)


def _check_address(address: str) -> None:
    """Refuse an address at which nothing listens, which Ray would retry for many minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if parts.netloc != address or not parts.hostname or not parts.port:
            raise ValueError
    except ValueError:
        raise InputError(
            f"flower.address={address} is not valid. Give HOST:PORT, as `ray start --head` "
            "prints it."
        ) from None
    try:
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"flower.address={address} cannot be reached: {error}. Start the cluster with "
            "`ray start --head`, or leave the address out to use this machine alone."
        ) from error


@contextmanager
def _hosted(settings: dict[str, Any], clients: SimulatedClients) -> Iterator[GridEngine]:
    pipe, childs_end = Pipe()
    with quiet_environment() as environment, pipe:
        # Ray's workers inherit this, and so find a model that lives in the current directory.
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        if settings["address"]:
            # Something listens there, so more tries would only delay the news that it is not Ray.
            environment.setdefault("RAY_NUM_REDIS_GET_RETRIES", "2")
        log, descriptor = Path(environment["HOME"], "flower.log"), childs_end.fileno()
        command = [sys.executable, "-P", "-m", "fl_dp.federation.engines.ray.host", str(descriptor)]
        with supervised(command, log, env=environment, pass_fds=[descriptor]) as process:
            childs_end.close()
            host = _Host(pipe, process, log)
            identity = host.ask((settings, cloudpickle.dumps(clients)))
            # Flower stamps each new message with these.
            TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = identity
            yield GridEngine(cast(Grid, host))


class _Host:
    """The child process. A method that is not defined here is called on its grid."""

    def __init__(self, pipe: Connection, process: subprocess.Popen[bytes], log: Path) -> None:
        self._pipe, self._process, self._log = pipe, process, log

    def ask(self, question: Any) -> Any:
        try:
            self._pipe.send(question)
            answer = self._pipe.recv()
        except (EOFError, OSError) as error:
            raise RunError(self._why_it_ended()) from error
        if isinstance(answer, InputError | RunError):
            raise answer
        return answer

    def _why_it_ended(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        tail = log_tail(self._log)
        if self._process.returncode == -signal.SIGKILL:
            return (
                "Flower's simulation was killed, most often because it ran out of memory. "
                f"{MEMORY_REMEDY}"
            )
        if self._process.returncode == CLUSTER_LOST:
            return LOST_RAY
        return f"Flower's simulation ended early:\n{tail}"

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return lambda *arguments, **keywords: self.ask((method, arguments, keywords))
