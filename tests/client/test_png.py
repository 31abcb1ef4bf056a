"""Our own PNG writer, read by Pillow and by zlib."""

import io
import json
import zlib

import numpy as np
import pytest
from PIL import Image

from calotype.client.files import encode_picture
from calotype.client.png import encode_png


def compressed_pixels(content):
    """The data of the IDAT chunks, once every chunk's checksum is found right."""
    stream = io.BytesIO(content[8:])
    data = b""
    while length := stream.read(4):
        body = stream.read(4 + int.from_bytes(length))
        assert zlib.crc32(body) == int.from_bytes(stream.read(4))
        if body.startswith(b"IDAT"):
            data += body[4:]
    return data


@pytest.mark.parametrize("shape", [(1, 1, 3), (400, 1, 4), (301, 333, 3), (257, 256, 4), (3, 50_000, 3)], ids=str)
@pytest.mark.parametrize("levels", [3, 256])  # with few, the filter meets many ties
def test_pixels_come_back_unchanged(shape, levels):
    pixels = np.random.default_rng(0).integers(0, levels, shape, np.uint8)[::-1]
    content = encode_png(pixels)
    np.testing.assert_array_equal(Image.open(io.BytesIO(content)), pixels)
    assert len(zlib.decompress(compressed_pixels(content))) == pixels.size + len(pixels)


def test_a_grainy_picture_is_about_as_small_as_pillows():
    generator = np.random.default_rng(0)
    smooth = Image.fromarray(generator.integers(20, 230, (16, 16, 3), np.uint8)).resize((256, 256))
    pixels = (smooth + generator.normal(0, 1.5, (256, 256, 3))).clip(0, 255).astype(np.uint8)
    stock = io.BytesIO()
    Image.fromarray(pixels).save(stock, "PNG")
    assert len(encode_png(pixels)) <= 1.05 * stock.tell()


@pytest.mark.parametrize(("mode", "info"), [("RGB", {}), ("RGBA", {}), ("L", {}), ("RGB", {"icc_profile": b"own"})])
def test_a_file_has_its_text_and_whatever_else_the_picture_has(mode, info):
    picture = Image.new(mode, (5, 4), "orange")
    picture.info |= info
    settings = {"seed": 7, "negative_prompt": "é"}
    saved = Image.open(io.BytesIO(encode_picture(picture, ".png", "狐", settings)))
    assert (saved.mode, saved.tobytes()) == (mode, picture.tobytes())
    assert (saved.info["prompt"], saved.info["seed"], json.loads(saved.info["settings"])) == ("狐", "7", settings)
    assert saved.info.get("icc_profile") == info.get("icc_profile")
