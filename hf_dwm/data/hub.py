"""Hub datasets: loading them, and storing them as Parquet shards with their documentation."""

import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from datasets.exceptions import DatasetGenerationError, DatasetNotFoundError
from huggingface_hub import HfApi, HfFileSystem, hf_hub_download
from huggingface_hub.errors import RepositoryNotFoundError

from hf_dwm.data import dataset_adapters
from hf_dwm.data.columns import embed_image_bytes, is_image_type
from hf_dwm.data.layouts.archives import get_cache_path, get_cached_directory
from hf_dwm.data.layouts.cards import CARD_NAME, edit_card
from hf_dwm.data.layouts.index import is_hidden
from hf_dwm.data.selection import DatasetSelection
from hf_dwm.errors import InputError
from hf_dwm.utils.progress import show_progress

SHARD_BYTES = 400 << 20
DOWNLOAD_THREADS = 8
MAX_CAUSE_CHARACTERS = 500
DOCUMENTATION_NAME = re.compile(
    r".*\.(md|rst|pdf|bib|cff)"
    r"|(licen[cs]e|copying|copyright|notice|readme|citation|authors|credits|attribution|changelog"
    r"|terms|datasheet|acknowledge?ments?)([_-][\w.-]*?)?(\.(txt|html))?",
    re.IGNORECASE,
)


@contextmanager
def _report_hub_errors(repo_id: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        origin = (isinstance(error, DatasetGenerationError) and error.__cause__) or error
        text = " ".join(str(origin).split())[:MAX_CAUSE_CHARACTERS].rstrip(".")
        cause = f"{type(origin).__name__}: {text}"
        if isinstance(error, DatasetNotFoundError | RepositoryNotFoundError):
            raise InputError(
                f"{repo_id!r} is neither a path nor an accessible Hub dataset ({cause}). Check "
                "the spelling and the revision, and log in if it is private or gated."
            ) from error
        raise InputError(f"Can't load the Hub dataset {repo_id!r} ({cause}).") from error


def load_from_hub(repo_id: str, selection: DatasetSelection, streaming: bool) -> Any:
    """Loads a Hub dataset as `datasets` resolves it.

    A repository of image files is always downloaded, since streaming would request every file
    again on each pass.

    Raises:
        InputError: It can't be loaded. The message has the library's own text.
    """
    with _report_hub_errors(repo_id):
        builder = datasets.load_dataset_builder(
            repo_id, selection.config, revision=selection.revision
        )
        if builder.info.builder_name == "imagefolder":
            directory = _download_repository(repo_id, selection.revision)
            return datasets.load_dataset(str(directory), selection.config)
        if streaming:
            return builder.as_streaming_dataset()
        builder.download_and_prepare()
        return builder.as_dataset()


def _download_repository(repo_id: str, revision: str | None) -> Path:
    """Downloads the missing files with one request each; `snapshot_download` may send two."""
    commit = HfApi().dataset_info(repo_id, revision=revision).sha
    directory = get_cache_path((repo_id, commit))
    filesystem = HfFileSystem()
    prefix = f"datasets/{repo_id}@{commit}"

    def download_file(remote_path: str) -> None:
        file = Path(filesystem.resolve_path(remote_path).path)
        if is_hidden(file) or file.is_absolute() or (directory / file).exists():
            return
        temporary = (directory / file).with_name(f".{uuid.uuid4().hex}")
        temporary.parent.mkdir(parents=True, exist_ok=True)
        filesystem.get_file(remote_path, str(temporary))
        temporary.replace(directory / file)

    with ThreadPoolExecutor(DOWNLOAD_THREADS) as executor:
        paths = filesystem.find(prefix)
        downloads = executor.map(download_file, paths, buffersize=DOWNLOAD_THREADS)
        for _ in show_progress(downloads, "Downloading", len(paths), "file"):
            pass
    return directory


def download_as_shards(repo_id: str, selection: DatasetSelection) -> Path:
    """Returns a cached directory with a Hub dataset's rows as Parquet, and its documentation."""
    with _report_hub_errors(repo_id):
        info = HfApi().dataset_info(repo_id, revision=selection.revision)

    def write_directory(directory: Path) -> None:
        splits = load_from_hub(repo_id, replace(selection, revision=info.sha), streaming=False)
        (directory / "data").mkdir()
        for name, split in splits.items():
            write_shards(split, directory / "data", name)
        for file in (Path(sibling.rfilename) for sibling in info.siblings or ()):
            if DOCUMENTATION_NAME.fullmatch(file.name) and not is_hidden(file):
                with _report_hub_errors(repo_id):
                    cached = hf_hub_download(
                        repo_id, file.as_posix(), repo_type="dataset", revision=info.sha
                    )
                (directory / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(cached, directory / file)
        if (directory / CARD_NAME).exists():
            edit_card(directory / CARD_NAME, lambda data: _declare_shards(data, splits, selection))

    return get_cached_directory((repo_id, info.sha, selection.config), write_directory)


def _declare_shards(
    front_matter: dict[str, Any], splits: Iterable[str], selection: DatasetSelection
) -> dict[str, Any]:
    """Replaces the entries that describe the repository's own data files."""
    edited = {key: value for key, value in front_matter.items() if key != "dataset_info"}
    if "configs" in edited or selection.config:
        files = [
            {"split": name, "path": f"data/{name}-[0-9]*.parquet"} for name in map(str, splits)
        ]
        edited["configs"] = [{"config_name": selection.config or "default", "data_files": files}]
    return edited


def write_shards(dataset: datasets.Dataset, directory: Path, split: str) -> None:
    """Writes `dataset` as Parquet shards of about `SHARD_BYTES`, with all images embedded."""
    schema = dataset.features.arrow_schema
    tables = map(_embed_images, dataset_adapters.iterate_tables(dataset))
    table = next(tables, None)
    paths: list[Path] = []
    while table is not None or not paths:
        paths.append(directory / f"{split}-{len(paths):05}")
        size = 0
        with pq.ParquetWriter(paths[-1], schema) as writer:
            while table is not None and size < SHARD_BYTES:
                writer.write_table(table.cast(schema))
                size += table.nbytes
                table = next(tables, None)
    for path in paths:
        path.rename(f"{path}-of-{len(paths):05}.parquet")


def _embed_images(table: pa.Table) -> pa.Table:
    columns = [
        embed_image_bytes(column) if is_image_type(column.type) else column
        for column in table.columns
    ]
    return pa.Table.from_arrays(columns, schema=table.schema)
