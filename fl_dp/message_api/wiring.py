"""Mistakes by which a handler could never train, found before anything is charged.

The server hears of a refusal, so these checks read the app's code and run none of it. Even
`client_fn` sees data, and which client it builds, or whether it fails, may tell of that.
"""

import inspect
from collections.abc import Callable
from typing import Any

from flwr.app import MessageType

from fl_dp.errors import InputError
from fl_dp.flower.unstable import Client, MessageTypeLegacy, NumPyClient, client_fn_of


def check_trains(kind: str) -> None:
    if kind.partition(".")[0] == MessageType.TRAIN:
        return
    remedy = "Evaluate on the server, with evaluate_fn, and set fraction_evaluate=0."
    if kind == MessageTypeLegacy.GET_PARAMETERS:
        # Even the shapes of a client's own weights, or a failure to build them, may tell of data.
        remedy = "Give the strategy initial_parameters."
    raise InputError(
        f"PrivacyMod refuses the message type {kind!r}, whose reply would carry no noise. {remedy}"
    )


def check_handler(handler: Callable[..., Any], kind: str, older_server: bool) -> bool:
    """Whether `handler` is that of a `client_fn`. It must be able to take a message of `kind`."""
    if (client_fn := client_fn_of(handler)) is None:
        if older_server:
            raise InputError(
                "The server has a strategy of flwr.server.strategy, whose messages a train handler "
                "cannot read. Use fl_dp.PrivateStrategy, or ClientApp(client_fn=...)."
            )
        if not _takes(handler, 2):
            raise InputError("The train handler must take two arguments: message and context.")
        return False
    if kind != MessageType.TRAIN:
        raise InputError(f"An app with a client_fn has no handler for {kind!r}. Send 'train'.")
    if (classes := _named_clients(client_fn)) and not any(map(_can_fit, classes)):
        raise InputError(
            f"client_fn builds a {classes[0].__name__}, whose fit is missing or cannot be called. "
            "A NumPyClient needs fit(self, parameters, config), and a Client fit(self, ins)."
        )
    return True


def _named_clients(client_fn: Callable[..., Any]) -> list[type]:
    """The user's classes of client that its code names. None, if it defines a `fit` itself."""
    try:
        named = inspect.getclosurevars(client_fn)
    except (TypeError, ValueError):
        return []
    if any(
        "fit" in inner.co_names for inner in client_fn.__code__.co_consts if inspect.iscode(inner)
    ):
        return []
    bases = (Client, NumPyClient)
    classes = filter(inspect.isclass, [*named.nonlocals.values(), *named.globals.values()])
    return [found for found in classes if issubclass(found, bases) and found not in bases]


def _can_fit(client: type) -> bool:
    base, arguments = (NumPyClient, 3) if issubclass(client, NumPyClient) else (Client, 2)
    fit = inspect.getattr_static(client, "fit")
    return fit is not base.fit and _takes(fit, arguments)


def _takes(function: Callable[..., Any], arguments: int) -> bool:
    """Any other callable than a plain function has the benefit of the doubt."""
    try:
        if inspect.isfunction(function):
            inspect.signature(function, follow_wrapped=False).bind(*range(arguments))
    except TypeError:
        return False
    return True
