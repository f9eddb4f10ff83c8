"""Drawing noise as a tensor, in the quickest way that its distribution and the device allow."""

import torch
from torch import Tensor

from fl_dp.privacy.noise import Gaussian, Noise
from fl_dp.privacy.randomness import SecureStream, SeededStream, Stream

# With fewer, starting a thread costs more than it saves.
_VALUES_A_THREAD = 2**19


def draw_on(noise: Noise, stream: Stream, size: int, device: torch.device) -> Tensor:
    """Return a draw of `noise` as a float64 tensor on `device`, which the caller may change."""
    if isinstance(noise, Gaussian):
        threads = min(torch.get_num_threads(), size // _VALUES_A_THREAD)
        if threads > 1 and isinstance(stream, SecureStream):
            # A cipher's normals take longer than seeded ones.
            return torch.from_numpy(stream.normal_on_threads(size, threads)).to(device)
        if device.type == "cuda" and isinstance(stream, SeededStream):
            # Unlike the CPU's, CUDA's generator keeps all 64 bits of its seed.
            generator = torch.Generator(device).manual_seed(int(stream.generator.integers(2**63)))
            return torch.randn(size, generator=generator, device=device, dtype=torch.float64)
    return torch.as_tensor(noise.draw(stream, size)).to(device, torch.float64)
