"""The compact form of the paper's family: placing it, reading it back, and runs that use it."""

import signal
from functools import partial

import numpy as np
import pytest
import timm
import torch
from compact_models import place, trained_looking
from tiny_runs import CALM, assert_same_bits, before_step, in_processes, results, weights

from lipshift_cli import main
from timm_lipshift import InputError
from timm_lipshift.audit import minimum_norm_l2
from timm_lipshift.data import load_splits
from timm_lipshift.hub import export_model
from timm_lipshift.layers import PatchConv
from timm_lipshift.layers.blocks import Block
from timm_lipshift.models import LipShiFT, open_model
from timm_lipshift.models.placement import (
    compact_from,
    compact_inside,
    room_in,
    wake_spare_channels,
)
from timm_lipshift.training import load_config
from timm_lipshift.training.loop import Trainer

SMALL = "model.form=compact model.embed_dim=48 model.depths=[3,2] model.compact_depths=[2,2]"
NO_TRIALS = ["data.flip=false", "data.crop_padding=0"]


@pytest.fixture(
    params=[
        ((16, 32), (2, 6), {"img_size": 8}, {"embed_dim": 24, "depths": (3, 7), "skip_gains": False}),
        ((16, 32), (2, 8), {"img_size": 8, "input_filter": True}, {"embed_dim": 24, "depths": (3, 9)}),
        ((2, 34, 18), (1, 2, 2), {"img_size": (9, 6), "in_chans": 1}, {"embed_dim": 32, "depths": (1, 2, 3)}),
        (
            (10, 14),
            (2, 1),
            {"img_size": 4, "in_chans": 5},
            {"embed_dim": 12, "depths": (2, 2), "shift_divisions": 99},
        ),
    ]
)
def pair(request):
    widths, depths, images, shape = request.param
    compact = trained_looking(widths, depths, **images)
    return compact, place(compact, **shape), torch.rand(6, compact.in_chans, *compact.img_size)


def test_a_placed_network_has_the_same_logits_and_radii(pair):
    compact, model, x = pair
    gain = 1 if model.stages[0][1].skip_gain is None else 8
    torch.testing.assert_close(model(x) / gain, compact(x), atol=2e-3, rtol=0)
    assert model.lipschitz_constant() / gain < 1.01 * compact.lipschitz_constant()
    assert (model.certify(x).radius > 0.99 * compact.certify(x).radius - 0.01).all()
    assert sum(bool(block.scale.any()) for stage in model.stages for block in list(stage)[1:]) == sum(
        compact.depths
    )


def test_it_is_read_back_orthogonal_and_with_the_same_logits(pair):
    compact, model, x = pair
    for found in (compact_inside(model), compact_from(compact.state_dict())):
        assert (found.widths, found.depths) == (compact.widths, compact.depths)
        torch.testing.assert_close(found.eval()(x), compact(x), atol=1e-5, rtol=0)
        for layer in (layer for layer in found.modules() if isinstance(layer, PatchConv)):
            assert (torch.linalg.svdvals(layer.weight.flatten(1)) - 1).abs().max() < 1e-5


@pytest.mark.parametrize("key", ["stages.0.3.conv.weight", "stages.1.1.scale", "stages.1.0.norm.weight"])
def test_weights_that_went_on_learning_have_no_compact_form(key):
    model = place(trained_looking((16, 32), (2, 2), img_size=8), embed_dim=24, depths=(3, 3))
    weight = model.get_parameter(key).data
    weight += 0.1 * (weight.abs().max() or 1)
    assert compact_inside(model) is None


def test_waking_spare_channels_changes_nothing_but_their_gradients(pair):
    _, model, x = pair
    logits, bound = model(x), model.lipschitz_constant()
    wake_spare_channels(model)
    torch.testing.assert_close(model(x), logits, atol=1e-5, rtol=0)
    assert model.lipschitz_constant() == pytest.approx(bound, rel=0.01)
    assert all(stage[-1].scale.all() and stage[-1].norm.weight.all() for stage in model.stages)


def test_every_variant_has_room_for_the_default_and_a_misfit_is_named():
    for name in timm.list_models("lipshift_*"):
        widths, depths = room_in(timm.create_model(name, device="meta"))
        assert all(map(int.__ge__, [*widths, *depths], [64, 128, 256, 512, 2, 2, 6, 2]))
    with pytest.raises(InputError, match=r"room for widths \[16, 32\] and depths \[3, 1\]"):
        place(trained_looking((16, 32), (2, 2)), embed_dim=24, depths=(3, 1))


def train(output, *more):
    words = ["train", "--model", "lipshift_t", "--data", "digits", "--output", str(output)]
    return [*words, *SMALL.split(), *NO_TRIALS, *more]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    output = tmp_path_factory.mktemp("compact")
    assert main(train(output, "epochs=10", "batch_size=64")) == 0
    return output


def test_a_run_exports_the_real_architecture(run):
    model = open_model(run)
    assert type(model) is LipShiFT and model.pretrained_cfg["architecture"] == "lipshift_t"
    assert [bool(block.scale.any()) for block in list(model.stages[0])[1:]] == [False, True, True]
    assert results(run)["vra"] > 0.8
    x, model = torch.rand(16, 1, 8, 8), open_model(run, drop_rate=0, drop_path_rate=0.9)
    torch.testing.assert_close(model.train()(x), model.eval()(x))


@pytest.fixture(scope="module")
def digits():
    test = load_splits("digits").test
    return test.images / 255, test.labels


@torch.no_grad()
def test_placed_weights_have_ordinary_features_and_run_in_half_precision(run, digits):
    model, x = open_model(run), digits[0][:64]
    features = timm.create_model(f"local-dir:{run / 'model'}", pretrained=True, features_only=True).eval()
    for wide, half in zip(features(x), features.half()(x.half()), strict=True):
        assert 0.1 < wide.square().mean().sqrt() < 10
        assert (half - wide).norm() < 0.01 * wide.norm()
    labels = model(x).argmax(1)
    with torch.autocast("cpu", torch.float16):
        assert torch.equal(model(x).argmax(1), labels)
    assert torch.equal(model.half()(x.half()).argmax(1), labels)


def test_plain_adamw_fine_tunes_placed_weights_and_keeps_their_radii(run, digits):
    # As timm's own script loads a checkpoint, into a model with the paper's DropPath.
    shape = {"embed_dim": 48, "depths": (3, 2), "in_chans": 1, "img_size": 8, "drop_rate": 0}
    model = timm.create_model("lipshift_t", **shape, checkpoint_path=run / "model" / "model.safetensors")
    (x, y), optimizer = digits, torch.optim.AdamW(model.parameters(), 1e-4)
    before, losses = model.certify(x[:32]).radius, []
    for _ in range(8):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x[:128]), y[:128])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses == sorted(losses, reverse=True)
    after, exact = (model.certify(x[:32], exact=exact).radius for exact in (False, True))
    assert after.mean() > 0.97 * before.mean() and (exact - after).max() < 2e-3


@pytest.mark.parametrize(("gain", "scale"), [(2**-12, 1), (0.3, 0), (-1.7, 0.5), (1, 0)])
def test_a_skip_gain_is_inside_the_bound(gain, scale):
    block = Block(12, scale, 0.2, 0, skip_gain=True).double().eval()
    block.skip_gain.fill_(gain)
    plain, x = Block(12, scale, 0.2, 0).double().eval(), torch.randn(1, 12, 3, 3).double()
    plain.load_state_dict(block.state_dict(), strict=False)
    torch.testing.assert_close(block(x), plain(x) + (gain - 1) * block.shift(x))
    bound = block.lipschitz_constant((12, 3, 3))
    assert bound == pytest.approx(plain.lipschitz_constant((12, 3, 3)) - 1 + abs(gain))
    jacobian = torch.autograd.functional.jacobian(block, x).view(108, 108)
    assert torch.linalg.matrix_norm(jacobian, 2) <= bound


def test_without_skip_gains_float16_is_refused_before_any_weight_is_lost(tmp_path):
    compact, run = trained_looking((16, 32), (2, 2), img_size=8, in_chans=1), tmp_path / "model"
    export_model(place(compact, embed_dim=24, depths=(3, 2), skip_gains=False), run)
    model, x = open_model(run), torch.rand(4, 1, 8, 8)
    logits = model(x)
    for attempt in (
        model.half,
        partial(model.to, torch.float16),
        partial(open_model, run, dtype=torch.float16),
    ):
        with pytest.raises(InputError, match="float16 cannot hold"):
            attempt()
    for gradients in (True, False):
        with pytest.raises(InputError, match="float16 cannot hold"), torch.autocast("cpu", torch.float16):
            model.requires_grad_(gradients)(x)
    torch.testing.assert_close(model(x), logits)
    torch.testing.assert_close(model.bfloat16()(x.bfloat16()).float(), logits, atol=0.03, rtol=0)


def test_attacks_reach_a_placed_model_and_stay_outside_its_radii(run):
    model, x = open_model(run), load_splits("digits").test.images[:16] / 255
    label, radius, _ = model.certify(x)
    nearest = minimum_norm_l2(model, x, label)
    distance = (nearest - x).flatten(1).norm(dim=1)
    assert (model(nearest).argmax(1) != label).sum() >= 14
    assert ((distance >= radius) | (distance == 0)).all() and (radius / distance).median() > 0.6


def test_it_resumes_to_the_same_bits_with_generated_images(tmp_path, monkeypatch):
    np.savez(tmp_path / "more.npz", image=np.zeros((50, 8, 8, 1), np.uint8), label=np.arange(50) % 10)
    more = ["max_steps=4", "--generated", str(tmp_path / "more.npz")]
    assert main(train(tmp_path / "whole", *more)) == 0
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", before_step(1, partial(signal.raise_signal, signal.SIGINT)))
        assert main(train(tmp_path / "cut", *more)) == 130
    assert main(["train", "--output", str(tmp_path / "cut"), "--resume"]) == 0
    assert_same_bits(tmp_path / "cut", tmp_path / "whole")


def test_two_processes_train_as_one(tmp_path):
    more = ["max_steps=3", "runtime.precision=fp32", CALM]
    assert main(train(tmp_path / "one", *more)) == 0
    assert in_processes([train(tmp_path / "two", *more)] * 2, tmp_path)[0] == [0, 0]
    assert weights(tmp_path / "one").keys() == weights(tmp_path / "two").keys()
    x = torch.rand(8, 1, 8, 8)
    torch.testing.assert_close(
        *(open_model(tmp_path / name)(x) for name in ("one", "two")), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("form", ["compact", "dense"])
def test_fine_tuning_keeps_the_scales(run, tmp_path, form):
    more = ["--epochs", "1", *NO_TRIALS, *["model.form=dense"] * (form == "dense")]
    assert main(["train", "--model", str(run), "--data", "digits", "--output", str(tmp_path), *more]) == 0
    assert load_config(tmp_path / "config.yaml").model.form == form
    assert results(tmp_path)["vra"] > results(run)["vra"] - 0.02
    assert results(tmp_path)["lipschitz"] == pytest.approx(results(run)["lipschitz"], rel=0.05)
    before, after = (open_model(output).stages[0][1] for output in (run, tmp_path))
    learnt = [not torch.equal(*both) for both in zip(before.parameters(), after.parameters(), strict=True)]
    assert learnt == [form == "dense"] * 6


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["model.compact_widths=[64,64]"], "room for widths [32, 64]"),
        (["model.compact_widths=[15,32]"], "even width"),
        (["model.depths=[0,2]"], "a block in every stage"),
        (["model.drop_rate=0.1"], "does not apply to the compact form"),
        (["model.form=dense"], "need model.form=compact"),
        (
            ["--model", "lipshiftv2_pico", "model.embed_dim=null", "model.depths=null"],
            "Only the paper's family",
        ),
    ],
)
def test_refusals(tmp_path, capsys, more, message):
    assert main(train(tmp_path / "out", *more)) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()
