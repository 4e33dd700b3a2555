"""Frozen schemas of format version 1, and their conversion to the version 2 layout.

Commitments hash the dump of `PoolHeader`, so no field, default or name here may change.
"""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from hf_dwm.serialization.container import Payload, read_container
from hf_dwm.serialization.records import Record

POOL_TENSORS = frozenset(
    ("triggers", "probes", "probe_labels", "baseline", "originals", "original_labels")
)


class Plan(Record):
    marks: int = Field(ge=1, le=10)
    amplitudes: tuple[Annotated[float, Field(gt=0, le=16)], ...] = Field(min_length=1)
    contrast: float = Field(default=1.0, ge=0, le=1)
    zoom: float = Field(default=1.0, ge=0.25, le=4)
    statistic: Literal["rank-product-1", "score-sum-1", "carrier-sum-1"] = "rank-product-1"
    early: int = Field(default=0, ge=0, exclude_if=lambda count: not count)


class PoolHeader(Record):
    kind: Literal["dataset", "model"]
    method: str
    classes: tuple[str, ...]
    targets: tuple[int, ...] = Field(min_length=1, max_length=16)
    repeats: int = Field(ge=0, le=64)
    plan: Plan


class Copy(Record):
    recipient: str | None = None
    nonce_source: str | None = None
    nonce: str | None = None


class CopiesFile(Record):
    format: Literal["hf_dwm_private copies"]
    version: Literal[1]
    key: str
    copies: tuple[Copy, ...]


class Suspect(Record):
    kind: str
    name: str
    revision: str | None = None
    weights_sha256: str | None = None


class Report(Record):
    format: Literal["hf_dwm report"]
    version: Literal[1]
    verdict: str
    reason: str | None
    p_value: float
    alpha: float
    tests: int
    queries: int
    answered: int
    replies: str
    coverage: float
    marked: str
    candidates: int
    marks: int
    suspect: Suspect
    level: str
    commitment: str
    nonce_source: str | None
    transcript_sha256: str
    created: str
    versions: dict[str, str]


def read_upgraded_container(path: Path, kind: Literal["key", "evidence"]) -> Payload:
    """Return the content of a file of any released version, in the current layout."""
    payload = read_container(path, kind)
    if payload.header["version"] > 1:
        return payload
    return _upgrade_key(payload) if kind == "key" else _upgrade_evidence(payload)


def get_copies_path(key_path: Path) -> Path:
    """Return the path of the file in which version 1 kept a key's record of copies."""
    return key_path.with_name(f"{key_path.name}.copies.json")


def read_copies_file(path: Path) -> tuple[str, Payload]:
    """Return the fingerprint of the file's key, and the record in the current layout."""
    copies_file = CopiesFile.model_validate_json(path.read_text("utf-8-sig"))
    return copies_file.key, _create_record([copy.model_dump() for copy in copies_file.copies])


def upgrade_report(text: str) -> dict[str, Any]:
    """Return the fields of a `report.json` of any released version, in the current layout."""
    fields = dict(json.loads(text))
    if fields.get("version") != 1:
        return fields
    return Report.model_validate(fields).model_dump() | {"version": 2, "test": "decoy"}


def _create_record(copies: list[dict[str, Any]]) -> Payload:
    return Payload({"copies": copies}, {"marked_digests": np.zeros(0, np.uint64)})


def _upgrade_design(payload: Payload) -> Payload:
    header = PoolHeader.model_validate(payload.header["pool"])
    tensors = payload.tensors
    input_spec = None
    if "mean" in tensors:  # Only a model key has it, and its evidence does not.
        input_spec = {
            "size": tensors["probes"].shape[1:3],
            "mean": tensors["mean"].tolist(),
            "std": tensors["std"].tolist(),
        }
    return Payload(
        {
            "scheme": header.method,
            "version": 1,
            "fields": header.model_dump(mode="json"),
            "input_spec": input_spec,
        },
        {name: tensors[name] for name in tensors.keys() & POOL_TENSORS},
    )


def _upgrade_key(payload: Payload) -> Payload:
    state = {name: payload.tensors[name] for name in payload.tensors.keys() - POOL_TENSORS}
    owner = {"secret": payload.header["secret"], "dataset_options": {}}
    return Payload.from_parts(
        {
            "design": _upgrade_design(payload),
            "state": Payload({}, state),
            "owner": Payload(owner, {}),
            "record": _create_record([]),
        }
    )


def _upgrade_evidence(payload: Payload) -> Payload:
    claim = {
        "copy": Copy.model_validate(payload.header["copy"]).model_dump(),
        "seed": payload.header["seed"],
        "salt": payload.header["salt"],
        "caveat": None,
    }
    return Payload.from_parts(
        {
            "design": _upgrade_design(payload),
            "claim": Payload(claim, {}),
            "transcript": Payload(
                {"is_from_embeddings": False}, {"replies": payload.tensors["transcript"]}
            ),
        }
    )
