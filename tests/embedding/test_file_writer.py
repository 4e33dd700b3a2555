import csv
import errno
import gzip
import hashlib
import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import datasets
import pytest
from PIL import Image
from typer.testing import CliRunner

import hf_dwm
from hf_dwm import InputError
from hf_dwm.cli import app
from hf_dwm.data.layouts.parquet import ParquetLayout
from hf_dwm.embedding import staging
from hf_dwm.utils.filesystem import PRIVATE_SIGNATURE
from tests.support.data import (
    encode_test_image,
    get_image_files,
    make_synthetic_dataset,
    read_directory_tree,
    write_image_directory,
)
from tests.support.launch import launch_two_processes
from tests.support.layouts import write_files
from tests.support.marking import find_edited_rows


def write_parquet(data, root):
    (root / "data").mkdir(parents=True)
    for index in range(4):
        data["train"].shard(4, index).to_parquet(
            root / "data" / f"train-{index:05}-of-00004.parquet"
        )
    data["test"].to_parquet(root / "data" / "test-00000-of-00001.parquet")


def write_directories(data, root):
    for name, split in data.items():
        write_image_directory(split, root / name)


def write_metadata_files(data, root):
    write_directories(data, root)
    for name in data:
        lines = [
            f"{path.parent.name}/{path.name},{path.parent.name}"
            for path in (root / name).rglob("*.png")
        ]
        (root / name / "metadata.csv").write_text("\n".join(["file_name,label", *lines]))


def write_tar_shards(data, root):
    root.mkdir()
    for name, split in data.items():
        with tarfile.open(root / f"{name}-000.tar", "w") as archive:
            for row, (file, label) in enumerate(
                zip(get_image_files(split), split["label"], strict=True)
            ):
                for suffix, content in (("png", file), ("cls", str(label).encode())):
                    member = tarfile.TarInfo(f"{row:04}.{suffix}")
                    member.size, member.mtime = len(content), 1000 + row
                    archive.addfile(member, io.BytesIO(content))


def write_arrow_shards(data, root):
    data.save_to_disk(root, num_shards={"train": 2, "test": 1})


def load_files(root):
    loaded = (
        datasets.load_from_disk(root)
        if (root / "dataset_dict.json").exists()
        else datasets.load_dataset(str(root))
    )
    column = "png" if "png" in loaded["train"].features else "image"
    return {
        name: sorted(
            cell["bytes"] or Path(cell["path"]).read_bytes()
            for cell in split.data[column].to_pylist()
        )
        for name, split in loaded.items()
    }


def read_row_list(result):
    with result.changed_rows.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    "write",
    [write_parquet, write_directories, write_metadata_files, write_tar_shards, write_arrow_shards],
)
def test_output_has_the_layout_of_the_input_and_the_rows_of_watermark(
    data, get_key, tmp_path, write
):
    key, source, out = get_key("filter+holdout"), tmp_path / "source", tmp_path / "out"
    write(data, source)
    (source / "LICENSE").write_text("terms")
    before = read_directory_tree(source)
    result = hf_dwm.mark(source, key, out)
    after, expected = read_directory_tree(out), hf_dwm.watermark(data, key)

    assert (result.rows, result.withheld_rows, result.evidence) == (320, 24, 1)
    assert result.carriers + 24 == len(find_edited_rows(data["train"], expected["train"]))
    assert read_directory_tree(source) == before and after.keys() <= before.keys()
    assert load_files(out) == {
        name: sorted(get_image_files(rows)) for name, rows in expected.items()
    }
    assert all(
        (out / name).stat().st_mtime_ns == (source / name).stat().st_mtime_ns for name in after
    )
    actions = [row["action"] for row in read_row_list(result)]
    assert (actions.count("changed"), actions.count("withheld")) == (result.carriers, 24)
    assert {path.name for path in tmp_path.iterdir()} == {"keys", "source", "out", "out.private"}


def test_key_remembers_its_label_column(data, tmp_path):
    rows = data["train"].take(64).rename_column("label", "fine_label")
    rows.add_column("coarse_label", [0, 1] * 32).to_parquet(tmp_path / "source" / "train.parquet")
    hf_dwm.create_dataset_key(tmp_path / "source", label_column="fine_label").save(tmp_path / "k")
    result = hf_dwm.mark(tmp_path / "source", hf_dwm.Key.load(tmp_path / "k"), tmp_path / "out")
    assert {row["label"] for row in read_row_list(result)} == {"ash", "birch", "cedar", "elm"}


def test_result_measures_the_written_files(data, trigger_key, tmp_path):
    write_parquet(data, tmp_path / "source")
    result = hf_dwm.mark(tmp_path / "source", trigger_key, tmp_path / "out")
    assert (result.carriers, result.withheld_rows, result.missing_rows) == (24, 0, 0)
    assert 0 < result.largest_change <= 16 and result.strength > 0.95 and 24 < result.psnr < 40
    assert "possible only before marking" in result.format_lines()[-1]
    trigger_key.commit("beacon round 7", "acme")
    result = hf_dwm.mark(
        tmp_path / "source", trigger_key, tmp_path / "acme", recipient="acme", nonce="n"
    )
    assert "possible only before marking" not in result.format_lines()[-1]


def test_result_is_meaningful_when_no_pixel_changes(data, get_key, tmp_path):
    write_metadata_files(data, tmp_path / "source")
    result = hf_dwm.mark(tmp_path / "source", get_key("holdout"), tmp_path / "out")
    assert (result.carriers, result.psnr, result.largest_change, result.strength) == (0, 100, 0, 1)
    assert result.contact_sheet.exists() and "withheld 24 of 320" in result.format_lines()[0]
    metadata = (tmp_path / "out" / "train" / "metadata.csv").read_text()
    assert not any(Path(row["name"]).name in metadata for row in read_row_list(result))


def test_private_list_names_rows_as_text(data, trigger_key, tmp_path):
    source = write_image_directory(data["train"], tmp_path / "source", ["=A1", "+b", "-c", "@d"])
    changed = read_row_list(first := hf_dwm.mark(source, trigger_key, tmp_path / "first"))
    assert all(row["name"][0] == row["label"][0] == "'" for row in changed)
    for path in (first.changed_rows, first.contact_sheet):
        assert PRIVATE_SIGNATURE.encode() in path.read_bytes()[:256]
        assert path.stat().st_mode & 0o777 == 0o600
    removed, excluded = (row["name"][1:] for row in changed[:2])
    (source / removed).unlink()
    result = hf_dwm.mark(source, trigger_key, tmp_path / "second", exclude=[excluded])
    assert (result.missing_rows, result.skipped_rows) == (1, {"excluded": 1})
    assert result.evidence == 22 / 24
    assert (tmp_path / "second" / excluded).read_bytes() == (source / excluded).read_bytes()
    reasons = {row["action"]: row["reason"] for row in read_row_list(result)}
    assert reasons["skipped"] == "excluded" and changed[0]["original_xxh128"] in reasons["missing"]


def test_hidden_files_and_checksum_lists_are_left_out_and_reported(
    data, trigger_key, tmp_path, caplog
):
    source = write_image_directory(data["train"], tmp_path / "source")
    files = read_directory_tree(source)
    sums = "".join(f"{hashlib.sha256(item).hexdigest()}  {name}\n" for name, item in files.items())
    write_files(source, {".env": "TOKEN=1", ".originals/0.png": None, "SHA256SUMS": sums})
    result = hf_dwm.mark(source, trigger_key, tmp_path / "out")
    assert read_directory_tree(tmp_path / "out").keys() == files.keys()
    for name in (".env", ".originals", "SHA256SUMS"):
        assert name in caplog.text and name in str(result.skipped_files)


def test_original_of_a_marked_image_is_never_released(data, trigger_key, tmp_path):
    write_directories(data, source := tmp_path / "source")
    first, second, *_ = read_row_list(hf_dwm.mark(source, trigger_key, tmp_path / "first"))
    originals = [(source / row["name"]).read_bytes() for row in (first, second)]
    write_files(source, {"test/ash/copy.png": originals[0], "train/ash/copy.png": originals[1]})
    result = hf_dwm.mark(source, trigger_key, tmp_path / "out")
    files = read_directory_tree(tmp_path / "out")
    assert files[first["name"]] == originals[0] and sum(result.skipped_rows.values()) == 1
    assert files[second["name"]] == files["train/ash/copy.png"] != originals[1]


def test_bad_files_are_copied_and_do_not_end_the_run(data, key, tmp_path):
    source = write_image_directory(data["train"], tmp_path / "source")
    image = data["train"][0]["image"]
    frames = {"save_all": True, "append_images": [image.rotate(90)]}
    files = {}
    for index in range(12):  # Enough that the keyed hash selects some of each kind.
        variant = Image.effect_noise((16, 16), 40 + index).convert("RGB")
        files |= {
            f"ash/truncated{index}.png": encode_test_image(variant)[:100],
            f"ash/animated{index}.gif": encode_test_image(variant, "GIF", **frames),
            f"ash/pixel{index}.png": encode_test_image(Image.new("L", (1, 1), index)),
        }
    lines = {
        f"ash/line{index}.png": encode_test_image(Image.effect_noise((400, 1 + index % 2), 40))
        for index in range(12)
    }
    write_files(source, files | lines | {"ash/empty.png": b"", os.fsdecode(b"ash/\xff.png"): None})
    (source / "ash" / "link.png").symlink_to("absent.png")
    result = hf_dwm.mark(source, key, tmp_path / "out")
    assert files.items() <= read_directory_tree(tmp_path / "out").items()
    assert result.skipped_rows["corrupt"] and "link.png" in str(result.skipped_files)


def test_command_takes_several_exclusions(data, key, tmp_path):
    source, out = write_image_directory(data["train"], tmp_path / "source"), tmp_path / "out"
    arguments = ["mark", source, "--key", key.path, "--out", out]
    result = CliRunner().invoke(
        app, [*map(str, arguments), "--exclude", "ash", "--exclude", "*1.png"]
    )
    assert result.exit_code == 0 and "of the evidence" in result.output
    changed = dict(read_directory_tree(out).items() - read_directory_tree(source).items())
    assert changed and not any(
        name.startswith("ash/") or name.endswith("1.png") for name in changed
    )


def test_second_run_with_the_same_output_is_rejected(data, trigger_key, tmp_path, monkeypatch):
    write_parquet(data, source := tmp_path / "source")
    finish_output = ParquetLayout.finish_output

    def finish_after_second_run(*arguments):
        with pytest.raises(InputError, match="Another run is writing"):
            hf_dwm.mark(source, trigger_key, tmp_path / "out", recipient="second")
        finish_output(*arguments)

    monkeypatch.setattr(ParquetLayout, "finish_output", finish_after_second_run)
    hf_dwm.mark(source, trigger_key, tmp_path / "out", recipient="first")
    assert [copy.recipient for copy in trigger_key.copies] == ["first"]
    assert hf_dwm.trace(tmp_path / "out", trigger_key).recipient == "first"


def test_existing_output_directory_is_filled_and_not_replaced(
    data, trigger_key, tmp_path, monkeypatch
):
    """A mount point can't be renamed or replaced."""
    write_parquet(data, source := tmp_path / "source")
    (source / "LICENSE").write_text("terms")
    (out := tmp_path / "out" / "lost+found").mkdir(parents=True)
    out, inode = out.parent, out.parent.stat().st_ino

    def move_one_entry(directory, target):
        (directory / "data").rename(target / "data")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(staging, "_move_entries", move_one_entry)
        hf_dwm.mark(source, trigger_key, out)
    with pytest.raises(InputError, match="already exists"):
        hf_dwm.mark(source, trigger_key, out, recipient="other")
    assert hf_dwm.mark(source, trigger_key, out).carriers == 24
    assert out.stat().st_ino == inode
    assert {path.name for path in out.iterdir()} == {"LICENSE", "data", "lost+found"}


def test_marking_with_workers_needs_neither_a_main_guard_nor_torch(data, key, tmp_path):
    data["train"].to_parquet(tmp_path / "source" / "train.parquet")
    (tmp_path / "script.py").write_text(
        "import sys, hf_dwm\n"
        "from hf_dwm.embedding import prefetch\n"
        "prefetch.MIN_MEASURED_SECONDS = prefetch.MIN_REMAINING_SECONDS = 0\n"
        "prefetch.MIN_SECONDS_PER_ROW = 0\n"
        "prefetch.count_workers = lambda: 2\n"
        "hf_dwm.mark(sys.argv[1], hf_dwm.Key.load(sys.argv[2]), sys.argv[3])\n"
        "print('torch' in sys.modules, 'joblib' in sys.modules)\n"
    )
    paths = [tmp_path / "script.py", tmp_path / "source", key.path, tmp_path / "workers"]
    environment = os.environ | {"PYTHONPATH": str(Path(hf_dwm.__file__).parent.parent)}
    assert subprocess.check_output([sys.executable, *paths], env=environment) == b"False True\n"
    hf_dwm.mark(tmp_path / "source", key, tmp_path / "inline")
    assert read_directory_tree(tmp_path / "workers") == read_directory_tree(tmp_path / "inline")


def test_tar_members_keep_their_order_and_times(data, trigger_key, tmp_path):
    write_tar_shards(data, tmp_path / "source")
    hf_dwm.mark(tmp_path / "source", trigger_key, tmp_path / "out")
    headers = []
    for name in ("source", "out"):
        with tarfile.open(tmp_path / name / "train-000.tar") as archive:
            headers.append([(member.name, member.mtime, member.mode) for member in archive])
    assert headers[0] == headers[1]


def test_tar_that_is_truncated_between_members_is_rejected(data, trigger_key, tmp_path):
    write_tar_shards(data, tmp_path / "source")
    os.truncate(tmp_path / "source" / "train-000.tar", 5 * 512 * 100)
    with pytest.raises(InputError, match=r"train-000\.tar"):
        hf_dwm.mark(tmp_path / "source", trigger_key, tmp_path / "out")


def test_histories_and_caches_are_not_copied_and_the_fingerprint_changes(
    data, trigger_key, tmp_path
):
    source = tmp_path / "source"
    write_arrow_shards(data, source)
    (source / ".git").mkdir()
    (source / ".git" / "object").write_bytes(b"unmarked")
    datasets.load_from_disk(source)["train"].map(lambda row: {"extra": 1})
    hf_dwm.mark(source, trigger_key, tmp_path / "out")
    assert not [
        name for name in read_directory_tree(tmp_path / "out") if ".git" in name or "cache-" in name
    ]
    assert (
        len(
            {
                datasets.load_from_disk(tmp_path / name)["train"]._fingerprint
                for name in ("source", "out")
            }
        )
        == 2
    )


def test_hub_dataset_is_marked_at_the_given_revision(data, trigger_key, tmp_path, hub):
    write_parquet(data, tmp_path / "source")
    repo = hub.create_repo("dataset", "me/trees", False, read_directory_tree(tmp_path / "source"))
    revision = repo.head
    make_synthetic_dataset(40, seed=9).to_parquet(tmp_path / "later.parquet")
    repo.create_commit(
        {"data/train-00000-of-00001.parquet": (tmp_path / "later.parquet").read_bytes()}
    )
    hf_dwm.mark("me/trees", trigger_key, tmp_path / "out", revision=revision, config="default")
    assert load_files(tmp_path / "out")["train"] == sorted(
        get_image_files(hf_dwm.watermark(data["train"], trigger_key))
    )


def test_unsafe_paths_and_private_files_are_rejected(data, trigger_key, tmp_path):
    source = tmp_path / "source"
    write_parquet(data, source)
    (tmp_path / "link").symlink_to(source)
    for out in (source, source / "inner", tmp_path / "link" / "inner"):
        with pytest.raises(InputError, match="overlaps the input"):
            hf_dwm.mark(source, trigger_key, out)
    with pytest.raises(InputError, match="key is inside the output"):
        hf_dwm.mark(source, trigger_key, trigger_key.path.parent)
    write_image_directory(data["test"], tmp_path / "occupied")
    with pytest.raises(InputError, match="already exists"):
        hf_dwm.mark(source, trigger_key, tmp_path / "occupied")
    (source / "original.zip").touch()
    with pytest.raises(InputError, match=r"original\.zip may hold unmarked"):
        hf_dwm.mark(source, trigger_key, tmp_path / "out")
    (source / "original.zip").unlink()
    (source / "notes.gz").write_bytes(gzip.compress(trigger_key.path.read_bytes()))
    with pytest.raises(InputError, match=r"notes\.gz.* key"):
        hf_dwm.mark(source, trigger_key, tmp_path / "out")


def test_wrong_input_leaves_no_output_and_no_record(trigger_key, tmp_path):
    write_image_directory(make_synthetic_dataset(40, seed=9), tmp_path / "other")
    with pytest.raises(InputError, match="made for other data"):
        hf_dwm.mark(tmp_path / "other", trigger_key, tmp_path / "out")
    assert {path.name for path in tmp_path.iterdir()} == {"other", trigger_key.path.parent.name}
    assert not trigger_key.copies


@pytest.mark.parametrize(("recipient", "repeated_count"), [("acme", 3), ("someone else", 5)])
def test_full_disk_leaves_no_output_and_only_the_same_job_resumes(
    data, trigger_key, tmp_path, monkeypatch, recipient, repeated_count
):
    source, out = tmp_path / "source", tmp_path / "out"
    write_parquet(data, source)
    original_rewrite, calls = ParquetLayout.rewrite_file, []

    def rewrite_or_fail(self, file, target, edit_row):
        calls.append(file)
        if len(calls) == 3:
            target.write_bytes(b"half a shard")
            raise OSError(errno.ENOSPC, "No space left on device")
        original_rewrite(self, file, target, edit_row)

    monkeypatch.setattr(ParquetLayout, "rewrite_file", rewrite_or_fail)
    with pytest.raises(OSError, match="No space"):
        hf_dwm.mark(source, trigger_key, out, recipient="acme")
    assert not out.exists() and not trigger_key.copies
    assert hf_dwm.mark(source, trigger_key, out, recipient=recipient).carriers == 24
    assert len(calls) == 3 + repeated_count
    hf_dwm.mark(source, trigger_key, tmp_path / "uninterrupted", recipient=recipient)
    assert read_directory_tree(out) == read_directory_tree(tmp_path / "uninterrupted")


def test_two_processes_divide_the_shards(data, trigger_key, tmp_path):
    write_parquet(data, tmp_path / "source")
    launch_two_processes(
        "-m",
        "hf_dwm",
        "mark",
        tmp_path / "source",
        "--key",
        trigger_key.path,
        "--out",
        tmp_path / "two",
    )
    hf_dwm.mark(tmp_path / "source", trigger_key, tmp_path / "one")
    assert read_directory_tree(tmp_path / "two") == read_directory_tree(tmp_path / "one")


def test_single_process_finishes_whatever_rank_it_inherited(
    data, trigger_key, tmp_path, monkeypatch
):
    write_parquet(data, tmp_path / "in")
    monkeypatch.setenv("RANK", "3")
    hf_dwm.mark(tmp_path / "in", trigger_key, tmp_path / "out")
    assert (
        read_directory_tree(tmp_path / "out").keys() >= read_directory_tree(tmp_path / "in").keys()
    )
