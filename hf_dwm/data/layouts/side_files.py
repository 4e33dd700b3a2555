"""Removing the references to dropped rows from the files that accompany a dataset."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from hf_dwm.data.layouts.label_files import Record

IsDropped = Callable[[str], bool]

TOKEN = re.compile(r"[^\s,;|\"'<>()\[\]{}=:`*]+")
FIELD = re.compile(r"[^\t\r\n,;|\"<>\[\]{}]+")  # A name with spaces, between delimiters.
MAX_LINE_CHARACTERS = 1 << 20
MAX_NAME_CHARACTERS = 4096
MIN_DISTINCTIVE_STEM = 6
LINE_SUFFIXES = (".txt", ".lst", ".list", ".csv", ".tsv", ".jsonl", ".ndjson", ".md", ".log")


def normalize_reference(value: object) -> str:
    """Returns a file name from a label file with forward slashes and no leading `./`."""
    return re.sub(r"^(\./)+", "", str(value).strip().replace("\\", "/"))


def mentions_dropped_row(text: str, is_dropped: IsDropped) -> bool:
    """Returns whether free text names a dropped row.

    A short or all-letter word is not taken for a file stem, since it may be a class or a count.
    """
    tokens = {token.strip(" .") for pattern in (TOKEN, FIELD) for token in pattern.findall(text)}
    return any(
        is_dropped(normalize_reference(token.replace("\\/", "/").replace("\\\\", "/")))
        for token in tokens
        if re.search(r"[/\\]|\.[A-Za-z]", token)
        or (len(token) >= MIN_DISTINCTIVE_STEM and re.search(r"\d", token))
    )


def file_mentions_dropped_row(path: Path, is_dropped: IsDropped) -> bool:
    """Returns whether the text in any file, binary files included, names a dropped row."""
    with path.open(encoding="utf-8", errors="replace") as file:
        overlap = ""
        while chunk := file.read(MAX_LINE_CHARACTERS):
            text = re.sub(r"[\x00-\x08\ufffd]+", "\n", overlap + chunk)
            if mentions_dropped_row(text, is_dropped):
                return True
            overlap = chunk[-MAX_NAME_CHARACTERS:]
    return False


def remove_lines(source: Path, target: Path, is_dropped: IsDropped) -> None:
    """Copies a text file without the lines that name a dropped row."""
    with source.open("rb") as lines, target.open("wb") as output:
        output.writelines(
            line
            for line in lines
            if not mentions_dropped_row(line.decode("utf-8-sig", "replace"), is_dropped)
        )


def write_records(
    records: Iterable[Record], target: Path, edit: Callable[[Record], bytes | None]
) -> None:
    """Writes the result of `edit` for each record with cells; None drops the record."""
    with target.open("wb") as output:
        for record in records:
            output.write((edit(record) or b"") if record.cells else record.text.encode())


def write_parquet_records(
    source: Path, target: Path, edit: Callable[[dict[str, Any]], Mapping[str, Any] | None]
) -> None:
    """Writes the result of `edit` for each row; None drops the row. No edit gives a plain copy."""

    def iterate_batches() -> Iterator[tuple[list[Any], list[Any]]]:
        for batch in file.iter_batches(4096):
            rows = batch.to_pylist()
            yield rows, [edited for edited in map(edit, rows) if edited is not None]

    with pq.ParquetFile(source) as file:
        if all(rows == edited for rows, edited in iterate_batches()):
            return
        schema = remove_stale_metadata(file.schema_arrow)
        with pq.ParquetWriter(target, schema) as writer:
            for _, edited in iterate_batches():
                writer.write_table(pa.Table.from_pylist(edited, schema))


def remove_stale_metadata(schema: pa.Schema) -> pa.Schema:
    """Removes the row count that pandas stores, and all but the features that `datasets` stores."""
    metadata = dict(schema.metadata or {})
    if b"pandas" in metadata:
        pandas = json.loads(metadata[b"pandas"])
        # A stored index is a column name, and a range index is a dictionary with its bounds.
        pandas["index_columns"] = [
            index for index in pandas.get("index_columns", ()) if isinstance(index, str)
        ]
        metadata[b"pandas"] = json.dumps(pandas).encode()
    if b"huggingface" in metadata:
        info = json.loads(metadata[b"huggingface"]).get("info", {})
        retained = {"features": info["features"]} if "features" in info else {}
        metadata[b"huggingface"] = json.dumps({"info": retained}).encode()
    return schema.with_metadata(metadata) if metadata else schema
