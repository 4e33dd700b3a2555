"""Device selection, precision and host-to-device copies."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Literal, get_args

import torch

from hf_dwm.errors import InputError

logger = logging.getLogger(__name__)

DeviceName = Literal["auto", "cpu", "cuda", "mps"]
DEVICES = get_args(DeviceName)
INFERENCE_BATCH_PIXELS = 1 << 19  # Larger batches exceed a CPU's cache.

_is_cpu_forced = False


def has_bf16(device: torch.device) -> bool:
    """Return whether `device` has native bf16. Emulated bf16 is much slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def use_fast_precision(device: torch.device) -> AbstractContextManager[object]:
    """Return a context that autocasts to bf16 if `device` supports it natively."""
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bf16(device))


def get_inference_batch_size(pixels_per_image: int) -> int:
    """Return the CPU batch size for images of `pixels_per_image` pixels."""
    return max(INFERENCE_BATCH_PIXELS // pixels_per_image, 1)


def supports_non_blocking(device: torch.device | None) -> bool:
    """Return whether `device` is CUDA. An asynchronous copy to MPS can read freed memory."""
    return device is not None and device.type == "cuda"


def move_to_device(tensor: torch.Tensor, device: torch.device | None) -> torch.Tensor:
    """Copy `tensor` to `device`, asynchronously where that is safe. None leaves it unchanged."""
    return tensor.to(device, non_blocking=supports_non_blocking(device))


def to_channel_tensor(values: Sequence[float], like: torch.Tensor) -> torch.Tensor:
    """Return `values` with shape (channel, 1, 1) on the device of `like`, without synchronizing."""
    return move_to_device(torch.tensor(values).view(-1, 1, 1), like.device)


def use_device(name: DeviceName) -> None:
    """Select the device for all later calls. Call it first: Accelerate keeps its first device.

    Args:
        name: "auto", "cpu", "cuda" or "mps". If that device is unavailable, a warning is logged
            and the automatic choice is used.

    Raises:
        InputError: `name` is none of those.

    Example:
        >>> hf_dwm.use_device("cpu")
    """
    global _is_cpu_forced
    if name not in DEVICES:
        raise InputError(
            f"The device must be one of {', '.join(DEVICES)}, got {name!r}. CUDA_VISIBLE_DEVICES "
            "selects among GPUs."
        )
    _is_cpu_forced = name == "cpu"
    if name not in ("auto", get_device().type):
        logger.warning("This machine has no usable %s device. Using %s.", name, get_device().type)


def get_device() -> torch.device:
    """Return the available accelerator, or the CPU."""
    accelerator = (
        None if _is_cpu_forced else torch.accelerator.current_accelerator(check_available=True)
    )
    return accelerator or torch.device("cpu")
