"""Checks on a Hub repository: its history before an upload, and its file list afterward."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.hf_api import RepoFile

from hf_dwm.errors import InputError
from hf_dwm.hub.allow_list import is_documentation
from hf_dwm.schemes.base import ArtifactKind

MAX_REVISIONS = 500
NON_DATA_FILES = (".gitattributes", ".gitignore", "report.json", "report.md", "report.html")


@dataclass(frozen=True)
class RepositoryUpload:
    """A set of local files and the repository that receives them.

    Attributes:
        api: The Hub client.
        repo_id: The full name of an existing repository, with its namespace.
        kind: The repository type.
        files: The local path of each file, by its path in the repository.
    """

    api: HfApi
    repo_id: str
    kind: ArtifactKind
    files: Mapping[str, Path]

    @cached_property
    def commit_title(self) -> str:
        """The prefix of this upload's commit titles, by which a rerun recognizes them."""
        sizes = [(name, path.stat().st_size) for name, path in self.files.items() if _is_data(name)]
        return f"Add files ({hashlib.sha256(ascii(sorted(sizes)).encode()).hexdigest()[:12]})"

    def check_history(self) -> None:
        """Raise `InputError` if any revision has data that is not byte for byte in this upload.

        Other data, in any format, may be unmarked, and a comparison would identify the marks.
        """
        revisions = self._list_revisions()
        if len(revisions) > MAX_REVISIONS:
            raise InputError(
                f"{self.repo_id} has over {MAX_REVISIONS} commits, too many to check. Use a new "
                "repository."
            )
        matched = set()
        for revision in revisions:
            for entry in self._iterate_files(revision):
                if not _is_data(entry.path) or (entry.path, entry.blob_id) in matched:
                    continue
                if not (entry.path in self.files and is_identical(entry, self.files[entry.path])):
                    raise InputError(
                        f"The history of {self.repo_id} holds other data ({entry.path!r}), which "
                        "may be unmarked and would disclose the marks. Use a new repository."
                    )
                matched.add((entry.path, entry.blob_id))

    def check_complete(self, revision: str) -> None:
        """Raise `InputError` unless `revision` has every file of this upload, and no other data."""
        sizes = {entry.path: entry.size for entry in self._iterate_files(revision)}
        missing = [
            name for name, path in self.files.items() if sizes.get(name) != path.stat().st_size
        ]
        if missing:
            remedy = "Delete its .gitignore, and publish" if ".gitignore" in sizes else "Publish"
            raise InputError(
                f"The upload is incomplete: {self.repo_id} lacks {len(missing):,} of "
                f"{len(self.files):,} files, such as {missing[0]!r}. {remedy} again to resume."
            )
        if unexpected := [name for name in sizes if name not in self.files and _is_data(name)]:
            raise InputError(
                f"Another upload added {unexpected[0]!r} to {self.repo_id}, which may disclose the "
                "marks. Delete the repository, and publish again."
            )

    def _list_revisions(self) -> set[str]:
        """Return the commits that together hold every file in the history."""
        refs = self.api.list_repo_refs(
            self.repo_id, repo_type=self.kind, include_pull_requests=True
        )
        revisions = set()
        is_rerun = False
        for ref in (*refs.branches, *refs.tags, *(refs.pull_requests or ()), *refs.converts):
            # The first run checked the converted branches, and the Hub has since added to them
            # its own conversion of this upload.
            if is_rerun and ref in refs.converts:
                continue
            # This upload only adds data files, so each of its commits contains its parent's.
            is_contained_in_child = False
            for commit in self.api.list_repo_commits(
                self.repo_id, repo_type=self.kind, revision=ref.target_commit
            ):
                if not is_contained_in_child:
                    revisions.add(commit.commit_id)
                is_contained_in_child = commit.title.startswith(self.commit_title)
                is_rerun |= is_contained_in_child
        return revisions

    def _iterate_files(self, revision: str) -> Iterator[RepoFile]:
        entries = self.api.list_repo_tree(
            self.repo_id, recursive=True, revision=revision, repo_type=self.kind
        )
        return (entry for entry in entries if isinstance(entry, RepoFile))


def _is_data(name: str) -> bool:
    return name not in NON_DATA_FILES and not is_documentation(name)


def is_identical(entry: RepoFile, path: Path) -> bool:
    """Return whether `path` has the LFS, Xet or Git hash of the remote file `entry`."""
    if entry.size != path.stat().st_size:
        return False
    if entry.lfs:
        with path.open("rb") as stream:
            return entry.lfs.sha256 == hashlib.file_digest(stream, "sha256").hexdigest()
    if entry.xet_hash:
        import hf_xet  # huggingface_hub installs it only on platforms that can upload with Xet.

        return bool(entry.xet_hash == hf_xet.hash_files([str(path)])[0].hash)
    blob = b"blob %d\0" % entry.size + path.read_bytes()
    return entry.blob_id in (hashlib.sha1(blob).hexdigest(), hashlib.sha256(blob).hexdigest())
