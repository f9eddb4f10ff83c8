"""DP-SGD inside one client (Abadi et al. 2016): sample, clip each gradient, noise their sum."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from fl_dp.copying.global_generators import Generators
from fl_dp.data.examples import AnyExamples, Records
from fl_dp.data.partition import without_blanks
from fl_dp.errors import cause_of
from fl_dp.learning.example_gradients import example_gradients
from fl_dp.learning.network import Network
from fl_dp.learning.training import Steps
from fl_dp.machine import strict_float32
from fl_dp.privacy.diagnostics import Diagnostics
from fl_dp.privacy.mechanism import key_torch, noisy_gradient_sum
from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.privacy.randomness import Stream, seeded_generator


@contextmanager
def private_steps(
    network: Network,
    examples: AnyExamples,
    plan: PrivacyPlan,
    stream: Stream,
    diagnostics: Diagnostics,
    *,
    own_algorithm: bool = True,
) -> Iterator[Steps]:
    """Just the steps that are accounted for. They depend on the data only through noised sums."""
    rate, steps = plan.example_sampling(len(examples))

    def note(error: Exception) -> None:
        diagnostics.example_error = cause_of(error)

    def gradients(secret: Callable[[], AbstractContextManager[None]]) -> Iterator[Sequence[Tensor]]:
        for _ in range(steps):
            rows = torch.from_numpy(stream.poisson_sample(len(examples), rate))
            rows = without_blanks(examples, rows)
            seed = _seed(stream) if isinstance(examples, Records) else 0
            with secret(), torch.enable_grad():
                chunks = example_gradients(
                    network, examples, rows, seed, note, rate * len(examples)
                )
                with strict_float32(network.device):
                    total = noisy_gradient_sum(plan, chunks, stream, network.device, diagnostics)
            # The expected batch size, because the real one is private.
            yield network.layout.gradients_in((total / (rate * len(examples))).to(network.dtype))

    # Dropout masks follow an example's place in its batch, so they are as secret as the sample.
    seed = _seed(stream)
    with network.seeded(seed):
        key_torch(stream, network.device)
        if not own_algorithm:
            yield Steps(steps, gradients(nullcontext))
            return
        secret = Generators(network.device)
    # How far those have advanced depends on the data, so an algorithm draws from others.
    with network.seeded(int(seeded_generator(seed, "algorithm").integers(2**32))):
        yield Steps(steps, gradients(secret.in_use))


def _seed(stream: Stream) -> int:
    return int(stream.uniform(1)[0] * 2**32)
