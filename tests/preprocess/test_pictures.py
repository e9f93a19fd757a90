import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageFile, ImageOps

from harness.models.vision import as_file, noise
from preprocess.pictures import Picture, PictureError

PHOTO = noise(96, 64)
GREY = PHOTO.convert("L")
WHITE = Image.new("RGB", PHOTO.size, "white")
LEFT_HALF = Image.fromarray(np.tile(np.uint8([255] * 48 + [0] * 48), (64, 1)))
HALF_CLEAR = Image.merge("RGBA", (*PHOTO.split(), LEFT_HALF))
PALETTE = PHOTO.quantize(200)
DEEP = np.asarray(GREY, np.uint16) * 257


def keyed_palette():
    keyed = PALETTE.copy()
    keyed.putpalette([*PALETTE.getpalette(), 0, 0, 0])
    keyed.paste(200, (48, 0, 96, 64))
    return keyed


def on_white(image):
    return Image.composite(image.convert("RGB"), WHITE, LEFT_HALF)


# A file, what it shows, and the mean error that its format allows.
FILES = {
    "PNG": (as_file(PHOTO), PHOTO, 0),
    "JPEG": (as_file(PHOTO, "JPEG", quality=95), PHOTO, 3),
    "progressive JPEG": (as_file(PHOTO, "JPEG", quality=95, progressive=True), PHOTO, 3),
    "phone JPEG": (
        as_file(PHOTO, "MPO", quality=95, save_all=True, append_images=[WHITE]),
        PHOTO,
        3,
    ),
    "CMYK": (as_file(PHOTO.convert("CMYK"), "JPEG", quality=95), PHOTO, 3),
    "WebP": (as_file(PHOTO, "WEBP", lossless=True), PHOTO, 0),
    "animated GIF": (as_file(PALETTE, "GIF", save_all=True, append_images=[WHITE]), PALETTE, 0),
    "grey": (as_file(GREY), GREY, 0),
    "one bit": (as_file(GREY.convert("1")), GREY.convert("1"), 0),
    "palette": (as_file(PALETTE), PALETTE, 0),
    "16-bit": (as_file(Image.fromarray(DEEP)), GREY, 0),
    "16-bit keyed": (
        as_file(Image.fromarray(np.where(np.asarray(LEFT_HALF), DEEP, 5)), transparency=5),
        on_white(GREY),
        0,
    ),
    "alpha": (as_file(HALF_CLEAR), on_white(PHOTO), 0),
    "alpha WebP": (as_file(HALF_CLEAR, "WEBP", lossless=True), on_white(PHOTO), 0),
    "grey alpha": (as_file(Image.merge("LA", (GREY, LEFT_HALF))), on_white(GREY), 0),
    "half alpha": (
        as_file(Image.new("RGBA", PHOTO.size, (0, 0, 255, 128))),
        Image.new("RGB", PHOTO.size, (127, 127, 255)),
        0,
    ),
    "keyed PNG": (as_file(keyed_palette(), transparency=200), on_white(PALETTE), 0),
    "keyed GIF": (as_file(keyed_palette(), "GIF", transparency=200), on_white(PALETTE), 0),
}


def mean_error(image, expected):
    assert (image.mode, image.size) == ("RGB", expected.size)
    return np.abs(np.asarray(image, int) - np.asarray(expected.convert("RGB"))).mean()


@pytest.mark.parametrize("kind", FILES)
def test_each_kind_of_file_reads_as_it_is_shown(kind):
    file, shown, allowed = FILES[kind]
    assert mean_error(Picture(file, 10**6).decode(), shown) <= allowed


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_rotation_is_known_from_the_header(kind, orientation):
    tagged = PHOTO.copy()
    tagged.getexif()[0x0112] = orientation
    upright = ImageOps.exif_transpose(tagged)
    picture = Picture(as_file(PHOTO, kind, exif=tagged.getexif(), quality=95), 10**6)
    assert picture.size == upright.size
    assert mean_error(picture.decode(), upright) < 4


def test_sizes_are_read_and_refused_without_decoding(monkeypatch):
    huge = as_file(Image.new("1", (20_000, 20_000)))
    monkeypatch.setattr(ImageFile.ImageFile, "load", pytest.fail)
    assert {Picture(file, 10**6).size for file, _, _ in FILES.values()} == {(96, 64)}
    with pytest.raises(PictureError, match="96x64, which is over the limit of 6000 pixels"):
        Picture(FILES["PNG"][0], 6000)
    with pytest.raises(PictureError, match="over the limit of 6000 pixels"):
        Picture(huge, 6000)


@pytest.mark.parametrize(
    "file", [b"", b"<html>", as_file(PHOTO, "TIFF"), as_file(PHOTO, "EPS")[:999]], ids=len
)
def test_other_formats_are_refused(file):
    with pytest.raises(PictureError, match="is not a PNG, JPEG, WebP or GIF"):
        Picture(file, 10**6)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(sorted(FILES)), st.integers(0, 300), st.binary(max_size=4), st.booleans())
def test_a_damaged_file_reads_or_is_refused(kind, at, damage, cut):
    file = FILES[kind][0]
    file = file[:at] + damage + (b"" if cut else file[at + len(damage) :])
    try:
        picture = Picture(file, 10**6)
        image = picture.decode()
    except PictureError:
        return
    assert (image.mode, image.size) == ("RGB", picture.size)


def profile_with_red_and_blue_swapped():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return re.sub(rb"[rb]XYZ", lambda tag: b"bXYZ" if tag[0] == b"rXYZ" else b"rXYZ", srgb)


@pytest.mark.parametrize(
    ("stored", "shown"), [(PHOTO, PHOTO), (PALETTE, PALETTE), (HALF_CLEAR, on_white(PHOTO))]
)
def test_a_colour_profile_is_applied_and_a_broken_one_is_not(stored, shown):
    swapped = Image.merge("RGB", shown.convert("RGB").split()[::-1])
    for profile, expected in ((profile_with_red_and_blue_swapped(), swapped), (b"broken", shown)):
        decoded = Picture(as_file(stored, icc_profile=profile), 10**6).decode()
        assert mean_error(decoded, expected) < 0.5
