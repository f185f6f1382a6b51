"""`lipshift generate`, with a tiny diffusion model built on the spot."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from photos import CLASSES, make_model, make_photos
from PIL import Image
from reference import small_model
from teachers import save_transformers
from timm.models._hub import save_for_hf

from lipshift_cli import main
from timm_lipshift.data import GeneratedSet, ImageSet, load_splits
from timm_lipshift.hub import export_model
from timm_lipshift.teaching.generation import Labeller, Sampler, most_confident

COMMAND = "generate --diffusion ddpm --labeller model --count 15 --batch-size 8 --steps 2 --output".split()  # noqa: SIM905


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    monkeypatch.chdir(tmp_path)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = UNet2DModel(sample_size=8, norm_num_groups=2, layers_per_block=1, **blocks)
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained("ddpm")
    return make_model(tmp_path / "model")


def test_the_file_is_labelled_sorted_and_readable_by_training(model, tmp_path):
    assert main([*COMMAND, "set.npz"]) == 0
    file = np.load("set.npz")
    images, labels = torch.from_numpy(file["image"]).permute(0, 3, 1, 2), file["label"].tolist()
    assert labels == sorted(labels) == model(images / 255).argmax(1).tolist()
    assert len(images.unique(dim=0)) == 15 and file["classes"].tolist() == CLASSES
    provenance = json.loads(str(file["provenance"]))
    assert (provenance["diffusion"], provenance["labeller"]) == ("ddpm", "model")
    assert len(GeneratedSet("set.npz", like=ImageSet(images, torch.tensor(labels), tuple(CLASSES)))) == 15
    assert not list(tmp_path.glob(".*"))
    assert main([*COMMAND, "set.npz"]) == 2


def test_the_model_is_evaluated_at_the_chosen_timesteps():
    sampler, seen = Sampler("ddpm", (650, 200, 0), torch.device("cpu")), []
    sampler.unet.register_forward_pre_hook(lambda _, arguments: seen.append(int(arguments[1])))
    assert sampler(2, seed=0).shape == (2, 3, 8, 8) and seen == [650, 200, 0]
    assert main([*COMMAND, "set.npz", "--timesteps", "650,200"]) == 0
    assert json.loads(str(np.load("set.npz")["provenance"]))["timesteps"] == [650, 200]


def test_a_short_schedule_starts_from_pure_noise():
    sampler, seen = Sampler("ddpm", 4, torch.device("cpu")), []
    sampler.unet.register_forward_pre_hook(lambda _, arguments: seen.append(int(arguments[1])))
    sampler(1, seed=0)
    assert seen == [999, 749, 500, 250]


def test_bfloat16_gives_nearly_the_same_images():
    plain, rough = (Sampler("ddpm", (300, 100), torch.device("cpu"), flag)(4, 0) for flag in (False, True))
    assert 0 < (plain.float() - rough).abs().mean() < 2
    assert main([*COMMAND, "set.npz", "--bfloat16"]) == 0
    assert json.loads(str(np.load("set.npz")["provenance"]))["bfloat16"] is True


def test_the_most_confident_of_each_class_are_kept_as_evenly_as_they_allow():
    labels, leads = np.array([1, 0, 1, 2, 1, 0, 0, 1]), np.array([5.0, 1, 7, 0, 6, 3, 2, 9])
    assert most_confident(labels, leads, 5).tolist() == [5, 6, 7, 2, 3]


def test_resumed_and_shared_runs_give_the_same_images(monkeypatch, capsys):
    assert main([*COMMAND, "whole.npz"]) == 0
    calls, sample = [], Sampler.__call__

    def interrupted(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return sample(*arguments)

    monkeypatch.setattr(Sampler, "__call__", interrupted)
    assert main([*COMMAND, "resumed.npz"]) == 130
    record = Path(".resumed.npz.chunks/settings.json")  # as written before these options existed
    older = {k: v for k, v in json.loads(record.read_text()).items() if k not in ("timesteps", "bfloat16")}
    record.write_text(json.dumps(older))
    assert main([*COMMAND, "resumed.npz", "--seed", "1"]) == 2 and "seed was 0" in capsys.readouterr().err
    assert main([*COMMAND, "resumed.npz"]) == 0 and len(calls) == 5
    launch = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
    ]
    subprocess.run([sys.executable, *launch, "-m", "timm_lipshift", *COMMAND, "shared.npz"], check=True)
    whole = np.load("whole.npz")["image"]
    assert np.array_equal(np.load("resumed.npz")["image"], whole)
    assert np.abs(np.load("shared.npz")["image"] - whole.astype(int)).max() <= 1  # threads round differently


def test_a_head_fitted_on_a_backbone_labels_real_images_well():
    backbone = timm.create_model("test_convnext", pretrained_cfg_overlay={"input_size": (3, 32, 32)})
    save_for_hf(backbone, "backbone", safe_serialization=True)
    test = load_splits("digits").test
    labels, leads = Labeller("local-dir:backbone", "digits", torch.device("cpu"))(test.images)
    right = labels == test.labels
    assert right.float().mean() > 0.7 and leads[right].mean() > leads[~right].mean()


def test_a_head_is_fitted_to_photos_of_mixed_sizes(model, tmp_path):
    make_photos(tmp_path / "photos", model, count=40)
    Image.new("RGB", (30, 20)).save(tmp_path / "photos" / CLASSES[0] / "large.png")
    assert main([*COMMAND, "set.npz", "--data", "photos"]) == 0
    assert np.load("set.npz")["classes"].tolist() == CLASSES


def test_a_transformers_model_can_be_the_labeller(model, tmp_path, capsys):
    make_photos(tmp_path / "photos", model, count=40)
    assert main([*COMMAND, "set.npz", "--data", "photos", "--labeller", save_transformers("dino")]) == 0
    assert "cross-validation" in capsys.readouterr().err


def test_a_grey_labeller_sees_the_grey_that_training_does():
    export_model(grey := small_model("lipshiftv2", in_chans=1), "grey")
    red = torch.tensor([255, 0, 0], dtype=torch.uint8).view(1, 3, 1, 1).expand(-1, -1, 8, 8)
    best = grey(torch.full((1, 1, 8, 8), 0.299)).topk(2).values
    assert torch.allclose(Labeller("grey", None, torch.device("cpu"))(red)[1], -best.diff()[0], atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--keep", "0"], "keep"),
        (["--timesteps", "60,200"], "must fall"),
        (["--timesteps=60,-1"], "must fall"),
        (["--timesteps", "1000,60"], "end at 999"),
        (["--labeller", "resnet18"], "--data"),
        (["--diffusion", "model"], "diffusion model"),
    ],
)
def test_bad_input_is_one_message(capsys, arguments, message):
    assert main([*COMMAND, "set.npz", *arguments]) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize("schedule", ["linear", "squaredcos_cap_v2"])
def test_a_slightly_wrong_model_samples_its_distribution(schedule):
    """For Gaussian pixels the true noise has a closed form. No network is more exact than this one."""
    from diffusers import DDPMPipeline, DDPMScheduler

    scheduler, spread = DDPMScheduler(beta_schedule=schedule), 0.25
    DDPMPipeline(DDPMPipeline.from_pretrained("ddpm").unet, scheduler).save_pretrained("gaussian")

    def predict(_, arguments, output):
        x, signal = arguments[0], scheduler.alphas_cumprod[int(arguments[1])]
        true = x * (1 - signal).sqrt() / (signal * spread**2 + 1 - signal)
        return type(output)(sample=true + 0.002 * torch.randn_like(x))

    sampler = Sampler("gaussian", 30, torch.device("cpu"))
    sampler.unet.register_forward_hook(predict)
    assert (sampler(8, 0) / 127.5).std().item() == pytest.approx(spread, rel=0.25)


def test_the_main_process_waits_for_the_others_files_and_in_no_barrier(monkeypatch):
    from timm_lipshift.teaching import generation as generate

    def play(rank):
        world = SimpleNamespace(device=torch.device("cpu"), rank=rank, size=2, is_main=rank == 0)
        world.decided = lambda decide: decide()
        monkeypatch.setattr(generate, "World", lambda: world)
        return main([*COMMAND, "shared.npz"])

    assert main([*COMMAND, "alone.npz"]) == 0
    waits = []
    monkeypatch.setattr(generate, "time", SimpleNamespace(sleep=lambda _: waits.append(play(1))))
    assert play(0) == 0 and waits == [0]
    assert np.array_equal(np.load("shared.npz")["image"], np.load("alone.npz")["image"])
