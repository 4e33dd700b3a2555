"""The device, the processes and the random number generators of key creation."""

import secrets
from collections.abc import Callable
from contextlib import ExitStack
from typing import Self

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.state import is_initialized
from accelerate.utils import broadcast_object_list
from torch import Tensor

from hf_dwm.data.images import Pixels
from hf_dwm.errors import InputError
from hf_dwm.training.augmentation import to_tensor
from hf_dwm.utils.compat import reset_accelerator_state
from hf_dwm.utils.device import (
    get_device,
    get_inference_batch_size,
    move_to_device,
    use_fast_precision,
)
from hf_dwm.utils.progress import show_progress


class Runtime:
    """A context in which `seed` determines every random choice, weight initialization included.

    On exit, torch's global generator and Accelerate's state are as they were before.

    Attributes:
        rng: A generator with the same sequence in all processes.
        process_generator: A generator that differs between processes, for batches.
    """

    def __init__(self, seed: int | None = None) -> None:
        if seed is not None and seed < 0:
            raise InputError(f"`seed` must be at least 0, got {seed}.")
        self._exit_stack = ExitStack()
        if not is_initialized():  # Accelerate sets its precision once, and Trainer needs its own.
            self._exit_stack.callback(reset_accelerator_state)
        self.accelerator = Accelerator(cpu=get_device().type == "cpu")
        self.device: torch.device = self.accelerator.device
        seed = self.broadcast_from_main(secrets.randbits(128) if seed is None else seed)
        self.rng = np.random.default_rng(seed)
        self._torch_seed = int(self.rng.integers(1 << 62))
        process_seed = self._torch_seed + 1 + self.accelerator.process_index
        self.process_generator = torch.Generator().manual_seed(process_seed)

    def __enter__(self) -> Self:
        self._exit_stack.enter_context(torch.random.fork_rng(devices=[]))
        torch.default_generator.manual_seed(self._torch_seed)
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def broadcast_from_main[Value](self, value: Value) -> Value:
        return broadcast_object_list([value])[0]

    def to_device(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device)

    def sample_batch(self, pixels: Tensor, batch_size: int) -> tuple[Tensor, Tensor]:
        """Return this process's part of a random batch, and the indices of its rows."""
        row_count = max(batch_size // self.accelerator.num_processes, 1)
        indices = torch.randint(len(pixels), (row_count,), generator=self.process_generator)
        indices = move_to_device(indices, self.device)
        return to_tensor(pixels[indices]), indices

    @torch.no_grad()
    def map_batches(
        self, pixels: Pixels, function: Callable[[Tensor], Tensor], title: str
    ) -> Tensor:
        """Return the results of `function` for all images, computed across the processes."""
        batch_size = get_inference_batch_size(pixels.shape[1] * pixels.shape[2])
        shard_size = -(-len(pixels) // self.accelerator.num_processes)
        shard = (np.arange(shard_size) + shard_size * self.accelerator.process_index) % len(pixels)
        with use_fast_precision(self.device):
            results = [
                function(to_tensor(pixels[shard[start : start + batch_size]], self.device)).float()
                for start in show_progress(range(0, shard_size, batch_size), title, unit="batch")
            ]
        gathered: Tensor = self.accelerator.gather(torch.cat(results))
        return gathered[: len(pixels)]
