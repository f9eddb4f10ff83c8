"""Noise distributions: how each is drawn, and the privacy loss that it earns.

`Noise` is the interface, `Gaussian` and `Laplace` are built in, and `OwnNoise` wraps a user's own.
Noise that is correlated across rounds is in correlated.py.
"""

import copy
import hashlib
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fl_dp.base.config.schema import Config
from fl_dp.base.errors import InputError, RunError, cause_of
from fl_dp.base.notes import Note
from fl_dp.privacy.accounting import PrivacyLoss
from fl_dp.privacy.randomness import Floats, SecureStream, SeededStream, Stream, seeded_generator

# With fewer, starting a thread costs more than it saves.
_VALUES_A_THREAD = 2**17


class Sensitivity(NamedTuple):
    """The most that a neighbour can move what is noised, in units of the clipping norm."""

    l1: float
    l2: float


class Participation(NamedTuple):
    """One client's `releases` in the first `rounds` rounds, at least `gap` rounds apart."""

    releases: int
    rounds: int
    gap: int


class Noise(ABC):
    """Noise that is added to clipped contributions, with the privacy loss that it earns.

    Subclass it, and write `draw` and `privacy_loss`. fl-dp clips, multiplies each draw by the noise
    multiplier and the clipping norm, adds it, and composes the losses. The noise never sees data.

    The guarantee is only as true as the loss that you state, and results say so. `fl-dp audit`
    tests it. Attributes are parameters and must not change: keep state through `correlate`.

    Attributes:
        standard_normal: True promises that `draw` gives independent standard normals. Only then is
            the clients' noise added up, and only then does sampling amplify.
        std: The standard deviation of one value of a draw, if known. No ε depends on it.
    """

    standard_normal: bool = False
    std: float = math.nan

    @abstractmethod
    def draw(self, stream: Stream, size: int) -> Floats | Tensor:
        """Draw noise at scale 1.

        Args:
            stream: The source of all randomness, seeded or secure as the run asks. Its methods
                `uniform`, `normal`, `laplace` and `exponential` take a size and give float64.
            size: How many values to draw.

        Returns:
            A flat array or tensor of `size` finite values.
        """

    @abstractmethod
    def privacy_loss(self, multiplier: float, sensitivity: Sensitivity) -> PrivacyLoss:
        """State the loss of releasing x + `multiplier` · `draw` once, in both directions.

        Args:
            multiplier: The scale of the noise, in units of the clipping norm.
            sensitivity: A neighbour moves x by at most its `l1` in L1, and its `l2` in L2.

        Returns:
            `PrivacyLoss(pure_epsilon=ε)` for ε-DP, or `PrivacyLoss(mu_squared=μ²)` for μ-Gaussian
            DP (Dong, Roth and Su 2022).
        """

    def correlate(self, fresh: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Turn a round's independent draw into noise that is correlated with earlier rounds'.

        Noise that overrides this runs only on a trusted server, and must override `total_loss`.

        Args:
            fresh: This round's `draw`, in float64.
            state: What the last call returned, and at first empty. It is secret, and checkpointed.

        Returns:
            This round's noise at scale 1, and the next state.
        """
        return fresh, state

    def total_loss(
        self, multiplier: float, sensitivity: Sensitivity, participation: Participation
    ) -> PrivacyLoss:
        """State the loss of all of one client's releases. By default they compose independently.

        Args:
            multiplier: As for `privacy_loss`.
            sensitivity: That of one release, as for `privacy_loss`.
            participation: The client makes `releases` releases in the first `rounds` rounds, at
                least `gap` rounds apart.

        Returns:
            Their loss, in the form that `privacy_loss` gives.
        """
        return self.privacy_loss(multiplier, sensitivity).times(participation.releases)

    @property
    def stateful(self) -> bool:
        """Whether it overrides `correlate`."""
        return type(self).correlate is not Noise.correlate

    @property
    def strategy_column(self) -> Floats:
        """The first column of the Toeplitz matrix that decorrelates the rounds, for the audit."""
        return np.ones(1)

    @property
    def releases_add_up(self) -> bool:
        """Whether a ledger may charge for each release alone."""
        return True

    def vectors_kept(self, rounds: int) -> int:
        """Estimate how many vectors of the model's size the state holds over `rounds` rounds."""
        return 0

    def draw_on(self, stream: Stream, size: int, device: torch.device) -> Tensor:
        """Return `draw` as a float64 tensor on `device`, which the caller may change."""
        return torch.as_tensor(self.draw(stream, size)).to(device, torch.float64)


@dataclass(frozen=True)
class Gaussian(Noise):
    """Independent standard normals.

    A release is μ-Gaussian DP, where μ is the L2 sensitivity over the multiplier, and μ² adds up
    over releases (Dong, Roth and Su 2022).
    """

    standard_normal = True
    std = 1.0

    def draw(self, stream: Stream, size: int) -> Floats:
        return stream.normal(size)

    def privacy_loss(self, multiplier: float, sensitivity: Sensitivity) -> PrivacyLoss:
        return PrivacyLoss.gaussian(multiplier / sensitivity.l2)

    def total_loss(
        self, multiplier: float, sensitivity: Sensitivity, participation: Participation
    ) -> PrivacyLoss:
        return PrivacyLoss.gaussian(multiplier / sensitivity.l2, steps=participation.releases)

    def draw_on(self, stream: Stream, size: int, device: torch.device) -> Tensor:
        threads = min(torch.get_num_threads(), size // _VALUES_A_THREAD)
        if threads > 1 and isinstance(stream, SecureStream):
            # A cipher's normals take longer than seeded ones.
            return torch.from_numpy(stream.normal_on_threads(size, threads)).to(device)
        if device.type != "cuda" or not isinstance(stream, SeededStream):
            return super().draw_on(stream, size, device)
        # Unlike the CPU's, CUDA's generator keeps all 64 bits of its seed.
        generator = torch.Generator(device).manual_seed(int(stream.generator.integers(2**63)))
        return torch.randn(size, generator=generator, device=device, dtype=torch.float64)


@dataclass(frozen=True)
class Laplace(Noise):
    """Independent Laplace noise.

    A release is ε-DP, where ε is the L1 sensitivity over the scale, and ε adds up over releases
    (Dwork, McSherry, Nissim and Smith 2006).
    """

    std = math.sqrt(2)

    def draw(self, stream: Stream, size: int) -> Floats:
        return stream.laplace(size)

    def privacy_loss(self, multiplier: float, sensitivity: Sensitivity) -> PrivacyLoss:
        return PrivacyLoss(pure_epsilon=sensitivity.l1 / multiplier)

    def total_loss(
        self, multiplier: float, sensitivity: Sensitivity, participation: Participation
    ) -> PrivacyLoss:
        return PrivacyLoss(pure_epsilon=participation.releases * sensitivity.l1 / multiplier)


BUILT_IN: dict[str, Noise] = {"gaussian": Gaussian(), "laplace": Laplace()}


# A user's own noise


def own_noise(config: Config, given: Noise | None) -> "OwnNoise | None":
    """Wrap `given`, or else the noise that `noise=custom` names. None under `noise=auto`."""
    if given is None and config.noise not in ({}, {"name": "auto"}):
        # Only here, since it brings Hydra with it.
        from fl_dp.base.factories import builtin_name, custom_object

        if builtin_name("noise", config.noise, ["auto"]) is None:
            given = custom_object("noise", config.noise, Noise)  # type: ignore[type-abstract]
    if given is None:
        return None
    if not isinstance(given, Noise):
        raise InputError(
            f"noise={given!r} is not valid. It must be an instance of a subclass of fl_dp.Noise."
        )
    return OwnNoise(given)


class OwnNoise(Noise):
    """A user's `Noise`, with checks on its draws and on the form of its loss.

    Only an audit can test whether that loss is true. The object is copied, so that no later change
    to it can alter the noise while the ε stays the same.
    """

    def __init__(self, noise: Noise) -> None:
        self.name = type(noise).__name__
        with self._reporting("could not be read:", InputError):
            self._noise = copy.deepcopy(noise)
            # Equal for the same class with the same parameters, in any process.
            self.identity = hashlib.sha256(repr(_described(noise)).encode()).hexdigest()
            self.standard_normal = noise.standard_normal is True
            self.std = 1.0 if self.standard_normal else float(noise.std)
        self.states_total_loss = type(noise).total_loss is not Noise.total_loss

    @property
    def claim(self) -> Note:
        return Note("own_noise", name=self.name)

    @property
    def stateful(self) -> bool:
        return type(self._noise).correlate is not Noise.correlate

    @property
    def strategy_column(self) -> Floats:
        return np.asarray(self._noise.strategy_column, np.float64)

    def draw(self, stream: Stream, size: int) -> Tensor:
        with self._reporting("failed in draw:", RunError):
            return _checked(self._noise.draw(stream, size), size)

    def correlate(self, fresh: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        with self._reporting("failed in correlate:", RunError):
            noise, state = self._noise.correlate(fresh, state)
            if not isinstance(state, list) or not all(isinstance(t, Tensor) for t in state):
                raise RunError("its state is not a list of tensors, which a checkpoint needs")
            # A checkpoint's copy must act as the original does, even if two entries were one.
            return _checked(noise, len(fresh)), [tensor.detach().clone() for tensor in state]

    def privacy_loss(self, multiplier: float, sensitivity: Sensitivity) -> PrivacyLoss:
        return self._stated(self._noise.privacy_loss, multiplier, sensitivity)

    def total_loss(
        self, multiplier: float, sensitivity: Sensitivity, participation: Participation
    ) -> PrivacyLoss:
        if not self.states_total_loss:
            return super().total_loss(multiplier, sensitivity, participation)
        return self._stated(self._noise.total_loss, multiplier, sensitivity, participation)

    def check_follows_stream(self, size: int) -> None:
        """Refuse draws that use other randomness, which is not secret, or keep hidden state."""
        try:
            first, other, again = (self._two_rounds(client, size) for client in (0, 1, 0))
        except RunError as error:
            raise InputError(str(error)) from error
        if not first.equal(again) or first.equal(other):
            raise InputError(
                f"noise: the draws of {self.name} do not follow from the stream that it is given. "
                "Take all randomness from that stream, and keep state only through correlate."
            )

    def _two_rounds(self, client: int, size: int) -> Tensor:
        stream = SeededStream(seeded_generator(0, "noise check", client))
        first, state = self.correlate(self.draw(stream, size), [])
        return torch.cat([first, self.correlate(self.draw(stream, size), state)[0]])

    def _stated(self, method: Callable[..., object], *arguments: object) -> PrivacyLoss:
        with self._reporting("states no usable privacy loss:", InputError):
            loss = method(*arguments)
            if not isinstance(loss, PrivacyLoss) or loss.sampled or loss == PrivacyLoss():
                raise InputError(
                    f"it gave {loss!r}, and must give fl_dp.PrivacyLoss with a mu_squared or a "
                    "pure_epsilon above 0"
                )
            if self.standard_normal and loss.pure_epsilon:
                raise InputError("standard_normal noise has a mu_squared, and no pure_epsilon")
            # A ledger stores plain floats.
            return PrivacyLoss(float(loss.mu_squared), float(loss.pure_epsilon))

    @contextmanager
    def _reporting(self, what: str, kind: type[Exception]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise kind(f"noise: {self.name} {what} {cause_of(error)}. Mend that class.") from error


def _checked(values: Any, size: int) -> Tensor:
    """Check a draw, and return a float64 copy, which the caller may scale in place."""
    noise = values.detach() if isinstance(values, Tensor) else torch.tensor(np.array(values))
    if noise.shape != (size,):
        raise RunError(f"it gave the shape {tuple(noise.shape)}, where ({size},) was asked")
    if noise.is_complex() or not noise.isfinite().all():
        raise RunError("it gave values that are not finite real numbers")
    return noise.to("cpu", torch.float64, copy=True)


def _described(value: Any) -> object:
    """Describe `value` for a digest. Its repr could hold an address, or leave parts out."""
    if value is None or isinstance(value, str | bytes | int | float | complex | Enum | PathLike):
        return repr(value)
    if isinstance(value, Tensor):
        return _described(value.detach().cpu().tolist())
    if isinstance(value, np.ndarray | np.generic):
        return _described(value.tolist())
    if isinstance(value, Mapping):
        return sorted(repr(_described(item)) for item in value.items())
    if isinstance(value, set | frozenset):
        return sorted(repr(_described(item)) for item in value)
    if isinstance(value, list | tuple | range):
        return [_described(item) for item in value]
    if inspect.isfunction(value):
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__module__, value.__qualname__, _described([captured, value.__defaults__])
    if inspect.isclass(value) or inspect.isbuiltin(value) or isinstance(value, np.ufunc):
        return value.__name__
    kind = type(value)
    if kind.__module__ in ("builtins", "functools") or not (names := _attributes(value)):
        if isinstance(value, Noise):
            return kind.__module__, kind.__qualname__, []
        raise InputError(
            f"a resumed run could not tell whether its {kind.__name__} had changed, so keep its "
            "parameters as numbers, strings, arrays or tensors"
        )
    return kind.__module__, kind.__qualname__, _described({n: getattr(value, n) for n in names})


def _attributes(value: object) -> set[str]:
    """Name the data attributes of an instance and of its own classes."""
    classes = [kind for kind in type(value).__mro__ if kind not in Noise.__mro__]
    shared = {
        name
        for kind in classes
        for name, member in vars(kind).items()
        if not (inspect.isroutine(member) or isinstance(member, property))
        and not name.startswith(("__", "_abc_"))
    }
    return shared | set(getattr(value, "__dict__", ()))
