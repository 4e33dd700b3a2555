"""Checksums and sizes of image files, which would identify the changed rows if left as they are."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

from hf_dwm.data.splits import extract_words

ALGORITHMS = ("md5", "sha1", "sha256", "sha512")
CHECKSUM_WORDS = frozenset(("md", "sha", "hash", "checksum", "digest", "size", "filesize", "bytes"))
LIST_NAME = re.compile(
    r"(.*[._-])?((md5|sha\d*|b2|b3|blake\w+|xxh\d*|crc\d*|check)[_-]?sums?|md5|sha\d+|hashes)"
    r"(\.(txt|json|csv|tsv|asc|sig|gpg))?|.*\.(sfv|par2|torrent|dvc)",
    re.IGNORECASE,
)
LIST_LINE = re.compile(
    rb"^(\\?[0-9a-f]{32,128}[ \t]+\*?.*\.[a-z]\w+"  # The output of `sha256sum`.
    rb"|[\w-]+ ?\(.+\) ?= ?[0-9a-f]{32,128}"  # The output of `sha256sum --tag`.
    rb"|\S.*\.[a-z]\w+:?[ \t]+[0-9a-f]{32,128})\r?$",
    re.IGNORECASE | re.MULTILINE,
)
DIGEST = re.compile(rb"\b[0-9a-f]{32,128}\b(?!\.\w)", re.IGNORECASE)
DATA_FILE_NAME = re.compile(
    rb"\.(jpe?g|png|webp|tiff?|bmp|avif|tar|parquet|arrow)\b", re.IGNORECASE
)
JSON_ENTRY = re.compile(rb'("([\w -]+)"\s*:\s*"?)([0-9a-fA-F]+)\b')
MANIFEST_SUFFIXES = (".json", ".yaml", ".yml", ".xml", ".toml")
MIN_MANIFEST_DIGESTS = 3
HEADER_BYTES = 8192


def is_checksum_list(path: Path) -> bool:
    """Returns whether the name or the first bytes of a file are those of a checksum list."""
    if LIST_NAME.fullmatch(path.name):
        return True
    with path.open("rb") as file:
        header = file.read(HEADER_BYTES)
    if path.suffix.lower() in MANIFEST_SUFFIXES:
        counts = (len(pattern.findall(header)) for pattern in (DIGEST, DATA_FILE_NAME))
        return min(counts) >= MIN_MANIFEST_DIGESTS
    line_count = sum(bool(line.strip()) for line in header.splitlines())
    return 2 * len(LIST_LINE.findall(header)) >= max(line_count, 1)


def is_checksum_column(name: str) -> bool:
    """Returns whether a column's name suggests the digest or the size of a file."""
    return not CHECKSUM_WORDS.isdisjoint(extract_words(name))


def map_checksums(original: bytes, changed: bytes) -> dict[str, str]:
    """Maps the size and each common digest of `original`, as text, to that of `changed`."""
    mapping = {str(len(original)): str(len(changed))}
    for algorithm in ALGORITHMS:
        old, new = (hashlib.new(algorithm, data).hexdigest() for data in (original, changed))
        mapping |= {old: new, old.upper(): new.upper()}
    return mapping


def update_cell(value: object, checksums: Mapping[str, str]) -> object:
    """Returns the value that replaces `value` according to a result of `map_checksums`."""
    if isinstance(value, int | str) and str(value) in checksums:
        return type(value)(checksums[str(value)])
    return value


def update_record(text: bytes, cells: Mapping[str, object], checksums: Mapping[str, str]) -> bytes:
    """Updates the checksum columns in `text`, a CSV or JSON record that was parsed to `cells`."""
    for column, value in cells.items():
        if is_checksum_column(column) and str(value) in checksums:
            pattern = rb"(?<![\w./-])%b(?![\w./-])" % str(value).encode()
            text = re.sub(pattern, checksums[str(value)].encode(), text)
    return text


def update_json(text: bytes, checksums: Mapping[str, str]) -> bytes:
    """Updates the checksum entries, at any depth, in the JSON document that describes an image."""

    def update_entry(match: re.Match[bytes]) -> bytes:
        key, value = (group.decode(errors="replace") for group in (match[2], match[3]))
        return (
            match[1] + (checksums.get(value, value) if is_checksum_column(key) else value).encode()
        )

    return JSON_ENTRY.sub(update_entry, text)
