"""Dataset cards and `dataset_info.json`: the splits that they declare, and their stale entries."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import DatasetCard

from hf_dwm.errors import InputError, reraise_as_input_error

CARD_NAME = "README.md"
INFO_NAMES = ("dataset_info.json", "dataset_infos.json")
# `download_checksums` has the name and the size of each original file.
CHECKSUM_KEYS = ("download_checksums",)
SIZE_KEYS = ("splits", "download_size", "dataset_size", "size_in_bytes")


def load_card(path: Path) -> DatasetCard:
    """Parses a dataset card.

    Raises:
        InputError: Its front matter is malformed.
    """
    with reraise_as_input_error(f"Can't read {path}", "Correct its YAML front matter."):
        text = path.read_bytes().decode("utf-8-sig", "surrogateescape")
        return DatasetCard(text if text.lstrip().startswith("---") else f"---\n{{}}\n---\n{text}")


def select_config(root: Path, named: str | None) -> dict[str, Any] | None:
    """Returns the configuration `named`, or the default one, of those in the card in `root`.

    Raises:
        InputError: There is no such configuration, or several and no default.
    """
    path = root / CARD_NAME
    declared = (load_card(path).data.get("configs") if path.is_file() else None) or []
    with reraise_as_input_error(
        f"Can't read the configs in {path}", "Make them a list of mappings."
    ):
        configs = {config.get("config_name", "default"): config for config in declared}
    if not configs and named in (None, "default"):
        return None
    defaults = [name for name, config in configs.items() if config.get("default")]
    name = named or next(
        iter(defaults or configs if defaults or len(configs) == 1 else ["default"])
    )
    if name not in configs:
        present = ", ".join(map(repr, configs)) or "none"
        raise InputError(
            f"{root} has no config {name!r} (configs in {CARD_NAME}: {present}). Name one with "
            "config or --config, or give the directory of the config."
        )
    return dict(configs[name])


def edit_card(path: Path, edit: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Replaces the front matter of a card with the result of `edit`, if that differs."""
    card = load_card(path)
    original = card.data.to_dict()
    edited = edit(original)
    if edited != original:
        card.data = type(card.data)(**edited)
        path.write_bytes(str(card).encode("utf-8", "surrogateescape"))


def remove_stale_entries(path: Path, is_resized: bool, config: str | None) -> None:
    """Removes what a card or an info file says about the original files.

    `datasets` computes the removed entries again when it loads the dataset.

    Args:
        path: A card, or a file named as in `INFO_NAMES`.
        is_resized: Whether rows were dropped.
        config: The only configuration that the output has, if any was selected.
    """
    stale = CHECKSUM_KEYS + (SIZE_KEYS if is_resized else ())

    content = path.read_bytes()
    if config is None and not any(key.encode() in content for key in stale):
        return

    def clean_info(info: Any) -> Any:
        if isinstance(info, list):
            return [clean_info(item) for item in filter(is_selected, info)]
        return {key: value for key, value in info.items() if key not in stale}

    def is_selected(entry: dict[str, Any]) -> bool:
        return config in (None, entry.get("config_name", "default"))

    def clean_front_matter(data: dict[str, Any]) -> dict[str, Any]:
        data = dict(data)
        if data.get("dataset_info"):
            data["dataset_info"] = clean_info(data["dataset_info"])
        if data.get("configs"):
            data["configs"] = list(filter(is_selected, data["configs"]))
        return data

    with reraise_as_input_error(f"Can't read {path.name}", "Correct the file, or remove it."):
        if path.name == CARD_NAME:
            edit_card(path, clean_front_matter)
            return
        original = json.loads(content)
        edited = (
            clean_info(original)
            if path.name == INFO_NAMES[0]
            else {name: clean_info(info) for name, info in original.items()}
        )
    if edited != original:
        path.write_text(json.dumps(edited, indent=2))
