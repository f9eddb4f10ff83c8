"""Where a client's files lie, and how they are read."""

import math
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fl_dp.data.datasets import stacked
from fl_dp.data.examples import Examples
from fl_dp.data.limits import check_archive
from fl_dp.errors import InputError, cause_of
from fl_dp.learning.models import mlp

ModelFactory = Callable[[], nn.Module]

_SAVE_WEIGHTS = "Save it with torch.save(model.state_dict(), PATH)."
_SAVE_GENESIS = f"{_SAVE_WEIGHTS} Pass a model_factory that builds the model."
_SAVE_PAIRS = "Save a list of (input, label) tensors, as with torch.save(list(dataset), PATH)."


@dataclass(frozen=True)
class ClientFiles:
    base: Path
    address: str
    allow_pickle: bool

    def __post_init__(self) -> None:
        address = self.address
        is_name = isinstance(address, str) and address.isprintable() and "\\" not in address
        folders = (self.base / "dataset/clients", self.base / "models/clients")
        if not is_name or any((f / address).resolve().parent != f.resolve() for f in folders):
            raise InputError(
                f"account_address={address!r} does not name a folder inside {folders[0]} and "
                f"{folders[1]}. Give the folder's own name, not a path or a link."
            )
        # Another spelling of the same folder would have a ledger of its own.
        if any((folder / address).resolve().name != address for folder in folders):
            raise InputError(f"account_address={address!r} is a path or a link. Give a plain name.")

    @property
    def ledger(self) -> Path:
        """Apart from the models, so that clearing or shipping those leaves it alone."""
        return self.base / "ledgers" / f"{self.address}.ledger"

    def result(self, name: str) -> Path:
        return self.base / "models/clients" / self.address / name

    def examples(self) -> Examples:
        path = self.base / "dataset/clients" / self.address / "data.pt"
        return stacked(_load(path, self.allow_pickle, _SAVE_PAIRS), str(path))

    def model(
        self, factory: ModelFactory | None, global_round: int | None
    ) -> tuple[nn.Module, Path, Mapping[str, Tensor]]:
        """The model, the file of its starting weights, and those weights."""
        path = self.base / "models/genesis_model.pth"
        genesis = _load(path, self.allow_pickle, _SAVE_GENESIS)
        pickled = isinstance(genesis, nn.Module)
        weights = _state_dict(genesis.state_dict() if pickled else genesis, path)
        model = factory() if factory else genesis if pickled else _mlp_like(weights)
        if global_round is not None:
            path = self.base / f"models/gm_{global_round}.pt"
            weights = _state_dict(_load(path, False, _SAVE_WEIGHTS), path)
        return model, path, weights


def _load(path: Path, allow_pickle: bool, remedy: str) -> Any:
    try:
        # torch's older format is no archive, and torch names any damage itself.
        with suppress(zipfile.BadZipFile):
            check_archive(path)
        with path.open("rb") as file:
            try:
                return torch.load(file, map_location="cpu", weights_only=not allow_pickle)
            except Exception as error:
                raise InputError(f"{path} {_unreadable(error, allow_pickle, remedy)}") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Put the file there.") from error


def _unreadable(error: Exception, allow_pickle: bool, remedy: str) -> str:
    if allow_pickle:
        return f"cannot be unpickled: {cause_of(error)}. Restore it, or make its class importable."
    return f"is damaged, or holds pickled objects, which can run code as they load. {remedy}"


def _state_dict(loaded: Any, path: Path) -> Mapping[str, Tensor]:
    tensors = list(loaded.values()) if isinstance(loaded, Mapping) else []
    if not tensors or not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise InputError(f"{path} is not a state dict. {_SAVE_WEIGHTS}")
    return dict(loaded)


def _mlp_like(weights: Mapping[str, Tensor]) -> nn.Module:
    """Sized by the public weights. Counting the client's labels would reveal them."""
    shapes = [tensor.shape for tensor in weights.values()]
    with torch.random.fork_rng(devices=[]):
        return mlp(shapes[0][1:], math.prod(shapes[-1][:1]))
