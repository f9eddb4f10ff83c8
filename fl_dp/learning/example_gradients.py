"""Each example's own gradient, by the fastest way that the model allows."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn.functional import cross_entropy, linear

from fl_dp.data.examples import Examples
from fl_dp.learning.chain import as_images, as_kernels, as_matrix, channels_last, patches, through
from fl_dp.learning.network import Network
from fl_dp.privacy.contributions import Contributions, Dense, product


def chain_gradients(layers: list[nn.Module], batch: Examples) -> list[Contributions]:
    """From one ordinary backward pass, which gives each layer's inputs and output gradients."""
    weighted: list[nn.Linear | nn.Conv2d] = []
    inputs, outputs = [], []
    activations = batch.inputs
    for layer in layers:
        if not isinstance(layer, nn.Linear | nn.Conv2d):
            activations = through([layer], activations)
            continue
        if isinstance(layer, nn.Linear):
            seen, activations = activations, layer(activations)
        elif weighted:
            seen, activations = (
                patches(layer, activations.detach()),
                channels_last(layer(activations)),
            )
        else:
            # Nothing flows back past the first layer, so its patches can serve both passes.
            seen = patches(layer, activations)
            activations = as_images(
                layer, linear(seen, as_matrix(layer), layer.bias), activations.shape
            )
        weighted.append(layer)
        inputs.append(seen.detach())
        outputs.append(activations)
    loss = cross_entropy(activations, batch.targets, reduction="sum")
    gradients: list[Contributions] = []
    for layer, seen, slopes in zip(
        weighted, inputs, torch.autograd.grad(loss, outputs), strict=True
    ):
        if isinstance(layer, nn.Conv2d):
            slopes = slopes.flatten(2)
            gradients.append(Dense(as_kernels(layer, slopes @ seen)))
            slopes = slopes.sum(dim=2)
        else:
            gradients.append(product(slopes[:, None], seen[:, None]))
        if layer.bias is not None:
            gradients.append(Dense(slopes))
    return gradients


def batch_loss(network: Network) -> Callable[[list[Tensor], Tensor, Tensor], Tensor]:
    """The loss as a pure function of the trainable weights, a batch's inputs and its targets."""
    names = [slot.name for slot in network.layout.slots if not slot.is_buffer]

    def loss(weights: list[Tensor], inputs: Tensor, targets: Tensor) -> Tensor:
        # Copies, so that no call can leave anything behind for the next.
        tensors = {name: buffer.clone() for name, buffer in network.module.named_buffers()}
        tensors.update(zip(names, weights, strict=True))
        return network.loss(functional_call(network.module, tensors, (inputs,)), targets)

    return loss


def vectorised_gradients(network: Network, batch: Examples) -> list[Contributions]:
    """Runs the model on batches of one, side by side. Tied weights get their total gradient."""
    each = vmap(grad(batch_loss(network)), in_dims=(None, 0, 0), randomness="different")
    weights = [weight.detach() for weight in network.trainable]
    return [Dense(stack) for stack in each(weights, batch.inputs[:, None], batch.targets[:, None])]


def looped_gradients(
    network: Network, batch: Examples, on_error: Callable[[Exception], None]
) -> list[Contributions]:
    """Works for any model. An example that raises gets NaN, which clipping turns to zero."""
    loss = batch_loss(network)
    stacks = [w.detach().new_full((len(batch), *w.shape), torch.nan) for w in network.trainable]
    for row in range(len(batch)):
        example = batch[row : row + 1]
        try:
            value = loss(network.trainable, example.inputs, example.targets)
            gradients = torch.autograd.grad(value, network.trainable, materialize_grads=True)
        except Exception as error:
            on_error(error)
            continue
        for stack, gradient in zip(stacks, gradients, strict=True):
            stack[row] = gradient.to_dense()
    return [Dense(stack) for stack in stacks]
