"""Privacy loss: how it adds up, and what ε and what risk it amounts to.

Every figure errs on the side of more loss.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import brentq
from scipy.special import erfcx, log_ndtr, ndtr, ndtri

# Outside these limits the PLD's floating point fails, and a looser bound stands in.
_PLD_LEAST_DELTA = 1e-11
_PLD_LEAST_NOISE = 0.02
# A larger distribution takes seconds to compose, and a search composes dozens.
_PLD_MOST_POINTS = 2**19
# The FFT's rounding moves δ in proportion to the steps: by up to 0.3 ulp each, against long double.
_DELTA_ERROR_PER_STEP = 2 * 2.0**-52


class SampledSteps(NamedTuple):
    """Gaussian steps that each see a Poisson sample. `noise` is in units of the sensitivity."""

    noise: float
    rate: float
    steps: int


@dataclass(frozen=True)
class PrivacyLoss:
    """What some releases reveal about one unit. Losses compose with `+`; the default is none.

    `mu_squared` is μ² of μ-Gaussian DP (Dong, Roth and Su 2022), and `pure_epsilon` is ε of
    ε-DP. With both, it is their composition. `sampled` is for fl-dp's own accounting.
    """

    mu_squared: float = 0.0
    pure_epsilon: float = 0.0
    sampled: tuple[SampledSteps, ...] = ()

    def __post_init__(self) -> None:
        # Written so that NaN fails: an accountant would read it as no loss at all.
        valid = self.mu_squared >= 0 and self.pure_epsilon >= 0
        if not valid or not all(z > 0 and 0 < q < 1 and n > 0 for z, q, n in self.sampled):
            raise ValueError(f"Not a privacy loss: {self}")

    @classmethod
    def gaussian(cls, noise: float, rate: float = 1.0, steps: int = 1) -> "PrivacyLoss":
        if steps == 0:
            return cls()
        if rate >= 1:
            return cls(mu_squared=steps / noise / noise)
        return cls(sampled=(SampledSteps(float(noise), float(rate), int(steps)),))

    def __add__(self, other: "PrivacyLoss") -> "PrivacyLoss":
        steps: Counter[tuple[float, float]] = Counter()
        for noise, rate, count in self.sampled + other.sampled:
            steps[noise, rate] += count
        return PrivacyLoss(
            self.mu_squared + other.mu_squared,
            self.pure_epsilon + other.pure_epsilon,
            tuple(SampledSteps(*kind, count) for kind, count in sorted(steps.items())),
        )

    def times(self, count: int) -> "PrivacyLoss":
        """The loss of `count` such releases, at least one."""
        sampled = tuple(part._replace(steps=part.steps * count) for part in self.sampled)
        return PrivacyLoss(self.mu_squared * count, self.pure_epsilon * count, sampled)

    def epsilon(self, delta: float) -> float:
        """The ε at `delta`, perhaps infinite. A pure part holds at any δ, 0 included."""
        return _epsilon(self, delta)

    def rdp_epsilon(self, delta: float, order: float | None = None) -> float:
        """The looser figure of Rényi accounting (Mironov 2017), at `order` or the best one."""
        accountant = _rdp_accountant(self._event(), None if order is None else [order])
        return self.pure_epsilon + float(accountant.get_epsilon(delta))

    def best_rdp_order(self, delta: float) -> float:
        return float(_rdp_accountant(self._event(), None).get_epsilon_and_optimal_order(delta)[1])

    def best_of_epsilon(self, delta: float, mean: float, shape: float) -> float:
        """Of the best among a negative binomial number of such runs (Papernot and Steinke 2022)."""
        from dp_accounting.dp_event import RepeatAndSelectDpEvent

        # ε-DP has at most the Rényi divergences of a Gaussian with μ = ε (Bun and Steinke 2016).
        run = PrivacyLoss(self.mu_squared + self.pure_epsilon**2, sampled=self.sampled)._event()
        search = RepeatAndSelectDpEvent(run, float(mean), float(shape))
        return float(_rdp_accountant(search, None).get_epsilon(delta))

    def true_positive_rate(self, false_positive_rate: ArrayLike) -> NDArray[np.float64]:
        """The most that any attacker's test can achieve: the ROC curve that the loss allows."""
        alpha = np.asarray(false_positive_rate, dtype=float)
        if not self.pure_epsilon and not self._has_pld():
            return np.asarray(ndtr(ndtri(alpha) + math.sqrt(self.unsampled_mu_squared())))
        if self.advantage() > 1 - 1e-9:
            return np.ones_like(alpha)
        # Each (ε, δ) that holds bounds the curve by two lines, and together they trace it.
        epsilons = np.concatenate([[0], np.geomspace(1e-3, 50, 600)])
        deltas = self._deltas(epsilons)
        slopes = np.exp(np.minimum(epsilons + self.pure_epsilon, 700))
        alpha = alpha[..., None]
        lines = np.minimum(deltas + slopes * alpha, 1 - (1 - deltas - alpha) / slopes)
        return np.asarray(np.minimum(lines.min(axis=-1), 1))

    def advantage(self) -> float:
        """The most by which any attacker's true-positive rate can exceed its false-positive one."""
        distance = float(self._deltas(np.zeros(1))[0])
        return min(1.0, distance + (1 - distance) * math.tanh(self.pure_epsilon / 2))

    def unsampled_mu_squared(self) -> float:
        """The μ² of the Gaussian parts if sampling earned nothing."""
        return self.mu_squared + sum(steps / noise / noise for noise, _, steps in self.sampled)

    def _event(self) -> Any:
        """The Gaussian parts, as dp-accounting describes them."""
        import dp_accounting as events

        parts = [events.GaussianDpEvent(self.mu_squared**-0.5)] if self.mu_squared else []
        for noise, rate, steps in self.sampled:
            step = events.PoissonSampledDpEvent(rate, events.GaussianDpEvent(noise))
            parts.append(events.SelfComposedDpEvent(step, steps))
        return events.ComposedDpEvent(parts)

    def _has_pld(self) -> bool:
        noises = [part.noise for part in self.sampled]
        if not noises or min(noises) < _PLD_LEAST_NOISE or self.mu_squared >= 1e3:
            return False
        parts, interval = _grid(self)
        return sum(_points(*part, interval) for part in parts) <= _PLD_MOST_POINTS

    def _delta_error(self) -> float:
        return _DELTA_ERROR_PER_STEP * (sum(part.steps for part in self.sampled) + 64)

    def _deltas(self, epsilons: NDArray[np.float64]) -> NDArray[np.float64]:
        """δ at each ε, for all but the pure part."""
        if self._has_pld():
            # Given an array, the library loops in Python over the whole distribution.
            asked = epsilons if len(epsilons) > 1 else float(epsilons[0])
            deltas = np.atleast_1d(_distribution(self).get_delta_for_epsilon(asked))
            return np.minimum(deltas + self._delta_error(), 1)
        mu = math.sqrt(self.unsampled_mu_squared())
        return np.array([_gaussian_delta(mu, epsilon) for epsilon in epsilons])


@dataclass(frozen=True)
class SampledClients:
    """Clients that add the same `noise` to Poisson samples, each at its own (rate, steps).

    No one of them need be the worst by every measure.
    """

    noise: float
    # With rates falling and steps rising. Any other client loses less than one of these.
    samplings: tuple[tuple[float, int], ...]

    def worst(self, measure: Callable[[PrivacyLoss], float]) -> PrivacyLoss:
        """The loss of the client for whom `measure` is greatest."""
        worst, most, spans = PrivacyLoss(), -math.inf, [self.samplings] if self.samplings else []
        while spans:
            span = spans.pop()
            # The first rate with the last steps bounds a whole span, so most need no closer look.
            bound = PrivacyLoss.gaussian(self.noise, span[0][0], span[-1][1])
            if worst != PrivacyLoss() and measure(bound) <= most:
                continue
            if len(span) == 1:
                worst, most = bound, measure(bound)
            else:
                spans += [span[len(span) // 2 :], span[: len(span) // 2]]
        return worst


@dataclass(frozen=True)
class UnlikeClients:
    """Clients with a noise each, so that no one's loss bounds another's."""

    losses: tuple[PrivacyLoss, ...]

    def worst(self, measure: Callable[[PrivacyLoss], float]) -> PrivacyLoss:
        return max(self.losses, key=measure, default=PrivacyLoss())


@dataclass(frozen=True)
class ComposedClients:
    """`clients`, each of whom has lost `extra` as well."""

    clients: "SampledClients | UnlikeClients | ComposedClients"
    extra: PrivacyLoss

    def worst(self, measure: Callable[[PrivacyLoss], float]) -> PrivacyLoss:
        return self.clients.worst(lambda loss: measure(loss + self.extra)) + self.extra


def _rdp_accountant(event: Any, orders: list[float] | None) -> Any:
    from dp_accounting import rdp

    # It warns of each order that it leaves out, which only loosens the bound.
    logging.getLogger("absl").setLevel(logging.ERROR)
    return rdp.RdpAccountant(orders).compose(event)


@lru_cache(maxsize=4096)
def _epsilon(loss: PrivacyLoss, delta: float) -> float:
    ceiling = _gaussian_epsilon(math.sqrt(loss.unsampled_mu_squared()), delta)
    if not loss.sampled or not 0 < ceiling < math.inf:
        return loss.pure_epsilon + ceiling
    error = loss._delta_error()
    if loss._has_pld() and delta >= max(_PLD_LEAST_DELTA, 1.1 * error):
        # The library's own search for ε overflows near 720, while its δ for an ε does not.
        delta_at = _distribution(loss).get_delta_for_epsilon
        if delta_at(ceiling) <= delta - error:
            ceiling = _least_epsilon(delta_at, delta - error, ceiling)
            # Only where rounding takes much of δ can Rényi accounting do better.
            if error < delta / 10:
                return loss.pure_epsilon + ceiling
    return min(loss.pure_epsilon + ceiling, loss.rdp_epsilon(delta))


def _gaussian_delta(mu: float, epsilon: float) -> float:
    """δ = Φ(μ/2 − ε/μ) − e^ε·Φ(−μ/2 − ε/μ), in log space and without ever forming e^ε.

    Balle and Wang 2018, theorem 8.
    """
    if mu == 0:
        return 0.0
    point = mu / 2 - epsilon / mu
    first = float(log_ndtr(point))
    second = math.log(erfcx((mu - point) / math.sqrt(2)) / 2) - point * point / 2
    return math.exp(first) * -math.expm1(min(second - first, 0.0))


def _gaussian_epsilon(mu: float, delta: float) -> float:
    if mu == 0:
        return 0.0
    # Dropping δ's second term gives a bound that is tight for a huge μ.
    ceiling = mu * (mu / 2 + max(0.0, -float(ndtri(delta)))) * (1 + 1e-9)
    if not 1e-8 < mu < 1e6 or math.isinf(ceiling):
        return ceiling
    return _least_epsilon(lambda epsilon: _gaussian_delta(mu, epsilon), delta, ceiling)


def _least_epsilon(delta_at: Callable[[float], float], delta: float, ceiling: float) -> float:
    """The least ε up to `ceiling` with `delta_at(ε) <= delta`, rounded up."""
    if delta_at(0.0) <= delta:
        return 0.0

    def excess(epsilon: float) -> float:
        return math.log(max(delta_at(epsilon), 5e-324) / delta)

    root = brentq(excess, 0.0, ceiling, xtol=1e-13, rtol=1e-12, maxiter=500)
    return float(root) * (1 + 2e-12) + 2e-13


@lru_cache(maxsize=8)
def _distribution(loss: PrivacyLoss) -> Any:
    """The privacy loss distribution of all Gaussian parts (Doroshenko et al. 2022)."""
    parts, interval = _grid(loss)
    first, *others = (_steps(*part, interval) for part in parts)
    for other in others:
        first = first.compose(other)
    return first


def _grid(loss: PrivacyLoss) -> tuple[list[SampledSteps], float]:
    """The Gaussian parts, and an interval that is fine beside one step's spread, within limits."""
    parts = list(loss.sampled)
    if loss.mu_squared:
        parts.append(SampledSteps(loss.mu_squared**-0.5, 1.0, 1))
    extents = [_extent(noise, rate) for noise, rate, _ in parts]
    return parts, max(max(min(spread / 16, wide / 1000), wide / 20_000) for wide, spread in extents)


def _extent(noise: float, rate: float) -> tuple[float, float]:
    """The width of one step's privacy loss distribution, and a bound on its deviation."""
    exponent = (0.5 / noise + 10) / noise
    width = float(np.logaddexp(0, math.log(rate) + exponent)) - math.log1p(rate * -0.999)
    return min(width, 2 * exponent), rate * math.sqrt(math.expm1(min(noise**-2, 100)))


def _points(noise: float, rate: float, steps: int, interval: float) -> float:
    """About how many the library keeps for these steps, by the Chernoff bound that it uses."""
    width, spread = _extent(noise, rate)
    variance = steps * min(spread**2, rate * (noise**-4 / 4 + noise**-2))
    return (width + 17 * math.sqrt(variance) + variance / width) / interval


@lru_cache(maxsize=32)
def _steps(noise: float, rate: float, steps: int, interval: float) -> Any:
    """A run asks for one more step each round. At first, adding one beats starting over."""
    one = _one_step(noise, rate, interval)
    if steps == 1:
        return one
    if steps % 8 == 0 or steps > 256:
        return one.self_compose(steps)
    return _steps(noise, rate, steps - 1, interval).compose(one)


@lru_cache(maxsize=512)
def _one_step(noise: float, rate: float, interval: float) -> Any:
    from dp_accounting.pld import privacy_loss_distribution

    return privacy_loss_distribution.from_gaussian_mechanism(
        noise, sampling_prob=rate, value_discretization_interval=interval
    )
