"""One round of one client: read the files, train, apply the mechanism, charge, and write."""

import io
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict, replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_dp.algorithms.buffers import weights_first
from fl_dp.atomic import replacing
from fl_dp.config.schema import BudgetConfig, Config, TrainConfig, validated
from fl_dp.core.account import client_budget
from fl_dp.core.protocol import Request
from fl_dp.core.standby import contained, release_or
from fl_dp.errors import InputError, RunError, cause_of
from fl_dp.learning import training
from fl_dp.learning.layout import Arrays, arrays_of
from fl_dp.learning.network import Network
from fl_dp.ledger.files import key_file
from fl_dp.ledger.releases import Charge, ReleaseLedger
from fl_dp.privacy.choices import mechanism_of
from fl_dp.privacy.mechanism import privatise
from fl_dp.privacy.planning import make_plan
from fl_dp.service.files import ClientFiles, ModelFactory
from fl_dp.service.manifest import Runtime, known_keys, manifest_settings, stated_block

_TRAINING = asdict(TrainConfig(epochs=10, batch_size=32, lr=0.001, optimizer="adam"))


def train_client_model(
    genesis_model_ipfs_hash: str,
    account_address: str,
    effective_network: str = "local",
    initial_model_ipfs_hash: str | None = None,
    model_base_dir: str | Path = "",
    gi: int | None = None,
    runtime: Runtime | None = None,
    *,
    allow_pickle: bool = False,
    model_factory: ModelFactory | None = None,
    train: Mapping[str, Any] | None = None,
    budget: Mapping[str, Any] | None = None,
    device: str = "cpu",
) -> str:
    """Run round `gi` on the files under `model_base_dir`, and return the file to submit.

    The hashes and the network are labels: nothing is fetched. `train` and `budget` take the keys
    of those config sections, and `budget` also `delta`. With a budget, the release is charged to
    a durable ledger before it is written, a repeated round gives the same bytes for free, and
    a release that does not fit raises `BudgetExhausted`.

    The manifest must have a `dp` block, even to turn DP off.
    """
    config = _config(runtime, train, budget, device)
    if isinstance(gi, bool) or not isinstance(gi, Integral) or gi < 0:
        raise InputError(f"gi={gi!r} is not valid. Give the number of the round, such as gi=1.")
    if not isinstance(allow_pickle, bool):
        raise InputError(f"allow_pickle={allow_pickle!r} is not valid. Use True or False.")
    files = ClientFiles(Path(model_base_dir), account_address, allow_pickle)
    if budget is None and (files.ledger.exists() or key_file(files.ledger).exists()):
        raise InputError(
            f"budget is missing, so this release would bypass the ledger {files.ledger}. Pass it."
        )
    model, source, weights = files.model(model_factory, gi - 1 if initial_model_ipfs_hash else None)
    if any(tensor.dtype == torch.float64 for tensor in weights.values()):
        config = replace(config, precision="float64")
    network = Network(model, config)
    start = _starting_arrays(network, weights, source)
    flat_start = network.layout.flatten(start)
    examples = files.examples()
    plan = make_plan(config, network.layout.sizes, [len(examples)])
    raw = files.result(f"lm_{gi}.pth")
    raw.parent.mkdir(parents=True, exist_ok=True)

    def serialised(values: Tensor) -> bytes:
        # Integer and frozen tensors keep their starting values.
        state = network.layout.state_dict(network.layout.with_values(start, values))
        stored = io.BytesIO()
        torch.save({name: state[name].to(weights.get(name, state[name])) for name in state}, stored)
        return stored.getvalue()

    def train_and_keep() -> Tensor:
        trained = training.train(network, start, examples, config.train, np.random.default_rng())
        with (
            contained(f"{raw} was not written.") if plan.private else nullcontext(),
            replacing(raw) as file,
        ):
            file.write(serialised(trained))
        return trained.cpu()

    def noised(trained: Tensor) -> bytes:
        stream = plan.stream("noise", 0, gi)
        trained = weights_first(plan, network.layout, flat_start, trained.to(flat_start))
        return serialised(privatise(plan, flat_start, trained, stream).weights)

    def release() -> bytes:
        return release_or(noised(flat_start), lambda: noised(train_and_keep()))

    if not plan.private:
        try:
            train_and_keep()
        except Exception as error:
            raise RunError(f"Training failed: {cause_of(error)}") from error
        return _unprotected(raw, "The manifest turns DP off")
    caps = client_budget(plan)
    if caps is None:
        released = release()
    else:
        request = Request(int(gi), f"{effective_network}/{genesis_model_ipfs_hash}")
        epoch = plan.ledger_epoch(int(gi))
        charge = Charge(request.digest(plan.digest, start), plan.ledger_loss(0), plan.unit, epoch)
        with ReleaseLedger.open(files.ledger, caps) as ledger:
            released = ledger.release(charge, release)
    private = files.result(f"lm_{gi}_{config.dp.mechanism}.pth")
    with replacing(private, secret=not plan.noise) as file:
        file.write(released)
    return str(private) if plan.noise else _unprotected(private, "The manifest sets zero noise")


def _unprotected(path: Path, reason: str) -> str:
    print(f"Warning: {reason}, so {path} has no protection. It can reveal the data.", flush=True)
    return str(path)


def _config(runtime: Runtime | None, train: Any, budget: Any, device: Any) -> Config:
    settings = _TRAINING | dict(known_keys({} if train is None else train, _TRAINING, "train"))
    if device not in ("cpu", "cuda"):
        raise InputError(f"device={device!r} is not valid. Use cpu or cuda.")
    dp = manifest_settings(stated_block(runtime))
    values = {"dp": asdict(dp), "train": settings, "device": device}
    if budget is not None:
        caps = dict(known_keys(budget, [*asdict(BudgetConfig()), "delta"], "budget"))
        if caps.get("max_epsilon") is None and caps.get("max_releases") is None:
            raise InputError("budget has no cap. Set max_epsilon or max_releases in it.")
        if not mechanism_of(dp).private:
            raise InputError("budget cannot be kept with DP off. Enable dp in the manifest.")
        values["dp"]["delta"] = caps.pop("delta", values["dp"]["delta"])
        values["budget"] = caps
    return validated(Config, values)


def _starting_arrays(network: Network, weights: Mapping[str, Tensor], source: Path) -> Arrays:
    try:
        network.module.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(
            f"{source} does not fit the model. Pass a model_factory that builds its model. "
            + " ".join(str(error).split())
        ) from error
    if not network.vector().isfinite().all():
        raise InputError(f"{source} holds NaN or infinity. Start from a finite model.")
    return arrays_of(network.module)
