"""Image files as a viewer shows them: upright, in sRGB, on white. Pillow does the decoding."""

import io
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# By EXIF orientation. From 5 on, width and height change places.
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
        except Exception as error:  # each of Pillow's plug-ins fails in its own way
            raise PictureError(f"is broken: {error}") from None
        if image.width * image.height > max_pixels:
            raise PictureError(f"is {image.width}x{image.height}, which {too_large}")
        self.size = image.size[::-1] if self._orientation in range(5, 9) else image.size

    def decode(self) -> Image.Image:
        """The first frame. Only once, so that the request does not keep it."""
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
