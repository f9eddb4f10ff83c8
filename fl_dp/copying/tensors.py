"""How a tensor is copied. Views of one storage stay views of one storage."""

import copy
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

_NATIVE: Any = torch._C


def is_plain(tensor: Tensor) -> bool:
    """Whether its storage, type, shape and strides say all about its values."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return False
    is_odd = tensor.is_nested or tensor.is_meta or tensor.is_quantized
    return not (is_odd or tensor.is_conj() or tensor.is_neg())


def bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def cloned_storage(memory: Tensor) -> UntypedStorage:
    return memory.clone().untyped_storage()


def lazy_storage(memory: Tensor) -> UntypedStorage:
    """It shares the memory until either side is written to, by any means."""
    return torch._lazy_clone(memory).untyped_storage()


def lendable(memory: Tensor) -> Tensor:
    """What `lazy_storage` can take: not a mapped file, for one."""
    try:
        lazy_storage(memory)
    except RuntimeError:
        return memory.clone()
    return memory


def for_reading(tensor: Tensor) -> Tensor:
    """For NumPy or oneDNN, whose reads count as writes and would copy shared memory.

    It does not keep the memory alive, so use it at once and drop it.
    """
    if not (is_plain(tensor) and _NATIVE._is_cow_tensor(tensor)):
        return tensor.detach()
    place = _NATIVE._data_address(tensor), tensor.device, tensor.untyped_storage().nbytes()
    return on_storage(tensor.detach(), _NATIVE._construct_storage_from_data_pointer(*place))


def on_storage(like: Tensor, storage: UntypedStorage) -> Tensor:
    values = torch.empty(0, dtype=like.dtype, device=like.device)
    return _as(like, values.set_(storage, like.storage_offset(), like.shape, like.stride()))


def alias(tensor: Tensor) -> Tensor:
    """With the same memory and version, and with attributes and hooks of its own."""
    return _as(tensor, tensor.detach())


def compact(tensor: Tensor) -> Tensor:
    return _as(tensor, tensor.detach().clone())


def deep_copy(tensor: Tensor) -> Tensor:
    if not tensor.is_leaf or tensor.is_nested:
        return tensor.detach().clone()
    return copy.deepcopy(tensor)


def scripted_copy(module: Any) -> Any:
    with torch.no_grad():
        made = copy.deepcopy(module)
    for weight, original in zip(made.parameters(), module.parameters(), strict=True):
        weight.requires_grad_(original.requires_grad)
    return made


def scripted_attributes(module: Any) -> list[Any]:
    layers = (each for each in module.modules() if hasattr(each, "_concrete_type"))
    return [
        getattr(each, n) for each in layers for n in sorted(each._concrete_type.get_attributes())
    ]


def _as(like: Tensor, values: Tensor) -> Tensor:
    if type(like) is nn.Parameter:
        return Tensor._make_subclass(nn.Parameter, values, like.requires_grad)
    return values.requires_grad_() if like.requires_grad and like.is_leaf else values
