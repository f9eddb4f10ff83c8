"""Memory that processes share. It has no name, so nothing of it outlasts them."""

import io
import mmap
import os
import pickle
import tempfile
from typing import Any

import numpy as np
import torch

_ALIGNMENT = 64


def nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("fl-dp")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Mailbox:
    """Holds one value. The arrays that `get` gives are views, which last until the next `put`."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._memory = np.empty(0, np.uint8)

    def put(self, value: Any) -> None:
        head, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        _Pickler(head, protocol=5, buffer_callback=buffers.append).dump(value)
        parts = [head.getbuffer(), *(buffer.raw() for buffer in buffers)]
        index = np.array([len(parts), *map(len, parts)], np.int64)
        places = _places(index)
        if places[-1].stop > os.fstat(self.descriptor).st_size:
            os.ftruncate(self.descriptor, places[-1].stop + mmap.PAGESIZE)
        memory = self._mapped()
        memory[: index.nbytes] = index.view(np.uint8)
        for place, part in zip(places, parts, strict=True):
            memory[place] = np.frombuffer(part, np.uint8)

    def get(self) -> Any:
        memory = self._mapped()
        (count,) = memory[:8].view(np.int64)
        index = memory[: 8 * (count + 1)].view(np.int64)
        head, *buffers = (memory[place].data for place in _places(index))
        return pickle.loads(head, buffers=buffers)

    def _mapped(self) -> Any:
        if (size := os.fstat(self.descriptor).st_size) > len(self._memory):
            self._memory = np.frombuffer(mmap.mmap(self.descriptor, size), np.uint8)
        return self._memory


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # Pickle leaves an array's values where they are, and would copy a tensor's twice.
        if type(value) is torch.Tensor:
            return torch.from_numpy, (value.numpy(),)
        return NotImplemented


def _places(index: Any) -> list[slice]:
    places, end = [], index.nbytes
    for length in index[1:].tolist():
        start = -(-end // _ALIGNMENT) * _ALIGNMENT
        end = start + length
        places.append(slice(start, end))
    return places
