"""The second family's activations and poolings."""

from functools import partial

import pytest
import timm
import torch
from reference import in_float64, jacobian, norm, small_model
from torch import nn

from timm_lipshift import CertificationError, InputError
from timm_lipshift.hub import export_model
from timm_lipshift.layers import Activation, LayerBound, LipschitzLayer, MaxMin, MaxPool, provable
from timm_lipshift.layers.activation import ORDINARY
from timm_lipshift.models import open_model, shape_of


@pytest.mark.parametrize("name", ORDINARY)
def test_an_activation_is_timms_and_is_bounded_by_its_steepest_slope(name):
    layer, x = Activation(name), torch.linspace(-12, 12, 48_001)[None]
    bound, wide = layer.prove((x.shape[1],)), layer(x.double())
    torch.testing.assert_close(layer(x), timm.layers.get_act_layer(name)()(x))
    steepest = (wide.diff() / x.double().diff()).abs().max()
    assert steepest * (1 - 1e-9) <= bound.lipschitz <= steepest * 1.001
    single = layer.prove((1,)).rounding
    assert ((layer(x) - wide).abs() <= single.slope * x.abs() + single.floor).all()


@pytest.mark.parametrize(
    ("act_layer", "name"),
    [
        ("relu", "relu"),
        ("swish", "silu"),
        (nn.ReLU6, "relu6"),
        (nn.GELU, "gelu"),
        (partial(nn.GELU, approximate="tanh"), "gelu_tanh"),
        (partial(nn.LeakyReLU, inplace=True), "leaky_relu"),
        (MaxMin, "maxmin"),
    ],
)
def test_act_layer_is_proven_and_exported(act_layer, name, tmp_path):
    model, x = small_model("lipshiftv2", act_layer=act_layer), torch.rand(4, 3, 8, 8)
    rows = jacobian(model, x[0])
    assert ((rows[:, None] - rows).norm(dim=2) <= model.margin_lipschitz()).all()
    assert torch.equal(model.certify(x).label, model(x).argmax(1)) and shape_of(model)["activation"] == name
    export_model(model, tmp_path)
    assert torch.equal(open_model(tmp_path)(x), model(x)) and shape_of(open_model(tmp_path)) == shape_of(
        model
    )
    assert shape_of(open_model(tmp_path, act_layer=nn.Tanh))["activation"] == "tanh"


@pytest.mark.parametrize(
    "act_layer", ["step", nn.PReLU, nn.Softmax2d, partial(nn.LeakyReLU, 0.2), nn.ReLU(), 3]
)
def test_an_activation_without_a_bound_is_refused(act_layer):
    with pytest.raises(InputError, match="act_layer must be one of abs, maxmin, relu"):
        small_model("lipshiftv2", act_layer=act_layer)


@provable
class Sine(LipschitzLayer):
    def forward(self, x):
        return x.sin()

    def prove(self, size):
        return LayerBound(1.0, "slope", size)


def test_a_users_activation_is_trusted_and_named(tmp_path):
    model = small_model("lipshiftv2", act_layer=Sine)
    assert model.certify(torch.rand(3, 8, 8)).radius > 0
    assert model.trusted_rules == (f"{__name__}.Sine",) and small_model("lipshiftv2").trusted_rules == ()
    with pytest.raises(InputError, match="can be exported"):
        export_model(model, tmp_path)


def test_the_maximum_has_the_bound_one_and_is_part_of_the_shape(tmp_path):
    assert norm(jacobian(MaxPool(), torch.randn(3, 2, 2))) == MaxPool().lipschitz_constant((3, 2, 2)) == 1
    model, x = small_model("lipshiftv2"), torch.rand(4, 3, 8, 8)
    averaging = shape_of(model)
    model.reset_classifier(4, "max")
    assert "global_pool" not in averaging and shape_of(model) == averaging | {"global_pool": "max"}
    torch.testing.assert_close(model.proven_pass(x).logits, in_float64(model)(x.double()))
    export_model(model, tmp_path)
    assert torch.equal(open_model(tmp_path)(x), model(x)) and shape_of(open_model(tmp_path)) == shape_of(
        model
    )


def test_a_maximum_after_a_center_norm_does_not_fuse_and_is_refused():
    model = small_model("lipshift")
    model.head.pool = MaxPool()
    with pytest.raises(CertificationError, match="CenterNorm as 'norm'"):
        model.lipschitz_constant()
