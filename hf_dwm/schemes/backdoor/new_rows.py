"""Carriers for rows that were added to a dataset after its key was created."""

import math
from dataclasses import replace

from hf_dwm.data.rows import Split, compute_digest
from hf_dwm.errors import InputError
from hf_dwm.schemes.backdoor.allocation import Allocation
from hf_dwm.schemes.backdoor.carriers import CarrierSelector, build_carrier_table
from hf_dwm.schemes.backdoor.neutral import compute_row_priorities
from hf_dwm.schemes.backdoor.optimization import TriggerRenderer
from hf_dwm.schemes.backdoor.state import Carriers
from hf_dwm.schemes.backdoor.tracing import find_carrier_matches
from hf_dwm.schemes.trigger_test.pool import TriggerPool
from hf_dwm.surrogates.runtime import Runtime
from hf_dwm.surrogates.sample import DatasetSample, DatasetStatistics


def select_new_carriers(split: Split, pool: TriggerPool, original: Carriers) -> Carriers | None:
    """Select the hardest rows that are not yet carriers, at the original rate for each new row.

    The key lists only its carriers, so the number of old rows is estimated from those present.
    """
    statistics = DatasetStatistics.from_split(split)
    digests = {digest.tobytes() for digest in original.digests}
    found = digests.intersection(compute_digest(row.data) for row in statistics.split.read())
    new_fraction = statistics.row_count / original.dataset_row_count - len(found) / len(digests)
    if new_fraction <= 0:
        return None
    classes = tuple(dict.fromkeys((*pool.classes, *statistics.classes)))
    counts = {
        classes.index(statistics.classes[label]): rows
        for label, rows in statistics.class_counts.items()
    }
    targets = tuple(label for label in pool.targets if label in counts)
    if not targets:
        raise InputError("The new rows have none of the key's classes. Create a new key for them.")
    allocation = Allocation(
        targets,
        math.ceil(original.rows_per_mark * min(new_fraction, 1)),
        int(original.mark_assignments[:, 1].max()) + 1,
    )

    # A fixed seed gives each recipient, and a resumed run, the same carriers.
    with Runtime(seed=int.from_bytes(min(digests))) as runtime:
        sample = DatasetSample(
            replace(statistics, classes=classes, class_counts=counts), targets, runtime.rng
        )
        _, priority = compute_row_priorities(
            sample, TriggerRenderer.from_sample(sample), None, runtime
        )
        # Old carriers among the input may be marked already, and must not be marked twice.
        files = map(sample.store.read_bytes, range(len(sample.store)))
        old = {compute_digest(seen.data) for seen in find_carrier_matches(files, original).values()}
        selected_rows = CarrierSelector(sample, pool.repeat_count, old).select_rows(
            priority, allocation, pool.triggers
        )
        return runtime.broadcast_from_main(
            build_carrier_table(sample, selected_rows, allocation, None)
        )
