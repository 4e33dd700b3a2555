"""Publishing marked datasets, marked models and public reports."""

import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from hf_dwm.errors import InputError
from hf_dwm.keys.key import Key
from hf_dwm.utils.validation import validate_arguments

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict
    from transformers import Pipeline, PreTrainedModel

type Artifact = str | os.PathLike[str] | Dataset | DatasetDict | PreTrainedModel | Pipeline


@validate_arguments
def push_to_hub(
    artefact: Artifact,
    repo_id: str,
    *,
    key: Key | None = None,
    public: bool = False,
    notice: bool = True,
) -> str:
    """Upload a marked dataset, a marked model or a public report to the Hub.

    An output of `mark` or `train` has a private manifest, and only the files that it lists are
    uploaded, with the card. Of any other directory, only the dataset's or the model's own files
    and its documentation are uploaded. Calling the function again resumes an interrupted upload.

    Args:
        artefact: A directory written by `mark`, `train` or `Report.save`. With `key`, also any
            other dataset or model directory, a `Dataset`, a `DatasetDict`, or a transformers
            model or pipeline.
        repo_id: The repository, as `"namespace/name"` or `"name"`. It is created if needed.
        key: If given, the files to upload must test positive for this key's marks.
        public: Create the repository as public, or accept an existing public one.
        notice: Add a section to the card that states the watermark and its commitment.

    Returns:
        The URL of the repository.

    Raises:
        InputError: The artifact is unmarked, unfinished or changed since marking; its directory
            holds a private file or over 100,000 files; the repository is public while `public`
            is false, or has other data in its history; or the upload failed or is incomplete.

    Example:
        ```python
        marked = hf_dwm.mark("photos", key, "photos-marked")
        url = hf_dwm.push_to_hub(marked.out, "me/photos")
        ```
    """
    if isinstance(artefact, str | os.PathLike):
        return _push_directory(Path(artefact), repo_id, key, public, notice)
    if key is None:
        raise InputError("Pass `key`, so that the marks can be checked before the upload.")
    with tempfile.TemporaryDirectory() as temporary_name:
        directory = Path(temporary_name) / key.kind
        _save_artifact(artefact, directory)
        return _push_directory(directory, repo_id, key, public, notice)


def _save_artifact(
    artifact: Dataset | DatasetDict | PreTrainedModel | Pipeline, directory: Path
) -> None:
    from datasets import Dataset

    from hf_dwm.data.dataset_adapters import as_split_mapping
    from hf_dwm.data.hub import write_shards

    if hasattr(artifact, "save_pretrained"):
        artifact.save_pretrained(directory)
        return
    (directory / "data").mkdir(parents=True)
    for name, split in as_split_mapping(artifact, None).items():
        if not isinstance(split, Dataset):
            raise InputError(
                "`artefact` must be a directory, a Dataset, a DatasetDict, a transformers model or "
                f"a pipeline, got {type(split).__name__}. Use `mark` to write a stream's files."
            )
        write_shards(split, directory / "data", name)


def _push_directory(
    directory: Path, repo_id: str, key: Key | None, public: bool, notice: bool
) -> str:
    from hf_dwm.evidence.summary import SUMMARY_FILE, Summary
    from hf_dwm.hub import upload
    from hf_dwm.hub.allow_list import select_files
    from hf_dwm.hub.manifest import OutputManifest

    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory. If `mark` is writing it, let it finish.")
    directory = directory.resolve()
    candidates = upload.list_candidate_files(directory)
    manifest = OutputManifest.find(directory)
    if manifest is None and {SUMMARY_FILE, "report.html"} <= candidates:
        return upload.upload_report(Summary.read(directory), repo_id, public)
    if key is not None:
        kind = key.kind
    elif manifest is not None:
        manifest.check_unchanged(directory)
        kind, commitment = manifest.kind, manifest.commitment
    else:
        raise InputError(
            f"{directory} is not a finished output of `mark`, `train --key` or `verify --report`. "
            "Finish that command, or pass `key` (--key) so that the marks can be checked."
        )
    if manifest is not None and manifest.kind != kind:
        raise InputError(f"{directory} is a marked {manifest.kind}, and `key` is a {kind} key.")
    allowed = manifest.files if manifest else select_files(kind, directory, candidates)
    with upload.stage_files(kind, directory, candidates, allowed) as staging_directory:
        if key is not None:
            commitment = _detect_commitment(staging_directory, key)
        return upload.upload_marked(
            staging_directory, kind, commitment if notice else None, repo_id, public
        )


def _detect_commitment(directory: Path, key: Key) -> str:
    """Return the commitment of the copy whose marks the files in `directory` have."""
    if key.kind == "dataset":
        from hf_dwm.api.verification import trace

        finding = trace(directory, key).findings[0]
    else:
        from hf_dwm.api.verification import verify

        finding = verify(directory, key).findings[0]
    if finding.verdict != "detected":
        raise InputError(
            f"The marks of this key were not detected in the {key.kind}. Mark it before "
            "publishing it."
        )
    return key.compute_commitment(finding.copy)
