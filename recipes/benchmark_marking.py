"""Time `mark` on Parquet shards of increasing size, beside a plain rewrite and a decoding `map`.

The shards hold each row that the key edits once, and the dataset's other training rows repeated
with distinct bytes. Each size is marked in its own process, to measure its peak memory.
"""

import json
import re
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from common import create_parser, measure_medians, measure_seconds, open_dataset

import hf_dwm
from hf_dwm.data.rows import Keep

ROWS_PER_SHARD = 25_000
ROWS_PER_GROUP = 1_000
DECODED_ROW_COUNT = 2_000
FEATURES = datasets.Features(image=datasets.Image(), label=datasets.Value("string"))


def partition_rows(rows, key):
    """Return the rows that the key's general copy edits, and the others."""
    assignment = key.draw_assignment(key.resolve_copy())
    editor = key.scheme.create_row_editor(key.design, key.state, assignment)
    edited_rows, other_rows = [], []
    for row in rows:
        (other_rows if editor.edit_row(row) == Keep() else edited_rows).append(row)
    return edited_rows, other_rows


def write_shards(edited_rows, other_rows, row_count, directory):
    directory.mkdir()
    shard_count = -(-row_count // ROWS_PER_SHARD)
    filler_rows = (
        row._replace(data=row.data + b"%d" % index) if index >= len(other_rows) else row
        for index, row in enumerate(cycle(other_rows))
    )
    for index in range(shard_count):
        rows = edited_rows[index::shard_count]
        rows += islice(filler_rows, row_count // shard_count - len(rows))
        columns = {
            "image": [{"bytes": row.data, "path": None} for row in rows],
            "label": [row.label for row in rows],
        }
        path = directory / f"train-{index:05}-of-{shard_count:05}.parquet"
        pq.write_table(pa.table(columns, FEATURES.arrow_schema), path, ROWS_PER_GROUP)


def measure_write_seconds(write_output):
    with tempfile.TemporaryDirectory() as directory:
        return measure_seconds(write_output, Path(directory) / "out")


def rewrite_shards(input_directory, output_directory):
    output_directory.mkdir()
    for shard in input_directory.iterdir():
        rows_per_group = pq.read_metadata(shard).row_group(0).num_rows
        pq.write_table(pq.read_table(shard), output_directory / shard.name, rows_per_group)


def create_benchmarks(directory, key):
    """Return `mark` and its two alternatives, for a directory of shards."""
    row_count = sum(pq.read_metadata(shard).num_rows for shard in directory.iterdir())
    batch = next(pq.ParquetFile(min(directory.iterdir())).iter_batches(DECODED_ROW_COUNT))
    subset = datasets.Dataset(pa.Table.from_batches([batch]), fingerprint="0")
    decode_subset = partial(subset.map, lambda row: {"image": row["image"]})
    return {
        "mark": partial(measure_write_seconds, partial(hf_dwm.mark, directory, key)),
        "plain_rewrite": partial(measure_write_seconds, partial(rewrite_shards, directory)),
        "decoding_map": lambda: measure_seconds(decode_subset) * row_count / len(subset),
    }


def run_benchmarks(directory, key_path):
    benchmarks = create_benchmarks(directory, hf_dwm.Key.load(key_path))
    benchmarks["mark"]()
    status = Path("/proc/self/status").read_text()  # `getrusage` would count the parent's peak.
    peak_gigabytes = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 2**20
    return {**measure_medians(benchmarks, 5), "peak_gigabytes": peak_gigabytes}


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--key", type=Path, required=True, help="a key of that dataset")
    parser.add_argument("--rows", type=int, nargs="+", default=[5_000, 50_000, 500_000])
    arguments = parser.parse_args()
    rows = open_dataset(arguments.dataset).open_training_split().read()
    edited_rows, other_rows = partition_rows(rows, hf_dwm.Key.load(arguments.key))
    if min(arguments.rows) < len(edited_rows):
        parser.error(f"--rows must be at least {len(edited_rows)}, the rows that the key edits")
    for row_count in arguments.rows:
        with tempfile.TemporaryDirectory() as name:
            directory, key_path = Path(name) / "in", shutil.copy(arguments.key, name)
            write_shards(edited_rows, other_rows, row_count, directory)
            with ProcessPoolExecutor(1, get_context("spawn")) as executor:
                result = executor.submit(run_benchmarks, directory, key_path).result()
        rounded = {name: round(value, 2) for name, value in result.items()}
        print(json.dumps({"rows": row_count, **rounded}), flush=True)


if __name__ == "__main__":
    main()
