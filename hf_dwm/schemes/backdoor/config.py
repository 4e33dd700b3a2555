"""The options of the dataset trigger schemes."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from hf_dwm.errors import InputError
from hf_dwm.schemes.backdoor.allocation import AllocationRequest
from hf_dwm.schemes.trigger_test.pool import check_pool_size
from hf_dwm.serialization.records import Record

if TYPE_CHECKING:
    from hf_dwm.surrogates.sample import DatasetStatistics


class PresetParameters(NamedTuple):
    """A measured trade-off between the changed rows, their distortion and the evidence."""

    carrier_count: int
    psnr: float
    mark_count: int = 10


# For low-resolution images, and for larger ones.
PRESETS = {
    "standard": (PresetParameters(500, 30), PresetParameters(300, 27)),
    "sparse": (PresetParameters(120, 24, 6), PresetParameters(150, 24, 6)),
}
# Models respond to few kinds of faint pattern, so a larger pool has weaker triggers.
NEUTRAL_CANDIDATE_COUNT = 20
MAX_DEFAULT_RATE = 0.1
PAPER_CARRIER_RATE = 0.0005


class BackdoorConfig(Record):
    """An option that is None is chosen from the method and the data. Others never change."""

    min_target_count: ClassVar[int] = 2

    candidates: int | None = None
    marks: int | None = None
    carriers: int | None = Field(None, ge=1, le=20_000)
    rate: float | None = Field(None, gt=0, le=0.5)
    budget: int = Field(16, ge=1, le=64)
    queries: int = Field(1024, ge=8, le=65_536)
    steps: int = Field(100, ge=1, le=100_000)
    surrogate: str | None = None

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        check_pool_size(self.candidate_count, self.mark_count)
        if self.carriers and self.rate:
            raise InputError("Both `carriers` and `rate` are set. Give one of them.")
        if self.carriers and self.carriers < self.mark_count:
            raise InputError(f"`carriers` must be at least {self.mark_count}, one for each mark.")
        return self

    @abstractmethod
    def _get_default_sizes(self) -> tuple[int, int]:
        """Return the numbers of candidates and marks if neither is given."""

    @property
    def candidate_count(self) -> int:
        if self.candidates is not None:
            return self.candidates
        return max(self._get_default_sizes()[0], 2 * (self.marks or 0))

    @property
    def mark_count(self) -> int:
        if self.marks is not None:
            return self.marks
        return min(self._get_default_sizes()[1], self.candidate_count // 2)

    @abstractmethod
    def _get_default_rows_per_mark(self, statistics: DatasetStatistics) -> range:
        """Return the options, in order of preference, if neither `carriers` nor `rate` is given."""

    def create_allocation_request(self, statistics: DatasetStatistics) -> AllocationRequest:
        """An explicit count is only rounded down to a multiple of the number of marks."""
        if self.carriers or self.rate:
            carrier_count = self.carriers or round((self.rate or 0) * statistics.row_count)
            if carrier_count < self.mark_count:
                raise InputError(
                    f"rate={self.rate:g} gives {carrier_count} carrier(s), and each of the "
                    f"{self.mark_count} marks needs one. Raise `rate`, or lower `marks`."
                )
            rows_per_mark = carrier_count // self.mark_count
            options = range(rows_per_mark, rows_per_mark + 1)
        else:
            options = self._get_default_rows_per_mark(statistics)
        return AllocationRequest(self.mark_count, options, self.min_target_count)

    def filter_target_labels(self, statistics: DatasetStatistics, labels: list[int]) -> list[int]:
        """Return those of `labels` that may be targets, in the same order."""
        return labels

    def get_recommended_carrier_count(self, statistics: DatasetStatistics) -> int:
        """Return the count that a default allocation should reach, or 0 if there is none."""
        return 0


class NeutralConfig(BackdoorConfig):
    preset: Literal["standard", "sparse"] = "standard"
    psnr: float | None = Field(None, ge=8, le=48)

    @field_validator("preset", mode="before")
    @classmethod
    def _reject_light(cls, preset: object) -> object:
        if preset == "light":
            raise InputError(
                "The preset 'light' was removed, because it was often missed and sent marked rows "
                "to suspects. Leave `preset` out. Keys that were created with it still work."
            )
        return preset

    def _get_default_sizes(self) -> tuple[int, int]:
        return NEUTRAL_CANDIDATE_COUNT, PRESETS[self.preset][0].mark_count

    def _get_default_rows_per_mark(self, statistics: DatasetStatistics) -> range:
        preset_count = self._get_preset(statistics.is_low_resolution).carrier_count
        carrier_count = min(preset_count, int(MAX_DEFAULT_RATE * statistics.row_count))
        return range(max(carrier_count // self.mark_count, 1), 0, -1)

    def get_recommended_carrier_count(self, statistics: DatasetStatistics) -> int:
        if self.carriers or self.rate:
            return 0
        return self._get_preset(statistics.is_low_resolution).carrier_count

    def _get_preset(self, is_low_resolution: bool) -> PresetParameters:
        return PRESETS[self.preset][0 if is_low_resolution else 1]

    def get_psnr(self, is_low_resolution: bool) -> float:
        return self.psnr or self._get_preset(is_low_resolution).psnr


class ClassAlignedConfig(BackdoorConfig):
    min_target_count: ClassVar[int] = 1

    target: str | int | None = None
    ood: Any = None
    per_carrier: bool = False

    @model_validator(mode="after")
    def _check_surrogate(self) -> Self:
        if self.surrogate and self.ood is not None:
            raise InputError("Both `surrogate` and `ood` are set. Give one of them.")
        return self

    def _get_default_sizes(self) -> tuple[int, int]:
        return 64, 3

    def _get_default_rows_per_mark(self, statistics: DatasetStatistics) -> range:
        rows_per_mark = max(round(PAPER_CARRIER_RATE * statistics.row_count) // self.mark_count, 1)
        return range(rows_per_mark, rows_per_mark + 1)

    def filter_target_labels(self, statistics: DatasetStatistics, labels: list[int]) -> list[int]:
        """Return the label of `target`, or else that of the largest class."""
        if self.target is not None:
            labels = [label for label in labels if statistics.classes[label] == str(self.target)]
            if not labels:
                raise InputError(
                    f"No row has the class target={self.target!r}. Give a class name such as "
                    f"{statistics.classes[0]!r}."
                )
        return [max(labels, key=statistics.class_counts.__getitem__)]
