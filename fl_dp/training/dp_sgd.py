"""DP-SGD inside one client (Abadi et al. 2016): sample, clip each gradient, noise their sum."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad_and_value, vmap
from torch.nn.functional import cross_entropy, embedding, linear
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_map, tree_map_only

from fl_dp.base.errors import cause_of
from fl_dp.base.machine import strict_float32
from fl_dp.data.examples import AnyExamples, Examples, Records, opened
from fl_dp.data.partition import without_blanks
from fl_dp.privacy.contributions import Contributions, Dense, product
from fl_dp.privacy.copying.generators import Generators, drawing_nothing, drawn_keys, seeded
from fl_dp.privacy.diagnostics import Diagnostics
from fl_dp.privacy.mechanism import key_torch, noisy_gradient_sum
from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.privacy.randomness import Stream, seeded_generator
from fl_dp.training.chain import (
    as_images,
    as_kernels,
    as_matrix,
    chain_of,
    channels_last,
    patches,
    through,
)
from fl_dp.training.layer_gradients import Buckets
from fl_dp.training.local import Steps
from fl_dp.training.network import Network, gradients_of
from fl_dp.training.tasks.feeds import Encoded


class _CheckedLookups(TorchFunctionMode):
    """vmap joins a stack of embedding tables into one, where a bad index is a neighbour's row."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is embedding or function is torch.embedding:
            order = ("input", "weight") if function is embedding else ("weight", "indices")
            named = dict(zip(order, args, strict=False)) | kwargs
            table = named["weight"]
            # This table is not stacked, so it raises as the real one would alone.
            alone = torch.empty(len(table), 1, device=table.device)
            embedding(named.get("input", named.get("indices")), alone)
        return function(*args, **kwargs)


def stacked_gradients(
    loss: Callable[..., Any], *arguments: Any, may_loop: bool = True, **options: Any
) -> Any:
    """Each member's gradient of `loss` by its first argument, and its loss. `options` are vmap's.

    vmap loops over an operation that it cannot stack, such as an LSTM, unless it may not.
    """
    with _CheckedLookups(), warnings.catch_warnings():
        warnings.filterwarnings("ignore" if may_loop else "error", "There is a performance drop")
        return vmap(grad_and_value(loss), **options)(*arguments)


# Gradients are held for this many examples at most, or as many as make up _CHUNK_VALUES.
_CHUNK_EXAMPLES = 256
_CHUNK_VALUES = 2**24
# Examples that are read from a Dataset may be of any size.
_CHUNK_RECORDS = 32
# Between the seeds of neighbouring rows.
_STRIDE = 0x9E3779B1

OnError = Callable[[Exception], None]


def example_gradients(
    network: Network,
    examples: AnyExamples,
    rows: Tensor,
    seed: int,
    on_error: OnError,
    expected: float = 0,
) -> Iterator[list[Contributions]]:
    """Those of all `rows`, some at a time. How one is formed and measured depends on no other.

    An example that raises gets NaN, which clipping turns to zero. `seed` is for augmentation,
    and `expected` the public size of a batch.
    """
    examples = opened(examples, apart=True)
    if network.bucketed and (task := network.fed_task) and isinstance(examples, Records):
        yield from _in_buckets(Buckets(network, task, expected), examples[rows], seed, on_error)
        return
    layers = chain_of(network, examples) if isinstance(examples, Examples) else None
    # A chain's linear layers never form their gradients.
    convolutions = (layer for layer in layers or () if isinstance(layer, nn.Conv2d))
    held = sum(c.weight.numel() for c in convolutions) if layers else sum(network.layout.sizes)
    most = _CHUNK_EXAMPLES if isinstance(examples, Examples) else _CHUNK_RECORDS
    for chunk in rows.split(max(1, min(most, _CHUNK_VALUES // max(held, 1)))) if len(rows) else ():
        if isinstance(examples, Records):
            for singles in _alike(network, examples[chunk], seed, on_error):
                yield from _of_singles(network, singles, on_error)
        else:
            yield from _of_tensors(network, layers, network.on_device(examples[chunk]), on_error)


def _of_tensors(
    network: Network, layers: list[nn.Module] | None, batch: Examples, on_error: OnError
) -> Iterator[list[Contributions]]:
    def singles(some: Examples) -> list[Any]:
        return [[x[None], y[None]] for x, y in zip(some.inputs, some.targets, strict=True)]

    def at_once(some: Examples) -> list[Contributions]:
        if layers:
            return chain_gradients(layers, some)
        # A model may write to its inputs before it raises.
        stacks = [some.inputs[:, None].clone(), some.targets[:, None].clone()]
        return _vectorised(network, stacks)

    def one_by_one(some: Examples) -> list[Contributions]:
        return _looped(network, singles(some), on_error)

    if layers or _vectorises(network, singles(batch[:1])[0], may_loop=True):
        yield from _halving(batch, at_once, one_by_one)
    else:
        yield one_by_one(batch)


def _of_singles(
    network: Network, singles: list[Any], on_error: OnError
) -> Iterator[list[Contributions]]:
    if _vectorises(network, singles[0]):
        yield from _halving(
            singles,
            lambda some: _vectorised(network, tree_map(_stack, *some)),
            lambda some: _looped(network, some, on_error),
        )
    else:
        yield _looped(network, singles, on_error)


def _in_buckets(
    buckets: Buckets, examples: Records, seed: int, on_error: OnError
) -> Iterator[list[Contributions]]:
    network, task, unread = buckets.network, buckets.task, 0
    own_seed = None if examples.are_listed else seed

    def encoded() -> Iterator[Encoded]:
        nonlocal unread
        for one in _each(network, examples, lambda r: task.encoded(*r.read()), own_seed, on_error):
            if one is None:
                unread += 1
            else:
                yield one

    def alone(group: list[Encoded]) -> list[Contributions]:
        singles = [network.moved(task.stacked([one], one.length)) for one in group]
        return _looped(network, singles, on_error)

    for group in buckets.groups(encoded()):
        if buckets.treats_rows_alike(group):
            yield from _halving(group, buckets.gradients, alone)
        else:
            yield from (alone([one]) for one in group)
    yield from (_looped(network, [None], on_error) for _ in range(unread))


def _halving(
    examples: Any, at_once: Callable[[Any], list[Contributions]], alone: Callable[[Any], Any]
) -> Iterator[list[Contributions]]:
    """The loop rounds and bounds in another way, so only an example that raises goes to it."""
    try:
        gradients = at_once(examples)
    except Exception:
        if len(examples) > 1:
            for half in (examples[: len(examples) // 2], examples[len(examples) // 2 :]):
                yield from _halving(half, at_once, alone)
            return
        gradients = alone(examples)
    yield gradients


def _alike(network: Network, examples: Records, seed: int, on_error: OnError) -> list[list[Any]]:
    """Each example as a batch of its own, so that none is padded for another, grouped by form."""
    groups: dict[Any, list[Any]] = defaultdict(list)
    for single in _each(network, examples, network.batch_apart, seed, on_error):
        groups[_form(single) if _vectorises(network, single) else None].append(single)
    return list(groups.values())


def _each(
    network: Network,
    examples: Records,
    read: Callable[[Records], Any],
    seed: int | None,
    on_error: OnError,
) -> Iterator[Any]:
    """What `read` makes of each example alone, or None for one that raises."""
    for place, row in enumerate(examples.rows.tolist()):
        try:
            # Its own seed, so that how many draws another example takes cannot matter.
            own = None if seed is None else (seed + _STRIDE * row) % 2**32
            seeding = nullcontext() if own is None else seeded(own, network.device)
            with seeding, network.containing_faults():
                single = read(examples[place : place + 1])
        except Exception as error:
            on_error(error)
            single = None
        yield single


def _form(single: Any) -> tuple[Any, ...] | None:
    """What batches must share to be stacked, or None if this one cannot be."""
    leaves, structure = tree_flatten(single)
    if not leaves or not all(isinstance(leaf, Tensor) for leaf in leaves):
        return None
    return str(structure), *((leaf.shape, leaf.dtype) for leaf in leaves)


def _vectorises(network: Network, single: Any, *, may_loop: bool = False) -> bool:
    """Whether vmap can run the model on batches of this form. It is tried on ones, not on data.

    On the small stacks that unequal examples make, vmap's own looping is slower than ours. In
    bfloat16, the size of a stack would change each member's rounding by too much.
    """
    form = None if network.mixed else _form(single)
    if form is not None and form not in network.vectorisable:
        try:
            with seeded(0, network.device):
                ones = tree_map(lambda leaf: torch.ones_like(_stack(leaf, leaf)), single)
                _vectorised(network, ones, may_loop)
            network.vectorisable[form] = True
        except Exception:
            network.vectorisable[form] = False
    return network.vectorisable.get(form, False)


def _stack(*tensors: Tensor) -> Tensor:
    return torch.stack(tensors)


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


class _WithLoss(nn.Module):
    """Lets `functional_call` reach a model that only the task knows how to call."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.model, self._task = network.module, network.task

    def forward(self, batch: Any) -> Tensor:
        return self._task.loss(self.model, batch)


def batch_loss(network: Network) -> Callable[[list[Tensor], Any], Tensor]:
    """The loss as a function of the trainable weights and a batch, for one stack."""
    names = [f"model.{slot.name}" for slot in network.layout.slots if not slot.is_buffer]
    own = network.fork() if network.is_copied else network
    with_loss, large = _WithLoss(own), network.resident.large
    buffers = {n: buffer for n, buffer in own.module.named_buffers() if n not in large}

    def loss(weights: list[Tensor], batch: Any) -> Tensor:
        # torch.func lets a layer write only to tensors that were made inside it.
        tensors = {f"model.{name}": buffer.clone() for name, buffer in buffers.items()}
        tensors.update(zip(names, weights, strict=True))
        with own.arithmetic(), own.without_own_draws():
            return functional_call(with_loss, tensors, (batch,))

    return loss


def _vectorised(network: Network, singles: Any, may_loop: bool = True) -> list[Contributions]:
    """Runs a stack of batches of one, side by side. Tied weights get their total gradient."""
    weights = [weight.detach() for weight in network.trainable]
    if network.is_copied:
        # A layer may write to them.
        weights = [weight.clone() for weight in weights]
    options: Any = {"in_dims": (None, 0), "randomness": "different", "may_loop": may_loop}
    loss = batch_loss(network)
    no_shared_draws = drawing_nothing() if network.is_copied else nullcontext()
    with network.containing_faults(), torch.enable_grad(), no_shared_draws:
        gradients, losses = stacked_gradients(loss, weights, singles, **options)
    if any(found.requires_grad for found in (losses, *gradients)):
        raise ValueError("The model reaches a weight other than through its layer.")
    return list(map(Dense, gradients))


def _looped(network: Network, singles: list[Any], on_error: OnError) -> list[Contributions]:
    """Works for any model, of which each example gets a copy. A batch of None could not be read."""
    stacks = [w.detach().new_full((len(singles), *w.shape), torch.nan) for w in network.trainable]
    keys = drawn_keys(len(singles)) if network.draws else [()] * len(singles)
    for row, (single, key) in enumerate(zip(singles, keys, strict=True)):
        if single is None:
            continue
        try:
            own = network.fork()
            own.reseed(key)
            with network.containing_faults(), torch.enable_grad():
                loss = own.loss(tree_map_only(Tensor, Tensor.clone, single))
                found = gradients_of(loss, own.trainable)
            for stack, gradient in zip(stacks, found, strict=True):
                stack[row] = 0 if gradient is None else gradient.detach()
        except Exception as error:
            on_error(error)
    return [Dense(stack) for stack in stacks]


@contextmanager
def private_steps(
    network: Network,
    examples: AnyExamples,
    plan: PrivacyPlan,
    stream: Stream,
    diagnostics: Diagnostics,
    *,
    own_algorithm: bool = True,
) -> Iterator[Steps]:
    """Just the steps that are accounted for. They depend on the data only through noised sums."""
    rate, steps = plan.example_sampling(len(examples))

    def note(error: Exception) -> None:
        diagnostics.example_error = cause_of(error)

    def gradients(secret: Callable[[], AbstractContextManager[None]]) -> Iterator[Sequence[Tensor]]:
        for _ in range(steps):
            rows = torch.from_numpy(stream.poisson_sample(len(examples), rate))
            rows = without_blanks(examples, rows)
            seed = _seed(stream) if isinstance(examples, Records) else 0
            with secret(), torch.enable_grad():
                chunks = example_gradients(
                    network, examples, rows, seed, note, rate * len(examples)
                )
                with strict_float32(network.device):
                    total = noisy_gradient_sum(plan, chunks, stream, network.device, diagnostics)
            # The expected batch size, because the real one is private.
            yield network.layout.gradients_in((total / (rate * len(examples))).to(network.dtype))

    # Dropout masks follow an example's place in its batch, so they are as secret as the sample.
    seed = _seed(stream)
    with network.seeded(seed):
        key_torch(stream, network.device)
        if not own_algorithm:
            yield Steps(steps, gradients(nullcontext))
            return
        secret = Generators(network.device)
    # How far those have advanced depends on the data, so an algorithm draws from others.
    with network.seeded(int(seeded_generator(seed, "algorithm").integers(2**32))):
        yield Steps(steps, gradients(secret.in_use))


def _seed(stream: Stream) -> int:
    return int(stream.uniform(1)[0] * 2**32)
