"""Reading the records of label files: CSV, TSV, JSON Lines, Parquet and plain lists."""

import csv
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from hf_dwm.data.columns import parse_label
from hf_dwm.errors import InputError, reraise_as_input_error

METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")
LIST_SUFFIXES = (".txt", ".lst")
LIST_COLUMNS = ("file_name", "label")
BYTE_ORDER_MARK = "\ufeff"
# What pandas, R, SQL exports and spreadsheets write for a missing value.
MISSING_VALUE = re.compile(r"NA|<NA>|None|\\N|-|\?|#[A-Z/0]+[!?]|(?i:#?n/a|-?nan|null)")
# An exponent needs a sign, since `1e5` may be a hexadecimal class name.
DECIMAL = re.compile(r"[-+]?(\d*\.\d+([eE][-+]?\d+)?|\d[eE][-+]\d+|inf)")
FORMATTED_NUMBER = re.compile(r"\(\d+\)|\d+-|[\u2212\u2013]\d+|\d{1,3}([\s']\d{3})+")
LIST_LINE = re.compile(r"(.+?\.[A-Za-z]\w{1,3}|\S+)(?:[\s,]+(.*))?")


class Record(NamedTuple):
    """One record of a label file.

    Attributes:
        line: The number of its first line, or of its row in a Parquet file.
        cells: Its values by column. Empty for a header and for a blank line.
        text: Its exact text, line ending included. Empty in a Parquet file.
    """

    line: int
    cells: dict[str, Any]
    text: str


def read_records(path: Path) -> Iterator[Record]:
    """Yields the records of a label file. Their texts concatenate to the whole file.

    Raises:
        InputError: The file is malformed. The message names the line.
    """
    suffix = path.suffix.lower()
    with reraise_as_input_error(f"Can't read {path}", "Correct the file, and save it as UTF-8."):
        if suffix == ".parquet":
            with pq.ParquetFile(path) as table:
                rows = (row for batch in table.iter_batches(1024) for row in batch.to_pylist())
                yield from (Record(number, row, "") for number, row in enumerate(rows, 1))
            return
        with path.open(encoding="utf-8", newline="") as lines:
            if suffix in (".csv", ".tsv"):
                yield from _parse_csv(lines)
            else:
                yield from _parse_lines(lines, is_json=suffix in TABLE_SUFFIXES)


def _parse_lines(lines: Iterable[str], is_json: bool) -> Iterator[Record]:
    for number, text in enumerate(lines, 1):
        content = text.removeprefix(BYTE_ORDER_MARK).strip()
        cells: Any = {}
        if content and is_json:
            try:
                cells = json.loads(content)
            except json.JSONDecodeError as error:
                raise ValueError(f"line {number} is not JSON: {error.msg}") from error
            if not isinstance(cells, dict):
                raise ValueError(f"line {number} is not a JSON object")
        elif not content.startswith("#") and (match := LIST_LINE.fullmatch(content)):
            cells = dict(zip(LIST_COLUMNS, match.groups(), strict=True))
        yield Record(number, cells, text)


def _parse_csv(lines: Iterator[str]) -> Iterator[Record]:
    number = 1
    for text in lines:
        content = text.removeprefix(BYTE_ORDER_MARK).strip()
        if content.strip(",;") and not re.fullmatch(r'"?sep=.?"?', content):
            break
        yield Record(number, {}, text)
        number += 1
    else:
        return
    consumed: list[str] = []

    def iterate_lines() -> Iterator[str]:
        for line in chain([text], lines):
            consumed.append(line)
            yield line.removeprefix(BYTE_ORDER_MARK)

    delimiter = max(",;\t|", key=text.count)  # Spreadsheets choose it by locale.
    header: list[str] = []
    try:
        for values in csv.reader(
            iterate_lines(), delimiter=delimiter, skipinitialspace=True, strict=True
        ):
            values = [value.strip() for value in values]
            cells = {}
            if not header:
                header = values
                if repeated := [name for name in header if name and header.count(name) > 1]:
                    raise csv.Error(f"the column {repeated[0]!r} is repeated")
            elif any(values[len(header) :]):
                raise csv.Error(f"it has {len(values)} cells, and the header has {len(header)}")
            elif any(values) and values != header:
                padded = chain(values, [""] * len(header))
                cells = {name: value for name, value in zip(header, padded, strict=False) if name}
            yield Record(number, cells, "".join(consumed))
            number += len(consumed)
            consumed.clear()
    except csv.Error as error:
        cause = "a quote is not closed" if len(consumed) > 1 or "end of" in str(error) else error
        raise ValueError(f"line {number}: {cause}") from error


def parse_text_label(value: object, column: str) -> str | None:
    """Returns the class that a cell of a label file names, where numbers may be text.

    Raises:
        InputError: The cell holds a list, a fraction, a formatted number or a line break.
    """
    if isinstance(value, str):
        value = unicodedata.normalize("NFC", value.strip())
        if MISSING_VALUE.fullmatch(value):
            return None
        if "\n" in value or "\r" in value:
            raise InputError(f"The column {column!r} holds a line break. Close the quote.")
        if FORMATTED_NUMBER.fullmatch(value) or (value.isdecimal() and not value.isascii()):
            raise InputError(
                f"The column {column!r} holds the formatted number {value!r}. Write class "
                "indices as plain digits, and -1 for an unlabeled image."
            )
        if DECIMAL.fullmatch(value):
            value = float(value)
    return parse_label(value, column)
