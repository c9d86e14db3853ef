"""Decoding: depths, orientations and sizes."""

import struct
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms import v2

from memopt.resnet.data import decoding
from memopt.resnet.data.decoding import UnreadableImage, decode
from memopt.resnet.data.images import read_image
from memopt.resnet.data.mask_files import to_labels
from memopt.resnet.data.transforms import Crop
from memopt.resnet.recipes import IMAGENET

GREY = np.arange(256).reshape(8, 32)
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8))


def write_png(name, size, depth, colour_type, rows=()):
    """Pillow writes neither 16-bit colour nor a header without its pixels."""
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", *size, depth, colour_type, 0, 0, 0),
        b"IDAT": zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)),
        b"IEND": b"",
    }
    with open(name, "wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        for kind, data in chunks.items():
            file.write(len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4))


def write_tiff(name, bits, photometric, pixels):
    tags = {256: 32, 257: 8, 258: bits, 262: photometric, 273: 8, 279: len(pixels)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    head = b"II*\0" + struct.pack("<I", 8 + len(pixels))
    Path(name).write_bytes(head + pixels + struct.pack("<H", len(tags)) + entries + bytes(4))


def grey(name):
    return np.asarray(read_image(name))[..., 0]


def test_a_stated_depth_is_followed():
    twelve = (GREY * 4095 / 255).round().astype(">u2")
    write_tiff("12.tif", 12, 1, bytes.fromhex("".join(f"{value:03x}" for value in twelve.flat)))
    Path("12.pgm").write_bytes(b"P5 32 8 4095\n" + twelve.tobytes())
    write_tiff("x-ray.tif", 16, 0, ((255 - GREY) * 257).astype("<u2").tobytes())
    write_png("colour.png", (32, 8), 16, 2, (GREY * 257).repeat(3, 1).astype(">u2"))
    for name in ("12.tif", "12.pgm", "x-ray.tif", "colour.png"):
        np.testing.assert_array_equal(grey(name), GREY, name)


@pytest.mark.parametrize("scale", [1, 4, 16], ids=["8 bits", "10 bits", "12 bits"])
def test_few_bits_in_a_wide_sample_do_not_read_as_black(scale):
    Image.fromarray((GREY * scale).astype(np.uint16)).save("16.png")
    Image.fromarray((GREY * scale).astype(np.int32)).save("32.tif")
    write_png("colour.png", (32, 8), 16, 2, (GREY * scale).repeat(3, 1).astype(">u2"))
    for name in ("16.png", "32.tif", "colour.png"):
        with pytest.raises(UnreadableImage, match=f"{name}: it uses at most 12 of its bits"):
            read_image(name)


def test_a_dark_image_that_was_widened_to_16_bits_stays_dark():
    Image.fromarray((GREY % 8 * 257).astype(np.uint16)).save("dark.png", transparency=257)
    np.testing.assert_array_equal(grey("dark.png"), np.where(GREY % 8 == 1, 255, GREY % 8))


@pytest.mark.parametrize("name", ["photo.jpg", "photo.png", "photo.tif", "photo.webp"])
def test_each_orientation_is_turned_once(name):
    exif = Image.Exif()
    for exif[0x0112] in range(10):
        NOISE.save(name, exif=exif)
        with Image.open(name) as stored:
            expected = ImageOps.exif_transpose(stored)
        np.testing.assert_array_equal(read_image(name), expected)
        assert decode(name, None).full_size == expected.size


@pytest.mark.parametrize("name", ["photo.jpg", "photo.png", "photo.webp"])
@pytest.mark.parametrize(
    "tag",
    [(282, 2, 3, b"72"), (296, 4, 1, b"\0\0\1"), (34665, 4, 1, b"\xff\xff"), (305, 99, 1, b"")],
    ids=["text for a number", "too wide", "points nowhere", "unknown type"],
)
def test_an_odd_exif_tag_does_not_matter(name, tag):
    entries = b"".join(struct.pack("<HHI4s", *entry) for entry in [(274, 3, 1, b"\6"), tag])
    NOISE.save(name, exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4))
    assert read_image(name).size == (8, 12)


@pytest.mark.parametrize("name", ["photo.jpg", "photo.png", "photo.webp"])
def test_exif_that_is_garbage_leaves_the_photo_as_stored(name):
    NOISE.save(name, exif=b"Exif\0\0not a TIFF header")
    assert read_image(name).size == (12, 8)


@pytest.mark.parametrize("size", [(16_000, 16_000), (100_001, 1), (1, 100_001)])
def test_an_image_over_the_limit_is_refused_from_its_header(size):
    write_png("huge.png", size, 8, 2)
    before = Image.MAX_IMAGE_PIXELS
    with pytest.raises(UnreadableImage, match="limit of 250,000,000 pixels, or 100,000 a side"):
        read_image("huge.png")
    assert before == Image.MAX_IMAGE_PIXELS


def test_a_phones_largest_photo_is_within_the_limit():
    Image.new("1", (16_320, 12_240), 1).save("large.pbm")
    assert decode("large.pbm", 224).factor == 8


@pytest.fixture
def small_is_large(monkeypatch):
    monkeypatch.setattr(decoding, "_ORDINARY_PIXELS", 1000)
    monkeypatch.setattr(decoding, "_BAND_PIXELS", 5000)


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.png", "RGB"), ("a.png", "RGBA"), ("a.png", "P"), ("a.png", "1"), ("a.jpg", "L")],
)
def test_a_large_image_shrinks_in_bands_and_looks_the_same(small_is_large, name, mode):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.radial_gradient("L").resize((403, 304)).convert(mode).save(name, exif=exif)
    whole, small = read_image(name), read_image(name, 16)
    assert (whole.size, small.size) == ((304, 403), (76, 101))
    np.testing.assert_allclose(small, np.asarray(whole.reduce(4), int), atol=3 * (name == "a.jpg"))


def test_a_large_mask_shrinks_with_its_image_and_gains_no_label(small_is_large):
    labels = np.zeros((300, 400), np.uint16)
    labels[102:, 50:] = 300
    Image.fromarray(labels).save("mask.png")
    small = to_labels(decode("mask.png", 16), Path("mask.png"))
    np.testing.assert_array_equal(small, labels[2::4, 2::4])


@pytest.mark.parametrize("shape", [(7, 300), (301, 9), (40, 900)])
@pytest.mark.parametrize("ten_crop", [False, True])
def test_the_crops_of_a_strip_match_torchvisions(shape, ten_crop):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))
    pixels, _ = Crop("imagenet", replace(IMAGENET, size=28), ten_crop)(image, 0)
    resized = v2.functional.pil_to_tensor(v2.Resize(32)(image))
    crops = v2.TenCrop(28)(resized) if ten_crop else [v2.CenterCrop(28)(resized)]
    if ten_crop and (resized.shape[2] - 28) % 2:  # a mirrored centre may lie one pixel aside
        pixels, crops = pixels[:9], crops[:9]
    torch.testing.assert_close(pixels, torch.stack(crops), atol=2, rtol=0)


@pytest.mark.parametrize("size", [(100_000, 1), (1, 100_000)])
def test_a_strip_is_not_enlarged_whole(size, monkeypatch):
    def resize(image, size, *args, real=Image.Image.resize, **kwargs):
        assert max(size) <= 256
        return real(image, size, *args, **kwargs)

    monkeypatch.setattr(Image.Image, "resize", resize)
    pixels, _ = Crop("imagenet", IMAGENET, True)(Image.new("RGB", size, "white"), 0)
    assert pixels.shape == (10, 3, 224, 224)
    assert pixels.min() == 255
