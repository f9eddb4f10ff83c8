"""Which trainer suits a model, if any can run it exactly."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from xxhash import xxh3_128

from fl_dp.base.config.schema import TrainConfig
from fl_dp.base.errors import InputError, cause_of
from fl_dp.data.examples import AnyExamples, Examples
from fl_dp.privacy.copying.pickling import is_plain
from fl_dp.training.chain import chain_of
from fl_dp.training.local import epoch_orders, train
from fl_dp.training.network import Network
from fl_dp.training.resident import digest_of
from fl_dp.training.stacked.chained import ChainTrainer
from fl_dp.training.stacked.single_step import SingleStepTrainer
from fl_dp.training.stacked.vectorised import KeyedDropout, VectorisedTrainer

# A warm-up or a slow annealing shows only after many steps.
_MOST_STEPS = 1000


def writes_state(network: Network, sample: Examples) -> bool:
    """Even the same value again, since other examples might give another."""
    network.load(network.initial, training=True)
    before = _state(network)
    marks = list(map(_mark, before))
    _loss(network, sample)
    return marks != list(map(_mark, _state(network)))


def state_changes_loss(network: Network, sample: Examples) -> bool:
    """Whether it does so as one batch comes again and again."""
    if not writes_state(network, sample):
        return False
    network.load(network.initial, training=True)
    first, left = _loss(network, sample), _values(network)
    for _ in range(_MOST_STEPS):
        loss = _loss(network, sample)
        if math.isfinite(first) and not math.isclose(loss, first, rel_tol=1e-5):
            return True
        before, left = left, _values(network)
        if before == left:
            break
    return False


def views_state(network: Network) -> bool:
    """Whether an attribute is a view of a tensor of the state dict."""
    network.load(network.initial, training=True)
    state = {id(tensor): tensor for tensor in network.tensors().values()}
    others = [part for part in network.snapshot().arrays if id(part) not in state]
    return not _storages(state.values()).isdisjoint(_storages(others))


def _storages(parts: Iterable[object]) -> set[torch.UntypedStorage]:
    return {p.untyped_storage() for p in parts if isinstance(p, Tensor) and is_plain(p)}


def _loss(network: Network, sample: Examples) -> float:
    # A copy, since a model may write to its inputs.
    with KeyedDropout(None):
        return network.loss(network.batch(sample[torch.arange(len(sample))])).item()


def _state(network: Network) -> list[object]:
    """All that the model, the task and the loss hold, but for large or trainable weights."""
    template, state = network.snapshot(), network.tensors()
    apart = {*map(id, network.trainable), *(id(state[name]) for name in network.resident.large)}
    return [template.pickled, *(part for part in template.arrays if id(part) not in apart)]


def _mark(part: object) -> object:
    """A write through `.data` shows only in the value."""
    return (id(part), part._version, _value(part)) if isinstance(part, Tensor) else _value(part)


def _values(network: Network) -> list[str]:
    return list(map(_value, _state(network)))


def _value(part: object) -> str:
    if isinstance(part, np.ndarray | bytes):
        return xxh3_128(part if isinstance(part, bytes) else part.tobytes()).hexdigest()
    if not isinstance(part, Tensor) or part.is_meta or is_lazy(part):
        return repr(part)
    return digest_of(*part.unbind()) if part.is_nested else digest_of(part.to_dense())


Trainer = ChainTrainer | VectorisedTrainer | SingleStepTrainer

_TRIAL_ROWS, _MOST_TRIAL_ROWS = 4, 4096
_KEEPS_STATE = "the model keeps state from one step to the next"


def choose_trainer(
    network: Network,
    examples: AnyExamples,
    settings: TrainConfig,
    *,
    made_up: bool = False,
    dropout: bool = True,
) -> Trainer:
    """With `made_up`, the trial is on made-up examples alone, so that no client's can sway it.

    It then also refuses a model that writes to any state, which no trial can show to be harmless.
    A stack's `dropout` has other masks than a client alone. So allow it only where the form of the
    data, which one client can change, does not decide between the two.
    """
    if network.mixed:
        raise cannot_batch("in bfloat16, a client's rounding would follow from its chunk")
    if settings.schedule != "constant":
        raise cannot_batch("under train.schedule, clients of unequal size have unequal rates")
    if not isinstance(examples, Examples):
        if network.fed_task is None:
            raise cannot_batch("its examples are lazy, or not (input, label) pairs of one shape")
        trainer = SingleStepTrainer(network, network.fed_task, examples, settings)
        if obstacle := trainer.obstacle():
            raise cannot_batch(obstacle)
        return trainer
    if chained := chain_trainer(network, examples, settings):
        return chained
    if not chain_of(network, examples):
        obstacle = _obstacle(network, _like(examples), True, dropout)
        # A model may not take made-up examples. Real ones come second: extreme rows can fail it.
        if obstacle and not made_up:
            obstacle = _obstacle(network, examples[:_TRIAL_ROWS], False, dropout)
        if made_up and not obstacle and _writes_at_some_length(network, examples, settings):
            obstacle = _KEEPS_STATE
        if obstacle:
            raise cannot_batch(obstacle)
    return VectorisedTrainer(network, examples, settings, dropout)


def chain_trainer(
    network: Network, examples: Examples, settings: TrainConfig
) -> ChainTrainer | None:
    plain_sgd = settings.optimizer == "sgd" and not settings.momentum and not settings.proximal_mu
    if not plain_sgd or settings.schedule != "constant" or examples.targets.is_floating_point():
        return None
    layers = chain_of(network, examples)
    return ChainTrainer(network, examples, settings, layers) if layers else None


def cannot_batch(obstacle: str) -> InputError:
    return InputError(
        f"engine=batched cannot run this exactly: {obstacle}. Use engine=inprocess or engine=auto."
    )


def _writes_at_some_length(network: Network, examples: Examples, settings: TrainConfig) -> bool:
    """A model may keep statistics only of a full batch, or treat a single example apart."""
    if views_state(network):
        # A step writes to them, but in a stack they would not follow the client's own weights.
        return True
    for rows in {1, _TRIAL_ROWS, min(settings.batch_size, _MOST_TRIAL_ROWS)}:
        try:
            if writes_state(network, _like(examples, rows)):
                return True
        except Exception:
            # Many models fail on a batch of one, and then no client has one.
            if rows > 1:
                return True
    return False


def _like(examples: Examples, rows: int = _TRIAL_ROWS) -> Examples:
    generator = torch.Generator().manual_seed(0)

    def drawn(like: torch.Tensor) -> torch.Tensor:
        values = torch.rand(rows, *like.shape[1:], generator=generator)
        return (values if like.is_floating_point() else values > 0.25).to(like.dtype)

    return Examples(drawn(examples.inputs), drawn(examples.targets))


def _obstacle(network: Network, sample: Examples, must_show: bool, dropout: bool) -> str | None:
    """Why a few vectorised steps would not be what one client takes alone."""
    for slot in network.layout.slots:
        if slot.is_buffer:
            return f"the buffer {slot.name} is not frozen"
    settings = TrainConfig(batch_size=2, lr=0.01)
    order = epoch_orders(len(sample), settings, np.random.default_rng(0))
    network.load(network.initial, training=True)
    start = network.vector()
    try:
        trainer = VectorisedTrainer(network, sample, settings, dropout)
        updates = trainer.updates([order, order], len(sample))
    except Exception as error:
        if "randomness" in str(error):
            return "the model draws random numbers, other than for plain dropout"
        return f"torch.func.vmap stops at {cause_of(error).splitlines()[0].rstrip('.')}"
    together = torch.cat([update.dense()[0].reshape(-1) for update in updates])
    with KeyedDropout(None):
        alone = train(network, network.initial, sample, settings, np.random.default_rng(0)) - start
    if must_show and not 0 < alone.norm() < torch.inf:
        return "a trial shows nothing of how the model trains"
    if (together - alone).norm() > 1e-3 * alone.norm() + 1e-6 * start.norm():
        return _KEEPS_STATE
    return _KEEPS_STATE if state_changes_loss(network, sample) else None
