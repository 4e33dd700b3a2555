"""A perturbation that is read in strips of upright rows, so that memory stays bounded."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray
from PIL import Image

from hf_dwm.data.distortion import compute_max_magnitude
from hf_dwm.data.images import Perturbation, transpose_to_stored, transpose_to_upright

STRIP_PIXELS = 1 << 16  # The float32 arrays of one strip then fit in a core's cache.
# By EXIF orientation, from stored to upright: a transposition, then the row and column steps.
UPRIGHT_AXES = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


class RowSource(Protocol):
    """A perturbation of an upright image: an array, or an object that computes rows on request."""

    def __getitem__(self, rows: slice, /) -> Perturbation:
        """Return the rows from `rows.start` to `rows.stop`, the same on every call."""


class Strip(NamedTuple):
    """Consecutive rows of the upright image, and the change to them."""

    rows: slice
    change: Perturbation
    box: tuple[int, int, int, int]  # Left, top, right and bottom, in the stored image.
    orientation: int

    def crop_image(self, stored: Image.Image) -> Image.Image:
        """Return this strip of the `stored` image, upright."""
        cropped = stored if self.box == (0, 0, *stored.size) else stored.crop(self.box)
        return transpose_to_upright(cropped, self.orientation)

    def paste_image(self, upright_strip: Image.Image, stored: Image.Image) -> None:
        """Write `upright_strip` into the `stored` image."""
        stored.paste(transpose_to_stored(upright_strip, self.orientation), self.box)

    def slice_array(self, stored: NDArray[Any]) -> NDArray[Any]:
        """Return an upright view of this strip of the `stored` samples."""
        is_transposed, row_step, column_step = UPRIGHT_AXES[self.orientation]
        upright = (stored.swapaxes(0, 1) if is_transposed else stored)[::row_step, ::column_step]
        return upright[self.rows]


@dataclass(frozen=True, eq=False)
class StripedChange:
    """An iterable of the strips that cover a stored image of `size` with EXIF `orientation`."""

    source: RowSource
    size: tuple[int, int]
    orientation: int

    def __iter__(self) -> Iterator[Strip]:
        is_transposed, row_step, _ = UPRIGHT_AXES[self.orientation]
        width, height = self.size[::-1] if is_transposed else self.size
        row_count = max(STRIP_PIXELS // width, 1)
        for top in range(0, height, row_count):
            bottom = min(top + row_count, height)
            start, stop = (top, bottom) if row_step == 1 else (height - bottom, height - top)
            box = (start, 0, stop, width) if is_transposed else (0, start, width, stop)
            yield Strip(slice(top, bottom), self.source[top:bottom], box, self.orientation)

    @cached_property
    def budget(self) -> float:
        """The largest absolute change of a sample, in 8-bit levels."""
        return max(compute_max_magnitude(strip.change) for strip in self)
