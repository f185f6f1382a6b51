import numpy as np
import pytest

from timm_lipshift.data import load_splits
from timm_lipshift.data.readers import npz
from timm_lipshift.errors import InputError

NCHW = np.random.default_rng(0).integers(0, 256, (4, 3, 5, 6), dtype=np.uint8)
LABELS = np.array([0, 1, 1, 0])


def load(folder, **arrays):
    for split in "train", "test":
        np.savez_compressed(folder / f"{split}.npz", **{"image": NCHW, "label": LABELS, **arrays})
    return load_splits(folder).test


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (NCHW, NCHW),
        (NCHW.transpose(0, 2, 3, 1), NCHW),
        (NCHW / 255, NCHW),
        ((NCHW / 255).astype(np.float16), NCHW),
        (NCHW[:, 0], NCHW[:, :1]),
        (NCHW[:, 0, :, :, None], NCHW[:, :1]),
    ],
)
def test_image_layouts(tmp_path, stored, expected):
    assert np.array_equal(load(tmp_path, image=stored).images, expected)
    assert np.array_equal(npz.read_file(tmp_path / "test.npz").images, expected)


@pytest.mark.parametrize(
    "stored", [LABELS[:, None], LABELS / 1, LABELS.astype(np.uint8), list("abba"), np.eye(2)[LABELS]]
)
def test_label_layouts(tmp_path, stored):
    assert np.array_equal(load(tmp_path, label=stored).labels, LABELS)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"image": NCHW / 1}, "floats from"),
        ({"image": NCHW / 255 - 0.5}, "no normalisation"),
        ({"image": NCHW * np.nan}, "nan"),
        ({"image": NCHW.astype(np.uint16)}, "uint16"),
        ({"image": NCHW.reshape(4, -1)}, "NHWC or NCHW"),
        ({"image": NCHW[:0]}, "no images"),
        ({"label": LABELS[:3]}, "4 images but labels"),
        ({"label": np.tri(2)[LABELS]}, "row 1 is not one-hot"),
        ({"label": LABELS - 1}, "from -1"),
        ({"label": LABELS * 10**12}, "outside"),
        ({"label": LABELS / 2}, "whole numbers"),
        ({"classes": ["a"]}, "outside 0..0"),
        ({"classes": ["a", "a"]}, "own name"),
        ({"classes": np.array(["a", "b"], dtype=object)}, "Python objects"),
    ],
)
def test_bad_arrays_are_refused_with_the_file_name(tmp_path, arrays, message):
    with pytest.raises(InputError, match=f"train.npz.*{message}"):
        load(tmp_path, **arrays)


@pytest.mark.parametrize("keys", [("images", "labels"), ("X", "y"), ("data", "target"), ("arr_0", "arr_1")])
def test_usual_keys(tmp_path, keys):
    for name in "Training", "Testing":
        np.savez(tmp_path / f"{name}.npz", **dict(zip(keys, (NCHW, LABELS), strict=True)))
    test = load_splits(tmp_path).test
    assert np.array_equal(test.images, NCHW) and np.array_equal(test.labels, LABELS)


def test_wrong_keys_and_damage(tmp_path):
    path = tmp_path / "set.npz"
    np.savez(path, x=NCHW, images=NCHW, y=LABELS)
    with pytest.raises(InputError, match="both 'images' and 'x'"):
        load_splits(path)
    np.savez(path, photos=NCHW, y=LABELS)
    with pytest.raises(InputError, match=r"\['photos', 'y'\]"):
        load_splits(path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(InputError, match="Cannot read .*set.npz"):
        load_splits(path)


@pytest.mark.parametrize("names", [("{}_images", "{}_labels"), ("x_{}", "y_{}"), ("X_{}", "Y_{}")])
def test_splits_in_one_file(tmp_path, names):
    arrays = {}
    for shift, split in enumerate(("train", "val", "test")):
        arrays[names[0].format(split)] = NCHW[shift:, 0]
        arrays[names[1].format(split)] = LABELS[shift:, None].astype(np.uint8)
    np.savez_compressed(tmp_path / "set.npz", **arrays)
    for source in tmp_path, tmp_path / "set.npz":
        splits = load_splits(source)
        for shift, part in enumerate((splits.train, splits.validation, splits.test)):
            assert np.array_equal(part.images, NCHW[shift:, :1]) and np.array_equal(
                part.labels, LABELS[shift:]
            )


@pytest.mark.parametrize("labels", [np.arange(2000), np.arange(2000) % 2 * 50_000])
def test_ids_are_not_class_numbers(tmp_path, labels):
    with pytest.raises(InputError, match="train.npz .*look like .*IDs"):
        load(tmp_path, image=np.zeros((2000, 1, 1), np.uint8), label=labels)


def test_named_classes_may_have_one_image_each(tmp_path):
    numbers = np.arange(1001)
    test = load(tmp_path, image=np.zeros((1001, 1, 1), np.uint8), label=numbers, classes=numbers.astype(str))
    assert len(test.classes) == 1001
