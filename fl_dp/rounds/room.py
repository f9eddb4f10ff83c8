"""Whether there is memory and disk for what correlated noise keeps."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
from rich.filesize import decimal

from fl_dp.core.recipe import Recipe
from fl_dp.errors import InputError
from fl_dp.results.folder import CHECKPOINT

_FLOAT64_BYTES = 8
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def check_room(recipe: Recipe, folder: Path) -> None:
    """Counts the noise alone, so it refuses only what cannot fit."""
    plan = recipe.plan
    vectors = plan.distribution.vectors_kept(plan.rounds) if plan.noise else 0
    if not vectors:
        return
    each = _FLOAT64_BYTES * sum(recipe.network.layout.sizes)
    remedy = "Use" if plan.dp.buffered else "Lower dp.bands, use dp.correlation=blt or"
    # A checkpoint stays until the next is whole.
    places = (("memory", 1, _free_memory()), (f"disk in {folder}", 2, _free_disk(folder)))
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


def _free_memory() -> int:
    process, swap = psutil.Process(), psutil.swap_memory().free
    used, bounds = process.memory_info(), [psutil.virtual_memory().available + swap]
    if sys.platform == "linux":
        bounds += [limit + swap - used.rss for limit in _control_group_limits()]
        if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            bounds.append(limit - used.vms)
    return max(0, int(min(bounds)))


def _control_group_limits() -> Iterator[int]:
    """Those of a container or a Slurm job, which the machine's own figures do not show."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, name = line.split(":", 2)
        # Version 2 of the interface names no controller.
        file = "memory.limit_in_bytes" if controller else "memory.max"
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            with suppress(OSError, ValueError):
                yield int((_GROUPS / controller / level / file).read_text())
