"""The selection of holdout pairs. tests/embedding covers the interfaces that drop their rows."""

import io

import datasets
import numpy as np
import pytest
from PIL import Image

import hf_dwm
from tests.support.data import (
    encode_test_image,
    get_image_files,
    make_dataset_from_files,
    save_key_with_secret,
)
from tests.support.marking import find_edited_rows

ORIGINAL_COUNT = 256
# Mislabeled rows are the hardest. The first 12 of them get a duplicate of some kind.
MISLABELED_ROWS = range(40)
EXACTLY_DUPLICATED_ROWS = range(4)
NEARLY_DUPLICATED_ROWS = range(4, 8)
HELD_OUT_ROWS = range(8, 12)


@pytest.fixture(scope="module")
def splits(data):
    files = get_image_files(data["train"])[:ORIGINAL_COUNT]
    labels = [(row + (row in MISLABELED_ROWS)) % 4 for row in range(ORIGINAL_COUNT)]
    for row in EXACTLY_DUPLICATED_ROWS:
        files.append(files[row])
        labels.append(labels[row])
    for row in NEARLY_DUPLICATED_ROWS:
        brighter = Image.open(io.BytesIO(files[row])).point(lambda value: value + 2)
        files.append(encode_test_image(brighter))
        labels.append(labels[row])
    train = make_dataset_from_files(files, labels)
    return datasets.DatasetDict(train=train, test=train.select(HELD_OUT_ROWS))


@pytest.fixture(scope="module")
def holdout_key(splits):
    return hf_dwm.create_dataset_key(splits, method="holdout", holdout_pairs=16, seed=0)


@pytest.fixture
def pairs(holdout_key):
    """Row indices, since a dataset of this size is sampled whole."""
    return holdout_key.state.parts["holdout"].pairs


def test_pairs_are_distinct_rows_of_one_class(splits, pairs):
    labels = np.array(list(splits["train"]["label"]))[pairs]
    assert len(np.unique(pairs)) == 32 and (labels[:, 0] == labels[:, 1]).all()


def test_pairs_are_mostly_hard_rows(pairs):
    # Of the eligible rows, 11% are mislabeled.
    assert np.isin(pairs, MISLABELED_ROWS).mean() > 0.6


def test_pairs_have_no_duplicate_in_any_split(pairs):
    duplicated = [*EXACTLY_DUPLICATED_ROWS, *NEARLY_DUPLICATED_ROWS, *HELD_OUT_ROWS]
    assert not np.isin(pairs, duplicated).any() and pairs.max() < ORIGINAL_COUNT


def test_each_sign_releases_exactly_one_row_of_its_pair(splits, holdout_key, pairs, tmp_path):
    key = save_key_with_secret(holdout_key, tmp_path / "holdout.key")
    signs = key.draw_assignment(hf_dwm.Copy())["holdout"]
    released = hf_dwm.watermark(splits["train"], key)
    expected = np.where(signs > 0, pairs[:, 1], pairs[:, 0])
    assert find_edited_rows(splits["train"], released) == sorted(expected)
    assert len(released) == len(splits["train"]) - len(pairs)


@pytest.mark.parametrize(
    ("row_count", "options", "message"),
    [
        (20, {}, "has 20 labeled rows.*at least 32"),
        (32, {}, "only 4 pairs.*at least 16. Use more data"),
        (128, {"holdout_pairs": 17}, "only 16 pairs.*Lower `holdout_pairs`"),
        (32, {"holdout_pairs": 60, "queries": 128}, "holdout_pairs=60 needs queries=152"),
        (32, {"holdout_pairs": 15}, "`holdout_pairs` must be greater than or equal to 16"),
    ],
)
def test_unattainable_pair_count_is_rejected(data, row_count, options, message):
    with pytest.raises(hf_dwm.InputError, match=message):
        hf_dwm.create_dataset_key(data["train"].take(row_count), method="holdout", **options)
