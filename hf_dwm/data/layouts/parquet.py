"""Parquet shards."""

from collections import Counter
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from hf_dwm.data.columns import ColumnNames, Columns, find_split_column, map_split_values
from hf_dwm.data.layouts.shards import ShardedLayout
from hf_dwm.data.layouts.side_files import remove_stale_metadata
from hf_dwm.data.rows import EditRow, Row, Split
from hf_dwm.data.splits import TRAINING_SPLIT
from hf_dwm.data.tables import edit_table

BATCH_BYTES = 16 << 20


class ParquetLayout(ShardedLayout):
    """Parquet shards with an image column or a binary column."""

    format_name = "Parquet shards"

    @cached_property
    def splits(self) -> dict[str, Collection[Path]]:
        shards = self.shards_by_split.get(TRAINING_SPLIT, [])
        return {**dict.fromkeys(self._splits_by_value.values(), shards), **self.shards_by_split}

    def open_split(self, name: str) -> Split:
        columns = self._find_columns(next(iter(self.splits[name])), name)
        if columns.split:
            size = self.count_labels(name).total()
        else:
            size = sum(self._open_shard(shard).metadata.num_rows for shard in self.splits[name])
        return Split(
            lambda: (
                row
                for shard in self.splits[name]
                for row in self._iterate_rows(shard, self._find_columns(shard, name))
            ),
            columns.class_names,
            size,
        )

    def iterate_all_rows(self) -> Iterator[Row]:
        for shard in sorted(self.shards):
            columns = Columns.find(self._read_features(shard), self.names, require_label=False)
            yield from self._iterate_rows(shard, Columns(columns.image))

    def count_labels(self, name: str) -> Counter[str | None]:
        counts: Counter[str | None] = Counter()
        for shard in self.splits[name]:
            columns = self._find_columns(shard, name)
            sources = columns.list_label_sources(self._read_features(shard))
            counts += columns.count_labels(self._iterate_tables(shard, sources))
        return counts

    def resolve_columns(self) -> ColumnNames:
        name = self.training_split
        columns = self._find_columns(next(iter(self.splits[name])), name)
        return ColumnNames(columns.image, columns.label)

    def _edit_file(self, file: Path, target: Path, edit_row: EditRow) -> None:
        source = self._open_shard(file)
        columns = self._find_columns(file, self.training_split)
        chunks = []
        if source.num_row_groups:
            group = source.metadata.row_group(0)
            chunks = [group.column(index) for index in range(group.num_columns)]
        codecs = {
            chunk.path_in_schema: chunk.compression.replace("UNCOMPRESSED", "NONE")
            for chunk in chunks
        }
        # Dictionaries and statistics of whole image files cost time, and no reader uses them.
        indexed = [path for path in codecs if path != columns.image and not path.endswith(".bytes")]
        target.parent.mkdir(parents=True, exist_ok=True)
        writer = pq.ParquetWriter(
            target,
            remove_stale_metadata(source.schema_arrow),
            compression=codecs,
            use_dictionary=indexed,
            write_statistics=indexed,
        )
        tables = self._iterate_tables(file)
        start = 0
        # While a table is edited, the previous one is written and the next one is read.
        with writer, ThreadPoolExecutor(1) as executor:
            pending_read = pending_write = executor.submit(next, tables, None)
            while (table := pending_read.result()) is not None:
                pending_read = executor.submit(next, tables, None)
                edited = edit_table(table, columns, edit_row, file.as_posix(), start)
                start += len(table)
                pending_write.result()
                if len(edited):
                    pending_write = executor.submit(writer.write_table, edited)
            pending_write.result()

    @cached_property
    def _splits_by_value(self) -> dict[object, str]:
        """The split of each value in the split column of the training shards, if they have one."""
        splits: dict[object, str] = {}
        values: set[object] = set()
        for shard in self.shards_by_split.get(TRAINING_SPLIT, []):
            features = self._read_features(shard)
            if column := find_split_column(features):
                for table in self._iterate_tables(shard, [column]):
                    values.update(table[column].unique().to_pylist())
                splits = map_split_values(values, features[column], self.selection.split)
        is_split_column = not {TRAINING_SPLIT, self.selection.split}.isdisjoint(splits.values())
        return splits if is_split_column else {}

    def _find_columns(self, shard: Path, split: str) -> Columns:
        features = self._read_features(shard)
        is_training = split == (self.selection.split or TRAINING_SPLIT)
        columns = Columns.find(features, replace(self.names, split=split), is_training)
        column = find_split_column(features)
        if column and shard in self.shards_by_split.get(TRAINING_SPLIT, []):
            return columns.select_split(column, self._splits_by_value, split)
        return columns

    def _open_shard(self, shard: Path) -> pq.ParquetFile:
        with self._report_read_errors(shard):
            return pq.ParquetFile(self.root / shard, buffer_size=1 << 20, pre_buffer=False)

    def _read_features(self, shard: Path) -> datasets.Features:
        with self._report_read_errors(shard):
            return datasets.Features.from_arrow_schema(pq.read_schema(self.root / shard))

    def _iterate_rows(self, shard: Path, columns: Columns) -> Iterator[Row]:
        sources = [columns.image, *columns.list_label_sources(self._read_features(shard))]
        start = 0
        for table in self._iterate_tables(shard, sources):
            yield from (row for _, row in columns.enumerate_rows(table, shard.as_posix(), start))
            start += len(table)

    def _iterate_tables(self, shard: Path, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """Yields each row group, in several batches if it exceeds `BATCH_BYTES`."""
        file = self._open_shard(shard)
        with self._report_read_errors(shard):
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                row_count = max(
                    group.num_rows * BATCH_BYTES // max(group.total_byte_size, BATCH_BYTES), 1
                )
                for batch in file.iter_batches(row_count, [index], columns, use_threads=False):
                    yield pa.Table.from_batches([batch])
