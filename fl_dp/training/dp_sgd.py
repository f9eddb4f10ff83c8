"""DP-SGD inside one client (Abadi et al. 2016): sample, clip each gradient, noise their sum.

There are three ways to the examples' gradients, from the fastest to the most general:

- hooks, on one pass over a batch (layer_gradients.py), for a chain or a transformer;
- vmap, over a stack of batches of one example;
- a loop, in which each example gets a copy of the model.

The way follows from the model, the example's own shape and trials on made-up examples. An example
that raises goes to the loop by itself, so no example changes the way of another.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad_and_value, vmap
from torch.nn.functional import cross_entropy, embedding
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_map, tree_map_only

from fl_dp.base.errors import cause_of
from fl_dp.base.machine import strict_float32
from fl_dp.data.examples import AnyExamples, Examples, Records, opened
from fl_dp.data.partition import without_blanks
from fl_dp.privacy.clipping import Diagnostics
from fl_dp.privacy.contributions import Contributions, Dense
from fl_dp.privacy.copying.generators import Generators, drawing_nothing, drawn_keys, seeded
from fl_dp.privacy.mechanism import key_torch, noisy_gradient_sum
from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.privacy.randomness import Stream, seeded_generator
from fl_dp.training.chain import chain_of, layers_of
from fl_dp.training.layer_gradients import Buckets, layer_gradients
from fl_dp.training.local import Steps
from fl_dp.training.network import Network, gradients_of
from fl_dp.training.tasks.feeds import Encoded

OnError = Callable[[Exception], None]

# Gradients are held for this many examples at most, or as many as make up _CHUNK_VALUES.
_CHUNK_EXAMPLES = 256
_CHUNK_VALUES = 2**24
# The same where no gradient is formed, and each example takes only its activations.
_CHUNK_GHOSTS = 1024
# Examples that are read from a Dataset may be of any size.
_CHUNK_RECORDS = 32
# The difference between the seeds of neighbouring rows.
_STRIDE = 0x9E3779B1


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
    """Yield the steps that `plan` accounts for. They see the data only through noised sums."""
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
    # How far these generators advance depends on the data, so an algorithm draws from others.
    with network.seeded(int(seeded_generator(seed, "algorithm").integers(2**32))):
        yield Steps(steps, gradients(secret.in_use))


def _seed(stream: Stream) -> int:
    return int(stream.uniform(1)[0] * 2**32)


def example_gradients(
    network: Network,
    examples: AnyExamples,
    rows: Tensor,
    seed: int,
    on_error: OnError,
    expected: float = 0,
) -> Iterator[list[Contributions]]:
    """Yield the gradients of the examples `rows`, a chunk at a time.

    An example that raises gets NaN, which clipping turns to zero. `seed` is for augmentation,
    and `expected` is the public size of a batch.
    """
    examples = opened(examples, apart=True)
    if isinstance(examples, Examples):
        yield from _of_tensors(network, examples, rows, on_error)
    elif network.fast_paths.buckets and (task := network.fed_task):
        yield from _of_buckets(Buckets(network, task, expected), examples[rows], seed, on_error)
    else:
        for chunk in _chunks(rows, _CHUNK_RECORDS, sum(network.layout.sizes)):
            yield from _of_records(network, examples[chunk], seed, on_error)


def _of_tensors(
    network: Network, examples: Examples, rows: Tensor, on_error: OnError
) -> Iterator[list[Contributions]]:
    def singles(some: Examples) -> list[Any]:
        return [[x[None], y[None]] for x, y in zip(some.inputs, some.targets, strict=True)]

    def at_once(some: Examples) -> list[Contributions]:
        if is_chain:
            return chain_gradients(network, some)
        # A model may write to its inputs before it raises.
        return _vectorised(network, [some.inputs[:, None].clone(), some.targets[:, None].clone()])

    def one_by_one(some: Examples) -> list[Contributions]:
        return _looped(network, singles(some), on_error)

    is_chain = bool(chain_of(network, examples))
    # Of a chain's gradients, only those of its convolutions' kernels are formed.
    formed = sum(w.numel() for w in network.trainable if w.dim() > 2 or not is_chain)
    for chunk in _chunks(rows, _CHUNK_EXAMPLES if formed else _CHUNK_GHOSTS, formed):
        batch = network.on_device(examples[chunk])
        if is_chain or _vectorises(network, singles(batch[:1])[0], may_loop=True):
            yield from _halving(batch, at_once, one_by_one)
        else:
            yield one_by_one(batch)


def _of_records(
    network: Network, examples: Records, seed: int, on_error: OnError
) -> Iterator[list[Contributions]]:
    """Make each example a batch of its own, so that none is padded, and stack those of one form."""

    def at_once(singles: list[Any]) -> list[Contributions]:
        return _vectorised(network, tree_map(_stack, *singles))

    one_by_one = partial(_looped, network, on_error=on_error)
    groups: dict[Any, list[Any]] = defaultdict(list)
    for single in _read_each(network, examples, network.batch_apart, seed, on_error):
        groups[_form(single) if _vectorises(network, single) else None].append(single)
    for form, singles in groups.items():
        yield from _halving(singles, at_once, one_by_one) if form else [one_by_one(singles)]


def _of_buckets(
    buckets: Buckets, examples: Records, seed: int, on_error: OnError
) -> Iterator[list[Contributions]]:
    network, task, unread = buckets.network, buckets.task, 0
    own_seed = None if examples.are_listed else seed

    def encode(one: Records) -> Encoded:
        return task.encoded(*one.read())

    def encoded() -> Iterator[Encoded]:
        nonlocal unread
        for one in _read_each(network, examples, encode, own_seed, on_error):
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


def _chunks(rows: Tensor, most: int, values_each: int) -> Sequence[Tensor]:
    size = max(1, min(most, _CHUNK_VALUES // max(values_each, 1)))
    return rows.split(size) if len(rows) else ()


def _halving(
    examples: Any, at_once: Callable[[Any], list[Contributions]], alone: Callable[[Any], Any]
) -> Iterator[list[Contributions]]:
    """Yield `at_once(examples)`. If that raises, halve them until each one that raises is `alone`.

    The loop rounds and bounds in another way, so no other example may follow a failed one there.
    """
    try:
        gradients = at_once(examples)
    except Exception:
        if len(examples) > 1:
            for half in (examples[: len(examples) // 2], examples[len(examples) // 2 :]):
                yield from _halving(half, at_once, alone)
            return
        gradients = alone(examples)
    yield gradients


def _read_each(
    network: Network,
    examples: Records,
    read: Callable[[Records], Any],
    seed: int | None,
    on_error: OnError,
) -> Iterator[Any]:
    """Yield what `read` makes of each example alone, or None for one that raises."""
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


# Hooks


def chain_gradients(network: Network, batch: Examples) -> list[Contributions]:
    return layer_gradients(network, _chain_losses, (batch.inputs, batch.targets), len(batch))


def _chain_losses(model: nn.Module, batch: Any) -> Tensor:
    activations, targets = batch
    for layer in layers_of(model):
        if isinstance(layer, nn.Conv2d):
            # Convolutions and the pools after them are faster in this order.
            activations = activations.to(memory_format=torch.channels_last)
        activations = layer(activations)
    return cross_entropy(activations, targets, reduction="none")


# vmap


def _vectorised(network: Network, singles: Any, may_loop: bool = True) -> list[Contributions]:
    """Run a stack of batches of one example side by side. Tied weights get their total gradient."""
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


def _vectorises(network: Network, single: Any, *, may_loop: bool = False) -> bool:
    """Return whether vmap can run the model on batches of this form. It tries ones, and no data.

    On the small stacks that unequal examples make, vmap's own looping is slower than ours. In
    bfloat16, the size of a stack would change each member's rounding by too much.
    """
    form = None if network.mixed else _form(single)
    known = network.fast_paths.vmap
    if form is not None and form not in known:
        try:
            with seeded(0, network.device):
                ones = tree_map(lambda leaf: torch.ones_like(_stack(leaf, leaf)), single)
                _vectorised(network, ones, may_loop)
            known[form] = True
        except Exception:
            known[form] = False
    return known.get(form, False)


def _form(single: Any) -> tuple[Any, ...] | None:
    """Return what batches must share to be stacked, or None if this one cannot be."""
    leaves, structure = tree_flatten(single)
    if not leaves or not all(isinstance(leaf, Tensor) for leaf in leaves):
        return None
    return str(structure), *((leaf.shape, leaf.dtype) for leaf in leaves)


def _stack(*tensors: Tensor) -> Tensor:
    return torch.stack(tensors)


def batch_loss(network: Network) -> Callable[[list[Tensor], Any], Tensor]:
    """Return the loss as a function of the trainable weights and a batch, to serve one stack."""
    names = [f"model.{name}" for name in network.trained_names]
    own = network.fork() if network.is_copied else network
    with_loss, large = _WithLoss(own), network.resident.large
    buffers = {n: buffer for n, buffer in own.module.named_buffers() if n not in large}

    def loss(weights: list[Tensor], batch: Any) -> Tensor:
        # torch.func lets a layer write only to tensors that were made inside it.
        tensors = {f"model.{name}": buffer.clone() for name, buffer in buffers.items()}
        tensors.update(zip(names, weights, strict=True))
        with own.arithmetic(), own.current.without_own_draws():
            return functional_call(with_loss, tensors, (batch,))

    return loss


def stacked_gradients(
    loss: Callable[..., Any], *arguments: Any, may_loop: bool = True, **options: Any
) -> Any:
    """Return each member's gradient of `loss` by its first argument, and its loss.

    `options` go to vmap. It loops over an operation that it cannot stack, such as an LSTM, or
    raises unless it `may_loop`.
    """
    with _CheckedLookups(), warnings.catch_warnings():
        warnings.filterwarnings("ignore" if may_loop else "error", "There is a performance drop")
        return vmap(grad_and_value(loss), **options)(*arguments)


class _WithLoss(nn.Module):
    """Lets `functional_call` reach a model that only the task knows how to call."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.model, self._task = network.module, network.task

    def forward(self, batch: Any) -> Tensor:
        return self._task.loss(self.model, batch)


class _CheckedLookups(TorchFunctionMode):
    """Raises on an index out of range, which under vmap would read a neighbour's table."""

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


# The loop


def _looped(network: Network, singles: list[Any], on_error: OnError) -> list[Contributions]:
    """Run each example on a copy of the model. A batch of None is one that could not be read."""
    stacks = [w.detach().new_full((len(singles), *w.shape), torch.nan) for w in network.trainable]
    keys = drawn_keys(len(singles)) if network.current.generators else [()] * len(singles)
    for row, (single, key) in enumerate(zip(singles, keys, strict=True)):
        if single is None:
            continue
        try:
            own = network.fork()
            own.current.reseed(key)
            with network.containing_faults(), torch.enable_grad():
                loss = own.loss(tree_map_only(Tensor, Tensor.clone, single))
                found = gradients_of(loss, own.trainable)
            for stack, gradient in zip(stacks, found, strict=True):
                stack[row] = 0 if gradient is None else gradient.detach()
        except Exception as error:
            on_error(error)
    return [Dense(stack) for stack in stacks]
