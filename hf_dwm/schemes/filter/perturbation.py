"""The perturbation that a filter gives an image, and how much of it the image can hide.

Stored keys depend on this arithmetic. It uses integer kernels, sums and square roots only, which
give the same bits on every processor.
"""

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray
from PIL import Image

from hf_dwm.data.images import Perturbation, Pixels

# Filter count, kernel row, kernel column, input channel, output channel.
FilterBank = NDArray[np.float32]
Kernel = NDArray[np.float32]

CANONICAL_SIDE = 160  # Larger images are filtered at this short side.
MASK_SIDE = 320
MAX_KERNEL_VALUE = 400  # So that the sums of a 7 x 7 kernel are exact in float32.
MAX_GRAY_CHROMA = 1.0
ENERGY_WINDOW = 7
ENERGY_FLOOR = 0.05
PEAK_RATIO = 5.0  # Of the largest change to the root mean square.
TEXTURE_RATIO = 0.6
MASK_FLOOR = 0.5
MAX_ENLARGED_CHANGE = 8.0  # In levels. Larger peaks tint thin structures when they are enlarged.


def combine_filters(bank: FilterBank, signs: NDArray[np.integer]) -> Kernel:
    """Return the signed sum in integers, with taps that add up to 0, so flat regions stay."""
    kernel = (bank.astype(np.float64) * signs[:, None, None, None, None]).sum(0)
    kernel = np.rint(kernel * (MAX_KERNEL_VALUE / max(np.abs(kernel).max(), 1e-12)))
    kernel[len(kernel) // 2, len(kernel) // 2] -= kernel.sum((0, 1))
    result: Kernel = kernel.astype(np.float32)
    return result


def apply_kernel(pixels: Pixels, kernel: Kernel) -> Perturbation:
    """Correlate with edge padding. `kernel` may have any number of output channels."""
    size, (height, width) = len(kernel), pixels.shape[:2]
    padded = _pad_edges(pixels, size // 2).astype(np.float32) - 128
    # In this layout the taps of each output row are contiguous, which makes it one matrix product.
    rows = as_strided(padded, (len(padded), width, 3 * size), padded.strides).mT.copy()
    windows = as_strided(rows, (height, 3 * size * size, width), rows.strides)
    output: Perturbation = (kernel.reshape(3 * size * size, -1).T @ windows).mT.copy()
    return output


def compute_direction(pixels: Pixels, kernel: Kernel) -> Perturbation:
    """Return the perturbation at a root mean square of 1, or zeros for a constant image.

    Local energy is partly equalized, so that a few strong edges do not take the whole budget. A
    gray image gets one channel.
    """
    output = apply_kernel(pixels, kernel)
    if is_gray(pixels):
        output = 3 * output[..., :1] + 6 * output[..., 1:2] + output[..., 2:]
    output = normalize_rms(output)
    energy = _blur(_average_channels(np.square(output)), ENERGY_WINDOW)
    output = normalize_rms(output / np.sqrt(np.sqrt(energy + ENERGY_FLOOR)))
    return normalize_rms(clip_softly(output, PEAK_RATIO))


def compute_texture_budget(pixels: Pixels) -> float:
    """Return the root mean square change, in levels, that the image's texture hides."""
    values = pixels.astype(np.float32)
    return TEXTURE_RATIO * compute_rms(values - _blur(values, 5))


def compute_pixel_limits(pixels: Pixels) -> Perturbation:
    """Return each pixel's largest change, from the standard deviation of its neighborhood."""
    values = pixels.astype(np.float32)
    variance = _blur(np.square(values), 3) - np.square(_blur(values, 3))
    limits: Perturbation = MASK_FLOOR + np.sqrt(_average_channels(variance).clip(0))
    return limits.clip(max=MAX_ENLARGED_CHANGE) if min(pixels.shape[:2]) >= MASK_SIDE else limits


def clip_softly(values: Perturbation, limits: Perturbation | float) -> Perturbation:
    clipped: Perturbation = values / np.sqrt(1 + np.square(values / limits))
    return clipped


def reduce_pixels(pixels: Pixels, short_side: int) -> Pixels:
    height, width = pixels.shape[:2]
    if min(height, width) <= short_side:
        return pixels
    scale = short_side / min(height, width)
    size = round(width * scale), round(height * scale)
    image = Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC, reducing_gap=3)
    return np.asarray(image)


def is_gray(pixels: Pixels) -> bool:
    values = pixels[::2, ::2].astype(np.float32)
    return compute_rms(values - _average_channels(values)) < MAX_GRAY_CHROMA


def compute_rms(values: Perturbation) -> float:
    return float(np.sqrt(np.square(values).sum(dtype=np.float64) / values.size))


def normalize_rms(values: Perturbation) -> Perturbation:
    return values / (compute_rms(values) or 1)


def _average_channels(values: Perturbation) -> Perturbation:
    if values.shape[2] == 1:
        return values
    return (values[..., :1] + values[..., 1:2] + values[..., 2:]) / 3


def _blur(values: Perturbation, size: int) -> Perturbation:
    """Return the mean over a square window, with edge padding."""
    height, width = values.shape[:2]
    padded = _pad_edges(values, size // 2)
    rows = sum((padded[shift : shift + height] for shift in range(1, size)), padded[:height])
    sums = sum((rows[:, shift : shift + width] for shift in range(1, size)), rows[:, :width])
    return sums / size**2


def _pad_edges[Scalar: np.generic](values: NDArray[Scalar], radius: int) -> NDArray[Scalar]:
    """Equal to `np.pad` in mode "edge", whose overhead would dominate on small images."""
    for axis in (0, 1):
        values = values.take(np.arange(-radius, values.shape[axis] + radius), axis, mode="clip")
    return values
