"""The statistics of a split, and a bounded sample of its rows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from hf_dwm.data.images import LOW_RESOLUTION_SIDE, Pixels, crop_center, resize_image
from hf_dwm.data.rows import Row, Split
from hf_dwm.data.store import ImageStore, compute_median_size
from hf_dwm.errors import InputError
from hf_dwm.utils.progress import show_progress

MAX_STREAM_ROWS = 200_000
MIN_IMAGE_SIDE = 8
LOW_RESOLUTION_SAMPLE_ROWS = 50_000
LOW_RESOLUTION_SAMPLE_SIDE = 32
HIGH_RESOLUTION_SAMPLE_ROWS = 4_000
HIGH_RESOLUTION_SAMPLE_SIDE = 128


@dataclass(frozen=True)
class DatasetStatistics:
    """The result of one pass over the labels of a split."""

    split: Split  # Of a stream, the first `MAX_STREAM_ROWS` rows.
    classes: tuple[str, ...]
    class_counts: dict[int, int]  # By class index, for the classes that have rows.
    image_size: tuple[int, int]  # The median height and width.

    @classmethod
    def from_split(cls, split: Split) -> DatasetStatistics:
        if split.is_stream:
            read_stream = split.read
            split = Split(lambda: islice(read_stream(), MAX_STREAM_ROWS), split.declared_classes)
        height, width = compute_median_size(split.read())
        if min(height, width) < MIN_IMAGE_SIDE:
            raise InputError(
                f"The images are {width} x {height}. Enlarge them to {MIN_IMAGE_SIDE} px or more."
            )
        rows = show_progress(split.read(), "Counting", split.size, "row")
        counts = Counter(row.label for row in rows if row.label is not None)
        classes = split.resolve_classes(counts)
        class_counts = {index: counts[name] for index, name in enumerate(classes) if counts[name]}
        return cls(split, classes, class_counts, (height, width))

    @property
    def row_count(self) -> int:
        """The number of labeled rows."""
        return sum(self.class_counts.values())

    @property
    def is_low_resolution(self) -> bool:
        return min(self.image_size) <= LOW_RESOLUTION_SIDE

    @property
    def sample_row_count(self) -> int:
        if self.is_low_resolution:
            return min(self.row_count, LOW_RESOLUTION_SAMPLE_ROWS)
        return min(self.row_count, HIGH_RESOLUTION_SAMPLE_ROWS)


class DatasetSample:
    """Rows at the surrogate's input size. At least half of them are of `preferred_labels`."""

    def __init__(
        self,
        statistics: DatasetStatistics,
        preferred_labels: tuple[int, ...],
        rng: np.random.Generator,
    ) -> None:
        self.statistics = statistics
        self.side = (
            min(*statistics.image_size, LOW_RESOLUTION_SAMPLE_SIDE)
            if statistics.is_low_resolution
            else HIGH_RESOLUTION_SAMPLE_SIDE
        )
        rates = _compute_sampling_rates(statistics, preferred_labels)

        def read_rows() -> Iterator[Row]:
            for row in statistics.split.read():
                if row.label in rates and rng.random() < rates[row.label]:
                    yield row

        self.store = ImageStore(Split(read_rows, size=statistics.sample_row_count), self.side)
        class_indices = {name: index for index, name in enumerate(statistics.classes)}
        self.labels = np.array([class_indices[name] for name in self.store.labels], np.int64)
        statistics.split.resolve_classes(self.store.labels)  # Requires 2 readable classes.
        # A stretched pattern follows the whole image, and a tiled one follows its short side.
        resize = resize_image if statistics.is_low_resolution else crop_center
        self.pixels: Pixels = np.stack(
            [resize(self.store[row][0], self.side, self.side) for row in range(len(self.store))]
        )

    @property
    def channel_count(self) -> int:
        is_gray = (self.pixels[:2000] == self.pixels[:2000, :, :, :1]).all((1, 2, 3))
        return 1 if is_gray.mean() > 0.95 else 3


def _compute_sampling_rates(
    statistics: DatasetStatistics, preferred_labels: tuple[int, ...]
) -> dict[str, float]:
    capacity, counts = statistics.sample_row_count, statistics.class_counts
    if capacity == statistics.row_count:
        return dict.fromkeys(statistics.classes, 1.0)
    other_row_count = statistics.row_count - sum(counts[label] for label in preferred_labels)
    other_capacity = min(other_row_count, capacity // 2)
    class_capacity = (capacity - other_capacity) / len(preferred_labels)
    return {
        statistics.classes[label]: (
            class_capacity / count
            if label in preferred_labels
            else other_capacity / other_row_count
        )
        for label, count in counts.items()
    }
