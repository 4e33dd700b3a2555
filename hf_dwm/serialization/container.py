"""Safetensors files with a typed, versioned and checksummed JSON header."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save

from hf_dwm.errors import InputError
from hf_dwm.serialization.records import require_condition, to_canonical_json
from hf_dwm.utils.filesystem import PRIVATE_SIGNATURE

Tensors = dict[str, NDArray[Any]]

FORMAT_VERSION = 2
MAX_FILE_BYTES = 2 << 30


class Payload(NamedTuple):
    """JSON values and tensors under their stored names."""

    header: dict[str, Any]
    tensors: Tensors

    @classmethod
    def from_parts(cls, parts: Mapping[str, Payload]) -> Payload:
        """Nest each part's header under its name, and prefix its tensor names with `name.`."""
        return cls(
            {name: part.header for name, part in parts.items()},
            {
                f"{name}.{tensor_name}": tensor
                for name, part in parts.items()
                for tensor_name, tensor in part.tensors.items()
            },
        )

    def get_part(self, name: str) -> Payload:
        prefix = f"{name}."
        tensors = {
            tensor_name.removeprefix(prefix): tensor
            for tensor_name, tensor in self.tensors.items()
            if tensor_name.startswith(prefix)
        }
        return Payload(self.header[name], tensors)

    def __repr__(self) -> str:
        return "<Payload>"  # It may hold a secret.


def compute_content_hash(header: object, tensors: Tensors) -> str:
    hasher = hashlib.sha256(to_canonical_json(header))
    for name, tensor in sorted(tensors.items()):
        hasher.update(to_canonical_json([name, tensor.dtype.name, tensor.shape]))
        hasher.update(tensor.tobytes())
    return hasher.hexdigest()


def pack_container(kind: str, payload: Payload) -> bytes:
    header = {"format": kind, "version": FORMAT_VERSION, **payload.header}
    tensors = {name: np.ascontiguousarray(tensor) for name, tensor in payload.tensors.items()}
    header["checksum"] = compute_content_hash(header, tensors)
    if sum(tensor.nbytes for tensor in tensors.values()) > MAX_FILE_BYTES:
        raise InputError(f"The {kind} would exceed 2 GiB. Use fewer queries.")
    return save(tensors, {PRIVATE_SIGNATURE: to_canonical_json(header).decode()})


def read_container(path: Path, kind: str) -> Payload:
    """Return the checked content. `header["version"]` selects the reader for the other fields."""
    require_condition(path.stat().st_size <= MAX_FILE_BYTES, "a file of at most 2 GiB")
    with safe_open(path, "np") as file:
        require_condition(PRIVATE_SIGNATURE in (file.metadata() or {}), f"an hf_dwm {kind}")
        header = json.loads(file.metadata()[PRIVATE_SIGNATURE])
        require_condition(header["format"] == kind, f"an hf_dwm {kind}")
        if header["version"] not in range(1, FORMAT_VERSION + 1):
            raise InputError(
                f"{path} has format version {header['version']!r}, and this release reads "
                f"versions 1 to {FORMAT_VERSION}. Upgrade hf_dwm."
            )
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    checksum = header.pop("checksum")
    require_condition(checksum == compute_content_hash(header, tensors), "a matching checksum")
    return Payload(header, tensors)
