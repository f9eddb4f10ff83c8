"""Whether DP-SGD can stack examples of one form, and how many. Made-up examples decide."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import debug_unwrap
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

from fl_dp.data.examples import Examples
from fl_dp.privacy.contributions import Contributions, Dense, Factors
from fl_dp.privacy.products import suits_onednn
from fl_dp.training.chain import chain_of
from fl_dp.training.network import Network
from fl_dp.training.trials import are_close, on_trial
from fl_dp.training.vmapped.dropout import KeyedDropout
from fl_dp.training.vmapped.passes import Pass, chain_gradients, stacked_gradients
from fl_dp.training.vmapped.stack import Disagreement, Shortcuts, generator_states

# A chunk has so many examples at most, and about so many values.
_MOST_EXAMPLES = 1024
_MOST_VALUES = {"cpu": 2**26, "cuda": 2**28}
# How far a stack may be from the loop on trial. Rounding that flips one ReLU can give 1e-3.
_AS_LOOP = 1e-2


@dataclass(frozen=True)
class Stacking:
    """How examples of one form are stacked."""

    shortcuts: Shortcuts
    # How many examples a stack may hold.
    most: int
    # Large stacks are filled to a multiple of this. oneDNN and cuDNN plan anew for each size.
    unit: int = 1

    def size_for(self, count: int) -> int:
        return min(self.most, count + -count % _unit_near(count, self.unit))

    def gradients(self, network: Network, singles: Any) -> list[Contributions]:
        count = len(tree_leaves(singles)[0])
        if (spare := self.size_for(count) - count) > 0:
            # Copies of the last example fill the stack. They raise only if it does.
            places = torch.arange(count + spare).clamp_(max=count - 1)
            with suppress(Disagreement):
                return self._gradients(network, tree_map(lambda t: t[places], singles), spare)
        return self._gradients(network, singles, 0)

    def _gradients(self, network: Network, singles: Any, spare: int) -> list[Contributions]:
        with network.containing_faults():
            if chain := _chain_for(network, singles):
                return chain_gradients(network, chain, singles, spare).gradients
            return stacked_gradients(network, singles, self.shortcuts, spare).gradients


def _unit_near(count: int, unit: int) -> int:
    """Return the step between the sizes of stacks near `count`: an eighth of it at most."""
    return min(1 << max(0, count.bit_length() - 4), unit)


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
    # torch would choose the order in memory by those of all of them.
    return tree_map(lambda *leaves: torch.stack(leaves).contiguous(), *singles)


def room(network: Network) -> int:
    """Return how many values a chunk may hold. Each adds to the whole sum, however large."""
    return max(_MOST_VALUES[network.device.type], 2 * sum(network.layout.sizes))


def most_examples(network: Network, values_each: int) -> int:
    return max(1, min(_MOST_EXAMPLES, room(network) // max(1, values_each)))


def _chain_for(network: Network, singles: Any) -> list[nn.Module] | None:
    is_pair = type(singles) is list and list(map(type, singles)) == [Tensor, Tensor]
    if not is_pair or singles[0].shape[1:2] != (1,):
        return None
    return chain_of(network, Examples(*(part[0] for part in singles)))


# The trial


class _Mode(NamedTuple):
    training: bool
    drops: bool = True

    def entered(self, network: Network) -> AbstractContextManager[Any]:
        network.set_mode(training=self.training)
        return nullcontext() if self.drops else KeyedDropout(None)


_TRAINING, _WITHOUT_DROPOUT, _EVALUATION = _Mode(True), _Mode(True, drops=False), _Mode(False)


def _find_stacking(network: Network, single: Any) -> Stacking | None:
    # Of the example, only its form may count, and not even its strides.
    single = tree_map(
        lambda leaf: torch.ones(leaf.shape, dtype=leaf.dtype, device=leaf.device), single
    )
    ones = stacked([single])
    with suppress(Exception), network.containing_faults():
        if chain := _chain_for(network, ones):
            found = chain_gradients(network, chain, ones)
            return _sized(network, Shortcuts(), found, sum(found.activations))
    # The first kind of made-up example that the model takes decides.
    for padding in (0, 1, None):
        with suppress(Exception), network.containing_faults(), on_trial(network) as tried:
            is_recurrent = any(isinstance(layer, nn.RNNBase) for layer in tried.module.modules())
            made_up = tree_map(partial(_made_up, padding=padding, pads_floats=is_recurrent), single)
            return _tried(tried, made_up)
    return None


def _tried(network: Network, single: Any) -> Stacking | None:
    """Return the quickest stacking that does as the loop does. Raise if the loop itself does."""
    mode, wanted = _TRAINING, _undrawn_gradients(network, single, _TRAINING)
    # Two passes that draw cannot be compared, so try without dropout, and then in eval mode.
    for other in (_WITHOUT_DROPOUT, _EVALUATION):
        if wanted is None:
            with suppress(Exception):
                mode, wanted = other, _undrawn_gradients(network, single, other)

    def stack(shortcuts: Shortcuts, mode: _Mode) -> Pass:
        with mode.entered(network):
            return stacked_gradients(network, stacked([single] * 2), shortcuts)

    reorders = any(weight.dim() == 4 for weight in network.trainable)
    candidates = Shortcuts(reorders, True), Shortcuts(reorders, False), Shortcuts(False, False)
    for shortcuts in dict.fromkeys(candidates):
        with suppress(Exception):
            with _Sizes() as sizes:
                found = stack(shortcuts, _TRAINING)
            if wanted is not None:
                compared = found if mode == _TRAINING else stack(shortcuts, mode)
                first = Factors(np.eye(2)[0])
                given = [each.weighted_sum(first, 2) for each in compared.gradients]
                if not are_close(given, wanted, _AS_LOOP):
                    continue
            # Padding stays in packed sequences only where the model has shown that it ignores it.
            is_shown = wanted is not None and mode.training and found.padded and all(found.padded)
            shortcuts = shortcuts._replace(pads=shortcuts.pads and bool(is_shown))
            return _sized(network, shortcuts, found, sizes.held, sizes.largest)
    return None


def _undrawn_gradients(network: Network, single: Any, mode: _Mode) -> list[Tensor] | None:
    """Return the loop's gradients, unless they follow from a draw or show nothing."""
    before = generator_states(network.device)
    with mode.entered(network):
        own = network.fork()
        found = own.gradients(own.loss(tree_map(Tensor.clone, single)))
    norm = torch.stack([gradient.norm() for gradient in found]).norm()
    return found if generator_states(network.device) == before and 0 < norm < torch.inf else None


def _made_up(like: Tensor, padding: int | None, pads_floats: bool) -> Tensor:
    """Return ones or random floats. With a `padding`, a sequence ends after its first step."""
    made = torch.ones_like(like)
    if padding is None or like.dim() < 2:
        return made
    if like.is_floating_point():
        made.copy_(torch.rand(like.shape))
        made[:, 1:] *= not pads_floats
    else:
        made[:, :1], made[:, 1:] = 1 - padding, padding
    return made


def _sized(
    network: Network, shortcuts: Shortcuts, found: Pass, others: int, largest_other: int = 0
) -> Stacking:
    formed = [each.values[0].numel() for each in found.gradients if isinstance(each, Dense)]
    values = sum(formed) + sum(found.activations) + others + 2 * largest_other
    largest = max([largest_other, *formed, *found.activations])
    # malloc maps a tensor of over 64 MB anew each time, which takes longer than its product.
    most = most_examples(network, max(values, 5 * largest))
    weights = list(network.module.parameters())
    # A convolution takes longer to plan than a product.
    unit = 16 if any(w.dim() > 2 for w in weights) else 8 if any(map(suits_onednn, weights)) else 1
    return Stacking(shortcuts, most - most % _unit_near(most, unit), unit)


class _Sizes(TorchFunctionMode):
    """Estimates the values that one member takes in the calls that have no rule."""

    held = largest = 0

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        found = function(*args, **kwargs or {})
        if isinstance(found, Tensor) and (whole := debug_unwrap(found)) is not found:
            size = found.numel()
            if function is scaled_dot_product_attention:
                # Its scores, their softmax, the mask of its dropout, and what that leaves.
                size += 4 * args[0].shape[:-1].numel() * args[1].shape[-2]
            self.held += size if whole.requires_grad and not whole._is_view() else 0
            self.largest = max(self.largest, size)
        return found
