"""The pretrained weights inside the package. `hub_cards/` says how each was trained and what it reaches."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_FOLDER = Path(__file__).with_name("weights")


@dataclass(frozen=True)
class Shipped:
    name: str
    side: int = 32
    arguments: dict[str, Any] = field(default_factory=dict)
    """Where the trained shape departs from the variant's."""

    @property
    def path(self) -> Path:
        return _FOLDER / f"{self.name}.safetensors"

    def pretrained_cfg(self) -> dict[str, Any]:
        tag = self.name.partition(".")[2]
        classes = (_FOLDER / f"{tag}.txt").read_text(encoding="utf-8").splitlines()
        return {
            "file": str(self.path),
            "input_size": (3, self.side, self.side),
            "num_classes": len(classes),
            "label_names": classes,
        }


# A variant's first entry is its default.
SHIPPED = {
    shipped.name: shipped
    for shipped in (
        Shipped("lipshiftv2_nano.cifar10"),
        Shipped("lipshiftv2_nano.cifar100"),
        Shipped("lipshiftv2_nano.tiny_imagenet", side=64, arguments={"patch_size": 8}),
        Shipped("lipshift_t.cifar10"),
    )
}
