"""A model ready for use: on its device, with its task, and with what of it travels."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_map

from fl_dp.config.schema import Config
from fl_dp.data.examples import AnyExamples, Examples
from fl_dp.errors import InputError
from fl_dp.learning.attributes import Attributes
from fl_dp.learning.generators import seeded
from fl_dp.learning.layout import Arrays, Layout
from fl_dp.learning.models import copy_of, load_weights
from fl_dp.learning.precision import arithmetic, is_mixed, narrow_frozen_matrices, weight_type
from fl_dp.learning.products import Kernels
from fl_dp.learning.resident import Resident, has_global_hooks, is_stock_layer
from fl_dp.pretrained.libraries import is_adapted, transformer_in
from fl_dp.privacy.choices import mechanism_of
from fl_dp.tasks.base import Task
from fl_dp.tasks.classification import Classification
from fl_dp.tasks.feeds import FedTask
from fl_dp.tasks.language_model import LanguageModel
from fl_dp.tasks.supervised import Supervised


def choose_device(setting: str) -> torch.device:
    if setting == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda")
    if setting == "cuda":
        raise InputError("device=cuda, but PyTorch finds no GPU. Use device=cpu.")
    return torch.device("cpu")


class Network:
    """A copy of `model` that many clients use in turn. `load` erases what the last one left.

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
        volatile: Collection[str] = (),
    ) -> None:
        """`constants` are buffers to freeze; `volatile`, frozen tensors that training changes."""
        self.device = choose_device(config.device)
        self.dtype: torch.dtype = getattr(torch, weight_type(config.precision))
        self._precision, self.mixed = config.precision, is_mixed(config.precision)
        if config.finetune.lora.rank and not is_adapted(model):
            raise InputError(
                "finetune.lora applies in a run of fl-dp's own. Here, wrap the model with peft."
            )
        self.module = copy_of(model).to(self.device, self.dtype)
        if config.finetune.weights:
            load_weights(self.module, config.finetune.weights)
        self.task = task or Classification()
        layout = Layout.of(self.module, config.finetune.freeze, constants)
        # DP-SGD noises gradients, and buffers have none.
        self.by_example = mechanism_of(config.dp).clips_examples
        self.whole_layout = layout.without_buffers() if self.by_example else layout
        self.layout = self.whole_layout if whole else self.whole_layout.released()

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
            {name: tensor for name, tensor in state.items() if id(tensor) not in travelling},
            {*volatile, *constants},
        )
        self.trainable = [state[slot.name] for slot in self.layout.slots if not slot.is_buffer]
        # A layer may replace its buffer as it runs, so only without any can the lookup be kept.
        self._fixed_tensors = None if list(self.module.buffers()) else state
        self._layers = list(self.module.modules())
        self.has_stock_layers = not has_global_hooks() and all(
            is_stock_layer(layer) and "forward" not in vars(layer) for layer in self._layers
        )
        # Whether training runs none of the user's code, and so draws from torch's generator alone.
        self.is_stock = (
            self.device.type == "cpu"
            and isinstance(self.task, Supervised)
            and type(self.task).__module__.startswith("fl_dp.")
            and self.task.loss_function is None
            and self.has_stock_layers
        )
        keeps_more = not self.is_stock or any(
            n not in state for n, _ in self.module.named_buffers()
        )
        self.attributes = Attributes(self.module if keeps_more else None)
        # Around each example's passes. A node turns an exit or a panic there into an `Exception`.
        self.containing_faults: Callable[[], AbstractContextManager[None]] = nullcontext
        # By the form of a batch, the model as a chain of known layers, and whether vmap runs it.
        self.chains: dict[Any, list[nn.Module] | None] = {}
        self.vectorisable: dict[Any, bool] = {}
        # Whether DP-SGD runs in buckets, which a trial decides, and which of their shapes may.
        self.bucketed = False
        self.steady_shapes: dict[Any, bool] = {}
        self.running_norms = [
            layer
            for layer in self.module.modules()
            if isinstance(layer, _NormBase) and layer.track_running_stats
        ]
        self._frozen_norms = [n for n in self.running_norms if id(n.running_mean) not in released]

    def __getstate__(self) -> dict[str, Any]:
        """A copy takes the attributes that it finds for the initial ones."""
        self.attributes.restore(modes=True)
        return vars(self)

    @property
    def fed_task(self) -> FedTask | None:
        """The task, if it is a built-in one with its own loss, and has a feed."""
        task = self.task
        if isinstance(task, Supervised) and task.feed is not None and task.loss_function is None:
            return task
        is_transformer = isinstance(task, LanguageModel) and transformer_in(self.module) is not None
        return cast(FedTask, task) if is_transformer else None

    @cached_property
    def kernels(self) -> Kernels:
        return Kernels(self.module)

    @cached_property
    def trainable_layers(self) -> list[nn.Module]:
        return [
            layer
            for layer in self.module.modules()
            if any(weight.requires_grad for weight in layer.parameters(recurse=False))
        ]

    def arithmetic(self) -> AbstractContextManager[Any]:
        """Every forward pass runs inside this."""
        return arithmetic(self._precision, self.device)

    def loss(self, batch: Any) -> Tensor:
        with self.arithmetic():
            return self.task.loss(self.module, batch)

    def load(self, arrays: Arrays, *, training: bool) -> None:
        self.attributes.restore(modes=True)
        state = self.tensors()
        with torch.no_grad():
            for name, array in zip(self.layout.names, arrays, strict=True):
                state[name].copy_(
                    torch.from_numpy(array if array.flags.writeable else array.copy())
                )
        self.resident.restore(state)
        # Setting the mode takes far longer than looking at it.
        if not self.is_stock or any(layer.training != training for layer in self._layers):
            self.module.train(training)
        for layer in self._frozen_norms:
            layer.eval()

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
            return [self._moved(examples.inputs), self._moved(examples.targets)]
        return self.moved(self.task.collate(examples.read()))

    def moved(self, batch: Any) -> Any:
        """To the model's device, with floats in its type."""
        return tree_map(self._moved, batch, is_leaf=lambda part: isinstance(part, PackedSequence))

    def seeded(self, seed: int) -> AbstractContextManager[None]:
        """Make dropout and augmentation repeatable, and leave the caller's generators alone."""
        return seeded(seed, self.device)

    def _moved(self, part: Any) -> Any:
        if isinstance(part, Tensor):
            return part.to(self.device, self.dtype if part.is_floating_point() else None)
        if isinstance(part, PackedSequence) and part.data.is_floating_point():
            part = part.to(self.dtype)
        # Such as a tokeniser's batch, or a graph.
        return part.to(self.device) if hasattr(part, "to") else part
