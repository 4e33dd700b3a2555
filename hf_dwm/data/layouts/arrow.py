"""Directories written by `save_to_disk`."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from pathlib import Path

import datasets
import pyarrow as pa

from hf_dwm.data.columns import ColumnNames, Columns
from hf_dwm.data.dataset_adapters import LoadedDataset
from hf_dwm.data.layouts.base import copy_times
from hf_dwm.data.layouts.shards import ShardedLayout
from hf_dwm.data.layouts.side_files import remove_stale_metadata
from hf_dwm.data.rows import EditRow, Row, Split, compute_digest
from hf_dwm.data.splits import TRAINING_SPLIT
from hf_dwm.data.tables import edit_table

STATE_NAME = "state.json"


class ArrowLayout(ShardedLayout):
    """A saved `Dataset`, or a saved `DatasetDict` with a directory for each split."""

    format_name = "Arrow shards"

    @cached_property
    def splits(self) -> dict[str, Collection[Path]]:
        return {
            name: self.shards_by_split[self._dataset.get_container_name(name)]
            for name in self._dataset.splits
        }

    def open_split(self, name: str) -> Split:
        split = self._dataset.open_split(name)
        columns = self._dataset.find_columns(name)
        return Split(
            lambda: self._iterate_rows(self.splits[name], columns),
            split.declared_classes,
            split.size,
        )

    def iterate_all_rows(self) -> Iterator[Row]:
        return self._dataset.iterate_all_rows()

    def count_labels(self, name: str) -> Counter[str | None] | None:
        return self._dataset.count_labels(name)

    def resolve_columns(self) -> ColumnNames:
        return self._dataset.resolve_columns()

    def finish_output(
        self, output_directory: Path, copy_id: str, dropped: Collection[str] = ()
    ) -> None:
        """Also changes the fingerprint, under which `datasets` may have cached unmarked rows."""
        super().finish_output(output_directory, copy_id, dropped)
        file = next(iter(self.splits[self.training_split])).with_name(STATE_NAME)
        state = json.loads((self.root / file).read_bytes())
        identity = f"{state['_fingerprint']}{copy_id}{sorted(dropped)}"
        state["_fingerprint"] = compute_digest(identity.encode()).hex()[:16]
        (output_directory / file).write_text(json.dumps(state, indent=2, sort_keys=True))
        copy_times(self.root / file, output_directory / file)

    @cached_property
    def _dataset(self) -> LoadedDataset:
        splits = {}
        for name, shards in self.shards_by_split.items():
            with self._report_read_errors(shards[0].parent):
                splits[name] = datasets.load_from_disk(self.root / shards[0].parent)
        return LoadedDataset(splits, self.selection)

    def _group_shards(self, shards: Sequence[Path]) -> dict[str, list[Path]]:
        """Directories of the same name, as in two configurations, are named by their paths."""
        directories = Counter(directory.name for directory in {shard.parent for shard in shards})
        splits = defaultdict(list)
        for shard in shards:
            name = shard.parent.name if directories[shard.parent.name] == 1 else shard.parent
            splits[str(name) or TRAINING_SPLIT].append(shard)
        return dict(splits)

    def _edit_file(self, file: Path, target: Path, edit_row: EditRow) -> None:
        columns = self._dataset.find_columns(self.training_split)
        with self._report_read_errors(file), pa.ipc.open_stream(self.root / file) as reader:
            schema = remove_stale_metadata(reader.schema)
        target.parent.mkdir(parents=True, exist_ok=True)
        with pa.ipc.new_stream(str(target), schema) as writer:
            for start, table in self._enumerate_tables(file):
                writer.write_table(edit_table(table, columns, edit_row, file.as_posix(), start))

    def _iterate_rows(self, shards: Collection[Path], columns: Columns) -> Iterator[Row]:
        for shard in shards:
            for start, table in self._enumerate_tables(shard):
                yield from (
                    row for _, row in columns.enumerate_rows(table, shard.as_posix(), start)
                )

    def _enumerate_tables(self, shard: Path) -> Iterator[tuple[int, pa.Table]]:
        start = 0
        with self._report_read_errors(shard), pa.OSFile(str(self.root / shard)) as file:
            for batch in pa.ipc.open_stream(file):
                yield start, pa.Table.from_batches([batch])
                start += len(batch)
