import datasets
import numpy as np
import pytest

import hf_dwm
from hf_dwm import InputError
from hf_dwm.data.images import decode_image
from hf_dwm.schemes.base import AlreadyMarkedError
from tests.support.data import get_image_files, write_image_directory
from tests.support.marking import find_edited_rows


def read_pixels(rows):
    return sorted(np.asarray(row["image"]).tobytes() for row in rows)


def add_size(batch):
    return batch | {"size": [image.size for image in batch["image"]]}


def test_only_the_carriers_of_the_training_split_change(data, trigger_key):
    marked = hf_dwm.watermark(data, trigger_key)
    before, after = get_image_files(data["train"]), get_image_files(marked["train"])
    carriers = find_edited_rows(data["train"], marked["train"])
    assert len(carriers) == 24
    for index in carriers:
        assert (
            np.abs(decode_image(before[index]).astype(int) - decode_image(after[index])).max() <= 16
        )
    assert marked["test"] is data["test"]
    assert list(marked["train"]["label"]) == list(data["train"]["label"])
    assert marked["train"].features == data["train"].features


@pytest.mark.parametrize("streaming", [False, True])
def test_image_directory_is_marked_after_map_and_filter(data, get_key, tmp_path, streaming):
    key = get_key("filter+holdout")
    write_image_directory(data["train"], tmp_path / "images")
    splits = datasets.load_dataset("imagefolder", data_dir=tmp_path / "images", streaming=streaming)
    derived = splits.map(lambda label: {"odd": label % 2}, input_columns="label").filter(
        lambda label: label >= 0, input_columns="label"
    )
    expected = read_pixels(hf_dwm.watermark(data["train"], key))
    for dataset in (splits, derived):
        marked = hf_dwm.watermark(dataset, key)
        assert type(marked) is type(dataset) and read_pixels(marked["train"]) == expected


def test_formats_and_transforms_are_kept(data, key):
    splits = data["train"].train_test_split(0.2, seed=0)
    marked = hf_dwm.watermark(splits.with_transform(add_size), key)
    assert marked["train"][0]["size"] == (16, 16)
    assert len(find_edited_rows(splits["train"], marked["train"])) > 50
    assert not find_edited_rows(splits["test"], marked["test"])
    arrays = hf_dwm.watermark(data["train"].to_iterable_dataset().with_format("numpy"), key)
    assert next(iter(arrays))["image"].shape == (16, 16, 3)


def test_later_steps_are_not_served_from_the_cache_of_another_copy(data, trigger_key, tmp_path):
    data["train"].save_to_disk(tmp_path / "saved")
    rows = datasets.load_from_disk(tmp_path / "saved")
    first, second = (
        hf_dwm.watermark(rows, trigger_key, recipient=name).map(lambda row: {"extra": 1})
        for name in "ab"
    )
    assert get_image_files(first) != get_image_files(second)


def test_model_key_appends_its_trigger_set_once(data, model_key):
    train = data["train"]
    extended = hf_dwm.watermark(train, model_key, trigger_rows=40)
    assert get_image_files(extended)[:320] == get_image_files(train) and len(extended) == 360
    with pytest.raises(AlreadyMarkedError):
        hf_dwm.watermark(extended, model_key, trigger_rows=40, recipient="other")


def test_kind_of_key_must_fit_the_arguments(data, trigger_key, model_key):
    with pytest.raises(InputError, match="needs a model key"):
        hf_dwm.watermark(data, trigger_key, trigger_rows=4)
    with pytest.raises(InputError, match="Give `trigger_rows`"):
        hf_dwm.watermark(data, model_key)
    with pytest.raises(InputError, match="from 1 to 320"):
        hf_dwm.watermark(data, model_key, trigger_rows=321)
    with pytest.raises(InputError, match="Use `mark`"):
        hf_dwm.watermark("photos", trigger_key)
    assert not trigger_key.copies and not model_key.copies
