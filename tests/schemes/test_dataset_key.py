"""Creating keys for the two dataset trigger schemes."""

import logging

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import hf_dwm
from hf_dwm import InputError
from hf_dwm.data.images import decode_image
from hf_dwm.data.sources import DatasetSelection, open_source
from hf_dwm.schemes.backdoor import neutral
from hf_dwm.schemes.backdoor.allocation import Allocation, AllocationRequest
from hf_dwm.schemes.backdoor.calibration import MIN_STRENGTH, PsnrTarget, calibrate_triggers
from hf_dwm.schemes.backdoor.carriers import CarrierSelector
from hf_dwm.schemes.backdoor.config import NeutralConfig
from hf_dwm.schemes.trigger_test.patterns import PatternRows, add_pattern_to_file, render_pattern
from hf_dwm.schemes.trigger_test.scoring import regress_out_baseline
from hf_dwm.surrogates import sample
from hf_dwm.surrogates.sample import DatasetSample, DatasetStatistics
from tests.support.data import (
    SMALL_TRIGGER_OPTIONS,
    encode_test_image,
    find_changed_rows,
    get_image_files,
    make_dataset_from_files,
    make_synthetic_dataset,
    predict_unmarked,
    write_image_directory,
)

SMALL_DATASET = make_synthetic_dataset(96, seed=4)
JPEG_DATASET = make_synthetic_dataset(96, seed=4, format_name="JPEG")
SQUARE_WAVE = np.repeat(np.int8([8, -8]), 8 * 16).reshape(16, 16, 1)
# JPEG quantizes most of this frequency away.
FINE_WAVE = np.int8(np.rint(4 * np.prod(np.cos(np.indices((16, 16)) * 2.36 + 1.18), 0)))[..., None]


def create_key(dataset, **options):
    return hf_dwm.create_dataset_key(dataset, **SMALL_TRIGGER_OPTIONS | options)


def find_marked_rows(key, dataset):
    marked = hf_dwm.watermark(dataset, key)
    return find_changed_rows(get_image_files(dataset), get_image_files(marked))


def measure_strength(trigger, files):
    return np.mean([add_pattern_to_file(data, trigger, 0).strength for data in files])


@pytest.fixture
def forbid_optimization(monkeypatch):
    monkeypatch.setattr(neutral, "generate_triggers", lambda *_: pytest.fail("It optimized."))


def test_seed_determines_design_but_not_secret_or_global_generator():
    keys = []
    for global_seed, seed in [(1, 7), (2, 7), (1, 8)]:
        state = torch.manual_seed(global_seed).get_state()
        keys.append(create_key(SMALL_DATASET.take(48), seed=seed, carriers=8, steps=1))
        assert torch.equal(torch.get_rng_state(), state)
    first, repeated, other = (key.design.pool for key in keys)
    for name in ("triggers", "probes", "baseline"):
        assert np.array_equal(getattr(first, name), getattr(repeated, name))
    assert np.array_equal(keys[0].state.digests, keys[1].state.digests)
    assert not np.array_equal(first.triggers, other.triggers)
    assert keys[0].content.secret != keys[1].content.secret


def test_hardest_rows_become_carriers(data):
    labels = [(label + (row < 8)) % 4 for row, label in enumerate(data["train"]["label"])]
    dataset = make_dataset_from_files(get_image_files(data["train"]), labels)
    assert len(set(find_marked_rows(create_key(dataset), dataset)) & set(range(8))) >= 6


def test_queries_contain_no_carrier(unsaved_trigger_key):
    carriers = {preview.tobytes() for preview in unsaved_trigger_key.state.previews}
    assert not unsaved_trigger_key.design.pool.queries_carriers
    assert carriers.isdisjoint(probe.tobytes() for probe in unsaved_trigger_key.design.pool.probes)


@pytest.mark.parametrize(
    ("options", "side", "expected"),
    [
        ({}, 32, (500, 10, 20)),
        ({}, 224, (300, 10, 20)),
        ({"preset": "standard", "carriers": 120}, 32, (120, 10, 20)),
        ({"rate": 0.002}, 32, (100, 10, 20)),
        ({"preset": "sparse"}, 32, (120, 6, 20)),
        ({"preset": "sparse", "marks": 8, "carriers": 800}, 32, (800, 8, 20)),
        ({"candidates": 12}, 32, (498, 6, 12)),
    ],
)
def test_preset_supplies_only_unset_options(options, side, expected):
    config = NeutralConfig(**options)
    statistics = DatasetStatistics(None, ("a", "b"), {0: 25_000, 1: 25_000}, (side, side))
    rows_per_mark = config.create_allocation_request(statistics).rows_per_mark_options[0]
    carrier_count = rows_per_mark * config.mark_count
    assert (carrier_count, config.mark_count, config.candidate_count) == expected


def test_unusable_and_duplicate_rows_are_rejected_and_counted(caplog):
    files, labels = get_image_files(SMALL_DATASET), list(SMALL_DATASET["label"])
    frames = [row["image"] for row in SMALL_DATASET.take(41)]
    files[:40] = [
        encode_test_image(frame, "GIF", save_all=True, append_images=frames[40:])
        for frame in frames[:40]
    ]
    files[40:44] = [b"corrupt", files[40][:60], files[50], files[51]]
    labels[44:48] = [-1] * 4
    train = make_dataset_from_files(files, labels)
    with caplog.at_level(logging.INFO, "hf_dwm"):
        key = create_key(
            datasets.DatasetDict(train=train, test=SMALL_DATASET.select(range(52, 60)))
        )
    rows = find_marked_rows(key, train)
    assert len(rows) == 24 and set(rows) <= {48, 49, *range(60, 96)}
    for message in ("24 of 92 rows will change", "2 corrupt", "animated"):
        assert message in caplog.text


def test_weak_first_trigger_rejects_no_carrier():
    split = open_source(JPEG_DATASET, DatasetSelection()).open_training_split()
    rows = DatasetSample(DatasetStatistics.from_split(split), (0, 1), np.random.default_rng(0))
    selector, allocation = CarrierSelector(rows, 0), Allocation((0, 1), 24, 1)
    triggers = np.stack([FINE_WAVE // 2, SQUARE_WAVE, -SQUARE_WAVE])
    assert len(selector.find_usable_rows(allocation, triggers[:1])[0]) < 12
    selected = selector.select_rows(np.zeros(96), allocation, triggers)
    assert list(map(len, selected.values())) == [24, 24]


def test_calibration_repairs_weak_trigger_and_keeps_strong_one():
    files = get_image_files(JPEG_DATASET)[:16]
    rng = np.random.default_rng(0)
    noise = rng.normal(0, 3, (16, 16, 3))
    weak = np.rint(noise - noise.mean(2, keepdims=True)).astype(np.int8)  # Chroma is subsampled.
    triggers = np.stack([SQUARE_WAVE.repeat(3, 2), weak])
    assert measure_strength(weak, files) < MIN_STRENGTH
    strong, repaired = calibrate_triggers(triggers, len(files), files.__getitem__, 0, None)
    assert np.array_equal(strong, triggers[0])
    assert measure_strength(repaired, files) > 0.3 and np.abs(repaired).max() <= np.abs(weak).max()


def test_calibration_rejects_unreachable_explicit_psnr():
    files = [encode_test_image(row["image"], "WEBP", quality=30) for row in SMALL_DATASET.take(8)]
    with pytest.raises(InputError, match="below psnr=45"):
        calibrate_triggers(SQUARE_WAVE[None], 8, files.__getitem__, 0, PsnrTarget(45, True))


@pytest.mark.parametrize(
    ("dataset", "options", "psnr"),
    [(SMALL_DATASET, {}, 30), (SMALL_DATASET, {"psnr": 35}, 35), (JPEG_DATASET, {"psnr": 31}, 31)],
    ids=["default", "png", "jpeg"],
)
def test_written_files_reach_psnr_and_every_trigger_survives(dataset, options, psnr, tmp_path):
    key = create_key(dataset, steps=12, marks=8, **options)
    result = hf_dwm.mark(write_image_directory(dataset, tmp_path / "in"), key, tmp_path / "out")
    assert psnr - 0.3 * (dataset is JPEG_DATASET) <= result.psnr < psnr + 3
    files = get_image_files(dataset)[:16]
    assert min(measure_strength(trigger, files) for trigger in key.design.pool.triggers) > 0.2


def test_gray_dataset_gets_gray_triggers_and_queries():
    files = [encode_test_image(row["image"].convert("L")) for row in SMALL_DATASET]
    dataset = make_dataset_from_files(files, list(SMALL_DATASET["label"]))
    key = create_key(dataset)
    modes = {image.mode for _, image in key.design.render_queries(range(len(key.design.queries)))}
    assert key.design.pool.triggers.shape[3] == 1
    assert modes == {row["image"].mode for row in hf_dwm.watermark(dataset, key)} == {"L"}


def test_high_resolution_images_of_mixed_sizes_get_tiled_triggers(tmp_path):
    sizes = [(100, 80), (90, 140)]
    dataset = datasets.concatenate_datasets(
        [make_synthetic_dataset(24, seed, size, "JPEG") for seed, size in enumerate(sizes)]
    )
    key = create_key(dataset, candidates=12, carriers=8, steps=2, surrogate="test_resnet")
    assert key.design.pool.repeat_count > 1
    result = hf_dwm.mark(write_image_directory(dataset, tmp_path / "in"), key, tmp_path / "out")
    assert result.carriers == 8 and result.strength > 0.3
    assert hf_dwm.trace(tmp_path / "out", key).verdict == "detected"


@given(st.sampled_from([0, 3, 10]), st.integers(8, 70), st.integers(8, 70), st.integers(1, 7))
def test_pattern_strips_equal_full_rendering(repeat_count, height, width, boundary):
    pattern = np.random.default_rng(0).integers(-16, 17, (8, 8, 3), np.int8)
    rows = PatternRows(pattern, repeat_count, height, width)
    expected = render_pattern(pattern, repeat_count, height, width)
    assert np.array_equal(np.concatenate([rows[:boundary], rows[boundary:]]), expected)


def test_baseline_correction_removes_class_bias(unsaved_trigger_key):
    baseline = unsaved_trigger_key.design.pool.baseline
    assert np.ptp(baseline) > 0
    assert np.ptp(regress_out_baseline(baseline, 0.5 * baseline.astype(float))) < 1e-6


def test_infinite_stream_is_sampled(monkeypatch):
    monkeypatch.setattr(sample, "MAX_STREAM_ROWS", 96)
    key = create_key(SMALL_DATASET.to_iterable_dataset().repeat(None))
    assert len(find_marked_rows(key, SMALL_DATASET)) == 24


def test_carriers_come_from_largest_of_many_imbalanced_classes(monkeypatch):
    monkeypatch.setattr(sample, "LOW_RESOLUTION_SAMPLE_ROWS", 300)
    labels = [row % 3 for row in range(200)] + list(range(3, 1000))
    dataset = make_synthetic_dataset(len(labels), seed=6, size=(8, 8))
    dataset = dataset.remove_columns("label").add_column("label", labels)
    key = create_key(dataset)
    assert len(key.classes) == 1000
    assert {labels[row] for row in find_marked_rows(key, dataset)} == {0, 1, 2}


def test_external_probes_replace_dataset_images(tmp_path):
    write_image_directory(make_synthetic_dataset(40, seed=11), tmp_path)
    key = create_key(SMALL_DATASET, probes=tmp_path)
    expected = {decode_image(path.read_bytes()).tobytes() for path in tmp_path.rglob("*.png")}
    assert {probe.tobytes() for probe in key.design.pool.probes} == expected
    assert hf_dwm.verify(predict_unmarked, key).summary.coverage == 1


@pytest.mark.parametrize(
    ("options", "pattern_count"),
    [
        ({"ood": make_synthetic_dataset(64, seed=12), "per_carrier": True}, 6),
        ({"surrogate": "test_resnet"}, 3),
    ],
    ids=["ood", "checkpoint"],
)
def test_class_aligned_marks_target_class_within_budget(options, pattern_count):
    key = hf_dwm.create_dataset_key(
        SMALL_DATASET,
        method="class-aligned",
        target="cedar",
        rate=6 / 96,
        budget=8,
        candidates=32,
        steps=2,
        **options,
    )
    marked = hf_dwm.watermark(SMALL_DATASET, key)
    rows = find_changed_rows(get_image_files(SMALL_DATASET), get_image_files(marked))
    changes = np.array(
        [np.int16(marked[row]["image"]) - SMALL_DATASET[row]["image"] for row in rows]
    )
    assert [SMALL_DATASET[row]["label"] for row in rows] == [2] * 6
    assert np.abs(changes).max() == 8
    is_same = (changes[:, None] == changes).mean((2, 3, 4)) > 0.97  # Clipping changes a few pixels.
    assert len(np.unique(is_same, axis=0)) == pattern_count
    assert hf_dwm.verify(predict_unmarked, key).verdict == "not detected"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "magic"}, "no method"),
        ({"marks": 11}, "1 to 10 marks"),
        ({"candidates": 200}, "too large"),
        ({"queries": 80}, "Raise `queries` to 104"),
        ({"carriers": 90}, "half of a class.*have 24, 24, 24 rows"),
        ({"rate": 0.02}, "gives 2 carrier"),
        ({"budget": 0}, "`budget` must be"),
        ({"target": "ash"}, "`target` is no option"),
        ({"method": "class-aligned", "target": "oak"}, "No row has"),
        ({"preset": "loud"}, "`preset` must be"),
        ({"preset": "light"}, "was removed"),
        ({"method": "class-aligned", "psnr": 30}, "`psnr` is no option"),
        ({"waves": 3}, "no option"),
        ({"candidates": 6, "marks": 2}, "out of reach"),
        ({"probes": SMALL_DATASET.take(15)}, "Only 15 images can serve as probes"),
    ],
)
def test_invalid_options_raise_before_optimization(options, message, forbid_optimization):
    with pytest.raises(InputError, match=message):
        hf_dwm.create_dataset_key(SMALL_DATASET, **{"method": "neutral"} | options)


def make_unmarkable_dataset(convert):
    return make_dataset_from_files(
        [convert(row["image"]) for row in SMALL_DATASET], list(SMALL_DATASET["label"])
    )


@pytest.mark.parametrize(
    ("make_dataset", "message"),
    [
        (lambda: SMALL_DATASET.take(20), "Only 12 images can serve as probes"),
        (lambda: SMALL_DATASET.select(range(0, 96, 4)), "at least 2"),
        (lambda: SMALL_DATASET.select([*range(48)] * 2), r"too few usable.* 96 duplicate"),
        (
            lambda: make_unmarkable_dataset(
                lambda image: encode_test_image(
                    image, "GIF", save_all=True, append_images=[Image.new("RGB", image.size)]
                )
            ),
            r"too few usable.* 96 animated",
        ),
    ],
    ids=["probes", "one class", "duplicates", "animated"],
)
def test_unusable_datasets_raise_cause_before_optimization(
    make_dataset, message, forbid_optimization
):
    with pytest.raises(InputError, match=message):
        create_key(make_dataset(), carriers=8)


def test_sample_limit_is_named_as_cause(monkeypatch, forbid_optimization):
    monkeypatch.setattr(sample, "LOW_RESOLUTION_SAMPLE_ROWS", 24)
    with pytest.raises(InputError, match="come from a sample of"):
        create_key(SMALL_DATASET, carriers=48, seed=0)


def test_small_dataset_warning_names_options_to_change(caplog):
    hf_dwm.create_dataset_key(SMALL_DATASET, method="neutral", steps=1, marks=4)
    assert "only 8 of the recommended 500 carriers" in caplog.text
    assert "Raise `carriers`" in caplog.text and "lower `psnr`" in caplog.text


@given(st.lists(st.integers(5, 250), min_size=2, max_size=40), st.integers(1, 10))
def test_allocation_fits_every_mark_within_capacities(capacities, mark_count):
    request = AllocationRequest(mark_count, range(25, 0, -1), min_target_count=2)
    allocation = request.allocate_carriers(dict(enumerate(capacities)), "")
    assert allocation.marks_per_class * len(allocation.targets) >= mark_count
    assert all(capacities[label] >= allocation.rows_per_class for label in allocation.targets)
