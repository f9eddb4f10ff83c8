"""Noise: its draws, its state across rounds, and its privacy loss."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fl_dp.privacy.accounting import PrivacyLoss
from fl_dp.privacy.randomness import Floats, SecureStream, SeededStream, Stream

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

    Write `draw` and `privacy_loss`. The plan clips, multiplies each draw by the noise multiplier
    and the clipping norm, adds it, and composes the losses. The noise never sees the data.

    The guarantee is only as true as the loss that you state, and results say so. `fl-dp audit`
    tests it. Attributes are parameters and must not change: keep state through `correlate`.
    """

    # True promises that `draw` gives independent standard normals. Only then is clients' noise
    # added up, and only then does sampling amplify.
    standard_normal: bool = False
    # Of one value of a draw, if known. It is for diagnostics, and no ε depends on it.
    std: float = math.nan

    @abstractmethod
    def draw(self, stream: Stream, size: int) -> Floats | Tensor:
        """`size` values at scale 1, as an array or a tensor.

        All randomness must come from `stream`, which is seeded or secure as the run asks. Its
        methods `uniform`, `normal`, `laplace` and `exponential` take a size and give float64.
        """

    @abstractmethod
    def privacy_loss(self, multiplier: float, sensitivity: Sensitivity) -> PrivacyLoss:
        """The loss of releasing x + `multiplier` · `draw` once, in both directions.

        A neighbour moves x by at most `sensitivity.l1` in L1 and `sensitivity.l2` in L2. Return
        `PrivacyLoss(pure_epsilon=ε)` for ε-DP, or `PrivacyLoss(mu_squared=μ²)` for μ-Gaussian DP
        (Dong, Roth and Su 2022).
        """

    def correlate(self, fresh: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """A round's noise from its `fresh` draw, and the next state. The first state is empty.

        The state is secret, and is checkpointed. Noise that has this method runs only on a
        trusted server, and must have its own `total_loss`.
        """
        return fresh, state

    def total_loss(
        self, multiplier: float, sensitivity: Sensitivity, participation: Participation
    ) -> PrivacyLoss:
        """The loss of all of one client's releases. Independent ones compose."""
        return self.privacy_loss(multiplier, sensitivity).times(participation.releases)

    @property
    def stateful(self) -> bool:
        return type(self).correlate is not Noise.correlate

    @property
    def strategy_column(self) -> Floats:
        """Of the Toeplitz matrix that makes rounds independent again. The audit attacks with it."""
        return np.ones(1)

    @property
    def releases_add_up(self) -> bool:
        """Whether a ledger may charge for each release alone."""
        return True

    def vectors_kept(self, rounds: int) -> int:
        """How many its state holds in a run of so many rounds, as far as is known."""
        return 0

    def draw_on(self, stream: Stream, size: int, device: torch.device) -> Tensor:
        """`draw`, as a float64 tensor that the caller may change."""
        return torch.as_tensor(self.draw(stream, size)).to(device, torch.float64)


@dataclass(frozen=True)
class Gaussian(Noise):
    """μ is the L2 sensitivity over the multiplier, and μ² adds up (Dong, Roth and Su 2022)."""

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
    """ε is the L1 sensitivity over the scale (Dwork, McSherry, Nissim and Smith 2006)."""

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
