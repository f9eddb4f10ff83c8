"""What the server and all clients of a run have in common."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from fl_dp.algorithms.base import Algorithm, fresh_copy
from fl_dp.algorithms.choice import reply_layout
from fl_dp.config.schema import Config
from fl_dp.copying.template import Template
from fl_dp.learning.layout import Arrays, Layout
from fl_dp.learning.network import Network
from fl_dp.learning.precision import weight_type
from fl_dp.privacy.plan import PrivacyPlan


@dataclass(frozen=True)
class Recipe:
    config: Config
    plan: PrivacyPlan
    network: Network
    algorithm: Algorithm = field(default_factory=Algorithm)

    def for_client(self, client: int) -> "Recipe":
        """With that client's own noise, where each has one."""
        return replace(self, plan=self.plan.for_client(client)) if self.plan.by_client else self

    @property
    def draws_in_secret(self) -> bool:
        """Whether dropout and augmentation do, so that it cannot show which engine drew them."""
        return self.plan.dp.secure_rng and bool(self.plan.noise)

    def fresh_algorithm(self) -> Algorithm:
        """For one client. Its own generators follow from torch's, as it now is."""
        return Template(fresh_copy(self.algorithm), "The algorithm").seeded_copy()

    @cached_property
    def extra_size(self) -> int:
        return sum(self.reply_layout.sizes) - sum(self.network.layout.sizes)

    @cached_property
    def reply_layout(self) -> Layout:
        return reply_layout(self.algorithm, self.network.layout)

    def unchanged_reply(self, arrays: Arrays) -> Arrays:
        """The arrays of a reply that adds nothing to the model `arrays`."""
        if not self.extra_size:
            return arrays
        return [*arrays, np.zeros(self.extra_size, weight_type(self.config.precision))]
