"""The tensors that never travel, which a resumed run must have just as they were.

A checkpoint holds them only if they are small. Otherwise it holds their digest, and they are on
disk once: in `frozen.pt` while the run is under way, and then in `model.pt`.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from fl_dp.atomic import replacing
from fl_dp.errors import InputError
from fl_dp.learning.resident import Resident, digest_of
from fl_dp.results import tensor_files
from fl_dp.results.checkpoint import Checkpoint
from fl_dp.results.folder import FROZEN, MODEL

_MOST_BYTES_INLINE = 2**16


def for_checkpoint(values: dict[str, Tensor]) -> dict[str, Tensor] | str:
    small = sum(tensor.nbytes for tensor in values.values()) <= _MOST_BYTES_INLINE
    return values if small else digest_of(*values.values())


def store(values: Mapping[str, Tensor], folder: Path) -> None:
    if not any((folder / name).exists() for name in (FROZEN, MODEL)):
        with replacing(folder / FROZEN) as file:
            tensor_files.save(dict(values), file)


def check_free(folder: Path, digest: str) -> None:
    is_needed = not (folder / MODEL).exists()
    if is_needed and os.path.lexists(folder / FROZEN) and not _holds(folder / FROZEN, digest):
        raise InputError(
            f"{folder / FROZEN} does not hold this model's frozen tensors, and a run writes a file "
            "of that name. Move it away."
        )


def discard(folder: Path, digest: str) -> None:
    if _holds(folder / FROZEN, digest):
        (folder / FROZEN).unlink()


def _holds(path: Path, digest: str) -> bool:
    try:
        return digest_of(*torch.load(path, weights_only=True, mmap=True).values()) == digest
    except Exception:
        return False


def restore(resident: Resident, checkpoint: Checkpoint, folder: Path) -> None:
    """The given model may have been built anew, with other random values in its frozen layers."""
    if not isinstance(checkpoint.frozen, str):
        # In format 1, the model is whole.
        resident.adopt(checkpoint.strategy["model"] | checkpoint.frozen)
        return
    for name in (None, FROZEN, MODEL):
        if name is not None:
            with suppress(Exception):
                resident.adopt(torch.load(folder / name, weights_only=True, mmap=True))
        if digest_of(*resident.values().values()) == checkpoint.frozen:
            return
    raise InputError(
        f"resume: the model's frozen tensors are not those that {folder} was trained with, and "
        f"neither its {FROZEN} nor its {MODEL} has them. Give it the same model."
    )
