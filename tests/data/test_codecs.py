import io
import tracemalloc
import warnings
from contextlib import suppress

import numpy as np
import png
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageChops, ImageOps
from skimage.metrics import peak_signal_noise_ratio

from hf_dwm.data import codecs, images
from hf_dwm.data.codecs import perturb_file, strips, webp
from hf_dwm.data.distortion import Difference
from hf_dwm.data.images import UnusableImageError, decode_image
from hf_dwm.schemes.trigger_test.patterns import add_pattern_to_file, render_pattern
from tests.support.data import encode_test_image
from tests.support.image_files import (
    GRAY,
    IMAGE_FILES,
    LOSSLESS_FILES,
    PHOTO,
    TRANSLUCENT,
    encode_with_pypng,
    make_exif,
)

BUDGET = 16
PATTERN = np.random.default_rng(0).choice([-BUDGET, BUDGET], (4, 4, 1)).repeat(3, 2).astype(np.int8)


def render_test_pattern(pixels):
    return render_pattern(PATTERN, 2, *pixels.shape[:2])


def mark_file(data):
    return perturb_file(data, render_test_pattern)


def open_file(data):
    return Image.open(io.BytesIO(data))


def read_properties(data):
    image = open_file(data)
    exif = image.getexif()
    info = {key: value for key, value in image.info.items() if key != "mp"}
    properties = [image.format, image.mode, image.size, info, exif.get(ExifTags.Base.Orientation)]
    properties += [exif.get_ifd(ExifTags.IFD.Exif), image.getpalette()]
    if image.format == "JPEG":
        properties += [image.quantization, image.layer, image.applist]
    if image.format == "PNG":
        properties += [chunk for chunk in png.Reader(bytes=data).chunks() if chunk[0] != b"IDAT"]
    return properties


def read_alpha(data):
    image = open_file(data)
    if image.mode == "I;16":
        return np.asarray(image) != image.info.get("transparency", -1)
    return np.asarray(image.convert("RGBA").getchannel("A"))


@pytest.mark.parametrize("name", IMAGE_FILES)
def test_perturb_file_changes_only_the_upright_pixels(name):
    original = IMAGE_FILES[name]
    marked = mark_file(original)
    before, after = decode_image(original), decode_image(marked.data)
    assert read_properties(marked.data) == read_properties(original)
    assert np.array_equal(read_alpha(marked.data), read_alpha(original))
    strength = Difference.from_images(before, after).compute_strength(render_test_pattern(before))
    assert 0.8 < strength < 1.15
    assert marked.strength == pytest.approx(strength, rel=1e-4)
    assert marked.difference.psnr == pytest.approx(peak_signal_noise_ratio(before, after))
    assert marked.difference.largest_change == np.abs(before.astype(int) - after).max()
    if name in LOSSLESS_FILES:
        assert marked.difference.largest_change <= (17 if name == "png gray 4" else BUDGET)


def test_every_decoded_format_has_a_test_file():
    assert {open_file(data).format for data in IMAGE_FILES.values()} == {*images.FORMATS, "MPO"}


@pytest.mark.parametrize(
    "name", [name for name in IMAGE_FILES if "orientation" in name or name.startswith("png")]
)
def test_output_is_independent_of_the_strip_size(name, monkeypatch):
    expected = mark_file(IMAGE_FILES[name])
    monkeypatch.setattr(strips, "STRIP_PIXELS", 700)
    marked = add_pattern_to_file(IMAGE_FILES[name], PATTERN, 2)
    assert marked.data == expected.data
    assert marked.strength == pytest.approx(expected.strength, rel=1e-4)


def test_large_image_needs_no_full_size_float_array():
    data = encode_test_image(PHOTO.resize((2400, 1600)), "JPEG", exif=make_exif(6))
    tracemalloc.start()
    add_pattern_to_file(data, PATTERN, 2)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 7 * 2400 * 1600  # One float32 RGB array has 12 bytes for each pixel.


@pytest.mark.parametrize("name", ["jpeg", "jpeg 4:2:2 restarts", "jpeg gray"])
def test_jpeg_with_standard_tables_keeps_its_header(name):
    data = IMAGE_FILES[name]
    assert mark_file(data).data.startswith(data[: data.rindex(b"\xff\xda")])


def test_mpo_index_locates_the_unchanged_preview():
    data = IMAGE_FILES["mpo"]
    marked = mark_file(data).data
    before, after = open_file(data), open_file(marked)
    sizes = [image.mpinfo[0xB002][0]["Size"] for image in (before, after)]
    assert sizes[1] - sizes[0] == len(marked) - len(data) != 0
    before.seek(1)
    after.seek(1)
    assert after.tobytes() == before.tobytes()


def test_avif_keeps_its_color_primaries_and_transfer():
    data = encode_test_image(PHOTO, "AVIF", quality=85)
    start = data.index(b"colrnclx") + 8
    display_p3 = data[:start] + b"\0\x0c\0\x01" + data[start + 4 :]
    assert display_p3[start - 8 : start + 7] in mark_file(display_p3).data


@pytest.mark.parametrize("quality", [20, 50, 75, 90, 100])
def test_lossy_webp_is_encoded_once_at_its_own_quality(quality, monkeypatch):
    data = encode_test_image(PHOTO, "WEBP", quality=quality)
    qualities = []

    def record_quality(image, format_name, **options):
        qualities.append(options["quality"])
        return images.encode_image(image, format_name, **options)

    monkeypatch.setattr(webp, "encode_image", record_quality)
    mark_file(data)
    assert qualities == [pytest.approx(quality, abs=3)]


@pytest.mark.parametrize(("bit_depth", "budget"), [(2, 16), (4, 10), (4, 16), (4, 40)])
def test_low_bit_depth_png_stays_within_the_budget(bit_depth, budget):
    data = encode_with_pypng(np.asarray(GRAY) >> 8 - bit_depth, bitdepth=bit_depth)
    marked = perturb_file(data, lambda pixels: render_test_pattern(pixels) * (budget / BUDGET))
    assert np.abs(decode_image(marked.data).astype(int) - decode_image(data)).max() <= budget + 1


@pytest.mark.parametrize(
    ("original", "written", "reason"),
    [
        (encode_test_image(PHOTO), encode_test_image(PHOTO.point(lambda v: v + 18)), "budget"),
        (
            encode_test_image(PHOTO, "JPEG"),
            encode_test_image(ImageChops.invert(PHOTO), "JPEG"),
            "budget",
        ),
        (encode_test_image(TRANSLUCENT), encode_test_image(PHOTO.convert("RGBA")), "transparency"),
        (encode_test_image(GRAY), encode_test_image(GRAY.convert("RGB")), "mode"),
        (encode_test_image(PHOTO, dpi=(72, 72)), encode_test_image(PHOTO), r"metadata .*\(dpi\)"),
        (encode_test_image(PHOTO, exif=make_exif(1)), encode_test_image(PHOTO), "metadata"),
        (encode_test_image(PHOTO), encode_test_image(PHOTO)[:200], "unsupported PNG encoding"),
    ],
    ids=["lossless", "lossy", "transparency", "mode", "dpi", "exif", "truncated"],
)
def test_faulty_encoder_output_is_rejected(original, written, reason, monkeypatch):
    monkeypatch.setitem(codecs.ENCODERS, open_file(original).format, lambda *_: written)
    with pytest.raises(UnusableImageError, match=reason):
        mark_file(original)


@pytest.mark.parametrize("format_name", ["JPEG", "WEBP"])
def test_codec_error_on_saturated_noise_is_allowed(format_name):
    noise = np.random.default_rng(0).choice(np.uint8([0, 255]), (32, 32, 3))
    data = encode_test_image(Image.fromarray(noise), format_name, quality=60)
    assert perturb_file(data, lambda pixels: render_test_pattern(pixels) / 8).data != data


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"not an image", "corrupt"),
        (IMAGE_FILES["jpeg gray"][:-300], "corrupt"),
        (encode_test_image(PHOTO, save_all=True, append_images=[PHOTO.rotate(5)]), "animated"),
        (encode_test_image(PHOTO, "GIF", save_all=True, append_images=[GRAY]), "animated"),
        (encode_test_image(PHOTO.convert("1")), r"unsupported mode \(1\)"),
        (encode_test_image(GRAY.convert("F"), "TIFF"), r"unsupported mode \(F\)"),
        (encode_test_image(PHOTO, "EPS"), r"unsupported format \(EPS\)"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", r"unsupported format \(HEIF\)"),
    ],
    ids=range(8),
)
def test_unusable_file_reports_its_reason(data, reason):
    with pytest.raises(UnusableImageError, match=reason):
        mark_file(data)


def test_too_many_pixels_are_reported_with_the_limit(monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    with pytest.raises(UnusableImageError, match=r"too large \(over 1,000 pixels\)"):
        mark_file(IMAGE_FILES["png"])


def test_suffixes_are_either_supported_or_named():
    assert {".jpg", ".mpo", ".avif", ".jp2", ".gif", ".tga"} <= images.SUFFIXES
    assert images.SUFFIXES.isdisjoint([*images.UNSUPPORTED_SUFFIXES, ".h5", ".pdf"])
    assert images.UNSUPPORTED_SUFFIXES[".heic"] == "unsupported format (HEIF)"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP"])
@given(index=st.integers(6, len(make_exif(6)) - 1), value=st.integers(0, 255))
def test_malformed_exif_is_kept_and_does_not_prevent_marking(format_name, index, value):
    exif = bytearray(make_exif(6))
    exif[index] = value
    data = encode_test_image(PHOTO.resize((12, 8)), format_name, exif=bytes(exif))
    marked = mark_file(data)
    assert exif[6:] in marked.data
    assert decode_image(marked.data).shape == decode_image(data).shape


@pytest.mark.parametrize("name", ["mpo", "webp", "tiff", "gif", "jpeg 2000", "tga"])
def test_damaged_header_is_marked_or_reported(name):
    generator = np.random.default_rng(0)
    marked_count = 0
    for _ in range(25):
        data = bytearray(IMAGE_FILES[name])
        data[generator.integers(200)] ^= 1 << generator.integers(4)
        with warnings.catch_warnings(action="ignore"), suppress(UnusableImageError):
            marked = mark_file(bytes(data))
            assert decode_image(marked.data).shape == decode_image(bytes(data)).shape
            marked_count += 1
    assert marked_count > 0


@pytest.mark.parametrize("orientation", range(1, 9))
def test_decode_image_applies_the_orientation_as_pillow_does(orientation):
    data = IMAGE_FILES[f"jpeg orientation {orientation}"]
    assert np.array_equal(decode_image(data), ImageOps.exif_transpose(open_file(data)))


def test_decode_image_scales_16_bit_gray():
    assert np.array_equal(decode_image(IMAGE_FILES["png gray 16"]), GRAY.convert("RGB"))


@given(st.integers(1, 90), st.integers(1, 90), st.integers(0, 8))
def test_rendered_pattern_has_the_image_size_and_keeps_its_budget(height, width, repeats):
    change = render_pattern(PATTERN, repeats, height, width)
    assert change.shape == (height, width, 3)
    assert np.abs(change).max() <= BUDGET


def test_pattern_tiles_scale_with_the_short_side():
    assert (render_pattern(PATTERN, 3, 12, 20) == np.tile(PATTERN, (3, 5, 1))).all()
    larger = render_pattern(PATTERN, 3, 36, 60)
    assert np.allclose(larger[1::3, 1::3], render_pattern(PATTERN, 3, 12, 20))
