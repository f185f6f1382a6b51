"""Run an ONNX file in onnxruntime, and compare it with the model that it came from."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..bounds import certified_radius
from ..errors import CheckFailedError
from ..models import CertifiedModel
from ..models.inference import strict_inference
from .onnx_graph import INPUT, OUTPUTS

_NOT_PIXELS = (math.nan, math.inf, -math.inf, -0.001, 1.001, 255.0)
_LOGIT_TOLERANCE = 1e-4


class OnnxCheck(NamedTuple):
    """The largest differences between onnxruntime and PyTorch, over so many images."""

    input_size: tuple[int, int, int]
    images: int
    logit_difference: float
    radius_difference: float


def check_onnx(file: Path, model: CertifiedModel) -> OnnxCheck:
    """Raise `CheckFailedError` unless the file agrees with `certify`, and gives non-pixels radius 0."""
    size = (model.in_chans, *model.img_size)
    pixels = _made_up_images(size)
    spoilt = pixels[: len(_NOT_PIXELS)].clone()
    spoilt[:, -1, -1, -1] = torch.tensor(_NOT_PIXELS)
    # A batch of one, then one where the spoilt images could reach their neighbours.
    logits, label, radius = _run(file, [pixels[:1], torch.cat([pixels[1:], spoilt])])
    count = len(pixels)
    _require(radius[count:] == 0, "input outside [0, 1] got a radius")
    logits, label, radius = logits[:count], label[:count], radius[:count]

    true_label, true_radius, _ = model.certify(pixels)
    with strict_inference(model, pixels.device):
        true_logits = model(pixels)
    logit_error = (logits - true_logits).abs()
    scale = float(true_logits.abs().max())
    _require(logit_error <= _LOGIT_TOLERANCE * scale, f"logits differ by up to {logit_error.max():.3g}")
    _require((label == true_label) | ((radius == 0) & (true_radius == 0)), "labels differ")

    # Rounding may move a radius by half of what the allowance took off it. Leaving it out would show.
    margins = model.margin_lipschitz(classes=true_label)
    bare = certified_radius(true_logits, true_label, margins, torch.zeros_like(margins))
    radius_error = (radius - true_radius).abs()
    slack = (bare - true_radius).clamp_min(0) / 2
    _require(radius_error <= slack, f"radii differ by up to {radius_error.max():.3g}")
    return OnnxCheck(size, count, float(logit_error.max()), float(radius_error.max()))


def _made_up_images(size: tuple[int, int, int]) -> Tensor:
    """Smooth patterns, which get radii like those of photographs, then noise, black and white."""
    generator = torch.Generator().manual_seed(0)
    coarse = torch.rand(22, size[0], 4, 4, generator=generator, dtype=torch.float32)
    noise = torch.rand(8, *size, generator=generator, dtype=torch.float32)
    smooth = F.interpolate(coarse, size[1:], mode="bilinear").clamp(0, 1)
    return torch.cat([smooth, noise, torch.zeros_like(noise[:1]), torch.ones_like(noise[:1])])


def _run(file: Path, batches: list[Tensor]) -> list[Tensor]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        outputs = [session.run(OUTPUTS, {INPUT: batch.numpy()}) for batch in batches]
    except Exception as error:  # onnxruntime's errors share no other base
        raise CheckFailedError(f"onnxruntime cannot run the export, so none was written: {error}") from error
    return [torch.cat([torch.from_numpy(part) for part in parts]) for parts in zip(*outputs, strict=True)]


def _require(agrees: Tensor, difference: str) -> None:
    if not agrees.all():
        raise CheckFailedError(f"onnxruntime disagrees with certify, so no file was written: {difference}")
