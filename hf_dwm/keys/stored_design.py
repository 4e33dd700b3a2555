"""A design together with its scheme's name and format version, as keys and evidence store it."""

import hashlib
import hmac
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from hf_dwm.keys.record import Copy
from hf_dwm.schemes.base import Design, InputSpec, Scheme
from hf_dwm.schemes.registry import get_scheme
from hf_dwm.serialization.container import Payload, compute_content_hash
from hf_dwm.serialization.records import Record, require_condition, to_canonical_json
from hf_dwm.statistics.correction import REPLY_ALPHA_FRACTIONS, get_alpha_fraction
from hf_dwm.statistics.keyed_stream import KeyedStream


class _Header(Record):
    scheme: str
    version: Literal[1, 2]
    fields: dict[str, Any]
    input_spec: InputSpec | None


@dataclass(frozen=True, eq=False, repr=False)
class StoredDesign:
    """The digest is computed from the stored payload, so it does not depend on any class."""

    payload: Payload
    scheme_name: str
    version: int  # The format version in which the key was created.
    input_spec: InputSpec | None
    design: Design[Any, Any]

    @classmethod
    def from_payload(cls, payload: Payload) -> StoredDesign:
        header = _Header.model_validate(payload.header)
        if header.version == 1:  # Its digest covers `fields` only.
            require_condition(header.fields.get("method") == header.scheme, "the design's scheme")
        design = get_scheme(header.scheme).load_design(Payload(header.fields, payload.tensors))
        return cls(payload, header.scheme, header.version, header.input_spec, design)

    @classmethod
    def from_design(
        cls, scheme_name: str, design: Design[Any, Any], input_spec: InputSpec | None
    ) -> StoredDesign:
        fields, tensors = design.to_payload()
        header = _Header(scheme=scheme_name, version=2, fields=fields, input_spec=input_spec)
        return cls.from_payload(Payload(header.model_dump(mode="json"), tensors))

    @property
    def scheme(self) -> Scheme[Any, Any, Any]:
        return get_scheme(self.scheme_name)

    @cached_property
    def digest(self) -> str:
        header, tensors = self.payload
        return compute_content_hash(header["fields"] if self.version == 1 else header, tensors)

    @property
    def min_p_value(self) -> float:
        """The smallest p that one final analysis can give with every kind of reply."""
        fraction = min(self.get_alpha_fraction(False, kind) for kind in REPLY_ALPHA_FRACTIONS)
        return self.design.min_p_value / fraction

    def get_alpha_fraction(self, is_interim: bool, reply_kind: str) -> float:
        """Return the fraction of alpha that an analysis spends. Version 1 has one kind of reply."""
        fraction = get_alpha_fraction(self.design.queries.has_interim_analysis, is_interim)
        return fraction if self.version == 1 else fraction * REPLY_ALPHA_FRACTIONS[reply_kind]

    def draw_assignment(self, seed: bytes, copy: Copy) -> Any:
        return self.design.draw_assignment(KeyedStream(seed, copy.nonce))

    def compute_commitment(self, seed: bytes, copy: Copy) -> str:
        return compute_commitment(self.digest, seed, copy)


def derive_seed(secret: bytes, recipient: str | None) -> bytes:
    """Return a one-way function of the secret, so that one recipient's seed discloses no other."""
    return hmac.digest(secret, to_canonical_json(["recipient", recipient]), "sha256")


def compute_commitment(design_digest: str, seed: bytes, copy: Copy) -> str:
    """Bind the owner to the design, the recipient, the secret and the source of the nonce."""
    fields = ["commitment", design_digest, copy.recipient, seed.hex(), copy.nonce_source]
    return hashlib.sha256(to_canonical_json(fields)).hexdigest()
