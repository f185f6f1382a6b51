"""Runs that start from trained weights."""

import shutil
import signal
from functools import partial

import numpy as np
import pytest
import timm
import torch
from tiny_runs import assert_same_bits, before_step, results

from lipshift_cli import main
from timm_lipshift.audit import evaluate
from timm_lipshift.data import load_splits
from timm_lipshift.hub import export_model
from timm_lipshift.models import class_names, open_model, weights_digest
from timm_lipshift.training import load_config
from timm_lipshift.training.loop import Trainer
from timm_lipshift.training.run import prepare

DIGITS = tuple("0123456789")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """An export of the second family, rounded as shipped weights are."""
    output = tmp_path_factory.mktemp("trained")
    assert main(["train", "--config", "demo", "--output", str(output), "epochs=4", "prove_every=0"]) == 0
    export_model(open_model(output).half().float(), output / "rounded", DIGITS)
    return output / "rounded"


@pytest.fixture(scope="module")
def parity(tmp_path_factory):
    """Even against odd digits, in colour and at twice the size."""
    digits, path = load_splits("digits").train, tmp_path_factory.mktemp("parity") / "parity.npz"
    images = digits.images[:400].repeat_interleave(2, 2).repeat_interleave(2, 3).expand(-1, 3, -1, -1)
    np.savez(path, image=images.numpy(), label=digits.labels[:400].numpy() % 2)
    return path


def tune(model, data, output, *more):
    return main(["train", "--model", str(model), "--data", str(data), "--output", str(output), *more])


def start(model, data, output, *overrides):
    config = load_config("lipshiftv2_pico", [f"model.name={model}", f"data.source={data}", *overrides])
    keep = {"data.flip", "data.crop_padding", *(word.partition("=")[0] for word in overrides)}
    return prepare(config, output, keep=keep)


@pytest.mark.parametrize("order", [DIGITS, DIGITS[3:] + DIGITS[:3]])
def test_the_head_is_kept_and_matched_by_name(trained, tmp_path, order):
    model, x = open_model(trained), torch.rand(5, 1, 8, 8)
    export_model(model, tmp_path / "model", order)
    trainer = start(tmp_path, "digits", tmp_path / "out")
    expected = model(x)[:, [order.index(name) for name in DIGITS]]
    torch.testing.assert_close(trainer.model.eval()(x), expected)
    assert trainer.config.optimizer.name == "orthogonal"


@pytest.mark.filterwarnings("error:This model's head")
def test_other_classes_get_a_new_head_and_the_models_own_input(trained, parity, tmp_path, capsys):
    assert tune(trained, parity, tmp_path, "--epochs", "4") == 0
    assert "a new head" in capsys.readouterr().err
    model, figures = open_model(tmp_path), results(tmp_path)
    assert (model.in_chans, model.img_size, class_names(model)) == (1, (8, 8), ("0", "1"))
    assert figures["vra"] > 0.8 and figures["lipschitz"] < 1.5
    assert figures["fine_tuned_from"]["weights_sha256"] == weights_digest(open_model(trained))


def test_a_new_head_classifies_before_the_first_step(trained, parity, tmp_path):
    trainer = start(trained, parity, tmp_path, "data.img_size=[8,7]")
    assert trainer.model.img_size == (8, 7)
    assert evaluate(trainer.model, trainer.plan.splits.test)["clean"] > 0.75


def test_resuming_needs_no_starting_model(trained, parity, tmp_path, monkeypatch):
    source = shutil.copytree(trained, tmp_path / "source")
    assert tune(source, parity, tmp_path / "whole", "max_steps=5") == 0
    with monkeypatch.context() as patch:  # without a save, so that only the checkpoint of step 0 exists
        patch.setattr(Trainer, "step", before_step(1, partial(signal.default_int_handler, 2, None)))
        assert tune(source, parity, tmp_path / "cut", "max_steps=5") == 130
    shutil.rmtree(source)
    assert tune(source, parity, tmp_path / "cut", "max_steps=5", "--resume") == 0
    assert_same_bits(tmp_path / "cut", tmp_path / "whole")
    assert len({(tmp_path / name / "model/config.json").read_text() for name in ("cut", "whole")}) == 1


def test_weights_that_are_not_orthogonal_take_adamw_and_inactive_blocks_wake(parity, tmp_path, capsys):
    shape = {"embed_dim": 12, "depths": (2, 1), "branch_scale": 100, "conv_scale": 0.005}
    model = timm.create_model("lipshift_t", **shape, in_chans=1, img_size=8)
    model.stages[0][2].scale.data.zero_()
    model.stages[1][0].conv.weight.data[::2] = 0
    export_model(model, tmp_path / "model", DIGITS)
    assert tune(tmp_path, parity, tmp_path / "out", "max_steps=10") == 0
    assert load_config(tmp_path / "out/config.yaml").optimizer.name == "adamw"
    tuned = open_model(tmp_path / "out")
    assert tuned.stages[0][2].scale.all()
    assert tuned.layer_bounds()[-2].lipschitz == pytest.approx(model.layer_bounds()[-2].lipschitz, rel=0.05)

    assert tune(tmp_path, parity, tmp_path / "refused", "--config", "lipshiftv2_pico") == 2
    assert "not orthogonal" in capsys.readouterr().err


def test_a_shipped_tag_is_fine_tuned_and_its_bare_name_is_not(parity, tmp_path):
    shipped = timm.create_model("lipshiftv2_nano.cifar10", pretrained=True).stages[0][0].conv.weight
    tuned = start("lipshiftv2_nano.cifar10", parity, tmp_path)
    assert torch.equal(tuned.model.stages[0][0].conv.weight, shipped)
    assert tuned.config.optimizer.name == "orthogonal" and tuned.plan.splits.train.images.shape[1:] == (
        3,
        32,
        32,
    )
    assert start("lipshiftv2_nano", parity, tmp_path).progress.origin is None


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["model.activation=maxmin"], "was trained with 'abs'"),
        (["model.embed_dim=12"], "does not apply"),
        (["--model", "lipshiftv2_pico.untrained"], "No pretrained weights"),
        (["--model", "runs/missing"], "is not a model"),
    ],
)
def test_refusals(trained, tmp_path, capsys, more, message):
    assert tune(trained, "digits", tmp_path / "out", *more) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()
