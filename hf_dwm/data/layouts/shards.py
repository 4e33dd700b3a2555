"""The shared logic of layouts that store many rows in each file."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow.parquet as pq
from datasets.data_files import SPLIT_PATTERN_SHARDED, sanitize_patterns

from hf_dwm.data.checksums import is_checksum_column
from hf_dwm.data.columns import list_image_columns
from hf_dwm.data.layouts import side_files
from hf_dwm.data.layouts.base import Layout
from hf_dwm.data.layouts.cards import select_config
from hf_dwm.data.layouts.index import FileIndex, SkippedFiles
from hf_dwm.data.layouts.side_files import IsDropped
from hf_dwm.data.selection import DatasetSelection
from hf_dwm.data.splits import (
    HELD_OUT_SPLITS,
    TRAINING_SPLIT,
    UNASSIGNED_SPLIT,
    find_standard_split,
    map_split_names,
)

SHARD_NUMBER = re.compile(r"-\d{5}-of-\d{5}.*")
ROW_NAME = re.compile(r"(.+?\.(?:parquet|arrow|tar|tgz|tar\.\w+))(?:#\d+)?/(.+)", re.IGNORECASE)
KEY_COLUMNS = ("key", "__key__")

# The shard and the path of each dropped row, by the stem of the path.
DroppedPaths = Mapping[str, list[tuple[Path, str]]]


def is_sidecar_table(path: Path) -> bool:
    """Returns whether `path` is a readable Parquet file with no column that could hold images."""
    try:
        schema = pq.read_schema(path)
    except ValueError, OSError:
        return False
    return not list_image_columns(schema) and "binary" not in str(schema.types)


def group_shards(shards: Sequence[Path], selected: str | None) -> dict[str, list[Path]]:
    """Assigns shards to splits by their paths, with the precedence that `datasets` uses.

    The pattern `data/NAME-00000-of-00001` comes first, then a split keyword in a directory name,
    then one in the file name. Unlike in `datasets`, `train_holdout` is not merged into `train`.
    """
    pattern = SPLIT_PATTERN_SHARDED.format(split="*")
    names: dict[Path, str] = {}
    verbatim = set()
    for shard in shards:
        stem = SHARD_NUMBER.sub("", shard.name)
        parts = (*reversed(shard.parent.parts), os.path.splitext(stem)[0].removesuffix(".tar"))
        if shard.full_match(pattern):
            verbatim.add(stem)
            names[shard] = stem
        else:
            fallback = UNASSIGNED_SPLIT if stem == shard.name else stem
            names[shard] = next(filter(find_standard_split, parts), fallback)
    distinct = set(names.values())
    if len(distinct) == 1 and selected not in distinct and not find_standard_split(*distinct):
        return {TRAINING_SPLIT: list(shards)}
    mapping = map_split_names(distinct, selected) | {name: name for name in verbatim}
    splits = defaultdict(list)
    for shard, name in names.items():
        splits[mapping[name]].append(shard)
    return dict(splits)


def _group_declared_shards(
    shards: Sequence[Path], config: Mapping[str, Any], selected: str | None
) -> dict[str, list[Path]]:
    directory = PurePosixPath(config.get("data_dir") or "")
    if "data_files" not in config:
        inside = [
            shard.relative_to(directory) for shard in shards if shard.is_relative_to(directory)
        ]
        return {
            name: [Path(directory, shard) for shard in shard_files]
            for name, shard_files in group_shards(inside, selected).items()
        }
    splits = {
        str(name): [
            shard
            for shard in shards
            if any(shard.full_match(str(directory / pattern)) for pattern in patterns)
        ]
        for name, patterns in sanitize_patterns(config["data_files"]).items()
    }
    return {name: split_shards for name, split_shards in splits.items() if split_shards}


class ShardedLayout(Layout):
    """A layout of shards, assigned to splits by the dataset card or else by their paths."""

    def __init__(
        self,
        root: Path,
        index: FileIndex,
        skipped: SkippedFiles,
        selection: DatasetSelection,
        shards: Sequence[Path],
    ) -> None:
        super().__init__(root, index, skipped, selection)
        self.shards_by_split = self._group_shards(shards)
        self.shards = {
            shard for split_shards in self.shards_by_split.values() for shard in split_shards
        }
        for shard in set(shards) - self.shards:
            index.remove_file(shard)
            skipped.add_file(shard.as_posix(), f"not in the config {self.config!r}, not copied")
        index.commit()

    @cached_property
    def splits(self) -> dict[str, Collection[Path]]:
        return dict(self.shards_by_split)

    def iterate_dataset_files(self) -> Iterator[Path]:
        return iter(sorted(self.shards))

    def iterate_side_files(self) -> Iterator[Path]:
        return (
            file
            for file in self._iterate_non_row_files()
            if file.suffix.lower() != ".parquet" or not is_sidecar_table(self.root / file)
        )

    def _group_shards(self, shards: Sequence[Path]) -> dict[str, list[Path]]:
        has_card = Path("README.md") in self.files
        config = select_config(self.root, self.selection.config) if has_card else None
        if config and (splits := _group_declared_shards(shards, config, self.selection.split)):
            self.config = config.get("config_name", "default")
            return splits
        return group_shards(shards, self.selection.split)

    def _iterate_non_row_files(self) -> Iterator[Path]:
        return (file for file in self.files if file not in self.shards)

    def _index_dropped_rows(self, dropped: Collection[str]) -> DroppedPaths:
        paths = defaultdict(list)
        for match in filter(None, map(ROW_NAME.fullmatch, dropped)):
            paths[_get_key(match[2])].append((Path(match[1]), match[2]))
        return paths

    def _make_reference_test(self, file: Path, references: DroppedPaths) -> IsDropped:
        """Keys may repeat between shards, so a sidecar refers only to the shard of its name."""
        matching_shards = {shard for shard in self.shards if _is_sidecar_of(file, shard)}
        standard = find_standard_split(file.as_posix())
        if standard in HELD_OUT_SPLITS and standard != find_standard_split(self.training_split):
            return lambda name: False
        return lambda name: any(
            (not matching_shards or shard in matching_shards) and _is_same_path(name, path)
            for shard, path in references.get(_get_key(name), ())
        )

    def _edit_side_file(self, file: Path, output_directory: Path, references: DroppedPaths) -> bool:
        """A sidecar table's checksums can't be recomputed from the table, so they are cleared."""
        if file.suffix.lower() != ".parquet" or not is_sidecar_table(self.root / file):
            return False
        is_dropped = self._make_reference_test(file, references)
        is_training = any(_is_sidecar_of(file, shard) for shard in self.splits[self.training_split])

        def edit_record(row: dict[str, Any]) -> dict[str, Any] | None:
            keys = [str(row[name]) for name in KEY_COLUMNS if name in row]
            if references and (
                any(map(is_dropped, keys)) or side_files.mentions_dropped_row(repr(row), is_dropped)
            ):
                return None
            return {
                name: type(value)() if is_training and _is_checksum(name, value) else value
                for name, value in row.items()
            }

        side_files.write_parquet_records(self.root / file, output_directory / file, edit_record)
        return True


def _is_checksum(column: str, value: object) -> bool:
    return (
        is_checksum_column(column)
        and isinstance(value, str)
        and bool(re.fullmatch(r"[0-9a-fA-F]{32,128}", value))
    )


def _get_key(name: str) -> str:
    return name.rpartition("/")[2].partition(".")[0]


def _is_same_path(reference: str, path: str) -> bool:
    """Either may have leading directories that the other lacks, and `reference` no suffix."""
    return any(
        f"/{candidate}".endswith(f"/{reference}") or reference.endswith(f"/{candidate}")
        for candidate in (path, os.path.splitext(path)[0])
    )


def _is_sidecar_of(file: Path, shard: Path) -> bool:
    return file.parent == shard.parent and _get_key(file.name) == _get_key(shard.name)
