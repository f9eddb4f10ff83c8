"""A model ready for use: on its device, with its task, and with what of it travels."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from operator import attrgetter
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from fl_dp.base.config.schema import Config
from fl_dp.base.errors import InputError, RunError
from fl_dp.base.hugging_face import is_adapted, is_conv1d, transformer_in
from fl_dp.data.examples import AnyExamples, Examples, Records
from fl_dp.privacy.choices import mechanism_of
from fl_dp.privacy.copying.generators import Key, drawn_keys, seeded, state_of
from fl_dp.privacy.copying.template import ATOMS, Copy, Template
from fl_dp.privacy.mechanism import key_torch
from fl_dp.privacy.randomness import Stream
from fl_dp.training.kernels import Kernels
from fl_dp.training.layout import Arrays, Layout, Rows, kind_of
from fl_dp.training.models import copy_of, load_weights
from fl_dp.training.resident import Resident, has_global_hooks, is_stock_layer
from fl_dp.training.tasks.base import Task
from fl_dp.training.tasks.builtin import Classification
from fl_dp.training.tasks.feeds import FedTask
from fl_dp.training.tasks.language_model import LanguageModel
from fl_dp.training.tasks.outputs import steps_of
from fl_dp.training.tasks.supervised import Supervised

_MATRIX_LAYERS = nn.Linear | nn.Embedding | nn.Conv1d | nn.Conv2d | nn.Conv3d


def is_mixed(precision: str) -> bool:
    """Whether the arithmetic is coarser than the weights that train."""
    return precision == "bfloat16"


def weight_type(precision: str) -> str:
    return "float32" if is_mixed(precision) else precision


def arithmetic(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    """For forward passes. Clipping and noise must stay outside it."""
    if not is_mixed(precision):
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


def narrow_frozen_matrices(model: nn.Module) -> None:
    """Biases and norms are small, and stay as they are."""
    for layer in model.modules():
        is_matrix = isinstance(layer, _MATRIX_LAYERS) or is_conv1d(layer)
        weight = layer._parameters.get("weight") if is_matrix else None
        if weight is not None and not weight.requires_grad:
            weight.data = weight.data.bfloat16()


class Strays(TorchFunctionMode):
    """An operation that fails on tensors in both places is tried again with all on the GPU.

    fl-dp chose the device, and class weights may be in a closure or a global, out of its reach.
    """

    def __init__(self, device: torch.device, met: set[str]) -> None:
        """`met` gains the name of each such operation."""
        self._device, self._met = device, met

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        try:
            return function(*args, **kwargs)
        except RuntimeError:
            name = getattr(function, "__name__", "")
            places = {t.device.type for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)}
            # A write would go to the moved copy, and be lost.
            writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
            targets = tree_leaves(args[:1] if writes else kwargs.get("out"))
            if len(places) < 2 or any(isinstance(t, Tensor) and t.is_cpu for t in targets):
                raise
        self._met.add(name)
        args, kwargs = tree_map_only(Tensor, lambda t: t.to(self._device), (args, kwargs))
        return function(*args, **kwargs)


def gradients_of(loss: Tensor, weights: Sequence[Tensor], *, stock: bool = False) -> list[Any]:
    """Dense, and None for a weight that gets none. A `stock` loss ran none of the user's code."""
    found: Sequence[Tensor | None]
    if stock or not any(map(_may_reenter, steps_of(loss))):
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


# Changes how a model runs, while it is entered.
Patch = Callable[[nn.Module], AbstractContextManager[Any]]
_Pair = tuple[nn.Module | None, Task]
_NAME = "The model, the task or the loss"
_OF_A_COPY = {"module", "trainable", "running_norms", "_copy", "_template", "_layers", "_kernels"}
_OF_A_COPY |= {"_fixed_tensors", "_patches", "_patched", "_as_loaded", "_task_as_loaded"}


def choose_device(setting: str) -> torch.device:
    if setting == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda")
    if setting == "cuda":
        raise InputError("device=cuda, but PyTorch finds no GPU. Use device=cpu.")
    return torch.device("cpu")


class Network:
    """A model and a task that never run. Each `load` makes `module` and `task` new copies of them.

    Stock layers under a built-in task keep nothing beside their state dict, and need no copy.

    `layout` describes the arrays that come and go. They are the `whole` state dict, as Flower's
    clients exchange it, or else the released tensors alone, while the rest stay `resident`.
    """

    def __init__(
        self,
        model: nn.Module,
        config: Config,
        task: Task | None = None,
        *,
        whole: bool = True,
        constants: Collection[str] = (),
    ) -> None:
        """`constants` are buffers to freeze."""
        self.device = choose_device(config.device)
        self.dtype: torch.dtype = getattr(torch, weight_type(config.precision))
        self._precision, self.mixed = config.precision, is_mixed(config.precision)
        if config.finetune.lora.rank and not is_adapted(model):
            raise InputError(
                "finetune.lora applies in a run of fl-dp's own. Here, wrap the model with peft."
            )
        self._model = self.module = copy_of(model).to(self.device, self.dtype)
        if config.finetune.weights:
            load_weights(self.module, config.finetune.weights)
        self._given_task = task or Classification()
        layout = Layout.of(self.module, config.finetune.freeze, constants)
        # DP-SGD noises gradients, and buffers have none.
        self.by_example = mechanism_of(config.dp).clips_examples
        self.whole_layout = layout.without_buffers() if self.by_example else layout
        self.layout = self.whole_layout if whole else self.whole_layout.released()
        self.is_private = mechanism_of(config.dp).private
        self.keep_padding(layout.padding)

        state = self.module.state_dict(keep_vars=True)
        self.initial = [state[name].detach().cpu().numpy().copy() for name in self.layout.names]
        released = {id(state[slot.name]) for slot in layout.slots}
        for parameter in self.module.parameters():
            parameter.requires_grad_(id(parameter) in released)
        # Those that travel do so as NumPy's arrays, which have no such type.
        if self.mixed and not whole:
            narrow_frozen_matrices(self.module)
        travelling = {id(state[name]) for name in self.layout.names}
        self.resident = Resident(
            {name: tensor for name, tensor in state.items() if id(tensor) not in travelling}
        )
        layers = list(self.module.modules())
        self.has_stock_layers = (
            not has_global_hooks()
            and all(is_stock_layer(layer) and "forward" not in vars(layer) for layer in layers)
            # Such as the activation of a transformer's layer.
            and not Template(self.module, _NAME, owned=state.values()).code
        )
        unsaved = any(name not in state for name, _ in self.module.named_buffers())
        self._loads_all = not unsaved and not self.resident.large
        # Around each example's passes. A node also turns a panic there into an `Exception`.
        self.containing_faults: Callable[[], AbstractContextManager[None]] = _without_exit
        # By the form of a batch, the model as a chain of known layers, and whether vmap runs it.
        self.chains: dict[Any, list[nn.Module] | None] = {}
        self.vectorisable: dict[Any, bool] = {}
        # Whether DP-SGD runs in buckets, which a trial decides, and which of their shapes may.
        self.bucketed = False
        self.steady_shapes: dict[Any, bool] = {}
        # The task's numbers and texts that a copy has changed, and so are not settings.
        self.task_counters: set[str] = set()
        # The globals that a trial saw change without effect.
        self.harmless_writes: set[str] = set()
        # The operations that have met tensors on the CPU, or None if a trial saw none do so.
        self.strays: set[str] | None = None if self.device.type == "cpu" else set()
        # Whether the task's loss can be had only in training mode, as a detector's can.
        self.loss_needs_training = False
        # A copy's tensors and layers are found by their names.
        self.trained_names = [slot.name for slot in self.layout.slots if not slot.is_buffer]
        self._frozen_by_norm = {
            name: id(layer.running_mean) not in released
            for name, layer in self.module.named_modules()
            if issubclass(kind_of(layer), _NormBase)
            and getattr(layer, "track_running_stats", False)
        }
        self._begin()

    def keep_padding(self, rows: Rows) -> None:
        """Without noise they need no keeping, and a model that trains one still does."""
        self.layout = replace(self.layout, padding=rows if self.is_private else ())

    def _begin(self) -> None:
        self._round: int | None = None
        self._patches: list[Patch] = []
        self._patched = ExitStack()
        self._as_loaded: Template[Any] | None = None
        self._task_as_loaded: Template[Task] | None = None
        self._take(Copy((self._model, self._given_task), []))
        self.task = self._given_task

    def __getstate__(self) -> dict[str, Any]:
        """Another process gets the model that never ran, and makes its own copies."""
        return {key: value for key, value in vars(self).items() if key not in _OF_A_COPY}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._begin()

    @property
    def task(self) -> Task:
        """The copy that goes with `module`. Setting it gives a new task to be copied."""
        return self._copy.value[1]

    @task.setter
    def task(self, task: Task) -> None:
        self._given_task = task
        self.has_own_task = not type(task).__module__.startswith("fl_dp.")
        is_supervised = isinstance(task, Supervised) and not self.has_own_task
        self.copies_model = not (self.has_stock_layers and is_supervised and self._loads_all)
        self.is_copied = self.copies_model or getattr(task, "loss_function", None) is not None
        # Whether training runs none of the user's code, and so draws from torch's generator alone.
        self.is_stock = self.device.type == "cpu" and not self.is_copied
        self._template: Template[_Pair] | None = None
        self._take(self._fresh() if self.is_copied else Copy((self._model, task), []))

    @property
    def given_task(self) -> Task:
        """The one that never runs."""
        return self._given_task

    def in_round(self, number: int | None) -> None:
        """The user may change the task or the loss between rounds, and later copies follow."""
        if number is None or number != self._round:
            self._round, self._template = number, None

    def template(self, kept: Collection[Any] = ()) -> Template[_Pair]:
        pair = self._model if self.copies_model else None, self._given_task
        tensors = self._model.state_dict(keep_vars=True).values()
        return Template(pair, _NAME, owned=tensors, kept=kept)

    @contextmanager
    def keeping(self, objects: Collection[Any]) -> Iterator[None]:
        """Copies that are made inside hold these very `objects`."""
        self._template = self.template(objects)
        try:
            yield
        finally:
            self._template = None

    @contextmanager
    def patched(self, patch: Patch) -> Iterator[None]:
        """It holds for `module`, and for each copy that takes its place."""
        self._patches.append(patch)
        try:
            self._patch()
            yield
        finally:
            self._patches.remove(patch)
            self._patch()

    def fork(self) -> "Network":
        """A copy as it is now, for one example or one stack. Nothing it does reaches this one."""
        self._as_loaded = self._as_loaded or self.snapshot()
        made = object.__new__(Network)
        vars(made).update(vars(self))
        made._take(self._as_loaded.copy())
        return made

    def snapshot(self) -> Template[Any]:
        return Template((self.module, self.task), _NAME, owned=self.tensors().values())

    @property
    def draws(self) -> bool:
        """Whether the model, the task or the loss has a random generator of its own."""
        return bool(self._copy.generators)

    def reseed(self, key: Key) -> None:
        self._copy.reseed(key)

    @contextmanager
    def without_own_draws(self) -> Iterator[None]:
        """For a stack, all of whose members would get the same ones."""
        before = [state_of(generator) for generator, _ in self._copy.generators]
        yield
        if before != [state_of(generator) for generator, _ in self._copy.generators]:
            raise RuntimeError("The model takes randomness from a generator of its own.")

    def _fresh(self) -> Copy[_Pair]:
        self._template = self._template or self.template()
        made = self._template.copy()
        if isinstance(loss := getattr(made.value[1], "loss_function", None), nn.Module):
            # Such as its class weights.
            loss.to(self.device, self.dtype if self.dtype == torch.float64 else None)
        return made

    def _take(self, made: Copy[_Pair]) -> None:
        self._copy = made
        self._kernels: Kernels | None = None
        self._as_loaded = self._task_as_loaded = None
        self.module = self._model if made.value[0] is None else made.value[0]
        state = self.module.state_dict(keep_vars=True)
        self.trainable = [state[name] for name in self.trained_names]
        # A scripted model has no `get_submodule`.
        self.running_norms = [
            attrgetter(n)(self.module) if n else self.module for n in self._frozen_by_norm
        ]
        self._layers = [] if self.module is not self._model else list(self.module.modules())
        # A layer may replace its tensors as it runs, so the lookup is kept only where none can.
        is_fixed = self._layers and not list(self.module.buffers())
        self._fixed_tensors = state if is_fixed else None

    def _renew(self) -> None:
        given = getattr(self._given_task, "__dict__", {}) if self.has_own_task else {}
        for key, value in given.items():
            now = vars(self.task).get(key)
            is_plain = type(value) in ATOMS or type(value) is tuple
            if is_plain and (type(now) is not type(value) or repr(now) != repr(value)):
                self.task_counters.add(key)
        if self.copies_model:
            self._patched.close()
            self._take(self._fresh())
            self._patch()
        elif self.is_copied:
            self._copy = self._fresh()
        self._as_loaded = self._task_as_loaded = None

    def _patch(self) -> None:
        self._patched.close()
        for patch in self._patches:
            self._patched.enter_context(patch(self.module))

    @property
    def fed_task(self) -> FedTask | None:
        """The task, if it is a built-in one with its own loss, and has a feed."""
        task = self.task
        if isinstance(task, Supervised) and task.feed is not None and task.loss_function is None:
            return task
        is_transformer = isinstance(task, LanguageModel) and transformer_in(self.module) is not None
        return cast(FedTask, task) if is_transformer else None

    @property
    def kernels(self) -> Kernels:
        self._kernels = self._kernels or Kernels(self.module)
        return self._kernels

    @property
    def trainable_layers(self) -> list[nn.Module]:
        return [
            layer
            for layer in self.module.modules()
            if any(weight.requires_grad for weight in layer.parameters(recurse=False))
        ]

    def arithmetic(self) -> AbstractContextManager[Any]:
        """Every forward pass runs inside this."""
        if self.strays is None or not self.is_copied:
            return arithmetic(self._precision, self.device)
        return self._arithmetic_with_strays(self.strays)

    @contextmanager
    def _arithmetic_with_strays(self, met: set[str]) -> Iterator[None]:
        with arithmetic(self._precision, self.device), Strays(self.device, met):
            yield

    def loss(self, batch: Any) -> Tensor:
        with self.arithmetic():
            return self.task.loss(self.module, batch)

    def gradients(self, loss: Tensor) -> list[Tensor]:
        """Of the trainable tensors, with zeros for any that `loss` does not reach."""
        found = gradients_of(loss, self.trainable, stock=not self.is_copied)
        pairs = zip(self.trainable, found, strict=True)
        return [torch.zeros_like(weight) if each is None else each for weight, each in pairs]

    def flat_gradient(self, loss: Tensor) -> Tensor:
        return torch.cat([part.reshape(-1) for part in self.gradients(loss)])

    def load(self, arrays: Arrays, *, training: bool) -> None:
        self._renew()
        state = self.tensors()
        with torch.no_grad():
            for name, array in zip(self.layout.names, arrays, strict=True):
                state[name].copy_(
                    torch.from_numpy(array if array.flags.writeable else array.copy())
                )
        self.resident.load_into(state)
        self.set_mode(training=training)

    def set_mode(self, *, training: bool) -> None:
        self._as_loaded = None
        # Setting the mode takes far longer than looking at it.
        if not self._layers or any(layer.training != training for layer in self._layers):
            self.module.train(training)
        for layer, frozen in zip(self.running_norms, self._frozen_by_norm.values(), strict=True):
            if frozen:
                layer.eval()

    def expect(self, examples: int) -> None:
        """In training, one example has no variance, so it is normalised by running statistics."""
        for layer in self.updating_norms if examples < 2 else ():
            layer.eval()

    @property
    def updating_norms(self) -> list[nn.Module]:
        pairs = zip(self.running_norms, self._frozen_by_norm.values(), strict=True)
        return [layer for layer, frozen in pairs if not frozen]

    def tensors(self) -> dict[str, Tensor]:
        return self._fixed_tensors or self.module.state_dict(keep_vars=True)

    def vector(self) -> Tensor:
        """The released tensors as they are now, flat."""
        state = self.tensors()
        return torch.cat([state[slot.name].detach().reshape(-1) for slot in self.layout.slots])

    def state_dict(self, arrays: Arrays) -> dict[str, Tensor]:
        """The whole model that `arrays` stand for."""
        self.resident.verify()
        names = self.whole_layout.names
        found = self.layout.state_dict(arrays) | self.resident.values()
        for slot in self.whole_layout.slots:
            found |= {names[entry]: found[slot.name].clone() for entry in slot.entries[1:]}
        return {name: found[name] for name in names}

    def on_device(self, examples: Examples) -> Examples:
        return Examples(self._moved(examples.inputs), self._moved(examples.targets))

    def batch(self, examples: AnyExamples) -> Any:
        """All of `examples`, read if need be, as the task wants them."""
        if isinstance(examples, Examples):
            pair = [self._moved(examples.inputs), self._moved(examples.targets)]
            # A slice is a view of the data, and the user's code may write to it.
            return [part.clone() for part in pair] if self.is_copied else pair
        return self.moved(self.task.collate(examples.read()))

    def batch_apart(self, examples: Records) -> Any:
        """The same by a copy of the task, so that its `collate` keeps nothing of them."""
        if not self.has_own_task:
            return self.batch(examples)
        self._task_as_loaded = self._task_as_loaded or Template(self.task, _NAME)
        return self.moved(self._task_as_loaded.seeded_copy().collate(examples.read()))

    def moved(self, batch: Any) -> Any:
        """To the model's device, with floats in its type."""
        return tree_map(self._moved, batch, is_leaf=lambda part: isinstance(part, PackedSequence))

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        """Make dropout and augmentation repeatable, and leave the caller's generators alone."""
        self.reseed([seed])
        return seeded(seed, self.device)

    @contextmanager
    def keyed(self, stream: Stream) -> Iterator[None]:
        """The same, with draws that are as hard to guess as those of `stream`."""
        with seeded(int(stream.uniform(1)[0] * 2**32), self.device):
            key_torch(stream, self.device)
            if self.draws:
                self.reseed(*drawn_keys(1))
            yield

    def _moved(self, part: Any) -> Any:
        if isinstance(part, Tensor):
            return part.to(self.device, self.dtype if part.is_floating_point() else None)
        if isinstance(part, PackedSequence) and part.data.is_floating_point():
            part = part.to(self.dtype)
        # Such as a tokeniser's batch, or a graph.
        return part.to(self.device) if hasattr(part, "to") else part


@contextmanager
def _without_exit() -> Iterator[None]:
    try:
        yield
    except SystemExit as error:
        raise RunError(f"The code called sys.exit({error.code!r}).") from error
