"""Whether there is memory and disk for what correlated noise keeps."""

import shutil
from pathlib import Path

from rich.filesize import decimal

from fl_dp.core.recipe import Recipe
from fl_dp.errors import InputError
from fl_dp.machine import free_memory
from fl_dp.results.folder import CHECKPOINT

_FLOAT64_BYTES = 8


def check_room(recipe: Recipe, folder: Path) -> None:
    """Counts the noise alone, so it refuses only what cannot fit."""
    plan = recipe.plan
    vectors = plan.distribution.vectors_kept(plan.rounds) if plan.noise else 0
    if not vectors:
        return
    each = _FLOAT64_BYTES * sum(recipe.network.layout.sizes)
    remedy = "Use" if plan.dp.buffered else "Lower dp.bands, use dp.correlation=blt or"
    # A checkpoint stays until the next is whole.
    places = (("memory", 1, free_memory()), (f"disk in {folder}", 2, _free_disk(folder)))
    for place, copies, free in places:
        if (needed := copies * vectors * each) > free:
            raise InputError(
                f"{plan.dp.correlated_by} needs {decimal(needed)} of {place} for {vectors:,} "
                f"vectors of past noise, and {decimal(free)} is free. {remedy} a smaller model, or "
                "make room."
            )


def _free_disk(folder: Path) -> int:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    checkpoint = folder / CHECKPOINT
    replaced = checkpoint.stat().st_size if checkpoint.exists() else 0
    return shutil.disk_usage(existing).free + replaced
