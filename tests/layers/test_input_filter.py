"""The input filter: its bound, its fit, and its life in a model."""

import numpy as np
import pytest
import timm
import torch
from reference import dense, norm
from scipy.fft import dctn, idctn

from lipshift_cli import main
from timm_lipshift import CertificationError, InputError
from timm_lipshift.data import load_splits
from timm_lipshift.hub import export_model
from timm_lipshift.layers import InputFilter
from timm_lipshift.models import open_model, shape_of
from timm_lipshift.shortcuts.prepared import prepared
from timm_lipshift.training import load_config

SMALL = {
    "lipshiftv2_pico": {"widths": (8, 8), "depths": (1, 0), "patch_size": 2},
    "lipshift_t": {"embed_dim": 12, "depths": (1, 1)},
}


def smooth_images(count, channels=3, side=32):
    coarse = torch.rand(count, channels, 3, 3)
    return torch.nn.functional.interpolate(coarse, size=side, mode="bilinear")


@pytest.mark.parametrize("size", [(3, 5, 4), (1, 1, 1), (2, 18, 3), (1, 17, 19)])
@pytest.mark.parametrize("ends", [(0, 1), (-0.5, 0.1), (0, 2.5), (-3, 3)])
def test_the_bound_against_the_dense_matrix(size, ends):
    layer = InputFilter(size[0]).double()
    layer.damping.uniform_(*ends)
    truth, bound = norm(dense(layer, size)), layer.lipschitz_constant(size)
    assert truth <= bound <= max(1, (1 - layer.damping).abs().max()) * (1 + 1e-4)
    if ends == (0, 1):
        assert bound < 1 + 1e-14


@pytest.mark.parametrize("size", [(3, 32, 32), (1, 7, 40)])
def test_it_scales_the_cosine_transform_within_its_allowance(size):
    layer, x = InputFilter(size[0]), smooth_images(4, size[0], size[1:])
    layer.damping.uniform_()
    gains = np.ones(size)
    gains[:, :16, :16] = 1 - layer.damping[:, : size[1], : size[2]].double().numpy()
    how = {"axes": (1, 2, 3), "norm": "ortho"}
    found, rounding = layer(x), layer.prove(size).rounding
    np.testing.assert_allclose(found, idctn(dctn(x.double().numpy(), **how) * gains, **how), atol=1e-5)
    assert torch.equal(prepared(layer, size, x.device)(x), found)
    errors = (found - layer.double()(x.double())).flatten(1).norm(dim=1)
    assert (errors > 0).all() and (errors < rounding.slope * x.flatten(1).norm(dim=1)).all()


def test_fitting_damps_only_what_is_louder_than_the_limit():
    layer, x = InputFilter(3), smooth_images(200)
    assert torch.equal(layer(x), x)
    layer.fit(x, 0.7)
    before, after = (dctn(each.numpy(), axes=(1, 2, 3), norm="ortho").std(0) for each in (x, layer(x)))
    np.testing.assert_allclose(after, before.clip(max=0.7), atol=1e-4)
    assert before.max() > 2
    from_floats = layer.damping.clone()
    layer.fit((255 * x).round().byte(), 0.7)
    torch.testing.assert_close(layer.damping, from_floats, atol=1e-2, rtol=0)


@pytest.mark.parametrize(
    ("images", "limit", "message"),
    [
        (torch.zeros(2, 8, 8, 3), 1, "channels first"),
        (torch.zeros(0, 3, 8, 8), 1, "batch of images"),
        (torch.zeros(2, 3, 8, 8), 0, "positive number"),
        (torch.full((2, 3, 8, 8), torch.nan), 1, "NaN"),
    ],
)
def test_fitting_refuses(images, limit, message):
    with pytest.raises(InputError, match=message):
        InputFilter(3).fit(images, limit)


@pytest.mark.parametrize("damping", [torch.ones(1, 16, 16), torch.full((3, 16, 16), torch.nan)])
def test_broken_damping_is_refused(damping):
    layer = InputFilter(3)
    layer.damping = damping
    with pytest.raises(CertificationError):
        layer.lipschitz_constant((3, 8, 8))


@pytest.mark.parametrize("name", SMALL)
def test_it_is_stored_with_the_weights_and_carries_over_to_grey(name, tmp_path):
    model, x = timm.create_model(name, **SMALL[name]).eval(), smooth_images(50)
    unfiltered = model(x)
    model.stem.filter.fit(x)
    assert not torch.allclose(model(x), unfiltered, atol=1e-3)
    export_model(model, tmp_path)
    assert torch.equal(open_model(tmp_path)(x), model(x))
    grey = x[:, :1]
    torch.testing.assert_close(open_model(tmp_path, in_chans=1)(grey), model(grey.expand(-1, 3, -1, -1)))
    torch.testing.assert_close(torch.jit.script(model)(x), model(x))


@pytest.mark.parametrize("name", SMALL)
def test_weights_without_a_filter_keep_their_function(name, tmp_path):
    plain, x = timm.create_model(name, **SMALL[name], input_filter=False).eval(), smooth_images(50)
    export_model(plain, tmp_path)
    loaded = open_model(tmp_path)
    assert loaded.state_dict().keys() == plain.state_dict().keys() and "input_filter" not in shape_of(loaded)

    model = timm.create_model(name, **SMALL[name]).eval()
    model.stem.filter.fit(x)
    model.load_state_dict(plain.head.state_dict(prefix="head."), strict=False)
    assert model.stem.filter.damping.any()
    model.load_state_dict(plain.state_dict())
    assert torch.equal(model(x), plain(x))


def test_a_run_fits_it_on_the_training_images_and_fine_tuning_keeps_it(tmp_path):
    for name, contrast in (("first", 255), ("second", 100)):
        images = (smooth_images(60) * contrast).byte().permute(0, 2, 3, 1)
        np.savez(tmp_path / f"{name}.npz", image=images.numpy(), label=np.arange(60) % 2)

    def damping(output, data, *more):
        words = ["--data", str(tmp_path / f"{data}.npz"), "--output", str(tmp_path / output), *more]
        assert main(["train", *words, "max_steps=1", "data.flip=false", "data.crop_padding=0"]) == 0
        return open_model(tmp_path / output).stem.filter.damping

    def fitted(output, data, limit=None):
        fraction = load_config(tmp_path / output / "config.yaml").data.validation_fraction
        layer = InputFilter(3)
        layer.fit(load_splits(tmp_path / f"{data}.npz", validation_fraction=fraction).train.images, limit)
        return layer.damping

    first, start = damping("a", "first"), ("--model", str(tmp_path / "a"))
    assert first.any() and torch.equal(first, fitted("a", "first"))
    assert torch.equal(damping("b", "second", *start), first)
    assert torch.equal(damping("c", "second", *start, "model.filter_limit=0.5"), fitted("c", "second", 0.5))


def test_the_papers_recipes_have_none():
    for name in ("paper_cifar10", "paper_tiny_imagenet", "lipshift_t", "lipshift_cpu"):
        assert not load_config(name).model.input_filter
    assert load_config("lipshift_compact").model.input_filter
