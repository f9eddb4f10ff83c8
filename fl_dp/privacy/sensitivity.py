"""The clipping rule, and the sensitivity that follows from it. clipping.py applies it to values."""

import math
from dataclasses import dataclass

from fl_dp.base.config.schema import ClipScope


@dataclass(frozen=True)
class Clipper:
    """The rule that tensors of the given `sizes` are scaled down to `bound` in the L1 or L2 norm.

    The scope `global` bounds all tensors together, and `per_layer` each on its own.

    The plan's digest hashes this class's repr, so its name and fields must not change.
    """

    bound: float
    order: int
    scope: ClipScope
    sizes: tuple[int, ...]

    @property
    def l2_sensitivity(self) -> float:
        """The greatest L2 norm of a clipped contribution, in units of the bound."""
        return math.sqrt(len(self._groups))

    @property
    def l1_sensitivity(self) -> float:
        """The greatest L1 norm of a clipped contribution, in units of the bound."""
        return len(self._groups) if self.order == 1 else sum(map(math.sqrt, self._groups))

    @property
    def _groups(self) -> tuple[int, ...]:
        return self.sizes if self.scope == "per_layer" else (sum(self.sizes),)
