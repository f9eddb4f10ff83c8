"""DP-SGD inside one client (Abadi et al. 2016): sample, clip each gradient, noise their sum.

There are three ways to the examples' gradients:

- a stack of batches of one example, which vmap keeps apart (vmapped/passes.py);
- a bucket of texts, for a pretrained transformer (buckets.py);
- a loop, in which each example gets a copy of the model.

The way follows from the model, the example's own shape and trials on made-up examples. An example
that raises goes to the loop by itself, so no example changes the way of another.

Where people are the units, a person's rows are one example, with their mean gradient (Charles et
al. 2024).
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import Subset

from fl_dp.base.errors import cause_of
from fl_dp.base.machine import strict_float32
from fl_dp.data.examples import AnyExamples, Examples, Records, opened
from fl_dp.data.partition import without_blanks
from fl_dp.data.people import People, check_unit
from fl_dp.privacy.clipping import Diagnostics
from fl_dp.privacy.contributions import Contributions, Dense, Factors, Weighted
from fl_dp.privacy.copying.generators import Generators, drawn_keys, seeded
from fl_dp.privacy.mechanism import key_torch, noisy_gradient_sum
from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.privacy.randomness import Stream, seeded_generator
from fl_dp.training.buckets import Buckets, bucket_task
from fl_dp.training.class_weights import class_weights
from fl_dp.training.local import Steps
from fl_dp.training.network import Network, gradients_of
from fl_dp.training.tasks.feeds import Encoded
from fl_dp.training.vmapped.examples import (
    Stacking,
    form_of,
    most_examples,
    room,
    stacked,
    stacking_of,
)
from fl_dp.training.vmapped.stack import Disagreement

T = TypeVar("T")
OnError = Callable[[Exception], None]

# So many examples of unknown size are read at once.
_MOST_UNKNOWN = 32
# The difference between the seeds of neighbouring rows.
_STRIDE = 0x9E3779B1
# A step takes so many of a person's rows at most, drawn afresh, which bounds its time and memory.
ROWS_OF_A_PERSON = 32


@contextmanager
def private_steps(
    network: Network,
    examples: AnyExamples | People,
    plan: PrivacyPlan,
    stream: Stream,
    diagnostics: Diagnostics,
    *,
    own_algorithm: bool = True,
) -> Iterator[Steps]:
    """Yield the steps that `plan` accounts for. They see the data only through noised sums."""
    rate, steps = plan.example_sampling(len(examples))

    def gradients(secret: Callable[[], AbstractContextManager[None]]) -> Iterator[Sequence[Tensor]]:
        for _ in range(steps):
            with secret():
                total = _noised_sum(network, examples, None, plan, stream, diagnostics)
            yield mean_gradient(network, total, rate * len(examples))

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


def shared_step(
    network: Network,
    examples: AnyExamples | People,
    own: NDArray[np.int64] | None,
    plan: PrivacyPlan,
    stream: Stream,
    diagnostics: Diagnostics,
) -> Tensor:
    """Return one client's part of a step's sum, from the rows `own` of `examples` or from all."""
    with network.seeded(_seed(stream)):
        key_torch(stream, network.device)
        return _noised_sum(network, examples, own, plan, stream, diagnostics)


def _noised_sum(
    network: Network,
    examples: AnyExamples | People,
    own: NDArray[np.int64] | None,
    plan: PrivacyPlan,
    stream: Stream,
    diagnostics: Diagnostics,
) -> Tensor:
    def note(error: Exception) -> None:
        diagnostics.example_error = cause_of(error)

    count = len(examples if own is None else own)
    rate = plan.example_sampling(count)[0]
    sample = stream.poisson_sample(count, rate)
    sample = sample if own is None else own[sample]
    check_unit(examples, plan.by_person)
    seed = 0 if isinstance(examples, Examples) else _seed(stream)
    with torch.enable_grad():
        if isinstance(examples, People):
            chunks = person_gradients(network, examples, sample, seed, note)
        else:
            rows = without_blanks(examples, torch.from_numpy(sample))
            chunks = example_gradients(network, examples, rows, seed, note, rate * count)
        with strict_float32(network.device):
            return noisy_gradient_sum(plan, chunks, stream, network.device, diagnostics)


def mean_gradient(network: Network, total: Tensor, expected: float) -> list[Tensor]:
    """Divide a noised sum by the `expected` batch size, because the real one is private."""
    if weights := class_weights(network.given_task):
        expected /= weights.gain()
    return network.layout.gradients_in(total.div_(expected).to(network.dtype))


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
        yield from _of_tensors(network, examples, rows.numpy()[:, None], on_error)
    elif network.fast_paths.buckets and (task := bucket_task(network)):
        yield from _of_buckets(Buckets(network, task, expected), examples[rows], seed, on_error)
    else:
        yield from _of_records(network, examples[rows], seed, on_error)


def person_gradients(
    network: Network, people: People, sample: NDArray[np.int64], seed: int, on_error: OnError
) -> Iterator[list[Contributions]]:
    """Yield the mean gradients of the persons `sample`. One without rows adds nothing."""
    by_count: dict[int, list[NDArray[np.int64]]] = defaultdict(list)
    for person, rows in zip(sample.tolist(), people[sample].each(), strict=True):
        if len(rows) > ROWS_OF_A_PERSON:
            rows = seeded_generator(seed, "rows", person).choice(rows, ROWS_OF_A_PERSON, False)
        if len(rows):
            by_count[len(rows)].append(rows)
    for alike in by_count.values():
        if isinstance(people.examples, Examples):
            yield from _of_tensors(network, people.examples, np.array(alike), on_error)
        else:
            yield from (_mean_of(network, people.examples, rows, on_error) for rows in alike)


def _mean_of(
    network: Network, examples: Records, rows: NDArray[np.int64], on_error: OnError
) -> list[Contributions]:
    """Take one person's records apart, as texts could fill the memory together."""
    # Numbered within the person, so that no other person's count of rows shifts their draws.
    own = Records.of(Subset(examples.source, examples.rows[rows].tolist()))
    seed = int(torch.randint(2**32, ()))
    sums = [w.new_zeros(w.numel(), dtype=torch.float64) for w in network.trainable]
    total = 0.0
    for chunk in example_gradients(network, own, torch.arange(len(rows)), seed, on_error, 1):
        is_finite = np.isfinite([part.norms(2) for part in chunk]).all(axis=0)
        shares = np.where(is_finite, chunk.shares if isinstance(chunk, Weighted) else 1.0, 0.0)
        total += float(shares.sum())
        for earlier, part in zip(sums, chunk, strict=True):
            earlier += part.weighted_sum(Factors(shares), 2).reshape(-1)
    share = torch.tensor([total / len(rows)])
    return Weighted([Dense(each[None] / (total or 1)) for each in sums], share)


def _of_tensors(
    network: Network, examples: Examples, rows: NDArray[np.int64], on_error: OnError
) -> Iterator[list[Contributions]]:
    """Each of `rows` lists the examples of one unit."""

    def stack(some: list[int]) -> list[Tensor]:
        # A copy each time, since a model may write to its inputs before it raises.
        batch = network.on_device(examples[rows[some].ravel()])
        parts = batch.inputs, batch.targets
        return [part.unflatten(0, (len(some), -1)).contiguous() for part in parts]

    def singles(some: list[int]) -> list[Any]:
        return list(map(list, zip(*stack(some), strict=True)))

    yield from _of_one_form(network, [*range(len(rows))], stack, singles, on_error)


def _of_records(
    network: Network, examples: Records, seed: int, on_error: OnError
) -> Iterator[list[Contributions]]:
    """Make each example a batch of its own, so that none is padded, and stack those of one form."""
    waiting: dict[Any, list[Any]] = defaultdict(list)
    held = 0
    read = _read_each(network, examples, network.batch_apart, seed, on_error)
    for count, single in enumerate(read, 1):
        waiting[form := form_of(single)].append(single)
        # What is not made of tensors has no known size.
        held += (
            sum(shape.numel() for shape, _ in form[1:]) if form else room(network) // _MOST_UNKNOWN
        )
        if held >= room(network) or count == len(examples):
            for alike in waiting.values():
                yield from _of_one_form(network, alike, stacked, list, on_error)
            waiting.clear()
            held = 0


def _of_one_form(
    network: Network,
    examples: list[T],
    stack: Callable[[list[T]], Any],
    singles: Callable[[list[T]], list[Any]],
    on_error: OnError,
) -> Iterator[list[Contributions]]:
    def one_by_one(some: list[T]) -> list[Contributions]:
        return _looped(network, singles(some), on_error)

    def at_once(way: Stacking, some: list[T]) -> list[Contributions]:
        gradients = way.gradients(network, batches := stack(some))
        weights = class_weights(network.task)
        return weights.weighted(gradients, batches[1]) if weights else gradients

    if examples and (way := stacking_of(network, *singles(examples[:1]))):
        yield from _dividing(examples, way.most, partial(at_once, way), one_by_one, way.size_for)
    else:
        yield from map(
            one_by_one, _chunks(examples, most_examples(network, sum(network.layout.sizes)))
        )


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
            yield from _dividing(group, len(group), buckets.gradients, alone)
        else:
            yield from (alone([one]) for one in group)
    yield from (_looped(network, [None], on_error) for _ in range(unread))


def _dividing(
    examples: list[T],
    most: int,
    at_once: Callable[[list[T]], list[Contributions]],
    alone: Callable[[list[T]], list[Contributions]],
    size_for: Callable[[int], int] = int,
) -> Iterator[list[Contributions]]:
    """Yield the gradients of chunks of `examples`, each taken `at_once`.

    Examples that take different branches of the model part company. A chunk that raises is halved
    until each example that raises is `alone`. The loop rounds and bounds in another way, so no
    other example may follow a failed one there.
    """
    waiting = [examples]
    while waiting:
        branches: dict[Any, list[T]] = defaultdict(list)
        for some in _chunks(waiting.pop(0), most, size_for):
            try:
                gradients = at_once(some)
            except Disagreement as found:
                for example, value in zip(some, found.values, strict=True):
                    branches[found.place, value].append(example)
                continue
            except Exception:
                if len(some) > 1:
                    waiting += _chunks(some, len(some) - 1)
                    continue
                gradients = []
            yield gradients or alone(some)
        waiting += branches.values()


def _chunks(examples: list[T], most: int, size_for: Callable[[int], int] = int) -> list[list[T]]:
    """Divide `examples` about evenly, into as few chunks as can be."""
    count = math.ceil(len(examples) / most)
    size = size_for(math.ceil(len(examples) / count)) if count else 1
    return [examples[first : first + size] for first in range(0, len(examples), size)]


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


# The loop


def _looped(network: Network, singles: list[Any], on_error: OnError) -> list[Contributions]:
    """Run each example on a copy of the model. A batch of None is one that could not be read."""
    stacks = [w.detach().new_full((len(singles), *w.shape), torch.nan) for w in network.trainable]
    keys = drawn_keys(len(singles)) if network.current.generators else [()] * len(singles)
    weights, shares = class_weights(network.task), torch.zeros(len(singles), dtype=torch.float64)
    for row, (single, key) in enumerate(zip(singles, keys, strict=True)):
        if single is None:
            continue
        try:
            own = network.fork()
            own.current.reseed(key)
            with network.containing_faults(), torch.enable_grad():
                loss = own.loss(tree_map_only(Tensor, Tensor.clone, single))
                found = gradients_of(loss, own.trainable)
            if weights:
                shares[row] = weights.shares(single[1][None])[0]
            for stack, gradient in zip(stacks, found, strict=True):
                stack[row] = 0 if gradient is None else gradient.detach()
        except Exception as error:
            on_error(error)
    gradients: list[Contributions] = [Dense(stack) for stack in stacks]
    return Weighted(gradients, shares) if weights else gradients
