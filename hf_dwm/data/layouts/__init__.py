"""Datasets as files on disk, and the choice of the layout that reads them."""

import os
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

from hf_dwm.data.checksums import is_checksum_list
from hf_dwm.data.images import UNSUPPORTED_SUFFIXES
from hf_dwm.data.layouts.archives import extract_archives
from hf_dwm.data.layouts.arrow import ArrowLayout
from hf_dwm.data.layouts.base import Layout
from hf_dwm.data.layouts.cards import CARD_NAME, INFO_NAMES
from hf_dwm.data.layouts.directory import DirectoryLayout
from hf_dwm.data.layouts.hierarchy import MAX_ILLUSTRATIONS
from hf_dwm.data.layouts.index import FileIndex, SkippedFiles, scan_directory
from hf_dwm.data.layouts.parquet import ParquetLayout
from hf_dwm.data.layouts.shards import is_sidecar_table
from hf_dwm.data.layouts.webdataset import WebDatasetLayout, is_webdataset
from hf_dwm.data.selection import DatasetSelection
from hf_dwm.errors import InputError

TAR_INDEX_SUFFIXES = (".idx", ".index")


def open_layout(path: Path, selection: DatasetSelection) -> Layout:
    """Opens the dataset at `path`.

    Args:
        path: A directory, an archive, one shard, or a pattern of shards in one directory.
        selection: The user's options.

    Raises:
        InputError: `path` holds no dataset in a supported layout.
    """
    skipped = SkippedFiles()
    if path.is_dir():
        root, index = path, FileIndex(scan_directory(path, skipped))
    else:
        root, index = path.parent, FileIndex(_match_files(path))
    _skip_side_files(root, index, skipped)
    layout = _select_layout(root, index, skipped, selection)
    if layout is None and (index.select_files("zip") or index.select_files("tar")):
        root = extract_archives(root, index.select_files())
        index = FileIndex(scan_directory(root, skipped))
        _skip_side_files(root, index, skipped)
        layout = _select_layout(root, index, skipped, selection, allow_archives=False)
    if layout is None:
        raise InputError(
            " ".join(
                [
                    f"{path} holds no images in a supported format, and no Parquet, WebDataset or "
                    "Arrow shards of images. Give the dataset's directory, and extract any "
                    "nested, 7z or RAR archive first.",
                    *skipped.format_lines(),
                ]
            )
        )
    if selection.config not in (None, "default", layout.config):
        raise InputError(
            f"The {layout.format_name} in {path} can't be selected with config="
            f"{selection.config!r}. Give the directory of the config."
        )
    return layout


def _match_files(pattern: Path) -> Iterable[str]:
    if pattern.is_file():
        return [pattern.name]
    return (
        entry.name
        for entry in os.scandir(pattern.parent)
        if fnmatch(entry.name, pattern.name) and not entry.name.startswith(".") and entry.is_file()
    )


def _skip_side_files(root: Path, index: FileIndex, skipped: SkippedFiles) -> None:
    """A checksum list or a tar index would differ from the output at exactly the changed rows."""
    has_tar_files = bool(index.select_files("tar"))
    for file in index.select_files("other"):
        if reason := UNSUPPORTED_SUFFIXES.get(file.suffix.lower()):
            skipped.add_file(file.as_posix(), f"{reason}, copied unchanged")
        elif has_tar_files and file.suffix.lower() in TAR_INDEX_SUFFIXES:
            index.remove_file(file)
            skipped.add_file(file.as_posix(), "index of byte offsets, not copied")
        elif file.name not in (CARD_NAME, *INFO_NAMES) and is_checksum_list(root / file):
            index.remove_file(file)
            skipped.add_file(file.as_posix(), "checksum list, not copied")
    index.commit()


def _select_layout(
    root: Path,
    index: FileIndex,
    skipped: SkippedFiles,
    selection: DatasetSelection,
    allow_archives: bool = True,
) -> Layout | None:
    """Shards may come with a few illustrations, and images with the archive that held them."""
    arguments = (root, index, skipped, selection)
    images = index.select_files("image")
    if len(images) >= MAX_ILLUSTRATIONS and not any(
        len(index.select_files(kind)) >= MAX_ILLUSTRATIONS for kind in ("arrow", "parquet", "tar")
    ):
        return DirectoryLayout(*arguments)
    if shards := list(index.select_files("arrow")):
        return ArrowLayout(*arguments, shards)
    if shards := [
        file for file in index.select_files("parquet") if not is_sidecar_table(root / file)
    ]:
        return ParquetLayout(*arguments, shards)
    shards = list(index.select_files("tar"))
    if any(is_webdataset(root / shard, selection.names) for shard in shards):
        return WebDatasetLayout(*arguments, shards)
    has_archives = allow_archives and (shards or index.select_files("zip"))
    # Beside archives, images at the top level are illustrations.
    if any(not has_archives or len(image.parts) > 1 for image in images):
        return DirectoryLayout(*arguments)
    return None
