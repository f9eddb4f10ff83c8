"""A run that has ended, and whose model, preparation and result belong together."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fl_dp.config.schema import ClientsConfig, Config, DpConfig, flattened, validated
from fl_dp.errors import InputError
from fl_dp.handover.preparation import (
    PREPARATION,
    Preparation,
    model_bytes,
    read_preparation,
    result_digest,
)
from fl_dp.notes import Note, codes
from fl_dp.privacy.choices import Mechanism, mechanism_of, trust_of
from fl_dp.privacy.combinations import samples_by_poisson
from fl_dp.privacy.trust import Trust
from fl_dp.results.folder import CHECKPOINT, PLACES, RESULT
from fl_dp.results.report.reading import read_run


@dataclass(frozen=True)
class EndedRun:
    record: dict[str, Any]
    # The config, under dotted keys.
    settings: dict[str, Any]
    dp: DpConfig
    seeded: bool
    deployed: bool
    model: bytes
    preparation: Preparation | None

    @property
    def notes(self) -> list[Note]:
        return list(self.record["notes"])

    @property
    def mechanism(self) -> Mechanism:
        return mechanism_of(self.dp)

    @property
    def trust(self) -> Trust:
        return trust_of(self.dp)

    @property
    def samples_clients(self) -> bool:
        """Whether its cohorts were Poisson samples."""
        clients = ClientsConfig(sampling=self.settings.get("clients.sampling", "auto"))
        return samples_by_poisson(Config(clients=clients, dp=self.dp))

    @property
    def noised(self) -> bool:
        return self.record["privacy"]["public"]["epsilon"] is not None

    @property
    def prepared_from_data(self) -> bool:
        if self.preparation is None:
            return any(note.kind.in_preparation for note in self.notes)
        return self.preparation.from_data

    @property
    def clients_from_data(self) -> bool:
        """Whether records named the clients. The names of a folder's tables are the user's own."""
        if self.settings.get("data.client"):
            return True
        encoding = (self.preparation.encoding if self.preparation else None) or {}
        return self.settings.get("partition.name") == "natural" and encoding.get("kind") != "table"

    def noted(self, code: str) -> bool:
        return code in codes(self.notes)


def check_is_run(folder: Path) -> None:
    if not any((folder / name).is_file() for name in (RESULT, CHECKPOINT)):
        found = "an export" if (folder / PREPARATION).is_file() else f"no {RESULT}"
        raise InputError(f"{folder} holds {found}. Name the folder of one run.")


def read_ended(folder: Path) -> EndedRun:
    check_is_run(folder)
    run = read_run(folder)
    if not run.record:
        raise InputError(f"The run in {folder} has no final model and ε. {run.error}")
    stored = json.loads((folder / RESULT).read_text("utf-8-sig"))
    model, preparation = model_bytes(folder), read_preparation(folder)
    if preparation is not None:
        if preparation.result_sha256 != result_digest(stored):
            raise InputError(
                f"{folder / RESULT} is not the result that {PREPARATION} was written for, so its ε "
                f"may not be the model's. Rewrite both with `fl-dp resume={folder}`."
            )
        preparation.check_model(model, folder)
    config = run.record["config"]
    dp = validated(DpConfig, config.get("dp", {}), f"{folder / RESULT}: config.dp.")
    seeded = stored.get("seeded_noise") is not False or not dp.secure_rng
    deployed = (folder / PLACES).exists() or "deployed" in codes(run.record["notes"])
    return EndedRun(run.record, flattened(config), dp, seeded, deployed, model, preparation)
