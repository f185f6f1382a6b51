"""Trace the code that `certify` runs into an ONNX graph, with the proven bounds as constants.

Branches at scale zero and unused channels are left out of the file.
"""

import json
import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from .. import __version__
from ..audit import Predictor
from ..errors import InputError
from ..models import CertifiedModel, class_names, shape_of, weights_digest
from ..models.certifier import Certifier
from ..models.inference import strict_inference
from . import onnx_original

if TYPE_CHECKING:
    from onnx import ModelProto

INPUT = "pixels"
OUTPUTS = ["logits", "label", "radius"]
_OPSET = 18
_SCALAR_SLACK = 1 - 2.0**-21  # the exporter rounds each Python number, bounds among them, to float32
_MOST_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the graph


class _Certifying(nn.Module):
    def __init__(self, certifier: Certifier) -> None:
        super().__init__()
        self.certifier = certifier
        self.layers = nn.ModuleList(certifier.layers)
        self.eval()

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits, norms = self.certifier.run(pixels, wide=True)
        label, radius = self.certifier.radii(logits, norms)
        # A graph cannot refuse. Runtimes differ on NaN in a minimum or a sign, but not in a comparison.
        are_pixels = ((pixels >= 0) & (pixels <= 1)).flatten(1).all(1)
        usable = are_pixels & (norms < math.inf).all(1) & (radius > 0)
        return logits, label, (radius * _SCALAR_SLACK).masked_fill(~usable, 0)


def build_graph(model: CertifiedModel) -> "ModelProto":
    """Prove a float32 model on the CPU at its own input size, and give its graph for any batch size."""
    example = torch.zeros(2, model.in_chans, *model.img_size, dtype=torch.float32)
    return _traced(model, _certifying(model), example, INPUT, OUTPUTS, {})


def build_original_graph(predictor: Predictor, size: tuple[int, int, int]) -> "ModelProto":
    """The same for uint8 images of (channels, height, width), which it takes channels last."""
    graph = onnx_original.FromOriginals(_certifying(predictor.model), predictor, size)
    example, rule = torch.zeros(2, *size[1:], size[0], dtype=torch.uint8), predictor.abstention
    facts = {"original_size": json.dumps(size), "eps": repr(predictor.eps)}
    if rule:
        facts["abstention"] = rule.model_dump_json(exclude={"novelty"})
    elif predictor.original_pixels:
        facts["eps_in"] = "original pixels"
    return _traced(predictor.model, graph, example, onnx_original.INPUT, onnx_original.OUTPUTS, facts)


def _certifying(model: CertifiedModel) -> nn.Module:
    if dtypes := {str(weight.dtype) for weight in model.parameters()} - {"torch.float32"}:
        raise InputError(
            f"Only float32 models are exported, and this one holds {min(dtypes)}. Pass model.float()"
        )
    size = (model.in_chans, *model.img_size)
    # The tracer swaps out weights while it runs, so it gets layers that no other call shares.
    graph = _Certifying(deepcopy(model.frozen_view().certifier(size)))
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
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass
    from onnxscript import optimizer

    with strict_inference(model, torch.device("cpu")), _quiet_exporter():
        program = torch.onnx.export(
            graph,
            (example,),
            input_names=[input_name],
            output_names=output_names,
            # torch 2.9 tells a batch of one by its strides, which the ONNX graph does not have.
            dynamic_shapes=({0: torch.export.Dim("batch", min=2)},),
            opset_version=_OPSET,
            # Its rewrites take numbers near 0 or 1 for those, and so would drop parts of the allowance.
            optimize=False,
            verbose=False,
        )
        assert program is not None
        optimizer.fold_constants(program.model, onnx_shape_inference=True)
        optimizer.remove_unused_nodes(program.model)
    ClearMetadataAndDocStringPass()(program.model)  # stack traces, with local paths in them
    program.model.metadata_props.update(
        class_names=json.dumps(class_names(model)),
        input_size=json.dumps((model.in_chans, *model.img_size)),
        lipschitz=repr(model.lipschitz_constant()),
        arguments=json.dumps(shape_of(model)),
        weights_sha256=weights_digest(model),
        threat_model="l2 over [0, 1] pixels",
        timm_lipshift=__version__,
        **facts,
    )
    if model.value_range:
        program.model.metadata_props["value_range"] = json.dumps(model.value_range)
    return program.model_proto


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
