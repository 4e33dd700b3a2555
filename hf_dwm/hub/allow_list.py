"""Which files of a directory may be uploaded, and the Hub's limits on their number."""

import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from hf_dwm.data.layouts import open_layout
from hf_dwm.data.layouts.cards import INFO_NAMES
from hf_dwm.data.selection import DatasetSelection
from hf_dwm.errors import InputError
from hf_dwm.schemes.base import ArtifactKind

MAX_UPLOAD_FILES = 100_000
MAX_DIRECTORY_ENTRIES = 10_000
SHARDING_REMEDY = "Convert the dataset to Parquet or tar shards, and mark those."
DOCUMENTATION_FILE = re.compile(
    r"((?i:readme|licen[cs]e|copying|copyright|notice|terms|citation|authors|credits|attribution"
    r"|changelog|datasheet)|LICEN[CS]E-[A-Z0-9-]+)(?i:\.(md|txt|rst|cff|bib))?"
)
WEIGHTS_FILE = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors")
MODEL_CONFIG_FILE = re.compile(
    r"(adapter_|processor_|preprocessor_)?config\.json|model\.safetensors\.index\.json"
)
DATASET_CONFIG_FILES = (*INFO_NAMES, "state.json", "dataset_dict.json")


def is_documentation(name: str) -> bool:
    """Return whether the relative path `name` is a card, a license or a similar text file."""
    return bool(DOCUMENTATION_FILE.fullmatch(PurePosixPath(name).name))


def is_model_file(name: str) -> bool:
    """Return whether `name` belongs to a saved model. Trainer's pickles and checkpoints do not."""
    patterns = (WEIGHTS_FILE, MODEL_CONFIG_FILE, DOCUMENTATION_FILE)
    return any(pattern.fullmatch(name) for pattern in patterns)


def select_files(kind: ArtifactKind, directory: Path, names: Collection[str]) -> list[str]:
    """Return those of `names` that are documentation, or part of the dataset or the model."""
    if kind == "model":
        return list(filter(is_model_file, names))
    layout = open_layout(directory, DatasetSelection())
    if layout.root != directory:
        raise InputError(
            f"{directory} holds archives of images, whose members can't be selected for upload. "
            "Extract them, and publish the extracted directory."
        )
    dataset_files = {file.as_posix() for file in layout.iterate_dataset_files()}
    return [
        name
        for name in names
        if name in dataset_files
        or PurePosixPath(name).name in DATASET_CONFIG_FILES
        or is_documentation(name)
    ]


def check_upload_files(kind: ArtifactKind, directory: Path, names: Collection[str]) -> None:
    """Raise `InputError` if a model has no weights, or a directory exceeds the Hub's limit."""
    if kind == "model" and not any(map(WEIGHTS_FILE.fullmatch, names)):
        raise InputError(
            f"{directory} has no model.safetensors or adapter_model.safetensors, and other weight "
            "formats are not uploaded. Save the model with `save_pretrained`."
        )
    for parent, count in Counter(name.rpartition("/")[0] for name in names).items():
        if count > MAX_DIRECTORY_ENTRIES:
            raise InputError(
                f"{directory / parent} has {count:,} files, and the Hub allows "
                f"{MAX_DIRECTORY_ENTRIES:,} in one directory. {SHARDING_REMEDY}"
            )
