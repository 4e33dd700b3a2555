"""Distortion metrics between marked images and their originals."""

from collections.abc import Sequence
from functools import cache
from statistics import fmean
from typing import Any

import torch
from skimage.metrics import structural_similarity

from hf_dwm.data.distortion import Difference
from hf_dwm.data.images import Pixels
from hf_dwm.errors import InputError, require_extra
from hf_dwm.models.backbones import create_backbone
from hf_dwm.training.augmentation import to_tensor

LPIPS_BACKBONE = "timm/vgg16.tv_in1k"  # The torchvision weights that LPIPS was calibrated on.


def measure_visibility(
    originals: Sequence[Pixels], marked: Sequence[Pixels], lpips: bool = False
) -> dict[str, float]:
    """Measure the distortion of marked images.

    Args:
        originals: The unmarked uint8 images.
        marked: The marked image for each original.
        lpips: Whether to include LPIPS, which needs the `lpips` extra.

    Returns:
        The mean `psnr`, `ssim` and `lpips`, and `l_infinity`, the maximum change in 8-bit levels.

    Raises:
        InputError: The sequences are empty, or differ in length or image shapes.
    """
    if not len(marked) or [old.shape for old in originals] != [new.shape for new in marked]:
        raise InputError("Each marked image must be paired with an original of the same shape.")
    pairs = list(zip(originals, marked, strict=True))
    result = {
        "psnr": fmean(Difference.from_images(*pair).psnr for pair in pairs),
        "ssim": fmean(structural_similarity(*pair, channel_axis=2) for pair in pairs),
        "l_infinity": max(Difference.from_images(*pair).largest_change for pair in pairs),
    }
    if lpips:
        with torch.no_grad():
            result["lpips"] = fmean(
                float(_load_lpips()(*to_tensor(pair).split(1), normalize=True)) for pair in pairs
            )
    return result


@cache
def _load_lpips() -> Any:
    """Load the VGG weights from the Hub, because the package would download a pickle."""
    with require_extra("lpips"):
        from lpips import LPIPS
    network = LPIPS(net="vgg", pnet_rand=True, verbose=False)
    weights = create_backbone(LPIPS_BACKBONE, 224).features.state_dict()
    network.net.load_state_dict(
        {name: weights[name.split(".", 1)[1]] for name in network.net.state_dict()}
    )
    return network
