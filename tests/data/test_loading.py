import os
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from timm_lipshift.data import LUMA, Batches, load_splits, stored
from timm_lipshift.errors import InputError

RGB = np.random.default_rng(0).integers(0, 256, (40, 9, 12, 3), dtype=np.uint8)


def write(root, images, **options):
    for number, pixels in enumerate(images):
        (root / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / "ab"[number % 2] / f"{number:02}.bmp", **options)
    return root


def save(folder, **splits):
    for name, (images, labels) in splits.items():
        np.savez(folder / f"{name}.npz", image=images, label=labels)
    return folder


def same(first, second):
    parts = [(getattr(first, name), getattr(second, name)) for name in ("train", "validation", "test")]
    return all(torch.equal(a.images, b.images) and torch.equal(a.labels, b.labels) for a, b in parts)


@pytest.mark.parametrize("size", [(4, 5), (9, 12), (20, 13)])
def test_resizing_and_grey_are_the_exact_linear_maps_rounded(tmp_path, size):
    save(tmp_path, train=(RGB[:2], [0, 1]), test=(RGB[2:4], [0, 1]))
    original = torch.from_numpy(RGB[2:4]).permute(0, 3, 1, 2).double()
    exact = F.interpolate(original, size, mode="bilinear", antialias=True, align_corners=False)
    assert (load_splits(tmp_path, img_size=size).test.images - exact).abs().max() <= 1.01
    grey = torch.einsum("c,nchw->nhw", torch.tensor(LUMA).double(), exact)[:, None]
    images = load_splits(tmp_path, img_size=size, channels=1).test.images
    assert images.shape == grey.shape and (images - grey).abs().max() <= (0.501 if size == (9, 12) else 1.51)


def test_grey_is_repeated_for_a_colour_model(tmp_path):
    write(tmp_path, RGB[:4, ..., 0])
    grey = load_splits(tmp_path).test.images
    assert torch.equal(load_splits(tmp_path, channels=3).test.images, grey.expand(-1, 3, -1, -1))


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([(7, 9)] * 4, (7, 9)),
        ([(30, 40)] * 4, (12, 16)),
        ([(40, 20), (80, 40), (60, 30), (10, 90), (8, 4)], (16, 8)),
        ([(4, 6), (8, 12), (8, 12), (60, 60)], (8, 12)),
        ([(1, 99)] * 4, (1, 16)),
    ],
)
def test_max_side_chooses_one_size(tmp_path, sizes, expected):
    write(tmp_path, [np.zeros(size, dtype=np.uint8) for size in sizes])
    assert load_splits(tmp_path, max_side=16).train.images.shape[2:] == expected
    assert load_splits(tmp_path, max_side=16, img_size=(20, 3)).train.images.shape[2:] == (20, 3)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_the_chosen_size_is_upright(tmp_path, kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    write(tmp_path, RGB[:4], format=kind, exif=exif)
    assert load_splits(tmp_path, max_side=16).train.images.shape[2:] == (12, 9)


@pytest.mark.parametrize("options", [{"channels": 2}, {"max_side": 0}, {"img_size": (10**5, 10**5)}])
def test_bad_shapes(options):
    with pytest.raises(InputError, match=next(iter(options))):
        load_splits("digits", **options)


def test_skipped_files_shift_no_label(tmp_path):
    write(tmp_path, [np.full((2, 2), number, dtype=np.uint8) for number in range(40)])
    for name in "a/00.bmp", "b/17.bmp":
        (tmp_path / name).write_text("damaged")
    with pytest.raises(InputError, match="00.bmp is not a readable image"):
        load_splits(tmp_path)
    splits = load_splits(tmp_path, skip_corrupt=True)
    parts = splits.train, splits.validation, splits.test
    numbers = torch.cat([part.images[:, 0, 0, 0] for part in parts])
    assert set(range(40)) - set(numbers.tolist()) == {0, 17} and len(numbers) == 38
    assert torch.equal(torch.cat([part.labels for part in parts]), numbers.long() % 2)
    assert sorted(splits.skipped) == ["a/00.bmp", "b/17.bmp"]
    assert splits.warnings == (f"Skipped 2 unreadable files: {', '.join(splits.skipped)}.",)

    for folder, message in ("b", "too few readable images"), ("a", "None of the training images"):
        for path in (tmp_path / folder).iterdir():
            path.write_text("damaged")
        with pytest.raises(InputError, match=message):
            load_splits(tmp_path, skip_corrupt=True)


def test_duplicates_are_reported_only_across_splits_and_when_equal(tmp_path):
    train, labels = np.concatenate([RGB[:30], RGB[:1]]), np.arange(31) % 2
    near = RGB[5:6].copy()
    near[0, 0, 0, 0] ^= 1
    save(tmp_path, train=(train, labels), val=(RGB[30:31], [0]), test=(near, [0]))
    assert load_splits(tmp_path).warnings == ()
    save(tmp_path, test=(np.concatenate([near, RGB[7:9]]), [0, 1, 0]))
    (warning,) = load_splits(tmp_path).warnings
    assert "The test split has 2 duplicates of train images" in warning
    assert f"image 1 of {tmp_path / 'test.npz'} has the same pixels as image 7 of" in warning


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"a": 10, "b": 49}, []),
        ({"a": 10, "b": 50}, ["lopsided: 'b' has 50 training images and 'a' has 10"]),
        ({"a": 9, "b": 10}, ["1 class has fewer than 10 training images"]),
        ({"a": 10, "A": 10}, []),
        ({"a": 10, "ok": 10, "OK": 1}, ["'OK' (1 image) counts as 'ok'"]),
    ],
)
def test_warnings_about_classes(tmp_path, counts, expected):
    labels = np.repeat(list(counts), list(counts.values()))
    images = np.arange(len(labels), dtype=np.uint8).reshape(-1, 1, 1)
    save(tmp_path, train=(images, labels), test=(images[:1] + 200, ["a"]))
    warnings = load_splits(tmp_path, validation_fraction=0).warnings
    assert len(warnings) == len(expected) and all(map(str.__contains__, warnings, expected))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LIPSHIFT_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("LIPSHIFT_MEMORY_MB", "0")
    return tmp_path / "cache"


def in_memory(source, monkeypatch, **options):
    with monkeypatch.context() as patch:
        patch.delenv("LIPSHIFT_MEMORY_MB")
        return load_splits(source, **options)


@pytest.mark.filterwarnings("error")
def test_the_cache_serves_what_memory_would_without_decoding_again(tmp_path, cache, monkeypatch):
    root = write(tmp_path / "set", [*RGB[:9, ..., 0], *RGB[9:]])
    (root / "a/04.bmp").write_text("damaged")
    expected = in_memory(root, monkeypatch, skip_corrupt=True, max_side=8)
    assert not cache.exists()
    assert same(load_splits(root, skip_corrupt=True, max_side=8), expected)
    assert len(list(cache.rglob("*.u8"))) == 1
    with monkeypatch.context() as patch:
        patch.delattr(stored, "decode")
        splits = load_splits(root, skip_corrupt=True, max_side=8)
    assert same(splits, expected) and splits.skipped == ("a/04.bmp",)
    batches = [Batches(s.train, batch_size=8, seed=0, flip=True).batch(3) for s in (splits, expected)]
    assert all(map(torch.equal, *batches))
    with pytest.raises(InputError, match="04.bmp is not a readable image"):
        load_splits(root, max_side=8)


@pytest.mark.parametrize("change", ["pixel", "class", "removed", "seed", "cut short", "no manifest"])
def test_the_cache_is_never_stale(tmp_path, cache, monkeypatch, change):
    root = write(tmp_path / "set", RGB[:12])
    load_splits(root)
    path, seed = root / "a/10.bmp", int(change == "seed")
    if change == "pixel":  # With the same length and times.
        before = path.stat()
        Image.fromarray(RGB[20]).save(path)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    elif change == "class":
        path.rename(root / "b/0.bmp")
    elif change == "removed":
        path.unlink()
    elif change == "cut short":
        next(cache.rglob("*.u8")).write_bytes(bytes(100))
    elif change == "no manifest":
        next(cache.rglob("manifest.json")).unlink()
    assert same(load_splits(root, seed=seed), in_memory(root, monkeypatch, seed=seed))
    assert len(list(cache.rglob("*.u8"))) == 1


def test_a_change_during_the_reading_is_not_cached(tmp_path, cache, monkeypatch):
    root, decode = write(tmp_path / "set", RGB[:4]), stored.decode

    def decode_and_change(*arguments):
        Image.fromarray(RGB[20]).save(root / "b/03.bmp")
        return decode(*arguments)

    monkeypatch.setattr(stored, "decode", decode_and_change)
    with pytest.raises(InputError, match="changed while they were read"):
        load_splits(root, img_size=(4, 4))
    assert not list(cache.rglob("*.u8"))


def test_a_cached_set_is_not_copied_into_memory(tmp_path, cache):
    images = np.arange(120, dtype=np.uint8)[:, None, None] + np.zeros((512, 512), dtype=np.uint8)
    np.savez(tmp_path / "set.npz", image=images, label=np.arange(120) % 2)
    tracemalloc.start()
    try:
        splits = load_splits(tmp_path / "set.npz")
        assert tracemalloc.get_traced_memory()[1] < images.nbytes / 3
    finally:
        tracemalloc.stop()
    with next(cache.rglob("*.u8")).open("r+b") as file:
        file.write(b"\xff" * images.nbytes)
    assert all(part.images.min() == 255 for part in (splits.train, splits.validation, splits.test))


def test_a_full_disk_and_a_bad_budget_are_named(tmp_path, cache, monkeypatch):
    root = write(tmp_path / "set", RGB[:4])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
    with pytest.raises(InputError, match="MB are free.*Set LIPSHIFT_DATA"):
        load_splits(root)
    monkeypatch.setenv("LIPSHIFT_MEMORY_MB", "lots")
    with pytest.raises(InputError, match="LIPSHIFT_MEMORY_MB must be a number"):
        load_splits(root)


@pytest.mark.parametrize(("budget", "home"), [("0", "cpu"), ("10", "meta")])
def test_only_a_set_that_fits_moves_to_the_device(tmp_path, monkeypatch, budget, home):
    train = load_splits(write(tmp_path, RGB[:8])).train
    monkeypatch.setenv("LIPSHIFT_MEMORY_MB", budget)
    batches = Batches(train, batch_size=4, seed=0, crop_padding=1, device="meta")
    assert batches._real[0].device.type == home
    assert [tensor.device.type for tensor in batches.batch(0)] == ["meta", "meta"]


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_readers_that_start_together_decode_once(tmp_path, cache, monkeypatch):
    root, decode, decoded = write(tmp_path / "set", RGB), stored.decode, []
    monkeypatch.setattr(stored, "decode", lambda *given: decoded.append(given) or decode(*given))
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: load_splits(root, img_size=(4, 4)), range(2))
    assert same(first, second) and len(decoded) == len(RGB)
