"""Store a key of each named scheme with its expected results, for tests/test_stored_files.py."""

import hashlib
import json
import shutil
import sys
from pathlib import Path

import datasets

import hf_dwm
from hf_dwm.data.images import decode_image
from hf_dwm.serialization.container import FORMAT_VERSION
from tests.support.data import get_image_files, make_marked_scorer

FIXTURES = Path(__file__).parents[1] / "fixtures"
DATASET = "../version-1/generated/small.parquet"


def hash_queries(key):
    images = key.design.render_queries(range(len(key.design.queries)))
    return hashlib.sha256(b"".join(image.tobytes() for _, image in images)).hexdigest()


def hash_pixels(dataset):
    pixels = (decode_image(data).tobytes() for data in get_image_files(dataset))
    return hashlib.sha256(b"".join(pixels)).hexdigest()


def create_fixture(method):
    directory = FIXTURES / f"version-{FORMAT_VERSION}" / method
    directory.mkdir(parents=True)
    dataset = datasets.Dataset.from_parquet(str((directory.parent / DATASET).resolve()))
    key = hf_dwm.create_dataset_key(dataset, method=method, queries=192)
    key.save(directory / "owner.key")
    commitment = key.commit("beacon round 7", "acme")
    marked = hf_dwm.watermark(dataset, key, recipient="acme", nonce="9f2c")
    report = hf_dwm.verify(make_marked_scorer(key, key.copies[0]), key)
    report.save(directory / "public", directory / "report")
    shutil.rmtree(directory / "public")
    for name in ("report/report.md", "report/report.html", "owner.key.lock"):
        (directory / name).unlink(missing_ok=True)
    expected = {
        "dataset": DATASET,
        "recipient": "acme",
        "stop_early": False,
        "fingerprint": key.fingerprint,
        "commitment": commitment,
        "verdict": report.verdict,
        "p_value": report.p_value,
        "queries_sha256": hash_queries(key),
        "marked_pixels_sha256": hash_pixels(marked),
        "trace_p_value": hf_dwm.trace(marked, key).p_value,
    }
    (directory / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        create_fixture(name)
