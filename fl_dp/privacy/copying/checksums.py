"""Checksums of all the values of tensors and arrays, by which a write to them shows."""

import pickle

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from xxhash import xxh3_128

from fl_dp.privacy.copying.pickling import for_reading


def digest_of(*tensors: Tensor) -> str:
    """Return a checksum of the bytes of `tensors`."""
    checksum = xxh3_128()
    for tensor in tensors:
        values = for_reading(tensor).cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
        # A single value, or none, counts as contiguous at any stride.
        values = values.as_strided(values.shape, (1,))
        checksum.update(values.view(torch.uint8).numpy().data)
    return checksum.hexdigest()


def digest_of_part(part: object) -> str:
    """Return a checksum of a template's pickle, or of one of its arrays, of whatever kind."""
    if isinstance(part, np.ndarray):
        values = np.asarray(part).ravel("K")
        is_viewable = values.itemsize and not values.dtype.hasobject
        return xxh3_128(values.view(np.uint8).data if is_viewable else part.tobytes()).hexdigest()
    if isinstance(part, bytes | list | tuple | dict | set | frozenset):
        return xxh3_128(pickle.dumps(part)).hexdigest()
    if not isinstance(part, Tensor) or part.is_meta or is_lazy(part):
        return repr(part)
    if part.is_nested:
        return digest_of(*part.unbind())
    return digest_of(part.dequantize() if part.is_quantized else part.to_dense())
