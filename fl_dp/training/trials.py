"""Comparing a fast path with a plain loop, at weights that no data has touched."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from fl_dp.data.examples import Examples
from fl_dp.training.network import Network


@contextmanager
def on_trial(network: Network) -> Iterator[Network]:
    """Yield a copy in eval mode, at fixed weights near the initial ones.

    A private example may decide when a trial happens, so the weights of that moment must not count.
    """
    tried, generator = network.fork(), torch.Generator().manual_seed(0)
    first = network.layout.split(network.layout.flatten(network.initial))
    for weight, initial in zip(tried.trainable, first, strict=True):
        # An adapter starts with zeros, behind which a wrong gradient would hide.
        weight.data = (initial + 0.01 * torch.randn(weight.shape, generator=generator)).to(weight)
    tried.set_mode(training=False)
    with tried.seeded(0), torch.enable_grad():
        yield tried


def are_close(found: Sequence[Tensor], wanted: Sequence[Tensor], tolerance: float) -> bool:
    """Compare tensor by tensor, with an allowance for those that hold only rounding."""
    norms = torch.stack([tensor.norm() for tensor in wanted])
    pairs = zip(found, wanted, strict=True)
    errors = torch.stack([(one.flatten() - other.flatten()).norm() for one, other in pairs])
    return bool(norms.any() and (errors <= tolerance * (norms + 0.01 * norms.norm())).all())


def made_up_like(examples: Examples, rows: int) -> Examples:
    generator = torch.Generator().manual_seed(0)

    def drawn(like: Tensor) -> Tensor:
        values = torch.rand(rows, *like.shape[1:], generator=generator)
        return (values if like.is_floating_point() else values > 0.25).to(like.dtype)

    return Examples(drawn(examples.inputs), drawn(examples.targets))
