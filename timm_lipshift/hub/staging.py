"""Write the files of a Hub repo, then load them as a stranger would and prove them."""

import shutil
from pathlib import Path

from safetensors.torch import load_file

from ..audit.abstention import stored_abstention
from ..errors import CheckFailedError
from ..models import CertifiedModel, class_names, open_model, timm_name, weights_digest
from ..models.shipped import SHIPPED
from .export import WEIGHTS_FILE, export_model, read_config, store_abstention, write_config
from .measurement import describe
from .packaged import open_packaged, read_record, shipped_name
from .record import CardRecord
from .runs import with_run

EXPANDED_FILE = "expanded.safetensors"


def stage(source: str | Path, folder: Path) -> CardRecord:
    """Fill `folder` with a model's weights and config, and give what its card may state."""
    shipped = shipped_name(source)
    model = open_packaged(shipped) if shipped else open_model(source)
    export_model(model, folder, class_names(model))
    if shipped:
        _use_packaged_file(SHIPPED[shipped].path, folder)
    elif rule := stored_abstention(timm_name(source), model):
        store_abstention(folder, rule)

    fresh = open_model(folder)
    found = describe(fresh, shipped or read_config(folder)["architecture"], folder / WEIGHTS_FILE)
    _require_same(found, model, source)
    if shipped:
        return read_record(shipped, found).replace(lipschitz=found.lipschitz)
    kind, _, place = timm_name(source).partition(":")
    return with_run(found, Path(place).resolve()) if kind == "local-dir" else found


def _use_packaged_file(packaged: Path, folder: Path) -> None:
    weights = folder / WEIGHTS_FILE
    if _layout(packaged) != _layout(weights):
        # transformers runs no checkpoint filter. It would fill a compact file's gaps with random weights,
        # and compute in half precision from a half-precision one.
        weights.rename(folder / EXPANDED_FILE)
        write_config(folder, {**read_config(folder), "transformers_weights": EXPANDED_FILE})
    weights.unlink(missing_ok=True)
    shutil.copyfile(packaged, weights)


def _layout(file: Path) -> dict[str, object]:
    return {name: (tensor.dtype, tensor.shape) for name, tensor in load_file(file).items()}


def _require_same(found: CardRecord, model: CertifiedModel, source: str | Path) -> None:
    same = {
        "weights": found.weights_sha256 == weights_digest(model),
        "class names": found.classes == class_names(model),
        "input sizes": found.input_size == (model.in_chans, *model.img_size),
        "value ranges": found.value_range == model.value_range,
    }
    if differing := [what for what, agrees in same.items() if not agrees]:
        raise CheckFailedError(
            f"Nothing was pushed: {source} and its export load with different {' and '.join(differing)}"
        )
