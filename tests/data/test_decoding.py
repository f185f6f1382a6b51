import io
import logging
import struct
import sys
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, PngImagePlugin

from timm_lipshift.data import MAX_PIXELS, MAX_SIDE, load_splits, open_samples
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
    return chunked(b"IHDR" + header, *extra, b"IDAT" + pixels, b"IEND")


def chunked(*chunks):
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


def written(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def read(path):
    (sample,) = open_samples(path)
    return sample.pixels.permute(1, 2, 0).numpy()


def over_white(colour, alpha):
    return colour * alpha + (1 - alpha)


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
    "planar-deflate.tif": (tiff(COLOUR, deflate=True, planar=True), UNIT[..., :3]),
    "grey-alpha.tif": (
        tiff(DEEP[..., :2], tags={262: [1], 338: [2]}),
        over_white(UNIT[..., :1], UNIT[..., 1:2]),
    ),
    "lzw.tif": (written(COLOUR, compression="lzw", predictor=True), UNIT[..., :3]),
    "tiled.tif": (written(COLOUR, tile=(16, 16)), UNIT[..., :3]),
    "double.tif": (written(UNIT[..., :3], photometric="rgb"), UNIT[..., :3]),
    "wide.tif": (written(GREY[..., 0].astype(np.int32)), UNIT[..., :1]),
    "turned.tif": (tiff(np.rot90(COLOUR), tags={274: [6]}), UNIT[..., :3]),
    "padded.tif": (tiff(DEEP, tags={338: [0]}), UNIT[..., :3]),
    "rgba.tif": (tiff(DEEP, tags={338: [2]}), over_white(UNIT[..., :3], UNIT[..., 3:])),
    "premultiplied.tif": (
        tiff(PREMULTIPLIED, tags={338: [1]}),
        PREMULTIPLIED[..., :3] / 65535 + (1 - PREMULTIPLIED[..., 3:] / 65535),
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
    # To the last bit, since certificates hash them.
    np.testing.assert_array_equal(pixels, np.array(expected), strict=True)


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


@pytest.mark.parametrize("size", [(8_000_000, 1), (1, MAX_SIDE + 1)])
def test_a_long_thin_image_is_refused_from_its_header(tmp_path, size):
    (tmp_path / "thin.png").write_bytes(png(GREY, size=size))
    with pytest.raises(InputError, match=f"thin.png is {size[1]}x{size[0]}.*{MAX_SIDE:,} per side"):
        read(tmp_path / "thin.png")


@pytest.mark.parametrize(("depth", "row", "level"), [(2, b"\x1b", 1), (4, b"\x05\xaf", 5)])
def test_the_transparent_level_of_shallow_grey_is_white(tmp_path, depth, row, level):
    header = b"IHDR" + struct.pack(">IIBxxxx", 4, 1, depth)
    content = chunked(header, b"tRNS\0" + bytes([level]), b"IDAT" + zlib.compress(b"\0" + row), b"IEND")
    (tmp_path / "a.png").write_bytes(content)
    expected = np.uint8([[[0], [255], [170], [255]]])
    np.testing.assert_array_equal(read(tmp_path / "a.png"), expected, strict=True)


def exif_with(tag):
    turn, inches = struct.pack("<HHII", 0x0112, 3, 1, 6), struct.pack("<HHII", 0x0128, 3, 1, 2)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, 3) + turn + tag + inches + bytes(4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize(
    ("exif", "turns"),
    [
        (exif_with(struct.pack("<HHI4s", 0x011A, 2, 3, b"72")), -1),
        (exif_with(struct.pack("<HHI4s", 0x011A, 1, 1, b"H")), -1),
        (exif_with(struct.pack("<HHII", 0x8769, 4, 1, 99999)), -1),
        (b"Exif\0\0not a block of tags", 0),
    ],
    ids=["text", "byte", "dangling", "junk"],
)
def test_broken_exif_changes_no_pixel(tmp_path, suffix, exif, turns):
    Image.fromarray(RGB).save(clean := tmp_path / f"clean.{suffix}")
    Image.fromarray(RGB).save(broken := tmp_path / f"broken.{suffix}", exif=exif)
    assert np.array_equal(read(broken), np.rot90(read(clean), turns))


@pytest.mark.parametrize("values", [RGB, COLOUR], ids=["8", "16"])
@pytest.mark.parametrize(
    "tag",
    [
        (700, "s", 0, '<x tiff:Orientation="1"/>'),
        (700, "B", 3_000_000, b" " * 3_000_000),
        (34665, "I", 1, 10**9),
        (34853, "s", 0, "north"),
    ],
    ids=["xmp-as-text", "long-xmp", "dangling", "gps-as-text"],
)
def test_broken_tiff_tags_change_no_pixel(tmp_path, values, tag):
    # tifffile writes no pointers to other blocks of tags, so each goes in under a private number.
    content = written(values, extratags=[(65000, *tag[1:])])
    (tmp_path / "a.tif").write_bytes(content.replace(struct.pack("<H", 65000), struct.pack("<H", tag[0]), 1))
    assert np.array_equal(read(tmp_path / "a.tif"), values if values is RGB else UNIT[..., :3])


def test_long_xmp_is_read_for_its_orientation(tmp_path):
    xmp, text = " " * 3_000_000 + '<x tiff:Orientation="6"/>', PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", xmp, zip=True)
    Image.fromarray(np.rot90(RGB)).save(tmp_path / "a.png", pnginfo=text)
    assert np.array_equal(read(tmp_path / "a.png"), RGB)
    tifffile.imwrite(tmp_path / "a.tif", np.rot90(COLOUR), extratags=[(700, "B", len(xmp), xmp.encode())])
    assert np.array_equal(read(tmp_path / "a.tif"), UNIT[..., :3])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (written(np.int8([[-1, 1]])), "int8 values from -1 to 1.*data.value_range"),
        (written(np.int16([[-1000, 1]])), "int16 values from -1000 to 1.*data.value_range"),
        (written(np.uint32([[0, 2**31]])), "uint32 values.*data.value_range"),
        (written(np.float32([[-20.5, 4095]])), "floats from -20.5 to 4095.*data.value_range"),
        (written(np.float32([[0, np.nan]])), "nan"),
        (written(np.complex64([[0, 1]])), "complex64"),
        (written(COLOUR, photometric="minisblack", planarconfig="contig"), "3 bands"),
        (written(RGB.transpose(2, 0, 1), photometric="minisblack", planarconfig="separate"), "3 bands"),
        (written(DEEP, photometric="minisblack"), "several frames"),
        (written(COLOUR)[:-9], "not a readable image"),
        (tiff(GREY, tags={278: [2]}), "not a readable image"),
        (tiff(GREY, tags={256: [9000], 257: [9000]}), "beyond the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tiff_is_refused_where_it_would_be_misread(tmp_path, content, message):
    (tmp_path / "a.tif").write_bytes(content)
    with pytest.raises(InputError, match=f"a.tif .*{message}"):
        read(tmp_path / "a.tif")


@pytest.mark.parametrize("suffix", ["avif", "heic"])
def test_phone_formats_are_read_upright(tmp_path, suffix):
    halves, exif = np.full((32, 64, 3), (200, 90, 30), np.uint8), Image.Exif()
    halves[:, 32:], exif[0x0112] = (160, 50, 0), 6
    image, path = Image.fromarray(np.rot90(halves)), tmp_path / f"a.{suffix}"
    if suffix == "heic":
        pillow_heif.from_pillow(image).save(path, quality=100, exif=exif.tobytes())
    else:
        image.save(path, quality=100, exif=exif)
    np.testing.assert_allclose(read(path), halves, atol=10)


def test_heic_names_its_extra_even_when_skipped(tmp_path, monkeypatch):
    pillow_heif.from_pillow(Image.fromarray(RGB)).save(tmp_path / "a.heic")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InputError, match=r"a.heic is a HEIC image.*pip install 'pillow-heif>="):
        read(tmp_path / "a.heic")
    samples = open_samples(tmp_path, skip_corrupt=True)
    assert not list(samples) and "pip install 'pillow-heif>=" in samples.warnings[0]


def test_decoding_in_threads_leaves_the_settings_of_the_process_as_they_were(tmp_path):
    def settings():
        handlers = [list(logging.getLogger(name).handlers) for name in ("imagecodecs", "tifffile")]
        return PngImagePlugin.MAX_TEXT_CHUNK, handlers, list(warnings.filters)

    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", " " * 3_000_000, zip=True)
    Image.fromarray(RGB).save(tmp_path / "a.png", pnginfo=text)
    before = settings()
    with ThreadPoolExecutor(4) as threads:
        assert all(np.array_equal(pixels, RGB) for pixels in threads.map(read, [tmp_path / "a.png"] * 8))
    assert settings() == before and before[0] == 1 << 20
