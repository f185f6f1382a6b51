import gzip
import shutil
import struct

import numpy as np
import pytest

from timm_lipshift.data import EARLIER_CUT, load_splits, open_samples
from timm_lipshift.errors import InputError

IMAGES = np.random.default_rng(0).integers(0, 256, (4, 5, 6), dtype=np.uint8)
LABELS = np.uint8([0, 1, 1, 0])


def idx(array):
    return struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape) + array.tobytes()


def write(folder, pattern="{}-{}-idx{}-ubyte", pack=bytes):
    for split, start in ("train", 0), ("t10k", 1):
        for kind, array in ("images", IMAGES), ("labels", LABELS):
            path = folder / pattern.format(split, kind, array.ndim)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pack(idx(array[start:])))


@pytest.mark.parametrize(
    ("pattern", "pack"),
    [
        ("{}-{}-idx{}-ubyte", bytes),
        ("MNIST/raw/{}-{}-idx{}-ubyte.gz", gzip.compress),
        ("{}-{}-idx{}-ubyte.gz", bytes),
        ("kmnist-{}-{}.idx{}-ubyte", bytes),
    ],
)
def test_layouts(tmp_path, pattern, pack):
    write(root := tmp_path / "set", pattern, pack)
    for source in root, shutil.make_archive(root, "zip", root):
        splits = load_splits(source, validation_fraction=0)
        for part, start in (splits.train, 0), (splits.test, 1):
            assert np.array_equal(part.images[:, 0], IMAGES[start:]) and np.array_equal(
                part.labels, LABELS[start:]
            )


def test_one_file_and_both_copies(tmp_path):
    write(tmp_path)
    write(tmp_path, "{}-{}-idx{}-ubyte.gz", gzip.compress)
    for source in tmp_path, tmp_path / "t10k-images-idx3-ubyte.gz":
        assert [sample.label for sample in open_samples(source)] == [1, 1, 0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train-images-idx3-ubyte", idx(IMAGES)[:-1], "4x5x6 values"),
        ("train-images-idx3-ubyte", gzip.compress(idx(IMAGES))[:-12], "Cannot read .*train-images"),
        ("train-images-idx3-ubyte", b"<html>", "does not start like"),
        ("train-labels-idx1-ubyte", idx(LABELS[1:]), "one label for each of the 4"),
        ("fashion/train-images-idx3-ubyte", idx(IMAGES), "several sets"),
    ],
    ids=range(5),
)
def test_damage(tmp_path, name, content, message):
    write(tmp_path)
    (tmp_path / "fashion").mkdir()
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_splits(tmp_path)


@pytest.mark.parametrize(
    ("name", "first", "mapping", "classes"),
    [
        ("letters", 1, "1 65 97\n2 66 98\n", ("A", "B")),
        ("letters", 1, None, tuple("ABCDEFGHIJKLMNOPQRSTUVWXYZ")),
        ("byclass", 0, "0 65\n1 97\n", ("A", "a")),
    ],
)
def test_emnist_is_upright_and_has_its_letters(tmp_path, name, first, mapping, classes):
    for split in "train", "test":
        (tmp_path / f"emnist-{name}-{split}-images-idx3-ubyte").write_bytes(idx(IMAGES.swapaxes(1, 2)))
        (tmp_path / f"emnist-{name}-{split}-labels-idx1-ubyte").write_bytes(idx(LABELS + first))
    if mapping:
        (tmp_path / f"emnist-{name}-mapping.txt").write_text(mapping)
    test = load_splits(tmp_path).test
    assert np.array_equal(test.images[:, 0], IMAGES)
    assert (test.classes, test.labels.tolist()) == (classes, LABELS.tolist())
    assert np.array_equal(load_splits(tmp_path, groups=EARLIER_CUT).test.images[:, 0], IMAGES.swapaxes(1, 2))
