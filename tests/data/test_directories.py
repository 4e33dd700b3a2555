import os
import pickle
import shutil
import tracemalloc
import zipfile
from pathlib import Path

import datasets
import pytest

from hf_dwm import InputError
from hf_dwm.data.layouts import archives
from hf_dwm.data.layouts.index import FileIndex
from hf_dwm.data.sources import DatasetSelection, open_as_layout
from tests.support.layouts import (
    make_image_file,
    make_tar_file,
    open_dataset,
    read_labels,
    read_training_rows,
    write_files,
    write_images,
)


def read_classes_by_directory(root, **options):
    return {row.name.rpartition("/")[0]: row.label for row in read_training_rows(root, **options)}


@pytest.mark.parametrize(
    ("training", "others"),
    [
        ("train/cat train/dog", "test/cat test/dog"),
        ("Training/cat Training/dog", "Validation/cat test unlabeled"),
        ("data/train/cat data/train/dog", "data/test/cat assets"),
        ("seg_train/seg_train/cat seg_train/seg_train/dog", "seg_test/seg_test/cat seg_pred/a"),
        ("TrainSet/cat TrainSet/dog", "TestSet/cat"),
        ("train/cat/images train/dog/images", "val/images test/images"),
        ("cat/train dog/train", "cat/test dog/test"),
        ("train_test_split/train/cat train_test_split/train/dog", "train_test_split/test/cat"),
        ("train/train/cat train/train/dog", "train/val/cat train/val/dog"),
        ("train/cat train/dog", "train_holdout/cat train_holdout/dog"),
        ("train-1/cat train-2/dog", "test-1/cat"),
        ("train/cat train/dog", "unlabeled"),
        ("train/cat train/dog", "train/cat/test"),
        ("cat/session0 cat/session1 dog/session0 dog/session1", ""),
        ("part1/cat part1/dog part2/cat part2/dog", ""),
        ("cat cat/kittens cat/adults dog", ""),
        ("wrapper/cat wrapper/dog", ""),
    ],
)
def test_splits_and_classes_are_inferred(tmp_path, training, others):
    write_images(tmp_path, training.split(), 4)
    write_images(tmp_path, others.split(), 1)
    write_files(tmp_path, {"banner.png": None})
    assert read_classes_by_directory(tmp_path) == {
        directory: "cat" if "cat" in directory else "dog" for directory in training.split()
    }


@pytest.mark.parametrize("template", ["{}", "{}/images", "train/{}", "wrapper/Train/{}"])
@pytest.mark.parametrize(
    "classes", [["bus", "train", "crème brûlée"], ["a", "b", "c", "bullet train", "test_tube"]]
)
def test_class_names_may_contain_split_keywords(tmp_path, template, classes):
    write_images(tmp_path, map(template.format, classes))
    assert sorted(read_labels(tmp_path)) == sorted(classes * 2)


@pytest.mark.parametrize(
    ("directories", "readings"),
    [
        (
            "animal/cat animal/dog plant/ash plant/elm",
            [({"class_level": 1}, "animal plant"), ({"class_level": 2}, "ash cat dog elm")],
        ),
        (
            "animal/cat animal/dog car",
            [({"class_level": 1}, "animal car"), ({"class_level": -1}, "car cat dog")],
        ),
        (
            "train/red train/blue bus/red bus/blue",
            [({"split_level": 1}, "blue red"), ({"split_level": 0}, None)],
        ),
        (
            "cat dog test",
            [
                ({"split_level": 1, "class_level": 1}, "cat dog"),
                ({"split_level": 0}, "cat dog test"),
            ],
        ),
        ("train test", [({"split_level": 0}, "test train")]),
    ],
)
def test_ambiguous_hierarchy_lists_the_option_for_each_reading(tmp_path, directories, readings):
    write_images(tmp_path, directories.split())
    with pytest.raises(InputError) as error:
        read_labels(tmp_path)
    for options, expected in readings:
        assert all(f"{name}={value}" in str(error.value) for name, value in options.items())
        assert expected is None or sorted(set(read_labels(tmp_path, **options))) == expected.split()
    assert len(list(open_dataset(tmp_path).iterate_rows())) == 2 * len(directories.split())


@pytest.mark.parametrize("option", [{"class_level": 0}, {"class_level": 3}, {"split_level": -1}])
def test_level_out_of_range_is_rejected(tmp_path, option):
    with pytest.raises(InputError, match="names no directory level"):
        read_labels(write_images(tmp_path, ["cat", "dog"]), **option)


def test_training_split_is_selected_by_its_directory_name(tmp_path):
    write_images(tmp_path, [f"{split}/{name}" for split in ("train_a", "train_b") for name in "xy"])
    with pytest.raises(InputError, match="'train_a', 'train_b'"):
        read_labels(tmp_path)
    assert read_classes_by_directory(tmp_path, split="train_b") == {
        "train_b/x": "x",
        "train_b/y": "y",
    }


@pytest.mark.parametrize(
    "template",
    ["{split}/{label}/1.png", "data/my_{split}_set/{label}/1.png", "{label}/{split}_1.png"],
)
def test_splits_and_labels_equal_those_of_imagefolder(tmp_path, template):
    names = [
        template.format(split=split, label=label)
        for split in ("training", "dev", "eval")
        for label in ("cat", "dog")
    ]
    root = write_files(tmp_path / "images", dict.fromkeys(names))
    directory_source = open_dataset(root)
    imagefolder_source = open_dataset(datasets.load_dataset("imagefolder", data_dir=str(root)))
    assert (
        set(directory_source.splits)
        == set(imagefolder_source.splits)
        == {"train", "validation", "test"}
    )
    for split in directory_source.splits:
        rows = [
            [row[:2] for row in source.open_split(split).read()]
            for source in (directory_source, imagefolder_source)
        ]
        assert rows[0] == rows[1]


def test_evaluation_split_must_have_labels(tmp_path):
    write_images(tmp_path, ["train/cat", "train/dog", "val/images"])
    assert open_dataset(tmp_path).open_held_out_split() is None
    assert open_dataset(tmp_path).open_evaluation_split().size == 4
    write_images(tmp_path, ["test/cat"], 3)
    assert open_dataset(tmp_path).open_evaluation_split().size == 3


def test_unusable_files_are_skipped_and_named(tmp_path):
    write_images(tmp_path, ["cat", "dog", ".originals/cat"])
    digest = "0123456789abcdef" * 4
    write_files(
        tmp_path,
        {
            ".env": "TOKEN=1",
            "cat/Thumbs.db": "",
            "cat/photo.heic": "",
            "SHA256SUMS": "",
            "cat.md5": "",
            "integrity": f"{digest}  cat/0.png\n",
            "files.txt": f"SHA256 (cat/0.png) = {digest}\n",
            "manifest.json": str({f"{index}.png": digest for index in range(3)}),
            "notes.txt": f"Commit {digest}\n",
        },
    )
    (tmp_path / "cat/link.png").symlink_to("deleted.png")
    (tmp_path / "cat/loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "dog/pipe.png")
    layout = open_as_layout(tmp_path, DatasetSelection())
    assert [str(file) for file in layout.files if file.suffix != ".png"] == [
        "cat/photo.heic",
        "notes.txt",
    ]
    assert layout.open_split("train").size == 4
    assert sorted(layout.skipped.examples.values()) == [
        [".env", ".originals", "cat/Thumbs.db"],
        ["SHA256SUMS", "cat.md5", "files.txt", "integrity", "manifest.json"],
        ["cat/link.png"],
        ["cat/loop"],
        ["cat/photo.heic"],
        ["dog/pipe.png"],
    ]


def test_file_names_need_not_be_utf8(tmp_path):
    write_images(tmp_path, [os.fsdecode(b"caf\xe9"), "tea"])
    assert set(read_labels(tmp_path)) == {"caf\\xe9", "tea"}


def test_description_has_splits_classes_and_skipped_files(tmp_path):
    write_images(tmp_path, ["train/cat", "train/d\x1bog", "train", "test"])
    write_files(tmp_path, {".env": ""})
    assert open_dataset(tmp_path).describe_dataset().format_lines() == [
        "Format: image files",
        "Splits: 'test' (2 rows), 'train' (6 rows)",
        "Training split: 'train'",
        "Classes: 2, from directory names: 'cat' (2), 'd\\x1bog' (2)",
        "Unlabeled training rows: 2",
        "Skipped 1 (hidden, not copied): '.env'",
    ]


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar"])
def test_archive_is_read_like_its_directory(tmp_path, archive_format):
    root = write_images(tmp_path / "images", ["train/cat", "train/dog", "test/cat"])
    write_files(root, {"train/cat/0.txt": "A caption"})
    archive = shutil.make_archive(tmp_path / "download" / "images", archive_format, root)
    assert read_training_rows(archive) == read_training_rows(root)
    assert read_training_rows(tmp_path / "download") == read_training_rows(root)
    write_images(root, ["train/elm"])
    shutil.make_archive(tmp_path / "download" / "images", archive_format, root)
    assert "elm" in read_labels(archive)


def test_archives_of_splits_use_the_label_file_beside_them(tmp_path):
    images = make_tar_file({"1.png": None, "2.png": None})
    labels = "id,label\n1,cat\n2,dog\n"
    write_files(tmp_path, {"train.tar": images, "test.tar": images, "labels.csv": labels})
    assert [row[1:] for row in read_training_rows(tmp_path)] == [
        ("cat", "train/1.png"),
        ("dog", "train/2.png"),
    ]


def test_unsafe_and_oversized_archives_are_rejected(tmp_path, monkeypatch):
    write_files(tmp_path, {"escape.tar": make_tar_file({"../cat/1.png": None}), "bad.zip": "PK"})
    with zipfile.ZipFile(tmp_path / "large.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("cat/1.png", make_image_file("1") + bytes(1 << 20))
    monkeypatch.setattr(archives, "MIN_SIZE_LIMIT", 0)
    for name, cause in (("escape.tar", "outside"), ("bad.zip", "not a zip"), ("large.zip", "200")):
        with pytest.raises(InputError, match=f"Can't extract .*{name}.*{cause}"):
            read_labels(tmp_path / name)


def test_layout_survives_pickling(tmp_path):
    layout = open_as_layout(write_images(tmp_path, ["cat", "dog"]), DatasetSelection())
    rows = list(layout.open_split("train").read())
    assert list(pickle.loads(pickle.dumps(layout)).open_split("train").read()) == rows


def test_file_index_sorts_by_component():
    names = ["a b/1.png", "a/2.png", "a.png", "a/b/1.png", "é/1.png"]
    assert list(FileIndex(names).select_files()) == sorted(map(Path, names))


def test_memory_does_not_grow_with_the_file_count(tmp_path):
    def measure_peak(count):
        root = tmp_path / str(count)
        names = [f"images/{index}.png" for index in range(count)]
        lines = [f"{name},{index % 2}" for index, name in enumerate(names)]
        write_files(root, dict.fromkeys(names, b""))
        write_files(root, {"labels.csv": "\n".join(["file_name,label", *lines])})
        tracemalloc.start()
        try:
            assert sum(1 for _ in open_dataset(root).open_training_split().read()) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak(200) + 100_000 > measure_peak(2200)
