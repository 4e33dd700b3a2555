"""A differentiable JPEG round trip with 4:2:0 subsampling, to optimize perturbations through."""

import io
from functools import cache

import numpy as np
import torch
from PIL import Image
from scipy.fft import dct
from torch.nn import functional

BLOCK_SIDE = 8
RGB_TO_YCBCR = [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]]
GRADIENT_MODULATION = 0.8  # Rounding's gradient is 0.2 at integers, and 1.8 halfway between them.


def simulate_jpeg(images, qualities):
    """Compress and decompress each image at its quality, from 50 to below 100.

    `images` has the shape (batch, 3, height, width), and values from -0.5 to 0.5.
    """
    height, width = images.shape[2:]
    padding = 0, -width % (2 * BLOCK_SIDE), 0, -height % (2 * BLOCK_SIDE)
    padded = functional.pad(images * 255, padding, "replicate")
    to_ycbcr = images.new_tensor(RGB_TO_YCBCR)
    planes = torch.einsum("ac,nchw->nahw", to_ycbcr, padded)
    scales = (2 - qualities / 50).view(-1, 1, 1, 1, 1, 1)
    luma_table, chroma_table = images.new_tensor(read_quantization_tables())
    luma = quantize_blocks(planes[:, :1], scales * luma_table)
    chroma = quantize_blocks(functional.avg_pool2d(planes[:, 1:], 2), scales * chroma_table)
    planes = torch.cat([luma, functional.interpolate(chroma, scale_factor=2, mode="bilinear")], 1)
    return torch.einsum("ca,nahw->nchw", to_ycbcr.inverse(), planes)[..., :height, :width] / 255


def quantize_blocks(planes, step_sizes):
    transform = planes.new_tensor(dct(np.eye(BLOCK_SIDE), axis=0, norm="ortho"))
    blocks = planes.unflatten(3, (-1, BLOCK_SIDE)).unflatten(2, (-1, BLOCK_SIDE)).transpose(3, 4)
    values = transform @ blocks @ transform.T / step_sizes
    smooth = values - GRADIENT_MODULATION * torch.sin(2 * torch.pi * values) / (2 * torch.pi)
    rounded = smooth + (values.round() - smooth).detach()
    return (transform.T @ (rounded * step_sizes) @ transform).transpose(3, 4).reshape(planes.shape)


@cache
def read_quantization_tables():
    """Return the standard luma and chroma tables, which libjpeg uses unscaled at quality 50."""
    Image.new("RGB", (BLOCK_SIDE, BLOCK_SIDE)).save(buffer := io.BytesIO(), "JPEG", quality=50)
    return np.reshape(list(Image.open(buffer).quantization.values()), (2, BLOCK_SIDE, BLOCK_SIDE))
