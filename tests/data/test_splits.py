import numpy as np
import pytest
import torch

from timm_lipshift.data import ImageSet, load_splits
from timm_lipshift.errors import InputError


def save(path, labels, first=0, size=4, **more):
    """Each image is filled with its own number, so that it can be traced."""
    images = np.arange(first, first + len(labels), dtype=np.uint8)[:, None, None].repeat(size, 1)
    np.savez(path, image=images.repeat(size, 2), label=np.array(labels), **more)
    return path


def numbers(part):
    return part.images[:, 0, 0, 0].tolist()


def test_cuts_are_stratified_disjoint_and_keep_labels(tmp_path):
    labels = [0] * 100 + [1] * 50 + [2] * 3 + [3]
    splits = load_splits(save(tmp_path / "set.npz", labels), validation_fraction=0.1)
    assert splits.test_name == "held-out"
    assert splits.test.labels.bincount(minlength=4).tolist() == [20, 10, 1, 0]
    assert splits.validation.labels.bincount(minlength=4).tolist() == [8, 4, 1, 0]
    parts = splits.train, splits.validation, splits.test
    assert sorted(sum(map(numbers, parts), [])) == list(range(len(labels)))
    for part in parts:
        assert part.labels.tolist() == [labels[number] for number in numbers(part)]


def test_held_out_split_depends_on_the_seed_alone(tmp_path):
    path = save(tmp_path / "set.npz", [0, 1] * 50)
    without_validation = load_splits(path, validation_fraction=0)
    assert len(without_validation.validation) == 0
    assert numbers(without_validation.test) == numbers(load_splits(path, validation_fraction=0.3).test)
    assert numbers(without_validation.test) != numbers(load_splits(path, seed=1).test)


@pytest.mark.parametrize("name", ["val", "valid", "validation", "test"])
def test_a_single_held_out_split_is_the_test_split(tmp_path, name):
    save(tmp_path / "train.npz", [0, 1] * 5)
    save(tmp_path / f"{name}.npz", [0, 1], first=100)
    splits = load_splits(tmp_path)
    assert (splits.test_name, numbers(splits.test)) == (name, [100, 101])
    assert (len(splits.train), len(splits.validation)) == (8, 2)


def test_val_beside_test_is_the_validation_split(tmp_path):
    for name, first in ("train", 0), ("val", 100), ("test", 200):
        save(tmp_path / f"{name}.npz", [0, 1], first)
    splits = load_splits(tmp_path)
    assert list(map(numbers, (splits.train, splits.validation, splits.test))) == [
        [0, 1],
        [100, 101],
        [200, 201],
    ]
    save(tmp_path / "valid.npz", [0, 1])
    with pytest.raises(InputError, match="val and valid"):
        load_splits(tmp_path)


def test_classes_are_matched_by_name(tmp_path):
    save(tmp_path / "train.npz", [0, 1, 2], classes=["a", "b", "c"])
    save(tmp_path / "test.npz", [0, 1], classes=["c", "a"])
    assert load_splits(tmp_path).test.labels.tolist() == [2, 0]
    save(tmp_path / "test.npz", [2, 1])
    assert load_splits(tmp_path).test.labels.tolist() == [2, 1]
    save(tmp_path / "test.npz", [0], classes=["d"])
    with pytest.raises(InputError, match="class 'd'"):
        load_splits(tmp_path)


def test_splits_of_different_sizes_need_img_size(tmp_path):
    save(tmp_path / "train.npz", [0, 1])
    save(tmp_path / "test.npz", [0, 1], first=7, size=9)
    with pytest.raises(InputError, match="data.img_size"):
        load_splits(tmp_path)
    splits = load_splits(tmp_path, img_size=(6, 8))
    assert splits.train.images.shape == splits.test.images.shape == (2, 1, 6, 8)
    assert numbers(splits.test) == [7, 8]


def test_digits_have_a_fixed_test_split():
    splits = load_splits("digits")
    assert (len(splits.train) + len(splits.validation), len(splits.test)) == (1442, 355)
    assert (splits.test_name, splits.train.images.shape[1:]) == ("test", (1, 8, 8))
    assert splits.train.images.max() == 255
    assert torch.equal(splits.test.images, load_splits("digits", seed=5).test.images)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("CIFAR-10", {}, "Did you mean 'cifar10'"),
        ("tiny_imagenet", {}, "Did you mean 'tiny-imagenet'"),
        ("", {}, "neither an existing path"),
        (__file__, {}, "known format"),
        ("digits", {"validation_fraction": 1}, "validation_fraction"),
        ("digits", {"seed": -1}, "seed"),
        ("digits", {"img_size": (0, 4)}, "img_size"),
    ],
)
def test_bad_arguments(source, options, message):
    with pytest.raises(InputError, match=message):
        load_splits(source, **options)


@pytest.mark.parametrize(("labels", "message"), [([1, 1, 1], "fewer than 2"), ([0, 1], "none can be held")])
def test_too_little_data(tmp_path, labels, message):
    with pytest.raises(InputError, match=message):
        load_splits(save(tmp_path / "set.npz", labels))


def test_image_set_checks_its_content():
    images, labels = torch.zeros(2, 1, 4, 4, dtype=torch.uint8), torch.tensor([0, 1])
    assert ImageSet(images, labels, ("a", "b")).subset([1, 1, 0]).labels.tolist() == [1, 1, 0]
    for bad in (images.float(), labels, "ab"), (images, labels[:1], "ab"), (images, labels, "a"):
        with pytest.raises(InputError, match="must"):
            ImageSet(*bad)
