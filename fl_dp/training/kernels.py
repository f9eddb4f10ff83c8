"""Quicker kernels for a CPU, which stand in for some layers' `forward` for a while.

`Kernels` serve large linear layers, and change only the rounding. `QuickLayers` serve the fast
engine's convolutions and dropout, and also change which values dropout takes. `quick_pooling`
serves the default engine.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import debug_unwrap
from torch.nn.functional import gelu, linear
from torch.overrides import TorchFunctionMode

from fl_dp.base.errors import is_out_of_memory
from fl_dp.base.hugging_face import is_conv1d, is_library_layer
from fl_dp.privacy.products import has_onednn, onednn_linear
from fl_dp.training.convolving import Window, bears_channels_last, in_plain_order

if TYPE_CHECKING:
    from fl_dp.training.network import Network

T = TypeVar("T")
# It takes the layer, any options, and then the layer's inputs.
Forward = Callable[..., Tensor]

# In a smaller layer, a Python function in the backward pass costs more than oneDNN saves.
_LEAST_WEIGHTS = 2**15
# On fewer values, setting up the quick dropout costs more than it saves.
_LEAST_DROPPED = 2**12
# Fewer do not fill a vector register.
_LEAST_CHANNELS = 8
_VIEWS_OR_COPIES = {
    *(torch.flatten, torch.ravel, torch.reshape),
    *(Tensor.flatten, Tensor.ravel, Tensor.reshape, Tensor.reshape_as, Tensor.contiguous),
}


class _Forwards:
    """The layers of `model` for which `replacement` gives another forward."""

    def __init__(self, model: nn.Module, replacement: Callable[[Any], Forward | None]) -> None:
        self._pairs = [
            (layer, forward)
            for layer in model.modules()
            if "forward" not in vars(layer) and (forward := replacement(layer))
        ]

    def __bool__(self) -> bool:
        return bool(self._pairs)

    @contextmanager
    def in_use(self, *options: object) -> Iterator[None]:
        for layer, forward in self._pairs:
            vars(layer)["forward"] = partial(_call, forward, layer, options)
        try:
            yield
        finally:
            for layer, _ in self._pairs:
                vars(layer).pop("forward", None)


def _call(forward: Forward, layer: nn.Module, options: Any, /, *inputs: Any, **named: Any) -> Any:
    if named:
        return type(layer).forward(layer, *inputs, **named)
    return forward(layer, *options, *inputs)


def _is_compiled(model: nn.Module) -> bool:
    return any(type(layer).__module__.startswith("torch._dynamo") for layer in model.modules())


# Linear layers


class Kernels:
    """Gives large float32 products to oneDNN, with their derivatives."""

    def __init__(self, model: nn.Module) -> None:
        self._forwards = _Forwards(model, _kernel_for)

    def in_use(self, *, weight_gradients: bool = True) -> AbstractContextManager[None]:
        """Return the context for forward passes. `torch.func` cannot see into these kernels."""
        return self._forwards.in_use(weight_gradients)


def _kernel_for(layer: Any) -> Forward | None:
    if type(layer).__name__ == "NewGELUActivation" and is_library_layer(layer):
        return _fused_gelu
    if type(layer) is not nn.Linear and not is_conv1d(layer):
        return None
    suits = has_onednn(layer.weight) and layer.weight.numel() >= _LEAST_WEIGHTS
    return _quick_linear if suits else None


def _fused_gelu(layer: Any, weight_gradients: bool, inputs: Tensor) -> Tensor:
    """Replace GPT-2's GELU, which takes eight passes over its inputs."""
    return gelu(inputs, approximate="tanh")


def _quick_linear(layer: Any, weight_gradients: bool, inputs: Tensor) -> Tensor:
    weight, bias = layer.weight if type(layer) is nn.Linear else layer.weight.T, layer.bias
    if torch.is_autocast_enabled("cpu") or not inputs.numel():
        return linear(inputs, weight, bias)
    if not weight_gradients:
        weight, bias = weight.detach(), None if bias is None else bias.detach()
    return _Linear.apply(inputs, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs if context.needs_input_grad[1] else None, weight)
        return onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), (output_gradients,) = context.saved_tensors, gradients
        rows = output_gradients.reshape(-1, len(weight))
        for_inputs, for_weight, for_bias = context.needs_input_grad
        # oneDNN's has no derivative, which a loss that holds a gradient needs.
        product: Any = linear if torch.is_grad_enabled() else onednn_linear
        return (
            product(output_gradients, weight.T) if for_inputs else None,
            product(rows.T, inputs.reshape(len(rows), -1).T) if for_weight else None,
            rows.sum(dim=0) if for_bias else None,
        )


# Convolutions and dropout


class QuickLayers:
    """Trains with channels-last convolutions and a quicker dropout, where the model takes them.

    Whether they serve a client follows from that client's own training, and from no other's.
    """

    def __init__(self, network: "Network") -> None:
        layers = list(network.module.modules())
        is_compiled = _is_compiled(network.module)
        # DP-SGD and transformers have fast paths of their own.
        suits = not (network.by_example or network.fed_task or network.mixed or is_compiled)
        # Watching an encoder turns off its nested tensors, which give padding other values.
        nests = any(getattr(layer, "use_nested_tensor", False) for layer in layers)
        reorders = not nests and any(type(layer) is nn.Conv2d for layer in layers)
        self._network, self._replacement = network, partial(_quick_forward, reorders=reorders)
        self._serves = suits and bool(_Forwards(network.module, self._replacement))
        # A plain sequence of torch's layers never goes back to a tensor that it has reshaped.
        self._watches = reorders and network.is_copied

    def run(self, training: Callable[[], T]) -> T:
        """Return `training()`. If the quick layers make it fail, call it again without them."""
        if self._serves:
            try:
                return self._attempt(training)
            except Exception as error:
                # The two ways differ in their dropout, so a passing fault must not choose one.
                if not self._fails_again(error, training):
                    raise
        return training()

    def _attempt(self, training: Callable[[], T]) -> T:
        network = self._network
        # Watching slows every operation, and only the model and the loss meet such images.
        network.around_loss = _watching_views if self._watches else nullcontext
        try:
            with network.patched(lambda model: _Forwards(model, self._replacement).in_use()):
                return training()
        finally:
            network.around_loss = nullcontext

    def _fails_again(self, error: Exception, training: Callable[[], Any]) -> bool:
        causes = error, error.__cause__ or error
        if any(isinstance(cause, OSError) or is_out_of_memory(cause) for cause in causes):
            return False
        try:
            self._attempt(training)
        except Exception:
            return True
        return False


def _quick_forward(layer: Any, reorders: bool) -> Forward | None:
    if type(layer) is nn.Conv2d and reorders:
        return _channels_last
    return _dropout if type(layer) is nn.Dropout and not layer.inplace else None


def _channels_last(layer: nn.Conv2d, images: Tensor) -> Tensor:
    """Convolve in channels-last order, which oneDNN needs and which makes pooling faster."""
    if bears_channels_last(images, layer.weight, Window.of(layer)):
        return nn.Conv2d.forward(layer, images.to(memory_format=torch.channels_last))
    return nn.Conv2d.forward(layer, in_plain_order(images))


def _dropout(layer: nn.Dropout, inputs: Tensor) -> Tensor:
    """Draw the mask with NumPy, ten times as fast as torch, whose generator gives the seed."""
    size = inputs.numel()
    if not (layer.training and 0 < layer.p < 1 and size >= _LEAST_DROPPED):
        return nn.Dropout.forward(layer, inputs)
    words = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw((size + 1) // 2)
    kept = torch.from_numpy(words.view(np.uint32)[:size] >= int(layer.p * 2**32))
    # In the inputs' own order of memory, which the product then keeps.
    scales = torch.empty_like(inputs)
    scales.as_strided((size,), (1,)).copy_(kept.view(torch.uint8)).mul_(1 / (1 - layer.p))
    return inputs * scales


class WatchedViews(TorchFunctionMode):
    """Lets a model reshape channels-last images, and raises if that would change its result.

    `x.view(len(x), -1)` fails on them, and `x.flatten(1)` makes a copy where it made a view. A copy
    serves for both, unless the model then writes to either side.
    """

    def __init__(self) -> None:
        self._watched: list[tuple[Tensor, int]] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.autograd.grad or function is torch.autograd.backward:
            self.check()
        try:
            result = function(*args, **kwargs or {})
        except RuntimeError:
            if function not in (Tensor.view, Tensor.view_as):
                raise
            result = function(args[0].contiguous(), *args[1:], **kwargs or {})
            self._watch(args[0], result)
        if function in _VIEWS_OR_COPIES and args and _has_an_order(args[0]):
            self._watch(args[0], result)
        return result

    def check(self) -> None:
        watched, self._watched = self._watched, []
        if any(tensor._version != version for tensor, version in watched):
            raise RuntimeError("The model writes through a view.")

    def _watch(self, *tensors: Tensor) -> None:
        # Under vmap, only the whole stack counts the writes.
        whole = map(debug_unwrap, tensors)
        self._watched += [(each, each._version) for each in whole if not each.is_inference()]


@contextmanager
def _watching_views() -> Iterator[None]:
    views = WatchedViews()
    with views:
        yield
    views.check()


def _has_an_order(tensor: Tensor) -> bool:
    """Return whether channels-last order could change how `tensor` lies in memory."""
    return sum(size > 1 for size in tensor.shape[1:]) > 1 or not tensor.is_contiguous()


# Max pooling


def quick_pooling(network: "Network") -> AbstractContextManager[None]:
    """Pool several times faster on a CPU while this is entered. It gives the same bits."""
    suits = network.device.type == "cpu" and not network.by_example
    if not suits or _is_compiled(network.module) or not _Forwards(network.module, _pooling_for):
        return nullcontext()
    return network.patched(lambda model: _Forwards(model, _pooling_for).in_use())


def _pooling_for(layer: Any) -> Forward | None:
    return _pooled if type(layer) is nn.MaxPool2d and not layer.return_indices else None


def _pooled(layer: nn.MaxPool2d, images: Tensor) -> Tensor:
    """Search in channels-last order, the only one that torch vectorises."""
    is_plain = type(images) is Tensor and not torch._C._are_functorch_transforms_active()
    suits = is_plain and images.dim() == 4 and images.shape[1] >= _LEAST_CHANNELS
    # A single pixel is in both orders at once, and gets other strides from torch.
    suits = suits and images.is_contiguous() and images.shape[2:] != (1, 1)
    if not (suits and images.dtype in (torch.float32, torch.float64)):
        return nn.MaxPool2d.forward(layer, images)
    window = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.ceil_mode
    return _MaxPool.apply(images, window)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, window: tuple[Any, ...]) -> Tensor:
        reordered = images.contiguous(memory_format=torch.channels_last)
        largest, places = torch.ops.aten.max_pool2d_with_indices(reordered, *window)
        context.save_for_backward(images, places.contiguous())
        context.window = window
        return largest.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        images, places = context.saved_tensors
        backward = torch.ops.aten.max_pool2d_with_indices_backward
        return backward(gradients[0], images, *context.window, places), None
