"""Manifests, repository checks and cards, on small outputs that need no key."""

import bz2
import gzip
import io
import json
import lzma
import os
import tarfile
import zipfile
from compression import zstd
from pathlib import Path

import hf_xet
import pytest
from huggingface_hub import DatasetCard, constants

import hf_dwm
from hf_dwm import InputError
from hf_dwm.hub import allow_list, manifest, repository, upload
from hf_dwm.hub.checks import check_not_private, check_side_files
from hf_dwm.hub.manifest import OutputManifest
from tests.support import hub as hub_server

COMMITMENT = "ab" * 32
FILES = {"train/ash/1.png": b"marked", "train/elm/[2].png": b"other", "classes.txt": b"ash elm"}
GENERATED_FILES = {".gitattributes", "README.md"}
PRIVATE_CONTENT = b'{"format": "hf_dwm_private"}'


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


def write_output(directory, files):
    write_files(directory, files)
    OutputManifest.write("dataset", COMMITMENT, directory, directory)
    return directory


def pack_zip(content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("first", bytes(range(256)) * 4)
        archive.writestr("second", content)
    return buffer.getvalue()


def pack_tar(content):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, body in (("first", b"text"), ("second", content)):
            header = tarfile.TarInfo(name)
            header.size = len(body)
            archive.addfile(header, io.BytesIO(body))
    return buffer.getvalue()


@pytest.fixture
def output_directory(tmp_path):
    return write_output(tmp_path / "marked", FILES)


def test_only_files_in_the_manifest_are_uploaded(hub, tmp_path, caplog):
    directory = write_output(tmp_path / "marked", FILES | {".env": b"a", ".originals/1.png": b"b"})
    write_files(directory, {"train/ash/original.png": b"c", ".gitignore": b"*.png"})
    hf_dwm.push_to_hub(directory, "me/trees", public=True)
    files = hub.repos["dataset", "me/trees"].files
    assert files.keys() == FILES.keys() | GENERATED_FILES
    assert FILES.items() <= files.items()
    assert "original.png" in caplog.text and ".env" in caplog.text


def test_version_1_manifest_is_accepted_without_its_unsafe_files(hub, tmp_path):
    directory = tmp_path / "marked"
    checksums = b"0" * 64 + b"  train/ash/1.png\n"
    unsafe = {".env": b"a", "SHA256SUMS": b"", "files.txt": checksums, "raw.tar.zst": b"b"}
    write_files(directory, FILES | unsafe)
    statuses = {name: (directory / name).stat() for name in FILES | unsafe}
    stored = {
        "format": "hf_dwm receipt",
        "version": 1,
        "kind": "dataset",
        "commitment": COMMITMENT,
        "files": {name: [item.st_size, item.st_mtime_ns] for name, item in statuses.items()},
    }
    write_files(tmp_path / "marked.private", {"receipt.json": json.dumps(stored).encode()})
    hf_dwm.push_to_hub(directory, "me/trees")
    files = hub.repos["dataset", "me/trees"].files
    assert files.keys() == FILES.keys() | GENERATED_FILES
    assert COMMITMENT.encode() in files["README.md"]
    os.utime(directory / "train/ash/1.png", (0, 0))
    with pytest.raises(InputError, match="missing or has changed"):
        hf_dwm.push_to_hub(directory, "me/trees")
    with pytest.raises(InputError, match="private file"):
        check_not_private(tmp_path / "marked.private" / "receipt.json")


def test_replaced_file_with_equal_size_and_time_is_rejected(output_directory, hub):
    path = output_directory / "train/ash/1.png"
    status = path.stat()
    path.write_bytes(b"source")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(InputError, match="missing or has changed"):
        hf_dwm.push_to_hub(output_directory, "me/trees")
    path.unlink()
    with pytest.raises(InputError, match="missing or has changed"):
        hf_dwm.push_to_hub(output_directory, "me/trees")
    assert not hub.received


@pytest.mark.parametrize(
    "pack",
    [
        *(module.compress for module in (gzip, bz2, lzma, zstd)),
        pack_zip,
        pack_tar,
        lambda content: zstd.compress(pack_tar(pack_zip(content))),
    ],
    ids=["gzip", "bz2", "xz", "zstd", "zip", "tar", "nested"],
)
def test_private_file_is_recognized_inside_archives(pack, tmp_path):
    write_files(tmp_path, {"private": pack(PRIVATE_CONTENT), "public": pack(b"text")})
    write_files(tmp_path, {"truncated": pack(b"text")[:12]})
    check_not_private(tmp_path / "public")
    check_not_private(tmp_path / "truncated")
    with pytest.raises(InputError, match="private file"):
        check_not_private(tmp_path / "private")


def test_archive_nesting_is_limited(tmp_path):
    content = b"text"
    for _ in range(5):
        content = gzip.compress(content)
    write_files(tmp_path, {"nested": content})
    with pytest.raises(InputError, match="nested more than 4"):
        check_not_private(tmp_path / "nested")


@pytest.mark.parametrize("name", ["a.zip", "a.tar.zst", "a.HDF5", "a.tfrecord", "1.png.gz"])
def test_side_file_that_may_hold_images_is_rejected(name, tmp_path):
    write_files(tmp_path, {name: b"a", "labels.csv.gz": b"b"})
    check_side_files(tmp_path, [Path("labels.csv.gz")])
    with pytest.raises(InputError, match="may hold unmarked images"):
        check_side_files(tmp_path, [Path(name)])


def test_public_repository_requires_the_public_option(output_directory, hub):
    repo = hub.create_repo("dataset", "me/trees", False)
    with pytest.raises(InputError, match="is public"):
        hf_dwm.push_to_hub(output_directory, "me/trees")
    assert len(repo.history) == 1


@pytest.mark.parametrize("repo_id", ["me/trees", "trees"])
@pytest.mark.parametrize(
    "name", ["train/ash/1.png", "1.png", "a.tar.zst", "a.gz", "a.hdf5", "a.lance/b", "README.zip"]
)
def test_deleted_data_in_the_history_is_rejected(output_directory, hub, repo_id, name):
    repo = hub.create_repo("dataset", "me/trees", True, {name: b"source"})
    repo.create_commit({"README.md": b"# Trees"})
    with pytest.raises(InputError, match="history of me/trees holds other data"):
        hf_dwm.push_to_hub(output_directory, repo_id)
    assert len(repo.history) == 2


@pytest.mark.parametrize("ref", ["convert/parquet", "pr/1", "tags/v1", "heads/draft"])
def test_data_on_another_ref_is_rejected(output_directory, hub, ref):
    hub.create_repo("dataset", "me/trees", True).create_commit(
        {"0000.parquet": b"source"}, ref=f"refs/{ref}"
    )
    with pytest.raises(InputError, match="holds other data"):
        hf_dwm.push_to_hub(output_directory, "me/trees")


def test_conversion_of_the_same_upload_does_not_prevent_a_rerun(output_directory, hub):
    hf_dwm.push_to_hub(output_directory, "me/trees")
    repo = hub.repos["dataset", "me/trees"]
    repo.create_commit({"0000.parquet": b"converted"}, ref="refs/convert/parquet")
    (output_directory / "README.md").write_text("# New text")
    hf_dwm.push_to_hub(output_directory, "me/trees")
    assert b"# New text" in repo.files["README.md"]


def test_another_copy_with_equal_file_sizes_is_rejected(output_directory, hub, tmp_path):
    hf_dwm.push_to_hub(output_directory, "me/trees")
    other = write_output(tmp_path / "other", FILES | {"train/ash/1.png": b"second"})
    with pytest.raises(InputError, match="holds other data"):
        hf_dwm.push_to_hub(other, "me/trees")


@pytest.mark.parametrize("backend", ["lfs", "xet"])
def test_large_files_are_compared_by_their_storage_hash(backend, tmp_path):
    write_files(tmp_path, {"same": b"marked", "other": b"source"})
    (entry,) = hub_server.iterate_entries({"train.parquet": b"marked"})
    if backend == "xet":
        entry |= {"lfs": None, "xetHash": hf_xet.hash_files([str(tmp_path / "same")])[0].hash}
    remote = repository.RepoFile(**entry | {"oid": "pointer"})
    assert repository.is_identical(remote, tmp_path / "same")
    assert not repository.is_identical(remote, tmp_path / "other")


def test_files_dropped_by_a_remote_gitignore_are_reported(output_directory, hub):
    hub.create_repo("dataset", "me/trees", True, {".gitignore": b"*.png"})
    with pytest.raises(InputError, match=r"lacks 2 of 4 files.*\.gitignore"):
        hf_dwm.push_to_hub(output_directory, "me/trees")


def test_large_upload_uses_several_commits_and_resumes(hub, tmp_path, monkeypatch):
    # The multi-commit path needs hf_xet, but sends small files to the Hub itself.
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    files = {f"train/{index % 4}/{index}.png": b"%d" % index for index in range(600)}
    directory = write_output(tmp_path / "marked", files)
    hub.max_commit_count = 2
    with pytest.raises(InputError, match=r"HTTP 403: 'Storage quota exceeded'.*resume"):
        hf_dwm.push_to_hub(directory, "me/trees")
    repo = hub.repos["dataset", "me/trees"]
    uploaded = repo.files.keys() & files.keys()
    assert 0 < len(uploaded) < len(files)
    hub.max_commit_count = None
    hub.received.clear()
    hf_dwm.push_to_hub(directory, "me/trees")
    assert files.items() <= repo.files.items()
    assert b"".join(hub.received).count(b'"key": "file"') == len(files) - len(uploaded)


def test_file_count_limits_are_checked_before_any_request(hub, tmp_path, monkeypatch, caplog):
    directory = write_output(tmp_path / "marked", {f"{index}.png": b"a" for index in range(3)})
    for module in (allow_list, manifest):
        monkeypatch.setattr(module, "MAX_DIRECTORY_ENTRIES", 2)
    manifest.warn_if_too_many_files([Path(name) for name in FILES])
    assert not caplog.text
    manifest.warn_if_too_many_files(list(directory.iterdir()))
    assert "3 files in one directory" in caplog.text
    with pytest.raises(InputError, match="allows 2 in one directory"):
        hf_dwm.push_to_hub(directory, "me/trees")
    for module in (manifest, upload):
        monkeypatch.setattr(module, "MAX_UPLOAD_FILES", 2)
    manifest.warn_if_too_many_files(list(directory.iterdir()))
    assert "uploads at most 2" in caplog.text
    write_output(directory, {})
    with pytest.raises(InputError, match="has over 2 files"):
        hf_dwm.push_to_hub(directory, "me/trees")
    (directory / "0.png").unlink()
    with pytest.raises(InputError, match="had over 2 files"):
        hf_dwm.push_to_hub(directory, "me/trees")
    assert not hub.received


def test_model_without_safetensors_is_rejected(hub, tmp_path):
    write_files(tmp_path / "model", {"config.json": b"{}", "pytorch_model.bin": b"pickle"})
    OutputManifest.write("model", COMMITMENT, tmp_path / "model", tmp_path / "model")
    with pytest.raises(InputError, match=r"no model\.safetensors"):
        hf_dwm.push_to_hub(tmp_path / "model", "me/model")


@pytest.mark.parametrize(
    "content",
    [
        b"---\nlicense: mit\ntags:\n- vision\n---\n# Trees\n",
        b"\n---\nlicense: mit\ntags: vision\n---\n# Trees\n",
        b"\xef\xbb\xbf---\r\nlicense: mit\r\ntags: [vision]\r\n---\r\n# Trees\r\n",
    ],
    ids=["plain", "blank line and scalar tag", "windows"],
)
@pytest.mark.parametrize("location", ["local", "remote"])
def test_card_keeps_its_content_and_gets_one_notice(output_directory, hub, content, location):
    repo = hub.create_repo(
        "dataset", "me/trees", True, {"README.md": content} if location == "remote" else {}
    )
    if location == "local":
        write_files(output_directory, {"README.md": content})
    for _ in range(2):
        hf_dwm.push_to_hub(output_directory, "me/trees")
    card = DatasetCard(repo.files["README.md"].decode())
    assert (card.data.license, card.data.tags) == ("mit", ["vision", "hf_dwm"])
    assert card.text.startswith("# Trees")
    assert card.text.count("is watermarked") == 1
    assert location == "remote" or (output_directory / "README.md").read_bytes() == content


def test_local_card_does_not_drop_the_repository_metadata(output_directory, hub):
    remote = b"---\nlicense: mit\nlanguage: en\nextra_gated_prompt: Research\n---\n# Old\n"
    repo = hub.create_repo("dataset", "me/trees", True, {"README.md": remote})
    write_files(output_directory, {"README.md": b"---\nlanguage: fr\n---\n# New\n"})
    hf_dwm.push_to_hub(output_directory, "me/trees", notice=False)
    card = DatasetCard(repo.files["README.md"].decode())
    expected = {"license": "mit", "language": "fr", "extra_gated_prompt": "Research"}
    assert (card.data.to_dict(), card.text, repo.gated) == (expected, "# New\n", False)
