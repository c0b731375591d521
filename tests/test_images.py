import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

import grounding
from grounding.data.image_cache import square_pixels
from grounding_datasets.images import BadImage, decode, thumbnail
from helpers import encoded, pairs, picture, write_tar

RED = (200, 30, 40)


@pytest.mark.parametrize(
    ("image", "format", "expected"),
    [
        (Image.new("RGB", (8, 8), RED).convert("CMYK"), "JPEG", RED),
        (Image.new("RGB", (8, 8), RED).convert("CMYK"), "TIFF", RED),
        *((Image.new("RGB", (8, 8), RED).quantize(), format, RED) for format in ("PNG", "GIF", "BMP")),
        *((Image.new("RGB", (8, 8), RED), format, RED) for format in ("WEBP", "AVIF", "PPM")),
        (Image.new("L", (8, 8), 90), "JPEG", (90, 90, 90)),
        (Image.new("1", (8, 8), 1), "PNG", (255, 255, 255)),
        *((Image.new("I;16", (8, 8), 90 * 257), format, (90, 90, 90)) for format in ("PNG", "TIFF", "PPM")),
        (Image.new("F", (8, 8), 90 / 255), "TIFF", (90, 90, 90)),
    ],
)
def test_colors_are_those_that_a_viewer_shows(image, format, expected):
    assert np.abs(square_pixels(encoded(image, format), 4).astype(int) - expected).max() <= 3


def test_an_embedded_profile_is_applied():
    # A profile whose red and blue primaries have changed places.
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    profile = profile.replace("sRGB".encode("utf-16-be"), "swap".encode("utf-16-be"))
    data = encoded(Image.new("RGB", (8, 8), RED), "PNG", icc_profile=profile)
    assert np.abs(square_pixels(data, 4).astype(int) - RED[::-1]).max() <= 3


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("shade", [0, 255])
def test_a_shape_on_a_transparent_ground_stays_visible(mode, shade):
    image = Image.new("RGBA", (16, 16), (shade, shade, shade, 0))
    image.paste((shade, shade, shade, 255), (4, 4, 12, 12))
    pixels = square_pixels(encoded(image.quantize() if mode == "P" else image.convert(mode), "PNG"), 16).astype(int)
    assert (pixels[8, 8] == shade).all() and abs(pixels[0, 0] - shade).min() > 100


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_orientation_is_applied_in_training_and_by_pack(tmp_path, format):
    upright = Image.new("RGB", (16, 32), "blue")
    upright.paste("red", (0, 0, 16, 16))
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encoded(upright.rotate(90, expand=True), format, exif=exif)
    (tmp_path / "cat").mkdir()
    (tmp_path / f"cat/a.{format}").write_bytes(data)
    grounding.pack(tmp_path, tmp_path / "out", label_column="folder")
    import webdataset

    (sample,) = webdataset.WebDataset([str(tmp_path / "out/shard-000000.tar")], shardshuffle=False)
    for image in (decode(data), Image.open(io.BytesIO(sample["jpg"])), decode(sample["jpg"])):
        assert image.size == (16, 32) and image.getpixel((8, 4))[0] > 200 and image.getpixel((8, 28))[2] > 200


@pytest.mark.parametrize("side", [9000, 10_000, 19_724])
def test_a_huge_image_is_refused_from_its_header_and_counted(tmp_path, side):
    data = bytearray(picture(format="PNG"))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(BadImage, match="megapixels"):
        decode(bytes(data))
    result = grounding.check(write_tar(tmp_path / "s.tar", [*pairs([1]), ("big.png", bytes(data)), ("big.txt", "x")]))
    assert result["samples"] == 1 and "megapixels" in result["problems"][0]["message"]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
def test_a_cut_image_is_refused(format):
    data = encoded(Image.effect_noise((64, 64), 60).convert("RGB"), format)
    with pytest.raises(BadImage):
        decode(data[: len(data) * 2 // 3], at_least=1)


def test_nothing_is_padded_or_recolored():
    assert (square_pixels(encoded(Image.new("RGB", (90, 10), RED), "PNG"), 32) == RED).all()


@pytest.mark.parametrize("size", [24, 100])
def test_resizing_equals_pillows(size):
    data = encoded(Image.merge("RGB", [Image.effect_noise((90, 61), 40) for _ in range(3)]), "PNG")
    assert np.abs(square_pixels(data, size).astype(int) - np.asarray(thumbnail(data, size))).max() <= 2


def test_reduced_scale_decoding_gives_nearly_the_same_pixels():
    smooth = Image.merge("RGB", [Image.effect_noise((20, 15), 80) for _ in range(3)]).resize((2000, 1500))
    fast, whole = (square_pixels(encoded(smooth, format), 112).astype(int) for format in ("JPEG", "BMP"))
    assert np.abs(fast - whole).mean() < 2
