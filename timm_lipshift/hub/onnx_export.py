"""Write a model as one ONNX file that has been checked against `certify`."""

from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path

from ..drafts import drafting
from ..errors import InputError
from ..models import CertifiedModel, open_model
from .onnx_check import OnnxCheck, check_onnx
from .onnx_graph import build_graph

_PACKAGES = ("onnx", "onnxruntime", "onnxscript")


def export_onnx(source: str | Path | CertifiedModel, file: str | Path, overwrite: bool = False) -> OnnxCheck:
    """Export a model, or anything that `open_model` takes, and give the result of the check.

    If onnxruntime disagrees with `certify`, this raises `CheckFailedError` and leaves `file` as it was.
    """
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise InputError(
            f"ONNX export needs {', '.join(missing)}. Install timm-lipshift with its `onnx` extra, "
            f"or run: pip install {' '.join(missing)}"
        )
    file = Path(file).expanduser()
    _check_destination(file, overwrite)
    model = source if isinstance(source, CertifiedModel) else open_model(source)
    if not next(model.parameters()).is_cpu:
        model = deepcopy(model).cpu()
    with drafting(file) as draft:
        draft.write_bytes(build_graph(model).SerializeToString())
        check = check_onnx(draft, model)
        _check_destination(file, overwrite)  # again, since an export can take minutes
    return check


def _check_destination(file: Path, overwrite: bool) -> None:
    if file.suffix.lower() != ".onnx" or file.is_dir():
        raise InputError(f"{file} cannot be the output: give a file whose name ends in .onnx")
    if not file.parent.is_dir():
        raise InputError(f"Cannot write {file}: the folder {file.parent} does not exist")
    if not overwrite and (file.exists() or file.is_symlink()):
        raise InputError(f"{file} exists. Choose another name, or pass --overwrite")
