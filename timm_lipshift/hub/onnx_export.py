"""Write a model as one ONNX file that has been checked against `certify`."""

from collections.abc import Sequence
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path

from ..audit import Predictor
from ..drafts import drafting
from ..errors import InputError
from ..models import CertifiedModel, open_model
from ..requirements import how_to_install
from .onnx_check import OnnxCheck, check_onnx, check_original_onnx
from .onnx_graph import build_graph, build_original_graph
from .onnx_original import original_size

_PACKAGES = ("onnx", "onnxruntime", "onnxscript")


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
    with drafting(file) as draft:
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
