"""Tensors that are put back in their own memory, whatever was done to them."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, UntypedStorage, nn


class SavedTensors:
    """`state` is loaded by other means, so what `tensors` share with it keeps its values."""

    def __init__(self, tensors: Sequence[Tensor], state: Sequence[Tensor]) -> None:
        sharers: dict[UntypedStorage, list[Tensor]] = defaultdict(list)
        for tensor in filter(_is_plain, state):
            sharers[tensor.untyped_storage()].append(tensor.data)
        storages = {tensor.untyped_storage() for tensor in filter(_is_plain, tensors)}
        self.views_state = not storages.isdisjoint(sharers)
        self._storages = [
            (storage, storage.clone(), sharers[storage])
            for storage in storages
            if all(tensor.nbytes < storage.nbytes() for tensor in sharers[storage])
        ]
        self._state = [(t, t.requires_grad) for t in state if isinstance(t, Tensor)]
        self._forms = [
            (
                tensor,
                tensor.data if _is_plain(tensor) else tensor.data.clone(),
                tensor.requires_grad,
            )
            for tensor in tensors
        ]

    def restore(self) -> None:
        # A write through `.data` or NumPy shows in no version, so all is copied, changed or not.
        for storage, values, sharers in self._storages:
            kept = [tensor.clone() for tensor in sharers]
            if storage.nbytes() != values.nbytes():
                storage.resize_(values.nbytes())
            storage.copy_(values)
            for tensor, own in zip(sharers, kept, strict=True):
                tensor.copy_(own)
        for tensor, requires_grad in self._state:
            _leave_graph(tensor, requires_grad)
        for tensor, form, requires_grad in self._forms:
            _leave_graph(tensor, requires_grad)
            tensor.data = form if _is_plain(form) else form.clone()


def _leave_graph(tensor: Tensor, requires_grad: bool) -> None:
    if tensor.grad_fn is not None and not tensor._is_view():
        tensor.detach_()
    if tensor.is_leaf:
        tensor.requires_grad_(requires_grad).grad = None


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    return is_dense and type(tensor) in (Tensor, nn.Parameter)
