"""What a simulated Flower node does with a message."""

from collections.abc import Callable

from flwr.app import Context, Error, Message

from fl_dp.errors import cause_of
from fl_dp.federation.records import Answer, Work
from fl_dp.federation.secure_sum import FAILED, answer_masked, uses_secure_sum
from fl_dp.federation.simulated import SimulatedClients


def answer(message: Message, context: Context, load: Callable[[], SimulatedClients]) -> Message:
    """In a simulation a failure goes back with its cause, and ends the run."""
    try:
        clients = load()
        if uses_secure_sum(clients.recipe.plan):
            return answer_masked(message, context, clients)
        work = Work.from_records(message.content)
        result = Answer(ledgers=work.ledgers)
        for client in work.clients:
            result.replies[client] = clients.fit(
                client, work.arrays, work.request, result.ledgers, result.diagnostics
            )
        return Message(result.as_records(), reply_to=message)
    except Exception as error:
        return Message(Error(FAILED, cause_of(error)), reply_to=message)
