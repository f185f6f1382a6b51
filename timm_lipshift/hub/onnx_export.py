"""Write a model as one ONNX file, once onnxruntime has run it and agrees with `certify`."""

import math
from collections.abc import Sequence
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..atomic import atomic_write
from ..audit import ImageMap, Predictor
from ..audit.inputs import float32_allowance
from ..bounds import certified_radius
from ..data.decoding import read_original
from ..data.pixels import Scale
from ..errors import CheckFailedError, InputError
from ..models import CertifiedModel, open_model
from ..models.inference import strict_inference
from ..requirements import how_to_install
from .onnx_graph import (
    INPUT,
    ORIGINAL_INPUT,
    ORIGINAL_OUTPUTS,
    OUTPUTS,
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
    source needs a `size`.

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
    model = source if isinstance(source, CertifiedModel) else open_model(source)
    if not next(model.parameters()).is_cpu:
        model = deepcopy(model).cpu()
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
_LOGIT_TOLERANCE = 1e-4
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


def check_original_onnx(file: Path, predictor: Predictor, size: tuple[int, int, int]) -> OnnxCheck:
    """The same for a file that takes uint8 originals: it may claim less than `Predictor`, and never more."""
    count = min(max(_MOST_VALUES // math.prod(size), 4), 32)
    images = (_made_up_images(size, count) * 255).round().byte()
    batches = list(images.permute(0, 2, 3, 1).contiguous().split([1, count - 1]))
    label, radius, original_radius, abstained, unfamiliar = _run(
        file, ORIGINAL_INPUT, ORIGINAL_OUTPUTS, batches
    )
    answers, image_map, scale = (
        predictor(list(images)),
        ImageMap(size, predictor.size),
        Scale(predictor.model.value_range),
    )
    pixels = torch.stack([image_map(read_original(image, "An image", scale)) for image in images])
    exact, fast = (predictor.model.certify(pixels, exact=exact) for exact in (True, False))
    _require((label == exact.label) | ((radius == 0) & (fast.radius == 0)), "labels differ")

    radius_error = (radius - fast.radius).abs()
    slack = (exact.radius - fast.radius) / 2 + float32_allowance(predictor.size)
    _require((radius_error <= slack) & (radius <= exact.radius), f"radii differ by {radius_error.max():.3g}")
    mapped = radius.new_tensor([image_map.original_radius(value) for value in radius.tolist()])
    _require((original_radius <= mapped) & original_radius.isclose(mapped), "original radii differ")

    _require(
        unfamiliar == torch.tensor([answer.unfamiliar for answer in answers]), "unfamiliar images differ"
    )
    rule = predictor.abstention
    measure = original_radius if predictor.original_pixels and not rule else radius
    unclear = measure <= (rule.threshold if rule else predictor.eps)
    _require(abstained == (unfamiliar | unclear), "abstentions differ")
    return OnnxCheck(size, count, math.nan, float(radius_error.max()))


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
