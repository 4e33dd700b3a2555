"""Outputs on disk as they arrive, so that an interrupted run does not repeat its queries."""

import hashlib
import os
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import ConfigDict, TypeAdapter, ValidationError

from hf_dwm.scoring.transcript import StoredReply
from hf_dwm.serialization.records import to_canonical_json
from hf_dwm.suspects.outputs import Embedding, Reply
from hf_dwm.utils.filesystem import PRIVATE_SIGNATURE

Output = Reply | Embedding

MAX_LINE_BYTES = 1 << 22
MAX_AGE_SECONDS = 24 * 3600

# The signature, the time of the answer, the query's index, and a reply or an embedding.
_LINE_SCHEMA: TypeAdapter[tuple[str, float, int, Reply | list[float]]] = TypeAdapter(
    tuple[str, float, int, StoredReply | list[float]], config=ConfigDict(allow_inf_nan=False)
)


@dataclass(frozen=True)
class Journal:
    path: Path

    @classmethod
    def for_run(cls, key_path: Path, run_description: object) -> Journal:
        """Return the journal that only a run with an equal `run_description` finds."""
        run_id = hashlib.sha256(to_canonical_json(run_description)).hexdigest()[:16]
        return cls(key_path.with_name(f"{key_path.name}.{run_id}.journal"))

    def read_outputs(self, query_count: int) -> dict[int, Output]:
        """Skip expired lines and damaged ones, such as the last one of a killed run."""
        outputs: dict[int, Output] = {}
        with open(self.path, "a+b", opener=_open_private) as file:
            file.seek(0)
            while line := file.readline(MAX_LINE_BYTES):
                try:
                    _, timestamp, index, value = _LINE_SCHEMA.validate_json(line)
                except ValidationError:
                    continue
                if 0 <= index < query_count and 0 <= time.time() - timestamp <= MAX_AGE_SECONDS:
                    is_reply = isinstance(value, Reply)
                    outputs[index] = value if is_reply else Embedding(np.array(value, np.float32))  # type: ignore[assignment]
        return outputs

    def append_output(self, index: int, output: Output) -> None:
        value = output if isinstance(output, Reply) else output.values.tolist()
        with open(self.path, "ab", opener=_open_private) as file:
            file.write(b"\n" + to_canonical_json([PRIVATE_SIGNATURE, time.time(), index, value]))

    def delete_file(self) -> None:
        self.path.unlink(missing_ok=True)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
