import hashlib
import json
import tarfile

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.data import get_image_files, make_synthetic_dataset, read_directory_tree
from tests.support.layouts import (
    make_image_file,
    make_tar_file,
    read_training_rows,
    rewrite_dataset,
    write_files,
    write_images,
)

DATASET = make_synthetic_dataset(8, seed=3)
REPLACEMENT = make_image_file("new", "BMP")
CARD = """---
license: mit
dataset_info:
  features:
  - {name: image, dtype: image}
  - {name: label, dtype: int64}
  splits:
  - {name: train, num_bytes: 1000, num_examples: 8}
  download_size: 1000
---
# Trees
"""


def test_dropped_image_leaves_no_reference_in_side_files(tmp_path):
    root = write_images(tmp_path / "input", ["train/cat", "train/dog", "test/cat"])
    metadata = '\ufefffile_name,label,text\r\ncat/0.png,x, "a"\r\n{}dog/1.png , y,\r\n'
    retained = {
        "train/cat/0.txt": "caption",
        "train/dog/1.txt": "caption",
        "boxes/test/cat/1.xml": "<name>1.png</name>",
        "test/metadata.csv": "file_name,label\ncat/1.png,x\n",
        "classes.txt": "0 cat\n1 dog\n",
    }
    removed = {
        "train/cat/1.txt": "caption",
        "train/cat/1.png.json": "{}",
        "boxes/train/cat/1.xml": "",
        "coco.json": json.dumps({"images": [{"file_name": "train/cat/1.png"}]}),
    }
    edited = {
        "train/metadata.csv": metadata.format('cat/1.png,x,"two\r\nlines"\r\n'),
        "sources.txt": "/old/train/cat/1.png by Ann\n/old/test/cat/1.png by Bob\n",
    }
    write_files(root, retained | removed | edited)
    expected = read_directory_tree(root)
    _, layout = rewrite_dataset(root, tmp_path / "output", ["train/cat/1.png"])

    for name in (*removed, "train/cat/1.png"):
        del expected[name]
    expected["train/metadata.csv"] = metadata.format("").encode()
    expected["sources.txt"] = b"/old/test/cat/1.png by Bob\n"
    assert read_directory_tree(tmp_path / "output") == expected
    assert list(layout.skipped.examples.values()) == [["coco.json"]]
    assert not (tmp_path / "output/boxes/train").exists()
    layout.finish_output(tmp_path / "output", "copy", ["train/cat/1.png"])
    assert read_directory_tree(tmp_path / "output") == expected


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_metadata_loses_dropped_rows_and_stale_checksums(tmp_path, suffix):
    def describe_file(name, data):
        return {
            "file_name": name,
            "label": "x",
            "sha256": hashlib.sha256(data).hexdigest(),
            "size": len(data),
        }

    root = write_images(tmp_path / "input", [""], 3)
    records = [describe_file(name, data) for name, data in read_directory_tree(root).items()]
    writer = {"csv": "to_csv", "jsonl": "to_json", "parquet": "to_parquet"}[suffix]
    getattr(datasets.Dataset.from_list(records), writer)(root / f"metadata.{suffix}")
    rewrite_dataset(root, tmp_path / "output", dropped=["1.png"], replaced=["2.png"])
    loaded = datasets.load_dataset(str(tmp_path / "output"))["train"]
    expected = [records[0], describe_file("2.png", REPLACEMENT)]
    assert loaded.remove_columns("image").to_list() == [
        {name: value for name, value in record.items() if name != "file_name"}
        for record in expected
    ]


def test_parquet_rows_are_edited_and_sizes_removed(tmp_path):
    root = write_files(tmp_path / "input", {"README.md": CARD})
    files = get_image_files(DATASET)
    frame = DATASET.add_column("md5", [hashlib.md5(data).hexdigest() for data in files]).to_pandas()
    frame.drop(columns="md5").to_parquet(root / "train.parquet", row_group_size=2)
    names = [f"train.parquet#{index}/{index}.png" for index in range(8)]
    rows, _ = rewrite_dataset(root, tmp_path / "output", names[2:5], names[7:])

    assert rows == read_training_rows(root) and [row.name for row in rows] == names
    loaded = datasets.load_dataset(str(tmp_path / "output"))["train"]
    assert get_image_files(loaded) == [*files[:2], *files[5:7], REPLACEMENT]
    assert "num_examples" not in (card := (tmp_path / "output/README.md").read_text())
    assert "license: mit" in card and "# Trees" in card
    assert b"stop" not in pq.read_schema(tmp_path / "output/train.parquet").metadata[b"pandas"]

    frame.to_parquet(root / "train.parquet")
    rewrite_dataset(root, tmp_path / "replaced", replaced=names[:1])
    digests = pq.read_table(tmp_path / "replaced/train.parquet")["md5"].to_pylist()
    assert digests == [hashlib.md5(data).hexdigest() for data in (REPLACEMENT, *files[1:])]
    assert (tmp_path / "replaced/README.md").read_text() == CARD


def test_binary_column_is_edited_only_in_training_rows(tmp_path):
    files = get_image_files(DATASET)
    table = pa.table({"jpg": files, "label": list("xy" * 4), "split": ["test", "train"] * 4})
    pq.write_table(table, tmp_path / "all.parquet")
    rows, layout = rewrite_dataset(
        tmp_path / "all.parquet", tmp_path / "output", ["all.parquet#1"], ["all.parquet#7"]
    )
    assert [row.data for row in rows] == files[1::2] and layout.open_split("test").size == 4
    edited = pq.read_table(tmp_path / "output/all.parquet")
    assert edited.schema == table.schema
    assert edited["jpg"].to_pylist() == [files[0], *files[2:7], REPLACEMENT]


def test_saved_dataset_loses_sizes_and_checksums(tmp_path):
    images = write_images(tmp_path / "images", ["train/cat", "train/dog", "test/cat", "test/dog"])
    dataset = datasets.load_dataset("imagefolder", data_dir=str(images))
    for split in dataset.values():
        split.info.download_checksums = {"train/dog/1.png": {"num_bytes": 1, "checksum": None}}
    dataset.save_to_disk(tmp_path / "input", num_shards={"train": 4, "test": 1})
    original = read_training_rows(tmp_path / "input")
    rows, _ = rewrite_dataset(tmp_path / "input", tmp_path / "output", [original[3].name])

    assert rows == original == [*read_training_rows(tmp_path / "output"), original[3]]
    for split in datasets.load_from_disk(tmp_path / "output").values():
        assert not split.info.splits and not split.info.download_checksums


@pytest.mark.parametrize(("suffix", "mode"), [("tar", "w"), ("tar.gz", "w:gz")])
def test_tar_siblings_and_sidecar_rows_are_dropped(tmp_path, suffix, mode):
    members = {}
    for key in "012":
        image = make_image_file(key)
        entries = {"label": int(key), "md5": hashlib.md5(image).hexdigest()}
        members |= {f"{key}.json": json.dumps(entries).encode(), f"{key}.png": image}
    shards = {f"{name}.{suffix}": make_tar_file(members, mode) for name in ("00000", "00001")}
    root = write_files(tmp_path / "input", shards | {"00000.idx": "0 512"})
    for name in ("00000", "00001"):
        pq.write_table(
            pa.table({"key": list("012"), "md5": ["a" * 32] * 3}), root / f"{name}.parquet"
        )
    output = tmp_path / "output"
    shard = f"00000.{suffix}"
    rows, layout = rewrite_dataset(root, output, [f"{shard}/1.png"], [f"{shard}/2.png"])

    assert [row.label for row in rows] == list("012012") and not list(layout.iterate_side_files())
    with tarfile.open(output / shard) as archive:
        assert archive.getnames() == ["0.json", "0.png", "2.json", "2.png"]
        assert archive.extractfile("2.png").read() == REPLACEMENT
        assert (
            json.load(archive.extractfile("2.json"))["md5"] == hashlib.md5(REPLACEMENT).hexdigest()
        )
    assert pq.read_table(output / "00000.parquet").to_pydict() == {
        "key": ["0", "2"],
        "md5": ["", ""],
    }
    assert len(pq.read_table(output / "00001.parquet")) == 3


def test_readme_without_stale_entries_is_not_parsed(tmp_path):
    root = write_files(write_images(tmp_path / "input", "ab"), {"README.md": "---\n: [\n---\n"})
    rewrite_dataset(root, tmp_path / "output")
    assert read_directory_tree(tmp_path / "output") == read_directory_tree(root)
