"""ONNX files compute in float64, whatever their layers do."""

import onnx_ir
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from crafted import crafted
from reference import small_model
from test_hub_onnx import run
from torch import nn

from timm_lipshift.bounds import Rounding, WorstCase
from timm_lipshift.hub import export_onnx
from timm_lipshift.hub.onnx_float64 import exported
from timm_lipshift.hub.onnx_graph import SLACK
from timm_lipshift.layers import LayerBound, LipschitzLayer, provable

OPERATIONS = {
    "convolution": lambda x, w: F.conv2d(x, w[:, :2], w[:, 0, 0, 0], (2, 1), (1, 2), (1, 2), 2),
    "transposed": lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1, 2),
    "rows": lambda x, w: F.conv1d(x.flatten(2), w[:, :, 0], padding=1),
    "average": lambda x, w: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    "average inside": lambda x, w: F.avg_pool2d(x, (2, 3), padding=1, count_include_pad=False),
    "adaptive": lambda x, w: F.adaptive_avg_pool2d(x, 3),
    "maximum": lambda x, w: F.max_pool2d(x, 2),
    "gelu": lambda x, w: F.gelu(3 * x),
    "curves": lambda x, w: F.elu(x, 0.3) + F.selu(x) + F.softplus(x) + F.mish(x) + F.silu(x) + x.tanh(),
    "corners": lambda x, w: (
        F.leaky_relu(x, 0.1) + F.prelu(x, w[:, 0, 0, 0]) + F.hardswish(x) + F.hardsigmoid(x)
    ),
    "numbers": lambda x, w: (x - 0.1).clamp(-0.7, 0.3).add(x, alpha=0.3).masked_fill(x > 0.9, 0.7) / 0.7,
    "scaled product": lambda x, w: (x / 0.3) @ w.flatten()[:6, None] * 0.7,
}


def test_operations_keep_all_their_digits():
    class All(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("w", torch.randn(4, 4, 3, 3).double())

        def forward(self, x):
            return tuple(operation(x, self.w) for operation in OPERATIONS.values())

    module, x = All().eval(), torch.randn(3, 4, 7, 6, dtype=torch.float64)
    file = onnx_ir.to_proto(exported(module, x[:2], "x", list(OPERATIONS))).SerializeToString()
    found = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"]).run(None, {"x": x.numpy()})
    errors = {
        name: float((torch.from_numpy(got) - want).abs().max())
        for name, got, want in zip(OPERATIONS, found, module(x), strict=True)
    }
    assert errors == pytest.approx(dict.fromkeys(OPERATIONS, 0), abs=1e-13)


def test_a_layer_of_your_own_and_one_logit_are_exported_with_the_radii_of_certify(tmp_path):
    @provable
    class Leaky(LipschitzLayer):
        def forward(self, x):
            return F.leaky_relu(x, 0.3)

        def prove(self, size):
            return LayerBound(1.0, "slope", size, Rounding.of(192), worst_case=WorstCase(2))

    model, x = small_model("lipshiftv2", num_classes=1, depths=(0, 0)), torch.rand(20, 3, 8, 8)
    model.stem.add_module("leaky", Leaky())
    export_onnx(model, tmp_path / "model.onnx")
    radius = run(tmp_path / "model.onnx", x)[2]
    assert radius.any()
    torch.testing.assert_close(radius, model.certify(x).radius * SLACK, rtol=0, atol=1e-13)


def test_crafted_weights_get_no_radius_for_a_wrong_label(tmp_path):
    model, x = crafted(64)
    export_onnx(model, tmp_path / "model.onnx")
    assert run(tmp_path / "model.onnx", x)[1] == model.certify(x, exact=True).label
