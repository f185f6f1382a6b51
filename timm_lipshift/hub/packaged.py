"""The checkpoints that ship in the package, and their cards."""

from pathlib import Path

import timm

from ..errors import CheckFailedError, InputError
from ..models import CertifiedModel, open_model
from ..models.shipped import SHIPPED
from .record import CardRecord

_PACKAGE = Path(__file__).parent.parent


def cards_folder() -> Path:
    """Find `hub_cards`, in a wheel or a checkout."""
    folder = _PACKAGE / "hub_cards"
    return folder if folder.is_dir() else _PACKAGE.parent / "hub_cards"


def shipped_name(source: str | Path) -> str | None:
    """Give the key in `SHIPPED` that a source stands for, if any. Without a tag it means timm's default."""
    if not isinstance(source, str):
        return None
    if source in timm.list_models("lipshift*"):
        source = f"{source}.{timm.get_pretrained_cfg_value(source, 'tag')}"
    return source if source in SHIPPED else None


def open_packaged(name: str) -> CertifiedModel:
    """Load the file in the package, even where `LIPSHIFT_HUB_NAMESPACE` sends the name to the Hub."""
    return open_model(name, pretrained_cfg_overlay={"file": str(SHIPPED[name].path)})


def read_record(name: str, found: CardRecord) -> CardRecord:
    """Read a shipped checkpoint's record, and check it against what was `found` in the weights just now."""
    path = cards_folder() / f"{name}.json"
    if not path.is_file():
        raise InputError(f"{name} has no card. Measure it with benchmarks/cards.py, which writes {path}")
    record = CardRecord.read(path)
    for key in ("name", "weights_sha256", "file_sha256", "classes", "input_size"):
        if getattr(record, key) != getattr(found, key):
            raise CheckFailedError(
                f"{path} is not about the packaged {name}: its {key} differs. "
                "Measure it again with benchmarks/cards.py"
            )
    return record
