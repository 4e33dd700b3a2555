"""Verifying a fixed list of Hub models, one at a time and resumably."""

import json
import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import huggingface_hub

from hf_dwm.errors import InputError, reraise_as_input_error
from hf_dwm.evidence.rendering import render_template
from hf_dwm.evidence.summary import Summary
from hf_dwm.evidence.verifier import MAX_SUSPECTS, UNUSABLE_KIND, VerificationOptions, Verifier
from hf_dwm.keys.key import Key
from hf_dwm.scoring.label_matching import match_labels_by_name
from hf_dwm.serialization.records import to_canonical_json
from hf_dwm.utils.filesystem import (
    PRIVATE_SIGNATURE,
    atomic_output_directory,
    check_directories_empty,
    get_private_directory,
    write_private_file,
)

logger = logging.getLogger(__name__)

PLAN_FILE = "scan.json"
REPORT_FILE = "scan.md"
DEFAULT_TASK = "image-classification"
MAX_CONFIG_BYTES = 16 << 20


@dataclass(frozen=True)
class SearchFilter:
    """The search options of `hf_dwm.scan`."""

    task: str | None
    author: str | None
    base_model: str | None
    trained_on: str | None
    match_classes: bool
    limit: int

    def find_models(self, classes: Sequence[str]) -> list[str]:
        if not any((self.task, self.author, self.base_model, self.trained_on, self.match_classes)):
            return []
        if not 1 <= self.limit <= MAX_SUSPECTS:
            raise InputError(f"`limit` must be from 1 to {MAX_SUSPECTS}, got {self.limit}.")
        tags = {"base_model": self.base_model, "dataset": self.trained_on}
        with reraise_as_input_error("Can't search the Hub", "Check the network, or give `models`."):
            results = huggingface_hub.list_models(
                filter=[f"{name}:{value}" for name, value in tags.items() if value],
                author=self.author,
                pipeline_tag=self.task or (DEFAULT_TASK if self.match_classes else None),
                sort="downloads",
                limit=self.limit,
            )
            names = [result.id for result in results]
        return [name for name in names if not self.match_classes or _has_classes(name, classes)]


@dataclass(frozen=True)
class ScanResult:
    """What `scan` found.

    Attributes:
        summaries: Each model's public report, in the order of the list. That of model n is saved
            in the subdirectory `n` of `out`, and its evidence in that of the private directory.
        report: A Markdown page with the table of all models.
    """

    summaries: list[Summary]
    report: Path

    @property
    def detected(self) -> list[Summary]:
        """The summaries whose verdict is "detected"."""
        return [summary for summary in self.summaries if summary.verdict == "detected"]


def run_scan(
    key: Key,
    directory: Path,
    models: Sequence[str],
    search: SearchFilter,
    max_gigabytes: float,
    options: VerificationOptions,
) -> ScanResult:
    private_directory = get_private_directory(directory)
    names = _load_or_fix_list(key, directory, models, search, options)
    verifier, summaries = Verifier(key, names, options), []
    for number, name in enumerate(names, 1):
        report_directory = directory / str(number)
        # An unusable model gave no result, and its cause may have been temporary.
        if (
            report_directory.exists()
            and Summary.read(report_directory).suspect.kind == UNUSABLE_KIND
        ):
            shutil.rmtree(report_directory)
        if not report_directory.exists():
            logger.info("Model %d of %d.", number, len(names))
            try:
                with _download_temporarily(name, max_gigabytes) as revision:
                    report = verifier.verify_suspect(revision)
            except InputError as error:
                report = verifier.skip_suspect(name, error)
            shutil.rmtree(private_directory / str(number), ignore_errors=True)
            with atomic_output_directory(report_directory) as staging_directory:
                report.save(staging_directory, private_directory / str(number))
        summaries.append(Summary.read(report_directory))
    (directory / REPORT_FILE).write_text(render_template(REPORT_FILE, reports=summaries), "utf-8")
    return ScanResult(summaries, directory / REPORT_FILE)


def _load_or_fix_list(
    key: Key,
    directory: Path,
    models: Sequence[str],
    search: SearchFilter,
    options: VerificationOptions,
) -> list[str]:
    """Return the list that an earlier call with the same arguments saved, or save a new one."""
    path = get_private_directory(directory) / PLAN_FILE
    arguments = [
        key.fingerprint,
        len(key.copies),
        list(models),
        asdict(search),
        vars(options) | {"processor": str(options.processor)},
    ]
    if not path.exists():
        check_directories_empty(directory, path.parent)
        names = list(dict.fromkeys([*models, *search.find_models(key.classes)]))
        if not names:
            raise InputError("There is no model to scan. Give `models`, or widen the search.")
        Verifier(key, names, options)  # Nothing is saved for arguments that it rejects.
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        write_private_file(path, to_canonical_json([PRIVATE_SIGNATURE, arguments, names]))
    with reraise_as_input_error(f"Can't read {path}", "Use a new output directory."):
        _, stored_arguments, names = json.loads(path.read_bytes())
    if stored_arguments != arguments:
        raise InputError(
            f"{directory} holds a scan with another key, record of copies or options. Use a new "
            "directory."
        )
    return list(names)


@contextmanager
def _download_temporarily(name: str, max_gigabytes: float) -> Iterator[str]:
    """Yield `id@commit`, and afterwards delete the model's cache entry if it is new."""
    repo_id, _, revision = name.partition("@")
    with reraise_as_input_error(f"Can't look up {name!r} on the Hub", "Check the id and access."):
        info = huggingface_hub.model_info(repo_id, revision=revision or None, files_metadata=True)
    sizes = [
        sum(file.size or 0 for file in info.siblings or () if file.rfilename.endswith(suffix))
        for suffix in (".safetensors", ".bin")
    ]
    if (gigabytes := (sizes[0] or sizes[1]) / 1e9) > max_gigabytes:
        raise InputError(
            f"Its weights take {gigabytes:.2g} GB, over max_gigabytes={max_gigabytes:g}"
        )
    was_cached = isinstance(
        huggingface_hub.try_to_load_from_cache(repo_id, "config.json", revision=info.sha), str
    )
    try:
        yield f"{repo_id}@{info.sha}"
    finally:
        if not was_cached and Path(huggingface_hub.constants.HF_HUB_CACHE).is_dir():
            huggingface_hub.scan_cache_dir().delete_revisions(str(info.sha)).execute()


def _has_classes(name: str, classes: Sequence[str]) -> bool:
    """Return whether the model's configuration names at least half of `classes`."""
    try:
        with huggingface_hub.HfFileSystem().open(f"{name}/config.json") as file:
            config = json.loads(file.read(MAX_CONFIG_BYTES))
        labels = map(str, config.get("label_names") or config["id2label"].values())
    except OSError, ValueError, LookupError, AttributeError, TypeError:
        return False
    named = [label for label in labels if not label.startswith("LABEL_")]
    return 2 * len(set(match_labels_by_name(named, classes).values())) >= len(classes)
