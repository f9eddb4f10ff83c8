"""What every engine does, and the simulated clients that share one copy of the model and data."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from fl_dp.base.config.schema import Config
from fl_dp.base.errors import RunError, cause_of
from fl_dp.data.examples import AnyExamples, Partition
from fl_dp.federation.client import Client, Shortcuts
from fl_dp.federation.protocol import Reply, Request
from fl_dp.federation.recipe import Recipe
from fl_dp.federation.release import Account, client_budget
from fl_dp.federation.strategy import Aggregator
from fl_dp.privacy.diagnostics import Diagnostics
from fl_dp.privacy.ledger.releases import ReleaseLedger
from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.privacy.randomness import seeded_generator
from fl_dp.training.layout import Arrays


@dataclass
class Disks:
    """What each client keeps between requests: the simulation's stand-in for devices' disks."""

    ledgers: dict[int, bytes] = field(default_factory=dict)
    # The algorithm's.
    states: dict[int, bytes] = field(default_factory=dict)

    def of(self, clients: Iterable[int]) -> "Disks":
        wanted = list(clients)
        shelves = (self.ledgers, self.states)
        return Disks(*({c: shelf[c] for c in wanted if c in shelf} for shelf in shelves))

    def update(self, other: "Disks") -> None:
        self.ledgers.update(other.ledgers)
        self.states.update(other.states)


@dataclass(frozen=True)
class SimulatedClients:
    recipe: Recipe
    examples: AnyExamples
    partition: Partition
    # What the user calls each client, where that is not its number.
    ids: tuple[str, ...] = ()
    began_in_0_1: bool = False

    def fit(
        self,
        client: int,
        arrays: Arrays,
        request: Request,
        disks: Disks,
        diagnostics: Diagnostics,
        shortcuts: Shortcuts | None = None,
    ) -> Reply:
        """Build the client, as Flower does for each message, and have it answer."""
        examples, state = self.examples[self.partition[client]], disks.states.get(client, b"")
        recipe = self.recipe.for_client(client)
        with _account(recipe.plan, disks, client) as account:
            device = Client(
                recipe,
                examples,
                client,
                account=account,
                diagnostics=diagnostics,
                state=state,
                shortcuts=shortcuts,
            )
            with self.blaming(client, request.round):
                reply = device.answer(arrays, request.for_client(self.recipe.plan, client))
        if device.state:
            disks.states[client] = device.state
        return reply

    @contextmanager
    def blaming(self, client: int, round_number: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            name = repr(self.ids[client]) if self.ids else client
            raise RunError(
                f"Client {name} failed in round {round_number}: {cause_of(error)}"
            ) from error

    def charge(self, client: int, arrays: Arrays, request: Request, disks: Disks) -> Reply | None:
        """Charge for a release that is made elsewhere, or return the client's refusal."""
        granted, plan = Reply([], 1, {}), self.recipe.plan.for_client(client)
        with _account(plan, disks, client) as account:
            if account is None:
                return None
            examples = len(self.partition[client])
            reply = account.pay_for(lambda: granted, plan, request, arrays, examples)
        return None if reply is granted else reply


def drops_out(config: Config, client: int, round_number: int) -> bool:
    """By a coin that depends on neither the data nor the rest of the cohort."""
    chance = config.clients.dropout
    return (
        chance > 0
        and seeded_generator(config.seed, "dropout", client, round_number).random() < chance
    )


@contextmanager
def _account(plan: PrivacyPlan, disks: Disks, client: int) -> Iterator[Account | None]:
    budget = client_budget(plan)
    if budget is None:
        yield None
        return
    with ReleaseLedger.in_memory(budget, disks.ledgers.get(client)) as ledger:
        yield Account(ledger, remembers=False)
        disks.ledgers[client] = ledger.snapshot()


class Engine(Protocol):
    # Whether distributed trust runs under real secure aggregation.
    masks_shares: bool

    def run_round(self, strategy: Aggregator, present: list[int], disks: Disks) -> Diagnostics:
        """Give `strategy` the replies to its open round, from those of the cohort `present`."""
        ...
