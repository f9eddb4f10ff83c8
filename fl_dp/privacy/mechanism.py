"""Applying a plan to values: clip, sum, add noise and round.

`NoisySum` does all four. The rest of this file calls it for one client's update, for one step of
DP-SGD, for a whole cohort at once, and on a trusted server.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fl_dp.base.errors import InputError
from fl_dp.privacy.clipping import Clipped, Diagnostics, clip
from fl_dp.privacy.combinations import GREATEST_SCALE, LEAST_BOUND
from fl_dp.privacy.contributions import Contributions, Dense, Weighted, clip_and_sum
from fl_dp.privacy.copying.generators import TWISTER_WORDS, fill_twister
from fl_dp.privacy.drawing import draw_on
from fl_dp.privacy.noise import Gaussian, Noise, grid_step
from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.privacy.randomness import Floats, SeededStream, Stream
from fl_dp.privacy.secure_sum.primitives import Words
from fl_dp.privacy.sensitivity import Clipper
from fl_dp.privacy.shares import STEPS_PER_STD, Skellam

Noised = TypeVar("Noised")


class NoisySum:
    """Clips each contribution that is added, and releases their float64 sum with the plan's noise.

    Args:
        plan: Gives the clipper and the distribution of the noise.
        bound: This round's clipping bound, under adaptive clipping.
        total: A sum to start from, which is clipped already.
    """

    def __init__(
        self, plan: PrivacyPlan, bound: float | None = None, total: Tensor | None = None
    ) -> None:
        self._distribution = plan.distribution
        self._clipper = plan.clipper if bound is None else replace(plan.clipper, bound=bound)
        self._total = total
        # A share is rounded only once, to the steps in which it is sent.
        self._least_step = plan.encoding.step if plan.encoding else 0.0
        # A first term may be the caller's own tensor, so only a sum made here grows in place.
        self._made_here = False

    @classmethod
    def empty(
        cls, plan: PrivacyPlan, device: torch.device, bound: float | None = None
    ) -> "NoisySum":
        """Start from zeros, for a sum that may stay empty and is noised all the same."""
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
        """Clip and add one flat contribution: `vector`, or its difference from `less`."""
        own = vector.to(torch.float64, copy=True)
        contribution, clipped = clip(
            self._clipper, own if less is None else own.sub_(less), spare=True
        )
        self._include(contribution)
        return clipped

    def add_clipped(self, total: Tensor) -> None:
        """Add the `signal` of another sum under the same bound."""
        self._include(total)

    def add_many(self, tensors: Sequence[Contributions], weights: Floats | None = None) -> Clipped:
        """Clip and add a stack, tensor by tensor. Only `dp=none` has `weights` over 1."""
        if self._made_here and len(tensors) == len(self._clipper.sizes):
            return clip_and_sum(self._clipper, tensors, weights, self._total)[1]
        total, clipped = clip_and_sum(self._clipper, tensors, weights)
        self._include(total)
        self._made_here = True
        return clipped

    def release(
        self,
        scale: float,
        streams: Iterable[Stream],
        state: list[Tensor] | None = None,
        plus: Tensor | None = None,
    ) -> Tensor:
        """Return the sum, plus a draw at `scale` from each stream, rounded to a public grid.

        `state` is that of correlated noise, and is advanced in place. `plus` is public, and is
        added after the rounding.
        """
        distribution, signal = self._distribution, self.signal
        if not scale:
            return signal.clone() if plus is None else signal + plus
        # Counting in steps of the grid spares passes, and is exact, since a step is a power of two.
        step, steps = max(grid_step(scale), self._least_step), None
        for stream in streams:
            if not distribution.stateful:
                noise = draw_noise(distribution, stream, scale / step, signal)
            elif state is None:
                raise ValueError("Noise that has state can be added only by the one who keeps it.")
            else:
                fresh = draw_noise(distribution, stream, 1.0, signal)
                correlated, state[:] = distribution.correlate(fresh, list(state))
                noise = scale / step * correlated
            steps = noise.add_(signal, alpha=1 / step) if steps is None else noise.add_(steps)
        if steps is None:
            raise ValueError("A release with noise needs a stream to draw it from.")
        steps.round_()
        return steps.mul_(step) if plus is None else torch.add(plus, steps, alpha=step, out=steps)

    def _include(self, term: Tensor) -> None:
        if self._total is None:
            self._total = term
        elif self._made_here:
            self._total += term
        else:
            self._total, self._made_here = self._total + term, True


def noised(distribution: Noise, stream: Stream, scale: float, values: Tensor) -> Tensor:
    """Return `values` plus noise, in float64. The caller must have bounded their sensitivity."""
    if not scale:
        return values.to(torch.float64, copy=True)
    total = draw_noise(distribution, stream, scale, values).add_(values)
    rounded = (total / (step := grid_step(scale))).round_().mul_(step)
    # A value that overflows on the way is so large that it lies on the grid already.
    return torch.where(rounded.isinf(), total, rounded)


def draw_noise(distribution: Noise, stream: Stream, scale: float, like: Tensor) -> Tensor:
    """Draw float64 noise with the shape and device of `like`, whose values it never sees."""
    return draw_on(distribution, stream, like.numel(), like.device).mul_(scale).view(like.shape)


# One client's update


@dataclass(frozen=True)
class Release(Generic[Noised]):
    """One client's noised weights, or its share, with what went into them."""

    # The only part that may leave the client.
    weights: Noised
    # The clipped contribution before noise, and how it was clipped.
    signal: Tensor
    clipped: Clipped


def privatise(
    plan: PrivacyPlan, start: Tensor, trained: Tensor, stream: Stream, bound: float | None = None
) -> Release[Tensor]:
    """Clip and noise one client's flat weights. `bound` is the round's, under adaptive clipping.

    The sum is formed in float64, so rounding to the model's precision comes after the noise.
    """
    contribution, clipped = _clipped_contribution(plan, start, trained, bound)
    if not plan.client_noise and clipped.within_bound[0]:
        return Release(trained, contribution.signal, clipped)
    origin = None if plan.mechanism.clips_weights else start
    weights = contribution.release(plan.client_noise, [stream], plus=origin)
    return Release(weights.to(trained.dtype), contribution.signal, clipped)


def share_of(plan: PrivacyPlan, start: Tensor, trained: Tensor, stream: Stream) -> Release[Words]:
    """Clip one client's update, add its part of the noise, and encode it for a secure sum."""
    (contribution, clipped), encoding = _clipped_contribution(plan, start, trained), plan.encoding
    assert encoding is not None
    if isinstance(encoding, Skellam):
        share = encoding.noised(contribution.signal.cpu().numpy(), stream)
    else:
        share = encoding.words(contribution.release(plan.client_noise, [stream]).cpu().numpy())
    return Release(share, contribution.signal, clipped)


def _clipped_contribution(
    plan: PrivacyPlan, start: Tensor, trained: Tensor, bound: float | None = None
) -> tuple[NoisySum, Clipped]:
    """Start a sum with this one client, whose update or weights are clipped."""
    whole, contribution = plan.mechanism.clips_weights, NoisySum(plan, bound)
    clipped = contribution.add(trained, None if whole else start)
    if whole and not clipped.finite[0]:
        # A zero update, which here means the starting weights.
        contribution = NoisySum(plan, bound)
        contribution.add(start)
    return contribution, clipped


def clipped_change(
    plan: PrivacyPlan, start: Tensor, trained: Tensor, bound: float | None = None
) -> Tensor:
    """Return what `privatise` adds to `start`, but for the noise. It is private."""
    signal = _clipped_contribution(plan, start, trained, bound)[0].signal
    return signal - start if plan.mechanism.clips_weights else signal


# One step of DP-SGD


def noisy_gradient_sum(
    plan: PrivacyPlan,
    gradients: Iterable[Sequence[Contributions]],
    stream: Stream,
    device: torch.device,
    diagnostics: Diagnostics,
) -> Tensor:
    """Clip each example's gradient, sum them and add noise: one step of DP-SGD (Abadi et al. 2016).

    `gradients` may come in any chunks. The examples must be a secret Poisson sample.
    """
    step = None
    for chunk in gradients:
        step = step or NoisySum(plan)
        shares = chunk.shares if isinstance(chunk, Weighted) else None
        diagnostics.observe(step.add_many(chunk, shares))
    step = step or NoisySum.empty(plan, device)
    diagnostics.add_signal(step.signal)
    diagnostics.steps += 1
    return step.release(plan.client_noise, [stream])


def key_torch(stream: Stream, device: torch.device) -> None:
    """Make the draws of layers such as dropout as hard to guess as those of a secure `stream`."""
    if isinstance(stream, SeededStream):
        return
    words = (stream.uniform(TWISTER_WORDS) * 2**32).astype(np.uint64)
    fill_twister(torch.default_generator, words)
    if device.type == "cuda":
        torch.cuda.manual_seed(int(words[0]) << 32 | int(words[1]))


# A cohort's updates at once, for the fast engine


@dataclass(frozen=True)
class ClippedSum:
    """Some clients' contributions, each clipped, and not yet noised. It is private."""

    total: Tensor
    weight: int
    within_bound: float
    diagnostics: Diagnostics


class CohortMechanism:
    """Adds up clients' clipped sums, and then adds all of those clients' noise.

    The result has the distribution of the sum of the replies that they would each have sent.
    """

    def __init__(self, plan: PrivacyPlan, bound: float | None, device: torch.device) -> None:
        if plan.adds_skellam:
            raise ValueError("Skellam noise needs each client's own share.")
        self._plan = plan
        self._sum = NoisySum.empty(plan, device, bound)
        self.diagnostics = Diagnostics()
        self.weight = 0
        self.within_bound = 0.0

    def add(self, part: ClippedSum) -> None:
        self._sum.add_clipped(part.total)
        self.weight += part.weight
        self.within_bound += part.within_bound
        self.diagnostics.merge(part.diagnostics)

    def release(self, clients: Sequence[int], round_number: int, start: Tensor) -> Tensor:
        """Return the sum of the noised updates of `clients`, who must be those that were added."""
        plan = self._plan
        self.diagnostics.add_signal(self._sum.signal)
        if plan.noise_adds_up:
            # A sum of Gaussians is one Gaussian, and drawing each would cost more than training.
            scale = plan.client_noise * math.sqrt(len(clients))
            total = self._sum.release(scale, [plan.stream("summed noise", 0, round_number)])
        else:
            streams = (plan.stream("noise", client, round_number) for client in clients)
            total = self._sum.release(plan.client_noise, streams)
        if plan.mechanism.clips_weights:
            total -= len(clients) * start.to(total)
        return total


def clip_one(
    plan: PrivacyPlan, start: Tensor, trained: Tensor, examples: int, bound: float | None
) -> ClippedSum:
    """Clip one client's flat weights, just as `privatise` would."""
    contribution, clipped = _clipped_contribution(plan, start, trained, bound)
    diagnostics, weight = Diagnostics(), 1 if plan.private else examples
    diagnostics.observe(clipped)
    total = contribution.signal if weight == 1 else contribution.signal * weight
    return ClippedSum(total, weight, _within_bound(plan, clipped), diagnostics)


def clip_stack(
    plan: PrivacyPlan,
    start: Sequence[Tensor],
    updates: Sequence[Contributions],
    examples: NDArray[np.int64],
    bound: float | None,
) -> ClippedSum:
    """Clip some clients' updates, tensor by tensor. Only `dp=none` weights them by `examples`."""
    diagnostics, total = Diagnostics(), NoisySum(plan, bound)
    if plan.mechanism.clips_weights:
        updates = _as_weights(start, updates, diagnostics)
    weights = None if plan.private else examples.astype(np.float64)
    clipped = total.add_many(updates, weights)
    diagnostics.observe(clipped)
    weight = len(examples) if plan.private else int(examples.sum())
    return ClippedSum(total.signal, weight, _within_bound(plan, clipped), diagnostics)


def forms_updates(plan: PrivacyPlan) -> bool:
    """Whether to allow memory for each whole update, where ghost clipping may not serve."""
    return plan.clipper.order != 2 or plan.mechanism.clips_weights


def _as_weights(
    start: Sequence[Tensor], updates: Sequence[Contributions], diagnostics: Diagnostics
) -> list[Contributions]:
    """Turn updates into trained weights. One that is not finite becomes the starting weights."""
    stacks = [update.dense() + first for update, first in zip(updates, start, strict=True)]
    finite = [stack.reshape(len(stack), -1).isfinite().all(dim=1) for stack in stacks]
    broken = ~torch.stack(finite).all(dim=0)
    diagnostics.non_finite += int(broken.sum())
    for stack, first in zip(stacks, start, strict=True):
        stack[broken] = first
    return [Dense(stack) for stack in stacks]


def _within_bound(plan: PrivacyPlan, clipped: Clipped) -> float:
    """Count the updates that adaptive clipping takes to be within the bound."""
    if not plan.zero_updates_abstain:
        return int(clipped.within_bound.sum())
    is_zero = (clipped.norms == 0) | ~clipped.finite
    return float(np.where(is_zero, 0.5, clipped.within_bound).sum())


# The trusted server


class Curator:
    """The server of central trust, which noises each round's sum of clipped updates.

    It keeps what passes between rounds: the state of correlated noise, and an adaptive bound.
    """

    def __init__(self, plan: PrivacyPlan) -> None:
        self._plan = plan
        self.clipper: Clipper = plan.clipper
        # What correlated noise keeps from earlier rounds. It is secret.
        self._noise_state: list[Tensor] = []

    def noised_mean(self, total: Tensor, round_number: int) -> Tensor:
        """Noise the sum `total`, and divide by the planned cohort, which reveals no count."""
        return self.noised_sum(total, round_number) / self._plan.sampler.per_round

    def noised_sum(self, total: Tensor, round_number: int) -> Tensor:
        plan = self._plan
        scale = plan.server_noise(self.clipper.bound)
        stream = plan.stream("server noise", 0, round_number)
        # A restored state is on the CPU.
        self._noise_state = [vector.to(total.device) for vector in self._noise_state]
        return NoisySum(plan, total=total).release(scale, [stream], self._noise_state)

    def adapt(self, within_bound: float, replies: int, round_number: int) -> None:
        """Move the bound towards the target quantile of norms, after the round's noise is drawn.

        The geometric update of Andrew, Thakkar, McMahan and Ramaswamy 2021.
        """
        settings = self._plan.dp.adaptive
        if not settings.enabled:
            return
        # Centred bits: each client adds ½ or -½, and one that is absent 0.
        exact = torch.tensor([within_bound - replies / 2], dtype=torch.float64)
        stream = self._plan.stream("count", 0, round_number)
        count = float(noised(Gaussian(), stream, self._plan.count_noise, exact))
        fraction = min(max(0.5 + count / self._plan.sampler.per_round, -1.0), 2.0)
        bound = self.clipper.bound * math.exp(-settings.lr * (fraction - settings.quantile))
        self.clipper = replace(self.clipper, bound=min(max(bound, LEAST_BOUND), GREATEST_SCALE))

    def state(self) -> dict[str, Any]:
        return {"bound": self.clipper.bound, "history": list(self._noise_state)}

    def restore(self, state: dict[str, Any]) -> None:
        self.clipper = replace(self.clipper, bound=state["bound"])
        self._noise_state = list(state["history"])


# Noised weights, where the ε counts on the sum of the clients' noise


def check_precision(plan: PrivacyPlan, weights: NDArray[Any]) -> None:
    """Refuse `weights` whose floats lie too far apart, anywhere that a release can take them.

    Each release is rounded before the sum, so coarse floats would remove the other clients' noise.
    """
    reach = plan.clipper.bound * 1.001 + 12 * plan.client_noise
    with np.errstate(over="ignore", invalid="ignore"):
        farthest = weights.dtype.type(float(np.abs(weights).max()) + reach)
        step = float(np.spacing(farthest))
    if plan.noise and not STEPS_PER_STD * step <= plan.client_noise:
        wider = "Set precision=float64, raise" if weights.dtype != np.float64 else "Raise"
        raise InputError(
            f"The weights reach {farthest:.3g}, where {weights.dtype} moves in steps of "
            f"{step:.3g}. That would round away a share's noise of {plan.client_noise:.3g}. "
            f"{wider} dp.noise_multiplier, or lower dp.min_replies."
        )
