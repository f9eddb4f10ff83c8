"""The cores, the memory and the GPU that this process may use."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def cores() -> int:
    """Count usable cores, within a container's limit, OMP_NUM_THREADS and a sweep's share."""
    from joblib import cpu_count

    return min(torch.get_num_threads(), int(cpu_count()))


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def strict_float32(device: torch.device) -> Iterator[None]:
    """Turn off TF32, whose rounding clipping does not allow for, and use repeatable kernels."""
    with ExitStack() as restore:
        backends: tuple[Any, ...] = torch.backends.cuda, torch.backends.mkldnn
        products = [backend.matmul for backend in backends]
        shortcuts = [each.fp32_precision for each in products]
        if not {"ieee", "none"}.issuperset(shortcuts):
            # torch has two interfaces to this setting, and refuses to let them disagree.
            for each, shortcut in zip(products, shortcuts, strict=True):
                restore.callback(setattr, each, "fp32_precision", shortcut)
            before = "medium" if "bf16" in shortcuts else "high"
            restore.callback(torch.set_float32_matmul_precision, before)
            torch.set_float32_matmul_precision("highest")
        if device.type == "cuda":
            restore.enter_context(_strict_cudnn())
        yield


@contextmanager
def _strict_cudnn() -> Iterator[None]:
    """Set the flags by hand: `cudnn.flags` raises once the newer interface has been used."""
    cudnn: Any = torch.backends.cudnn
    layers = cudnn.conv, cudnn.rnn
    before, precisions = (cudnn.benchmark, cudnn.deterministic), [k.fp32_precision for k in layers]

    def choose(flags: tuple[bool, bool], chosen: list[str]) -> None:
        cudnn.benchmark, cudnn.deterministic = flags
        cudnn.allow_tf32 = chosen[0] == "tf32"
        for kind, precision in zip(layers, chosen, strict=True):
            kind.fp32_precision = precision

    choose((False, True), ["ieee", "ieee"])
    try:
        yield
    finally:
        choose(before, precisions)


def device_name(device: torch.device) -> str:
    return f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type


def free_memory() -> int:
    process, swap = psutil.Process(), psutil.swap_memory().free
    used, bounds = process.memory_info(), [psutil.virtual_memory().available + swap]
    if sys.platform == "linux":
        bounds += [limit + swap - used.rss for limit in _control_group_limits()]
        if (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            bounds.append(limit - used.vms)
    return max(0, int(min(bounds)))


def _control_group_limits() -> Iterator[int]:
    """Yield the memory limits of a container or a Slurm job, which psutil does not show."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, name = line.split(":", 2)
        # Version 2 of the interface names no controller.
        file = "memory.limit_in_bytes" if controller else "memory.max"
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            with suppress(OSError, ValueError):
                yield int((_GROUPS / controller / level / file).read_text())
