"""Finding carriers among leaked files, and measuring their triggers without an assignment."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import batched

import numpy as np
from numpy.typing import NDArray

from hf_dwm.data.images import Pixels, UnusableImageError, decode_image, resize_image
from hf_dwm.schemes.backdoor.state import Carriers
from hf_dwm.schemes.trigger_test.pool import TriggerPool
from hf_dwm.statistics.rank_product import ResponseMatrix

DESCRIPTOR_SIDE = 8
DESCRIPTOR_DECODING_SIDE = 64
MAX_DESCRIPTOR_DISTANCE = 12.0  # Between an image and its marked form, in RMS 8-bit levels.
BATCH_SIZE = 64

Descriptor = NDArray[np.float64]  # An image at `DESCRIPTOR_SIDE` pixels, flattened.


@dataclass(frozen=True)
class CarrierMatch:
    data: bytes
    distance: float


def compute_descriptor(pixels: Pixels) -> Descriptor:
    return resize_image(pixels, DESCRIPTOR_SIDE, DESCRIPTOR_SIDE).ravel().astype(np.float64)


def decode_descriptor(data: bytes) -> Descriptor:
    return compute_descriptor(decode_image(data, DESCRIPTOR_DECODING_SIDE))


def compute_distances(first: Descriptor, second: Descriptor) -> NDArray[np.float64]:
    """Return the RMS difference between each descriptor of `first` and each of `second`."""
    squares = np.vecdot(first, first)[:, None] + np.vecdot(second, second) - 2 * (first @ second.T)
    return np.sqrt(squares.clip(0) / first.shape[1])


def find_carrier_matches(files: Iterable[bytes], carriers: Carriers) -> dict[int, CarrierMatch]:
    """Return the nearest file within `MAX_DESCRIPTOR_DISTANCE`, by the carrier's index."""
    known = np.stack(list(map(compute_descriptor, carriers.previews)))
    matches: dict[int, CarrierMatch] = {}
    for batch in batched(_iterate_descriptors(files), BATCH_SIZE, strict=False):
        distances = compute_distances(known, np.stack([descriptor for _, descriptor in batch]))
        for index in np.flatnonzero(distances.min(1) < MAX_DESCRIPTOR_DISTANCE).tolist():
            nearest = int(distances[index].argmin())
            if index not in matches or distances[index, nearest] < matches[index].distance:
                matches[index] = CarrierMatch(batch[nearest][0], float(distances[index, nearest]))
    return matches


def compute_trigger_correlations(
    pool: TriggerPool, carriers: Carriers, matches: dict[int, CarrierMatch]
) -> tuple[ResponseMatrix, list[tuple[int, int]]]:
    """Correlate each trigger with the residuals of each possible mark's carriers.

    Returns:
        The matrix, and the label and `Mark.index_in_class` of each of its columns.
    """
    columns = sorted({(label, index) for label, index in carriers.mark_assignments.tolist()})
    responses = np.zeros((len(pool.triggers), len(columns)))
    refined = carriers.refined_triggers
    for index, match in matches.items():
        triggers = pool.triggers if refined is None else refined[:, index]
        residual = _compute_periodic_residual(
            match.data, carriers.previews[index], triggers.shape[1:3], pool.repeat_count
        )
        patterns = np.broadcast_to(triggers, (len(pool.triggers), *residual.shape))
        responses[:, columns.index(tuple(carriers.mark_assignments[index]))] += (
            _normalize_patterns(patterns) @ _normalize_patterns(residual[None])[0]
        )
    return responses, columns


def _compute_periodic_residual(
    data: bytes, preview: Pixels, period: tuple[int, ...], repeat_count: int
) -> NDArray[np.float64]:
    """Return the difference from the unmarked image, summed over all periods of the pattern."""
    image = decode_image(data, 4 * len(preview))
    height, width = period
    if repeat_count:
        scale = repeat_count * height / min(image.shape[:2])
        height, width = (round(side * scale) for side in image.shape[:2])
    resized = resize_image(resize_image(image, *preview.shape[:2]), height, width)
    residual = resized.astype(np.float64) - resize_image(preview, height, width)
    residual = np.pad(residual, ((0, -height % period[0]), (0, -width % period[1]), (0, 0)))
    return residual.reshape(-1, period[0], residual.shape[1] // period[1], period[1], 3).sum((0, 2))


def _normalize_patterns(patterns: NDArray[np.number]) -> NDArray[np.float64]:
    """Return unit vectors without the mean color, which a change of brightness would match."""
    flat = (patterns - patterns.mean((1, 2), keepdims=True)).reshape(len(patterns), -1)
    return flat / np.linalg.norm(flat, axis=1, keepdims=True).clip(1e-9)


def _iterate_descriptors(files: Iterable[bytes]) -> Iterator[tuple[bytes, Descriptor]]:
    for data in files:
        try:
            yield data, decode_descriptor(data)
        except UnusableImageError:
            continue
