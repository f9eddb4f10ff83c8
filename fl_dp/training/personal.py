"""Layers that each client keeps and trains for itself, as in FedPer (Arivazhagan et al. 2019).

They train beside the others, under `dp_sgd` on the same clipped and noised gradient, and are then
left out of the reply. The server's copy of them stays as it began, and each client starts from it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fl_dp.base.config.schema import Config
from fl_dp.base.errors import InputError
from fl_dp.training.algorithms import packed, unpacked
from fl_dp.training.layout import Arrays, Layout, is_finite, matches
from fl_dp.training.network import Network


@dataclass(frozen=True)
class PersonalLayers:
    """Divides the tensors that train between those that are `shared` and a client's `own`."""

    shared: Layout
    own: Layout
    # For each value that trains, whether it is the client's own.
    is_own: Tensor

    @classmethod
    def of(cls, layout: Layout, whole: Layout, patterns: Sequence[str]) -> "PersonalLayers":
        """`whole` has every name of a tied tensor, and `layout` may have only the first."""
        kept: set[str] = set()
        for pattern in patterns:
            named = set(matches(pattern, whole.names, "personal.layers"))
            found = {s.name for s in whole.slots if named & {whole.names[e] for e in s.entries}}
            if not found:
                raise InputError(f"personal.layers: {pattern!r} matches only frozen tensors.")
            kept |= found
        shared, own = (
            replace(layout, slots=tuple(s for s in layout.slots if (s.name in kept) == wanted))
            for wanted in (False, True)
        )
        if all(slot.is_buffer for slot in shared.slots):
            raise InputError("personal.layers leaves no parameter for the clients to share.")
        is_own = np.repeat([slot.name in kept for slot in layout.slots], layout.sizes)
        return cls(shared, own, torch.from_numpy(is_own))

    def model(self, arrays: Arrays, state: bytes) -> Arrays:
        """Return the global model `arrays`, with the layers that a client has kept in `state`."""
        return self.own.with_values(arrays, unpacked(state)["layers"]) if state else arrays

    def divided(self, trained: Tensor, state: bytes) -> tuple[Tensor, bytes]:
        """Split a client's flat weights into the shared ones and its next state."""
        is_own = self.is_own.to(trained.device)
        # Layers from a round that diverged would spoil all later ones.
        kept = packed({"layers": trained[is_own].cpu()}) if is_finite(trained) else state
        return trained[~is_own], kept


def personal_layers(config: Config, network: Network) -> PersonalLayers | None:
    patterns = config.personal.layers
    return PersonalLayers.of(network.layout, network.whole_layout, patterns) if patterns else None
