"""From a training split to a pool of triggers and its carriers."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hf_dwm.schemes.backdoor.allocation import Allocation
from hf_dwm.schemes.backdoor.calibration import calibrate_triggers
from hf_dwm.schemes.backdoor.carriers import CarrierSelector, build_carrier_table
from hf_dwm.schemes.backdoor.config import BackdoorConfig
from hf_dwm.schemes.backdoor.optimization import TriggerGenerationResult, TriggerRenderer
from hf_dwm.schemes.backdoor.probes import (
    ExternalProbeSource,
    ProbeSource,
    SampleProbeSource,
    get_probe_config,
    measure_baseline,
)
from hf_dwm.schemes.backdoor.state import Carriers
from hf_dwm.schemes.base import KeySource
from hf_dwm.schemes.trigger_test.patterns import Pattern
from hf_dwm.schemes.trigger_test.pool import QueryPlan, TriggerPool
from hf_dwm.schemes.trigger_test.probes import PROBE_COUNT, check_plan_reaches_alpha
from hf_dwm.surrogates.runtime import Runtime
from hf_dwm.surrogates.sample import DatasetSample, DatasetStatistics

logger = logging.getLogger(__name__)

MIN_RECOMMENDED_FRACTION = 0.9

# The fourth parameter is the method's own subclass of `BackdoorConfig`.
TriggerGenerator = Callable[
    [DatasetSample, TriggerRenderer, Allocation, Any, Runtime], TriggerGenerationResult
]
RowsByClass = dict[int, list[int]]


class PoolBuilder:
    """The constructor raises every `InputError` that can be found without optimizing."""

    def __init__(self, source: KeySource, config: BackdoorConfig) -> None:
        self._config, self._runtime, rng = config, source.runtime, source.runtime.rng
        self._statistics = DatasetStatistics.from_split(source.split)
        self._request = config.create_allocation_request(self._statistics)
        allocation = self._allocate_by_class_size()
        self._check_plan(allocation)
        self._sample = DatasetSample(self._statistics, allocation.targets, rng)
        self._renderer = TriggerRenderer.from_sample(self._sample)
        self._selector = CarrierSelector(
            self._sample, self._renderer.repeat_count, source.held_out_digests
        )
        test_patterns = _create_test_pattern(self._renderer, config.budget)[None]
        self._allocation, _ = self._fit_allocation(
            allocation, partial(self._selector.find_usable_rows, triggers=test_patterns)
        )
        self._check_plan(self._allocation)
        self._probe_source: ProbeSource = (
            ExternalProbeSource(source.probes, self._sample, self._allocation, rng)
            if source.probes
            else SampleProbeSource(self._sample, self._allocation, rng)
        )
        self._log_allocation(self._allocation)

    def build_pool(self, generate_triggers: TriggerGenerator) -> tuple[TriggerPool, Carriers]:
        sample, runtime, repeat_count = self._sample, self._runtime, self._renderer.repeat_count
        result = generate_triggers(sample, self._renderer, self._allocation, self._config, runtime)
        allocation, rows_by_class = self._fit_allocation(
            self._allocation,
            partial(self._selector.select_rows, result.priority, triggers=result.triggers),
        )
        if allocation != self._allocation:
            self._log_allocation(allocation)
        rows = [row for label in allocation.targets for row in rows_by_class[label]]
        triggers = calibrate_triggers(
            result.triggers,
            len(rows),
            lambda index: sample.store.read_bytes(rows[index]),
            repeat_count,
            result.psnr,
        )
        refined_triggers = (
            result.refine_triggers(triggers, rows) if result.refine_triggers else None
        )
        probes, probe_labels = self._probe_source.select_probes(result.priority, rows)
        pool = TriggerPool(
            classes=self._statistics.classes,
            targets=allocation.targets,
            repeat_count=repeat_count,
            plan=self._create_plan(len(probes)),
            triggers=triggers,
            probes=probes,
            probe_labels=probe_labels,
        )
        if result.classify:
            pool = replace(pool, baseline=measure_baseline(pool, result.classify, sample, runtime))
        return pool, build_carrier_table(sample, rows_by_class, allocation, refined_triggers)

    def _allocate_by_class_size(self) -> Allocation:
        counts = self._statistics.class_counts
        shuffled_labels = self._runtime.rng.permutation(list(counts)).tolist()  # To break ties.
        labels = self._config.filter_target_labels(self._statistics, shuffled_labels)
        sizes = sorted((counts[label] for label in labels), reverse=True)[:3]
        return self._request.allocate_carriers(
            {label: counts[label] // 2 for label in labels},
            "At most half of a class may be marked, and the largest eligible classes have "
            f"{', '.join(map(str, sizes))} rows. Lower `carriers`, `rate` or `marks`, or check "
            "`label_column`.",
        )

    def _fit_allocation(
        self, allocation: Allocation, find_rows: Callable[[Allocation], RowsByClass]
    ) -> tuple[Allocation, RowsByClass]:
        """Allocate again until `find_rows` returns enough rows for each target."""
        counts = self._statistics.class_counts
        capacities = {label: counts[label] // 2 for label in allocation.targets}
        while True:
            rows_by_class = find_rows(allocation)
            insufficient_counts = {
                label: len(rows)
                for label, rows in rows_by_class.items()
                if len(rows) < allocation.rows_per_class
            }
            if not insufficient_counts:
                return allocation, rows_by_class
            capacities |= insufficient_counts
            limitation = self._selector.describe_limitation()
            allocation = self._request.allocate_carriers(capacities, limitation)

    def _create_plan(self, probe_count: int) -> QueryPlan:
        config = self._config
        return get_probe_config(self._statistics).create_plan(
            config.mark_count, config.queries, config.candidate_count, probe_count
        )

    def _check_plan(self, allocation: Allocation) -> None:
        plan = self._create_plan(PROBE_COUNT)
        check_plan_reaches_alpha(plan, self._config.candidate_count, len(allocation.targets))

    def _log_allocation(self, allocation: Allocation) -> None:
        carrier_count = allocation.rows_per_mark * self._config.mark_count
        logger.info("%d of %d rows will change.", carrier_count, self._statistics.row_count)
        recommended_count = self._config.get_recommended_carrier_count(self._statistics)
        if carrier_count < MIN_RECOMMENDED_FRACTION * recommended_count:
            logger.warning(
                "This dataset gets only %d of the recommended %d carriers, so the mark may be "
                "missed. Raise `carriers` (up to half of the rows) or lower `psnr` (by 3 to 6 dB), "
                "and check the key with `rehearse` before a release.",
                carrier_count,
                recommended_count,
            )


def _create_test_pattern(renderer: TriggerRenderer, budget: int) -> Pattern:
    """Return a square wave. A file that can't preserve it can't preserve any trigger."""
    _, height, width = renderer.trigger_shape
    pattern = np.full((height, width, 1), budget, np.int8)
    pattern[height // 2 :] = -budget
    return pattern
