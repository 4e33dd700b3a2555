import json
from collections import Counter

import datasets
import numpy as np
import pytest
from PIL.Image import Image

from hf_dwm import InputError
from hf_dwm.data import store
from hf_dwm.data.columns import ColumnNames
from hf_dwm.data.dataset_adapters import edit_dataset, find_columns
from hf_dwm.data.images import decode_image
from hf_dwm.data.rows import Drop, Keep, Replace
from tests.support.data import get_image_files, make_synthetic_dataset, read_directory_tree
from tests.support.hub import Hub
from tests.support.layouts import (
    make_image_file,
    make_tar_file,
    open_dataset,
    read_labels,
    read_training_rows,
    rewrite_dataset,
    write_files,
    write_images,
)

DATASET = make_synthetic_dataset(8, seed=3)
UNLABELED = DATASET.remove_columns("label")
FORMS = {
    "plain": lambda rows: rows,
    "map": lambda rows: rows.map(lambda row: {"source": "web"}),
    "filter": lambda rows: rows.filter(lambda row: row["label"] >= 0),
    "shuffle": lambda rows: rows.shuffle(seed=0),
    "numpy": lambda rows: rows.with_format("numpy"),
}
DATASET_FORMS = {
    "train_test_split": lambda rows: rows.train_test_split(2, seed=0)["train"],
    "with_transform": lambda rows: rows.with_transform(lambda batch: {"y": batch["label"]}),
}
EXPECTED_TYPES = {"numpy": np.ndarray, "with_transform": int}


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    names = [f"{label}/{index}.jpg" for label in ("cat", "dog") for index in range(3)]
    files = {name: make_image_file(name, "JPEG") for name in names}
    return write_files(tmp_path_factory.mktemp("images"), files)


def write_shards(root, names):
    for index, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        DATASET.select(range(index + 2)).to_parquet(root / name)
    return root


def test_labels_may_be_integers_or_strings():
    numbers = UNLABELED.add_column("kind", [10, 2, -1, None, 2, 10, 2, 2])
    assert read_labels(numbers)[:4] == ["10", "2", None, None]
    assert list(open_dataset(numbers).describe_dataset().class_counts) == ["2", "10"]
    strings = UNLABELED.add_column("label", list("babababa")).add_column("id", range(8))
    assert open_dataset(strings).describe_dataset().class_counts == {"a": 4, "b": 4}


def test_ambiguous_columns_must_be_named():
    with_two_label_columns = UNLABELED.add_column("coarse_label", [0, 1] * 4).add_column(
        "fine_label", range(8)
    )
    with pytest.raises(InputError, match=r"'coarse_label' and 'fine_label'.*--label-column"):
        read_labels(with_two_label_columns)
    assert read_labels(with_two_label_columns, label_column="coarse_label") == ["0", "1"] * 4
    with pytest.raises(InputError, match=r"'author'.*--label-column"):
        read_labels(UNLABELED.add_column("author", list("abababab")))
    with pytest.raises(InputError, match="no column 'photo'"):
        read_labels(DATASET, image_column="photo")


@pytest.mark.parametrize(
    ("column", "value"),
    [("labels", [0, 1]), ("objects", {"bbox": [[0, 0, 1, 1]], "category": [1]})],
)
def test_multi_label_and_detection_data_are_rejected(column, value):
    with pytest.raises(InputError, match="single-label"):
        read_labels(UNLABELED.add_column(column, [value] * 8).add_column("id", range(8)))


def test_test_split_is_never_the_default_training_split(tmp_path):
    DATASET.to_parquet(tmp_path / "test-00000-of-00001.parquet")
    for source in (datasets.DatasetDict(test=DATASET), tmp_path):
        with pytest.raises(InputError, match="no split 'train'"):
            read_labels(source)
        assert len(read_labels(source, split="test")) == 8


def test_held_out_split_must_have_labels():
    hidden = UNLABELED.add_column("label", [-1] * 8)
    splits = {"train": DATASET, "validation": UNLABELED, "test": hidden}
    assert open_dataset(splits).open_held_out_split() is None
    assert open_dataset(splits | {"val": DATASET.take(3)}).open_evaluation_split().size == 3


def test_split_column_selects_the_training_rows(tmp_path):
    dataset = DATASET.add_column("split", ["test"] * 3 + ["train"] * 5)
    dataset.save_to_disk(tmp_path)
    for source in (dataset, dataset.to_iterable_dataset(), tmp_path):
        assert [row.data for row in read_training_rows(source)] == get_image_files(dataset)[3:]
        assert len(list(open_dataset(source).open_held_out_split().read())) == 3
    edited = edit_dataset(dataset, find_columns(dataset, ColumnNames()), lambda row: Drop())
    assert list(edited["split"]) == ["test"] * 3


@pytest.mark.parametrize(
    "names",
    [
        [f"data/{name}-00000-of-00001.parquet" for name in ("train", "train_holdout", "val")],
        [f"data/{name}-00000-of-00001.parquet" for name in ("train_clean", "test_other")],
        ["train/a.parquet", "train/test.parquet", "dev/a.parquet"],
        ["my_train_1.parquet", "my_train_2.parquet", "eval.parquet"],
        ["a.parquet", "b.parquet"],
    ],
)
def test_shard_splits_equal_those_of_datasets(tmp_path, names):
    root = write_shards(tmp_path / "shards", names)
    source = open_dataset(root)
    sizes = {name: source.open_split(name).size for name in source.splits}
    expected = datasets.load_dataset(str(root)).num_rows
    assert sizes == expected


def test_shards_with_a_longer_split_name_stay_separate(tmp_path):
    write_shards(tmp_path, ["train.parquet", "train_holdout.parquet"])
    assert len(read_labels(tmp_path)) == 2
    assert len(read_labels(tmp_path, split="train_holdout")) == 3


def test_card_declares_the_splits_of_each_config(tmp_path):
    root = write_shards(
        tmp_path / "input", ["small/a.parquet", "small/b.parquet", "large/a.parquet"]
    )
    files = [{"split": "train", "path": "small/b*"}, {"split": "test", "path": "small/a*"}]
    configs = [
        {"config_name": "small", "data_files": files},
        {"config_name": "large", "data_dir": "large"},
    ]
    write_files(root, {"README.md": f"\n---\nconfigs: {json.dumps(configs)}\n---\nTrees\n"})
    with pytest.raises(InputError, match=r"'small', 'large'.*--config"):
        read_labels(root)
    assert len(read_labels(root, config="large")) == 4
    rows, _ = rewrite_dataset(root, tmp_path / "output", config="small")
    assert len(rows) == 3 and not (tmp_path / "output/large").exists()
    assert datasets.load_dataset(str(tmp_path / "output")).num_rows == {"train": 3, "test": 2}


def test_unusable_path_names_the_cause(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        read_labels(tmp_path / "none")
    write_files(tmp_path, {"cat/1.heic": ""})
    with pytest.raises(InputError, match=r"holds no images.*HEIF.*cat/1\.heic"):
        read_labels(tmp_path)
    write_files(tmp_path, {"train.parquet": "PAR1"})
    with pytest.raises(InputError, match=r"Can't read .*train\.parquet"):
        read_labels(tmp_path)


def test_unsorted_webdataset_is_rejected(tmp_path):
    members = {"0.png": None, "1.png": None, "0.cls": b"0", "1.cls": b"1"}
    with pytest.raises(InputError, match="not consecutive"):
        read_labels(write_files(tmp_path, {"0.tar": make_tar_file(members)}))


def test_malformed_webdataset_sample_is_unlabeled(tmp_path):
    members = {"0.png": None, "0.json": b"{", "1.png": None, "1.json": b'{"label": "x"}'}
    assert read_labels(write_files(tmp_path, {"0.tar": make_tar_file(members)})) == [None, "x"]


@pytest.mark.parametrize(
    ("kind", "form"),
    [(kind, form) for kind in ("dataset", "stream", "embedded stream") for form in FORMS]
    + [("dataset", form) for form in DATASET_FORMS],
)
def test_dataset_forms_are_read_and_edited(image_directory, kind, form):
    dataset = datasets.load_dataset(str(image_directory), streaming=kind == "stream")["train"]
    files = read_directory_tree(image_directory).values()
    if kind == "embedded stream":
        cells = {"image": [{"bytes": data} for data in files], "label": list(dataset["label"])}
        dataset = datasets.Dataset.from_dict(cells, dataset.features).to_iterable_dataset()
    dataset = (FORMS | DATASET_FORMS)[form](dataset)
    rows = read_training_rows(dataset)
    assert len(rows) == (4 if form == "train_test_split" else 6) and all(row.label for row in rows)
    pixels = {decode_image(data).tobytes() for data in files}
    assert {decode_image(row.data).tobytes() for row in rows} <= pixels

    replacement = make_image_file("new")
    edits = {rows[0].data: Drop(), rows[1].data: Replace(replacement)}
    columns = find_columns(dataset, ColumnNames())
    edited = edit_dataset(dataset, columns, lambda row: edits.get(row.data, Keep()))
    expected = [(replacement, rows[1].label), *(row[:2] for row in rows[2:])]
    assert sorted(row[:2] for row in read_training_rows(edited)) == sorted(expected)
    before, after = (next(iter(version)) for version in (dataset, edited))
    assert type(edited) is type(dataset) and before.keys() == after.keys()
    assert isinstance(
        after["y" if form == "with_transform" else "image"], EXPECTED_TYPES.get(form, Image)
    )


def test_hub_dataset_keeps_its_documentation(tmp_path, hub):
    root = write_shards(tmp_path / "input", ["shards/a.parquet"])
    card = "---\nlicense: mit\nextra_gated_prompt: Agree\nconfigs:\n- config_name: default\n"
    documents = {"LICENSE": "Terms", "docs/datasheet.md": "Details"}
    write_files(root, documents | {"README.md": f"{card}  data_dir: shards\n---\n# Trees\n"})
    hub.create_repo("dataset", "me/trees", False, read_directory_tree(root))
    rewrite_dataset("me/trees", tmp_path / "output")
    files = read_directory_tree(tmp_path / "output")
    assert files.keys() == {*documents, "README.md", "data/train-00000-of-00001.parquet"}
    assert all(text in files["README.md"] for text in (b"license: mit", b"Agree", b"# Trees"))
    assert datasets.load_dataset(str(tmp_path / "output")).num_rows == {"train": 2}


def test_hub_image_files_are_requested_once(tmp_path, hub, monkeypatch):
    files = read_directory_tree(write_images(tmp_path / "input", ["train/cat", "train/dog"], 3))
    hub.create_repo("dataset", "me/pets", False, files)
    requests = Counter()

    def count_request(path, *arguments):
        requests[path] += 1
        return Hub.handle_request(hub, path, *arguments)

    monkeypatch.setattr(hub, "handle_request", count_request)
    assert read_labels("me/pets") == read_labels("me/pets") == ["cat"] * 3 + ["dog"] * 3
    rows, _ = rewrite_dataset("me/pets", tmp_path / "output")
    assert [row.data for row in rows] == list(files.values())
    assert [count for path, count in requests.items() if path.endswith(".png")] == [1] * 6


def test_hub_webdataset_has_labels_in_json(tmp_path, hub):
    members = {}
    for index, label in enumerate("xyx"):
        members |= {f"{index}.png": None, f"{index}.json": json.dumps({"label": label}).encode()}
    hub.create_repo("dataset", "me/shards", False, {"train-0.tar": make_tar_file(members)})
    rows, _ = rewrite_dataset("me/shards", tmp_path / "output")
    expected = [(make_image_file(f"{index}.png"), label) for index, label in enumerate("xyx")]
    assert [row[:2] for row in read_training_rows("me/shards")] == expected
    assert [row[:2] for row in rows] == expected


def test_hub_errors_name_the_cause(hub, monkeypatch):
    with pytest.raises(InputError, match="Check the spelling"):
        read_labels("me/none")

    def raise_timeout(*arguments, **options):
        raise TimeoutError("The read operation timed out")

    monkeypatch.setattr(datasets, "load_dataset_builder", raise_timeout)
    with pytest.raises(InputError, match=r"TimeoutError: The read operation timed out\)\.$"):
        read_labels("me/none")


def test_image_store_reads_uncached_rows_from_disk(monkeypatch):
    split = open_dataset(DATASET).open_training_split()
    cached = store.ImageStore(split, 16)
    monkeypatch.setattr(store, "CACHE_BYTES", 2000)
    spooled = store.ImageStore(split, 16)
    assert cached.is_cached and not spooled.is_cached
    assert all((cached[index][0] == spooled[index][0]).all() for index in range(8))


def test_unusable_images_name_the_cause():
    corrupt = datasets.Dataset.from_dict(
        {"image": [{"bytes": b"text"}] * 2, "label": [0, 1]}, DATASET.features
    )
    with pytest.raises(InputError, match=r"2 corrupt"):
        store.compute_median_size(read_training_rows(corrupt))
