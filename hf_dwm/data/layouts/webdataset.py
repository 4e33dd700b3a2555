"""WebDataset: tar shards in which the consecutive members of one sample have the same key."""

import io
import json
import tarfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from hf_dwm.data.checksums import map_checksums, update_json
from hf_dwm.data.columns import (
    ColumnNames,
    MissingLabelsError,
    find_label_column,
    select_column,
)
from hf_dwm.data.layouts.index import get_file_kind, is_hidden
from hf_dwm.data.layouts.label_files import parse_text_label
from hf_dwm.data.layouts.shards import ShardedLayout
from hf_dwm.data.rows import Drop, EditRow, Replace, Row, Split
from hf_dwm.data.splits import HELD_OUT_SPLITS, TRAINING_SPLIT, find_standard_split
from hf_dwm.errors import InputError, reraise_as_input_error

INSPECTED_SAMPLES = 64
COMPRESSIONS = {".gz": "gz", ".tgz": "gz", ".bz2": "bz2", ".xz": "xz", ".zst": "zst"}


class Member(NamedTuple):
    """A tar member, with its content if it is a regular file."""

    header: tarfile.TarInfo
    data: bytes | None

    @property
    def key(self) -> str:
        """The path up to the first dot of the file name. An AppleDouble file has its owner's."""
        directory, _, name = self.header.name.rpartition("/")
        return f"{directory}/{name.removeprefix('._').partition('.')[0]}"

    @property
    def field(self) -> str:
        """The part of the file name after the first dot."""
        return self.header.name.rpartition("/")[2].partition(".")[2]


class Sample:
    """The consecutive members that have one key."""

    def __init__(self, members: list[Member]) -> None:
        self.members = members
        self.fields = {
            member.field: member
            for member in members
            if member.data is not None and not is_hidden(Path(member.header.name))
        }
        self.images = [name for name in self.fields if get_file_kind(f"_.{name}") == "image"]

    def read_cells(self) -> dict[str, Any]:
        """Returns the fields, and the entries of the JSON field. Malformed JSON adds none."""
        cells: dict[str, Any] = {name: member.data for name, member in self.fields.items()}
        with suppress(ValueError):
            entries = json.loads(cells.get("json", "{}"))
            cells = entries | cells if isinstance(entries, dict) else cells
        return cells

    def find_image(self, names: ColumnNames) -> str:
        """Returns the image field. A default is ignored, since suffixes vary between samples."""
        return select_column("image", names.image, self.images, self.fields)


def iterate_samples(path: Path) -> Iterator[Sample]:
    """Yields all members of a tar file, grouped by key.

    Raises:
        InputError: The archive is damaged or truncated.
    """
    for _, members in groupby(_iterate_members(path), lambda member: member.key):
        yield Sample(list(members))


def _iterate_members(path: Path) -> Iterator[Member]:
    with (
        reraise_as_input_error(f"Can't read {path}", "Repair the file, or remove it."),
        tarfile.open(path, stream=True) as archive,  # type: ignore[call-overload]
    ):
        while header := archive.next():
            yield Member(header, archive.extractfile(header).read() if header.isfile() else None)
        # tarfile reports no error for an archive that is truncated between members.
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("the archive is truncated or damaged")


def _find_label_field(cells: Mapping[str, Any], names: ColumnNames) -> str:
    """`json.label`, as `datasets` calls an entry of the JSON field, is accepted for `label`."""
    named = names.label or names.default_label
    named = named and named.removeprefix("json.")
    return find_label_column(named if names.label or named in cells else None, cells)


def _lack_siblings(samples: Collection[Sample]) -> bool:
    """Returns whether many samples have a label field but no image."""
    count = sum(
        not sample.images and bool({"cls", "json"} & sample.fields.keys()) for sample in samples
    )
    return count > max(len(samples) / 4, 1)


def is_webdataset(path: Path, names: ColumnNames) -> bool:
    """Returns whether a tar file is a WebDataset shard, and not an archive of a directory."""
    samples = list(islice(iterate_samples(path), INSPECTED_SAMPLES))
    if any("cls" in sample.fields for sample in samples):
        return True
    samples = [sample for sample in samples if sample.images and len(sample.fields) > 1]
    for sample in samples:
        with suppress(InputError):
            return bool(_find_label_field(sample.read_cells(), names))
    return any(Path(sample.members[0].header.name).parent == Path() for sample in samples)


class WebDatasetLayout(ShardedLayout):
    """Tar shards with the label in a field such as `.cls`, or in the `.json` field."""

    format_name = "WebDataset shards"

    def open_split(self, name: str) -> Split:
        if name == (self.selection.split or TRAINING_SPLIT):
            self.resolve_columns()
        return Split(lambda: self._iterate_rows(self.splits[name], name))

    def iterate_all_rows(self) -> Iterator[Row]:
        for shard in sorted(self.shards):
            for sample in iterate_samples(self.root / shard):
                for header, data in (sample.fields[name] for name in sample.images):
                    yield Row(data or b"", None, f"{shard.as_posix()}/{header.name}")

    def count_labels(self, name: str) -> None:
        return None

    def resolve_columns(self) -> ColumnNames:
        shard = next(iter(self.splits[self.training_split]))
        samples = list(islice(iterate_samples(self.root / shard), INSPECTED_SAMPLES))
        keys = [sample.members[0].key for sample in samples if sample.fields]
        if len(set(keys)) < len(keys) or _lack_siblings(samples):
            raise InputError(
                f"The members of one sample are not consecutive in {self.root / shard}. Create "
                "the shard again with `tar --sort=name`."
            )
        columns = {
            name: None for sample in samples if sample.images for name in sample.read_cells()
        }
        return ColumnNames(self.names.image, _find_label_field(columns, self.names))

    def _edit_file(self, file: Path, target: Path, edit_row: EditRow) -> None:
        """Every header is written anew, so that those of changed members do not differ."""
        target.parent.mkdir(parents=True, exist_ok=True)
        mode = f"w:{COMPRESSIONS.get(file.suffix.lower(), '')}"
        with tarfile.open(target, mode, stream=True) as archive:  # type: ignore[call-overload]
            for sample in iterate_samples(self.root / file):
                for header, data in self._edit_sample(file, sample, edit_row):
                    header.size = len(data or b"")
                    header.pax_headers = {
                        name: value for name, value in header.pax_headers.items() if name != "size"
                    }
                    archive.addfile(header, None if data is None else io.BytesIO(data))

    def _edit_sample(self, shard: Path, sample: Sample, edit_row: EditRow) -> list[Member]:
        members = [member for member in sample.members if not is_hidden(Path(member.header.name))]
        row = self._make_row(shard, sample, self.training_split)
        match edit_row(row) if row else None:
            case Drop():
                return []
            case Replace(data) if row:
                contents = {sample.find_image(self.names): data}
                if (member := sample.fields.get("json")) and member.data:
                    contents["json"] = update_json(member.data, map_checksums(row.data, data))
                return [
                    member._replace(data=contents.get(member.field, member.data))
                    for member in members
                ]
        return members

    def _iterate_rows(self, shards: Collection[Path], split: str) -> Iterator[Row]:
        for shard in shards:
            samples = iterate_samples(self.root / shard)
            yield from filter(None, (self._make_row(shard, sample, split) for sample in samples))

    def _make_row(self, shard: Path, sample: Sample, split: str) -> Row | None:
        """Returns None for a sample that has no image, or whose `split` entry excludes it."""
        if not sample.images:
            return None
        cells = sample.read_cells()
        if split == TRAINING_SPLIT and (
            find_standard_split(str(_decode_cell(cells.get("split")))) in HELD_OUT_SPLITS
        ):
            return None
        header, data = sample.fields[sample.find_image(self.names)]
        label = None
        with suppress(MissingLabelsError):
            if self.names.label is None or self.names.label.removeprefix("json.") in cells:
                column = _find_label_field(cells, self.names)
                label = parse_text_label(_decode_cell(cells[column]), column)
        return Row(data or b"", label, f"{shard.as_posix()}/{header.name}")


def _decode_cell(value: object) -> object:
    return value.decode("utf-8-sig", "replace") if isinstance(value, bytes) else value
