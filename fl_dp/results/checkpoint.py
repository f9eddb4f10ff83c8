"""`checkpoint.pt`: all that a run needs to go on after its last whole round."""

import hashlib
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fl_dp.atomic import replacing
from fl_dp.errors import InputError
from fl_dp.results.folder import CHECKPOINT, Row

CHECKPOINT_FORMAT = 1


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]
    fingerprint: str
    strategy: dict[str, Any]
    ledgers: dict[int, bytes]
    rows: list[Row]
    warnings: list[str]
    # Whether the next round may have begun, so that the server may have seen its releases.
    next_round_begun: bool

    def save(self, folder: Path) -> None:
        contents = io.BytesIO()
        torch.save(vars(self), contents)
        # torch.load does not notice a changed byte, and one could lower the ε.
        sealed = {
            "format": CHECKPOINT_FORMAT,
            "sha256": hashlib.sha256(contents.getbuffer()).hexdigest(),
            "contents": torch.frombuffer(contents.getbuffer(), dtype=torch.uint8),
        }
        whole = io.BytesIO()
        torch.save(sealed, whole)
        with replacing(folder / CHECKPOINT, secret=True) as file:
            file.write(whole.getbuffer())

    @classmethod
    def load(cls, folder: Path) -> "Checkpoint":
        path = folder / CHECKPOINT
        damaged = InputError(f"resume: {path} is damaged. Restore it, or start a new run.")
        try:
            stored = path.read_bytes()
        except OSError as error:
            raise InputError(
                f"resume: cannot read {path}: {error.strerror}. Name the folder of a run."
            ) from error
        try:
            sealed = torch.load(io.BytesIO(stored), weights_only=True)
            version = int(sealed["format"])
        except Exception as error:
            raise damaged from error
        if version != CHECKPOINT_FORMAT:
            raise InputError(f"resume: {path} has the unknown format {version}. Upgrade fl-dp.")
        packed = sealed.get("contents")
        contents = packed.numpy().tobytes() if isinstance(packed, torch.Tensor) else b""
        if hashlib.sha256(contents).hexdigest() != sealed.get("sha256"):
            raise damaged
        return cls(**torch.load(io.BytesIO(contents), weights_only=True))
