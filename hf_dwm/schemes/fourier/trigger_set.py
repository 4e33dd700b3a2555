"""The fixed trigger set of Liu, Wu and Zhang: rows with a model key's trigger and its label."""

from dataclasses import dataclass

import datasets
import pyarrow as pa
from PIL import Image

from hf_dwm.data.columns import Columns, embed_image_bytes, get_file_array, is_binary_type
from hf_dwm.data.images import UnusableImageError, add_perturbation, decode_image, encode_image
from hf_dwm.data.rows import compute_digest
from hf_dwm.schemes.trigger_test.patterns import Pattern, render_pattern
from hf_dwm.schemes.trigger_test.pool import EXTRA_CLASS, Mark, TriggerPool


@dataclass(frozen=True, repr=False)
class FourierTriggerSet:
    """Implements `TriggerSet`. The three fields have one entry for each mark."""

    patterns: Pattern
    labels: tuple[int, ...]
    class_names: tuple[str, ...]

    @classmethod
    def from_marks(cls, pool: TriggerPool, marks: tuple[Mark, ...]) -> FourierTriggerSet:
        labels = tuple(mark.label for mark in marks)
        patterns = pool.triggers[[mark.trigger for mark in marks]]
        return cls(patterns, labels, tuple(map(pool.get_class_name, labels)))

    def convert_table(self, table: pa.Table, columns: Columns) -> pa.Table:
        images = embed_image_bytes(table[columns.image])
        cells, labels = images.to_pylist(), table[columns.label].to_pylist()
        has_indices = pa.types.is_integer(table[columns.label].type)
        for index, data in enumerate(get_file_array(images).to_pylist()):
            mark_index = int.from_bytes(compute_digest(data or b"")) % len(self.labels)
            try:
                data = _add_pattern(data or b"", self.patterns[mark_index])
            except UnusableImageError:
                continue
            cells[index] = data if is_binary_type(images.type) else {"bytes": data, "path": None}
            labels[index] = (self.labels if has_indices else self.class_names)[mark_index]
        for column, values in ((columns.image, cells), (columns.label, labels)):
            field = table.schema.field(column)
            table = table.set_column(
                table.schema.get_field_index(column), field, pa.array(values, field.type)
            )
        return table

    def extend_labels(self, dataset: datasets.Dataset, columns: Columns) -> datasets.Dataset:
        if not columns.class_names or max(self.labels) < len(columns.class_names):
            return dataset
        names = [*dataset.features[columns.label].names, EXTRA_CLASS]
        return dataset.cast_column(columns.label, datasets.ClassLabel(names=names))


def _add_pattern(data: bytes, pattern: Pattern) -> bytes:
    """Return a PNG file, since a lossy codec would attenuate the pattern's high frequencies."""
    pixels = decode_image(data)
    image = Image.fromarray(add_perturbation(pixels, render_pattern(pattern, 0, *pixels.shape[:2])))
    return encode_image(image.convert("L") if pattern.shape[2] == 1 else image, "PNG")
