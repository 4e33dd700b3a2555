"""Output paths and atomic writes. Private files go beside an output, never into it."""

import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from PIL import Image, PngImagePlugin

from hf_dwm.errors import InputError, reraise_as_input_error

# Private files hold this text in their first bytes, by which marking and uploads reject them.
PRIVATE_SIGNATURE = "hf_dwm_private"


def get_private_directory(output_directory: Path) -> Path:
    output_directory = Path(os.path.abspath(output_directory))
    return output_directory.with_name(f"{output_directory.name}.private")


def write_private_file(path: Path, content: bytes) -> None:
    """Replace `path` atomically with a file of mode 0600, and sync it to disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temporary_path = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary_path, path)
    finally:
        Path(temporary_path).unlink(missing_ok=True)
    if os.name == "posix":
        directory_descriptor = os.open(path.parent, os.O_RDONLY)
        os.fsync(directory_descriptor)
        os.close(directory_descriptor)


def write_private_image(image: Image.Image, path: Path) -> None:
    """Write a PNG that holds `PRIVATE_SIGNATURE`."""
    metadata, buffer = PngImagePlugin.PngInfo(), io.BytesIO()
    metadata.add_text(PRIVATE_SIGNATURE, "")
    image.save(buffer, "PNG", pnginfo=metadata, compress_level=1)
    write_private_file(path, buffer.getvalue())


@contextmanager
def atomic_output_directory(output_directory: Path) -> Iterator[Path]:
    """Yield an empty staging directory, which becomes `output_directory` unless the body raises."""
    staging_directory = output_directory.with_name(f".{output_directory.name}.unfinished")
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir(parents=True)
    try:
        yield staging_directory
        staging_directory.replace(output_directory)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


@contextmanager
def lock_output_directory(output_directory: Path) -> Iterator[None]:
    """Exclude other runs. The operating system releases the lock of a killed process."""
    directory = Path(os.path.abspath(output_directory))
    directory.parent.mkdir(parents=True, exist_ok=True)
    path = directory.with_name(f".{directory.name}.lock")
    lock = FileLock(path, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another run is writing {output_directory}. Wait, or use another `out`."
        ) from None
    try:
        yield
    finally:
        with suppress(OSError):  # `filelock` rejects a lock file that was unlinked meanwhile.
            path.unlink()
        lock.release()


def check_directories_empty(*directories: Path) -> None:
    for directory in directories:
        if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
            raise InputError(
                f"{directory} already exists, and nothing is overwritten. Use another name, or "
                "remove it."
            )


def check_directories_writable(*directories: Path) -> None:
    """Raise unless a file can be created in each directory, or in its nearest existing ancestor."""
    for directory in directories:
        path = directory.absolute()
        existing = next(ancestor for ancestor in (path, *path.parents) if os.path.lexists(ancestor))
        with reraise_as_input_error(f"Can't write to {directory}", "Choose a writable directory."):
            tempfile.TemporaryFile(dir=existing).close()


def check_not_inside(path: Path | None, directory: Path, message: str) -> None:
    if path is not None and path.resolve().is_relative_to(directory.resolve()):
        raise InputError(message)
