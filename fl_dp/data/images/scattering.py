"""The scattering transform of Bruna and Mallat: Morlet wavelets, depth 2, two scales, 8 angles.

With φ a Gaussian blur, the 81 maps of an image x are x∗φ, then |x∗ψ|∗φ for the 8 fine and the 8
coarse wavelets, then ||x∗fine|∗coarse|∗φ for the 64 pairs. Each is sampled at every fourth pixel.

The wavelets are applied by FFT, all angles at once. The blur is separable and keeps few pixels, so
it is two small matrix products.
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
# Few enough images at once to stay in the CPU's cache.
_CPU_PIXELS = 16 * 28 * 28


class Scattering(nn.Module):
    """From (N, C, height, width) to (N, 81·C, height // 4, width // 4), each channel on its own."""

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        rows, columns = _reflection(height), _reflection(width)
        padded = len(rows), len(columns)
        self.pad = _Separable(rows, columns)
        self.fine = _WaveletModulus(*padded, stride=1)
        self.coarse = _WaveletModulus(*padded, stride=2)
        self.blur = _Separable(_blur(padded[0], 1), _blur(padded[1], 1))
        self.blur_coarse = _Separable(_blur(padded[0], 2), _blur(padded[1], 2))

    def forward(self, images: Tensor) -> Tensor:
        count, channels, height, width = images.shape
        planes = images.reshape(-1, 1, height, width).float()
        at_once = max(1, _CPU_PIXELS // (height * width)) if images.is_cpu else len(planes)
        maps = torch.cat([self._scatter(some) for some in planes.split(at_once)])
        return maps.view(count, channels * MAPS, *maps.shape[2:])

    def _scatter(self, planes: Tensor) -> Tensor:
        padded = self.pad(planes)
        spectrum = torch.fft.fft2(padded)
        fine = self.fine(spectrum)
        orders = [
            self.blur(padded),
            self.blur(fine),
            self.blur_coarse(self.coarse(spectrum)),
            self.blur_coarse(self.coarse(torch.fft.fft2(fine))),
        ]
        return torch.cat(orders, 1)


class _Separable(nn.Module):
    """One matrix down each column of a map, and another along each row."""

    def __init__(self, down: NDArray, along: NDArray) -> None:
        super().__init__()
        self.down, self.along = _constant(down), _constant(along.T)

    def forward(self, maps: Tensor) -> Tensor:
        return self.down @ (maps @ self.along)


class _WaveletModulus(nn.Module):
    """From the spectra of M maps to 8·M maps |x∗ψ|, for the wavelets whose scale is `stride`."""

    def __init__(self, height: int, width: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        gains = np.stack([_morlet(height, width, stride, angle) for angle in range(ANGLES)])
        # A gain is real: it scales a real part and the imaginary part beside it alike.
        gains = gains.repeat(2, axis=-1) / (height * width)
        self.gains = _constant(gains.reshape(ANGLES, stride, height // stride, stride, -1))

    def forward(self, spectra: Tensor) -> Tensor:
        parts = torch.view_as_real(spectra).view(len(spectra), -1, 1, *self.gains.shape[1:])
        # Subsampling adds up the frequencies that become aliases, so the inverse FFT is smaller.
        filtered = parts[..., 0, :, 0, :] * self.gains[:, 0, :, 0]
        for y, x in list(np.ndindex(self.stride, self.stride))[1:]:
            filtered.addcmul_(parts[..., y, :, x, :], self.gains[:, y, :, x])
        filtered = torch.view_as_complex(filtered.flatten(1, 2).unflatten(-1, (-1, 2)))
        # Faster than the complex `abs`.
        squares = torch.view_as_real(torch.fft.ifft2(filtered, norm="forward")).square_()
        return (squares[..., 0] + squares[..., 1]).sqrt_()


def _constant(values: NDArray) -> Tensor:
    return nn.Buffer(torch.from_numpy(np.ascontiguousarray(values, np.float32)))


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
