"""Run an ONNX file in onnxruntime, and compare it with the model that it came from."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..audit import ImageMap, Predictor
from ..audit.certification import ABSOLUTE_SLACK
from ..audit.coverage import Candidates
from ..audit.rules import Coverage
from ..bounds import certified_radius
from ..data.decoding import read_original
from ..data.pixels import Scale
from ..errors import CertificationError, CheckFailedError
from ..proof import Certifiable, ProvenPass
from .onnx_graph import SLACK, Size

_NOT_PIXELS = (math.nan, math.inf, -math.inf, -0.001, 1.001, 255.0)
_LOGIT_TOLERANCE = 1e-6  # of the largest. They are rounded to float32 on their way out
_MOST_VALUES = 2**24
_LEAST_TIGHTNESS = 0.98  # of a resize's norm that the file proves for itself


class OnnxCheck(NamedTuple):
    """The largest differences between onnxruntime and PyTorch, over so many images. NaN for no logits."""

    signature: str
    """What the file takes and gives."""
    images: int
    logit_difference: float
    radius_difference: float


class _Session:
    def __init__(self, file: Path) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        with _running():
            self._session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        self._outputs = [port.name for port in self._session.get_outputs()]
        takes = self._session.get_modelmeta().custom_metadata_map["takes"]
        self.signature = f"It takes {takes}, and gives `{'`, `'.join(self._outputs)}`"

    def __call__(self, images: Tensor) -> dict[str, Tensor]:
        """Run a batch of one, and then the others."""
        name = self._session.get_inputs()[0].name
        with _running():
            found = [
                self._session.run(self._outputs, {name: batch.numpy()}) for batch in images.tensor_split([1])
            ]
        columns = (torch.cat(list(map(torch.from_numpy, parts))) for parts in zip(*found, strict=True))
        return dict(zip(self._outputs, columns, strict=True))


@contextmanager
def _running() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors share no other base
        raise CheckFailedError(f"onnxruntime cannot run the export, so none was written: {error}") from error


def check_onnx(file: Path, model: Certifiable, coverage: Coverage | None) -> OnnxCheck:
    """Raise `CheckFailedError` unless the file agrees with `certify`, and gives non-pixels radius 0."""
    pixels, session = _made_up_images((model.in_chans, *model.img_size)), _Session(file)
    spoilt, count = pixels[: len(_NOT_PIXELS)].clone(), len(pixels)
    spoilt[:, -1, -1, -1] = torch.tensor(_NOT_PIXELS)
    found = session(torch.cat([pixels, spoilt]))  # together, so that they could reach their neighbours
    _require(found["radius"][count:] == 0, "input outside [0, 1] got a radius")
    found = {name: output[:count] for name, output in found.items()}

    proven = model.proven_pass(pixels)
    logit_error, scale = (found["logits"] - proven.logits).abs(), float(proven.logits.abs().max())
    _require(logit_error <= _LOGIT_TOLERANCE * scale, f"logits differ by up to {logit_error.max():.3g}")
    radius_error = _require_same_answers(found, proven, coverage, _allowance(model, pixels))
    return OnnxCheck(session.signature, count, float(logit_error.max()), radius_error)


def check_original_onnx(file: Path, predictor: Predictor, size: Size | None) -> OnnxCheck:
    """The same for a file that takes uint8 originals: it may claim less than `Predictor`, and never more."""
    session, (_, height, width) = _Session(file), predictor.size
    sizes = (
        [size] if size else [(3, 3 * height + 1, 2 * width), (1, height // 2 + 1, width + 3), predictor.size]
    )
    counts = [min(max(_MOST_VALUES // math.prod(one), 4), 32) for one in sizes]
    tightness = 1 - 1e-5 if size else _LEAST_TIGHTNESS
    errors = [
        _check_originals(session, predictor, (_made_up_images(one, count) * 255).round().byte(), tightness)
        for one, count in zip(sizes, counts, strict=True)
    ]
    return OnnxCheck(session.signature, sum(counts), math.nan, max(errors))


def _check_originals(session: _Session, predictor: Predictor, images: Tensor, tightness: float) -> float:
    found, model = session(images.permute(0, 2, 3, 1).contiguous()), predictor.model
    radius, original_radius = found["radius"], found["original_radius"]
    image_map, scale = ImageMap(images.shape[1:], predictor.size), Scale(model.value_range)
    pixels = torch.stack([image_map(read_original(image, "An image", scale)) for image in images])
    proven = model.proven_pass(pixels, exact=predictor.exact or None)
    rounding = _allowance(model, pixels) + 2 * (ABSOLUTE_SLACK + image_map.error)
    radius_error = _require_same_answers(found, proven, predictor.coverage, rounding)
    _require(radius <= proven.radius, f"radii differ by up to {radius_error:.3g}")
    mapped = radius.new_tensor([image_map.original_radius(value) for value in radius.tolist()])
    _require(
        (original_radius <= mapped) & (original_radius >= tightness * mapped - 1e-6), "original radii differ"
    )

    decision = predictor.policy(pixels, proven.logits, radius, original_radius)
    _require(found["unfamiliar"] == decision.unfamiliar, "unfamiliar images differ")
    _require(found["abstained"] == decision.abstained, "abstentions differ")
    return radius_error


def _require_same_answers(
    found: dict[str, Tensor], proven: ProvenPass, coverage: Coverage | None, rounding: Tensor
) -> float:
    """Compare labels, radii and candidates. Give the largest difference in a radius."""
    radius, logits = found["radius"], proven.logits
    _require((found["label"] == proven.label) | ((radius == 0) & (proven.radius == 0)), "labels differ")
    tolerance = rounding + proven.radius * 2.0**-23  # a runtime may take a bound for 1
    largest = float((radius - proven.radius).abs().max())
    _require((radius - proven.radius * SLACK).abs() <= tolerance, f"radii differ by up to {largest:.3g}")
    if coverage:
        candidates = Candidates(coverage.gaps)
        gaps = logits.amax(1, keepdim=True) - logits
        is_on_edge = (gaps > 0) & ((gaps - candidates.gaps).abs() <= _LOGIT_TOLERANCE * logits.abs().max())
        _require((found["candidates"] == candidates(logits)) | is_on_edge, "candidates differ")
    return largest


def _allowance(model: Certifiable, pixels: Tensor) -> Tensor:
    """Give how far two float64 passes can part in each radius: what the proof takes off for rounding."""
    try:
        proven = model.proven_pass(pixels, exact=True)
    except CertificationError:  # a user's layer gives only its float32 rounding
        proven = model.proven_pass(pixels)
    margins = model.margin_lipschitz(classes=proven.label)
    return certified_radius(proven.logits, proven.label, margins, torch.zeros_like(margins)) - proven.radius


def _made_up_images(size: tuple[int, int, int], count: int = 32) -> Tensor:
    """Smooth patterns, which get radii like those of photographs, then noise, black and white."""
    generator = torch.Generator().manual_seed(0)
    coarse = torch.rand(count - count // 4 - 2, size[0], 4, 4, generator=generator, dtype=torch.float32)
    noise = torch.rand(count // 4, *size, generator=generator, dtype=torch.float32)
    smooth = F.interpolate(coarse, size[1:], mode="bilinear").clamp(0, 1)
    return torch.cat([smooth, noise, torch.zeros_like(noise[:1]), torch.ones_like(noise[:1])])


def _require(agrees: Tensor, difference: str) -> None:
    if not agrees.all():
        raise CheckFailedError(f"onnxruntime disagrees with certify, so no file was written: {difference}")
