"""The filters of a key. They need not be secret; only their signs are."""

from importlib.resources import files

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hf_dwm.data.images import Pixels
from hf_dwm.schemes.filter.perturbation import FilterBank

OPPONENT_CHANNELS = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])
PATCH_COUNT = 50_000
VARIANCE_FLOOR = 1 / 12  # The variance of rounding to 8 bits.


def compute_filter_basis(
    images: Pixels, kernel_size: int, component_count: int, channel_count: int
) -> FilterBank:
    """Return filters whose outputs on `images` are uncorrelated and of equal energy.

    Each maps one whitened principal component of the patches to one of the first `channel_count`
    opponent color channels. The kernels sum to zero, and commute with horizontal flips.
    """
    windows = sliding_window_view(images, (kernel_size, kernel_size), axis=(1, 2))
    positions = np.linspace(0, np.prod(windows.shape[:3]) - 1, PATCH_COUNT).astype(int)
    patches = windows[np.unravel_index(positions, windows.shape[:3])].astype(np.float64)
    patches = (patches + patches[..., ::-1]) / 2
    vectors = (patches - patches.mean((2, 3), keepdims=True)).reshape(len(patches), -1)
    variances, axes = np.linalg.eigh(vectors.T @ vectors / len(vectors))
    components = (axes / np.sqrt(variances.clip(0) + VARIANCE_FLOOR / 100)).T[::-1][
        :component_count
    ]
    kernels = components.reshape(-1, 3, kernel_size, kernel_size)
    basis = np.einsum("pihw,ao->pahwio", kernels, OPPONENT_CHANNELS[:channel_count])
    return basis.reshape(-1, kernel_size, kernel_size, 3, 3).astype(np.float32)


def load_filter_bank(name: str) -> FilterBank:
    """Return a bank that recipes/filter_banks.py has optimized."""
    with (files(__package__) / "banks" / f"{name}.npy").open("rb") as file:
        bank: FilterBank = np.load(file)
    return bank


def create_gray_filter_bank(images: Pixels, rng: np.random.Generator) -> FilterBank:
    """Return a random rotation of a luma basis, since the optimized banks rely on color."""
    basis = compute_filter_basis(images, kernel_size=7, component_count=24, channel_count=1)
    rotation, _ = np.linalg.qr(rng.standard_normal((len(basis), len(basis))))
    bank: FilterBank = np.tensordot(rotation, basis, 1).astype(np.float32)
    return bank
