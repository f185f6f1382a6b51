"""Write a model as one ONNX file, once onnxruntime has run it and agrees with `certify`."""

import math
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..audit import ImageMap, Predictor
from ..audit.certification import ABSOLUTE_SLACK, private_model
from ..audit.rules import stored_abstention
from ..bounds import certified_radius
from ..data.decoding import read_original
from ..data.pixels import Scale
from ..errors import CertificationError, CheckFailedError, InputError
from ..models import CertifiedModel
from ..utils.atomic import atomic_write
from ..utils.requirements import how_to_install
from .onnx_graph import (
    INPUT,
    ORIGINAL_INPUT,
    ORIGINAL_OUTPUTS,
    OUTPUTS,
    SLACK,
    build_graph,
    build_original_graph,
    original_size,
)

_PACKAGES = ("onnx", "onnxruntime", "onnxscript")


class OnnxCheck(NamedTuple):
    """The largest differences between onnxruntime and PyTorch, over so many images. NaN for no logits."""

    input_size: tuple[int, int, int]
    images: int
    logit_difference: float
    radius_difference: float


def export_onnx(
    source: str | Path | CertifiedModel | Predictor,
    file: str | Path,
    overwrite: bool = False,
    size: Sequence[int] | None = None,
) -> OnnxCheck:
    """Export a model, or anything that `open_model` takes, and give the result of the check.

    With a `size`, (height, width) or (height, width, channels), the file takes uint8 images of that size, and
    answers as a `Predictor` does. Without, it takes the model's own float32 pixels. A `Predictor` as the
    source needs a `size`, and so does a model with a stored rule for abstaining.

    If onnxruntime disagrees with `certify`, this raises `CheckFailedError` and leaves `file` as it was.
    """
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise InputError(f"ONNX export needs {', '.join(missing)}. {how_to_install('onnx')}")
    file = Path(file).expanduser()
    _check_destination(file, overwrite)
    with atomic_write(file) as draft:
        check = _write_plain(source, draft) if size is None else _write_for_originals(source, draft, size)
        _check_destination(file, overwrite)  # again, since an export can take minutes
    return check


def _write_plain(source: str | Path | CertifiedModel | Predictor, file: Path) -> OnnxCheck:
    if isinstance(source, Predictor):
        raise InputError("A Predictor is exported for images of one size: give `size`")
    model, name = private_model(source)
    if stored_abstention(name, model):
        raise InputError(
            "This model has a rule for abstaining, which only a file for your own images can hold. "
            "Give their size with --size HEIGHTxWIDTH, or `size=` in Python"
        )
    file.write_bytes(build_graph(model).SerializeToString())
    return check_onnx(file, model)


def _write_for_originals(
    source: str | Path | CertifiedModel | Predictor, file: Path, size: Sequence[int]
) -> OnnxCheck:
    predictor = source if isinstance(source, Predictor) else Predictor(source)
    shape = original_size(size, predictor)
    file.write_bytes(build_original_graph(predictor, shape).SerializeToString())
    return check_original_onnx(file, predictor, shape)


def _check_destination(file: Path, overwrite: bool) -> None:
    if file.suffix.lower() != ".onnx" or file.is_dir():
        raise InputError(f"{file} cannot be the output: give a file whose name ends in .onnx")
    if not file.parent.is_dir():
        raise InputError(f"Cannot write {file}: the folder {file.parent} does not exist")
    if not overwrite and (file.exists() or file.is_symlink()):
        raise InputError(f"{file} exists. Choose another name, or pass --overwrite")


# Run an ONNX file in onnxruntime, and compare it with the model that it came from.

_NOT_PIXELS = (math.nan, math.inf, -math.inf, -0.001, 1.001, 255.0)
_LOGIT_TOLERANCE = 1e-6  # of the largest. They are rounded to float32 on their way out
_MOST_VALUES = 2**24


def check_onnx(file: Path, model: CertifiedModel) -> OnnxCheck:
    """Raise `CheckFailedError` unless the file agrees with `certify`, and gives non-pixels radius 0."""
    size = (model.in_chans, *model.img_size)
    pixels = _made_up_images(size)
    spoilt = pixels[: len(_NOT_PIXELS)].clone()
    spoilt[:, -1, -1, -1] = torch.tensor(_NOT_PIXELS)
    # A batch of one, then one where the spoilt images could reach their neighbours.
    logits, label, radius = _run(file, INPUT, OUTPUTS, [pixels[:1], torch.cat([pixels[1:], spoilt])])
    count = len(pixels)
    _require(radius[count:] == 0, "input outside [0, 1] got a radius")
    logits, label, radius = logits[:count], label[:count], radius[:count]

    true_label, true_radius, _ = model.certify(pixels)
    true_logits, rounding = _in_float64(model, pixels)
    logit_error = (logits - true_logits).abs()
    scale = float(true_logits.abs().max())
    _require(logit_error <= _LOGIT_TOLERANCE * scale, f"logits differ by up to {logit_error.max():.3g}")
    _require((label == true_label) | ((radius == 0) & (true_radius == 0)), "labels differ")
    radius_error = _require_same_radii(radius, true_radius, rounding)
    return OnnxCheck(size, count, float(logit_error.max()), radius_error)


def check_original_onnx(file: Path, predictor: Predictor, size: tuple[int, int, int]) -> OnnxCheck:
    """The same for a file that takes uint8 originals: it may claim less than `Predictor`, and never more."""
    count = min(max(_MOST_VALUES // math.prod(size), 4), 32)
    images = (_made_up_images(size, count) * 255).round().byte()
    batches = list(images.permute(0, 2, 3, 1).contiguous().split([1, count - 1]))
    label, radius, original_radius, abstained, unfamiliar = _run(
        file, ORIGINAL_INPUT, ORIGINAL_OUTPUTS, batches
    )
    image_map, scale = ImageMap(size, predictor.size), Scale(predictor.model.value_range)
    pixels = torch.stack([image_map(read_original(image, "An image", scale)) for image in images])
    true_label, true_radius, _ = predictor.model.certify(pixels, exact=predictor.exact or None)
    _require((label == true_label) | ((radius == 0) & (true_radius == 0)), "labels differ")

    rounding = _in_float64(predictor.model, pixels)[1] + 2 * (ABSOLUTE_SLACK + image_map.error)
    radius_error = _require_same_radii(radius, true_radius, rounding)
    _require(radius <= true_radius, f"radii differ by up to {radius_error:.3g}")
    mapped = radius.new_tensor([image_map.original_radius(value) for value in radius.tolist()])
    _require((original_radius <= mapped) & original_radius.isclose(mapped), "original radii differ")

    decision = predictor.policy(pixels, radius, original_radius)
    _require(unfamiliar == decision.unfamiliar, "unfamiliar images differ")
    _require(abstained == decision.abstained, "abstentions differ")
    return OnnxCheck(size, count, math.nan, radius_error)


def _in_float64(model: CertifiedModel, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Give the logits, and how far two float64 passes can part in each radius: the proven allowance."""
    view, size = model.frozen_view(), tuple(pixels.shape[1:])
    try:
        certifier = view.certifier(size, True)
    except CertificationError:  # a user's layer gives only its float32 rounding
        certifier = view.certifier(size, None)
    logits, norms = certifier.run(pixels.double())
    label, radius = certifier.radii(logits, norms)
    margins = model.margin_lipschitz(classes=label)
    return logits, certified_radius(logits, label, margins, torch.zeros_like(margins)) - radius


def _require_same_radii(found: Tensor, true: Tensor, rounding: Tensor) -> float:
    """Allow for float64's rounding, and for a bound that was taken for 1. Give the largest difference."""
    largest = float((found - true).abs().max())
    agree = (found - true * SLACK).abs() <= rounding + true * 2.0**-23
    _require(agree, f"radii differ by up to {largest:.3g}")
    return largest


def _made_up_images(size: tuple[int, int, int], count: int = 32) -> Tensor:
    """Smooth patterns, which get radii like those of photographs, then noise, black and white."""
    generator = torch.Generator().manual_seed(0)
    coarse = torch.rand(count - count // 4 - 2, size[0], 4, 4, generator=generator, dtype=torch.float32)
    noise = torch.rand(count // 4, *size, generator=generator, dtype=torch.float32)
    smooth = F.interpolate(coarse, size[1:], mode="bilinear").clamp(0, 1)
    return torch.cat([smooth, noise, torch.zeros_like(noise[:1]), torch.ones_like(noise[:1])])


def _run(file: Path, input_name: str, output_names: list[str], batches: list[Tensor]) -> list[Tensor]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    try:
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        outputs = [session.run(output_names, {input_name: batch.numpy()}) for batch in batches]
    except Exception as error:  # onnxruntime's errors share no other base
        raise CheckFailedError(f"onnxruntime cannot run the export, so none was written: {error}") from error
    return [torch.cat([torch.from_numpy(part) for part in parts]) for parts in zip(*outputs, strict=True)]


def _require(agrees: Tensor, difference: str) -> None:
    if not agrees.all():
        raise CheckFailedError(f"onnxruntime disagrees with certify, so no file was written: {difference}")
