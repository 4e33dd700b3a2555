import hashlib
import hmac
from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from hf_dwm.keys.record import Copy
from hf_dwm.keys.stored_design import compute_commitment, derive_seed
from hf_dwm.schemes.trigger_test.design import draw_marks
from hf_dwm.statistics.keyed_stream import KeyedStream, draw_integer

SECRET = bytes(range(32))


def create_streams(count):
    return (KeyedStream(derive_seed(SECRET, str(number))) for number in range(count))


def test_draws_match_pinned_vectors():
    seed = derive_seed(SECRET, "acme")
    assert seed == hmac.digest(SECRET, b'["recipient","acme"]', "sha256")
    marks = draw_marks(KeyedStream(derive_seed(SECRET, None)), 64, 5, tuple(range(10)))
    assert marks == ((20, 6, 0), (63, 5, 0), (10, 1, 0), (58, 0, 0), (2, 7, 0))
    marks = draw_marks(KeyedStream(seed, "round 7"), 16, 4, (3, 8))
    assert marks == ((4, 3, 0), (1, 8, 0), (13, 3, 1), (9, 8, 1))
    text = f'["commitment","ab","acme","{seed.hex()}","beacon"]'
    commitment = compute_commitment("ab", seed, Copy(recipient="acme", nonce_source="beacon"))
    assert commitment == hashlib.sha256(text.encode()).hexdigest()


def test_signs_are_the_bits_of_the_hmac_words():
    words = [hmac.digest(SECRET, b'["x","n",%d]' % counter, "sha256")[:8] for counter in (0, 1)]
    bits = f"{int.from_bytes(b''.join(words)):0128b}"[:70]
    signs = KeyedStream(SECRET, "n").draw_signs("x", 70)
    assert signs.tolist() == [1 if bit == "1" else -1 for bit in bits]


def test_signs_are_uniform_and_independent_across_words_and_purposes():
    counts = Counter(
        tuple(np.r_[stream.draw_signs("a", 65)[[0, 63, 64]], stream.draw_signs("b", 1)])
        for stream in create_streams(4000)
    )
    assert len(counts) == 16 and chisquare(list(counts.values())).pvalue > 0.01


@given(st.binary(min_size=32, max_size=32), st.integers(1, 10), st.integers(1, 16))
def test_triggers_are_distinct_and_classes_evenly_spread(seed, mark_count, class_count):
    marks = draw_marks(KeyedStream(seed), 12, mark_count, tuple(range(class_count)))
    assert len({mark.trigger for mark in marks}) == mark_count
    assert len({(mark.label, mark.index_in_class) for mark in marks}) == mark_count
    counts = Counter(mark.label for mark in marks)
    assert max(counts.values()) - min(counts[label] for label in range(class_count)) <= 1


def test_ordered_triggers_are_uniform_and_independent_of_the_classes():
    draws = (draw_marks(stream, 5, 2, (0, 1, 2)) for stream in create_streams(6000))
    counts = Counter((first.trigger, second.trigger, first.label) for first, second in draws)
    assert len(counts) == 5 * 4 * 3
    assert chisquare(list(counts.values())).pvalue > 0.01


def test_words_of_the_last_partial_block_are_rejected():
    assert draw_integer(iter([2**64 - 1, 7]), 3) == 1
