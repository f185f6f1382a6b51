"""Trace the float64 pass that `certify` runs into an ONNX graph, with the proven bounds as constants.

Branches at scale zero and unused channels are left out of the file.
"""

import json
import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from .. import __version__
from ..audit import ImageMap, Predictor
from ..audit.certification import ABSOLUTE_SLACK
from ..bounds.allowance import Exact
from ..bounds.arithmetic import gamma
from ..data.pixels import check_pixel_count
from ..errors import InputError
from ..models import CertifiedModel, class_names, shape_of, weights_digest
from ..proof.certifier import Certifier
from ..proof.inference import strict_inference

if TYPE_CHECKING:
    from onnx import ModelProto

INPUT = "pixels"
OUTPUTS = ["logits", "label", "radius"]
ORIGINAL_INPUT = "image"
ORIGINAL_OUTPUTS = ["label", "radius", "original_radius", "abstained", "unfamiliar"]
SLACK = 1 - 2.0**-20
"""Shortens each radius: a runtime may leave out a factor, such as a bound, that is 1 in float32."""
_STEP = 2.0**-40
_MOST_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the graph


class _Certifying(nn.Module):
    def __init__(self, certifier: Certifier) -> None:
        super().__init__()
        self.certifier = certifier
        self.layers = nn.ModuleList(certifier.layers)
        self.eval()

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits, norms = self.certifier.run(pixels.double(), wide=True)
        label, radius = self.certifier.radii(logits, norms)
        # A graph cannot refuse. Runtimes differ on NaN in a minimum or a sign, but not in a comparison.
        are_pixels = ((pixels >= 0) & (pixels <= 1)).flatten(1).all(1)
        usable = are_pixels & (norms < math.inf).all(1) & (radius > 0) & _is_float64(pixels)
        return logits.float(), label, (radius * SLACK).masked_fill(~usable, 0)


def _is_float64(pixels: Tensor) -> Tensor:
    """Find out at run time whether the runtime lowers float64, as TensorRT does: float32 loses this step."""
    x = pixels.flatten(1)[:, 0].double().abs() + 1
    return x * _STEP + x > x


def build_graph(model: CertifiedModel) -> "ModelProto":
    """Prove a float32 model on the CPU at its own input size, and give its graph for any batch size."""
    example = torch.zeros(2, model.in_chans, *model.img_size, dtype=torch.float32)
    return _traced(model, _certifying(model, None), example, INPUT, OUTPUTS, {})


def build_original_graph(predictor: Predictor, size: tuple[int, int, int]) -> "ModelProto":
    """The same for uint8 images of (channels, height, width), which it takes channels last.

    Nothing in it is float32, so it needs the allowance for that only to stay below an inexact `Predictor`.
    """
    graph = FromOriginals(_certifying(predictor.model, predictor.exact or None), predictor, size)
    example, rule = torch.zeros(2, *size[1:], size[0], dtype=torch.uint8), predictor.abstention
    facts = {"original_size": json.dumps(size), "eps": repr(predictor.eps)}
    if rule:
        facts["abstention"] = rule.model_dump_json(exclude={"novelty"})
    elif predictor.original_pixels:
        facts["eps_in"] = "original pixels"
    return _traced(predictor.model, graph, example, ORIGINAL_INPUT, ORIGINAL_OUTPUTS, facts)


def _certifying(model: CertifiedModel, exact: Exact) -> nn.Module:
    if dtypes := {str(weight.dtype) for weight in model.parameters()} - {"torch.float32"}:
        raise InputError(
            f"Only float32 models are exported, and this one holds {min(dtypes)}. Pass model.float()"
        )
    size = (model.in_chans, *model.img_size)
    # The tracer swaps out weights while it runs, so it gets layers that no other call shares.
    graph = _Certifying(deepcopy(model.frozen_view().certifier(size, exact)))
    if sum(tensor.nbytes for tensor in graph.state_dict().values()) > _MOST_BYTES:
        raise InputError("This model's weights do not fit in one ONNX file, which holds 2 GB")
    return graph


def _traced(
    model: CertifiedModel,
    graph: nn.Module,
    example: Tensor,
    input_name: str,
    output_names: list[str],
    facts: dict[str, str],
) -> "ModelProto":
    from .onnx_float64 import exported, ir  # these need the extra

    with strict_inference(model, torch.device("cpu")), _quiet_exporter():
        result = exported(graph, example, input_name, output_names)
    result.metadata_props.update(
        class_names=json.dumps(class_names(model)),
        input_size=json.dumps((model.in_chans, *model.img_size)),
        lipschitz=repr(model.lipschitz_constant()),
        arguments=json.dumps(shape_of(model)),
        weights_sha256=weights_digest(model),
        threat_model="l2 over [0, 1] pixels",
        computes_in="float64",
        timm_lipshift=__version__,
        **facts,
    )
    if model.value_range:
        result.metadata_props["value_range"] = json.dumps(model.value_range)
    return ir.to_proto(result)


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """The exporter's remarks are about its own insides. The check in onnxruntime is what counts."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


# The graph that takes a user's own uint8 images: the resize, both radii and the abstention.


def original_size(size: Sequence[int], predictor: Predictor) -> tuple[int, int, int]:
    """From (height, width) or (height, width, channels), give (channels, height, width)."""
    if not (
        isinstance(size, Sequence) and len(size) in (2, 3) and all(type(n) is int and n > 0 for n in size)
    ):
        raise InputError(f"The size must be (height, width) or (height, width, channels); got {size!r}")
    check_pixel_count(size, "The size")
    low, high = predictor.model.value_range or (0, 255)
    if low < 0 or high > 255:
        raise InputError(
            f"This model reads measured values from {low:g} to {high:g}, which uint8 cannot hold. "
            "Export it without a size, and scale the values yourself"
        )
    return (size[2] if len(size) == 3 else predictor.size[0], size[0], size[1])


class FromOriginals(nn.Module):
    """Wraps `certifying`, which maps pixels to logits, labels and radii."""

    def __init__(self, certifying: nn.Module, predictor: Predictor, size: Sequence[int]) -> None:
        super().__init__()
        image_map = ImageMap(size, predictor.size)
        self.certifying, self.policy = certifying, deepcopy(predictor.policy)
        low, high = predictor.model.value_range or (0, 255)
        constants = {
            "rows": image_map.rows,
            "columns": image_map.columns.T,
            "channels": image_map.channels,
            "low": low,
            "high": high,
            "claim": ABSOLUTE_SLACK,
            "resize_error": 2 * image_map.error,
            "shrink": (1 - gamma(16)) / image_map.gain,
        }
        # As tensors, so that the exporter keeps every digit.
        for name, value in constants.items():
            self.register_buffer(name, torch.as_tensor(value, dtype=torch.float64).contiguous())
        self.eval()

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        c = dict(self.named_buffers(recurse=False))
        values = image.permute(0, 3, 1, 2).double().maximum(c["low"]).minimum(c["high"]) - c["low"]
        planes = c["rows"] @ values @ c["columns"]
        pixels = (c["channels"] @ planes.flatten(2)).unflatten(2, planes.shape[2:]) / (c["high"] - c["low"])
        _, label, radius = self.certifying(pixels.clamp(0, 1))  # the resize can overshoot by rounding
        radius = (radius - c["claim"]).clamp_min(0)
        original_radius = (radius - c["resize_error"]).clamp_min(0) * c["shrink"]
        return label, radius, original_radius, *self.policy(pixels, radius, original_radius)
