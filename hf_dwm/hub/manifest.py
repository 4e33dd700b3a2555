"""The private record, beside a finished output, of what it is and which files it has."""

import hashlib
import logging
from collections import Counter
from collections.abc import Collection
from itertools import islice
from pathlib import Path
from typing import Literal

import xxhash

from hf_dwm.data.checksums import is_checksum_list
from hf_dwm.data.layouts.cards import CARD_NAME, INFO_NAMES
from hf_dwm.data.layouts.index import SkippedFiles, get_file_kind, is_hidden, scan_directory
from hf_dwm.errors import InputError, reraise_as_input_error
from hf_dwm.hub.allow_list import (
    MAX_DIRECTORY_ENTRIES,
    MAX_UPLOAD_FILES,
    SHARDING_REMEDY,
    is_model_file,
)
from hf_dwm.hub.checks import is_image_container
from hf_dwm.schemes.base import ArtifactKind
from hf_dwm.serialization.records import Record
from hf_dwm.utils.filesystem import PRIVATE_SIGNATURE, get_private_directory, write_private_file

MANIFEST_FILE = "manifest.json"
VERSION_1_MANIFEST_FILE = "receipt.json"
VERSION_1_SHARD_SUFFIXES = (".arrow", ".parquet", ".tar", ".tar.gz", ".tgz")

logger = logging.getLogger(__name__)


class _Version1Manifest(Record):
    format: Literal["hf_dwm receipt"]
    version: Literal[1]
    kind: ArtifactKind
    commitment: str
    files: dict[str, tuple[int, int]]  # Size, and modification time in nanoseconds.

    def is_publishable(self, output_directory: Path, name: str) -> bool:
        """Version 1 outputs also list hidden files, checksum lists and unmarked archives."""
        path = output_directory / name
        if self.kind == "model":
            return is_model_file(name)
        if is_hidden(Path(name)):
            return False
        if is_image_container(path):
            return name.lower().endswith(VERSION_1_SHARD_SUFFIXES)
        is_side_file = get_file_kind(name) == "other" and path.name not in (CARD_NAME, *INFO_NAMES)
        return not (is_side_file and path.is_file() and is_checksum_list(path))


class OutputManifest(Record):
    """The allow-list of an upload.

    Attributes:
        kind: Whether the output is a dataset or a model.
        commitment: The commitment of the copy that was written.
        files: The content hash of each file, by relative POSIX path. Empty if the output has too
            many files to upload. A version 1 manifest has the size and modification time instead,
            which an unmarked original can share with its marked copy.
    """

    format: str = f"{PRIVATE_SIGNATURE} manifest"
    version: Literal[1, 2] = 2
    kind: ArtifactKind
    commitment: str
    files: dict[str, str | tuple[int, int]]

    @classmethod
    def write(
        cls, kind: ArtifactKind, commitment: str, content_directory: Path, output_directory: Path
    ) -> None:
        """Record a finished output in the private directory beside it.

        Args:
            kind: Whether the output is a dataset or a model.
            commitment: The commitment of the copy that was written.
            content_directory: Holds the final files: `output_directory`, or its staging directory.
            output_directory: The directory from which the files will be published.
        """
        visible_files = scan_directory(content_directory, SkippedFiles())
        publishable = filter(is_model_file, visible_files) if kind == "model" else visible_files
        names = sorted(islice(publishable, MAX_UPLOAD_FILES + 1))
        if len(names) > MAX_UPLOAD_FILES:
            names = []
        manifest = cls(
            kind=kind,
            commitment=commitment,
            files={_escape_name(name): _hash_file(content_directory / name) for name in names},
        )
        private_directory = get_private_directory(output_directory)
        private_directory.mkdir(0o700, exist_ok=True)
        write_private_file(private_directory / MANIFEST_FILE, manifest.model_dump_json().encode())

    @classmethod
    def find(cls, output_directory: Path) -> OutputManifest | None:
        """Return the manifest of `output_directory`, or None if it has none.

        Raises:
            InputError: The manifest is damaged, or has an unknown version.
        """
        private_directory = get_private_directory(output_directory)
        with reraise_as_input_error(
            f"Can't read the manifest in {private_directory}",
            "Remove it, and pass `key` (--key) so that the marks can be checked.",
        ):
            if (path := private_directory / MANIFEST_FILE).exists():
                return cls.model_validate_json(path.read_bytes())
            if (path := private_directory / VERSION_1_MANIFEST_FILE).exists():
                stored = _Version1Manifest.model_validate_json(path.read_bytes())
                files: dict[str, str | tuple[int, int]] = {
                    name: status
                    for name, status in stored.files.items()
                    if stored.is_publishable(output_directory, name)
                }
                return cls(version=1, kind=stored.kind, commitment=stored.commitment, files=files)
        return None

    def check_unchanged(self, output_directory: Path) -> None:
        """Raise `InputError` if a listed file, other than the card, is missing or has changed."""
        if not self.files:
            raise InputError(
                f"{output_directory} had over {MAX_UPLOAD_FILES:,} files when it was marked, the "
                f"limit for one Hub repository. {SHARDING_REMEDY}"
            )
        describe_file = _get_size_and_time if self.version == 1 else _hash_file
        for name, expected in self.files.items():
            path = output_directory / name
            if name != CARD_NAME and not (path.is_file() and describe_file(path) == expected):
                raise InputError(
                    f"{path} is missing or has changed since marking. Mark the input again, or "
                    "pass `key` (--key) so that the marks can be checked."
                )


def warn_if_too_many_files(files: Collection[Path]) -> None:
    """Log, before marking starts, that an output of `files` cannot be published."""
    if len(files) > MAX_UPLOAD_FILES:
        excess = f"{len(files):,} files, and `publish` uploads at most {MAX_UPLOAD_FILES:,}"
    else:
        count = max(Counter(file.parent for file in files).values(), default=0)
        if count <= MAX_DIRECTORY_ENTRIES:
            return
        excess = f"{count:,} files in one directory, and the Hub allows {MAX_DIRECTORY_ENTRIES:,}"
    logger.warning(
        "The output will have %s. To publish it, convert the dataset to Parquet or tar shards "
        "before marking.",
        excess,
    )


def _escape_name(name: str) -> str:
    """Make a file name that is not valid UTF-8 storable. Such a file cannot be uploaded."""
    return name.encode(errors="backslashreplace").decode()


def _hash_file(path: Path) -> str:
    with path.open("rb", buffering=0) as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


def _get_size_and_time(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
