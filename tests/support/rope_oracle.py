"""RoPE by complex numbers in float64."""

import numpy as np


def rotate(x, positions, frequencies, layout, amplitude=1):
    x, half = np.asarray(x).astype(np.float64), x.shape[-1] // 2
    pairs = x[..., :half] + 1j * x[..., half:] if layout == "half" else x.copy().view(np.complex128)
    pairs = amplitude * pairs * np.exp(1j * np.asarray(positions)[..., None, None] * frequencies)
    if layout == "interleaved":
        return np.ascontiguousarray(pairs).view(np.float64)
    return np.concatenate([pairs.real, pairs.imag], axis=-1)


def plain(dim, theta=1e4):
    return np.array([theta ** (-2 * i / dim) for i in range(dim // 2)])
