import io

import pytest
from PIL import Image

import hf_dwm
from tests.support.data import (
    encode_test_image,
    get_image_files,
    make_dataset_from_files,
    make_synthetic_dataset,
)


@pytest.mark.parametrize("side", [16, 14, 40])
def test_leaked_files_name_their_recipient_after_resizing_and_recompression(
    data, trigger_key, side
):
    trigger_key.restore_copy("first"), trigger_key.restore_copy("third")
    leaked = hf_dwm.watermark(data["train"], trigger_key, recipient="second")
    files = [
        encode_test_image(Image.open(io.BytesIO(file)).resize((side, side)), "JPEG", quality=80)
        for file in get_image_files(leaked)
    ]
    result = hf_dwm.trace(
        make_dataset_from_files(files, list(leaked["label"])).shuffle(seed=0), trigger_key
    )
    assert (result.verdict, result.recipient) == ("detected", "second")
    assert [finding.verdict for finding in result.findings[1:]] == ["not detected"] * 2


def test_unmarked_and_unrelated_files_have_no_recipient(data, trigger_key):
    trigger_key.restore_copy("first")
    original = hf_dwm.trace(data, trigger_key)
    unrelated = hf_dwm.trace(make_synthetic_dataset(50, seed=9), trigger_key)
    assert (original.verdict, original.p_value, original.recipient) == ("not detected", 1, None)
    assert (unrelated.verdict, unrelated.recipient) == ("inconclusive", None)
