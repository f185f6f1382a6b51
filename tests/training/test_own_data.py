"""`lipshift train --data photos/`, with nothing else said."""

import shlex
import signal
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from tiny_runs import assert_same_bits, before_step, planned, results, tiny

from lipshift_cli import main
from timm_lipshift.audit.figures import share_text
from timm_lipshift.data import ImageSet, Splits, load_splits
from timm_lipshift.training import defaults, load_config, loop
from timm_lipshift.training.loop import Trainer
from timm_lipshift.training.plan import read_splits
from timm_lipshift.training.planning import plan_for
from timm_lipshift.training.request import request_for
from timm_lipshift.training.validation import training_warnings
from timm_lipshift.utils.distributed import World

PICO = load_config("lipshiftv2_pico")
ONE_START = "model.activation=abs"  # any key of the model spares the trials of other starts


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Real zeros and ones, three to one, in mixed sizes."""
    digits, root = load_splits("digits").train, tmp_path_factory.mktemp("data") / "my photos"
    for name, label, count in [("ring", 0, 90), ("stroke", 1, 30)]:
        (root / name).mkdir(parents=True)
        for index, image in enumerate(digits.images[digits.labels == label][:count]):
            side = 90 + index % 3 * 10
            Image.fromarray(image[0].numpy()).resize((side, side)).save(root / name / f"{index}.png")
    return root


def noise(count, *shape):
    return np.random.default_rng(0).integers(256, size=(count, *shape), dtype=np.uint8), np.arange(count) % 2


def test_one_command_trains_resumes_and_names_the_next(photos, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    command, output = (
        ["train", "--data", str(photos), "--epochs", "4", ONE_START],
        tmp_path / "runs/lipshiftv2_pico",
    )
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", before_step(7, partial(signal.raise_signal, signal.SIGTERM)))
        assert main(command) == 143
    shown, config = capsys.readouterr().err, load_config(output / "config.yaml")
    assert (config.epochs, config.data.img_size, config.model.patch_size) == (4, [64, 64], 8)
    printed = shown.partition("to change it:\n")[2].splitlines()[0].split()
    assert load_config(PICO, [f"data.source={photos}", "epochs=4", ONE_START, *printed]) == config
    assert f"set data.flip={str(not config.data.flip).lower()}" in shown

    assert main([*command, "--resume"]) == 0
    figures, shown = results(output), capsys.readouterr().out
    rings = float((read_splits(config.data).test.labels == 0).double().mean())
    assert (figures["majority_class"], figures["majority_baseline"]) == ("ring", pytest.approx(rings))
    assert figures["vra"] > 0.9 and f"Always answering 'ring' would get {share_text(rings)}\n" in shown
    assert shlex.split(shown.rpartition("Certify it with: ")[2]) == [
        *("lipshift", "certify", "runs/lipshiftv2_pico", str(photos), "--split", "held-out"),
        *("--output", "runs/lipshiftv2_pico/certificate.json"),
    ]
    assert main(["train", "--config", str(output / "config.yaml"), "--output", "again"]) == 0
    assert_same_bits(tmp_path / "again", output)


def test_a_corrupt_file_stops_the_run_unless_skipped(photos, tmp_path, capsys):
    command = ["train", "--data", str(photos), "--output", str(tmp_path), "max_steps=1", ONE_START]
    (photos / "ring/torn.png").write_bytes(b"\x89PNG")
    try:
        assert main(command) == 2 and "torn.png" in capsys.readouterr().err
        assert main([*command, "--skip-corrupt"]) == 0
    finally:
        (photos / "ring/torn.png").unlink()
    assert any(
        line.startswith("Warning") and "torn.png" in line for line in capsys.readouterr().err.split("\n")
    )
    assert "torn.png" in " ".join(results(tmp_path)["warnings"])


def test_named_sets_keep_the_recipe_but_for_harmful_flips(tmp_path):
    plan = plan_for(request_for(["data.source=digits"], output=tmp_path), World())
    assert plan.config == load_config(PICO, ["data.source=digits", "data.flip=false"])


def test_a_set_like_cifar_keeps_the_recipe(tmp_path):
    plan = planned(
        tmp_path, np.zeros((50_000, 32, 32, 3), np.uint8), np.arange(50_000) % 10, "data.flip=true"
    )
    assert plan.config == load_config(PICO, [f"data.source={tmp_path}", "data.img_size=32"])
    assert (len(plan.splits.train), len(plan.splits.validation)) == (49_000, 1_000)


def test_choices_follow_the_hardware_and_give_way_to_the_user(tmp_path, monkeypatch):
    data, untried = noise(21_000, 12, 20, 1), ["data.flip=false", "data.crop_padding=0"]
    on_cpu = planned(tmp_path, *data, *untried).config
    assert (on_cpu.model.name, on_cpu.model.patch_size) == ("lipshiftv2_pico", 3)
    world = World()
    monkeypatch.setattr(world, "size", 3)
    request = request_for([f"data.source={tmp_path}", "accumulation=2", *untried])
    assert defaults.fit_to_data(request, None, world).config.batch_size == 258
    monkeypatch.setattr(defaults, "budget_kind", lambda: "cuda")
    on_gpu = planned(tmp_path, *data, *untried).config
    assert on_gpu.model.name == "lipshiftv2_nano" and on_gpu.epochs > on_cpu.epochs
    own = ["model.name=lipshift_t_light", "batch_size=7", "data.validation_fraction=0.5", *untried]
    plan = planned(tmp_path, *data, *own)
    assert load_config(plan.config, own) == plan.config and plan.config.model.patch_size is None
    assert len(plan.splits.validation) == 10_500


@pytest.mark.parametrize(("axis", "flip"), [(1, True), (2, False)], ids=["up and down", "left and right"])
def test_flips_are_off_where_they_change_the_class(tmp_path, axis, flip):
    images, labels = noise(60, 16, 16, 1)
    np.moveaxis(images, axis, 1)[:, :8] //= 4
    images[labels == 1] = np.flip(images[labels == 1], axis)
    assert planned(tmp_path, images, labels).config.data.flip is flip


def test_a_collapsed_run_is_warned_of_once_and_before_its_end(tmp_path, capsys):
    np.savez(tmp_path / "blank.npz", image=np.zeros((300, 8, 8, 1), np.uint8), label=np.arange(300) // 200)
    more = [
        "--data",
        str(tmp_path / "blank.npz"),
        "epochs=4",
        "batch_size=128",
        "data.validation_fraction=0.1",
    ]
    assert main(tiny(tmp_path / "run", *more)) == 0
    shown = capsys.readouterr()
    assert shown.err.count("may have collapsed") == 1
    assert shown.err.index("may have collapsed") < shown.err.index("epoch 3")
    assert "certifies no more than that" in shown.out


@pytest.mark.parametrize(
    ("losses", "clean", "vra", "step", "expected"),
    [
        ([0.5, 2.0], 0.9, 0.8, 500, []),
        ([2.0, 9.0], 0.5, 0.4, 20, ["diverging"]),
        ([100.0], 0.5, 0.4, 10, ["diverging"]),
        ([2.3], 0.05, 0.0, 10, []),
        ([2.3], 0.05, 0.0, 100, ["collapsed"]),
        ([1.0], 0.05, 0.0, 100, []),
        ([1.0], 0.9, 0.0, 100, []),
        ([1.0], 0.9, 0.0, 400, ["uncertified"]),
    ],
)
def test_symptoms(losses, clean, vra, step, expected):
    history = [{"loss": loss, "clean": clean, "vra": vra} for loss in losses]
    assert list(training_warnings(history, step, 900, load_splits("digits"), PICO)) == expected


@pytest.mark.parametrize(
    ("validation", "loss", "step", "expected"),
    [
        (12, 0.7, 4, ""),
        (12, 0.1, 12, ""),
        (12, 0.7, 12, "learnt little in its 12 step(s)"),
        (200, 0.1, 12, "fits its training images only"),
    ],
)
def test_a_short_run_on_24_images_is_not_called_collapsed(validation, loss, step, expected):
    train, held = (
        ImageSet(torch.zeros(count, 1, 8, 8, dtype=torch.uint8), torch.arange(count) % 2, ("a", "b"))
        for count in (24, validation)
    )
    history = [{"loss": loss, "clean": 0.5, "vra": 0.5}]
    said = "".join(training_warnings(history, step, 12, Splits(train, held, held, "test"), PICO).values())
    assert expected in said and bool(said) == bool(expected) and "collapsed" not in said


def test_results_drop_a_warning_that_the_run_outgrew(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        loop, "training_warnings", lambda history, *_: {"slow": "A slow start"} if len(history) < 2 else {}
    )
    assert main(tiny(tmp_path)) == 0 and "A slow start" in capsys.readouterr().err
    assert "A slow start" not in results(tmp_path)["warnings"]
