"""The randomness of a draw. Stored keys depend on every byte of this arithmetic."""

import hmac
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice

import numpy as np
from numpy.typing import NDArray

from hf_dwm.serialization.records import to_canonical_json

WORD_BITS = 64
WORD_RANGE = 1 << WORD_BITS


@dataclass(frozen=True, repr=False)
class KeyedStream:
    """HMAC-SHA-256 in counter mode. Streams of different `purpose` are independent."""

    seed: bytes
    nonce: str | None = None

    def sample_items(self, purpose: str, items: Sequence[int], item_count: int) -> list[int]:
        """Return a uniform ordered sample without replacement."""
        words, remaining = self._generate_words(purpose), list(items)
        return [remaining.pop(draw_integer(words, len(remaining))) for _ in range(item_count)]

    def draw_signs(self, purpose: str, sign_count: int) -> NDArray[np.int8]:
        """Return independent, uniform values of -1 or 1."""
        words = list(islice(self._generate_words(purpose), -(-sign_count // WORD_BITS)))
        bits = np.unpackbits(np.array(words, ">u8").view(np.uint8), count=sign_count)
        return 2 * bits.astype(np.int8) - 1

    def _generate_words(self, purpose: str) -> Iterator[int]:
        for counter in count():
            message = to_canonical_json([purpose, self.nonce, counter])
            yield int.from_bytes(hmac.digest(self.seed, message, "sha256")[: WORD_BITS // 8])


def draw_integer(words: Iterator[int], bound: int) -> int:
    """Return a uniform integer below `bound`, by rejecting the last, partial block of words."""
    return next(word for word in words if word < WORD_RANGE - WORD_RANGE % bound) % bound
