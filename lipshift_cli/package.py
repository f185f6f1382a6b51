"""What the help says about `timm_lipshift`, read from its files without importing it."""

import re
from pathlib import Path

_PACKAGE = Path(__file__).parent.with_name("timm_lipshift")


def version() -> str:
    return re.findall(r'__version__ = "(.+)"', (_PACKAGE / "__init__.py").read_text(encoding="utf-8"))[0]


def shipped_names(subfolder: str = "") -> list[str]:
    """Name the shipped recipes, in a wheel or a checkout."""
    folder = _PACKAGE / "train_configs"
    folder = folder if folder.is_dir() else _PACKAGE.parent / "train_configs"
    return [path.stem for path in sorted((folder / subfolder).glob("*.yaml"))]
