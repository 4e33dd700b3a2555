"""The options of a model key, and what it holds besides its triggers."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from hf_dwm.schemes.trigger_test.pool import check_pool_size
from hf_dwm.serialization.container import Payload
from hf_dwm.serialization.records import Record, require_condition


class FourierConfig(Record):
    psnr: float = Field(34.0, ge=8, le=48)
    candidates: int = 64
    marks: int = 6
    queries: int = Field(512, ge=8, le=65_536)
    extra_class: bool = False
    waves: int = Field(2, ge=0, le=10_000)  # 0 takes the whole band, as the paper does.
    threshold: float | None = Field(None, ge=0, le=1)  # The paper's is 0.65; None fits one.
    coefficient: float | None = Field(None, ge=1e-3, le=1e3)  # The paper's is 4; None fits one.

    @model_validator(mode="after")
    def _check_pool_size(self) -> Self:
        check_pool_size(self.candidates, self.marks)
        return self


@dataclass(frozen=True, eq=False, repr=False)
class Spectrum:
    """A model's Fourier maps, with zero frequency at the center, and its input normalization."""

    heat_map: NDArray[np.float32]
    sensitivity_mask: NDArray[np.bool_]
    band: NDArray[np.bool_]
    wave_count: int  # Frequencies in each trigger.
    mean: NDArray[np.float32]
    std: NDArray[np.float32]

    def __post_init__(self) -> None:
        shapes = {self.heat_map.shape, self.sensitivity_mask.shape, self.band.shape}
        require_condition(len(shapes) == 1, "maps of one size")
        require_condition(self.mean.shape == self.std.shape, "a mean and std for each channel")

    @classmethod
    def from_payload(cls, payload: Payload) -> Spectrum:
        tensors = payload.tensors
        maps = tensors["heat"], tensors["sensitive"], tensors["band"]
        return cls(*maps, int(tensors["waves"][0]), tensors["mean"], tensors["std"])

    def to_payload(self) -> Payload:
        return Payload(
            {},
            {
                "heat": self.heat_map,
                "sensitive": self.sensitivity_mask,
                "band": self.band,
                "waves": np.array([self.wave_count], np.int64),
                "mean": self.mean,
                "std": self.std,
            },
        )
