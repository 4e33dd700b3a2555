"""What is particular to the filter scheme. Shared behavior is in test_every_scheme.py."""

import io
import tracemalloc

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import hf_dwm
from hf_dwm.data.images import UnusableImageError, decode_image
from hf_dwm.schemes.filter.marking import mark_file
from hf_dwm.schemes.filter.perturbation import apply_kernel, combine_filters
from tests.support.data import (
    encode_test_image,
    find_changed_rows,
    get_image_files,
    make_dataset_from_files,
    make_marked_classifier,
    make_synthetic_dataset,
    predict_unmarked,
    save_key_with_secret,
)
from tests.support.image_files import IMAGE_FILES, make_exif

# Re-encoding these files exceeds the texture budget of their smooth image.
COARSE_FILE_NAMES = (
    "jpeg ycck",
    "webp",
    "webp alpha",
    "avif",
    "avif 4:4:4 alpha",
    "avif gray",
    "png gray 4",
    "png interlaced palette 4",
)


@pytest.fixture(scope="module")
def kernel(get_scheme_key):
    bank = get_scheme_key("filter").design.parts["filter"].bank
    return combine_filters(bank, np.random.default_rng(0).choice([-1, 1], len(bank)))


def make_textured_image(size, mode="RGB", seed=0):
    grid = np.random.default_rng(seed).integers(
        40, 216, (min(24, size[0] // 5),) * 2 + (3,), np.uint8
    )
    return Image.fromarray(grid).resize(size, Image.Resampling.BICUBIC).convert(mode)


def decode_pixels(data):
    return np.asarray(Image.open(io.BytesIO(data))).astype(float)


def compute_psnr(before, after):
    return 10 * np.log10(255**2 / np.square(decode_pixels(before) - decode_pixels(after)).mean())


@given(st.integers(0, 2**32), st.integers(1, 12), st.integers(1, 12))
def test_filtering_is_exact_and_ignores_brightness(kernel, seed, height, width):
    pixels = np.random.default_rng(seed).integers(0, 200, (height, width, 3), np.uint8)
    radius = len(kernel) // 2
    padded = np.pad(pixels.astype(int), [(radius, radius)] * 2 + [(0, 0)], "edge")
    windows = np.lib.stride_tricks.sliding_window_view(padded, kernel.shape[:2], (0, 1))
    expected = np.einsum("yxihw,hwio->yxo", windows, kernel.astype(int))
    assert np.array_equal(apply_kernel(pixels + 55, kernel), expected)


@pytest.mark.parametrize("format_name", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("size", [(32, 32), (200, 90), (700, 500)])
def test_distortion_stays_within_the_budget_after_the_codec(kernel, format_name, size):
    data = encode_test_image(make_textured_image(size), format_name, quality=95)
    marked = mark_file(data, kernel, psnr=34).data
    assert Image.open(io.BytesIO(marked)).format == format_name
    assert 34 <= compute_psnr(data, marked) < 48


@pytest.mark.parametrize("name", [name for name in IMAGE_FILES if name not in COARSE_FILE_NAMES])
def test_image_format_is_marked_within_the_budget(kernel, name):
    data = IMAGE_FILES[name]
    difference = decode_image(mark_file(data, kernel, psnr=36).data) - 1.0 * decode_image(data)
    assert 0 < np.square(difference).mean() <= 255**2 / 10**3.6


@pytest.mark.parametrize("name", ["webp", "png gray 4"])
def test_file_that_cannot_stay_within_the_budget_is_rejected(kernel, name):
    with pytest.raises(UnusableImageError, match="too coarse an encoding"):
        mark_file(IMAGE_FILES[name], kernel, psnr=36)


def test_textured_avif_is_marked_within_the_budget(kernel):
    data = encode_test_image(make_textured_image((32, 32)), "AVIF", quality=90)
    assert 34 <= compute_psnr(data, mark_file(data, kernel, psnr=34).data) < 48


def test_large_photograph_needs_no_full_size_float_array(kernel):
    image = make_textured_image((96, 64)).resize((1200, 800))
    peaks = []
    for scale in (1, 2):
        data = encode_test_image(
            image.resize((1200 * scale, 800 * scale)), "JPEG", exif=make_exif(6)
        )
        tracemalloc.start()
        mark_file(data, kernel, psnr=36)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 7 * 3 * 1200 * 800  # A float32 RGB pixel has 12 bytes.


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_gray_images_stay_gray(kernel, mode):
    data = encode_test_image(make_textured_image((48, 48), "L").convert(mode))
    marked = np.atleast_3d(decode_pixels(mark_file(data, kernel, psnr=40).data))
    assert (marked == marked[..., :1]).all()
    assert (marked != np.atleast_3d(decode_pixels(data))).mean() > 0.5


def test_flat_backgrounds_stay_unchanged(kernel):
    image = Image.new("RGB", (128, 128), "white")
    image.paste(make_textured_image((64, 128)))
    marked = decode_pixels(mark_file(encode_test_image(image), kernel, psnr=40).data)
    assert (marked[:, 72:] == 255).all() and (marked[:, :64] != np.asarray(image)[:, :64]).any()
    with pytest.raises(UnusableImageError, match="too little texture"):
        mark_file(encode_test_image(Image.new("RGB", (64, 64), "navy")), kernel, psnr=40)


def test_default_marks_the_planned_fraction_at_40_db(data, key):
    before = get_image_files(data["train"])
    after = get_image_files(hf_dwm.watermark(data["train"], key))
    rows = find_changed_rows(before, after)
    assert len(rows) == 320 // 4
    assert min(compute_psnr(before[row], after[row]) for row in rows) >= 40


@pytest.mark.parametrize("scheme_name", ["filter", "filter+holdout"])
def test_no_query_discloses_the_original_of_a_changed_row(
    data, get_scheme_key, tmp_path, scheme_name
):
    key = save_key_with_secret(get_scheme_key(scheme_name), tmp_path / "owner.key")
    images = [pixels for part in key.design.parts.values() for pixels in part.images.pixels]
    queried = {pixels.tobytes() for pixels in images}
    originals = [image.tobytes() for image in data["train"]["image"]]
    marked = hf_dwm.watermark(data["train"].add_column("row", range(320)), key)
    changed = {
        originals[row["row"]] for row in marked if row["image"].tobytes() != originals[row["row"]]
    }
    assert len(changed) == 80 and queried <= set(originals) - changed


def test_gray_datasets_are_queried_with_gray_images(data):
    files = [encode_test_image(image.convert("L")) for image in data["test"]["image"]]
    key = hf_dwm.create_dataset_key(make_dataset_from_files(files, list(data["test"]["label"])))
    assert {image.mode for _, image in key.design.render_queries(range(100))} == {"L"}


def test_two_classes_get_a_recommendation_and_keep_their_labels(data, tmp_path, caplog):
    dataset = data["train"].filter(lambda label: label < 2, input_columns="label")
    key = hf_dwm.create_dataset_key(dataset, queries=4096)
    assert "holdout_pairs" in caplog.text
    (key := save_key_with_secret(key, tmp_path / "two.key")).restore_copy()
    part, signs = key.design.parts["filter"], key.draw_assignment(hf_dwm.Copy())["filter"]
    # Right on reference images, and biased to the wrong class on every hard probe.
    queries = part.queries
    scores = part.query_signs[queries.perturbation_indices] @ signs.reshape(2, -1).T
    margins = np.sign(queries.amplitudes) * np.diff(scores)[:, 0] + 10 * (1 - 2 * queries.labels)
    answers = np.where(queries.is_reference, queries.labels, margins > 0)
    images = key.design.render_queries(range(len(queries)))
    by_pixels = {image.tobytes(): int(answers[index]) for index, image in images}
    assert hf_dwm.verify(lambda batch: [by_pixels[i.tobytes()] for i in batch], key)


def test_external_probes_replace_the_training_rows(data, tmp_path):
    probes = make_synthetic_dataset(96, seed=5)
    key = hf_dwm.create_dataset_key(data, probes=probes, seed=0)
    (key := save_key_with_secret(key, tmp_path / "probes.key")).restore_copy()
    stored = {pixels.tobytes() for pixels in key.design.parts["filter"].images.pixels}
    assert stored == {image.tobytes() for image in probes["image"]}
    assert hf_dwm.verify(make_marked_classifier(key), key).verdict == "detected"


@pytest.mark.parametrize("names", [("training", "test"), ("train", "trainval")])
def test_only_validation_and_test_splits_are_held_out(data, names):
    other = data["test" if names[1] == "test" else "train"]
    splits = datasets.DatasetDict(zip(names, (data["train"], other), strict=True))
    assert hf_dwm.create_dataset_key(splits).state.parts["filter"].is_selected.any()


def test_renamed_labels_of_many_classes_are_not_mistaken_for_chance(tmp_path):
    files = get_image_files(make_synthetic_dataset(280, seed=3))
    names = [f"class {index}" for index in range(70)]
    key = hf_dwm.create_dataset_key(make_dataset_from_files(files, [*range(70)] * 4, names))
    (key := save_key_with_secret(key, tmp_path / "many.key")).restore_copy()
    images = key.design.render_queries(range(len(key.design.queries)))
    labels = {image.tobytes(): f"id-{key.design.queries.labels[index]}" for index, image in images}
    report = hf_dwm.verify(lambda batch: [labels[image.tobytes()] for image in batch], key)
    assert report.verdict == "not detected"
    assert hf_dwm.verify(predict_unmarked, key).verdict == "inconclusive"
