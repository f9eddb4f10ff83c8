"""The scattering transform of Bruna and Mallat: Morlet wavelets, depth 2, two scales, 8 angles.

With φ a Gaussian blur, the 81 maps of an image x are x∗φ, then |x∗ψ|∗φ for the 8 fine and the 8
coarse wavelets, then ||x∗fine|∗coarse|∗φ for the 64 pairs. Each is sampled at every fourth pixel.

Every Fourier transform is a pair of real matrix products, one along each axis, with the images in
the last dimension. For small images that is several times faster than FFTs.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

ANGLES = 8
MAPS = 1 + 2 * ANGLES + ANGLES**2
STRIDE = 4

_FINE_WIDTH = 0.8
_FINE_FREQUENCY = 0.75 * np.pi
_SLANT = 4 / ANGLES
# The published features scale their filters with π cut to five digits.
_TWO_PI = 2 * 3.1415
# Enough images to fill a matrix product, and few enough to stay in the CPU's cache.
_CPU_PIXELS = 16 * 28 * 28


class Scattering(nn.Module):
    """From (N, C, height, width) to (N, 81·C, height // 4, width // 4), each channel on its own."""

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        rows, columns = _reflection(height), _reflection(width)
        padded = len(rows), len(columns)
        self.image_spectrum = _Spectrum(rows, columns)
        self.map_spectrum = _Spectrum(np.eye(padded[0]), np.eye(padded[1]))
        self.fine = _WaveletModulus(*padded, stride=1)
        self.coarse = _WaveletModulus(*padded, stride=2)
        self.blur_image = _Separable(_blur(padded[0], 1) @ rows, _blur(padded[1], 1) @ columns)
        self.blur_fine = _Separable(_blur(padded[0], 1), _blur(padded[1], 1))
        self.blur_coarse = _Separable(_blur(padded[0], 2), _blur(padded[1], 2))

    def forward(self, images: Tensor) -> Tensor:
        count, channels, height, width = images.shape
        planes = images.flatten(0, 1).float()
        at_once = max(1, _CPU_PIXELS // (height * width)) if images.is_cpu else len(planes)
        maps = torch.cat([self._scatter(some) for some in planes.split(at_once)])
        return maps.reshape(count, channels * MAPS, *maps.shape[2:])

    def _scatter(self, planes: Tensor) -> Tensor:
        count = len(planes)
        planes = planes.permute(1, 2, 0).contiguous()
        spectrum = self.image_spectrum(planes)
        fine = self.fine(spectrum)
        pairs = self.blur_coarse(self.coarse(self.map_spectrum(fine)))
        orders = [
            self.blur_image(planes),
            self.blur_fine(fine),
            self.blur_coarse(self.coarse(spectrum)),
            pairs.unflatten(2, (ANGLES, ANGLES, count)).transpose(2, 3).flatten(2),
        ]
        return torch.cat(orders, 2).unflatten(2, (MAPS, count)).permute(3, 2, 0, 1).contiguous()


class _Separable(nn.Module):
    """One matrix down each column of (y, x, image), and another along each row."""

    def __init__(self, down: NDArray, along: NDArray) -> None:
        super().__init__()
        self.down, self.along = _constant(down), _constant(along)

    def forward(self, maps: Tensor) -> Tensor:
        half_done = self.down @ maps.flatten(1)
        return _each(self.along, half_done.view(-1, self.along.shape[1], maps.shape[2]))


class _Spectrum(_Separable):
    """From (y, x, image), padded by two matrices, to (ky, real or imaginary × kx, image)."""

    def __init__(self, rows: NDArray, columns: NDArray) -> None:
        down, along = np.fft.fft(rows, axis=0), np.fft.fft(columns, axis=0)
        interleaved = np.stack([down.real, down.imag], 1).reshape(2 * len(down), -1)
        super().__init__(interleaved, _real_form(along))


class _WaveletModulus(nn.Module):
    """From a spectrum to |x∗ψ| as (y, x, angle × image), for wavelets as wide as the stride."""

    def __init__(self, height: int, width: int, stride: int) -> None:
        super().__init__()
        self.stride, self.height, self.width = stride, height // stride, width // stride
        # Subsampling averages the frequencies that become aliases of each other.
        gains = np.stack([_morlet(height, width, stride, angle) for angle in range(ANGLES)])
        gains = gains.reshape(ANGLES, stride, self.height, stride, self.width) / stride**2
        gains = np.stack([gains.transpose(2, 4, 0, 1, 3)] * 2, 1)
        self.gains = _constant(gains.reshape(-1, ANGLES, stride**2))
        self.along = _constant(_real_form(np.fft.ifft(np.eye(self.width))))
        down = _real_form(np.fft.ifft(np.eye(self.height))).reshape(-1, 2, self.height)
        self.down = _constant(down.transpose(0, 2, 1).reshape(len(down), -1))

    def forward(self, spectrum: Tensor) -> Tensor:
        stride, height, width = self.stride, self.height, self.width
        aliases = spectrum.view(stride, height, 2, stride, width, -1).permute(1, 2, 4, 0, 3, 5)
        aliases = aliases.reshape(len(self.gains), stride**2, -1)
        filtered = self.gains * aliases if stride == 1 else self.gains @ aliases
        half_done = _each(self.along, filtered.view(height, 2 * width, -1))
        real, imaginary = (self.down @ half_done.view(2 * height, -1)).view(2, height, width, -1)
        return real.mul_(real).addcmul_(imaginary, imaginary).sqrt_()


def _each(matrix: Tensor, stack: Tensor) -> Tensor:
    # `matrix @ stack` may copy the stack to transpose it.
    return torch.bmm(matrix.expand(len(stack), -1, -1), stack)


def _constant(values: NDArray) -> Tensor:
    return nn.Buffer(torch.from_numpy(np.ascontiguousarray(values, np.float32)))


def _real_form(matrix: NDArray) -> NDArray:
    """A complex matrix, acting on real parts stacked above imaginary ones."""
    return np.block([[matrix.real, -matrix.imag], [matrix.imag, matrix.real]])


def _reflection(size: int) -> NDArray:
    """The matrix that mirrors a line outwards, to make room for one more output at each end."""
    extra = (size // STRIDE + 2) * STRIDE - size
    return np.eye(size)[np.pad(np.arange(size), (extra // 2, extra - extra // 2), "reflect")]


def _wrapped_offsets(size: int) -> NDArray:
    """(turn, position): the offsets from 0 that land on each position of a circle."""
    return np.arange(-2 * size, 2 * size).reshape(-1, size)


def _blur(size: int, stride: int) -> NDArray:
    """The matrix that applies φ to a padded line held at `stride`, subsamples it and unpads it."""
    width = 2 * _FINE_WIDTH
    bell = np.exp(-0.5 * (_wrapped_offsets(size) / width) ** 2).sum(0) / (width * _TWO_PI**0.5)
    held = size // stride
    gains = np.fft.fft(bell).real[np.fft.fftfreq(held, 1 / held).round().astype(int)]
    circulant = np.fft.ifft(gains[:, None] * np.fft.fft(np.eye(held), axis=0), axis=0).real
    return circulant[:: STRIDE // stride][1:-1]


def _morlet(height: int, width: int, scale: int, angle: int) -> NDArray:
    """The spectrum, which is real, of a plane wave under an elliptic bell, shifted to mean zero."""
    theta = (ANGLES // 2 - 1 - angle) * np.pi / ANGLES
    y, x = _wrapped_offsets(height)[:, :, None, None], _wrapped_offsets(width)
    with_wave = y * np.cos(theta) + x * np.sin(theta)
    across = x * np.cos(theta) - y * np.sin(theta)
    sigma = _FINE_WIDTH * scale
    bell = np.exp(-(with_wave**2 + (_SLANT * across) ** 2) / (2 * sigma**2))
    wave = bell * np.exp(1j * _FINE_FREQUENCY / scale * with_wave)
    wavelet = (wave - bell * wave.sum() / bell.sum()).sum((0, 2))
    return np.fft.fft2(wavelet).real * _SLANT / (_TWO_PI * sigma**2)
