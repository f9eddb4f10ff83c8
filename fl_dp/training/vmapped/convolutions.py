"""Convolutions that give each member of a stack its own gradient, as those of layers.py do."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fl_dp.privacy.contributions import Use
from fl_dp.privacy.products import has_onednn
from fl_dp.training.convolving import Window, abreast, bears_channels_last, in_plain_order
from fl_dp.training.vmapped.layers import (
    Gradients,
    Keep,
    by_position,
    formed,
    grams_are_cheaper,
    is_shared,
)

_aten = torch.ops.aten
_VALUES_IN_CACHE = 2**20


def convolution(
    images: Tensor, kernels: Tensor, bias: Tensor | None, window: Window, keep: Keep, reorders: bool
) -> Tensor:
    """Apply shared `kernels`. If it `reorders`, the outputs are in channels-last order."""
    flat = images.flatten(0, 1)
    if reorders and bears_channels_last(flat, kernels[0], window):
        flat = flat.to(memory_format=torch.channels_last)
    return _Convolution.apply(flat, kernels, bias, window, keep).unflatten(0, images.shape[:2])


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, images: Tensor, kernels: Tensor, bias: Any, window: Window, keep: Keep
    ) -> Tensor:
        kernel, is_usual = kernels[0], bears_channels_last(images, kernels[0], window)
        if not is_usual:
            images, kernel = in_plain_order(images), in_plain_order(kernel)
        context.save_for_backward(images, kernel)
        context.options = window, keep, len(kernels), is_usual
        if bias is None or is_shared(bias):
            return torch.convolution(images, kernel, bias if bias is None else bias[0], *window)
        outputs = torch.convolution(images, kernel, None, *window)
        shape = len(bias), 1, -1, *[1] * len(window.stride)
        outputs.unflatten(0, (len(bias), -1)).add_(bias.reshape(shape))
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Gradients:
        (images, kernel), (window, keep, members, is_usual) = context.saved_tensors, context.options
        of_outputs = gradients[0] if is_usual else in_plain_order(gradients[0])
        for_images, for_kernels, for_bias = context.needs_input_grad[:3]
        found: list[Tensor | None] = [None] * 5
        if for_images:
            arguments = of_outputs, images, kernel, None, *window, (True, False, False)
            found[0] = _aten.convolution_backward(*arguments)[0]
        if for_kernels:
            found[1] = kernel_gradients(images, of_outputs, members, kernel, window, keep)
        if for_bias:
            found[2] = by_position(of_outputs, members).sum(dim=1)
        return tuple(found)


def kernel_gradients(
    images: Tensor,
    gradients: Tensor,
    members: int,
    kernel: Tensor,
    window: Window,
    keep: Keep = None,
) -> Tensor | None:
    """Return each member's gradient of `kernel`, or `keep` its factors if those are cheaper.

    `images` and the `gradients` of the outputs hold the members' batches end to end.
    """
    if window.groups > 1:
        return _in_groups(images, gradients, members, kernel, window)
    seen, left = (gradients, images) if window.transposed else (images, gradients)
    sizes, places = kernel.shape[2:], left.shape[2:]
    if keep and grams_are_cheaper(len(left) // members * places.numel(), kernel):
        patches = _windows(seen, sizes, places, window).reshape(members, -1, kernel[0].numel())
        return keep(Use(by_position(left, members), patches))
    overlap = any(size > stride for size, stride in zip(sizes, window.stride, strict=True))
    if overlap and has_onednn(images):
        return _in_groups(images, gradients, members, kernel, window)

    def of_some(seen: Tensor, left: Tensor) -> Tensor:
        # With channels last, which is quicker to copy.
        windows = _windows(seen.flatten(0, 1), sizes, places, window).movedim(1 + len(sizes), -1)
        patches = windows.reshape(len(seen), -1, kernel[0].numel())
        return formed(Use(by_position(left.flatten(0, 1), len(left)), patches), len(kernel))

    stacks = [each.unflatten(0, (members, -1)) for each in (seen, left)]
    found = _in_cache(of_some, stacks, stacks[1][0, :, 0].numel() * kernel[0].numel())
    return found.unflatten(2, (*sizes, -1)).movedim(-1, 2)


def _in_cache(of_some: Callable[..., Tensor], stacks: list[Tensor], values_each: int) -> Tensor:
    """Take a few members at a time, so that what is copied for them is read from the cache."""
    # An even number suits the threads. At a power of two, all pixels would share their cache sets.
    most = max(4, _VALUES_IN_CACHE // values_each) // 4 * 4 + 2
    if not stacks[0].is_cpu or len(stacks[0]) <= most:
        return of_some(*stacks)
    return torch.cat(
        [of_some(*some) for some in zip(*(s.split(most) for s in stacks), strict=True)]
    )


def _windows(images: Tensor, sizes: Sequence[int], places: Sequence[int], window: Window) -> Tensor:
    """View what the kernel sees, by image, place, channel and place in the kernel."""
    pixels = images.movedim(1, -1)
    if any(window.padding):
        sides = [side for side in reversed(window.padding) for _ in range(2)]
        pixels = functional.pad(pixels, (0, 0, *sides))
    for axis, (stride, gap) in enumerate(zip(window.stride, window.dilation, strict=True)):
        windows = pixels.unfold(1 + axis, gap * (sizes[axis] - 1) + 1, stride)
        pixels = windows[..., ::gap].narrow(1 + axis, 0, places[axis])
    return pixels


def _in_groups(
    images: Tensor, gradients: Tensor, members: int, kernel: Tensor, window: Window
) -> Tensor:
    """Make each member's groups those of one wide convolution, which copies no patches."""
    stacks = [each.unflatten(0, (members, -1)) for each in (gradients, images)]
    values = sum(stack[0].numel() for stack in stacks)
    # With channels last torch copies the result once more, and otherwise the operands.
    is_last = (
        values > kernel.numel()
        and not all(stack.is_contiguous() for stack in stacks)
        and bears_channels_last(images, kernel, window)
    )
    order = torch.channels_last if is_last else torch.contiguous_format

    def of_some(*some: Tensor) -> Tensor:
        count = len(some[0])
        wide = (
            abreast(s) if is_last else in_plain_order(s.transpose(0, 1).flatten(1, 2)) for s in some
        )
        shape = count * len(kernel), *kernel.shape[1:]
        like = torch.empty(shape, dtype=kernel.dtype, device=kernel.device, memory_format=order)
        options = window._replace(groups=count * window.groups)
        found = _aten.convolution_backward(*wide, like, None, *options, (False, True, False))[1]
        return found.unflatten(0, (count, -1))

    return _in_cache(of_some, stacks, values) if is_last else of_some(*stacks)
