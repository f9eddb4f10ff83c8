"""`Network`: a model and its task, ready to be trained or scored on one device."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_map

from fl_dp.base.config.schema import Config
from fl_dp.base.errors import InputError, RunError
from fl_dp.base.hugging_face import is_adapted, transformer_in
from fl_dp.data.examples import AnyExamples, Examples, Records
from fl_dp.privacy.choices import mechanism_of
from fl_dp.privacy.copying.generators import drawn_keys, seeded
from fl_dp.privacy.mechanism import key_torch
from fl_dp.privacy.randomness import Stream
from fl_dp.training.batch_norm import starting_model, statistics_in
from fl_dp.training.copies import Originals, Resident, WorkingCopy, has_stock_layers
from fl_dp.training.devices import (
    StrayTensors,
    arithmetic,
    choose_device,
    is_mixed,
    narrow_frozen_matrices,
    weight_type,
)
from fl_dp.training.kernels import Kernels
from fl_dp.training.layout import Arrays, Layout, Rows, kind_of
from fl_dp.training.models import copy_of
from fl_dp.training.tasks.base import Task
from fl_dp.training.tasks.builtin import Classification
from fl_dp.training.tasks.feeds import FedTask
from fl_dp.training.tasks.language import TokenTask
from fl_dp.training.tasks.supervised import Supervised, steps_of

# Changes how a model runs, while it is entered.
Patch = Callable[[nn.Module], AbstractContextManager[Any]]


@dataclass
class FastPaths:
    """Which quicker ways of training suit a network.

    Each is settled once, from the model, public shapes and made-up examples. If private values
    had a say, one unit's data would change how the others are trained.
    """

    # By the form of a batch: the model as a chain of known layers, or None (`chain_of`).
    chains: dict[Any, list[nn.Module] | None] = field(default_factory=dict)
    # By the form of an example: how DP-SGD stacks such examples, or None if vmap cannot run them.
    vmap: dict[Any, Any] = field(default_factory=dict)
    # Whether DP-SGD takes a transformer's examples in buckets (`trains_in_buckets`).
    buckets: bool = False
    # By the shape of a bucket in bfloat16, or of a client's batch: whether each place rounds alike.
    even_rounding: dict[Any, bool] = field(default_factory=dict)


class Network:
    """A model and a task. Each `load` replaces `module` and `task` with fresh copies.

    Attributes:
        layout: describes the arrays that `load` takes. They are the `whole` state dict, as Flower's
            clients exchange it, or else the released tensors alone.
        initial: the starting weights, as such arrays.
        batch_norm: what `model.batch_norm` came to, or None if the model has no such layer.
        resident: the tensors that are not among them.
        originals, current: what copies are made from, and the copy that runs now.
    """

    current: WorkingCopy

    def __init__(
        self,
        model: nn.Module,
        config: Config,
        task: Task | None = None,
        *,
        whole: bool = True,
        constants: Collection[str] = (),
    ) -> None:
        """`constants` names buffers to freeze."""
        self.device = choose_device(config.device)
        self.dtype: torch.dtype = getattr(torch, weight_type(config.precision))
        self._precision, self.mixed = config.precision, is_mixed(config.precision)
        mechanism = mechanism_of(config.dp)
        self.is_private, self.by_example = mechanism.private, mechanism.clips_examples
        if config.finetune.lora.rank and not is_adapted(model):
            raise InputError(
                "finetune.lora applies in a run of fl-dp's own. Here, wrap the model with peft."
            )
        model, self.batch_norm = starting_model(copy_of(model).to(self.device, self.dtype), config)
        if self.batch_norm == "freeze":
            constants = {*constants, *statistics_in(model)}

        layout = Layout.of(model, config.finetune.freeze, constants)
        # DP-SGD noises gradients, and buffers have none.
        self.whole_layout = layout.without_buffers() if self.by_example else layout
        self.layout = self.whole_layout if whole else self.whole_layout.released()
        self.keep_padding(layout.padding)
        self.trained_names = [slot.name for slot in self.layout.slots if not slot.is_buffer]

        state = model.state_dict(keep_vars=True)
        self.initial = [state[name].detach().cpu().numpy().copy() for name in self.layout.names]
        released = {id(state[slot.name]) for slot in layout.slots}
        for parameter in model.parameters():
            parameter.requires_grad_(id(parameter) in released)
        self._frozen_by_norm = {
            name: id(layer.running_mean) not in released
            for name, layer in model.named_modules()
            if issubclass(kind_of(layer), _NormBase)
            and getattr(layer, "track_running_stats", False)
        }
        # A tensor that travels is a NumPy array, and NumPy has no bfloat16.
        if self.mixed and not whole:
            narrow_frozen_matrices(model)
        travelling = {id(state[name]) for name in self.layout.names}
        self.resident = Resident({n: t for n, t in state.items() if id(t) not in travelling})

        self.fast_paths = FastPaths()
        # Watching for them slows every operation, so the checks set this to None if they met none.
        self.strays = None if self.device.type == "cpu" else StrayTensors(self.device)
        # Whether the task gives its loss only in training mode, as a detector does.
        self.loss_needs_training = False
        # The task's attributes that its copies change, and that are therefore not settings.
        self.task_counters: set[str] = set()
        # The globals that the checks saw change without effect.
        self.harmless_writes: set[str] = set()
        # The context of each example's passes. A node also turns a panic there into an `Exception`.
        self.containing_faults: Callable[[], AbstractContextManager[None]] = _without_exit
        # The context in which the model and the task give a loss.
        self.around_loss: Callable[[], AbstractContextManager[None]] = nullcontext

        self.has_stock_layers = has_stock_layers(model)
        loads_all = not self.resident.large and all(n in state for n, _ in model.named_buffers())
        is_reloadable = self.has_stock_layers and loads_all
        self.originals = Originals(model, task or Classification(), is_reloadable=is_reloadable)
        self._start()

    def keep_padding(self, rows: Rows) -> None:
        """Keep noise from these rows. Without noise, a model that trains one of them still does."""
        self.layout = replace(self.layout, padding=rows if self.is_private else ())

    # Copies

    @property
    def module(self) -> nn.Module:
        return self.current.module

    @property
    def task(self) -> Task:
        """The copy that goes with `module`. Setting it replaces the original."""
        return self.current.task

    @task.setter
    def task(self, task: Task) -> None:
        before = self.originals
        self.originals = Originals(before.model, task, is_reloadable=before.is_reloadable)
        self._renew()

    @property
    def given_task(self) -> Task:
        """The original, which never runs."""
        return self.originals.task

    @property
    def has_own_task(self) -> bool:
        return self.originals.has_own_task

    @property
    def is_copied(self) -> bool:
        """Whether anything needs a copy, as all code of the user's does."""
        return self.originals.copies_task

    @property
    def is_stock(self) -> bool:
        """Whether training runs torch's code alone, on a CPU."""
        return self.device.type == "cpu" and not self.is_copied

    def in_round(self, number: int | None) -> None:
        """Begin a round. Its copies follow any change that the user made to the task or loss."""
        self.originals.in_round(number)

    def keeping(self, objects: Collection[Any]) -> AbstractContextManager[None]:
        """Inside this, new copies hold these very `objects`, and not copies of them."""
        return self.originals.keeping(objects)

    @contextmanager
    def patched(self, patch: Patch) -> Iterator[None]:
        """Apply `patch` to `module`, and to each copy that replaces it."""
        self._patch: Patch | None = patch
        try:
            self._patching.enter_context(patch(self.module))
            yield
        finally:
            self._patch = None
            self._patching.close()

    def fork(self) -> "Network":
        """Return a copy for one example or one stack. Nothing that it does reaches this one."""
        made = object.__new__(Network)
        vars(made).update(vars(self), current=self.current.fork())
        return made

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Inside this, `module` is a copy even if it is stock, as an algorithm may alter it."""
        kept = self.current
        if not (self.originals.copies_model or self.by_example):
            self.current = kept.fork()
            self.set_mode(training=True)
        try:
            yield
        finally:
            self.current = kept

    def __getstate__(self) -> dict[str, Any]:
        """Another process gets the originals, and makes its own copies."""
        return vars(self) | dict.fromkeys(("current", "_patch", "_patching"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def _start(self) -> None:
        self._patch = None
        self._patching = ExitStack()
        self._renew()

    def _renew(self) -> None:
        self._patching.close()
        made, is_stock = self.originals.copy(), not self.originals.copies_model
        self.current = WorkingCopy(
            made, self.trained_names, self._frozen_by_norm, is_stock=is_stock
        )
        if isinstance(loss := getattr(self.task, "loss_function", None), nn.Module):
            # It may hold class weights.
            loss.to(self.device, self.dtype if self.dtype == torch.float64 else None)
        if self._patch:
            self._patching.enter_context(self._patch(self.module))

    # Weights and modes

    def load(self, arrays: Arrays, *, training: bool) -> None:
        """Start afresh from the weights `arrays`, in training mode or in eval mode."""
        if self.is_copied:
            self.task_counters.update(self.originals.changed_in(self.task))
            self._renew()
        state = self.tensors()
        with torch.no_grad():
            for name, array in zip(self.layout.names, arrays, strict=True):
                writeable = array if array.flags.writeable else array.copy()
                state[name].copy_(torch.from_numpy(writeable))
        self.resident.load_into(state)
        self.set_mode(training=training)

    def set_mode(self, *, training: bool) -> None:
        """Set the mode of all layers, but leave norms with frozen statistics in eval mode."""
        self.current.set_mode(training=training)

    def expect(self, examples: int) -> None:
        """Prepare for a batch. One example has no variance, so running statistics normalise it."""
        self.current.expect(examples)

    @property
    def trainable(self) -> list[Tensor]:
        return self.current.trainable

    @property
    def updating_norms(self) -> list[nn.Module]:
        """The layers whose running statistics are not frozen."""
        return [layer for layer, is_frozen in self.current.norms.items() if not is_frozen]

    def tensors(self) -> dict[str, Tensor]:
        return self.current.tensors()

    def vector(self) -> Tensor:
        """Return the released tensors as they are now, flat."""
        state = self.tensors()
        return torch.cat([state[slot.name].detach().reshape(-1) for slot in self.layout.slots])

    def state_dict(self, arrays: Arrays) -> dict[str, Tensor]:
        """Return the whole model that `arrays` stand for, with the resident tensors."""
        self.resident.verify()
        names = self.whole_layout.names
        found = self.layout.state_dict(arrays) | self.resident.values()
        for slot in self.whole_layout.slots:
            found |= {names[entry]: found[slot.name].clone() for entry in slot.entries[1:]}
        return {name: found[name] for name in names}

    # Passes

    @property
    def fed_task(self) -> FedTask | None:
        """The task, if it is a built-in one that feeds a pretrained model, with its own loss."""
        task = self.task
        if isinstance(task, Supervised) and task.feed is not None and task.loss_function is None:
            return task
        is_transformer = isinstance(task, TokenTask) and transformer_in(self.module) is not None
        return cast(FedTask, task) if is_transformer else None

    @property
    def kernels(self) -> Kernels:
        return self.current.kernels

    @contextmanager
    def arithmetic(self) -> Iterator[None]:
        """Set the precision, and move stray tensors. Every forward pass runs inside this."""
        strays = self.strays if self.is_copied else None
        with (
            arithmetic(self._precision, self.device),
            nullcontext() if strays is None else strays.moved(),
        ):
            yield

    def loss(self, batch: Any) -> Tensor:
        with self.arithmetic(), self.around_loss():
            return self.task.loss(self.module, batch)

    def gradients(self, loss: Tensor) -> list[Tensor]:
        """Return those of the trainable tensors, with zeros for any that `loss` does not reach."""
        gradients = gradients_of(loss, self.trainable, is_stock=not self.is_copied)
        pairs = zip(self.trainable, gradients, strict=True)
        return [torch.zeros_like(weight) if found is None else found for weight, found in pairs]

    def flat_gradient(self, loss: Tensor) -> Tensor:
        return torch.cat([part.reshape(-1) for part in self.gradients(loss)])

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        """Make dropout and augmentation repeatable, and leave the caller's generators alone."""
        self.current.reseed([seed])
        return seeded(seed, self.device)

    @contextmanager
    def keyed(self, stream: Stream) -> Iterator[None]:
        """Do as `seeded` does, with draws that are as hard to guess as those of `stream`."""
        with seeded(int(stream.uniform(1)[0] * 2**32), self.device):
            key_torch(stream, self.device)
            if self.current.generators:
                self.current.reseed(*drawn_keys(1))
            yield

    # Batches

    def batch(self, examples: AnyExamples) -> Any:
        """Return all of `examples` as one batch for the task, reading them if need be."""
        if isinstance(examples, Examples):
            pair = [self._moved(examples.inputs), self._moved(examples.targets)]
            # A slice is a view of the data, and the user's code may write to it.
            return [part.clone() for part in pair] if self.is_copied else pair
        return self.moved(self.task.collate(examples.read()))

    def trial_batch(self, examples: AnyExamples) -> Any:
        """Return a batch that shares no memory with `examples`, even for a stock layer to spoil."""
        return self.batch(examples[np.arange(len(examples))])

    def batch_apart(self, examples: Records) -> Any:
        """Return a batch that a copy of the task has collated, so that the task keeps nothing."""
        task = self.current.fork_task() if self.has_own_task else self.task
        return self.moved(task.collate(examples.read()))

    def on_device(self, examples: Examples) -> Examples:
        return Examples(self._moved(examples.inputs), self._moved(examples.targets))

    def moved(self, batch: Any) -> Any:
        """Return `batch` on the model's device, with floats in the model's type."""
        return tree_map(self._moved, batch, is_leaf=lambda part: isinstance(part, PackedSequence))

    def _moved(self, part: Any) -> Any:
        if isinstance(part, Tensor):
            return part.to(self.device, self.dtype if part.is_floating_point() else None)
        if isinstance(part, PackedSequence) and part.data.is_floating_point():
            part = part.to(self.dtype)
        # Such as a tokeniser's batch, or a graph.
        return part.to(self.device) if hasattr(part, "to") else part


def gradients_of(loss: Tensor, weights: Sequence[Tensor], *, is_stock: bool = False) -> list[Any]:
    """Return the dense gradient of each of `weights`, or None for one that gets none."""
    found: Sequence[Tensor | None]
    if not all(weight.requires_grad for weight in weights):
        # An algorithm has frozen some for this client.
        moving = [weight for weight in weights if weight.requires_grad]
        theirs = iter(gradients_of(loss, moving, is_stock=is_stock) if moving else ())
        return [next(theirs) if weight.requires_grad else None for weight in weights]
    if is_stock or not any(map(_may_reenter, steps_of(loss))):
        found = torch.autograd.grad(loss, weights, allow_unused=True)
    else:
        try:
            torch.autograd.backward(loss)
            found = [weight.grad for weight in weights]
        finally:
            for weight in weights:
                weight.grad = None
    return [each.to_dense() if each is not None and each.is_sparse else each for each in found]


def _may_reenter(step: Any) -> bool:
    """Reentrant checkpoints and reversible layers hide their weights from `autograd.grad`."""
    if not isinstance(step, BackwardCFunction):
        return False
    home: str = type(step)._forward_cls.__module__  # type: ignore[attr-defined]
    return home == "torch.utils.checkpoint" or not home.startswith(("torch.", "fl_dp."))


@contextmanager
def _without_exit() -> Iterator[None]:
    try:
        yield
    except SystemExit as error:
        raise RunError(f"The code called sys.exit({error.code!r}).") from error
