"""Fresh copies of a model and a task, so that no state passes from one client to the next.

`Originals` never run. Each client, looped example or stack runs a `WorkingCopy` of them.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from fl_dp.base.errors import RunError
from fl_dp.privacy.copying.checksums import digest_of
from fl_dp.privacy.copying.generators import state_of
from fl_dp.privacy.copying.template import ATOMS, Copy, Template
from fl_dp.training.kernels import Kernels
from fl_dp.training.tasks.base import Task
from fl_dp.training.tasks.supervised import Supervised

_NAME = "The model, the task or the loss"
# Up to this size, loading a tensor costs less than copying the model.
_SMALL = 2**14


class Originals:
    """The model and the task that copies are made from.

    A model needs no copy if a built-in task runs it and it `is_reloadable`: it has stock layers
    alone, and loading its tensors restores all that it holds.
    """

    def __init__(self, model: nn.Module, task: Task, *, is_reloadable: bool) -> None:
        self.model, self.task, self.is_reloadable = model, task, is_reloadable
        self.has_own_task = not type(task).__module__.startswith("fl_dp.")
        is_supervised = isinstance(task, Supervised) and not self.has_own_task
        self.copies_model = not (is_reloadable and is_supervised)
        self.copies_task = self.copies_model or getattr(task, "loss_function", None) is not None
        self._round: int | None = None
        self._template: Template[Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A template refers to objects of this process, so another process makes its own."""
        return vars(self) | {"_round": None, "_template": None}

    def copy(self) -> Copy[tuple[nn.Module, Task]]:
        """Return the model and the task, each as a fresh copy if it needs one."""
        if not self.copies_task:
            return Copy((self.model, self.task), [])
        self._template = self._template or self.template()
        (model, task), generators = self._template.copy()
        return Copy((self.model if model is None else model, task), generators)

    def template(self, kept: Collection[Any] = ()) -> Template[Any]:
        pair = self.model if self.copies_model else None, self.task
        tensors = self.model.state_dict(keep_vars=True).values()
        return Template(pair, _NAME, owned=tensors, kept=kept)

    def in_round(self, number: int | None) -> None:
        if number is None or number != self._round:
            self._round, self._template = number, None

    @contextmanager
    def keeping(self, objects: Collection[Any]) -> Iterator[None]:
        self._template = self.template(objects)
        try:
            yield
        finally:
            self._template = None

    def changed_in(self, used: Task) -> Iterator[str]:
        """Yield the names of the task's numbers and texts that differ in the copy `used`."""
        for key, value in getattr(self.task, "__dict__", {}).items() if self.has_own_task else ():
            now = vars(used).get(key)
            is_plain = type(value) in ATOMS or type(value) is tuple
            if is_plain and (type(now) is not type(value) or repr(now) != repr(value)):
                yield key


class WorkingCopy:
    """A model and a task that may run, with the tensors and layers that training looks up."""

    def __init__(
        self,
        made: Copy[tuple[nn.Module, Task]],
        trained: Sequence[str],
        norms: Mapping[str, bool],
        *,
        is_stock: bool = False,
    ) -> None:
        """`norms` names the layers with running statistics, and says whether each is frozen."""
        self._names = trained, norms
        self.module, self.task = made.value
        self.generators, self.reseed = made.generators, made.reseed
        state = self.module.state_dict(keep_vars=True)
        self.trainable = [state[name] for name in trained]
        # A scripted model has no `get_submodule`.
        self.norms = {attrgetter(n)(self.module) if n else self.module: norms[n] for n in norms}
        # A layer may replace its tensors as it runs, so the lookup is kept only where none can.
        self._tensors = state if is_stock and not list(self.module.buffers()) else None
        self._stock_layers = list(self.module.modules()) if is_stock else []
        self._training_norms: list[nn.Module] = []
        # Its `DenseChain`, once one has been made.
        self.dense: Any = None
        self._for_forks: Template[Any] | None = None
        self._for_collate: Template[Task] | None = None

    @cached_property
    def kernels(self) -> Kernels:
        return Kernels(self.module)

    def tensors(self) -> dict[str, Tensor]:
        return self._tensors or self.module.state_dict(keep_vars=True)

    def set_mode(self, *, training: bool) -> None:
        self._for_forks = self._for_collate = None
        # Setting the mode takes far longer than looking at it.
        if not self._stock_layers or any(m.training != training for m in self._stock_layers):
            self.module.train(training)
        for layer, is_frozen in self.norms.items():
            if is_frozen:
                layer.eval()
        self._training_norms = [layer for layer in self.norms if layer.training]

    @property
    def uses_batch_statistics(self) -> bool:
        return bool(self._training_norms)

    def expect(self, examples: int) -> None:
        for layer in self._training_norms:
            layer.train(examples > 1)

    def template(self) -> Template[Any]:
        return Template((self.module, self.task), _NAME, owned=self.tensors().values())

    def fork(self) -> "WorkingCopy":
        self._for_forks = self._for_forks or self.template()
        return WorkingCopy(self._for_forks.copy(), *self._names)

    def fork_task(self) -> Task:
        self._for_collate = self._for_collate or Template(self.task, _NAME)
        return self._for_collate.seeded_copy()

    @contextmanager
    def without_own_draws(self) -> Iterator[None]:
        """Raise if the copy draws from its own generator: a whole stack would share the draw."""
        before = [state_of(generator) for generator, _ in self.generators]
        yield
        if before != [state_of(generator) for generator, _ in self.generators]:
            raise RuntimeError("The model takes randomness from a generator of its own.")


class Resident:
    """The tensors that never travel: frozen ones, constants and integers.

    Each client reloads the small ones. It gets the `large` ones with its copy of the model.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._small = {n: t.detach().clone() for n, t in tensors.items() if t.numel() <= _SMALL}
        self.large = {name: t for name, t in tensors.items() if name not in self._small}
        self._note_values()

    @torch.no_grad()
    def load_into(self, state: Mapping[str, Tensor]) -> None:
        for name, initial in self._small.items():
            state[name].copy_(initial)

    def verify(self) -> None:
        """Raise if a large tensor has changed: native code can write to shared memory unseen."""
        for name, tensor in self.large.items():
            if digest_of(tensor) != self._digests[name]:
                raise RunError(
                    f"Training changed the frozen tensor {name}, so one client could affect the "
                    "next and the guarantee does not hold. Stop the model from writing to it."
                )

    def values(self) -> dict[str, Tensor]:
        return {name: t.detach().cpu() for name, t in (self._small | self.large).items()}

    def adopt(self, values: Mapping[str, Tensor]) -> None:
        """Take those of `values` that fit, such as the ones that a resumed run began with."""
        with torch.no_grad():
            for name, tensor in (self._small | self.large).items():
                if name in values and values[name].shape == tensor.shape:
                    tensor.copy_(values[name])
        self._note_values()

    def _note_values(self) -> None:
        self._digests = {name: digest_of(tensor) for name, tensor in self.large.items()}


def has_stock_layers(model: nn.Module) -> bool:
    """Return whether a pass of `model` runs torch's code alone, and none of the user's."""
    kinds = "forward", "forward_pre", "backward", "backward_pre"
    if any(getattr(nn.modules.module, f"_global_{kind}_hooks") for kind in kinds):
        return False
    if not all(map(_is_stock_layer, model.modules())):
        return False
    # A stock layer may hold a function of the user's, such as a transformer's activation.
    return not Template(model, _NAME, owned=model.state_dict(keep_vars=True).values()).code


def _is_stock_layer(layer: nn.Module) -> bool:
    # A scripted or traced layer has a class of torch's, and the user's code.
    is_traced = isinstance(layer, torch.jit.ScriptModule | torch.fx.GraphModule)
    is_altered = is_traced or has_hooks(layer) or "forward" in vars(layer)
    return type(layer).__module__.startswith("torch.") and not is_altered


def has_hooks(layer: nn.Module) -> bool:
    forward = layer._forward_hooks or layer._forward_pre_hooks
    backward = layer._backward_hooks or layer._backward_pre_hooks
    return bool(forward or backward)
