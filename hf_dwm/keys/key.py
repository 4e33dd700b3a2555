"""The key: a design, a secret, and the record of the copies that were drawn from them."""

import logging
import os
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from hf_dwm.errors import InputError, reraise_as_input_error
from hf_dwm.keys.key_file import (
    SECRET_BYTES,
    KeyContent,
    KeyFile,
    create_key_file,
    read_copies_file,
    read_key_file,
)
from hf_dwm.keys.record import Copy, CopyRecord, normalize_text
from hf_dwm.keys.stored_design import StoredDesign, derive_seed
from hf_dwm.schemes.base import ArtifactKind, Design, Scheme
from hf_dwm.utils.display import render_html_table

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CopyRecorder:
    """Records one copy in a key's files. It has no secret, so workers can receive it."""

    files: tuple[KeyFile, ...]
    copy: Copy

    def record_copy(self, marked_digests: Iterable[bytes] = ()) -> None:
        """Call this before the first marked bytes can leave. It is idempotent."""
        _extend_records(self.files, CopyRecord.from_copy(self.copy, marked_digests))


class Key:
    """All that marking and verification need. Losing it loses the claim.

    Create one with `create_dataset_key` or `create_model_key`, or open one with `Key.load`. Its
    file also holds the record of copies, so back the file up after each new recipient.

    Example:
        >>> key = hf_dwm.create_dataset_key(dataset)
        >>> key.save("photos.key")
        >>> hf_dwm.Key.load("photos.key").classes
    """

    def __init__(self, content: KeyContent) -> None:
        self.content = content
        self._record = CopyRecord()
        self._files: tuple[KeyFile, ...] = ()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Key:
        """Open a key file of any released format version.

        Args:
            path: The file that `Key.save` or `hf-dwm keygen` wrote.

        Returns:
            The key. Copies that it marks are recorded in that file.

        Raises:
            InputError: If the file is missing, damaged or not a key.
        """
        resolved_path = Path(path).resolve()
        content, record = read_key_file(resolved_path)
        key = cls(content)
        key._record, key._files = record, (KeyFile(resolved_path, content.fingerprint),)
        with reraise_as_input_error(f"Can't read {path} as a key", "Use a backup."):
            key.state  # noqa: B018
        return key

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the key with its record of copies, with mode 0600.

        This object records later copies in every file that it was loaded from or saved to.

        Args:
            path: A new file, or one that holds this key.

        Raises:
            InputError: If `path` holds anything else.
        """
        key_file = create_key_file(Path(path).resolve(), self.content, self.read_record())
        self._files = tuple(dict.fromkeys((*self._files, key_file)))

    def commit(self, nonce_source: str | None = None, recipient: str | None = None) -> str:
        """Record a copy before marking it, and return the hash to publish.

        Args:
            nonce_source: The name of future randomness, such as a beacon round.
            recipient: Who will get the copy.

        Returns:
            The SHA-256 commitment to the design, the recipient, the secret and `nonce_source`.

        Raises:
            InputError: If the recipient's copy was already drawn in another way.
        """
        copy = self._create_copy(recipient, nonce_source, None)
        self.create_recorder(copy).record_copy()
        return self.compute_commitment(copy)

    def restore_copy(
        self,
        recipient: str | None = None,
        *,
        nonce_source: str | None = None,
        nonce: str | None = None,
        commitment: str | None = None,
    ) -> Copy:
        """Add a released copy to a record that lacks it, such as that of an old backup.

        Args:
            recipient: The name that the copy was marked for, or None for the general copy.
            nonce_source: The source that the copy was committed to, if any.
            nonce: The nonce that the copy was marked with, if any.
            commitment: The hash in the copy's card or report, to check the other arguments.

        Returns:
            The recorded copy.

        Raises:
            InputError: If the arguments contradict `commitment` or the record.
        """
        if (nonce is None) != (nonce_source is None):
            raise InputError("Give both `nonce_source` and `nonce`, or neither.")
        copy = self._create_copy(recipient, nonce_source, nonce)
        if commitment is not None and commitment.strip().lower() != self.compute_commitment(copy):
            raise InputError(
                f"`commitment` is not that of {copy.name} under this key. Check the spelling of "
                "`recipient` and `nonce_source`."
            )
        self.create_recorder(copy).record_copy()
        return copy

    def restore_record(self, path: str | os.PathLike[str]) -> None:
        """Add the copies that another file of the same key records.

        Args:
            path: A key file, or a `*.copies.json` of format version 1.

        Raises:
            InputError: If the file belongs to another key or contradicts the record.
        """
        path = Path(path)
        if path.suffix == ".json":
            record = read_copies_file(path, self.fingerprint)
        else:
            record = KeyFile(path, self.fingerprint).read_record()
        _extend_records(self._ensure_saved(), self.read_record().merge_record(record))

    @property
    def path(self) -> Path | None:
        """The first file that the key was loaded from or saved to."""
        return self._files[0].path if self._files else None

    @property
    def kind(self) -> ArtifactKind:
        """What the key marks: "dataset" or "model"."""
        return self.scheme.artifact

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of their indices."""
        return self.design.classes

    @property
    def fingerprint(self) -> str:
        """An identifier that discloses nothing about the key."""
        return self.content.fingerprint

    @property
    def copies(self) -> tuple[Copy, ...]:
        """The copies that were marked or committed to, in that order."""
        return self.read_record().copies

    @property
    def stored_design(self) -> StoredDesign:
        return self.content.stored_design

    @property
    def scheme(self) -> Scheme[Any, Any, Any]:
        return self.stored_design.scheme

    @property
    def design(self) -> Design[Any, Any]:
        return self.stored_design.design

    @cached_property
    def state(self) -> Any:
        return self.scheme.load_state(self.content.state)

    def get_info(self) -> dict[str, Any]:
        """Return the scheme, classes, plan, copies and commitments, without any secret."""
        test = self.design.describe_test()
        return {
            "kind": self.kind,
            "scheme": self.stored_design.scheme_name,
            "fingerprint": self.fingerprint,
            "classes": list(self.classes),
            "candidates": test.candidates,
            "marks": test.marks,
            "queries": len(self.design.queries),
            **self.scheme.describe_plan(self.design, self.state),
            "copies": [
                {**copy.model_dump(), "commitment": self.compute_commitment(copy)}
                for copy in self.copies
            ],
        }

    def read_record(self) -> CopyRecord:
        """Return the union of the records that this object has seen in its files."""
        for key_file in self._files:
            if key_file.path.exists():
                self._record = self._record.merge_record(key_file.read_record())
        return self._record

    def resolve_copy(self, recipient: str | None = None, nonce: str | None = None) -> Copy:
        """Return the copy that marking with these arguments produces, without recording it."""
        return self.read_record().resolve_copy(recipient, nonce)

    def create_recorder(self, copy: Copy) -> CopyRecorder:
        return CopyRecorder(self._ensure_saved(), copy)

    def derive_seed(self, copy: Copy) -> bytes:
        return derive_seed(self.content.secret, copy.recipient)

    def draw_assignment(self, copy: Copy) -> Any:
        return self.stored_design.draw_assignment(self.derive_seed(copy), copy)

    def compute_commitment(self, copy: Copy) -> str:
        return self.stored_design.compute_commitment(self.derive_seed(copy), copy)

    def with_new_secret(self, secret: bytes | None = None) -> Key:
        """Return an unsaved key with the same design, and draws that are independent of these."""
        return Key(replace(self.content, secret=secret or secrets.token_bytes(SECRET_BYTES)))

    def _create_copy(self, recipient: str | None, source: str | None, nonce: str | None) -> Copy:
        copy = Copy(
            recipient=normalize_text("recipient", recipient),
            nonce_source=normalize_text("nonce_source", source),
            nonce=normalize_text("nonce", nonce),
        )
        record = self.read_record()
        record.find_copy(copy.recipient)
        record.merge_record(CopyRecord((copy,)))
        return copy

    def _ensure_saved(self) -> tuple[KeyFile, ...]:
        if not any(key_file.path.exists() for key_file in self._files):
            home = Path(os.environ.get("HF_DWM_HOME", Path.home() / ".hf_dwm"))
            self.save(path := home / f"{self.fingerprint}.key")
            logger.warning("The key was not on disk, so it is now at %s. Back it up.", path)
        return self._files

    def __repr__(self) -> str:
        return (
            f"Key(kind={self.kind!r}, scheme={self.stored_design.scheme_name!r}, "
            f"fingerprint={self.fingerprint!r}, classes={len(self.classes)}, "
            f"copies={len(self.copies)})"
        )

    def _repr_html_(self) -> str:
        counts = {"classes": len(self.classes), "copies": len(self.copies)}
        return render_html_table("hf_dwm key", self.get_info() | counts)

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "A key can't be pickled, because pickles end up in caches and checkpoints. Use "
            "`key.save`, or pass a transform or callback, which holds only one copy's marks."
        )


def _extend_records(files: tuple[KeyFile, ...], addition: CopyRecord) -> None:
    """Extend the first existing file, which must succeed, and then any writable backups."""
    existing = [key_file for key_file in files if key_file.path.exists()]
    if not existing:
        raise InputError(
            f"The key file {files[0].path} is not on this machine, so the copy can't be recorded. "
            "Save the key to a path that all workers can reach."
        )
    existing[0].extend_record(addition)
    for backup in existing[1:]:
        try:
            backup.extend_record(addition)
        except InputError as error:
            logger.warning("A backup of the key is now out of date: %s", error)
