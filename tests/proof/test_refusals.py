"""A model that may compute anything but what was proven gets no bound and no certificate."""

import math

import pytest
import timm
import torch
from reference import small_model
from torch import nn
from torch.nn.utils import parametrizations, prune

from timm_lipshift import CertificationError, LipShiFT
from timm_lipshift.layers import CenterNorm, LipschitzSequential, MaxMin, NormalizedHead, PixelNorm, provable


def assert_refused(model, message):
    for call in (
        lambda: model.certify(torch.rand(1, 3, 8, 8)),
        model.lipschitz_constant,
        model.margin_lipschitz,
    ):
        with pytest.raises(CertificationError, match=message):
            call()


@pytest.fixture
def proven():
    """Refusals must not depend on the cache being empty."""
    model = small_model("lipshift")
    model.certify(torch.rand(1, 3, 8, 8))
    return model


class Louder(MaxMin):
    def forward(self, x):
        return 10 * super().forward(x)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_any_non_finite_weight(model, value):
    for tensor in model.state_dict().values():
        kept = tensor.clone()
        tensor.view(-1)[0] = value
        assert_refused(model, "NaN or infinite")
        tensor.copy_(kept)
    assert model.lipschitz_constant() < math.inf


@pytest.mark.parametrize(
    ("path", "layer"),
    [
        ("stages.0.1.norm", nn.BatchNorm2d(12)),
        ("stages.0.1.act", nn.GELU()),
        ("stages.0.1.act", Louder()),
        ("stages.0.1.act", CenterNorm(12)),
        ("stages.0.1.drop_path", PixelNorm(0.1)),
        ("stages.0.1.shift", PixelNorm(0.1)),
        ("stages.1.0.conv", nn.Conv2d(12, 24, 2, 2)),
        ("stem.drop", nn.AlphaDropout()),
        ("head.fc", nn.Linear(24, 4)),
        ("head.pool", PixelNorm()),
        ("head", nn.Sequential(NormalizedHead(24, 4))),
    ],
)
def test_a_swapped_layer_is_named(proven, path, layer):
    proven.set_submodule(path, layer)
    assert_refused(proven, type(layer).__name__)


@pytest.mark.parametrize("path", ["", "stages", "stages.0.1.conv", "stem.drop", "head.fc"])
@pytest.mark.parametrize("kind", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_hook_until_it_is_removed(proven, path, kind):
    with getattr(proven.get_submodule(path), kind)(lambda *_: None):
        assert_refused(proven, f"'{path or 'model'}'.*hook")
    assert proven.lipschitz_constant() > 0


def test_a_global_hook(proven):
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert_refused(proven, "global forward hook")


@pytest.mark.parametrize(
    ("path", "method"), [("", "forward"), ("", "forward_features"), ("head.fc", "unit_rows")]
)
def test_a_method_replaced_on_an_instance(proven, path, method):
    setattr(proven.get_submodule(path), method, lambda *_: 0)
    assert_refused(proven, f"'{method}' was wrapped or replaced")


@pytest.mark.parametrize(
    ("cls", "method"), [(MaxMin, "forward"), (CenterNorm, "linear_part"), (LipShiFT, "forward_head")]
)
def test_a_method_replaced_on_a_class(proven, monkeypatch, cls, method):
    monkeypatch.setattr(cls, method, lambda *_: 0)
    assert_refused(proven, f"'{method}' was .*replaced")


def test_a_subclass_with_its_own_forward():
    class Mine(LipShiFT):
        def forward(self, x):
            return super().forward(10 * x)

    assert_refused(Mine(embed_dim=12, depths=(1,)), "Mine")


def overriding(cls, method):
    def louder(self, *args, **kwargs):
        return getattr(cls, method)(self, *args, **kwargs) * 10

    return provable(type("Mine", (cls,), {method: louder}))


@pytest.mark.parametrize("method", ["forward", "forward_features", "forward_head", "__call__", "trunk_steps"])
def test_a_provable_subclass_of_a_model_that_runs_otherwise(method):
    assert_refused(overriding(LipShiFT, method)(embed_dim=12, depths=(1,)), f"Mine.*overrides '{method}'")


@pytest.mark.parametrize(
    ("path", "cls", "method", "arguments"),
    [
        ("stages.1", LipschitzSequential, "forward", ()),
        ("stem", LipschitzSequential, "__iter__", ()),
        ("head", NormalizedHead, "forward", (24, 4)),
        ("stem.drop", nn.Dropout, "forward", ()),
        ("stem.pixels", PixelNorm, "forward", ()),
        ("stem.pixels", PixelNorm, "__call__", ()),
        ("stem.pixels", CenterNorm, "linear_part", (3,)),
    ],
)
def test_a_provable_subclass_of_a_part_that_runs_otherwise(proven, path, cls, method, arguments):
    proven.set_submodule(path, overriding(cls, method)(*arguments))
    assert_refused(proven, f"'{path}' .Mine")


def test_a_provable_subclass_that_only_adds_is_certified():
    mine = provable(type("Mine", (LipShiFT,), {"describe": lambda _: "mine"}))
    assert mine(embed_dim=12, depths=(1,), img_size=8).certify(torch.rand(3, 8, 8)).radius > 0


@pytest.mark.parametrize(
    "alter", [parametrizations.weight_norm, lambda m: prune.l1_unstructured(m, "weight", 0.5)]
)
def test_weights_that_are_computed_on_the_fly(proven, alter):
    alter(proven.stages[0][1].conv)
    assert_refused(proven, "stages.0.1.conv")


def test_a_weight_of_another_shape(proven):
    proven.stages[0][1].scale.data = torch.ones(1)
    assert_refused(proven, "shape")


def test_a_bound_that_overflows():
    model = small_model("lipshift", depths=(5,))
    for weight in model.parameters():
        weight.data *= 1e30
    assert_refused(model, "overflows")


def test_the_meta_device():
    assert_refused(timm.create_model("lipshift_t", device="meta"), "meta device")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_has_a_bound_but_no_certificate(model, dtype):
    bound = model.to(dtype).lipschitz_constant()
    with pytest.raises(CertificationError, match=r"model.float\(\)"):
        model.certify(torch.rand(1, 3, 8, 8))
    assert model.float().lipschitz_constant() == bound


def test_a_model_without_a_classifier_has_a_bound_but_no_certificate(model):
    model.reset_classifier(0)
    assert model.lipschitz_constant() > 0
    with pytest.raises(CertificationError, match="no classifier"):
        model.certify(torch.rand(1, 3, 8, 8))


def test_a_classifier_without_pooling_labels_positions_and_gets_no_certificate(model):
    model.reset_classifier(3, "")
    assert model(torch.rand(1, 3, 8, 8)).shape == (1, 3, 2, 2)
    with pytest.raises(CertificationError, match="global_pool='avg'"):
        model.certify(torch.rand(1, 3, 8, 8))


def test_a_layer_that_hides_the_registered_one(proven):
    vars(proven.stages[0][1])["norm"] = CenterNorm(12)
    assert_refused(proven, "'norm' was wrapped or replaced")
