"""Zip and tar archives of image directories, extracted once into the `datasets` cache."""

import os
import shutil
import stat
import tarfile
import zipfile
from collections.abc import Callable, Collection
from pathlib import Path

import datasets
from filelock import FileLock

from hf_dwm.data.layouts.index import ARCHIVE_SUFFIX, get_file_kind
from hf_dwm.data.rows import compute_digest
from hf_dwm.errors import InputError, reraise_as_input_error
from hf_dwm.utils.filesystem import atomic_output_directory

MAX_EXPANSION_RATIO = 200
MIN_SIZE_LIMIT = 1 << 30


def get_cache_path(identity: object) -> Path:
    """Returns the path in the `datasets` cache that belongs to `identity`."""
    name = compute_digest(repr(identity).encode()).hex()
    return Path(datasets.config.HF_DATASETS_CACHE) / "hf_dwm" / name


def get_cached_directory(identity: object, write_directory: Callable[[Path], None]) -> Path:
    """Returns the cache directory for `identity`, calling `write_directory` if it is missing."""
    directory = get_cache_path(identity)
    with FileLock(f"{directory}.lock"):
        if not directory.exists():
            with atomic_output_directory(directory) as staging_directory:
                staging_directory.chmod(0o700)
                write_directory(staging_directory)
    return directory


def extract_archives(root: Path, files: Collection[Path]) -> Path:
    """Returns a directory with `files`, in which each archive is replaced by its content.

    A sole archive is extracted where it is. Each of several gets a directory of its name.

    Raises:
        InputError: An archive is damaged, encrypted or too large, or has an unsafe member.
    """
    archives = [file for file in files if get_file_kind(file.name) in ("zip", "tar")]

    def write_directory(directory: Path) -> None:
        for file in archives:
            name = "" if len(archives) == 1 else ARCHIVE_SUFFIX.sub("", file.name)
            _extract_archive(root / file, directory / file.parent / name)
        for file in set(files).difference(archives):
            if (directory / file).exists():
                raise InputError(
                    f"{root / file} is also in an archive beside it. Extract the archive, and "
                    "give its directory."
                )
            (directory / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(root / file, directory / file)

    statuses = ((file, (root / file).stat()) for file in files)
    identity = [(str(file), status.st_size, status.st_mtime_ns) for file, status in statuses]
    return get_cached_directory((str(root.resolve()), identity), write_directory)


def _extract_archive(path: Path, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    remaining = min(
        max(MAX_EXPANSION_RATIO * path.stat().st_size, MIN_SIZE_LIMIT),
        shutil.disk_usage(directory).free,
    )

    def reserve_space(size: int) -> None:
        nonlocal remaining
        remaining -= size
        if remaining < 0:
            raise ValueError(
                f"its content exceeds the free disk space or {MAX_EXPANSION_RATIO} times its size"
            )

    with reraise_as_input_error(
        f"Can't extract {path}", "Extract it with another tool, and give its directory."
    ):
        if get_file_kind(path.name) == "zip":
            with zipfile.ZipFile(path) as archive:
                members = archive.infolist()
                reserve_space(sum(member.file_size for member in members))
                for member in members:
                    if stat.S_ISLNK(member.external_attr >> 16):
                        raise ValueError(f"{member.filename!r} is a symbolic link")
                    member.filename = member.filename.replace("\\", os.sep)
                    archive.extract(member, directory)
        else:
            with tarfile.open(path) as tar:
                for header in tar:
                    reserve_space(header.size)
                    tar.extract(header, directory, filter="data")
