import shutil
import tracemalloc
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from timm_lipshift.data import load_splits, open_samples
from timm_lipshift.errors import InputError

NHWC = np.random.default_rng(0).integers(0, 256, (4, 5, 6, 3), dtype=np.uint8)


def write(root, *names):
    """Each image is filled with its own number, so that it can be traced."""
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (3, 2), number).save(root / name)
    return root


def listed(source, **options):
    return [(sample.name, sample.label) for sample in open_samples(source, **options)]


def labels(source, classes):
    return [label for _, label in listed(source, classes=classes)]


def save(path, label, **more):
    np.savez(path, image=NHWC[: len(label)], label=label, **more)
    return path


def test_files_keep_their_own_size_and_channels(tmp_path):
    Image.fromarray(NHWC[0]).save(tmp_path / "a b.png")
    Image.new("RGB", (2, 7), "grey").save(tmp_path / "b.bmp")
    Image.new("L", (3, 1), 9).save(tmp_path / "灰.PNG")
    samples = open_samples(tmp_path, classes=["x", "y"])
    assert (samples.split, samples.labelled, len(samples)) == ("all", False, 3)
    assert [(s.name, s.pixels.shape, s.pixels.dtype, s.label) for s in samples] == [
        ("a b.png", (3, 5, 6), torch.uint8, None),
        ("b.bmp", (3, 7, 2), torch.uint8, None),
        ("灰.PNG", (1, 1, 3), torch.uint8, None),
    ]
    (single,) = open_samples(tmp_path / "a b.png")
    assert single.name == "a b.png" and np.array_equal(single.pixels.permute(1, 2, 0), NHWC[0])
    with pytest.raises(InputError, match="single image"):
        load_splits(tmp_path / "a b.png")


@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "stored",
    [NHWC, np.asfortranarray(NHWC), NHWC / 256, (NHWC / 256).astype(">f4"), (NHWC / 256).astype("f2")],
)
def test_arrays_come_unrounded(tmp_path, savez, stored):
    savez(tmp_path / "set.npz", image=stored)
    samples = open_samples(tmp_path / "set.npz")
    assert listed(tmp_path / "set.npz") == [(name, None) for name in "0123"]
    pixels = torch.stack([sample.pixels for sample in samples])
    assert pixels.dtype == (torch.uint8 if stored.dtype == np.uint8 else torch.float64)
    assert np.array_equal(pixels.permute(0, 2, 3, 1), stored)


def test_bad_arrays_are_refused(tmp_path):
    path = tmp_path / "set.npz"
    np.savez(path, image=NHWC, labels=[0, 1, 0])
    with pytest.raises(InputError, match="4 images but labels"):
        open_samples(path)
    np.savez(path, image=NHWC / 100)
    with pytest.raises(InputError, match="floats from"):
        listed(path, skip_corrupt=True)
    np.savez(path, image=np.zeros((9, 64, 64), np.uint8))
    path.write_bytes(path.read_bytes().replace(bytes(5000), b"\1" + bytes(4999), 1))
    with pytest.raises(InputError, match="CRC"):
        listed(path)


@pytest.mark.parametrize("form", ["stored", "compressed", "folder"])
def test_memory_does_not_follow_the_images(tmp_path, form):
    images = np.zeros((96, 512, 512), dtype=np.uint8)
    if form == "folder":
        Image.fromarray(images[0]).save(tmp_path / "0.png")
        for number in range(1, len(images)):
            shutil.copy(tmp_path / "0.png", tmp_path / f"{number}.png")
    else:
        (np.savez if form == "stored" else np.savez_compressed)(tmp_path / "train.npz", image=images)
    tracemalloc.start()
    try:
        assert sum(1 for _ in open_samples(tmp_path)) == len(images)
        assert tracemalloc.get_traced_memory()[1] < images.nbytes / 3
    finally:
        tracemalloc.stop()


def test_the_choice_of_split(tmp_path):
    write(tmp_path, "train/a/0.png", "train/b/0.png", "Valid/b/0.png", "test/0.png")
    assert (open_samples(tmp_path).split, listed(tmp_path)) == ("valid", [("Valid/b/0.png", 1)])
    assert open_samples(tmp_path, split="val").split == "valid"
    assert listed(tmp_path, split="test") == [("test/0.png", None)]
    assert listed(tmp_path, split="train") == [("train/a/0.png", 0), ("train/b/0.png", 1)]
    assert [label for _, label in listed(tmp_path, split="all")] == [None] * 4
    (tmp_path / "test/0.png").unlink()
    write(tmp_path, "test/a/0.png")
    assert listed(tmp_path) == [("test/a/0.png", 0)]
    assert [label for _, label in listed(tmp_path, split="all")] == [0, 1, 1, 0]
    shutil.rmtree(tmp_path / "train")
    assert listed(tmp_path, classes="ba") == [("test/a/0.png", 1)]
    for split, message in ("train", "no train split"), ("held-out", "has a test split"), ("x", "not a split"):
        with pytest.raises(InputError, match=message):
            open_samples(tmp_path, split=split)


def test_rows_of_several_arrays_have_names_of_their_own(tmp_path):
    save(tmp_path / "train.npz", [0, 1], classes=["b", "a"])
    save(tmp_path / "test.npz", [1]).rename(tmp_path / "Test.NPZ")
    assert listed(tmp_path, classes="ab") == [("0", 0)]
    assert listed(tmp_path, classes="ab", split="all") == [("train/0", 1), ("train/1", 0), ("test/0", 0)]


@pytest.mark.parametrize("corrupt", [False, True])
def test_held_out_is_what_training_held_out(tmp_path, corrupt):
    write(tmp_path, *(f"{'ab'[number % 2]}/{number}.png" for number in range(30)))
    if corrupt:
        for split in "held-out", "train":
            (tmp_path / listed(tmp_path, split=split)[0][0]).write_text("damaged")
    splits = load_splits(tmp_path, skip_corrupt=corrupt)
    held_out = list(open_samples(tmp_path, split="held-out", skip_corrupt=corrupt))
    assert len(held_out) == 6 - corrupt
    assert torch.equal(torch.stack([sample.pixels for sample in held_out]), splits.test.images)
    assert [sample.label for sample in held_out] == splits.test.labels.tolist()
    rest = {
        int(sample.pixels.max()) for sample in open_samples(tmp_path, split="train", skip_corrupt=corrupt)
    }
    assert rest == set(torch.cat([splits.train.images, splits.validation.images]).unique().tolist())


def test_held_out_rows_of_an_array_that_is_read_in_pieces(tmp_path):
    images = np.arange(40, dtype=np.uint8)[:, None, None] + np.zeros((300, 300), dtype=np.uint8)
    np.savez(tmp_path / "set.npz", image=images, label=np.arange(40) % 2)
    held_out = [
        (s.name, int(s.pixels.max()), s.label) for s in open_samples(tmp_path / "set.npz", split="held-out")
    ]
    numbers = load_splits(tmp_path / "set.npz").test.images[:, 0, 0, 0].tolist()
    assert held_out == [(str(number), number, number % 2) for number in numbers]
    assert numbers == [6, 17, 19, 21, 24, 29, 34, 36]  # Certificates refer to this cut.


def test_only_the_chosen_split_is_decoded_and_corrupt_files_are_named(tmp_path):
    write(tmp_path, "train/a/0.png", "train/a/1.png", "train/b/0.png", "test/a/0.png")
    (tmp_path / "train/a/1.png").write_bytes(b"")
    assert len(listed(tmp_path)) == 1
    with pytest.raises(InputError, match="1.png is not a readable image"):
        listed(tmp_path, split="train")
    samples = open_samples(tmp_path, split="train", skip_corrupt=True)
    for _ in range(2):
        assert [sample.label for sample in samples] == [0, 1]
        assert (len(samples), samples.skipped) == (3, ["train/a/1.png"])


def test_classes_are_the_models(tmp_path):
    write(tmp_path, f"{unicodedata.normalize('NFD', 'café')}/0.png", "dog/0.png")
    assert labels(tmp_path, ["dog", "ant", "café"]) == [2, 0]
    assert labels(tmp_path, ["0", "1"]) == [0, 1]
    for classes in ["dog", "ant"], ["0", "1", "2"], ["1", "0"]:
        with pytest.raises(InputError, match="class 'café', which the model lacks"):
            open_samples(tmp_path, classes=classes)
    with pytest.raises(InputError, match="same name"):
        open_samples(tmp_path, classes=["dog", "café", "dog"])


def test_nameless_models_take_the_order_of_the_whole_source(tmp_path):
    write(tmp_path, "train/a/0.png", "train/b/0.png", "train/c/0.png", "test/c/0.png")
    assert labels(tmp_path, "012") == [2]


def test_folders_named_by_numbers_are_never_renumbered(tmp_path):
    write(tmp_path, *(f"{number}/0.png" for number in range(1, 12)))
    assert labels(tmp_path, [str(number) for number in range(12)])[:4] == [1, 10, 11, 2]
    with pytest.raises(InputError, match="class '11'"):
        open_samples(tmp_path, classes=[str(number) for number in range(11)])


@pytest.mark.parametrize(
    ("stored", "classes", "expected"),
    [
        ([2, 0], ["z", "y", "x"], [2, 0]),
        ([2, 10], ["0", "1", "10", "2"], [3, 2]),
        ([5, 3], ["3", "5"], [1, 0]),
        ([1, 0], ["3", "5"], [1, 0]),
        (["x", "z"], ["z", "y", "x"], [2, 0]),
        ([b"x", b"z"], ["z", "y", "x"], [2, 0]),
    ],
)
def test_labels_of_arrays(tmp_path, stored, classes, expected):
    assert labels(save(tmp_path / "set.npz", stored), classes) == expected


def test_a_class_number_beyond_the_model_is_refused(tmp_path):
    with pytest.raises(InputError, match="class number 2"):
        open_samples(save(tmp_path / "set.npz", [0, 2]), classes="ab")


def test_zips_and_named_sets(tmp_path):
    write(tmp_path / "set", "wrapper/a/0.png", "wrapper/é/0.png")
    packed = shutil.make_archive(tmp_path / "packed", "zip", tmp_path / "set")
    assert listed(packed) == [("wrapper/a/0.png", 0), ("wrapper/é/0.png", 1)]

    samples = open_samples("digits")
    next(iter(samples)).pixels.zero_()
    assert torch.equal(torch.stack([sample.pixels for sample in samples]), load_splits("digits").test.images)


def test_a_zip_from_macos_keeps_its_names(tmp_path):
    write(tmp_path / "set", "a/0.png", "###/0.png")
    shutil.make_archive(tmp_path / "packed", "zip", tmp_path / "set")
    packed = tmp_path / "packed.zip"
    packed.write_bytes(packed.read_bytes().replace(b"###/", "猫/".encode()))
    assert open_samples(packed).classes == ("a", "猫")
