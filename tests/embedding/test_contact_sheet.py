import numpy as np
from PIL import Image

from hf_dwm.embedding.contact_sheet import (
    CAPTION_HEIGHT,
    CROP_SIDE,
    GAP,
    Example,
    save_contact_sheet,
)
from tests.support.data import encode_test_image


def make_example(has_texture):
    """Return a large image with a small change near one corner, and the changed pixels."""
    noise = np.random.default_rng(0).integers(0, 200, (400, 700, 3), np.uint8)
    original = noise if has_texture else np.full_like(noise, 90)
    marked = original.copy()
    marked[370:390, 660:690] += 20 if has_texture else 6
    files = (encode_test_image(Image.fromarray(pixels), "BMP") for pixels in (original, marked))
    return Example("photo.bmp", *files), original, marked


def test_most_visible_change_is_shown_first_at_full_size(tmp_path):
    smooth, *expected_images = make_example(has_texture=False)
    save_contact_sheet([make_example(has_texture=True)[0], smooth], tmp_path / "sheet.png")
    first_row = np.asarray(Image.open(tmp_path / "sheet.png"))[2 * CAPTION_HEIGHT :][:CROP_SIDE]
    for column, pixels in enumerate(expected_images):
        crop = first_row[:, GAP + column * (CROP_SIDE + GAP) :][:, :CROP_SIDE]
        assert np.array_equal(crop, pixels[-CROP_SIDE:, -CROP_SIDE:])
