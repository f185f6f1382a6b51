"""The start that a user's own images get by default, and how it adapts to them."""

import math
import signal

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from sklearn.datasets import load_sample_images
from tiny_runs import assert_same_bits, before_step, results

from lipshift_cli import main
from timm_lipshift.hub import export_model
from timm_lipshift.models import class_names, open_model
from timm_lipshift.models.loading import shape_of
from timm_lipshift.models.shipped import BACKBONE, nearest
from timm_lipshift.training import load_config
from timm_lipshift.training.backbone import for_channels
from timm_lipshift.training.loop import Trainer
from timm_lipshift.training.optimizer import is_orthogonal
from timm_lipshift.training.run import prepare


def crops(count, channels, height, width):
    """Of a real photo and, in turn, of its transpose: only the direction of their lines tells them apart."""
    photo, rng = load_sample_images().images[0][170:400, 80:310], np.random.default_rng(0)
    photos = np.stack([photo, photo.transpose(1, 0, 2)])
    corners = rng.integers(0, 130, (count, 2))
    images = np.stack([photos[i % 2, y : y + height, x : x + width] for i, (y, x) in enumerate(corners)])
    return images[..., np.arange(channels) % 3], np.arange(count) % 2


def saved(folder, *size, count=40):
    images, labels = crops(count, *size)
    np.savez(folder / "crops.npz", image=images, label=labels)
    return folder / "crops.npz"


def start(data, output, *overrides):
    config = load_config("lipshiftv2_pico", [f"data.source={data}", *overrides, "max_steps=1"])
    return prepare(config, output, keep={word.partition("=")[0] for word in overrides})


def test_a_plain_run_starts_from_it_at_the_images_size_and_says_so(tmp_path, capsys):
    size = (1, 40, 56)
    data, output = saved(tmp_path, *size, count=80), tmp_path / "run"
    assert main(["train", "--data", str(data), "--output", str(output), "epochs=8"]) == 0
    assert f"Starting from {BACKBONE}" in capsys.readouterr().err
    model, found = open_model(output), results(output)
    assert (model.in_chans, *model.img_size) == size and found["fine_tuned_from"]["source"] == BACKBONE
    assert found["vra"] > 0.75 and is_orthogonal(model)


@pytest.mark.parametrize(
    ("size", "given"),
    [
        ((3, 32, 64), []),
        ((3, 64, 64), ["model.name=lipshiftv2_pico"]),
        ((3, 64, 64), ["model.widths=[16,32,32,32]"]),
    ],
)
def test_small_images_and_a_users_model_train_from_scratch(tmp_path, size, given):
    trainer = start(saved(tmp_path, *size), tmp_path / "run", *given)
    assert trainer.config.model.name == "lipshiftv2_pico" and trainer.progress.origin is None


def test_a_copy_adapts_to_the_images_but_a_model_of_a_task_keeps_its_input(tmp_path):
    data, trained = saved(tmp_path, 1, 40, 56), open_model(BACKBONE)
    export_model(trained, tmp_path / "copy", class_names(trained))
    trained.reset_classifier(2)
    export_model(trained, tmp_path / "task", ["cat", "dog"])
    named, copy, task = (
        start(data, tmp_path / "run", f"model.name={name}")
        for name in (BACKBONE, tmp_path / "copy", tmp_path / "task")
    )
    assert copy.plan.splits.train.images.shape[1:] == (1, 40, 56)
    assert task.plan.splits.train.images.shape[1:] == (3, 64, 64)
    torch.testing.assert_close(copy.model.state_dict(), named.model.state_dict())


def test_its_shape_from_scratch_keeps_its_patches(tmp_path):
    trainer = start(saved(tmp_path, 3, 64, 64), tmp_path / "run", "model.name=lipshiftv2_photo")
    assert trainer.progress.origin is None and shape_of(trainer.model)["patch_size"] == 2


def test_a_grey_run_resumes_and_repeats_from_its_config(tmp_path, monkeypatch):
    run = [
        "train",
        "--data",
        str(saved(tmp_path, 1, 48, 48)),
        "--model",
        BACKBONE,
        "max_steps=2",
        "data.flip=false",
    ]
    run += ["data.crop_padding=0", "--output"]
    assert main([*run, str(tmp_path / "whole")]) == 0
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", before_step(1, lambda: signal.raise_signal(signal.SIGINT)))
        assert main([*run, str(tmp_path / "cut")]) == 130
    assert main([*run, str(tmp_path / "cut"), "--resume"]) == 0
    assert_same_bits(tmp_path / "cut", tmp_path / "whole")
    assert (
        main(["train", "--config", str(tmp_path / "whole/config.yaml"), "--output", str(tmp_path / "again")])
        == 0
    )
    assert_same_bits(tmp_path / "again", tmp_path / "whole")


@pytest.mark.parametrize("channels", [1, 2, 4, 6])
def test_other_channels_keep_the_features_of_a_grey_image(channels):
    grey = torch.from_numpy(crops(16, 1, 64, 64)[0]).permute(0, 3, 1, 2) / 255
    trained = open_model(BACKBONE)
    adapted = timm.create_model("lipshiftv2_photo", in_chans=channels, num_classes=trained.num_classes).eval()
    adapted.load_state_dict(for_channels(trained.state_dict(), channels))
    wanted = trained.forward_features(grey.expand(-1, 3, -1, -1)) * math.sqrt(channels / 3)
    found = adapted.forward_features(grey.expand(-1, channels, -1, -1))
    assert is_orthogonal(adapted) and (found - wanted).norm() < 0.2 * (wanted - wanted.mean(0)).norm()


def test_it_is_its_variants_default_and_takes_other_sizes():
    model = timm.create_model("lipshiftv2_photo", pretrained=True)
    assert model.pretrained_cfg["tag"] == "imagenet_subsets" and nearest("lipshiftv2_photo.typo") == BACKBONE
    pixels = torch.from_numpy(crops(2, 3, 64, 64)[0]).permute(0, 3, 1, 2) / 255
    assert (model.certify(F.interpolate(pixels, (72, 100))).radius > 0).all()


def test_only_a_model_that_uses_its_arguments_records_them(tmp_path):
    assert not {"activate_merges", "zero_edges"} & set(shape_of(open_model("lipshiftv2_nano.cifar10")))
    model = timm.create_model("lipshiftv2_pico", activate_merges=True, zero_edges=True).eval()
    export_model(model, tmp_path)
    pixels = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(open_model(tmp_path)(pixels), model(pixels))
