"""Trust models: who adds the noise, what the server sees, and the two guarantees that follow."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

from fl_dp.base.config.schema import Adversary
from fl_dp.privacy.guarantee import Guarantees

if TYPE_CHECKING:
    from fl_dp.privacy.plan import PrivacyPlan
    from fl_dp.privacy.spending import SpendingLog


class Trust(ABC):
    # Each release has all the noise that it relies on, so the server may use it as it likes.
    releases_stand_alone: ClassVar[bool] = False
    # Each release is a share, which the server may see only within one sum.
    needs_secure_sum: ClassVar[bool] = False
    # The server sees updates without noise, and adds the noise itself.
    trusts_server: ClassVar[bool] = False
    # Whom a target is against, unless the config says.
    adversary: ClassVar[Adversary] = "server"
    # How far a neighbour can move one client's contribution, in units of its greatest norm.
    distance: ClassVar[int] = 1

    @abstractmethod
    def client_scale(self, scale: float, min_replies: int) -> float:
        """A client's part of noise of `scale`."""

    @abstractmethod
    def guarantees(self, plan: "PrivacyPlan", log: "SpendingLog") -> Guarantees:
        """The worst client's, under a plan that adds noise."""


@dataclass(frozen=True)
class Local(Trust):
    """Each client adds all of the noise (Kasiviswanathan et al. 2011)."""

    releases_stand_alone = True
    # Replacing a client's data can move its release by 2C; zeroing it, by C.
    distance = 2

    def client_scale(self, scale: float, min_replies: int) -> float:
        return scale

    def guarantees(self, plan: "PrivacyPlan", log: "SpendingLog") -> Guarantees:
        if plan.mechanism.clips_examples:
            server = plan.example_guarantee(log.releases)
            return Guarantees(server, server)
        server = plan.guarantee(plan.client_loss(0, int(log.releases.max())), "replace_one")
        if not plan.noise_adds_up:
            return Guarantees(server, server)
        public = plan.sum_guarantee(log, parts=1)
        return Guarantees(server, server if server.epsilon < public.epsilon else public)


@dataclass(frozen=True)
class Distributed(Trust):
    """Any `min_replies` shares add up to the noise (Dwork, Kenthapadi et al. 2006).

    The server sees only their sum, under secure aggregation (Bell et al. 2020).
    """

    needs_secure_sum = True

    def client_scale(self, scale: float, min_replies: int) -> float:
        return scale / math.sqrt(min_replies)

    def guarantees(self, plan: "PrivacyPlan", log: "SpendingLog") -> Guarantees:
        public = plan.sum_guarantee(log, parts=plan.min_replies)
        return Guarantees(public, public)


@dataclass(frozen=True)
class Central(Trust):
    """The server noises the sum (McMahan, Ramage, Talwar and Zhang 2018)."""

    trusts_server = True
    adversary = "public"

    def client_scale(self, scale: float, min_replies: int) -> float:
        return 0.0

    def guarantees(self, plan: "PrivacyPlan", log: "SpendingLog") -> Guarantees:
        public = plan.central_guarantee(log.aggregates, int(log.releases.max()))
        reason = "under central trust it receives each update without noise"
        return Guarantees(replace(public, loss=None, reason=reason), public)
