"""The list of a dataset's files, kept on disk so that memory use does not grow with it."""

import os
import re
import sqlite3
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from hf_dwm.data.images import SUFFIXES
from hf_dwm.errors import InputError, reraise_as_input_error

FileKind = Literal["image", "parquet", "arrow", "tar", "zip", "other"]

MAX_DEPTH = 32
MAX_EXAMPLES = 5
ARCHIVE_SUFFIX = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz|zst))$", re.IGNORECASE)
HIDDEN_NAME = re.compile(r"\..*|__MACOSX|__pycache__|(eh)?thumbs\.db|desktop\.ini", re.IGNORECASE)
CACHE_NAME = re.compile(r"cache-.*\.arrow")


@dataclass
class SkippedFiles:
    """The files that are not read as part of a dataset.

    Attributes:
        counts: The number of files for each reason. A skipped directory counts once.
        examples: The first names for each reason.
    """

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[str]] = field(default_factory=dict)

    def add_file(self, name: str, reason: str) -> None:
        """Records that the file `name` is skipped for `reason`."""
        self.counts[reason] += 1
        examples = self.examples.setdefault(reason, [])
        examples[:] = sorted([*examples, name])[:MAX_EXAMPLES]

    def format_lines(self) -> list[str]:
        """Returns one line for each reason, with control characters in names escaped."""
        return [
            f"Skipped {count:,} ({reason}): {', '.join(map(repr, self.examples[reason]))}"
            + (", ..." if count > MAX_EXAMPLES else "")
            for reason, count in self.counts.items()
        ]


def is_hidden(file: Path) -> bool:
    """Returns whether a component of `file` is hidden or belongs to the operating system."""
    return any(HIDDEN_NAME.fullmatch(part) for part in file.parts)


def get_file_kind(name: str) -> FileKind:
    """Returns the kind of file that the suffix of `name` indicates."""
    suffix = os.path.splitext(name)[1].lower()
    if suffix in SUFFIXES:
        return "image"
    kinds: dict[str, FileKind] = {".parquet": "parquet", ".arrow": "arrow", ".zip": "zip"}
    return kinds.get(suffix, "tar" if ARCHIVE_SUFFIX.search(name) else "other")


def scan_directory(root: Path, skipped: SkippedFiles, prefix: str = "") -> Iterator[str]:
    """Yields the relative paths of the visible, readable files, and records the others.

    Raises:
        InputError: A directory can't be listed, or is nested more than `MAX_DEPTH` deep.
    """
    if prefix.count("/") > MAX_DEPTH:
        raise InputError(f"{root} nests directories over {MAX_DEPTH} deep. Move the files up.")
    directory = root / prefix
    with reraise_as_input_error(f"Can't list {directory}", "Check its permissions."):
        entries = os.scandir(directory)
    with entries:
        for entry in entries:
            name = prefix + entry.name
            if HIDDEN_NAME.fullmatch(entry.name):
                skipped.add_file(name, "hidden, not copied")
            elif CACHE_NAME.fullmatch(entry.name):
                skipped.add_file(name, "cache of unmarked rows, not copied")
            elif not os.access(entry.path, os.R_OK):
                skipped.add_file(name, "broken link or no read permission, not copied")
            elif entry.is_file():
                yield name
            elif not entry.is_dir():
                skipped.add_file(name, "not a regular file, not copied")
            elif entry.is_symlink() and directory.resolve().is_relative_to(
                os.path.realpath(entry.path)
            ):
                skipped.add_file(name, "circular link, not copied")
            else:
                yield from scan_directory(root, skipped, f"{name}/")


def encode_path(name: str) -> bytes:
    """Returns the index key of a relative path. Keys sort component by component."""
    return os.fsencode(name).replace(b"/", b"\0")


def decode_path(key: bytes) -> str:
    """Inverts `encode_path`."""
    return os.fsdecode(key.replace(b"\0", b"/"))


def _reverse_path(stem: str) -> bytes:
    return os.fsencode("/".join(reversed(stem.split("/"))) + "/")


class FileIndex:
    """A temporary SQLite table of files, with the split and the label of each image.

    A pickled or forked copy reads the same table for as long as the original exists.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._directory = tempfile.TemporaryDirectory(prefix="hf_dwm-")
        self._path = Path(self._directory.name) / "files.sqlite"
        self._connections: dict[int, sqlite3.Connection] = {}
        self.run_query(
            "CREATE TABLE files (path BLOB PRIMARY KEY, reversed_stem BLOB, kind TEXT, "
            "split TEXT, label TEXT, listed_split TEXT) WITHOUT ROWID"
        )
        self._get_connection().executemany(
            "INSERT INTO files (path, reversed_stem, kind) VALUES (?, ?, ?)",
            (
                (encode_path(name), _reverse_path(os.path.splitext(name)[0]), get_file_kind(name))
                for name in names
            ),
        )
        self.run_query("CREATE INDEX stems ON files (reversed_stem)")
        self.commit()

    def __getstate__(self) -> dict[str, object]:
        return {"_path": self._path, "_connections": {}}

    def __del__(self) -> None:
        if connection := self._connections.get(os.getpid()):
            connection.close()

    def _get_connection(self) -> sqlite3.Connection:
        """SQLite connections must not be used across a fork."""
        if os.getpid() not in self._connections:
            connection = sqlite3.connect(self._path, check_same_thread=False)
            connection.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
            self._connections[os.getpid()] = connection
        return self._connections[os.getpid()]

    def run_query(self, statement: str, *parameters: object) -> sqlite3.Cursor:
        """Executes one SQL statement on the table `files`."""
        return self._get_connection().execute(statement, parameters)

    def commit(self) -> None:
        """Makes the updates visible to other processes."""
        self._get_connection().commit()

    def update_images(self, column: str, compute: Callable[[str, Any], str | None]) -> None:
        """Sets `column` of each image to `compute(name, listed_split)`."""
        self._get_connection().create_function(
            f"compute_{column}", 2, lambda key, listed: compute(decode_path(key), listed)
        )
        self.run_query(
            f"UPDATE files SET {column} = compute_{column}(path, listed_split) WHERE kind = 'image'"
        )
        self.commit()

    def select_files(self, kind: FileKind | None = None) -> FileSet:
        """Returns the files of one kind, or all files."""
        return FileSet(self, "kind = ?", (kind,)) if kind else FileSet(self, "1", ())

    def remove_file(self, file: Path) -> None:
        """Removes `file` from the index."""
        self.run_query("DELETE FROM files WHERE path = ?", encode_path(file.as_posix()))

    def find_images(self, stem: str) -> Iterator[str]:
        """Yields the images whose path, without its suffix, ends in the components of `stem`."""
        start = _reverse_path(stem)
        rows = self.run_query(
            "SELECT path FROM files WHERE reversed_stem >= ? AND reversed_stem < ? "
            "AND kind = 'image'",
            start,
            start[:-1] + b"0",  # The character after "/".
        )
        return (decode_path(key) for (key,) in rows)


@dataclass(frozen=True)
class FileSet(Collection[Path]):
    """The files of an index that meet an SQL condition, in sorted order."""

    index: FileIndex
    condition: str
    parameters: tuple[object, ...]

    def iterate_names(self) -> Iterator[str]:
        """Yields the relative paths as strings, which is faster than creating `Path` objects."""
        return (decode_path(key) for (key,) in self._select("path", "ORDER BY path"))

    def __iter__(self) -> Iterator[Path]:
        return map(Path, self.iterate_names())

    def __len__(self) -> int:
        return int(self._select("COUNT(*)").fetchone()[0])

    def __contains__(self, file: object) -> bool:
        if not isinstance(file, Path):
            return False
        return bool(self._select("1", "AND path = ?", encode_path(file.as_posix())).fetchone())

    def _select(self, columns: str, clause: str = "", *parameters: object) -> sqlite3.Cursor:
        return self.index.run_query(
            f"SELECT {columns} FROM files WHERE ({self.condition}) {clause}",
            *self.parameters,
            *parameters,
        )
