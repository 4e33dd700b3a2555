"""Split names: which directory, file or cell names a split, and which split is for training."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable

from datasets.data_files import SPLIT_KEYWORDS

from hf_dwm.errors import InputError

TRAINING_SPLIT = "train"
HELD_OUT_SPLITS = ("validation", "test")
UNASSIGNED_SPLIT = "other"
SPLITS_BY_KEYWORD = {
    keyword: str(split) for split, keywords in SPLIT_KEYWORDS.items() for keyword in keywords
}


def extract_words(name: str) -> list[str]:
    """Returns the lowercase words of a name in snake case, camel case or plain text."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", unicodedata.normalize("NFKC", name))
    return [word.lower() for word in words]


def find_standard_split(name: str) -> str | None:
    """Returns the one standard split that a name such as `seg_train` or `val-000` mentions."""
    found = {SPLITS_BY_KEYWORD[word] for word in extract_words(name) if word in SPLITS_BY_KEYWORD}
    return found.pop() if len(found) == 1 else None


def is_split_keyword(name: str) -> bool:
    """Returns whether `name` is a split keyword, with at most a number added."""
    return "_".join(extract_words(name)) in SPLITS_BY_KEYWORD


def map_split_names(names: Iterable[str], selected: str | None) -> dict[str, str]:
    """Maps the names of directories, files or cells to split names.

    `Train`, `train-2` and a sole `seg_train` become `train`. `train_holdout` beside `train` stays
    a split of its own, as do the name `selected` and any name without a split keyword.
    """
    stems = {name: "_".join(extract_words(name)) for name in names}
    stems_by_split = defaultdict(set)
    for name, stem in stems.items():
        stems_by_split[find_standard_split(name)].add(stem)
    mapping = {}
    for name, stem in stems.items():
        standard = find_standard_split(name)
        if standard is None or (name == selected and name != standard):
            mapping[name] = name
        elif is_split_keyword(name) or len(stems_by_split[standard]) == 1:
            mapping[name] = stem if stem == selected else standard
        else:
            mapping[name] = stem
    return mapping


def get_training_split_name(splits: Collection[str], named: str | None) -> str:
    """Returns the split `named`, or else the training split.

    Raises:
        InputError: There is no such split. No other split is assumed, since it may be a test set.
    """
    for name in [named] if named else SPLIT_KEYWORDS[TRAINING_SPLIT]:
        if name in splits:
            return name
    present = ", ".join(map(repr, splits))
    raise InputError(
        f"There is no split {named or TRAINING_SPLIT!r}. Name the training split, one of "
        f"{present}, with split or --split."
    )


def list_held_out_split_names(splits: Collection[str], training: str | None) -> list[str]:
    """Returns the validation splits and then the test splits, except `training`."""
    return [
        name
        for standard in HELD_OUT_SPLITS
        for name in sorted(splits, key=len)
        if name != training and find_standard_split(name) == standard
    ]
