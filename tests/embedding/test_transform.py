import gc
import pickle

import datasets
import numpy as np
import pytest

import hf_dwm
from hf_dwm import InputError, WatermarkFilter, WatermarkTransform
from hf_dwm.keys import key_file
from hf_dwm.keys.record import Copy
from hf_dwm.schemes.base import AlreadyMarkedError
from tests.support.data import get_image_files, make_synthetic_dataset, write_image_directory
from tests.support.marking import find_edited_rows, reencode_images


def to_stream(rows):
    return rows.to_iterable_dataset(4).decode(False)


def read_files(rows):
    if isinstance(rows, datasets.Dataset):
        return get_image_files(rows)
    return [row["image"]["bytes"] for row in rows]


# Each takes the name of the method, the rows and the function.
FORMS = {
    "row-wise": lambda method, rows, function: getattr(rows, method)(function),
    "batched": lambda method, rows, function: getattr(rows, method)(
        function, batched=True, batch_size=50
    ),
    "two processes": lambda method, rows, function: getattr(rows, method)(function, num_proc=2),
    "batched arrow": lambda method, rows, function: getattr(rows.with_format("arrow"), method)(
        function, batched=True
    ),
    "undecoded": lambda method, rows, function: getattr(
        rows.cast_column("image", datasets.Image(decode=False)), method
    )(function),
    "wrapped": lambda method, rows, function: getattr(rows, method)(lambda row: function(row)),
    "stream": lambda method, rows, function: getattr(to_stream(rows), method)(function),
    "batched stream": lambda method, rows, function: getattr(to_stream(rows), method)(
        function, batched=True, batch_size=50
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_map_gives_the_bytes_of_watermark(data, key, form):
    files = read_files(FORMS[form]("map", data["train"], WatermarkTransform(key)))
    assert key.copies == (Copy(),)
    assert files == get_image_files(hf_dwm.watermark(data["train"], key))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_filter_withholds_the_rows_of_watermark(data, get_key, form):
    key = get_key("holdout")
    files = read_files(FORMS[form]("filter", data["train"], WatermarkFilter(key)))
    assert key.copies == (Copy(),) and len(files) == 320 - 24
    assert files == get_image_files(hf_dwm.watermark(data["train"], key))


@pytest.mark.parametrize("form", ["batched", "batched arrow", "batched stream"])
def test_batched_map_withholds_rows(data, get_key, form):
    key, rows = get_key("filter+holdout"), data["train"].add_column("index", list(range(320)))
    mapped, expected = (
        FORMS[form]("map", rows, WatermarkTransform(key)),
        hf_dwm.watermark(rows, key),
    )
    assert read_files(mapped) == get_image_files(expected)
    assert list(mapped.with_format(None)["index"]) == list(expected["index"])


@pytest.mark.parametrize("form", ["row-wise", "stream"])
def test_unbatched_map_needs_the_filter_first(data, get_key, form):
    key, train = get_key("filter+holdout"), data["train"]
    with pytest.raises(InputError, match="WatermarkFilter"):
        read_files(FORMS[form]("map", train, WatermarkTransform(key)))
    assert form == "stream" or not key.copies
    filtered = FORMS[form]("filter", train, WatermarkFilter(key, before_transform=True))
    marked = filtered.map(WatermarkTransform(key))
    assert read_files(marked) == get_image_files(hf_dwm.watermark(train, key))


def test_filter_alone_rejects_a_key_that_changes_pixels(get_key):
    with pytest.raises(InputError, match="also changes pixels"):
        WatermarkFilter(get_key("filter+holdout"))
    with pytest.raises(InputError, match="withholds no rows"):
        WatermarkFilter(get_key("filter"), before_transform=True)


def test_filter_and_the_transform_must_have_one_recipient(data, get_key):
    key = get_key("filter+holdout")
    filtered = data["train"].filter(WatermarkFilter(key, recipient="a", before_transform=True))
    with pytest.raises(AlreadyMarkedError):
        filtered.map(WatermarkTransform(key, recipient="b"), batched=True)


@pytest.mark.parametrize("options", [{}, {"num_proc": 2}])
def test_only_the_training_split_of_a_dataset_dict_changes(data, key, options):
    splits = data["train"].train_test_split(0.25, seed=0)
    marked = splits.map(WatermarkTransform(key), **options)
    assert not find_edited_rows(splits["test"], marked["test"])
    assert len(find_edited_rows(splits["train"], marked["train"])) > 50


def test_test_split_of_the_streams_that_a_key_was_created_from_stays_unchanged(data):
    rows = {"train": data["train"].take(64), "test": data["test"]}
    streams = datasets.IterableDatasetDict({name: to_stream(item) for name, item in rows.items()})
    marked = streams.map(WatermarkTransform(hf_dwm.create_dataset_key(streams)))
    assert read_files(marked["train"]) != read_files(rows["train"])
    assert read_files(marked["test"]) == read_files(rows["test"])


def test_only_the_training_split_of_a_dataset_dict_is_filtered(data, get_key):
    splits = datasets.DatasetDict(test=data["train"], train=data["train"])
    filtered = splits.filter(WatermarkFilter(get_key("holdout")))
    assert filtered.num_rows == {"test": 320, "train": 320 - 24}


@pytest.mark.parametrize("form", ["row-wise", "batched stream"])
def test_rows_that_a_split_column_holds_out_stay_unchanged(data, key, form):
    rows = data["train"].add_column("split", ["test"] * 100 + ["train"] * 220)
    files = read_files(FORMS[form]("map", rows, WatermarkTransform(key)))
    original = get_image_files(rows)
    assert files[:100] == original[:100] and files[100:] != original[100:]


def test_rows_without_an_image_or_a_label_pass_through_a_stream(data, key):
    rows = data["train"].cast_column("image", datasets.Image(decode=False)).to_list()[:40]
    rows += [rows[0] | {"image": None}, rows[0] | {"label": None}]
    stream = to_stream(datasets.Dataset.from_list(rows, data["train"].features))
    assert list(stream.map(WatermarkTransform(key)))[-2:] == rows[-2:]


def test_conversion_in_an_earlier_map_is_reported(data, trigger_key):
    converted = data["train"].map(lambda row: {"image": row["image"].resize((20, 20))})
    for form in ("row-wise", "two processes", "stream"):
        with pytest.raises(InputError, match="resized or re-encoded"):
            read_files(FORMS[form]("map", converted, WatermarkTransform(trigger_key)))
    assert not trigger_key.copies


def test_unrelated_stream_is_reported(trigger_key, caplog):
    with pytest.raises(InputError, match="None of the first 320 rows"):
        list(to_stream(make_synthetic_dataset(330, seed=7)).map(WatermarkTransform(trigger_key)))
    list(to_stream(make_synthetic_dataset(8, seed=7)).map(WatermarkTransform(trigger_key)))
    gc.collect()
    assert "passed 8 rows and marked none" in caplog.text and not trigger_key.copies


def test_two_transforms_in_one_stream_do_not_mark_twice(data, key):
    first, second = (WatermarkTransform(key, recipient=name) for name in "ab")
    with pytest.raises(AlreadyMarkedError):
        list(to_stream(data["train"]).map(first).map(second))
    assert [copy.recipient for copy in key.copies] == ["a"]


def test_stream_that_may_be_an_altered_copy_is_rejected(data, key):
    altered = reencode_images(hf_dwm.watermark(data["train"], key, recipient="a"))
    with pytest.raises(InputError, match="another recipient's copy"):
        list(to_stream(altered).map(WatermarkTransform(key, recipient="b")))


def test_copy_is_recorded_before_its_first_marked_row_and_in_few_writes(data, key, monkeypatch):
    writes, write = [], key_file._write_key_file
    monkeypatch.setattr(key_file, "_write_key_file", lambda *args: writes.append(write(*args)))
    transform = pickle.loads(pickle.dumps(WatermarkTransform(key)))
    stream = to_stream(data["train"]).map(transform)
    assert not writes
    for row, original in zip(stream, get_image_files(data["train"]), strict=True):
        assert writes or row["image"]["bytes"] == original
    assert 1 <= len(writes) <= 3


def test_pickled_transform_holds_no_secret(dataset_key):
    assert dataset_key.content.secret not in pickle.dumps(WatermarkTransform(dataset_key))


def test_map_that_decodes_is_rejected_with_the_remedy(data, key):
    with pytest.raises(InputError, match=r"decode\(False\)"):
        next(iter(data["train"].to_iterable_dataset().map(WatermarkTransform(key))))
    for rows in (
        data["train"].with_format("numpy"),
        data["train"].with_transform(lambda rows: rows),
    ):
        with pytest.raises(InputError, match="with_format"):
            rows.map(WatermarkTransform(key))
    assert not key.copies


def test_arguments_are_validated(key):
    with pytest.raises(InputError, match="`recipient` must be a valid string"):
        WatermarkTransform(key, recipient=5)
    with pytest.raises(InputError, match="`recipent` is no option"):
        WatermarkFilter(key, recipent="acme")


def test_cache_serves_each_copy_its_own_bytes(data, trigger_key, tmp_path):
    data["train"].save_to_disk(tmp_path / "saved")
    rows = datasets.load_from_disk(tmp_path / "saved")
    first, other, repeated = (
        rows.map(WatermarkTransform(trigger_key, recipient=name)) for name in "aba"
    )
    assert first.cache_files == repeated.cache_files != other.cache_files
    assert get_image_files(first) == get_image_files(repeated) != get_image_files(other)


@pytest.mark.parametrize("form", ["row-wise", "wrapped"])
def test_cache_never_serves_an_unrecorded_copy(data, trigger_key, tmp_path, form):
    data["train"].save_to_disk(tmp_path / "saved")
    rows, backup = datasets.load_from_disk(tmp_path / "saved"), trigger_key.path.read_bytes()
    for _ in range(2):
        trigger_key.path.write_bytes(backup)
        FORMS[form](
            "map", rows, WatermarkTransform(hf_dwm.Key.load(trigger_key.path), recipient="acme")
        )
        assert hf_dwm.Key.load(trigger_key.path).copies == (Copy(recipient="acme"),)


def test_rows_held_as_paths_all_get_bytes(data, trigger_key, tmp_path):
    write_image_directory(data["train"], tmp_path / "images")
    rows = datasets.load_dataset("imagefolder", data_dir=tmp_path / "images")["train"]
    cells = rows.map(WatermarkTransform(trigger_key)).data["image"].to_pylist()
    expected = get_image_files(hf_dwm.watermark(data["train"], trigger_key))
    assert sorted(cell["bytes"] for cell in cells) == sorted(expected)
    assert not any("/" in cell["path"] for cell in cells)


def test_model_key_converts_rows_to_its_trigger_set_once(data, model_key):
    rows = data["train"].select(range(20))
    transform = WatermarkTransform(model_key)
    assert not model_key.copies
    mapped = rows.map(transform)
    triggers = {
        mark.label: model_key.design.pool.triggers[mark.trigger]
        for mark in model_key.draw_assignment(*model_key.copies)
    }
    for old, new in zip(rows, mapped, strict=True):
        difference = np.asarray(new["image"]).astype(int) - np.asarray(old["image"])
        assert (difference == triggers[new["label"]]).mean() > 0.9
    with pytest.raises(AlreadyMarkedError):
        mapped.map(WatermarkTransform(model_key, recipient="other"))
