"""Trace the float64 pass that `certify` runs into an ONNX graph, with the proven bounds as constants.

Branches at scale zero and unused channels are left out of the file.
"""

import json
import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from .. import __version__
from ..audit import Predictor
from ..audit.certification import ABSOLUTE_SLACK
from ..audit.coverage import Candidates
from ..audit.rules import Coverage
from ..bounds.allowance import Exact
from ..errors import InputError
from ..models import CertifiedModel, class_names, shape_of, weights_digest
from ..proof import Certifiable
from ..proof.certifier import Certifier
from ..proof.engine import as_class_logits
from ..proof.inference import strict_inference
from .onnx_resize import AnyResize, FixedResize, register_constants

if TYPE_CHECKING:
    from onnx import ModelProto
    from onnx_ir import Model

Size = tuple[int, int, int]

INPUT = "pixels"
ORIGINAL_INPUT = "image"
ANY_SIZE = "any"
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

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Give logits, labels and radii, and whether the proof covers each image's pass."""
        logits, norms = self.certifier.run(pixels.double(), wide=True)
        label, radius = self.certifier.radii(logits, norms)
        # A graph cannot refuse. Runtimes differ on NaN in a minimum or a sign, but not in a comparison.
        are_pixels = ((pixels >= 0) & (pixels <= 1)).flatten(1).all(1)
        is_sound = are_pixels & (norms < math.inf).all(1) & _is_float64(pixels)
        radius = (radius * SLACK).masked_fill(~(is_sound & (radius > 0)), 0)
        return as_class_logits(logits), label, radius, is_sound


def _is_float64(pixels: Tensor) -> Tensor:
    """Find out at run time whether the runtime lowers float64, as TensorRT does: float32 loses this step."""
    x = pixels.flatten(1)[:, 0].double().abs() + 1
    return x * _STEP + x > x


class _FromPixels(nn.Module):
    def __init__(self, certifying: nn.Module, coverage: Coverage | None) -> None:
        super().__init__()
        self.certifying, self.candidates = certifying, Candidates(coverage.gaps) if coverage else None
        self.eval()

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        logits, label, radius, is_sound = self.certifying(pixels)
        listed = self.candidates(logits) if self.candidates else None
        return logits.float(), label, radius, *_candidates_output(listed, is_sound)


class _FromOriginals(nn.Module):
    low: Tensor
    high: Tensor
    claim: Tensor

    def __init__(self, certifying: nn.Module, predictor: Predictor, size: Size | None) -> None:
        super().__init__()
        self.resize = FixedResize(size, predictor.size) if size else AnyResize(predictor.size)
        self.certifying, self.policy = certifying, deepcopy(predictor.policy)
        low, high = predictor.model.value_range or (0, 255)
        register_constants(self, low=low, high=high, claim=ABSOLUTE_SLACK)
        self.eval()

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        resized = self.resize(
            image.permute(0, 3, 1, 2).double().maximum(self.low).minimum(self.high) - self.low
        )
        pixels = resized.values / (self.high - self.low)
        logits, label, radius, is_sound = self.certifying(pixels.clamp(0, 1))  # rounding can overshoot
        radius = (radius - self.claim).clamp_min(0)
        # Twice the error: once for the image, once for its perturbed copy.
        original_radius = (radius - 2 * resized.error) / resized.gain
        original_radius = original_radius.masked_fill(~(original_radius > 0), 0)
        abstained, unfamiliar, listed = self.policy(pixels, logits, radius, original_radius)
        return label, radius, original_radius, abstained, unfamiliar, *_candidates_output(listed, is_sound)


def _candidates_output(listed: Tensor | None, is_sound: Tensor) -> list[Tensor]:
    """Where the proof does not hold, no class can be ruled out."""
    return [] if listed is None else [listed | ~is_sound[:, None]]


def build_graph(model: Certifiable, coverage: Coverage | None = None) -> "ModelProto":
    """Prove a float32 model on the CPU at its own input size, and give its graph for any batch size."""
    channels, height, width = size = (model.in_chans, *model.img_size)
    facts = {"takes": f"float32 `{INPUT}` [batch, {channels}, {height}, {width}] in [0, 1]"}
    graph, outputs = _FromPixels(_certifying(model, None), coverage), ["logits", "label", "radius"]
    return _traced(model, graph, torch.zeros(2, *size, dtype=torch.float32), INPUT, outputs, facts, coverage)


def build_original_graph(predictor: Predictor, size: Size | None) -> "ModelProto":
    """The same for uint8 images of (channels, height, width), or of any size. It takes them channels last.

    Nothing in it is float32, so it needs the allowance for that only to stay below an inexact `Predictor`.
    """
    graph = _FromOriginals(_certifying(predictor.model, predictor.exact or None), predictor, size)
    shape = (*size[1:], size[0]) if size else (11, 13, 3)
    axes = ", ".join(map(str, shape)) if size else "any height, any width, 1 or 3"
    facts = {
        "takes": f"uint8 `{ORIGINAL_INPUT}` [batch, {axes}]: "
        "height, width, then channels (1 is grey, and 3 is RGB)",
        "original_size": json.dumps(size or ANY_SIZE),
        "eps": repr(predictor.eps),
    }
    if predictor.abstention:
        facts["abstention"] = predictor.abstention.model_dump_json(exclude={"novelty"})
    elif predictor.original_pixels:
        facts["eps_in"] = "original pixels"
    example = torch.zeros(2, *shape, dtype=torch.uint8)
    outputs = ["label", "radius", "original_radius", "abstained", "unfamiliar"]
    free_axes = () if size else ("height", "width", "channels")
    return _traced(
        predictor.model, graph, example, ORIGINAL_INPUT, outputs, facts, predictor.coverage, free_axes
    )


def _certifying(model: Certifiable, exact: Exact) -> nn.Module:
    if not isinstance(model, CertifiedModel):
        raise InputError("Only a model with a stem, stages and head is exported, and no certifiable network")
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
    model: Certifiable,
    graph: nn.Module,
    example: Tensor,
    input_name: str,
    output_names: list[str],
    facts: dict[str, str],
    coverage: Coverage | None,
    free_axes: Sequence[str] = (),
) -> "ModelProto":
    from .onnx_float64 import exported, ir  # these need the extra

    if coverage:
        output_names, facts = [*output_names, "candidates"], facts | {"coverage": coverage.model_dump_json()}
    if model.value_range:
        facts = facts | {"value_range": json.dumps(model.value_range)}
    if model.trusted_rules:
        facts = facts | {"trusted_rules": json.dumps(model.trusted_rules)}
    with strict_inference(model, torch.device("cpu")), _quiet_exporter():
        result = exported(graph, example, input_name, output_names, free_axes)
    if free_axes:
        _require_grey_or_rgb(result)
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
    return ir.to_proto(result)


def _require_grey_or_rgb(model: "Model") -> None:
    """Start with a reshape that fails on other channels. A runtime's error quotes the node's name."""
    from onnx_ir import node

    image, graph = model.graph.inputs[0], model.graph
    uses = list(image.uses())
    one, grey, rgb = (
        node("Constant", [], {"value_ints": ints}) for ints in ([1], [0, 0, 0, 1], [0, 0, 0, 3])
    )
    channels = node("Shape", [image], {"start": 3})
    is_grey = node("Equal", [*channels.outputs, *one.outputs])
    shape = node("Where", [*is_grey.outputs, *grey.outputs, *rgb.outputs])
    checked = node(
        "Reshape", [image, *shape.outputs], name="The image must have 1 (grey) or 3 (RGB) channels, last"
    )
    graph.insert_before(graph[0], [one, grey, rgb, channels, is_grey, shape, checked])
    for user, position in uses:
        user.replace_input_with(position, checked.outputs[0])


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """The exporter's remarks are about its own insides. The check in onnxruntime is what counts."""
    with ExitStack() as undo, warnings.catch_warnings(action="ignore"):
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript")):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
