"""The unfinished output of `mark`, which a later run with the same input resumes."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hf_dwm.utils.filesystem import check_directories_empty, lock_output_directory

INNER_DIRECTORY = ".hf_dwm-unfinished"
IGNORED_NAMES = (INNER_DIRECTORY, "lost+found")


class StagingArea:
    """A private work directory beside the output, and a hidden directory for the data.

    The data of a new output is renamed into position at once. An existing output directory may be
    a mount point, which can't be replaced, so its data is staged inside it and moved up.
    """

    def __init__(self, output_directory: Path) -> None:
        self.output_directory = output_directory
        self.work_directory = output_directory.with_name(f".{output_directory.name}.unfinished")
        self._moving_marker = self.work_directory / "moving"
        self._is_inside = output_directory.exists()
        self.data_directory = (
            output_directory / INNER_DIRECTORY if self._is_inside else self.work_directory / "data"
        )

    @contextmanager
    def lock_output(self) -> Iterator[None]:
        with lock_output_directory(self.output_directory):
            if not self._moving_marker.exists():
                self._check_output_empty()
            yield

    def start_run(self, job_id: str) -> None:
        """Keep the work of an earlier run only if it had the same `job_id`."""
        stamp = self.work_directory / f"input-{job_id}"
        if stamp.exists() and self._moving_marker.exists() and self._is_inside:
            self.data_directory.mkdir(exist_ok=True)
            _move_entries(self.output_directory, self.data_directory)
            self._moving_marker.unlink()
        self._check_output_empty()
        if not (stamp.exists() and self.data_directory.exists()):
            self.discard_work()
        self.work_directory.mkdir(0o700, exist_ok=True)
        self.data_directory.mkdir(exist_ok=True)
        stamp.touch()

    def publish_output(self) -> None:
        if self._is_inside:
            self._moving_marker.touch()
            _move_entries(self.data_directory, self.output_directory)
        else:
            self.data_directory.rename(self.output_directory)
        self.discard_work()

    def discard_work(self) -> None:
        for directory in (self.output_directory / INNER_DIRECTORY, self.work_directory):
            if directory.exists():
                shutil.rmtree(directory)

    def _check_output_empty(self) -> None:
        if not self.output_directory.is_dir() or any(_iterate_names(self.output_directory)):
            check_directories_empty(self.output_directory)


def _iterate_names(directory: Path) -> Iterator[str]:
    with os.scandir(directory) as entries:
        yield from (entry.name for entry in entries if entry.name not in IGNORED_NAMES)


def _move_entries(source: Path, target: Path) -> None:
    while any(_iterate_names(source)):  # A listing may omit entries while its directory changes.
        for name in _iterate_names(source):
            (source / name).rename(target / name)
