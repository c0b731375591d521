"""Image bytes to the RGB pixels that a viewer would show."""

import io
import struct
import threading
import warnings
import zlib
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageFile, ImageStat, PngImagePlugin

from grounding_datasets.common.errors import GroundingError, reason

MAX_PIXELS = 80_000_000
MAX_IMAGE_BYTES = 64 * 2**20
# In order of preference when a sample has several. Formats that run other programs, such as EPS, are left out.
SUFFIXES = ("jpg", "jpeg", "jfif", "png", "webp", "avif", "gif", "bmp", "tif", "tiff", "ppm", "pgm", "heic", "heif")
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "HEIF")
_ORIENTATION_TAG = 0x0112
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PNG_START = b"\x89PNG\r\n\x1a\n"
_PNG_METADATA = (b"tEXt", b"zTXt", b"iTXt", b"iCCP", b"eXIf", b"tIME", b"pHYs")
_CALLERS_IMAGE = threading.Lock()  # It may be in a list twice, and two threads cannot load it at once.
Encoded = bytes | Image.Image  # a file's content, or an image that the caller has opened

# Such images are past MAX_PIXELS too, and are reported by name.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
pillow_heif.register_heif_opener()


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


def without_bad_metadata(data: bytes) -> bytes:
    """A PNG without the damaged or oversized notes for which Pillow would refuse it. Anything else is unchanged."""
    if not data.startswith(_PNG_START):
        return data
    pieces, start, position = [], 0, len(_PNG_START)
    while position + 12 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, position)
        end = position + length + 12
        if kind in _PNG_METADATA and not _is_readable_chunk(data[position:end]):
            pieces.append(data[start:position])
            start = end
        position = len(data) if kind == b"IEND" else end
    return b"".join([*pieces, data[start:]]) if pieces else data


def _is_readable_chunk(chunk: bytes) -> bool:
    with suppress(Exception):
        stream = PngImagePlugin.PngStream(io.BytesIO(chunk))
        stream.call(*stream.read())
        return zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
    return False


def open_header(data: bytes) -> Image.Image:
    too_large = f"more than {MAX_PIXELS // 10**6} megapixels"
    try:
        image = Image.open(io.BytesIO(without_bad_metadata(data)), formats=_FORMATS)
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
        and _orientation(header) == 1
    )


def _orientation(image: Image.Image) -> int | None:
    """None if the EXIF data cannot be read. Viewers then show the pixels as they are."""
    try:
        return int(image.getexif().get(_ORIENTATION_TAG, 1))
    except Exception:
        return None


def decode(data: Encoded, at_least: int | None = None) -> Image.Image:
    """Upright sRGB with no metadata.

    With `at_least`, a JPEG is decoded at the smallest scale whose sides are that long.
    """
    image = open_header(data) if isinstance(data, bytes) else data
    try:
        if image is data:
            with _CALLERS_IMAGE:
                image = image.copy()
        elif at_least:
            image.draft(None, (at_least, at_least))
        image.load()
        turn = _TURNS.get(_orientation(image) or 1)
        image = _to_rgb(image if turn is None else image.transpose(turn))
        if isinstance(image, ImageFile.ImageFile):
            image = image.copy()  # A file's reader holds on to its metadata.
        image.info = {}  # Pillow would write a photo's comment into every thumbnail of it.
        return image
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


def portable(data: bytes, size: int | None) -> tuple[bytes, str]:
    """The file as it is, if any tool would read it correctly and it is small enough; otherwise a new one."""
    data = without_bad_metadata(data)
    header = open_header(data)
    shrink = size is not None and min(header.size) > size
    if not shrink and len(data) <= MAX_IMAGE_BYTES:
        decode(data, at_least=1)
        if is_plain(header):
            return data, {"JPEG": "jpg", "PNG": "png", "WEBP": "webp"}[header.format or ""]
    image = decode(data, size)
    if size and min(image.size) > size:
        scale = size / min(image.size)
        image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)
    encoded = io.BytesIO()
    try:
        image.save(encoded, "JPEG", quality=95, subsampling=0)  # Full-resolution color.
    except (OSError, ValueError) as error:
        raise BadImage(f"cannot be stored as JPEG ({error})") from error
    return encoded.getvalue(), "jpg"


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
