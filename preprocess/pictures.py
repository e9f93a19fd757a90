"""Image files as a viewer shows them: upright, in sRGB, on white. Pillow does the decoding."""

import base64
import io
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from urllib.parse import unquote_to_bytes

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from preprocess.config import RequestLimits
from preprocess.errors import RequestError, blame_field

# Resizing may pad a photo to a square, but must not blow a thin strip up without bound.
_WORKING_ROOM = 4
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# The keys are EXIF orientations. From 5 on, width and height change places.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class PictureError(ValueError):
    """The client's mistake, in words that follow the image's name."""


class Picture:
    """A file of which only the header has been read."""

    def __init__(self, file: bytes, max_pixels: int) -> None:
        too_large = f"is over the limit of {max_pixels} pixels"
        try:
            self._image = image = Image.open(io.BytesIO(file), formats=_FORMATS)
            # PNG's own version of this method decodes the file.
            self._orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        except UnidentifiedImageError:
            raise PictureError("is not a PNG, JPEG, WebP or GIF file") from None
        except Image.DecompressionBombError:
            raise PictureError(too_large) from None
        except Exception as error:  # Each of Pillow's plug-ins fails in its own way.
            raise PictureError(f"is broken: {error}") from None
        if image.width * image.height > max_pixels:
            raise PictureError(f"is {image.width}x{image.height}, which {too_large}")
        self.size = image.size[::-1] if self._orientation in range(5, 9) else image.size

    def decode(self) -> Image.Image:
        """Gives the first frame. It works only once, so that the request does not keep the file."""
        image: Image.Image = self._image
        del self._image
        try:
            image.load()
        except Exception as error:
            raise PictureError(f"is broken: {error}") from None
        profile = image.info.get("icc_profile")
        if image.mode.startswith("I"):
            image = _to_eight_bits(image)
        opacity = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
        image = _in_srgb(image, profile)
        if opacity:
            image = Image.composite(image, Image.new("RGB", image.size, "white"), opacity)
        if self._orientation in _TURNS:
            image = image.transpose(_TURNS[self._orientation])
        return image


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    # The caller has taken the transparency, of whose loss Pillow would warn.
    image.info.pop("transparency", None)
    if profile:
        mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
        # A viewer also shows a file whose profile is broken, or is for other channels.
        with suppress(ImageCms.PyCMSError):
            profiles = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            return ImageCms.buildTransform(*profiles, mode, "RGB").apply(image.convert(mode))
    return image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip 16-bit grey to white."""
    levels = np.asarray(image)
    clear = levels == image.info.get("transparency", -1)
    return Image.fromarray(np.where(clear, 255, levels >> 8).astype(np.uint8))


def image_error(index: int, problem: str, status: int = 400) -> RequestError:
    return blame_field("", "messages", f": image {index + 1} {problem}", status)


def unless_optional(is_optional: bool) -> AbstractContextManager[None]:
    """An image's error ends its request, unless that can do without the image."""
    return suppress(RequestError) if is_optional else nullcontext()


def is_inline(url: str) -> bool:
    return url[:5].lower() == "data:"


def _read_inline(url: str) -> bytes:
    header, _, payload = url.partition(",")
    try:
        data = unquote_to_bytes(payload)
        # Some clients leave the padding out, and too much of it does no harm.
        return base64.urlsafe_b64decode(data + b"==") if header.endswith(";base64") else data
    except ValueError as error:
        raise PictureError(f"is not valid base64: {error}") from None


@contextmanager
def blaming_image(index: int) -> Iterator[None]:
    try:
        yield
    except PictureError as error:
        raise image_error(index, str(error)) from None


def open_pictures(
    urls: list[str],
    downloads: dict[int, bytes],
    optional: Container[int],
    limits: RequestLimits,
    is_too_thin: Callable[[tuple[int, int], int], bool],
) -> list[Picture | None]:
    """Reads only their headers, which give their sizes. An optional one may give None."""
    pictures: list[Picture | None] = [None] * len(urls)
    pixels = 0
    # If they have too many pixels together, it is the oldest optional ones that must go.
    for index in sorted(range(len(urls)), key=lambda at: (at in optional) * (len(urls) - at)):
        if not (is_inline(urls[index]) or index in downloads):
            continue
        with unless_optional(index in optional), blaming_image(index):
            file = downloads.pop(index) if index in downloads else _read_inline(urls[index])
            width, height = size = (picture := Picture(file, limits.max_image_pixels)).size
            if is_too_thin(size, _WORKING_ROOM * limits.max_image_pixels):
                raise PictureError(f"is {width}x{height}, which is too thin to resize")
            if pixels + width * height > (limit := limits.max_request_pixels):
                raise PictureError(f"takes the request over the limit of {limit} pixels")
            pictures[index], pixels = picture, pixels + width * height
    return pictures
