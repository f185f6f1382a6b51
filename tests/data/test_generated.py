import tracemalloc

import numpy as np
import pytest
import torch

from timm_lipshift.data import GeneratedSet, ImageSet, generated
from timm_lipshift.errors import InputError

LIKE = ImageSet(torch.zeros(3, 3, 4, 5, dtype=torch.uint8), torch.arange(3), ("a", "b", "c"))
LABELS = np.repeat([0, 1, 2], [40, 30, 20])
IMAGES = np.random.default_rng(0).integers(0, 256, (90, 4, 5, 3), dtype=np.uint8)
IMAGES[:, 0, 0, 0] = np.arange(90)


@pytest.fixture
def parts(tmp_path):
    np.savez(tmp_path / "part1.npz", image=IMAGES[:50], label=LABELS[:50])
    np.savez(
        tmp_path / "part2.npz", label=LABELS[50:, None].astype(">u2"), image=np.asfortranarray(IMAGES[50:])
    )
    (tmp_path / "._part1.npz").write_text("junk")
    return tmp_path


@pytest.mark.parametrize("pattern", ["", "part*.npz"])
def test_take_spans_parts(parts, pattern):
    whole = GeneratedSet(parts / pattern, like=LIKE)
    rows = [89, 0, 50, 49, 0]
    images, labels = whole.take(torch.tensor(rows))
    assert (len(whole), images.dtype, labels.dtype) == (90, torch.uint8, torch.int64)
    assert np.array_equal(images.permute(0, 2, 3, 1), IMAGES[rows])
    assert np.array_equal(labels, LABELS[rows])
    with pytest.raises(IndexError):
        whole.take([90])


@pytest.mark.parametrize("order", [np.arange(90), np.random.default_rng(0).permutation(90)])
def test_count_draws_evenly_per_class_from_all_parts(tmp_path, monkeypatch, order):
    monkeypatch.setattr(generated, "_CHUNK", 7)
    for number, rows in enumerate(np.split(order, [20])):
        np.savez(tmp_path / f"{number}.npz", image=IMAGES[rows], label=LABELS[rows])

    def draw(seed):
        subset = GeneratedSet(tmp_path, like=LIKE, count=31, seed=seed)
        images, labels = subset.take(range(len(subset)))
        rows = images[:, 0, 0, 0].tolist()
        assert labels.bincount().tolist() == [11, 10, 10]
        assert np.array_equal(labels, LABELS[rows])
        return set(rows)

    assert len(draw(0)) == 31
    assert draw(0) == draw(0) != draw(1)
    assert set().union(*map(draw, range(40))) == set(range(90))


def test_images_are_mapped_and_not_loaded(tmp_path):
    path = tmp_path / "set.npz"
    images = np.zeros((100_000, 4, 5, 3), dtype=np.uint8)
    images[-1] = 77
    np.savez(path, image=images, label=np.arange(100_000) % 3)
    tracemalloc.start()
    mapped = GeneratedSet(path, like=LIKE)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < images.nbytes / 3
    with path.open("r+b") as file:
        file.seek(file.read().index(bytes([77] * 60)))
        file.write(bytes([78] * 60))
    assert (mapped.take([99_999])[0] == 78).all()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"image": IMAGES[:, :3]}, "real ones are"),
        ({"image": IMAGES / 255}, "uint8"),
        ({"label": LABELS + 1}, "outside 0..2"),
        ({"label": LABELS[1:]}, "90 images but labels"),
        ({"label": LABELS.astype(object)}, "Python objects"),
        ({"classes": ["c", "b", "a"]}, "another order"),
    ],
)
def test_mismatches_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "set.npz", **{"image": IMAGES, "label": LABELS, **arrays})
    with pytest.raises(InputError, match=f"set.npz.*{message}"):
        GeneratedSet(tmp_path / "set.npz", like=LIKE)


def test_a_compressed_file_is_refused_with_the_remedy(tmp_path):
    np.savez_compressed(tmp_path / "set.npz", image=IMAGES, label=LABELS)
    with pytest.raises(InputError, match="compressed.*numpy.savez"):
        GeneratedSet(tmp_path, like=LIKE)


def test_missing_images_are_noticed(parts):
    with pytest.raises(InputError, match="needs 25 of class 'c'"):
        GeneratedSet(parts, like=LIKE, count=75)
    with pytest.raises(InputError, match="No generated images"):
        GeneratedSet(parts / "other*.npz", like=LIKE)
    with pytest.warns(UserWarning, match="such as 'c'"):
        GeneratedSet(parts / "part1.npz", like=LIKE)


def test_names_on_one_side_and_numbers_on_the_other(tmp_path):
    numbered, path = ImageSet(LIKE.images, LIKE.labels, ("0", "1", "2")), tmp_path / "1.npz"
    for like, classes in (LIKE, numbered.classes), (numbered, LIKE.classes):
        np.savez(path, image=IMAGES, label=LABELS, classes=classes)
        assert np.array_equal(GeneratedSet(path, like=like).take(range(90))[1], LABELS)
    for classes, message in ("abcd", "other classes"), ("102", "another order"), ("cba", "different classes"):
        np.savez(tmp_path / "2.npz", image=IMAGES, label=LABELS, classes=list(classes))
        with pytest.raises(InputError, match=message):
            GeneratedSet(tmp_path, like=numbered)
