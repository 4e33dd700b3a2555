"""Uploads to the Hub, each from a staging directory that holds only the allowed files."""

import logging
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError

from hf_dwm.data.layouts.cards import CARD_NAME
from hf_dwm.data.layouts.index import SkippedFiles, scan_directory
from hf_dwm.errors import MAX_CAUSE_LENGTH, InputError, reraise_as_input_error
from hf_dwm.evidence import rendering
from hf_dwm.evidence.summary import Summary
from hf_dwm.hub import cards
from hf_dwm.hub.allow_list import MAX_UPLOAD_FILES, SHARDING_REMEDY, check_upload_files
from hf_dwm.hub.checks import check_not_private
from hf_dwm.hub.repository import RepositoryUpload
from hf_dwm.schemes.base import ArtifactKind

MAX_LOGGED_NAMES = 5

logger = logging.getLogger(__name__)


def list_candidate_files(directory: Path) -> set[str]:
    """Return the relative paths of the visible files in `directory`.

    Raises:
        InputError: There are more files than a repository can hold, or one of them is private.
    """
    skipped = SkippedFiles()
    names = set(islice(scan_directory(directory, skipped), MAX_UPLOAD_FILES + 1))
    if len(names) > MAX_UPLOAD_FILES:
        raise InputError(
            f"{directory} has over {MAX_UPLOAD_FILES:,} files, the limit for one Hub repository. "
            f"{SHARDING_REMEDY}"
        )
    for name in sorted(names):
        check_not_private(directory / name)
    for line in skipped.format_lines():
        logger.warning("%s", line)
    return names


@contextmanager
def stage_files(
    kind: ArtifactKind, directory: Path, candidates: set[str], allowed: Collection[str]
) -> Iterator[Path]:
    """Yield a temporary directory of symbolic links to the card and the `allowed` candidates."""
    names = candidates.intersection([*allowed, CARD_NAME])
    check_upload_files(kind, directory, names)
    if omitted := sorted(candidates - names):
        logger.warning(
            "Not uploading %d file(s) that are not part of the marked %s: %s",
            len(omitted),
            kind,
            ", ".join(map(repr, omitted[:MAX_LOGGED_NAMES])),
        )
    with tempfile.TemporaryDirectory() as temporary_name:
        staging_directory = Path(temporary_name)
        for name in names:
            (staging_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (staging_directory / name).symlink_to((directory / name).absolute())
        yield staging_directory


def upload_marked(
    staging_directory: Path, kind: ArtifactKind, commitment: str | None, repo_id: str, public: bool
) -> str:
    """Upload the result of `stage_files`, with a notice in the card if `commitment` is given."""
    section = commitment and rendering.render_template(f"{kind}.md", commitment=commitment)
    return _upload_directory(staging_directory, kind, section, repo_id, public)


def upload_report(summary: Summary, repo_id: str, public: bool) -> str:
    """Render a report from its public fields alone, upload it, and return the repository's URL."""
    with tempfile.TemporaryDirectory() as temporary_name:
        rendering.write_report_pages(summary, Path(temporary_name))
        section = (Path(temporary_name) / "report.md").read_text("utf-8")
        return _upload_directory(Path(temporary_name), "dataset", section, repo_id, public)


def _upload_directory(
    staging_directory: Path, kind: ArtifactKind, section: str | None, repo_id: str, public: bool
) -> str:
    api = HfApi()
    card_path = staging_directory / CARD_NAME
    card = cards.read_card(card_path)
    card_path.unlink(missing_ok=True)  # Writing through the link would edit the owner's file.
    names = scan_directory(staging_directory, SkippedFiles())
    files = {name: staging_directory / name for name in names}
    with _reraise_hub_error(
        f"Can't open the repository {repo_id}", "Check the name, and log in with write access."
    ):
        url = api.create_repo(repo_id, repo_type=kind, private=not public, exist_ok=True)
        repo_id = url.repo_id  # The Hub adds the user's namespace to a bare name.
        get_info = api.dataset_info if kind == "dataset" else api.model_info
        info = get_info(repo_id, expand=["private", "gated"])
        if not public and not info.private:  # `private=True` does not alter an existing repository.
            raise InputError(
                f"{repo_id} is public. Make it private, use a new name, or pass `public=True` "
                "(--public)."
            )
        upload = RepositoryUpload(api, repo_id, kind, files)
        upload.check_history()
        has_card = api.file_exists(repo_id, CARD_NAME, repo_type=kind)
        remote_card = cards.read_card(
            Path(api.hf_hub_download(repo_id, CARD_NAME, repo_type=kind)) if has_card else None
        )
        # Gating is a repository setting, which the card's request form does not turn on.
        is_gating_new = cards.has_gating_fields(card) and not cards.has_gating_fields(remote_card)
        if is_gating_new and not info.gated:
            api.update_repo_settings(repo_id, gated="manual", repo_type=kind)
    with _reraise_hub_error(f"The upload to {repo_id} failed", "Publish again to resume it."):
        cards.merge_cards(card, remote_card)
        if kind == "model":
            cards.add_model_metadata(card, staging_directory)
        if section:
            cards.set_generated_section(card, section)
        if card.text or card.data.to_dict():
            card.save(card_path)
            files[CARD_NAME] = card_path
        commit = api.upload_folder(
            repo_id=repo_id,
            repo_type=kind,
            folder_path=staging_directory,
            commit_message=upload.commit_title,
        )
        upload.check_complete(commit.oid)
    return str(url)


@contextmanager
def _reraise_hub_error(subject: str, remedy: str) -> Iterator[None]:
    """Quote the server's own text, which is not in the first line of the client's error."""
    with reraise_as_input_error(subject, remedy):
        try:
            yield
        except HfHubHTTPError as error:
            text = (error.server_message or error.response.reason_phrase)[:MAX_CAUSE_LENGTH]
            status = error.response.status_code
            raise InputError(f"{subject} (HTTP {status}: {text!r}). {remedy}") from error
