"""Adding one copy's triggers to its carriers."""

import numpy as np

from hf_dwm.data.images import UnusableImageError
from hf_dwm.data.rows import Keep, Row, RowEdit, compute_digest, shorten_digest
from hf_dwm.errors import InputError
from hf_dwm.schemes.backdoor.state import Carriers
from hf_dwm.schemes.backdoor.tracing import (
    MAX_DESCRIPTOR_DISTANCE,
    compute_descriptor,
    compute_distances,
    decode_descriptor,
)
from hf_dwm.schemes.base import AlreadyMarkedError, EditCounts, Perturb, RowEditor
from hf_dwm.schemes.trigger_test.design import Marks
from hf_dwm.schemes.trigger_test.patterns import Pattern, add_pattern_to_file
from hf_dwm.schemes.trigger_test.pool import TriggerPool

MIN_EVIDENCE_FRACTION = 0.25
MIN_ALTERED_COUNT = 3


class CarrierEditor(RowEditor):
    """Finds carriers by the digests of their files, and altered carriers by their previews.

    A *group* is the set of carriers of one possible mark. Any copy changes whole groups, as does
    resizing or re-encoding. Input is therefore rejected if no file of some group is present while
    several of its previews match, which a near duplicate of a removed carrier does not cause.
    """

    uses_labels = False

    def __init__(
        self,
        pool: TriggerPool,
        carriers: Carriers,
        marks: Marks,
        new_carriers: Carriers | None = None,
    ) -> None:
        self._repeat_count = pool.repeat_count
        self._patterns: dict[bytes, Pattern] = {}
        self._class_names: dict[bytes, str] = {}
        self._add_patterns(pool, carriers, marks)
        self._planned_digests = tuple(self._patterns)
        if new_carriers:
            self._add_patterns(pool, new_carriers, marks)
        self._new_digests = frozenset(
            map(shorten_digest, self._patterns.keys() - self._planned_digests)
        )
        self._digests = [shorten_digest(digest.tobytes()) for digest in carriers.digests]
        self._descriptors = np.stack(list(map(compute_descriptor, carriers.previews)))
        groups, self._group_indices = np.unique(
            carriers.mark_assignments, axis=0, return_inverse=True
        )
        self._groups = [
            frozenset(self._digests[row] for row in np.flatnonzero(self._group_indices == index))
            for index in range(len(groups))
        ]
        self.listed_digests = self._new_digests.union(self._digests)
        self.max_unmarked_row_count = carriers.dataset_row_count

    def edit_row(self, row: Row) -> RowEdit:
        pattern = self._patterns.get(compute_digest(row.data))
        if pattern is None:
            return Keep()
        file = add_pattern_to_file(row.data, pattern, self._repeat_count)
        return Perturb(file.data, file)

    def check_complete(self, counts: EditCounts) -> float:
        marked_count, planned_count = len(counts.edited_digests), len(self._planned_digests)
        fraction = min(marked_count / planned_count, 1)
        if fraction >= MIN_EVIDENCE_FRACTION or self._new_digests & counts.edited_digests:
            return fraction
        if not counts.found_digests:
            raise InputError(
                "The input has none of the key's carriers, so the key was made for other data. "
                "Mark the files that it was created from, or pass `new_rows` (--new-rows)."
            )
        raise InputError(
            f"Only {marked_count} of the {planned_count} carriers can be marked, and a detection "
            f"needs at least {MIN_EVIDENCE_FRACTION:.0%} of them. Include more of the key's rows, "
            "or create a key for this subset."
        )

    def needs_row_check(self, counts: EditCounts) -> bool:
        return any(group.isdisjoint(counts.found_digests) for group in self._groups)

    def check_row(self, row: Row, counts: EditCounts) -> None:
        if self.find_listed_digest(compute_digest(row.data)) is not None:
            return
        try:
            distances = compute_distances(self._descriptors, decode_descriptor(row.data)[None])[
                :, 0
            ]
        except UnusableImageError:
            return
        index = int(distances.argmin())
        group = self._groups[self._group_indices[index]]
        if not self._is_match(index, distances[index]) or group & counts.found_digests:
            return
        counts.altered_digests.add(self._digests[index])
        if len(group & counts.altered_digests) >= min(MIN_ALTERED_COUNT, len(group)):
            raise AlreadyMarkedError(
                f"The image {row.name or 'of a row'!r} and others resemble carriers of this key "
                "but have other bytes, so the input is already marked, or was resized or "
                "re-encoded. Mark the files that the key was created from. To release altered "
                "images, create a key from them."
            )

    def describe_missing_rows(self, counts: EditCounts) -> list[str]:
        return [
            f"carrier of class {self._class_names[digest]!r} with XXH128 {digest.hex()}"
            for digest in self._planned_digests
            if shorten_digest(digest) not in counts.found_digests
        ]

    def _add_patterns(self, pool: TriggerPool, carriers: Carriers, marks: Marks) -> None:
        refined = carriers.refined_triggers
        for mark in marks:
            trigger = pool.triggers[mark.trigger].copy()  # A view would keep the whole pool.
            for row in carriers.find_rows(mark):
                digest = carriers.digests[row].tobytes()
                pattern = trigger if refined is None else refined[mark.trigger, row].copy()
                self._patterns[digest] = pattern
                self._class_names[digest] = pool.get_class_name(mark.label)

    def _is_match(self, index: int, distance: float) -> bool:
        """Where all images are alike, a match must be much closer than the next carrier is."""
        if distance >= MAX_DESCRIPTOR_DISTANCE:
            return False
        neighbors = compute_distances(self._descriptors, self._descriptors[index, None])[:, 0]
        return bool(2 * distance < np.delete(neighbors, index).min(initial=np.inf))
