"""The record of copies: the recipients that a key was drawn for, with one draw for each."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from hf_dwm.data.rows import shorten_digest
from hf_dwm.errors import InputError
from hf_dwm.serialization.container import Payload
from hf_dwm.serialization.records import Record

MAX_TEXT_LENGTH = 500


class Copy(Record):
    """One draw from a key."""

    recipient: str | None = None  # None is the general copy, for no one in particular.
    nonce_source: str | None = None
    nonce: str | None = None

    @property
    def awaits_nonce(self) -> bool:
        return self.nonce_source is not None and self.nonce is None

    @property
    def name(self) -> str:
        return "the general copy" if self.recipient is None else f"the copy for {self.recipient!r}"


@dataclass(frozen=True, repr=False)
class CopyRecord:
    """Copies in the order of their recording. A record only ever grows."""

    copies: tuple[Copy, ...] = ()
    # A sample of the marked files of all copies, by which marked input is recognized.
    marked_digests: frozenset[int] = frozenset()

    @classmethod
    def from_copy(cls, copy: Copy, marked_digests: Iterable[bytes] = ()) -> CopyRecord:
        return cls((copy,), frozenset(map(shorten_digest, marked_digests)))

    @classmethod
    def from_payload(cls, payload: Payload) -> CopyRecord:
        copies = tuple(map(Copy.model_validate, payload.header["copies"]))
        return cls(copies, frozenset(payload.tensors["marked_digests"].tolist()))

    def to_payload(self) -> Payload:
        return Payload(
            {"copies": [copy.model_dump() for copy in self.copies]},
            {"marked_digests": np.array(sorted(self.marked_digests), np.uint64)},
        )

    def merge_record(self, other: CopyRecord) -> CopyRecord:
        """Return the union, or raise if it would give a recipient two draws."""
        copies = {copy.recipient: copy for copy in self.copies}
        for copy in other.copies:
            known = copies.setdefault(copy.recipient, copy)
            if known.nonce_source != copy.nonce_source:
                raise InputError(
                    f"A key allows one draw for each recipient, and {known.name} is already "
                    f"recorded with nonce_source={known.nonce_source!r}; got "
                    f"{copy.nonce_source!r}. Use a new `recipient` or a new key."
                )
            if known.awaits_nonce:
                copies[copy.recipient] = copy
            elif copy.nonce not in (None, known.nonce):
                raise InputError(
                    f"A key allows one draw for each recipient, and {known.name} was drawn with "
                    "another nonce. Leave `nonce` out to mark that copy again."
                )
        return CopyRecord(tuple(copies.values()), self.marked_digests | other.marked_digests)

    def find_copy(self, recipient: str | None) -> Copy | None:
        """Return the recipient's copy, and raise if the name only differs from one in case."""
        exact = next((copy for copy in self.copies if copy.recipient == recipient), None)
        if exact or recipient is None:
            return exact
        for copy in self.copies:
            if copy.recipient and _fold_name(copy.recipient) == _fold_name(recipient):
                raise InputError(
                    f"recipient={recipient!r} differs from the recorded {copy.recipient!r} only "
                    "in case or spacing. Use that spelling, or a distinct name."
                )
        return None

    def resolve_copy(self, recipient: str | None, nonce: str | None) -> Copy:
        """Return the copy that marking with these arguments produces."""
        recipient, nonce = normalize_text("recipient", recipient), normalize_text("nonce", nonce)
        known = self.find_copy(recipient) or Copy(recipient=recipient)
        if nonce is None:
            if known.awaits_nonce:
                raise InputError(
                    f"The draw of {known.name} is committed to a nonce from "
                    f"{known.nonce_source!r}. Pass that nonce."
                )
            return known
        if known.nonce_source is None:
            raise InputError(
                "A nonce proves nothing without an earlier commitment. Run `commit` first, or "
                "`restore` if the key file is older than the commitment."
            )
        copy = Copy(recipient=recipient, nonce_source=known.nonce_source, nonce=nonce)
        self.merge_record(CopyRecord((copy,)))
        return copy


def normalize_text(parameter: str, text: str | None) -> str | None:
    """Return text that enters a draw in NFC form, which is the same on every system."""
    if text is None:
        return None
    normalized = unicodedata.normalize("NFC", text).strip() if isinstance(text, str) else ""
    if not 0 < len(normalized) <= MAX_TEXT_LENGTH or not normalized.isprintable():
        raise InputError(f"`{parameter}` must be 1 to {MAX_TEXT_LENGTH} printable characters.")
    return normalized


def _fold_name(name: str) -> str:
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())
