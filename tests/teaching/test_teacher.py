"""Teachers, and the parts that choose among the images that they label."""

import io
import json
import shutil
import sys

import numpy as np
import pytest
import timm
import torch
from photos import make_model
from PIL import Image
from teachers import COLOURS, pictures, save_pictures, save_timm, save_transformers

from timm_lipshift.data import ImageSet, load_splits
from timm_lipshift.data.readers import list_images
from timm_lipshift.errors import InputError
from timm_lipshift.teaching import Teacher, find_copies
from timm_lipshift.teaching.backbones import of_timm_model
from timm_lipshift.teaching.selection import evened, surplus
from timm_lipshift.teaching.teacher import cached_features
from timm_lipshift.utils.probe import fit_probe, held_out_logits


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LIPSHIFT_DATA", str(tmp_path / "cache"))


def coloured(count):
    images = torch.cat([pictures(colour, count) for colour in COLOURS.values()])
    return ImageSet(images, torch.arange(3).repeat_interleave(count), tuple(COLOURS))


@pytest.mark.parametrize("kind", ["timm", "certified", "dinov2", "vit", "resnet", "clip"])
def test_every_kind_of_teacher_learns_the_classes(tmp_path, kind):
    if kind == "timm":
        save_timm(tmp_path)
    elif kind == "certified":
        make_model(tmp_path / "model")
    else:
        save_transformers(tmp_path, kind)
    teacher, new = (
        Teacher(str(tmp_path), side=None if kind == "certified" else 16 + 16 * (kind == "timm")),
        coloured(4),
    )
    assert teacher.fit(coloured(10)) > 0.9 and torch.equal(teacher.label(new.images).labels, new.labels)
    torch.testing.assert_close(teacher(new.images / 255), teacher.logits(new.images))
    assert teacher.features(new.images[:, :1]).shape == teacher.features(new.images).shape
    assert Teacher(f"local-dir:{tmp_path}").weights_sha256 == teacher.weights_sha256  # nothing is random


def test_a_processors_numbers_are_used(tmp_path):
    save_transformers(tmp_path)
    settings = {
        "image_mean": [0.5] * 3,
        "image_std": [0.25] * 3,
        "size": 20,
        "crop_size": {"height": 16, "width": 16},
    }
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    teacher, images = Teacher(str(tmp_path)), pictures(COLOURS["red"], 2, 16)
    expected = teacher.model(pixel_values=(images / 255 - 0.5) / 0.25).pooler_output
    torch.testing.assert_close(teacher.features(images), expected)


@pytest.mark.parametrize(
    ("kind", "file", "settings"),
    [
        (
            "clip",
            "processor",
            {"image_processor": {"image_mean": [0.1, 0.5, 0.9], "size": 32, "crop_size": 32}},
        ),
        ("vit", "preprocessor", {"size": 32}),
        ("vit", "preprocessor", {"size": 32, "do_rescale": False, "image_std": [50, 60, 70]}),
        ("mobilevit", "preprocessor", {"size": 64, "crop_size": 64, "do_flip_channels": True}),
    ],
)
def test_a_teacher_gets_what_its_own_processor_gives(tmp_path, kind, file, settings):
    from transformers import AutoImageProcessor

    save_transformers(tmp_path, kind)
    (tmp_path / f"{file}_config.json").write_text(json.dumps(settings))
    teacher, seen = Teacher(str(tmp_path)), []
    teacher.model.register_forward_pre_hook(lambda *call: seen.append(call[2]), with_kwargs=True)
    images = torch.randint(256, (2, 3, *teacher.size), dtype=torch.uint8)
    teacher.features(images)
    expected = AutoImageProcessor.from_pretrained(tmp_path)(images=images, return_tensors="pt").pixel_values
    torch.testing.assert_close(seen[0]["pixel_values"], expected, atol=1e-4, rtol=0)


def test_mobilevit_gets_bgr_without_a_processor_too(tmp_path):
    teacher, images = Teacher(save_transformers(tmp_path, "mobilevit")), pictures(COLOURS["red"], 2, 64)
    bgr, rgb = (teacher.model(pixel_values=x / 255).pooler_output for x in (images.flip(1), images))
    assert torch.equal(teacher.features(images), bgr) and not torch.equal(bgr, rgb)


@pytest.mark.parametrize("side", [32, 48])
def test_a_masked_autoencoder_sees_the_whole_image_every_time(tmp_path, side):
    teacher = Teacher(save_transformers(tmp_path, "vit_mae"), side=side)
    images = pictures(COLOURS["red"], 2, side)
    assert torch.equal(teacher.features(images), teacher.features(images))
    pixels = (images / 255).requires_grad_()
    teacher(pixels).square()[:, ::2].sum().backward()
    assert torch.nn.functional.max_pool2d(pixels.grad.abs(), 8).all()


def test_a_large_job_gets_a_smaller_side_in_whole_patches():
    teacher = Teacher(of_timm_model(timm.create_model("test_vit", num_classes=0)))
    teacher.afford(100)
    assert teacher.size == (160, 160)
    teacher.afford(10**9)
    assert teacher.size == (96, 96) and teacher.fit(coloured(5)) > 0.9


def test_unusable_teachers_are_refused_by_cause(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="is not a model"):
        Teacher("no_such_model")
    with pytest.raises(InputError, match="does not take images"):
        Teacher(save_transformers(tmp_path / "text", "bert"))
    folder = save_transformers(tmp_path / "vision")
    with pytest.raises(InputError, match="cannot take images of 4x4"):
        Teacher(folder, side=4)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="pip install 'transformers>="):
        patch.setitem(sys.modules, "transformers", None)
        Teacher(folder)
    weights = Teacher(folder).model.state_dict()
    shutil.copy(tmp_path / "text/model.safetensors", folder)
    with pytest.raises(InputError, match="lacks|Cannot load"):
        Teacher(folder)
    (tmp_path / "vision/model.safetensors").unlink()
    torch.save(weights, tmp_path / "vision/pytorch_model.bin")
    with pytest.raises(InputError, match="safetensors"):
        Teacher(folder)


def test_a_models_own_code_is_never_run(tmp_path):
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="custom code"):
        Teacher(str(tmp_path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("present", [[1, 3], [0, 1, 3]])
def test_the_probe_is_the_librarys_as_one_matrix(present):
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    labels = torch.tensor(present).repeat(10)
    features = 3 * torch.randn(len(labels), 5) + labels[:, None]
    plain = make_pipeline(StandardScaler(), LogisticRegression(C=0.1)).fit(features.double(), labels)
    ours = fit_probe(features, labels, 4)(features).softmax(1)
    assert np.allclose(ours[:, present], plain.predict_proba(features.double()), atol=1e-4)


def test_held_out_accuracy_does_not_reward_memorising():
    features, labels = torch.randn(60, 300), torch.arange(60) % 3
    assert torch.equal(fit_probe(features, labels, 3)(features).argmax(1), labels)
    assert (held_out_logits(features, labels, 3).argmax(1) == labels).float().mean() < 0.55


def test_the_cache_follows_weights_side_and_pixels_and_survives_damage(tmp_path):
    teacher, images = Teacher(save_timm(tmp_path / "a")), pictures(COLOURS["red"], 3)
    first = cached_features(teacher, images)
    (file,) = tmp_path.glob("cache/teacher/*/*.npz")
    file.write_bytes(file.read_bytes()[:-40])
    assert torch.equal(cached_features(teacher, images), first)
    others = [
        (teacher, images + 1),
        (Teacher(save_timm(tmp_path / "b")), images),
        (Teacher(str(tmp_path / "a"), side=64), images),
    ]
    assert not any(torch.equal(cached_features(*other), first) for other in others)
    teacher.features = None
    assert torch.equal(cached_features(teacher, images), first)


def recompressed(image, side):
    file = io.BytesIO()
    Image.fromarray(np.asarray(image.permute(1, 2, 0))).resize((side, side)).save(file, "JPEG", quality=70)
    return torch.tensor(np.array(Image.open(file))).permute(2, 0, 1)


def test_near_copies_are_found_and_other_images_are_not():
    originals, others = pictures((120, 120, 120), 200, 32).split(100)
    resized = [torch.stack([recompressed(image, side) for image in originals]) for side in (24, 32, 75)]
    for copies in (originals, originals.flip(3), originals + 20, originals[:, :1], *resized):
        assert find_copies(copies, originals).all()
    assert not find_copies(others.numpy(), originals.numpy()).any()
    assert not find_copies(others, originals[:0]).any() and not len(find_copies(others[:0], originals))
    with pytest.raises(InputError, match="NCHW"):
        find_copies(others.permute(0, 2, 3, 1), originals)


def test_images_that_all_look_alike_are_not_taken_for_copies():
    digits = load_splits("digits")
    assert find_copies(digits.train.images, digits.test.images).float().mean() < 0.05
    assert find_copies(digits.test.images, digits.test.images).all()


def test_classes_are_cut_repeated_and_filled_to_one_size():
    labels = np.array([0] * 10 + [1] * 2)
    is_surplus = surplus(labels, np.arange(12.0))
    assert np.flatnonzero(is_surplus).tolist() == [0, 1, 2, 3]
    real = coloured(2)
    extra = ImageSet(pictures((9, 9, 9), 8), torch.from_numpy(labels[~is_surplus]), real.classes)
    images, drawn = (even := evened(extra, real)).take(range(len(even)))
    assert drawn.bincount().tolist() == [6, 6, 6]
    assert torch.equal(images[drawn == 1].unique(dim=0), extra.images[6:].unique(dim=0))
    assert torch.equal(images[drawn == 2].unique(dim=0), real.images[4:].unique(dim=0))


def test_unlabelled_images_may_lie_in_any_form(tmp_path):
    images = pictures(COLOURS["red"], 2)
    for place in ("flat", "tree", "tree/a/b/c", "tree/train", "classes/x", "classes/y"):
        save_pictures(tmp_path / place, images)
    (tmp_path / "classes/labels.csv").write_text("file,label\nx/0.png,a\ny/0.png,b\n")
    shutil.make_archive(tmp_path / "packed", "zip", tmp_path / "tree")
    (tmp_path / "parts").mkdir()
    np.savez(tmp_path / "parts/0.npz", image=images)
    np.savez(tmp_path / "parts/1.npz", image=images, label=[-1, -1])
    counts = {
        "flat": 2,
        "tree": 6,
        "classes": 4,
        "packed.zip": 6,
        "parts": 4,
        "parts/1.npz": 2,
        "flat/0.png": 1,
    }
    assert {name: sum(map(len, list_images(str(tmp_path / name)))) for name in counts} == counts
    (tmp_path / "empty").mkdir()
    (tmp_path / "torn.zip").write_bytes(b"torn")
    for name, message in (("empty", "is empty"), ("absent", "neither"), ("torn.zip", "Cannot read")):
        with pytest.raises(InputError, match=message):
            list_images(str(tmp_path / name))
