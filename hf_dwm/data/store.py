"""Random access to a split of any size, for training."""

import logging
import tempfile
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from statistics import median_low

import numpy as np

from hf_dwm.data.images import Pixels, UnusableImageError, decode_image, read_image_size
from hf_dwm.data.rows import Row, Split
from hf_dwm.errors import InputError
from hf_dwm.utils.progress import show_progress

logger = logging.getLogger(__name__)

CACHE_BYTES = 1 << 30
MEASURED_ROWS = 200
MAX_LISTED_NAMES = 5


def compute_median_size(rows: Iterable[Row]) -> tuple[int, int]:
    """Returns the median height and width of the readable images in the first labeled rows.

    Raises:
        InputError: There is no such image.
    """
    sizes = []
    reasons: Counter[str] = Counter()
    for row in islice((row for row in rows if row.label is not None), MEASURED_ROWS):
        try:
            sizes.append(read_image_size(row.data))
        except UnusableImageError as error:
            reasons[str(error)] += 1
    if reasons and not sizes:
        raise InputError(
            f"None of the first labeled images can be used: {_format_reasons(reasons)}. Convert, "
            "resize or replace these files."
        )
    if not sizes:
        raise InputError(
            "No row has a label. Use a directory for each class, a label file or a label column."
        )
    return median_low(height for _, height in sizes), median_low(width for width, _ in sizes)


def _format_reasons(reasons: Counter[str]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in reasons.most_common())


class ImageStore:
    """The readable, labeled rows. Those beyond `CACHE_BYTES` are decoded from disk on access."""

    def __init__(self, split: Split, short_side: int) -> None:
        self.short_side = short_side
        self.labels: list[str] = []
        self._cached: list[Pixels] = []
        self._offsets = [0]
        self._spool = tempfile.NamedTemporaryFile(prefix="hf_dwm-")  # noqa: SIM115
        self._spool_path = self._spool.name
        available_bytes = CACHE_BYTES
        reasons: Counter[str] = Counter()
        names: list[str] = []
        for row in show_progress(split.read(), "Reading", split.size, "row"):
            if row.label is None:
                continue
            try:
                pixels = decode_image(row.data, short_side)
            except UnusableImageError as error:
                reasons[str(error)] += 1
                if row.name and len(names) < MAX_LISTED_NAMES:
                    names.append(row.name)
                continue
            self.labels.append(row.label)
            available_bytes -= pixels.nbytes
            if available_bytes >= 0:
                self._cached.append(pixels)
            self._offsets.append(self._offsets[-1] + self._spool.write(row.data))
        self._spool.flush()
        if reasons:
            examples = f" The first are {', '.join(map(repr, names))}." if names else ""
            logger.warning("Skipped unusable images: %s.%s", _format_reasons(reasons), examples)

    @property
    def is_cached(self) -> bool:
        return len(self._cached) == len(self.labels)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Pixels, str]:
        if index < len(self._cached):
            return self._cached[index], self.labels[index]
        return decode_image(self.read_bytes(index), self.short_side), self.labels[index]

    def read_bytes(self, index: int) -> bytes:
        start, end = self._offsets[index : index + 2]
        return np.fromfile(self._spool_path, np.uint8, end - start, offset=start).tobytes()

    def __getstate__(self) -> dict[str, object]:
        """Data loader workers open the spool file by its path."""
        return {**self.__dict__, "_spool": None}
