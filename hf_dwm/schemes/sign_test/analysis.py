"""What the sign methods learn about a dataset before the draw: its rows and their hardness."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from scipy.stats import entropy

from hf_dwm.data.images import Pixels, UnusableImageError, crop_center, decode_image, resize_image
from hf_dwm.data.rows import Split, shorten_digest
from hf_dwm.errors import InputError
from hf_dwm.schemes.base import KeySource
from hf_dwm.schemes.sign_test.images import QueryImages, rank_within_class
from hf_dwm.schemes.sign_test.row_index import (
    HELD_OUT,
    NOT_SAMPLED,
    RowIndex,
    compute_outline,
    compute_short_digest,
)
from hf_dwm.surrogates.networks import (
    DEFAULT_CHECKPOINT,
    NarrowResNet,
    compute_linear_probe_hardness,
    train_surrogate,
)
from hf_dwm.surrogates.sample import MAX_STREAM_ROWS, DatasetSample, DatasetStatistics

REFERENCE_COUNT = 64
MIN_ROW_COUNT = 32
MAX_QUERY_SIDE = 160
MAX_INDEXED_ROWS = 4_000_000
MAX_EXTERNAL_PROBES = 2048
MIN_EXTERNAL_PROBES = 16


@dataclass(frozen=True, eq=False, repr=False)
class DatasetAnalysis:
    """Arrays have an entry for each sampled row."""

    source: KeySource
    sample: DatasetSample
    hardness: NDArray[np.floating]  # Larger for rows that a surrogate classifies worse.
    external_probes: tuple[Pixels, NDArray[np.int32]] | None
    trained_surrogate: NarrowResNet | None
    # These stay disjoint: the original of a changed row would disclose its class's signs.
    queried_rows: set[int] = field(default_factory=set)
    changed_rows: set[int] = field(default_factory=set)

    @classmethod
    def from_source(cls, source: KeySource, surrogate: str | None) -> DatasetAnalysis:
        statistics = DatasetStatistics.from_split(source.split)
        if statistics.row_count < MIN_ROW_COUNT:
            raise InputError(
                f"The dataset has {statistics.row_count} labeled rows, and a watermark needs at "
                f"least {MIN_ROW_COUNT}. Check the split and the label column."
            )
        external = _load_external_probes(source.probes, statistics) if source.probes else None
        sample = DatasetSample(statistics, tuple(statistics.class_counts), source.runtime.rng)
        model = None
        if surrogate is None and statistics.is_low_resolution:
            model, hardness = train_surrogate(sample, source.runtime)
        else:
            checkpoint = surrogate or DEFAULT_CHECKPOINT
            hardness = compute_linear_probe_hardness(checkpoint, sample, source.runtime)
        return cls(source, sample, hardness, external, model)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.sample.statistics.classes

    @property
    def labels(self) -> NDArray[np.int64]:
        return self.sample.labels

    @property
    def row_count(self) -> int:
        """The labeled rows of the whole split."""
        return self.sample.statistics.row_count

    @property
    def is_low_resolution(self) -> bool:
        return self.sample.statistics.is_low_resolution

    @property
    def reference_count(self) -> int:
        available = len(self.external_probes[1] if self.external_probes else self.labels)
        return min(REFERENCE_COUNT, available)

    @cached_property
    def is_editable(self) -> NDArray[np.bool_]:
        """False for rows with a duplicate in a held-out split, and for all but one duplicate."""
        return np.isin(np.arange(len(self.labels)), self.row_index.sample_indices)

    @cached_property
    def row_index(self) -> RowIndex:
        store, rows = self.sample.store, range(len(self.labels))
        all_rows = islice(self.sample.statistics.split.read(), MAX_INDEXED_ROWS)
        held_out, sampled, others = (
            np.fromiter(digests, np.uint64)
            for digests in (
                map(shorten_digest, self.source.held_out_digests),
                (compute_short_digest(store.read_bytes(row)) for row in rows),
                (compute_short_digest(row.data) for row in all_rows),
            )
        )
        indices = np.r_[np.full(len(held_out), HELD_OUT), rows, np.full(len(others), NOT_SAMPLED)]
        digests, first = np.unique(np.r_[held_out, sampled, others], return_index=True)
        outlines = np.stack([compute_outline(store[row][0]) for row in rows])
        return RowIndex(digests, indices[first].astype(np.int32), outlines)

    def list_unchanged_rows(self) -> NDArray[np.intp]:
        """Return the rows that may be queried. A duplicate could be one of a changed row."""
        return np.setdiff1d(np.flatnonzero(self.is_editable), list(self.changed_rows))

    def compute_uncertainty(self, rows: NDArray[np.intp]) -> NDArray[np.floating]:
        """Return larger values for rows whose predicted label changes more easily."""
        if self.trained_surrogate is None:
            return self.hardness[rows]
        logits = self.source.runtime.map_batches(
            self.sample.pixels[rows], self.trained_surrogate, "Selecting probes"
        )
        entropies: NDArray[np.float32] = entropy(logits.softmax(1).cpu().numpy(), axis=1)
        return entropies

    def interleave_classes(self, rows: NDArray[np.intp]) -> NDArray[np.intp]:
        """Reorder `rows` to take each class in turn, keeping the order within a class."""
        return rows[np.argsort(rank_within_class(self.labels[rows]), kind="stable")]

    def load_query_images(self, probe_rows: list[int]) -> QueryImages:
        """Return easy rows of each class as reference images, and then `probe_rows`."""
        shuffled = self.source.runtime.rng.permutation(self.list_unchanged_rows())
        is_hard = self.hardness[shuffled] > np.median(self.hardness)
        references = _interleave_class_pairs(
            shuffled[np.argsort(is_hard, kind="stable")], self.labels
        )
        rows = [*references[: self.reference_count].tolist(), *probe_rows]
        self.queried_rows.update(rows)
        statistics, store = self.sample.statistics, self.sample.store
        pixels = np.stack([_load_query_image(store.read_bytes(row), statistics) for row in rows])
        return QueryImages(pixels, self.labels[rows].astype(np.int32), len(rows) - len(probe_rows))

    def get_external_images(self, probe_count: int) -> QueryImages:
        """Return the owner's other images, as reference images and up to `probe_count` probes."""
        assert self.external_probes
        pixels, labels = self.external_probes
        shuffled = self.source.runtime.rng.permutation(len(labels))
        order = _interleave_class_pairs(shuffled, labels)
        rows = np.r_[order[: self.reference_count], order[::-1][:probe_count]]
        return QueryImages(pixels[rows], labels[rows], self.reference_count)


def _interleave_class_pairs(
    rows: NDArray[np.intp], labels: NDArray[np.integer]
) -> NDArray[np.intp]:
    """Take two rows of each class in turn, so that agreement within a class can be tested."""
    return rows[np.lexsort((labels[rows], rank_within_class(labels[rows]) // 2))]


def _load_query_image(data: bytes, statistics: DatasetStatistics) -> Pixels:
    pixels = decode_image(data, 2 * MAX_QUERY_SIDE)
    if statistics.is_low_resolution and max(statistics.image_size) <= MAX_QUERY_SIDE:
        return resize_image(pixels, *statistics.image_size)
    side = min(*statistics.image_size, MAX_QUERY_SIDE)
    return crop_center(pixels, side, side)


def _load_external_probes(
    split: Split, statistics: DatasetStatistics
) -> tuple[Pixels, NDArray[np.int32]]:
    """They may be unlabeled, or of other classes."""
    indices = {name: index for index, name in enumerate(statistics.classes)}
    images: list[Pixels] = []
    labels: list[int] = []
    counts: Counter[int] = Counter()
    for row in islice(split.read(), MAX_STREAM_ROWS):
        label = indices.get(row.label or "", -1)
        class_limit = MAX_EXTERNAL_PROBES // (len(indices) if label >= 0 else 1)
        if counts[label] <= class_limit:
            try:
                images.append(_load_query_image(row.data, statistics))
            except UnusableImageError:
                continue
            labels.append(label)
            counts[label] += 1
    if len(images) < MIN_EXTERNAL_PROBES:
        raise InputError(
            f"`probes` has {len(images)} readable images. Give at least {MIN_EXTERNAL_PROBES}."
        )
    return np.stack(images), np.array(labels, np.int32)
