import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from timm_lipshift.data import MAX_PIXELS, load_splits, open_samples
from timm_lipshift.errors import InputError

DEEP = np.random.default_rng(0).integers(0, 65536, (4, 6, 4), dtype=np.uint16)
UNIT = DEEP / 65535
RGB = (DEEP[..., :3] >> 8).astype(np.uint8)


def png(values, size=None, extra=()):
    """Pillow cannot write 16-bit colour. Rows use the Sub filter, which depends on the pixel's width."""
    height, width, channels = values.shape
    stored = values.astype(">u2").view(np.uint8)
    rows = np.diff(stored, axis=1, prepend=np.uint8(0)).reshape(height, -1)
    header = struct.pack(">IIBBxxx", *(size or (width, height)), 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels])
    pixels = zlib.compress(np.pad(rows, ((0, 0), (1, 0)), constant_values=1).tobytes())
    chunks = [b"IHDR" + header, *extra, b"IDAT" + pixels, b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def tiff(values, order="<", deflate=False, planar=False, tags=(), content=None):
    height, width, channels = values.shape
    planes = values.transpose(2, 0, 1) if planar else [values]
    strips = [content or plane.astype(f"{order}u2").tobytes() for plane in planes]
    strips = [zlib.compress(strip) if deflate else strip for strip in strips]
    lengths = list(map(len, strips))
    fields = {256: [width], 257: [height], 258: [16] * channels, 259: [8 if deflate else 1]}
    fields |= {262: [2 if channels > 1 else 1], 273: np.cumsum([8, *lengths[:-1]]), 277: [channels]}
    fields |= {278: [height], 279: lengths, 284: [1 + planar], **dict(tags)}
    body, entries = b"".join(strips), b""
    for tag, numbers in sorted(fields.items()):
        packed = struct.pack(f"{order}{len(numbers)}H", *numbers)
        if len(packed) > 4:
            body, packed = body + packed, struct.pack(f"{order}I", 8 + len(body))
        entries += struct.pack(f"{order}HHI4s", tag, 3, len(numbers), packed)
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return start + body + struct.pack(f"{order}H", len(fields)) + entries + bytes(4)


def read(path):
    (sample,) = open_samples(path)
    return sample.pixels.permute(1, 2, 0).numpy()


def over_white(colour, alpha):
    return colour * alpha + 1 - alpha


def keyed(values):
    values = values.copy()
    values[0, 0] = 1
    return values


def key(values):
    return [b"tRNS" + values[0, 0].astype(">u2").tobytes()]


COLOUR, GREY, TWELVE = DEEP[..., :3], DEEP[..., :1], DEEP >> 4
PREMULTIPLIED = np.dstack([COLOUR // 2, DEEP[..., 3] // 2 + 32768])
DEEP_FILES = {
    "grey.png": (png(GREY), UNIT[..., :1]),
    "grey-alpha.png": (png(DEEP[..., :2]), over_white(UNIT[..., :1], UNIT[..., 1:2])),
    "grey-keyed.png": (png(GREY, extra=key(GREY)), keyed(UNIT[..., :1])),
    "rgb.png": (png(COLOUR), UNIT[..., :3]),
    "rgb-keyed.png": (png(COLOUR, extra=key(COLOUR)), keyed(UNIT[..., :3])),
    "rgba.png": (png(DEEP), over_white(UNIT[..., :3], UNIT[..., 3:])),
    "grey.tif": (tiff(GREY, ">"), UNIT[..., :1]),
    "grey-deflate.tif": (tiff(GREY, ">", deflate=True), UNIT[..., :1]),
    "negative.tif": (tiff(GREY, tags={262: [0]}), 1 - UNIT[..., :1]),
    "twelve.tif": (tiff(GREY[:1, :2], tags={258: [12]}, content=b"\xff\xf0\x01"), [[[1], [1 / 4095]]]),
    "intel.tif": (tiff(COLOUR), UNIT[..., :3]),
    "motorola.tif": (tiff(COLOUR, ">"), UNIT[..., :3]),
    "deflate.tif": (tiff(COLOUR, deflate=True), UNIT[..., :3]),
    "motorola-deflate.tif": (tiff(COLOUR, ">", deflate=True), UNIT[..., :3]),
    "planar.tif": (tiff(COLOUR, planar=True), UNIT[..., :3]),
    "turned.tif": (tiff(np.rot90(COLOUR), tags={274: [6]}), UNIT[..., :3]),
    "padded.tif": (tiff(DEEP, tags={338: [0]}), UNIT[..., :3]),
    "rgba.tif": (tiff(DEEP, tags={338: [2]}), over_white(UNIT[..., :3], UNIT[..., 3:])),
    "premultiplied.tif": (
        tiff(PREMULTIPLIED, tags={338: [1]}),
        PREMULTIPLIED[..., :3] / 65535 + 1 - PREMULTIPLIED[..., 3:] / 65535,
    ),
    "cmyk.tif": (tiff(DEEP, tags={262: [5]}), (1 - UNIT[..., :3]) * (1 - UNIT[..., 3:])),
    "rgb.ppm": (b"P6 6 4 65535\n" + COLOUR.astype(">u2").tobytes(), UNIT[..., :3]),
    "grey.pgm": (b"P5 6 4 65535\n" + GREY.astype(">u2").tobytes(), UNIT[..., :1]),
    "twelve.pgm": (b"P5 6 4 4095\n" + TWELVE[..., 0].astype(">u2").tobytes(), TWELVE[..., :1] / 4095),
    "plain.pgm": (b"P2 2 1 1000\n1 # note\n999\n", [[[0.001], [0.999]]]),
}


@pytest.mark.parametrize("name", DEEP_FILES)
def test_deep_files_keep_every_bit(tmp_path, name):
    content, expected = DEEP_FILES[name]
    (tmp_path / name).write_bytes(content)
    pixels = read(tmp_path / name)
    np.testing.assert_allclose(pixels, np.array(expected), rtol=0, atol=1e-15, strict=True)


def test_compressed_planes_are_refused_and_not_cut_short(tmp_path):
    (tmp_path / "planes.tif").write_bytes(tiff(COLOUR, deflate=True, planar=True))
    with pytest.raises(InputError, match="planes.tif holds 16-bit colour in separate planes"):
        read(tmp_path / "planes.tif")


def test_every_kind_of_file_trains_as_its_clean_copy(tmp_path):
    clean, exif = Image.fromarray(RGB), Image.Exif()
    exif[0x0112] = 8
    savers = {
        "0.PNG": lambda path: path.write_bytes(png(RGB.astype(np.uint16) * 257)),
        "1 1.Tiff": lambda path: path.write_bytes(tiff(RGB.astype(np.uint16) * 257, deflate=True)),
        "2é.WebP": lambda path: clean.save(path, lossless=True),
        "3.BMP": clean.save,
        "4.gif": clean.quantize().save,
        "5.png": clean.convert("RGBA").save,
        "6.tif": lambda path: clean.convert("CMYK").save(path, compression="tiff_lzw"),
        "7.png": lambda path: Image.fromarray(np.rot90(RGB, -1)).save(path, exif=exif),
        "8.jpg": lambda path: clean.save(path, "PNG"),
    }
    for folder in tmp_path / "a", tmp_path / "б":
        (folder / ".ipynb_checkpoints").mkdir(parents=True)
        for name, save in savers.items():
            save(folder / name)
        for name in ".DS_Store", "._0.PNG", "Thumbs.db", "desktop.ini", ".ipynb_checkpoints/0.png":
            (folder / name).write_text("litter")
    splits = load_splits(tmp_path, validation_fraction=0)
    images = np.concatenate([splits.train.images, splits.test.images]).transpose(0, 2, 3, 1)
    assert np.array_equal(images, [RGB] * 18)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("suffix", "options"),
    [("png", {}), ("webp", {"lossless": True}), ("tif", {}), ("tif", {"compression": "tiff_lzw"})],
)
def test_each_orientation_is_undone_once(tmp_path, orientation, suffix, options):
    across = RGB.transpose(1, 0, 2)
    stored = [RGB, RGB[:, ::-1], RGB[::-1, ::-1], RGB[::-1], across, across[::-1], across[::-1, ::-1]]
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / f"image.{suffix}"
    Image.fromarray([*stored, across[:, ::-1]][orientation - 1]).save(path, exif=exif, **options)
    assert np.array_equal(read(path), RGB)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_jpegs_are_upright_and_not_inverted(tmp_path, mode):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (16, 8), (200, 90, 30)).convert(mode).save(tmp_path / "a.JPEG", exif=exif, quality=100)
    np.testing.assert_allclose(read(tmp_path / "a.JPEG"), np.full((16, 8, 3), (200, 90, 30)), atol=2)


@pytest.mark.parametrize(
    ("image", "options", "expected"),
    [
        (Image.new("1", (1, 1), 1), {}, [255]),
        (Image.new("LA", (1, 1), (0, 51)), {}, [204]),
        (Image.new("L", (1, 1), 7), {"transparency": 7}, [255]),
        (Image.new("P", (1, 1), (7, 7, 7)), {}, [7, 7, 7]),
    ],
)
def test_channels_follow_the_kind_of_file(tmp_path, image, options, expected):
    image.save(tmp_path / "a.png", **options)
    assert read(tmp_path / "a.png").tolist() == [[expected]]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [8193, 10_000, 100_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    (tmp_path / "huge.png").write_bytes(png(GREY, size=(side, side)))
    with pytest.raises(InputError, match=f"huge.png.*limit of {MAX_PIXELS:,} pixels"):
        read(tmp_path / "huge.png")
