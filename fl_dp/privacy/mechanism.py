"""What a client does to its trained weights before they leave: clip, then noise."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fl_dp.privacy.clipping import Clipped
from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.privacy.randomness import SeededStream, Stream

# Where torch's saved CPU generator holds its Mersenne Twister, in 64-bit words.
_TWISTER_START, _TWISTER_WORDS = 3, 624


@dataclass(frozen=True)
class Release:
    # The only part that may leave the client.
    weights: Tensor
    # The clipped contribution before noise, and how it was clipped.
    signal: Tensor
    clipped: Clipped


def draw_noise(stream: Stream, scale: float, like: Tensor, *, laplace: bool = False) -> Tensor:
    """Float64 noise with the shape and device of `like`. `scale` is a std, or Laplace's b."""
    if like.is_cuda and not laplace and isinstance(stream, SeededStream):
        # Unlike the CPU's, CUDA's generator keeps all 64 bits of its seed.
        generator = torch.Generator(like.device).manual_seed(int(stream.generator.integers(2**63)))
        noise = torch.randn(
            like.shape, generator=generator, device=like.device, dtype=torch.float64
        )
        return noise.mul_(scale)
    draws = stream.laplace(like.numel()) if laplace else stream.normal(like.numel())
    draws *= scale
    return torch.from_numpy(draws).to(like.device).view(like.shape)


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
    clipper = plan.clipper if bound is None else replace(plan.clipper, bound=bound)
    signal, clipped = clipper.clip(trained if plan.clips_weights else trained.double() - start)
    if plan.clips_weights and not clipped.finite:
        # A zero update, which here means the starting weights.
        signal, _ = clipper.clip(start)
    if plan.client_noise:
        weights = draw_noise(stream, plan.client_noise, signal, laplace=plan.laplace).add_(signal)
    elif clipped.within_bound:
        return Release(trained, signal, clipped)
    else:
        weights = signal.clone()
    if not plan.clips_weights:
        weights.add_(start)
    return Release(weights.to(trained.dtype), signal, clipped)
