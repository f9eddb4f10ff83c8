"""Clip, then noise. Clients, cohorts, steps of DP-SGD and the server all use `NoisySum`."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fl_dp.privacy.clipping import Clipped
from fl_dp.privacy.contributions import Contributions, clip_and_sum
from fl_dp.privacy.diagnostics import Diagnostics
from fl_dp.privacy.noise import Noise
from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.privacy.randomness import SeededStream, Stream

# Where torch's saved CPU generator holds its Mersenne Twister, in 64-bit words.
_TWISTER_START, _TWISTER_WORDS = 3, 624
# The grid is this many powers of two below the noise's scale, and no finer than the least.
_GRID_BITS, _LEAST_GRID_EXPONENT = 20, -500


@dataclass(frozen=True)
class Release:
    # The only part that may leave the client.
    weights: Tensor
    # The clipped contribution before noise, and how it was clipped.
    signal: Tensor
    clipped: Clipped


class NoisySum:
    """Contributions go in, each clipped, and their float64 sum comes out with the plan's noise.

    `bound` is the round's, under adaptive clipping. `total` is a sum that is clipped already.
    """

    def __init__(
        self, plan: PrivacyPlan, bound: float | None = None, total: Tensor | None = None
    ) -> None:
        self._distribution = plan.distribution
        self._clipper = plan.clipper if bound is None else replace(plan.clipper, bound=bound)
        self._total = total
        # A first term may be the caller's own tensor, so only a sum made here grows in place.
        self._made_here = False

    @classmethod
    def empty(
        cls, plan: PrivacyPlan, device: torch.device, bound: float | None = None
    ) -> "NoisySum":
        """For a sum that may stay empty, and is noised all the same."""
        zeros = torch.zeros(sum(plan.clipper.sizes), dtype=torch.float64, device=device)
        empty = cls(plan, bound, zeros)
        empty._made_here = True
        return empty

    @property
    def signal(self) -> Tensor:
        """The sum before noise. It is private."""
        if self._total is None:
            raise ValueError("Nothing was added. Begin with NoisySum.empty.")
        return self._total

    def add(self, vector: Tensor, less: Tensor | None = None) -> Clipped:
        """One flat contribution: `vector`, or its difference from `less`."""
        own = vector.to(torch.float64, copy=True)
        contribution, clipped = self._clipper.clip(
            own if less is None else own.sub_(less), spare=True
        )
        self._include(contribution)
        return clipped

    def add_clipped(self, total: Tensor) -> None:
        """The `signal` of another sum under the same bound."""
        self._include(total)

    def add_many(self, tensors: Sequence[Contributions], weights: Tensor | None = None) -> Clipped:
        """Stacked contributions, tensor by tensor. Only `dp=none` may weight them."""
        if self._made_here and len(tensors) == len(self._clipper.sizes):
            return clip_and_sum(self._clipper, tensors, weights, self._total)[1]
        total, clipped = clip_and_sum(self._clipper, tensors, weights)
        self._include(total)
        return clipped

    def release(
        self, scale: float, streams: Iterable[Stream], state: list[Tensor] | None = None
    ) -> Tensor:
        """A new tensor, with a draw at `scale` from each stream. `state` is advanced in place."""
        distribution, total = self._distribution, self.signal
        if not scale:
            return total.clone()
        for stream in streams:
            if not distribution.stateful:
                noise = draw_noise(distribution, stream, scale, total)
            elif state is None:
                raise ValueError("Noise that has state can be added only by the one who keeps it.")
            else:
                fresh = draw_noise(distribution, stream, 1.0, total)
                correlated, state[:] = distribution.correlate(fresh, list(state))
                noise = scale * correlated
            total = noise.add_(total)
        return _on_grid(total.clone() if total is self.signal else total, scale)

    def _include(self, term: Tensor) -> None:
        if self._total is None:
            self._total = term
        elif self._made_here:
            self._total += term
        else:
            self._total, self._made_here = self._total + term, True


def noised(distribution: Noise, stream: Stream, scale: float, values: Tensor) -> Tensor:
    """`values` with noise, in float64. The caller answers for their sensitivity."""
    if not scale:
        return values.to(torch.float64, copy=True)
    total = draw_noise(distribution, stream, scale, values).add_(values)
    rounded = _on_grid(total.clone(), scale)
    # A value that overflows on the way is so large that it lies on the grid already.
    return torch.where(rounded.isinf(), total, rounded)


def _on_grid(total: Tensor, scale: float) -> Tensor:
    """Round a noised sum, in place, to a power of two that follows from its public `scale`.

    Which floats a sum can come to depends on what the noise was added to, so its low bits would
    show that (Mironov 2012). Every point of the grid can come of any signal.
    """
    exponent = max(math.frexp(scale)[1] - 1 - _GRID_BITS, _LEAST_GRID_EXPONENT)
    return total.mul_(2.0**-exponent).round_().mul_(2.0**exponent)


def draw_noise(distribution: Noise, stream: Stream, scale: float, like: Tensor) -> Tensor:
    """Float64 noise with the shape and device of `like`, whose values the noise never sees."""
    return distribution.draw_on(stream, like.numel(), like.device).mul_(scale).view(like.shape)


def key_torch(stream: Stream, device: torch.device) -> None:
    """Make the draws of layers such as dropout as hard to guess as those of a secure `stream`."""
    if isinstance(stream, SeededStream):
        return
    words = torch.from_numpy(stream.uniform(_TWISTER_WORDS) * 2**32).long()
    # A seed sets only 32 bits of the CPU's generator, few enough to try them all.
    state = torch.get_rng_state()
    state.view(torch.int64)[_TWISTER_START : _TWISTER_START + _TWISTER_WORDS] = words
    torch.set_rng_state(state)
    if device.type == "cuda":
        torch.cuda.manual_seed(int(words[0]) << 32 | int(words[1]))


def privatise(
    plan: PrivacyPlan, start: Tensor, trained: Tensor, stream: Stream, bound: float | None = None
) -> Release:
    """Apply the plan's mechanism to flat weights. `bound` is the round's, under adaptive clipping.

    The sum is formed in float64, so rounding to the model's precision comes after the noise.
    """
    contribution, clipped = clipped_contribution(plan, start, trained, bound)
    if not plan.client_noise and clipped.within_bound:
        return Release(trained, contribution.signal, clipped)
    weights = contribution.release(plan.client_noise, [stream])
    if not plan.mechanism.clips_weights:
        weights.add_(start)
    return Release(weights.to(trained.dtype), contribution.signal, clipped)


def clipped_contribution(
    plan: PrivacyPlan, start: Tensor, trained: Tensor, bound: float | None = None
) -> tuple[NoisySum, Clipped]:
    """A sum of this one client, which awaits its noise."""
    whole, contribution = plan.mechanism.clips_weights, NoisySum(plan, bound)
    clipped = contribution.add(trained, None if whole else start)
    if whole and not clipped.finite:
        # A zero update, which here means the starting weights.
        contribution = NoisySum(plan, bound)
        contribution.add(start)
    return contribution, clipped


def clipped_change(
    plan: PrivacyPlan, start: Tensor, trained: Tensor, bound: float | None = None
) -> Tensor:
    """What `privatise` adds to `start`, but for the noise. It is private."""
    whole, contribution = plan.mechanism.clips_weights, NoisySum(plan, bound)
    contribution.add(trained, None if whole else start)
    return contribution.signal - start if whole else contribution.signal


def noisy_gradient_sum(
    plan: PrivacyPlan,
    gradients: Iterable[Sequence[Contributions]],
    stream: Stream,
    device: torch.device,
    diagnostics: Diagnostics,
) -> Tensor:
    """One step of DP-SGD (Abadi et al. 2016), from its examples' gradients in any chunks."""
    step = NoisySum.empty(plan, device)
    for chunk in gradients:
        diagnostics.observe(step.add_many(chunk))
    diagnostics.add_signal(step.signal)
    diagnostics.steps += 1
    return step.release(plan.client_noise, [stream])
