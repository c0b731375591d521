"""Image bytes to the RGB pixels that a viewer would show."""

import io
import threading
import warnings
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps, ImageStat

from grounding_datasets.common.errors import GroundingError, reason

MAX_PIXELS = 80_000_000
MAX_IMAGE_BYTES = 64 * 2**20
# In order of preference when a sample has several. Formats that run other programs, such as EPS, are left out.
SUFFIXES = ("jpg", "jpeg", "jfif", "png", "webp", "avif", "gif", "bmp", "tif", "tiff", "ppm", "pgm")
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
_ORIENTATION_TAG = 0x0112
_CALLERS_IMAGE = threading.Lock()  # It may be in a list twice, and two threads cannot load it at once.
Encoded = bytes | Image.Image  # a file's content, or an image that the caller has opened

# Such images are past MAX_PIXELS too, and are reported by name.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class BadImage(GroundingError):
    """One image cannot be used."""


def read_file(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_IMAGE_BYTES:
            raise BadImage(f"larger than {MAX_IMAGE_BYTES // 2**20} MiB")
        if not path.is_file():
            raise BadImage("not a file")
        return path.read_bytes()
    except OSError as error:
        raise BadImage(error.strerror) from error


def open_header(data: bytes) -> Image.Image:
    too_large = f"more than {MAX_PIXELS // 10**6} megapixels"
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError as error:
        raise BadImage(too_large) from error
    except Exception as error:  # Pillow's parsers raise many kinds on damaged input.
        raise BadImage("not an image in a supported format") from error
    if image.width * image.height > MAX_PIXELS:
        raise BadImage(too_large)
    return image


def is_plain(header: Image.Image) -> bool:
    """Whether a bare `convert("RGB")`, which is all that other tools do, shows this image correctly."""
    return (
        header.format in ("JPEG", "PNG", "WEBP")
        and header.mode in ("RGB", "L")
        and not header.has_transparency_data
        and _to_srgb(header.info.get("icc_profile"), header.mode) is None
        and header.getexif().get(_ORIENTATION_TAG, 1) == 1
    )


def decode(data: Encoded, at_least: int | None = None) -> Image.Image:
    """Upright sRGB. With `at_least`, a JPEG is decoded at the smallest scale whose sides are that long."""
    image = open_header(data) if isinstance(data, bytes) else data
    try:
        if image is data:
            with _CALLERS_IMAGE:
                image = image.copy()
        elif at_least:
            image.draft(None, (at_least, at_least))
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image)
    except Exception as error:
        raise BadImage(f"cannot be decoded ({reason(error)})") from error


def central_square(data: Encoded, at_least: int) -> Image.Image:
    """What a model is shown. Nothing is padded or recolored: color is what is being measured."""
    image = decode(data, at_least)
    side = min(image.size)
    left, top = (image.width - side) // 2, (image.height - side) // 2
    return image if image.width == image.height else image.crop((left, top, left + side, top + side))


def thumbnail(data: bytes, size: int) -> Image.Image:
    return central_square(data, size).resize((size, size), Image.Resampling.BICUBIC)


def _to_rgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        image = _on_contrasting_ground(image.convert("RGBA"))
    if image.mode == "P":
        image = image.convert("RGB")
    if transform := _to_srgb(profile, image.mode):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips, which turns a 16-bit photo white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    white = (1 if values.max() <= 1 else 255) if image.mode == "F" else 65535
    return Image.fromarray(np.rint(values * (255 / max(white, values.max()))).clip(0, 255).astype(np.uint8))


def _on_contrasting_ground(image: Image.Image) -> Image.Image:
    """White, as in a viewer, unless that would hide a nearly white subject."""
    alpha = image.getchannel("A")
    nearly_white = alpha.getbbox() is not None and min(ImageStat.Stat(image, alpha).mean[:3]) > 224
    ground = Image.new("RGB", image.size, "gray" if nearly_white else "white")
    ground.paste(image, mask=alpha)
    return ground


@lru_cache(maxsize=32)
def _to_srgb(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    if not profile or mode not in ("RGB", "CMYK"):
        return None
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if mode == "RGB" and "srgb" in ImageCms.getProfileDescription(source).lower():
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None  # Viewers ignore a broken profile too.
