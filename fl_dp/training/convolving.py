"""Which convolutions may run in channels-last order, which is much quicker on a CPU.

At unusual shapes, oneDNN's kernels for that order crash, or read memory that holds other examples.
So only the shapes of common networks take it, and all others get the plain order.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

# A strided 1×1 kernel writes past its buffer unless its channels fill whole registers.
_REGISTER = 16


class Window(NamedTuple):
    """The arguments of `torch.convolution`, each with a number for every axis of the images."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool = False
    output_padding: Sequence[int] = (0,)
    groups: int = 1

    @classmethod
    def of(cls, layer: Any) -> "Window":
        """Return those of a layer that is not transposed. Padding by name counts as none."""
        padding = [0] * len(layer.stride) if isinstance(layer.padding, str) else layer.padding
        return cls(layer.stride, padding, layer.dilation, groups=layer.groups)


def bears_channels_last(images: Tensor, kernel: Tensor, window: Window) -> bool:
    if images.dim() != 4 or window.transposed or len(set(window.stride)) > 1:
        return False
    stride, (channels, *sizes) = window.stride[0], kernel.shape[1:]
    if stride > 1 and max(sizes) == 1 and channels % _REGISTER:
        return False
    reaches = (gap * (size - 1) for gap, size in zip(window.dilation, sizes, strict=True))
    # No window is mostly padding, and there are two along each axis.
    return all(
        side > 1 and pad <= (reach + 1) // 2 and side + 2 * pad > reach + stride
        for side, pad, reach in zip(images.shape[2:], window.padding, reaches, strict=True)
    )


def in_plain_order(tensor: Tensor) -> Tensor:
    """With one channel, `contiguous` alone would leave strides that torch takes for the other."""
    return tensor.contiguous().view(-1).view(tensor.shape)


def abreast(images: Tensor) -> Tensor:
    """Turn all members' batches into one batch with all their channels, in channels-last order."""
    return images.permute(1, 3, 4, 0, 2).contiguous().flatten(3).permute(0, 3, 1, 2)
