"""Checks on local files: private files and copies of the unmarked data are never released."""

import bz2
import gzip
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from compression import zstd
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from hf_dwm.data.images import SUFFIXES
from hf_dwm.data.layouts.label_files import METADATA_NAMES
from hf_dwm.errors import InputError, reraise_as_input_error
from hf_dwm.utils.filesystem import PRIVATE_SIGNATURE

HEADER_BYTES = 512
MAX_ARCHIVE_DEPTH = 4
# Version 1 manifests have no signature, and are recognized by their format name.
PRIVATE_SIGNATURES = (PRIVATE_SIGNATURE.encode(), b'"hf_dwm receipt"')
DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
}
ARCHIVE_ERRORS = (
    EOFError,
    OSError,
    RuntimeError,  # An encrypted zip member, or an unknown zip compression method.
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    zstd.ZstdError,
)
COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".lz4")
CONTAINER_SUFFIXES = (
    *(".tar", ".tgz", ".tbz2", ".txz", ".zip", ".7z", ".rar"),
    *(".parquet", ".arrow", ".h5", ".hdf5", ".tfrecord", ".tfrecords", ".lance", ".mdb", ".rec"),
)


def check_side_files(root: Path, side_files: Iterable[Path]) -> None:
    """Check the files that marking would copy to the output unchanged.

    Args:
        root: The dataset's directory.
        side_files: The files that belong to no split, relative to `root`.

    Raises:
        InputError: A file is private, or is a container that may hold unmarked images.
    """
    for file in side_files:
        check_not_private(root / file)
        if is_image_container(file) and file.name not in METADATA_NAMES:
            raise InputError(
                f"{root / file} may hold unmarked images, and would be copied to the output. "
                "Move it out of the dataset directory."
            )


def check_not_private(path: Path) -> None:
    """Reject a key, evidence, journal or manifest by content, also if compressed or archived.

    Raises:
        InputError: The file is private, contains a private file, or cannot be read.
    """
    with (
        reraise_as_input_error(f"Can't inspect {path}", "Repair the file, or remove it."),
        path.open("rb") as stream,
    ):
        if _contains_private_file(stream, 0):
            raise InputError(
                f"{path} is a key or another private file, or contains one. Move it out of the "
                "directory."
            )


def is_image_container(file: Path) -> bool:
    """Return whether the suffix of `file` is that of an archive, a table or a compressed image."""
    suffix = file.suffix.lower()
    if suffix in COMPRESSION_SUFFIXES:
        suffix = Path(file.stem).suffix.lower()
        return suffix in SUFFIXES or suffix in CONTAINER_SUFFIXES
    return suffix in CONTAINER_SUFFIXES


def _contains_private_file(stream: IO[bytes], depth: int) -> bool:
    if depth > MAX_ARCHIVE_DEPTH:
        raise ValueError(f"archives are nested more than {MAX_ARCHIVE_DEPTH} levels deep")
    header = stream.read(HEADER_BYTES)
    if any(signature in header for signature in PRIVATE_SIGNATURES):
        return True
    # Any file can start with an archive's magic number, so a parse error ends only the search.
    with suppress(*ARCHIVE_ERRORS):
        return any(
            _contains_private_file(member, depth + 1) for member in _iterate_members(stream, header)
        )
    return False


def _iterate_members(stream: IO[bytes], header: bytes) -> Iterator[IO[bytes]]:
    """Yield the decompressed content of `stream` or its archive members; nothing otherwise."""
    if header.startswith(b"PK\3\4"):
        with zipfile.ZipFile(stream) as zip_archive:
            for info in zip_archive.infolist():
                with zip_archive.open(info) as member:
                    yield member
    elif header[257:262] == b"ustar":
        stream.seek(0)
        with tarfile.TarFile(fileobj=stream, stream=True) as tar_archive:
            for entry in tar_archive:
                if entry.isfile() and (content := tar_archive.extractfile(entry)):
                    yield content
    else:
        for magic_number, open_decompressed in DECOMPRESSORS.items():
            if header.startswith(magic_number):
                stream.seek(0)
                with open_decompressed(stream) as content:
                    yield content
