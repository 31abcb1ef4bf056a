"""Pictures as people have them. Each must act as its upright 8-bit twin."""

import io
import os

import numpy as np
import pytest
from PIL import ExifTags, Image

import calotype
from calotype.client.pictures import load_picture
from tests.support import SMALL, assert_close, media, oracle, picture

EDIT = {"prompt": "make it snow", "seed": 3, "output_resolution": 64, **SMALL}
COLOUR = picture(1, 96, 48)
GREY = COLOUR.convert("L")
GLASS = picture(2, 96, 48, "RGBA")
PALETTE = COLOUR.quantize(32)


def saved(image, format_, **options):
    content = io.BytesIO()
    image.save(content, format_, **options)
    return content.getvalue()


def stored_pixels(content):
    return np.asarray(Image.open(io.BytesIO(content)))


def turned_jpeg(orientation, upright):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    content = saved(COLOUR, "JPEG", exif=exif)
    return content, upright(stored_pixels(content))


def palette_colours(transparent=None):
    indices = np.asarray(PALETTE)
    colours = np.array(PALETTE.getpalette(), np.uint8).reshape(-1, 3)[indices]
    return colours if transparent is None else np.dstack([colours, np.uint8(255) * (indices != transparent)])


def cmyk_jpeg():
    content = saved(COLOUR.convert("CMYK"), "JPEG", quality=100)
    inks = stored_pixels(content)
    assert not inks[..., 3].any()
    return content, 255 - inks[..., :3]


def as_rgb(grey):
    return np.dstack([np.asarray(grey)] * 3)


DEEP_GREY = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
FILES = {
    "PNG": lambda: (saved(COLOUR, "PNG"), COLOUR),
    "JPEG turned right": lambda: turned_jpeg(6, lambda pixels: np.rot90(pixels, -1)),
    "JPEG turned left": lambda: turned_jpeg(8, np.rot90),
    "JPEG mirrored": lambda: turned_jpeg(2, np.fliplr),
    "palette": lambda: (saved(PALETTE, "PNG"), palette_colours()),
    "palette with a hole": lambda: (saved(PALETTE, "PNG", transparency=3), palette_colours(3)),
    "grey": lambda: (saved(GREY, "PNG"), as_rgb(GREY)),
    "grey with alpha": lambda: (
        saved(GLASS.convert("LA"), "PNG"),
        np.dstack([as_rgb(GLASS.convert("L")), np.asarray(GLASS)[..., 3]]),
    ),
    "CMYK": cmyk_jpeg,
    "16-bit PNG": lambda: (saved(DEEP_GREY, "PNG"), as_rgb(GREY)),
    "16-bit PNG with a hole": lambda: (
        saved(DEEP_GREY, "PNG", transparency=DEEP_GREY.getpixel((0, 0))),
        np.dstack([as_rgb(GREY), np.uint8(255) * (np.asarray(GREY) != GREY.getpixel((0, 0)))]),
    ),
    "16-bit TIFF": lambda: (saved(DEEP_GREY, "TIFF"), as_rgb(GREY)),
    "transparent": lambda: (saved(GLASS, "PNG"), GLASS),
    "WebP": lambda: (saved(COLOUR, "WEBP", lossless=True), COLOUR),
    "animated GIF": lambda: (
        saved(PALETTE, "GIF", save_all=True, append_images=[picture(5, 96, 48).quantize(32)]),
        palette_colours(),
    ),
}
ARRAYS = {
    "uint8": (np.asarray(COLOUR), COLOUR),
    "uint16": (np.asarray(COLOUR).astype(np.uint16) * 257, COLOUR),
    "int64": (np.asarray(COLOUR).astype(np.int64), COLOUR),
    "float32": (np.asarray(GLASS, np.float32) / 255, GLASS),
    "grey": (np.asarray(GREY), as_rgb(GREY)),
    "one channel": (np.asarray(GREY)[..., None], as_rgb(GREY)),
    "strided": (np.asarray(COLOUR)[::-1, ::2], np.asarray(COLOUR)[::-1, ::2].copy()),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_file_gives_the_result_of_its_twin_in_every_form(client, qwen, tmp_path, kind):
    content, twin = FILES[kind]()
    path = tmp_path / "no suffix"
    path.write_bytes(content)
    with Image.open(path) as lazy, path.open("rb") as file:
        for source in (path, str(path), content, io.BytesIO(content), file, lazy):
            np.testing.assert_array_equal(load_picture(source, "image", 10**6), twin)
    expected = oracle(qwen, image=Image.fromarray(np.asarray(twin)), **EDIT)
    assert_close(media(client.generate(image=path, **EDIT)), expected)


@pytest.mark.parametrize("kind", ARRAYS)
def test_an_array_gives_the_result_of_its_twin(client, qwen, kind):
    array, twin = ARRAYS[kind]
    expected = oracle(qwen, image=Image.fromarray(np.asarray(twin)), **EDIT)
    assert_close(media(client.generate(image=array, **EDIT)), expected)


@pytest.mark.parametrize(
    "content",
    [b"", b"not a picture", *(saved(COLOUR, format_)[:900] for format_ in ("PNG", "JPEG", "GIF"))],
    ids=["empty", "text", "cut PNG", "cut JPEG", "cut GIF"],
)
def test_a_damaged_file_names_itself(client, tmp_path, content):
    (path := tmp_path / "holiday.png").write_bytes(content)
    with pytest.raises(calotype.InvalidRequestError, match=r"image\[1\] '.*holiday\.png'"):
        client.generate(image=[COLOUR, path], **EDIT)


def test_a_cut_file_that_pillow_has_opened_names_itself(client, tmp_path):
    (path := tmp_path / "holiday.png").write_bytes(saved(COLOUR, "PNG")[:900])
    with Image.open(path) as lazy, pytest.raises(calotype.InvalidRequestError, match=r"holiday\.png.*truncated"):
        client.generate(image=lazy, **EDIT)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("nowhere.png", "'nowhere.png' does not exist"),
        (".", "Is a directory"),
        (7, "must be a path, bytes, a PIL picture or an array"),
        (np.zeros((3, 64, 64), np.uint8), r"not \(3, 64, 64\)"),
        (np.zeros((0, 64, 3), np.uint8), "is 64x0"),
        (np.full((64, 64, 3), 255.0), "from 0 to 1"),
        (np.full((64, 64, 3), np.nan), "from 0 to 1"),
        (Image.new("RGB", (4000, 1)), "aspect ratio"),
    ],
)
def test_what_is_no_picture_is_refused(client, image, message):
    with pytest.raises(calotype.InvalidRequestError, match=message):
        client.generate(image=image, **EDIT)


def test_a_source_that_can_be_read_only_once():
    """Its header is read before its pixels."""
    expected = Image.linear_gradient("L").convert("RGB")
    content = io.BytesIO()
    expected.save(content, "PNG")
    for as_path in (False, True):
        reading, writing = os.pipe()
        os.write(writing, content.getvalue())
        os.close(writing)
        with open(reading, "rb") as stream:
            np.testing.assert_array_equal(
                load_picture(f"/dev/fd/{reading}" if as_path else stream, "image", 10**6), expected
            )
