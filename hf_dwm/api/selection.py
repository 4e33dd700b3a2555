"""Dividing a function's keyword options between the dataset and everything else."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hf_dwm.api.options import DatasetOptions
from hf_dwm.keys.key import Key

if TYPE_CHECKING:
    from hf_dwm.data.selection import DatasetSelection


def split_options(
    options: Mapping[str, Any], key: Key | None = None
) -> tuple[DatasetSelection, dict[str, Any]]:
    """Return the dataset's selection and the other options that are set.

    A key supplies the columns and layout options that it was created with.
    """
    from hf_dwm.data.selection import DatasetSelection

    others = {name: value for name, value in options.items() if value is not None}
    selection = {
        name: others.pop(name) for name in DatasetOptions.__optional_keys__ & others.keys()
    }
    stored_options = key.content.dataset_options if key else {}
    return DatasetSelection(**selection).with_defaults(stored_options), others
