"""Validation and canonical encoding of stored fields."""

import json

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """An immutable schema in which an unknown field is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def require_condition(condition: object, expected: str) -> None:
    if not condition:
        raise ValueError(f"expected {expected}")


def to_canonical_json(value: object) -> bytes:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()
