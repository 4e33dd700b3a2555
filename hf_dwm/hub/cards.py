"""Dataset and model cards: the owner's text and metadata, plus one generated section."""

import json
import re
from pathlib import Path

from huggingface_hub import DatasetCard, RepoCard

from hf_dwm.data.layouts.cards import load_card

GENERATED_SECTION = re.compile(r"<!-- hf_dwm -->.*?<!-- /hf_dwm -->\n?", re.DOTALL)
TAG = "hf_dwm"


def read_card(path: Path | None) -> RepoCard:
    """Parse the card at `path`, keeping all its fields. An absent file gives an empty card.

    Raises:
        InputError: The front matter is malformed.
    """
    return load_card(path) if path and path.exists() else DatasetCard("---\n{}\n---\n")


def merge_cards(card: RepoCard, fallback: RepoCard) -> None:
    """Add the metadata fields of `fallback` that `card` lacks, and its text if `card` has none."""
    card.data = type(card.data)(**(fallback.data.to_dict() | card.data.to_dict()))
    if not card.text.strip():
        card.text = fallback.text


def set_generated_section(card: RepoCard, section: str) -> None:
    """Append `section` to `card` in place of any earlier generated section, and tag the card."""
    tags = card.data.get("tags", [])
    tags = tags if isinstance(tags, list) else [tags]
    card.data["tags"] = tags if TAG in tags else [*tags, TAG]
    own_text = GENERATED_SECTION.sub("", card.text).rstrip()
    card.text = f"{own_text}\n\n<!-- hf_dwm -->\n{section}<!-- /hf_dwm -->\n"


def add_model_metadata(card: RepoCard, model_directory: Path) -> None:
    """Set the fields by which the Hub loads a model, unless `card` has them."""
    if (model_directory / "adapter_config.json").exists():
        library_name = "peft"
    else:
        config = json.loads((model_directory / "config.json").read_bytes())
        library_name = "transformers" if "model_type" in config else "timm"
    card.data["library_name"] = card.data.get("library_name", library_name)
    card.data["pipeline_tag"] = card.data.get("pipeline_tag", "image-classification")


def has_gating_fields(card: RepoCard) -> bool:
    """Return whether `card` defines an access request form."""
    return any(field.startswith("extra_gated_") for field in card.data.to_dict())
