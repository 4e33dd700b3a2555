import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_dwm import InputError
from hf_dwm.data.layouts.label_files import read_records
from hf_dwm.data.sources import DatasetSelection, open_source
from tests.support.layouts import (
    open_dataset,
    read_labels,
    read_training_rows,
    write_files,
    write_images,
)


def write_metadata(root, labels, column="label"):
    lines = [f"{index}.png,{label}\n" for index, label in enumerate(labels)]
    write_images(root, [""], len(labels))
    return write_files(root, {"metadata.csv": "".join([f"file_name,{column}\n", *lines])})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train/metadata.csv", "file_name,label\n0.png,x\n1.png,y\n"),
        (
            "metadata.csv",
            "\ufefffile_name;Label;\r\ntrain\\0.png; x;\r\n;;\r\n./train/1.png;y;\r\n",
        ),
        ("metadata.csv", "sep=;\nfile_name;label\ntrain/0.png;x\ntrain/1.png;y"),
        ("metadata.csv", "file_name,label\rtrain/0.png,x\rtrain/1.png,y\r"),
        (
            "train/metadata.jsonl",
            '{"file_name":"0.png","kind":"x"}\n\n{"file_name":"1.png","kind":"y"}',
        ),
        ("train.csv", "id,label\n0.png,x\n1.png,y\n"),
        ("trainLabels.csv", "id,label\n0,x\n1,y\n"),
        ("labels.csv", "image_id,width,breed\n0,8,x\n1,8,y\n"),
        ("annotations/index.tsv", "path\tclass\ntrain/0.png\tx\ntrain/1.png\ty\n"),
        ("train.txt", "train/0.png x\ntrain/1.png y\n"),
    ],
)
def test_label_file_labels_the_training_images(tmp_path, name, text):
    write_images(tmp_path, ["train", "test"])
    write_files(tmp_path, {name: text, "sample_submission.csv": "id,label\n0.png,z\n1.png,z\n"})
    assert [row[1:] for row in read_training_rows(tmp_path)] == [
        ("x", "train/0.png"),
        ("y", "train/1.png"),
    ]
    assert open_dataset(tmp_path).open_held_out_split() is None


def test_parquet_label_file_is_not_taken_for_a_shard(tmp_path):
    write_images(tmp_path, ["images"])
    table = pa.table({"file_name": ["images/0.png", "images/1.png"], "label": [4, 5]})
    pq.write_table(table, tmp_path / "labels.parquet")
    assert read_labels(tmp_path) == ["4", "5"]


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.csv": "file_name,label,split\na/0.png,a,train\na/1.png,a,val\nb/0.png,b,Train"},
        {"splits.csv": "path,subset\na/0.png,train\na/1.png,test\nb/0.png,train\nb/1.png,test"},
        {"train.csv": "path,label\na/0.png,a\nb/0.png,b", "test.csv": "path\na/1.png\nb/1.png"},
        {"meta/train.txt": "a/0\nb/0\n", "meta/test.txt": "a/1\nb/1\n"},
        {"train_list.txt": "a/0.png 0\nb/0.png 1\n"},
        {"val.txt": "a/1.png\nb/1.png\n"},
    ],
)
def test_files_assign_images_to_splits(tmp_path, files):
    write_files(write_images(tmp_path, "ab"), files)
    assert [row[1:] for row in read_training_rows(tmp_path)] == [("a", "a/0.png"), ("b", "b/0.png")]


@pytest.mark.parametrize(
    "files",
    [
        {"train_test_split.txt": "7 1\n8 0\n"},
        {"test.json": '["a/1.png"]'},
        {"metadata.csv": "file_name,label,split\na/0.png,a,0\nb/0.png,b,1\n"},
    ],
)
def test_split_in_an_unknown_format_is_rejected(tmp_path, files):
    write_files(write_images(tmp_path, "ab"), files)
    with pytest.raises(InputError, match="split_level=0"):
        read_labels(tmp_path)
    assert len(read_labels(tmp_path, split_level=0)) == 4


def test_conflicting_label_files_need_an_option(tmp_path):
    write_images(tmp_path, "ab", 1)
    for name, labels in (("fine", "xy"), ("coarse", "zz")):
        text = "path,label\na/0.png,{}\nb/0.png,{}".format(*labels)
        write_files(tmp_path, {f"{name}.csv": text})
    with pytest.raises(InputError, match=r"label_file='coarse\.csv'.*class_level=1"):
        read_labels(tmp_path)
    assert read_labels(tmp_path, label_file="fine.csv") == ["x", "y"]
    assert read_labels(tmp_path, class_level=1) == ["a", "b"]


def test_partial_label_file_does_not_replace_class_directories(tmp_path):
    write_images(tmp_path, "ab")
    write_files(tmp_path, {"reviewed.csv": "path,label\na/0.png,0\n", "eval_results.json": "{}"})
    assert read_labels(tmp_path) == list("aabb")


def test_missing_values_are_unlabeled(tmp_path):
    missing = ["", "-1", "-1.0", "-1E+00", "NA", "#N/A", "NaN", "null"]
    rows = read_training_rows(write_metadata(tmp_path, [*missing, "1.0", "01", "none"]))
    labels = [row.label for row in sorted(rows, key=lambda row: int(row.name.removesuffix(".png")))]
    assert labels == [None] * len(missing) + ["1", "01", "none"]


@pytest.mark.parametrize(
    "value", ['"cat,dog"', '"[0, 1]"', "['cat']", "cat|dog", "cat; dog", "cat dog"]
)
def test_lists_of_labels_are_rejected(tmp_path, value):
    with pytest.raises(InputError, match="single-label"):
        open_dataset(write_metadata(tmp_path, ["cat", "dog", value])).describe_dataset()


def test_class_names_may_contain_commas_and_spaces(tmp_path):
    source = open_dataset(
        write_metadata(tmp_path, ['"tench, Tinca tinca"', "sea lion", "lion", '"Pepper,_bell"'])
    )
    assert len(source.describe_dataset().class_counts) == 4


def test_other_columns_never_become_labels(tmp_path):
    write_images(tmp_path, "ab", 1)
    lines = "\na/0.png,Ann\nb/0.png,Bob\n"
    write_files(tmp_path, {"metadata.csv": f"file_name,caption{lines}"})
    assert read_labels(tmp_path) == ["a", "b"]
    write_files(tmp_path, {"metadata.csv": f"file_name,photographer{lines}"})
    with pytest.raises(InputError, match=r"'photographer'.*label_column.*class_level=1"):
        read_labels(tmp_path)
    assert read_labels(tmp_path, class_level=1) == ["a", "b"]
    assert read_labels(tmp_path, label_column="photographer") == ["Ann", "Bob"]
    with pytest.raises(InputError, match="no column 'author'"):
        read_labels(tmp_path, label_column="author")


def test_captions_are_rejected_as_labels(tmp_path):
    write_metadata(tmp_path, [f"a photo of item {index}" for index in range(30)], "text")
    with pytest.raises(InputError, match="captions"):
        open_dataset(tmp_path, label_column="text").describe_dataset()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("metadata.csv", b"", "lists no images"),
        ("metadata.csv", b"file_name,label\nnone.png,x\n", "line 2: 'none.png' is not an image"),
        ("metadata.csv", b"file_name,label\n0.png,x\n0.png,y\n", "line 3.*two labels"),
        ("metadata.csv", b"file_name,label\n0.png,caf\xe9\n", "UTF-8"),
        ("metadata.csv", b'file_name,label\n0.png,"x\n1.png,y\n', "line 2: a quote is not closed"),
        ("metadata.csv", b'file_name,label\n0.png,"x\n1.png,y"\n', "line 2.*line break"),
        ("metadata.csv", b"file_name,label\n0.png,x,y\n", "line 2: it has 3 cells"),
        ("metadata.csv", b"file_name,label\n0.png,0.5\n", "line 2.*0.5"),
        ("metadata.csv", b"file_name,label,label\n0.png,x,y\n", "repeated"),
        ("metadata.csv", b"Trees,\nfile_name,label\n0.png,x\n", "line 2 is the header"),
        ("metadata.csv", b"file_name,label\n0.png,(1)\n", "line 2.*formatted number"),
        ("metadata.csv", b"0.png,x\n1.png,y\n", "no header"),
        ("metadata.jsonl", b'{"file_name":"0.png","label":1}\n{', "line 2 is not JSON"),
        ("labels.csv", b'file_name,label\n0.png,"x\n', "line 2"),
        ("index.csv", b'file_name,label\n0.png,x\n1.png,"y\n', "line 3"),
    ],
)
def test_malformed_label_file_names_the_cause(tmp_path, name, text, message):
    write_files(write_images(tmp_path, [""]), {name: text})
    with pytest.raises(InputError, match=message):
        read_labels(tmp_path)


def test_one_missing_image_is_skipped_and_named(tmp_path):
    (write_metadata(tmp_path, "xyz") / "2.png").unlink()
    description = open_dataset(tmp_path).describe_dataset()
    assert description.class_counts == {"x": 1, "y": 1}
    assert list(description.skipped.examples.values()) == [["2.png"]]


def test_stored_options_select_the_same_columns(tmp_path):
    write_metadata(tmp_path / "first", "xy", "tree")
    source = open_dataset(tmp_path / "first", label_column="tree")
    stored = json.loads(json.dumps(source.resolve_options()))
    assert stored == {"image_column": "file_name", "label_column": "tree"}
    selection = DatasetSelection().with_defaults(stored)
    for root in (tmp_path / "first", write_images(tmp_path / "second", "xy", 1)):
        assert open_source(root, selection).describe_dataset().class_counts == {"x": 1, "y": 1}


@given(st.lists(st.text('ab ,;"\n\ré\u2028', min_size=1)), st.sampled_from(",;\t"))
def test_csv_records_match_the_written_cells_and_bytes(tmp_path_factory, captions, delimiter):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows([("id", "caption"), *enumerate(captions)])
    path = tmp_path_factory.getbasetemp() / "records.csv"
    path.write_bytes(buffer.getvalue().encode())
    records = list(read_records(path))
    assert "".join(record.text for record in records) == buffer.getvalue()
    assert [record.cells["caption"] for record in records[1:]] == list(map(str.strip, captions))
