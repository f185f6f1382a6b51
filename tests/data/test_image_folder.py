import shutil

import numpy as np
import pytest
from PIL import Image

from timm_lipshift.data import EARLIER_CUT, load_splits, open_samples
from timm_lipshift.errors import InputError

RGB = np.random.default_rng(0).integers(0, 256, (4, 6, 3), dtype=np.uint8)
GREY = RGB[..., 0]
TRAIN = ("train/a/0.png", "train/b/0.png")


def write(root, *names, pixels=RGB, **options):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
        image.save(root / name, **options)


def read_back(root, pixels, name="image.png", **options):
    write(root, *TRAIN, pixels=GREY)
    write(root, f"test/a/{name}", pixels=pixels, **options)
    splits = load_splits(root)
    assert splits.train.images.shape[1:] == splits.test.images.shape[1:]
    return splits.test.images[0].permute(1, 2, 0).squeeze().numpy()


@pytest.mark.parametrize(
    ("pixels", "name", "expected"),
    [
        (RGB, "with space.BMP", RGB),
        (GREY, "灰色.png", GREY),
        (Image.fromarray(GREY).convert("RGB"), "grey.png", GREY),
        (Image.fromarray(RGB).quantize(), "palette.png", RGB),
        (Image.fromarray(RGB).convert("RGBA"), "opaque.png", RGB),
        (Image.new("RGBA", (6, 4)), "clear.png", np.full((4, 6), 255)),
        (Image.fromarray(RGB).convert("CMYK"), "cmyk.tiff", RGB),
        (GREY.astype(np.uint16) * 257, "deep.png", GREY),
        (GREY.astype(np.float32) / 255, "float.tif", GREY),
    ],
)
def test_image_modes(tmp_path, pixels, name, expected):
    assert np.array_equal(read_back(tmp_path, pixels, name), expected)


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(read_back(tmp_path, np.rot90(RGB), exif=exif), RGB)


def test_grey_images_among_colour_ones_are_repeated(tmp_path):
    write(tmp_path, *TRAIN, "test/a/0.png", "test/a/2.png", pixels=GREY)
    write(tmp_path, "test/a/1.png")
    images = load_splits(tmp_path).test.images.permute(0, 2, 3, 1)
    assert np.array_equal(images, [np.dstack([GREY] * 3), RGB, np.dstack([GREY] * 3)])


def test_junk_is_ignored_and_a_class_may_be_called_train(tmp_path):
    write(tmp_path, *(f"{name}/{n}.png" for name in ("bus", "train", "test") for n in range(3)))
    write(tmp_path, "bus/.ipynb_checkpoints/0.png", "__MACOSX/bus/0.png")
    for name in ".DS_Store", "README.md", "bus/._0.png", "bus/Thumbs.db":
        (tmp_path / name).write_text("junk")
    (tmp_path / "bus/loop").symlink_to(tmp_path)
    splits = load_splits(tmp_path)
    assert splits.train.classes == ("bus", "test", "train")
    assert len(splits.train) + len(splits.validation) + len(splits.test) == 9


def test_a_class_missing_from_a_split_shifts_nothing(tmp_path):
    write(tmp_path, *TRAIN, "Valid/b/0.png")
    splits = load_splits(tmp_path)
    assert (splits.test_name, splits.test.labels.tolist()) == ("valid", [1])


def test_mixed_sizes_need_img_size_and_are_antialiased(tmp_path):
    write(tmp_path, *TRAIN, "test/a/0.png")
    write(tmp_path, "test/b/stripes.png", pixels=np.tile(np.uint8([0, 240, 0]), (12, 6)))
    with pytest.raises(InputError, match="stripes.png is 12x18. Set data.img_size"):
        load_splits(tmp_path)
    stripes = load_splits(tmp_path, img_size=(4, 6)).test.images[1]
    assert stripes.shape == (3, 4, 6)
    assert (stripes.float() - 80).abs().max() <= 12


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ((), "holds no images"),
        (("0.png", "1.png"), "not directly inside a class folder"),
        (("a/0.png", "a/1.png"), "fewer than 2 classes"),
        (("north/a/0.png", "south/a/0.png"), "not directly inside a class folder"),
        (("a/0.png", "b/0.png", "0.png"), "0.png is not directly"),
        (("train/0.png", "test/0.png"), "no train folder with classes"),
        ((*TRAIN, "train/loose.png"), "loose.png is not directly"),
        ((*TRAIN, "test/a/0.png", "testing/a/0.png"), "test holds images"),
        ((*TRAIN, "extra/a/0.png"), "extra holds images"),
        ((*TRAIN, "test/c/0.png"), "class 'c'"),
    ],
)
def test_unclear_layouts_are_refused(tmp_path, names, message):
    write(tmp_path, *names)
    with pytest.raises(InputError, match=message):
        load_splits(tmp_path)


@pytest.mark.parametrize("name", ["cut.png", "photo.HEIC"])
def test_an_unreadable_image_is_named(tmp_path, name):
    write(tmp_path, *TRAIN)
    (tmp_path / "train/a" / name).write_bytes((tmp_path / TRAIN[0]).read_bytes()[:60])
    with pytest.raises(InputError, match=f"{name} is not a readable image"):
        load_splits(tmp_path)


def test_a_stack_of_frames_is_refused(tmp_path):
    with pytest.raises(InputError, match="stack.tif has several frames"):
        read_back(tmp_path, RGB, "stack.tif", save_all=True, append_images=[Image.fromarray(RGB)])


@pytest.mark.parametrize("form", ["tree", "parent", "zip"])
def test_tiny_imagenet(tmp_path, form):
    root = tmp_path / "copy/tiny-imagenet-200"
    write(root, "train/n01/images/0.JPEG", "val/images/val_0.JPEG", "test/images/test_0.JPEG")
    write(root, "train/n02/images/0.JPEG", "val/images/val_1.JPEG", pixels=GREY)
    (root / "train/n01/n01_boxes.txt").write_text("0.JPEG\t0\t0\t3\t3\n")
    (root / "val/val_annotations.txt").write_text(
        "val_1.JPEG\tn01\t0\t0\t3\t3\nval_0.JPEG\tn02\t0\t0\t3\t3\n"
    )
    packed = shutil.make_archive(tmp_path / "packed", "zip", root.parent)
    splits = load_splits({"tree": root, "parent": root.parent, "zip": packed}[form])
    assert (splits.train.classes, splits.train.images.shape) == (("n01", "n02"), (2, 3, 4, 6))
    assert (splits.test_name, splits.test.labels.tolist()) == ("val", [1, 0])

    write(root, "val/images/val_2.JPEG")
    assert "no line for 1 of the 6 images, such as val/images/val_2.JPEG" in load_splits(root).warnings[0]


def listed(source, split="all", **options):
    samples = open_samples(source, split=split, **options)
    return {sample.name: samples.classes[sample.label] for sample in samples}


@pytest.mark.parametrize(
    ("train", "test"),
    [("Training", "Testing"), ("seg_train/seg_train", "seg_test/seg_test"), ("TrainSet/images", "test_set")],
)
def test_split_folders_as_people_name_them(tmp_path, train, test):
    write(tmp_path, f"{train}/a/0.png", f"{train}/b/0.png", f"{test}/b/0.png", "seg_pred/seg_pred/0.png")
    assert listed(tmp_path, None) == {f"{test}/b/0.png": "b"}
    assert listed(tmp_path, "train") == {f"{train}/a/0.png": "a", f"{train}/b/0.png": "b"}
    assert "no class folder for 1 of the 4 images" in open_samples(tmp_path).warnings[0]


@pytest.mark.parametrize("name", ["no_label", "Unlabeled", "unlabelled", "not-annotated", "_unsorted"])
def test_a_folder_that_means_no_label_is_no_class(tmp_path, name):
    write(tmp_path, "a/0.png", "unknown/0.png", f"{name}/0.png")
    assert listed(tmp_path) == {"a/0.png": "a", "unknown/0.png": "unknown"}
    assert f"{name!r} means no label" in open_samples(tmp_path).warnings[0]
    assert len(listed(tmp_path, groups=EARLIER_CUT)) == 3


MASK = np.uint8(GREY > 128) * 255


@pytest.mark.parametrize(
    ("photo", "mask"),
    [
        ("{}/x (1).png", "{}/x (1)_mask.png"),
        ("{}/x.png", "{}/x_mask_1.png"),
        ("{}/x.jpg", "{}/mask_x.png"),
        ("{}/x.jpg", "{}/x_segmentation.png"),
        ("{}/Imgs/x.jpg", "{}/Imgs/x.png"),
        ("{}/images/x.png", "{}/masks/x.png"),
        ("{}/x.png", "{}_masks/x.png"),
        ("{0}/{0}.jpg", "ground_truth/{}.png"),
        ("images/{}/x.png", "masks/{}/x.png"),
    ],
)
def test_masks_are_no_photos(tmp_path, photo, mask):
    write(tmp_path, *map(photo.format, "ab"))
    write(tmp_path, *map(mask.format, "ab"), pixels=MASK)
    assert listed(tmp_path) == {photo.format(name): name for name in "ab"}
    assert open_samples(tmp_path).warnings == (f"Left out 2 masks, such as {mask.format('a')}.",)


def test_photos_that_only_sound_like_masks_are_kept(tmp_path):
    names = ["mask/1.jpg", "mask/2_mask.jpg", "no_mask/1.jpg", "no_mask/1.png", "no_mask/2.jpg"]
    write(tmp_path, *names)
    write(tmp_path, "no_mask/2.png", pixels=MASK)
    assert list(listed(tmp_path)) == names


def test_a_picture_beside_the_class_folders_is_left_out(tmp_path):
    write(tmp_path, "a/0.png", "a/1.png", "b/0.png", "b/1.png", "overview.png")
    assert len(listed(tmp_path)) == 4 and "such as overview.png" in open_samples(tmp_path).warnings[0]


def test_spellings_of_a_class_are_one_class(tmp_path):
    write(tmp_path, "train/good/0.png", "train/good/1.png", "train/GOOD./0.png", "test/Good/0.png")
    write(tmp_path, "train/HER2+/0.png", "train/HER2-/0.png")
    splits = load_splits(tmp_path, validation_fraction=0)
    assert splits.train.classes == ("HER2+", "HER2-", "good")
    assert (splits.train.labels.tolist(), splits.test.labels.tolist()) == ([2, 0, 1, 2, 2], [2])
    assert "'GOOD.' (1 image) counts as 'good'" in splits.warnings[0]
    assert [sample.label for sample in open_samples(tmp_path / "test", classes=["bad", "good"])] == [1]
