"""Applying a row editor to an Arrow table without decoding the images."""

from collections.abc import Mapping

import pyarrow as pa

from hf_dwm.data.checksums import is_checksum_column, map_checksums, update_cell
from hf_dwm.data.columns import Columns, embed_image_bytes, get_file_array, is_binary_type
from hf_dwm.data.rows import Drop, EditRow, Replace


def edit_table(
    table: pa.Table, columns: Columns, edit_row: EditRow, shard: str | None = None, start: int = 0
) -> pa.Table:
    """Returns `table` with the edit of each selected row applied.

    A column that holds the digest or the size of a replaced image is updated.

    Args:
        table: The rows.
        columns: The resolved columns of `table`.
        edit_row: Called once for each selected row that has an image, in order.
        shard: The name of the file that holds `table`, for `Row.name`.
        start: The index in `shard` of the first row of `table`.
    """
    images = embed_image_bytes(table[columns.image])
    table = _set_column(table, columns.image, images)
    replacements: dict[int, bytes] = {}
    retained = [True] * len(table)
    for index, row in columns.enumerate_rows(table, shard, start):
        match edit_row(row) if row.data else None:
            case Replace(data):
                replacements[index] = data
            case Drop():
                retained[index] = False
    if replacements:
        table = _update_checksums(table, columns, get_file_array(images), replacements)
        table = _set_column(table, columns.image, _replace_files(images, replacements))
    return table if all(retained) else table.filter(pa.array(retained)).combine_chunks()


def _replace_files(images: pa.Array, replacements: Mapping[int, bytes]) -> pa.Array:
    """Returns one contiguous array, since a writer's pages could end at chunk boundaries."""
    files = get_file_array(images)
    chunks, start = [], 0
    for index, data in replacements.items():
        chunks += [files[start:index], pa.array([data], files.type)]
        start = index + 1
    files = pa.concat_arrays([*chunks, files[start:]])
    if is_binary_type(images.type):
        return files
    arrays = [files if field.name == "bytes" else images.field(field.name) for field in images.type]
    return pa.StructArray.from_arrays(arrays, fields=list(images.type), mask=images.is_null())


def _update_checksums(
    table: pa.Table, columns: Columns, files: pa.Array, replacements: Mapping[int, bytes]
) -> pa.Table:
    for name in filter(is_checksum_column, table.column_names):
        if name in (columns.image, columns.label) or pa.types.is_nested(table[name].type):
            continue
        values = table[name].to_pylist()
        for index, data in replacements.items():
            values[index] = update_cell(values[index], map_checksums(files[index].as_py(), data))
        table = _set_column(table, name, pa.array(values, table[name].type))
    return table


def _set_column(table: pa.Table, name: str, values: pa.Array) -> pa.Table:
    index = table.schema.get_field_index(name)
    return table.set_column(index, table.schema.field(index), values)
