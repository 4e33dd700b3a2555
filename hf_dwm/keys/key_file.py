"""The key file. Its design, state and secret never change; its record of copies grows."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from hf_dwm.errors import InputError, reraise_as_input_error
from hf_dwm.keys.record import CopyRecord
from hf_dwm.keys.stored_design import StoredDesign
from hf_dwm.serialization import v1
from hf_dwm.serialization.container import Payload, pack_container
from hf_dwm.serialization.records import require_condition
from hf_dwm.utils.filesystem import write_private_file

SECRET_BYTES = 32


@dataclass(frozen=True, eq=False, repr=False)
class KeyContent:
    """The immutable part of a key."""

    stored_design: StoredDesign
    state: Payload
    secret: bytes
    # The columns and layout options that the dataset was read with.
    dataset_options: dict[str, str | int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_condition(len(self.secret) == SECRET_BYTES, "a secret of 256 bits")

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.secret + self.stored_design.digest.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class KeyFile:
    """A path that holds the key with `fingerprint`. It has no secret, so it can be pickled."""

    path: Path
    fingerprint: str = field(repr=False)

    def read_record(self) -> CopyRecord:
        return self._read_content()[1]

    def extend_record(self, addition: CopyRecord) -> None:
        """Merge `addition` into the file's record, atomically. Adding nothing needs no write."""
        record = self.read_record()
        if record.merge_record(addition) == record:
            return
        with (
            reraise_as_input_error(
                f"Can't record the copy in {self.path}", "Make the key file's directory writable."
            ),
            _lock_file(self.path),
        ):
            content, record = self._read_content()
            _write_key_file(self.path, content, record.merge_record(addition))

    def _read_content(self) -> tuple[KeyContent, CopyRecord]:
        content, record = read_key_file(self.path)
        if content.fingerprint != self.fingerprint:
            raise InputError(
                f"{self.path} holds another key, and keys are never overwritten. Use another name."
            )
        return content, record


def read_key_file(path: Path) -> tuple[KeyContent, CopyRecord]:
    with reraise_as_input_error(f"Can't read {path} as a key", "Check the path, or use a backup."):
        payload = v1.read_upgraded_container(path, "key")
        owner = payload.header["owner"]
        content = KeyContent(
            StoredDesign.from_payload(payload.get_part("design")),
            payload.get_part("state"),
            bytes.fromhex(owner["secret"]),
            dict(owner["dataset_options"]),
        )
        record = CopyRecord.from_payload(payload.get_part("record"))
    if (copies_path := v1.get_copies_path(path)).exists():
        record = read_copies_file(copies_path, content.fingerprint).merge_record(record)
    return content, record


def read_copies_file(path: Path, fingerprint: str) -> CopyRecord:
    """Read a record of copies of format version 1."""
    with reraise_as_input_error(f"Can't read the record of copies {path}", "Use a backup of it."):
        stored_fingerprint, payload = v1.read_copies_file(path)
    if stored_fingerprint != fingerprint:
        raise InputError(f"{path} is the record of another key. Move it beside that key.")
    return CopyRecord.from_payload(payload)


def create_key_file(path: Path, content: KeyContent, record: CopyRecord) -> KeyFile:
    """Write a key, or extend the record of a file that holds the same key."""
    key_file = KeyFile(path, content.fingerprint)
    with _lock_file(path):
        if not path.is_file():
            check_key_path_unused(path)
            _write_key_file(path, content, record)
            return key_file
    try:
        key_file.read_record()
    except InputError:
        check_key_path_unused(path)
    key_file.extend_record(record)
    return key_file


def check_key_path_unused(path: Path) -> None:
    for candidate in (path, v1.get_copies_path(path)):
        if os.path.lexists(candidate):
            raise InputError(
                f"{candidate} exists, and keys are never overwritten. Use another name."
            )


def _lock_file(path: Path) -> FileLock:
    return FileLock(f"{path}.lock")


def _write_key_file(path: Path, content: KeyContent, record: CopyRecord) -> None:
    owner = {"secret": content.secret.hex(), "dataset_options": content.dataset_options}
    parts = {
        "design": content.stored_design.payload,
        "state": content.state,
        "owner": Payload(owner, {}),
        "record": record.to_payload(),
    }
    write_private_file(path, pack_container("key", Payload.from_parts(parts)))
