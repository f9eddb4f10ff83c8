"""One forward and one backward pass over a stack, which give each member its own gradients.

The forward pass runs under vmap, so the model sees one member's batch and cannot reach another's.
Autograd records it below vmap, on whole stacks.
"""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import disable_saved_tensors_hooks
from torch.func import debug_unwrap, functional_call, vmap
from torch.nn.functional import cross_entropy
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fl_dp.privacy.contributions import Contributions, Use
from fl_dp.privacy.copying.generators import drawing_nothing
from fl_dp.training.convolving import Window
from fl_dp.training.kernels import WatchedViews
from fl_dp.training.network import Network
from fl_dp.training.vmapped.calls import StackedCalls
from fl_dp.training.vmapped.convolutions import convolution
from fl_dp.training.vmapped.dropout import KeyedDropout
from fl_dp.training.vmapped.layers import combined, linear
from fl_dp.training.vmapped.stack import Shortcuts, Stack


class Pass(NamedTuple):
    gradients: list[Contributions]
    # How many values each layer gave each example.
    activations: list[int]
    # For each sequence that the model packed, whether that left any padding in it.
    padded: list[bool]


def stacked_gradients(network: Network, singles: Any, shortcuts: Shortcuts, spare: int = 0) -> Pass:
    """Find the gradients of stacked batches of one example, but for `spare` ones at the end."""
    own = network.fork() if network.is_copied else network
    count = len(tree_leaves(singles)[0])
    weights = [_repeated(weight, count) for weight in own.trainable]
    uses: list[list[Use | Tensor]] = [[] for _ in weights]
    versions, stacks = [weight._version for weight in weights], list[Stack]()
    # A model of stock layers alone never goes back to a tensor that it has reshaped.
    views = WatchedViews() if shortcuts.reorders and network.is_copied else None

    def loss(member: Tensor, weights: list[Tensor], batch: Any) -> Tensor:
        shared = [(weight, each.append) for weight, each in zip(weights, uses, strict=True)]
        stacks.append(Stack(member, shared, shortcuts))
        return _loss(own, weights, batch, stacks[0], views)

    with _under_vmap(network):
        members = torch.arange(count, device=network.device)
        losses = vmap(loss, randomness="different")(members, weights, singles)
    if views:
        views.check()
    if versions != [weight._version for weight in weights]:
        raise ValueError("The model writes to its weights, which the examples share.")
    whole = _gradients(own, losses, weights)
    gradients = _contributions(own.trainable, whole, uses, count - spare)
    packed = stacks[0].packed.values()
    padded = [bool((debug_unwrap(lengths) < len(sizes)).any()) for sizes, lengths in packed]
    return Pass(gradients, stacks[0].values, padded)


def chain_gradients(network: Network, chain: list[nn.Module], singles: Any, spare: int = 0) -> Pass:
    """Do as `stacked_gradients` for a `chain`, which keeps its rows apart without vmap's cost."""
    (activations, targets), count, values = (part[:, 0] for part in singles), len(singles[0]), []
    weights = {id(weight): _repeated(weight, count) for weight in network.trainable}
    uses: dict[int, list[Use | Tensor]] = {key: [] for key in weights}
    with torch.enable_grad():
        for layer in chain:
            if not isinstance(layer, nn.Linear | nn.Conv2d):
                activations = layer(activations)
                continue
            given = activations[:, None], weights[id(layer.weight)], weights.get(id(layer.bias))
            if isinstance(layer, nn.Linear):
                outputs = linear(*given, uses[id(layer.weight)].append)
            else:
                outputs = convolution(*given, Window.of(layer), uses[id(layer.weight)].append, True)
            activations = outputs.squeeze(1)
            values.append(outputs.numel() // count)
        loss = cross_entropy(activations, targets, reduction="sum")
    whole = torch.autograd.grad(loss, list(weights.values()), allow_unused=True)
    gradients = _contributions(network.trainable, whole, list(uses.values()), count - spare)
    return Pass(gradients, values, [])


def client_gradients(
    network: Network,
    weights: list[Tensor],
    batches: Any,
    keys: Tensor,
    masks: Callable[[Tensor], KeyedDropout] | None,
) -> list[Tensor]:
    """Return the gradients of clients that each have their own weights, batch and key.

    `masks` makes a client's dropout from its key. Any other draw raises.
    """
    own = network.fork() if network.is_copied else network
    leaves = [stack.detach().requires_grad_() for stack in weights]

    def loss(key: Tensor, weights: list[Tensor], batch: Any) -> Tensor:
        return _loss(own, weights, batch, Stack(key), masks(key) if masks else None)

    with _under_vmap(network):
        losses = vmap(loss, randomness="error")(keys, leaves, batches)
    pairs = zip(leaves, _gradients(own, losses, leaves), strict=True)
    return [torch.zeros_like(leaf) if found is None else found for leaf, found in pairs]


def _repeated(weight: Tensor, count: int) -> Tensor:
    """Give each member a view of `weight`, so that autograd keeps their gradients apart."""
    return weight.detach().expand(count, *weight.shape).requires_grad_()


def _contributions(
    weights: Sequence[Tensor],
    whole: Sequence[Tensor | None],
    uses: Sequence[list[Use | Tensor]],
    count: int,
) -> list[Contributions]:
    """Join the gradients that autograd gave `whole` with the factors that the layers kept."""

    def first(use: Use | Tensor) -> Use | Tensor:
        return use[:count] if isinstance(use, Tensor) else Use(use.left[:count], use.right[:count])

    with torch.no_grad():
        return [
            combined(weight, [first(use) for use in (*kept, found) if use is not None], count)
            for weight, found, kept in zip(weights, whole, uses, strict=True)
        ]


def _under_vmap(network: Network) -> ExitStack:
    with ExitStack() as entered:
        entered.enter_context(torch.enable_grad())
        entered.enter_context(warnings.catch_warnings())
        # vmap loops over an operation that it cannot stack.
        warnings.filterwarnings("ignore", "There is a performance drop")
        # It would run layers again in the backward pass, which is outside vmap.
        entered.enter_context(disable_saved_tensors_hooks("A stack cannot use checkpoints."))
        if network.is_copied:
            entered.enter_context(drawing_nothing())
        return entered.pop_all()


def _loss(
    own: Network,
    weights: list[Tensor],
    batch: Any,
    stack: Stack,
    beneath: TorchFunctionMode | None,
) -> Tensor:
    """Compute one member's loss. The mode `beneath` gets the calls that the rules make or leave."""
    calls = StackedCalls(stack)
    tensors = {f"model.{n}": weight for n, weight in zip(own.trained_names, weights, strict=True)}
    try:
        with (
            _unflattened(own),
            own.arithmetic(),
            own.current.without_own_draws(),
            beneath or nullcontext(),
            calls,
        ):
            loss: Tensor = functional_call(_WithLoss(own), tensors, (batch,))
    finally:
        if calls.error:
            raise calls.error
    return loss.reshape(())


def _unflattened(own: Network) -> ExitStack:
    """On a GPU, a recurrent layer would lay its weights out for cuDNN, which vmap cannot do."""
    restore = ExitStack()
    for layer in own.module.modules() if own.device.type == "cuda" else ():
        if isinstance(layer, nn.RNNBase):
            vars(layer)["flatten_parameters"] = lambda: None
            restore.callback(vars(layer).pop, "flatten_parameters")
    return restore


def _gradients(own: Network, losses: Tensor, weights: list[Tensor]) -> Sequence[Tensor | None]:
    wanted = [*weights, *own.trainable]
    with torch.enable_grad():
        total = losses.sum()
    # Given a gradient to begin with, torch would take half a second to import SymPy.
    found = torch.autograd.grad(total, wanted, allow_unused=True)
    if any(gradient is not None for gradient in found[len(weights) :]):
        raise ValueError("The model reaches a weight other than through its layer.")
    return found[: len(weights)]


class _WithLoss(nn.Module):
    """Lets `functional_call` reach a model that only the task knows how to call."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.model, self._task = network.module, network.task

    def forward(self, batch: Any) -> Tensor:
        return self._task.loss(self.model, batch)
