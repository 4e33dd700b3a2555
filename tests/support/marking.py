"""The interfaces that mark a dataset, behind one signature, and alterations of their input."""

import io
import tempfile
from pathlib import Path

import datasets
from PIL import Image

import hf_dwm
from hf_dwm.schemes.registry import SCHEMES
from tests.support.data import encode_test_image, get_image_files, make_dataset_from_files

DATASET_SCHEMES = [name for name, scheme in SCHEMES.items() if scheme.artifact == "dataset"]


def mark_by_map(dataset, key, **options):
    return dataset.map(hf_dwm.WatermarkTransform(key, **options), batched=True)


def mark_by_stream(dataset, key, **options):
    stream = hf_dwm.watermark(dataset.to_iterable_dataset(), key, **options)
    return datasets.Dataset.from_list(list(stream.decode(False)), dataset.features)


def mark_by_files(dataset, key, **options):
    with tempfile.TemporaryDirectory() as directory:
        source, output = Path(directory, "source"), Path(directory, "output")
        dataset.to_parquet(source / "train.parquet")
        hf_dwm.mark(source, key, output, **options)
        return datasets.Dataset.from_parquet(str(output / "train.parquet"), keep_in_memory=True)


INTERFACES = {
    "watermark": hf_dwm.watermark,
    "map": mark_by_map,
    "stream": mark_by_stream,
    "files": mark_by_files,
}


def reencode_images(dataset, side=None):
    """Return PNG files with other bytes, of the same pixels unless `side` is given."""
    images = (Image.open(io.BytesIO(data)) for data in get_image_files(dataset))
    files = [
        encode_test_image(image.resize((side, side)) if side else image, compress_level=0)
        for image in images
    ]
    return make_dataset_from_files(files, list(dataset["label"]))


def find_edited_rows(original, marked):
    """Return the indices of the rows of `original` that were changed or withheld."""
    files = set(get_image_files(marked))
    return [index for index, data in enumerate(get_image_files(original)) if data not in files]
