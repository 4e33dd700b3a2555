"""From a trained model to a pool of triggers, after Liu, Wu and Zhang."""

import numpy as np
from numpy.typing import NDArray
from sklearn.cluster import KMeans
from sklearn.preprocessing import minmax_scale

from hf_dwm.data.distortion import psnr_to_rms
from hf_dwm.errors import InputError
from hf_dwm.schemes.base import KeySource
from hf_dwm.schemes.fourier.heat_map import HeatMap, compute_default_threshold
from hf_dwm.schemes.fourier.sensitivity import FourierSensitivityAnalyzer
from hf_dwm.schemes.fourier.state import FourierConfig, Spectrum
from hf_dwm.schemes.fourier.waves import (
    generate_wave_patterns,
    get_frequency_grid,
    get_half_plane_mask,
    get_learnable_mask,
)
from hf_dwm.schemes.trigger_test.pool import QueryPlan, TriggerPool
from hf_dwm.schemes.trigger_test.probes import (
    PROBE_COUNT,
    ProbeConfig,
    check_plan_reaches_alpha,
    select_balanced_probes,
)

# Low amplitudes distinguish marks from similar decoys, and high ones survive JPEG.
PROBE_CONFIG = ProbeConfig((1.0, 4.0, 2.0, 0.7, 5.5, 1.4, 0.85), contrast=0.7)
MIN_BAND_FREQUENCIES = 8
DEFAULT_BAND_FREQUENCIES = 32


def create_pool(source: KeySource, config: FourierConfig) -> tuple[TriggerPool, Spectrum]:
    assert source.model
    rng = source.runtime.rng
    analyzer = FourierSensitivityAnalyzer(
        source.model, source.split, source.has_known_preprocessing, rng
    )
    plan = _create_plan(config, min(len(analyzer.evaluator.labels), PROBE_COUNT))
    check_plan_reaches_alpha(plan, config.candidates, len(_get_targets(analyzer, config)))
    heat_map = analyzer.compute_heat_map(config.coefficient, config.threshold)
    return create_pool_from_heat_map(analyzer, heat_map, config, rng)


def create_pool_from_heat_map(
    analyzer: FourierSensitivityAnalyzer,
    heat_map: HeatMap,
    config: FourierConfig,
    rng: np.random.Generator,
) -> tuple[TriggerPool, Spectrum]:
    sensitivity_mask, band = select_band(heat_map, config.threshold)
    if config.waves > (frequency_count := _count_frequencies(band)):
        raise InputError(
            f"waves={config.waves} exceeds the band's {frequency_count} frequencies. Lower "
            "`waves`, or set it to 0 for the whole band."
        )
    images, labels = analyzer.evaluator.images, analyzer.evaluator.labels.numpy()
    channel_count = 1 if (images - images[:, :1]).abs().max() < 1 / 255 else 3
    triggers = generate_wave_patterns(
        band, config.candidates, config.waves, channel_count, psnr_to_rms(config.psnr), rng
    )
    rows = select_balanced_probes(labels, np.argsort(~analyzer.is_correct, kind="stable").tolist())
    probes = images[rows].mul(255).round().byte().expand(-1, 3, -1, -1).permute(0, 2, 3, 1)
    pool = TriggerPool(
        classes=analyzer.classes,
        targets=_get_targets(analyzer, config),
        repeat_count=0,
        plan=_create_plan(config, len(rows)),
        triggers=triggers,
        probes=probes.contiguous().numpy(),
        probe_labels=labels[rows].astype(np.int32),
    )
    mean, std = analyzer.mean.numpy(), analyzer.std.numpy()
    return pool, Spectrum(heat_map, sensitivity_mask, band, config.waves, mean, std)


def select_band(
    heat_map: HeatMap, threshold: float | None
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return the sensitivity mask, and the one of its two clusters with lower frequencies."""
    min_error = compute_default_threshold(heat_map) if threshold is None else threshold
    radii = np.linalg.norm(get_frequency_grid(heat_map.shape), axis=2)
    is_sensitive = (heat_map >= min_error) & (radii > 0)
    if threshold is None:
        is_sensitive &= get_learnable_mask(heat_map.shape)
    band = np.zeros_like(is_sensitive)
    if is_sensitive.sum() >= 2 * MIN_BAND_FREQUENCIES:
        features = minmax_scale(np.stack([1 - heat_map[is_sensitive], radii[is_sensitive]], 1))
        clusters = KMeans(2, n_init=4, random_state=0).fit(features)
        band[is_sensitive] = clusters.labels_ == clusters.cluster_centers_[:, 1].argmin()
    if threshold is None:  # Extend a small cluster to higher frequencies.
        for radius in np.unique(radii[is_sensitive]):
            if _count_frequencies(band) < DEFAULT_BAND_FREQUENCIES:
                band |= is_sensitive & (radii <= radius)
    if _count_frequencies(band) < MIN_BAND_FREQUENCIES:
        raise InputError(
            f"Too few frequencies reach the threshold {min_error:.2f}: the largest error is "
            f"{heat_map.max():.2f}. Lower `threshold`, raise `coefficient`, or leave both out."
        )
    return is_sensitive, band


def _count_frequencies(band: NDArray[np.bool_]) -> int:
    return int((band & get_half_plane_mask(band.shape)).sum())


def _create_plan(config: FourierConfig, probe_count: int) -> QueryPlan:
    return PROBE_CONFIG.create_plan(config.marks, config.queries, config.candidates, probe_count)


def _get_targets(analyzer: FourierSensitivityAnalyzer, config: FourierConfig) -> tuple[int, ...]:
    if config.extra_class:
        return (len(analyzer.classes),)
    return tuple(analyzer.evaluator.labels.unique().tolist())
