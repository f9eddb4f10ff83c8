"""The privacy of a search that shows only its best trial (Papernot and Steinke 2022).

It holds for independent trials with fresh noise, whose number is random and stays secret.
"""

import math
from dataclasses import dataclass
from typing import Any

from scipy.optimize import brentq
from scipy.stats import nbinom

from fl_dp.privacy.accounting import PrivacyLoss
from fl_dp.privacy.guarantee import Guarantees
from fl_dp.privacy.randomness import Stream

# With a shape of 0, a quarter of all searches would stop after one trial.
SHAPE = 2


@dataclass(frozen=True)
class Search:
    """Its number of trials is negative binomial, and at least 1."""

    mean: float

    def trials(self, stream: Stream) -> int:
        def excess(chance: float) -> float:
            return SHAPE * (1 - chance) / (chance * (1 - chance**SHAPE)) - self.mean

        counts = nbinom(SHAPE, brentq(excess, 1e-12, 1 - 1e-9, xtol=1e-300))
        # By the upper tail, which a uniform draw in (0, 1] resolves best.
        return max(1, int(counts.isf((1 - stream.uniform(1)[0]) * counts.sf(0))))

    def privacy(self, one_run: Guarantees) -> dict[str, dict[str, Any]]:
        """In the form of a result's `privacy`."""
        server, public = one_run.as_json()["server"], one_run.public
        if server["epsilon"] is not None:
            server |= {"epsilon": None, "reason": "it sees every trial, and not just the best"}
        stated = public.as_json()
        if public.loss is not None and stated["epsilon"] is not None:

            def of_search(loss: PrivacyLoss) -> float:
                return self._epsilon(loss, public.delta)

            epsilon = of_search(public.clients.worst(of_search) if public.clients else public.loss)
            unbounded = {"epsilon": None, "reason": public.reason}
            stated |= {"epsilon": epsilon} if math.isfinite(epsilon) else unbounded
        return {"server": server, "public": stated}

    def _epsilon(self, loss: PrivacyLoss, delta: float) -> float:
        if not loss.mu_squared and not loss.sampled:
            return (2 + SHAPE) * loss.pure_epsilon
        return loss.best_of_epsilon(delta, self.mean, SHAPE)
