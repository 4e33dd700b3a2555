"""Inferring which directory levels of an image directory name the splits and the classes."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from hf_dwm.data.selection import DatasetSelection
from hf_dwm.data.splits import (
    HELD_OUT_SPLITS,
    TRAINING_SPLIT,
    UNASSIGNED_SPLIT,
    find_standard_split,
    is_split_keyword,
    map_split_names,
)
from hf_dwm.errors import InputError

Directory = tuple[str, ...]

MAX_ILLUSTRATIONS = 50
MAX_LISTED_NAMES = 6
ILLUSTRATION_NAME = re.compile(r"assets?|docs?|documentation|figures|figs|static|media", re.I)
# Names that group files by origin or by format, and not by class.
GROUP_NAME = re.compile(
    r"(session|batch|part|shard|chunk|fold|day|run|take|cam|camera|video|clip|seq|sequence|patient"
    r"|subject|site|set|images?|archive|data)[ _-]?\d+|\d{4}-\d\d(-\d\d)?"
    r"|images?|imgs?|photos?|jpe?g|png|data",
    re.IGNORECASE,
)


def find_illustration_directories(counts: Mapping[Directory, int]) -> set[Directory]:
    """Returns the directories whose few images illustrate the documentation.

    Args:
        counts: The number of images directly in each directory.
    """
    found = {
        directory
        for directory, count in counts.items()
        if count < MAX_ILLUSTRATIONS
        and (not directory or ILLUSTRATION_NAME.fullmatch(directory[0]))
    }
    remaining = [count for directory, count in counts.items() if directory not in found]
    if not remaining:
        return set()
    # A class of that name has about as many images as the other classes.
    mean = sum(remaining) / len(remaining)
    return {directory for directory in found if not directory or counts[directory] <= mean / 2}


def is_class_name(name: str) -> bool:
    """Returns whether a directory name is none of those known to name something else."""
    return not (
        find_standard_split(name) or GROUP_NAME.fullmatch(name) or ILLUSTRATION_NAME.fullmatch(name)
    )


def format_names(names: Iterable[str]) -> str:
    """Returns the first distinct names in sorted order, for a message."""
    distinct = sorted(set(names))
    listed = ", ".join(map(repr, distinct[:MAX_LISTED_NAMES]))
    return listed + (f", ... ({len(distinct):,} in all)" if distinct[MAX_LISTED_NAMES:] else "")


def format_option(name: str, value: object) -> str:
    """Returns an option as a keyword argument and as a command-line flag."""
    return f"{name}={value!r} (--{name.replace('_', '-')}={value})"


def _get_component(directory: Directory, level: int) -> str | None:
    if not 0 < abs(level) <= len(directory):
        return None
    return directory[level - 1 if level > 0 else level]


@dataclass(frozen=True)
class Hierarchy:
    """The directories that hold images, read as splits and classes. Level 1 is the top level.

    Attributes:
        directories: The path components of each directory that directly contains images.
        selection: The user's options.
        has_label_file: Whether the classes come from a file, and so from no directory.
    """

    directories: Collection[Directory]
    selection: DatasetSelection
    has_label_file: bool

    @cached_property
    def split_level(self) -> int:
        """The level that names the splits, or 0.

        Raises:
            InputError: A level can be read both as splits and as classes.
        """
        if self.selection.split_level is not None:
            self._check_level("split_level", self.selection.split_level, 0)
            return self.selection.split_level
        verdicts = {
            level: self._is_split_level(level)
            for level in self._levels
            if level != self.selection.class_level
        }
        if accepted := [level for level, verdict in verdicts.items() if verdict]:
            return max(accepted, key=lambda level: len(self._list_standard_splits(level)))
        for level in (level for level, verdict in verdicts.items() if verdict is None):
            names = self._list_names(level)
            is_leaf = all(len(directory) <= level for directory in self.directories)
            as_splits = format_option("split_level", level)
            if is_leaf and not self.has_label_file:
                as_splits += f" with {format_option('class_level', level)}"
                names = set(filter(find_standard_split, names))
            raise InputError(
                f"The directories {format_names(self._list_names(level))} can be read in two "
                f"ways. If {format_names(names)} are splits, pass {as_splits}. If no directory is "
                f"a split, pass {format_option('split_level', 0)}."
            )
        return 0

    @cached_property
    def splits(self) -> dict[Directory, str]:
        """The split of each directory. Empty if no level names the splits."""
        level = self.split_level
        if not level:
            return {}
        parents = self._list_split_parents(level)
        names = {}
        for directory in self.directories:
            name = _get_component(directory, level)
            if level == self.selection.class_level:
                name = name if name and find_standard_split(name) else TRAINING_SPLIT
            elif name is None or (parents and directory[: level - 1] not in parents):
                name = next(filter(self._is_held_out_name, directory), UNASSIGNED_SPLIT)
            elif directory[level + 1 :] and self._is_held_out_name(directory[-1]):
                is_class = self.selection.class_level in (-1, len(directory))
                name = (
                    directory[-1] if directory[:-1] in self.directories and not is_class else name
                )
            names[directory] = name
        mapping = map_split_names(names.values(), self.selection.split)
        return {directory: mapping[name] for directory, name in names.items()}

    def find_classes(self, training: Collection[Directory]) -> dict[Directory, str | None]:
        """Returns the class of each directory, from the level that names the training classes.

        Args:
            training: The directories that hold the training rows.

        Raises:
            InputError: Several levels may name the classes.
        """
        level = self.selection.class_level
        if level is None:
            level = self._infer_class_level(training)
        else:
            self._check_level("class_level", level, -len(self._levels))
        labels = {directory: _get_component(directory, level) for directory in training}
        classes = set(labels.values())
        for directory in self.directories:
            if directory not in labels:
                # Other splits may be nested differently, or hold unlabeled images.
                parts = [
                    name for index, name in enumerate(directory, 1) if index != self.split_level
                ]
                known = (
                    name for name in (_get_component(directory, level), *parts) if name in parts
                )
                labels[directory] = next((name for name in known if name in classes), None)
        return labels

    @cached_property
    def _levels(self) -> range:
        return range(1, max(map(len, self.directories), default=0) + 1)

    def _check_level(self, option: str, level: int, minimum: int) -> None:
        if not minimum <= level <= len(self._levels) or level == 0 != minimum:
            raise InputError(
                f"{option}={level} names no directory level. The top level is 1, and the images "
                f"are at most {len(self._levels)} directories deep."
            )

    def _is_held_out_name(self, name: str) -> bool:
        return is_split_keyword(name) and find_standard_split(name) in HELD_OUT_SPLITS

    def _list_names(self, level: int, directories: Iterable[Directory] | None = None) -> set[str]:
        directories = self.directories if directories is None else directories
        return set(filter(None, (_get_component(directory, level) for directory in directories)))

    def _list_standard_splits(self, level: int) -> set[str]:
        return set(filter(None, map(find_standard_split, self._list_names(level))))

    def _list_split_parents(self, level: int) -> set[Directory]:
        names = set(filter(find_standard_split, self._list_names(level)))
        return {
            directory[: level - 1]
            for directory in self.directories
            if _get_component(directory, level) in names
        }

    def _is_split_level(self, level: int) -> bool | None:
        """Returns None if the level can be read both as splits and as classes."""
        parents = self._list_split_parents(level)
        subdirectories = defaultdict(set)
        for directory in self.directories:
            if len(directory) >= level and directory[: level - 1] in parents:
                subdirectories[directory[level - 1]].add(directory[level:])
        named = set(filter(find_standard_split, subdirectories))
        others = subdirectories.keys() - named
        if not named:
            return self.selection.split in self._list_names(level)
        if not others or self.selection.split in subdirectories.keys() - {TRAINING_SPLIT}:
            return True
        keywords = set(filter(is_split_keyword, named))
        nested = {name for name, children in subdirectories.items() if len(children) > 1}
        has_several = len(set(map(find_standard_split, named))) > 1
        is_minority = len(others) > max(len(named), 2)
        if nested & named:
            if nested.isdisjoint(others) or (has_several and not is_minority):
                return True
            return False if is_minority and not any(map(self._is_held_out_name, named)) else None
        if has_several and not is_minority:
            return self.has_label_file or None
        if any(map(self._is_held_out_name, keywords)):
            return None
        return False

    def _infer_class_level(self, training: Collection[Directory]) -> int:
        candidates = [
            level
            for level in self._levels
            if level != self.split_level and self._has_branches(level, training)
        ]
        candidates = [
            level
            for level in candidates
            if not all(map(GROUP_NAME.fullmatch, self._list_names(level, training)))
        ] or candidates
        if not candidates:
            return 0
        # A subdirectory beside the images of a class is a part of that class.
        direct = {directory for directory in training if len(directory) == candidates[0]}
        if len(candidates) == 1 or all(
            directory[: candidates[0]] in direct
            for directory in training
            if len(directory) > candidates[0]
        ):
            return candidates[0]
        readings = [
            f"For the classes {format_names(self._list_names(level, training))}, pass "
            f"{format_option('class_level', level)}."
            for level in (
                level
                if all(len(directory) >= level for directory in training) or index == 0
                else -1
                for index, level in enumerate(candidates)
            )
        ]
        raise InputError(
            f"Several directory levels may name the classes. {' '.join(dict.fromkeys(readings))}"
        )

    def _has_branches(self, level: int, training: Collection[Directory]) -> bool:
        """Returns whether some directory has several subdirectories at `level`."""
        children = defaultdict(set)
        for directory in training:
            if len(directory) >= level:
                parents = enumerate(directory[: level - 1], 1)
                parent = tuple(name for index, name in parents if index != self.split_level)
                children[parent].add(directory[level - 1])
        return any(len(names) > 1 for names in children.values())
