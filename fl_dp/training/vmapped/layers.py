"""Layers that give each member of a stack its own gradient, from one backward pass.

Every tensor here has the members along its first dimension. A weight that they share is repeated
along it without a copy, so a layer multiplies by it once for all of them. Its backward pass then
gives the weight a gradient for each member, or hands that gradient's two factors to `keep`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fl_dp.privacy import products
from fl_dp.privacy.contributions import Contributions, Dense, SequenceGhost, Use, product

Keep = Callable[[Use], None] | None
Gradients = tuple[Tensor | None, ...]

_aten = torch.ops.aten
# How many standard deviations a mean may lie from 0, before it is subtracted first.
_MOST_OFFSET = 3


def is_shared(weight: Tensor) -> bool:
    return len(weight) == 1 or weight.stride(0) == 0


def credited(use: Use, keep: Keep, rows: int) -> Tensor | None:
    """Return what autograd should get for a matrix of so many `rows`: nothing if `use` is kept."""
    return keep(use) if keep else formed(use, rows)


def formed(use: Use, rows: int) -> Tensor:
    left, right = use
    if left.is_floating_point():
        # The product is quicker with its longer side last.
        return left.mT @ right if right.shape[2] >= left.shape[2] else (right.mT @ left).mT
    total = right.new_zeros(len(right), rows, right.shape[2])
    return total.scatter_add_(1, left[:, :, None].expand_as(right), right)


def combined(weight: Tensor, uses: Sequence[Use | Tensor], members: int) -> Contributions:
    """Add up a weight's uses, as factors where those are cheaper. Their shapes alone decide."""
    whole = [use for use in uses if isinstance(use, Tensor)]
    factored = _joined([Use(*map(Tensor.detach, use)) for use in uses if isinstance(use, Use)])
    if factored and not whole:
        positions = sum(use.right.shape[1] for use in factored)
        looks_up = not all(use.left.is_floating_point() for use in factored)
        if positions == 1 and not looks_up:
            return product(*factored[0])
        if grams_are_cheaper(positions, weight, looks_up=looks_up):
            return SequenceGhost(factored, len(weight))
    whole += [formed(use, len(weight)).view(members, *weight.shape) for use in factored]
    return Dense(sum(whole[1:], whole[0]) if whole else weight.new_zeros(members, *weight.shape))


def grams_are_cheaper(positions: int, weight: Tensor, *, looks_up: bool = False) -> bool:
    """Compare the values that Gram matrices take in float64 with those of a formed gradient."""
    columns = weight.numel() // len(weight)
    return 2 * positions * (columns + (positions if looks_up else len(weight))) < weight.numel()


def _joined(uses: list[Use]) -> list[Use]:
    """Put all lookups end to end, and all products, since each pair of uses has a cross term."""
    kinds = ([use for use in uses if use.left.is_floating_point() == kind] for kind in (0, 1))
    return [
        Use(*(torch.cat(side, dim=1) for side in zip(*alike, strict=True)))
        if alike[1:]
        else alike[0]
        for alike in kinds
        if alike
    ]


# Linear layers


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, keep: Keep) -> Tensor:
    """Apply a shared `weight`."""
    rows = inputs.reshape(len(inputs), -1, inputs.shape[-1])
    return _Linear.apply(rows, weight, bias, keep).view(*inputs.shape[:-1], weight.shape[1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Any, keep: Keep) -> Tensor:
        context.save_for_backward(rows, weight)
        context.keep = keep
        if bias is None or is_shared(bias):
            return products.linear(rows.flatten(0, 1), weight[0], bias if bias is None else bias[0])
        outputs = products.linear(rows.flatten(0, 1), weight[0])
        outputs.unflatten(0, rows.shape[:2]).add_(bias[:, None])
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Gradients:
        rows, weight = context.saved_tensors
        for_rows, for_weight, for_bias, _ = context.needs_input_grad
        left = gradients[0].unflatten(0, rows.shape[:2])
        return (
            products.linear(gradients[0], weight[0].T).view(rows.shape) if for_rows else None,
            credited(Use(left, rows), context.keep, left.shape[2]) if for_weight else None,
            _summed(left) if for_bias else None,
            None,
        )


# Normalisations. vmap's own rules take several more passes, and give up channels-last order.


def group_norm(inputs: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> Tensor:
    """Apply a shared `weight` and `bias`."""
    flat = inputs.flatten(0, 1)
    if flat.dim() != 4 or not flat.is_cpu or not flat.movedim(1, -1).is_contiguous():
        flat = flat.contiguous()
    return _GroupNorm.apply(flat, weight, bias, groups, eps).unflatten(0, inputs.shape[:2])


class _GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, images: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float
    ) -> Tensor:
        sizes = context.sizes = len(images), images.shape[1], images.shape[2:].numel(), groups

        def normalised(values: Tensor) -> tuple[Tensor, ...]:
            return torch.native_group_norm(values, weight[0], bias[0], *sizes, eps)

        outputs, means, scales = normalised(images)
        # The kernel subtracts the squared mean, and so loses a faint image's digits.
        if (faint := (means * scales).abs_() > _MOST_OFFSET).any():
            centres = means.where(faint, 0).repeat_interleave(sizes[1] // groups, dim=1)
            images = images - centres.view(*centres.shape, *[1] * (images.dim() - 2))
            outputs, means, scales = normalised(images)
        context.save_for_backward(images, weight, means[..., None], scales[..., None])
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Gradients:
        """The sums that give the weights' gradients also give that of the images."""
        (images, weight, means, scales), (count, channels, area, groups) = (
            context.saved_tensors,
            context.sizes,
        )
        of_images = gradients[0] * images
        shifts, moments = (
            by_position(each, count).sum(dim=1).view(count, groups, -1)
            for each in (gradients[0], of_images)
        )
        of_weight = moments.addcmul_(means, shifts, value=-1).mul_(scales)
        if context.needs_input_grad[0]:
            factors, values = weight[0].view(groups, -1) * scales, area * channels // groups
            slopes, offsets = (
                (each * factors).sum(2, keepdim=True) / -values for each in (of_weight, shifts)
            )
            offsets.addcmul_(slopes.mul_(scales), means, value=-1)
            terms = torch.stack(torch.broadcast_tensors(factors, slopes, offsets))
            factors, slopes, offsets = terms.view(3, count, channels, *[1] * (images.dim() - 2))
            torch.addcmul(offsets, images, slopes, out=of_images).addcmul_(gradients[0], factors)
        sums = (_summed(each.view(len(weight), -1, channels)) for each in (of_weight, shifts))
        return of_images if context.needs_input_grad[0] else None, *sums, None, None


def layer_norm(inputs: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Apply a shared `weight` and `bias`."""
    return _LayerNorm.apply(inputs, weight, bias, eps)


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        outputs, *moments = torch.native_layer_norm(
            inputs, weight.shape[1:], weight[0], bias[0], eps
        )
        context.save_for_backward(inputs, weight, *moments)
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Gradients:
        (inputs, weight, means, scales), of_inputs = context.saved_tensors, None
        if context.needs_input_grad[0]:
            arguments = gradients[0], inputs, weight.shape[1:], means, scales, weight[0], None
            of_inputs = _aten.native_layer_norm_backward(*arguments, (True, False, False))[0]
        both = (inputs - means).mul_(scales).mul_(gradients[0]), gradients[0]
        return of_inputs, *(_summed(t.reshape(len(t), -1, *weight.shape[1:])) for t in both), None


def _summed(terms: Tensor) -> Tensor:
    return terms[:, 0] if terms.shape[1] == 1 else terms.sum(dim=1)


def by_position(images: Tensor, members: int) -> Tensor:
    return images.movedim(1, -1).reshape(members, -1, images.shape[1])


# Embeddings


def embedding(tokens: Tensor, table: Tensor, padding: int | None, keep: Keep) -> Tensor:
    """Look tokens up in a table, shared or not. One out of range raises, and reads no other's."""
    padding = None if padding is None else range(table.shape[1])[padding]
    return _Embedding.apply(tokens, table, padding, keep)


def lookup_use(tokens: Tensor, gradients: Tensor, padding: int | None) -> Use:
    tokens = tokens.reshape(len(tokens), -1).long()
    rows = gradients.reshape(len(tokens), -1, gradients.shape[-1])
    return Use(
        tokens, rows if padding is None else rows.masked_fill(tokens[..., None] == padding, 0)
    )


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tokens: Tensor, table: Tensor, padding: Any, keep: Keep) -> Tensor:
        context.save_for_backward(tokens)
        members, rows = table.shape[:2]
        context.options = rows, padding, keep
        if is_shared(table):
            return functional.embedding(tokens, table[0]).detach()
        functional.embedding(tokens, table[0, :, :1])
        starts = rows * torch.arange(members, device=tokens.device)
        places = tokens + starts.view(-1, *[1] * (tokens.dim() - 1))
        return functional.embedding(places, table.flatten(0, 1)).detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Gradients:
        (tokens,), (rows, padding, keep) = context.saved_tensors, context.options
        return None, credited(lookup_use(tokens, gradients[0], padding), keep, rows), None, None
