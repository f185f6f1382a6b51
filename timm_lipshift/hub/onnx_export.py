"""Write a model as one ONNX file, once onnxruntime has run it and agrees with `certify`."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from ..audit import Predictor
from ..audit.certification import private_model
from ..audit.rules import stored_rules
from ..data.pixels import check_pixel_count
from ..errors import InputError
from ..proof import Certifiable
from ..utils.atomic import atomic_write
from ..utils.requirements import how_to_install
from .onnx_check import OnnxCheck, check_onnx, check_original_onnx
from .onnx_graph import ANY_SIZE, Size, build_graph, build_original_graph

_PACKAGES = ("onnx", "onnxruntime", "onnxscript")


def export_onnx(
    source: str | Path | Certifiable | Predictor,
    file: str | Path,
    overwrite: bool = False,
    size: Sequence[int] | str | None = None,
) -> OnnxCheck:
    """Export a model, or anything that `open_model` takes, and give the result of the check.

    With a `size`, which is (height, width), (height, width, channels) or "any", the file takes such uint8
    images, and answers as a `Predictor` does. Without, it takes the model's own float32 pixels. A `Predictor`
    as the source needs a `size`, and so does a model with a stored rule for abstaining.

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


def _write_plain(source: str | Path | Certifiable | Predictor, file: Path) -> OnnxCheck:
    if isinstance(source, Predictor):
        raise InputError("A Predictor is exported for a user's own images: give their `size`")
    model, name = private_model(source)
    abstention, coverage = stored_rules(name, model)
    if abstention:
        raise InputError(
            "This model has a rule for abstaining, which only a file for your own images can hold. "
            "Give --size any or --size HEIGHTxWIDTH, or `size=` in Python"
        )
    file.write_bytes(build_graph(model, coverage).SerializeToString())
    return check_onnx(file, model, coverage)


def _write_for_originals(
    source: str | Path | Certifiable | Predictor, file: Path, size: Sequence[int] | str
) -> OnnxCheck:
    predictor = source if isinstance(source, Predictor) else Predictor(source)
    shape = _original_size(size, predictor)
    file.write_bytes(build_original_graph(predictor, shape).SerializeToString())
    return check_original_onnx(file, predictor, shape)


def _check_destination(file: Path, overwrite: bool) -> None:
    if file.suffix.lower() != ".onnx" or file.is_dir():
        raise InputError(f"{file} cannot be the output: give a file whose name ends in .onnx")
    if not file.parent.is_dir():
        raise InputError(f"Cannot write {file}: the folder {file.parent} does not exist")
    if not overwrite and (file.exists() or file.is_symlink()):
        raise InputError(f"{file} exists. Choose another name, or pass --overwrite")


def _original_size(size: Sequence[int] | str, predictor: Predictor) -> Size | None:
    """From (height, width) or (height, width, channels), give (channels, height, width). None is any."""
    low, high = predictor.model.value_range or (0, 255)
    if low < 0 or high > 255:
        raise InputError(
            f"This model reads measured values from {low:g} to {high:g}, which uint8 cannot hold. "
            "Export it without a size, and scale the values yourself"
        )
    if isinstance(size, str) and size == ANY_SIZE:
        return None
    sides = [side for side in size if type(side) is int and side > 0] if isinstance(size, Sequence) else []
    if len(sides) not in (2, 3) or len(sides) != len(size):
        raise InputError(
            f'The size must be (height, width), (height, width, channels) or "any"; got {size!r}'
        )
    check_pixel_count(sides, "The size")
    return (sides[2] if len(sides) == 3 else predictor.size[0], sides[0], sides[1])
