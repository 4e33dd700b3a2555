"""Writing tiny datasets in each layout, and reading or rewriting them without a key."""

import io
import tarfile
import zlib

import numpy as np
from PIL import Image

from hf_dwm.data.rows import Drop, Keep, Replace
from hf_dwm.data.sources import DatasetSelection, open_as_layout, open_source


def make_image_file(name, format_name="PNG"):
    """Returns a different image for each `name`."""
    rng = np.random.default_rng(zlib.crc32(name.encode(errors="replace")))
    buffer = io.BytesIO()
    Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).save(buffer, format_name)
    return buffer.getvalue()


def write_files(root, files):
    """Writes each text or byte string in `files`; None stands for an image."""
    for name, content in files.items():
        content = make_image_file(name) if content is None else content
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def write_images(root, directories, count=2):
    names = (
        f"{directory}/{index}.png".lstrip("/")
        for directory in directories
        for index in range(count)
    )
    return write_files(root, dict.fromkeys(names))


def make_tar_file(members, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, content in members.items():
            content = make_image_file(name) if content is None else content
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return buffer.getvalue()


def open_dataset(dataset, **options):
    return open_source(dataset, DatasetSelection(**options))


def read_training_rows(dataset, **options):
    return list(open_dataset(dataset, **options).open_training_split().read())


def read_labels(dataset, **options):
    return [row.label for row in read_training_rows(dataset, **options)]


def rewrite_dataset(dataset, output_directory, dropped=(), replaced=(), **options):
    """Copies a dataset, with rows dropped or replaced by name. Returns the rows and the layout."""
    layout = open_as_layout(dataset, DatasetSelection(**options))
    rows = []

    def edit_row(row):
        rows.append(row)
        if row.name in dropped:
            return Drop()
        return Replace(make_image_file("new", "BMP")) if row.name in replaced else Keep()

    for file in layout.files:
        layout.rewrite_file(file, output_directory / file, edit_row)
    layout.finish_output(output_directory, "copy", dropped)
    assert {*dropped, *replaced} <= {row.name for row in rows}
    return rows, layout
