"""Whether DP-SGD can stack examples of one form, and how many. Made-up examples decide."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map

from fl_dp.data.examples import Examples
from fl_dp.privacy.contributions import Contributions, Dense
from fl_dp.privacy.copying.generators import seeded
from fl_dp.training.buckets import are_close
from fl_dp.training.chain import chain_of
from fl_dp.training.network import Network
from fl_dp.training.vmapped.dropout import KeyedDropout
from fl_dp.training.vmapped.passes import Pass, chain_gradients, stacked_gradients

# A chunk has so many examples at most, and about so many values. More would leave a CPU's cache.
_MOST_EXAMPLES = 1024
_MOST_VALUES = {"cpu": 2**24, "cuda": 2**28}
# How far two ways to one gradient may differ.
_ROUNDING = 1e-4


@dataclass(frozen=True)
class Stacking:
    """How examples of one form are stacked."""

    # Whether the model takes the quick forms of `Stack`.
    quick: bool
    # How many examples a stack may hold.
    most: int

    def gradients(self, network: Network, singles: Any) -> list[Contributions]:
        return _pass(network, singles, self.quick).gradients


def stacking_of(network: Network, single: Any) -> Stacking | None:
    """Find how to stack batches with the form of `single`, if at all.

    In bfloat16, the size of a stack would change each member's rounding by too much.
    """
    form, known = None if network.mixed else form_of(single), network.fast_paths.vmap
    if form is not None and form not in known:
        known[form] = _find_stacking(network, single)
    return known.get(form)


def form_of(single: Any) -> tuple[Any, ...] | None:
    """Return what batches must share to be stacked, or None if this one cannot be."""
    leaves, structure = tree_flatten(single)
    if not leaves or not all(isinstance(leaf, Tensor) for leaf in leaves):
        return None
    return structure, *((leaf.shape, leaf.dtype) for leaf in leaves)


def stacked(singles: Sequence[Any]) -> Any:
    return tree_map(lambda *leaves: torch.stack(leaves), *singles)


def room(network: Network) -> int:
    """Return how many values a chunk may hold. Each adds to the whole sum, however large."""
    return max(_MOST_VALUES[network.device.type], 2 * sum(network.layout.sizes))


def most_examples(network: Network, values_each: int) -> int:
    return max(1, min(_MOST_EXAMPLES, room(network) // max(1, values_each)))


def _pass(network: Network, singles: Any, quick: bool) -> Pass:
    is_pair = type(singles) is list and list(map(type, singles)) == [Tensor, Tensor]
    with network.containing_faults():
        if is_pair and (chain := chain_of(network, Examples(*(part[0] for part in singles)))):
            return chain_gradients(network, chain, singles)
        return stacked_gradients(network, singles, quick=quick)


def _find_stacking(network: Network, single: Any) -> Stacking | None:
    def tried(padding: int | None, quick: bool, dropout: bool = True) -> Pass | None:
        dropping = nullcontext() if dropout else KeyedDropout(None)
        with suppress(Exception), seeded(0, network.device), dropping:
            made_up = tree_map(partial(_made_up, padding=padding), single)
            return _pass(network, stacked([made_up] * 2), quick)
        return None

    def stacking(found: Pass, quick: bool) -> Stacking:
        formed = [each.values[0].numel() for each in found.gradients if isinstance(each, Dense)]
        # A layer's outputs are held, and about as much again for what follows it.
        values = sum(formed) + 2 * found.activations
        # malloc maps a tensor of over 32 MB anew each time, which takes longer than its product.
        return Stacking(quick, most_examples(network, max(values, 3 * max(formed, default=0))))

    may_pack = any(isinstance(layer, nn.RNNBase) for layer in network.module.modules())
    paddings = (None, 0, 1) if may_pack else (None,)
    for padding in paddings:
        found = tried(padding, True)
        # Padding that stays in a packed sequence must make no difference to the model.
        if found and found.padded and all(found.padded):
            if not _agree(*(tried(padding, quick, dropout=False) for quick in (True, False))):
                break
            return stacking(found, True)
        if found and not found.padded:
            return stacking(found, True)
    exact = next(filter(None, (tried(padding, False) for padding in paddings)), None)
    return stacking(exact, False) if exact else None


def _made_up(like: Tensor, padding: int | None) -> Tensor:
    """Return ones or, with a `padding`, a sequence that ends after one step."""
    made = torch.ones_like(like)
    if padding is not None and like.dim() > 1:
        made[:, :1], made[:, 1:] = 1 - padding, padding
    return made


def _agree(one: Pass | None, other: Pass | None) -> bool:
    def totals(found: Pass) -> list[Tensor]:
        return [each.weighted_sum(torch.ones_like(each.norms(2)), 2) for each in found.gradients]

    return bool(one and other and are_close(totals(one), totals(other), _ROUNDING))
