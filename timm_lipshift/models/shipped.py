"""The pretrained weights inside the package. `hub_cards/` says how each was trained and what it reaches."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_FOLDER = Path(__file__).with_name("weights")
DEFAULT_TAG = "cifar10"


@dataclass(frozen=True)
class Shipped:
    name: str
    side: int = 32
    arguments: dict[str, Any] = field(default_factory=dict)
    """Where the trained shape departs from the variant's."""
    former_sha256: str | None = None
    """For weights that gave up their name to better ones: their `weights_digest`."""
    same_as: str | None = None
    """The name whose file these weights are placed from too."""

    @property
    def dataset(self) -> str:
        return re.sub(r"_v\d+$", "", self.name.partition(".")[2])

    @property
    def path(self) -> Path:
        return _FOLDER / f"{self.same_as or self.name}.safetensors"

    def pretrained_cfg(self) -> dict[str, Any]:
        classes = (_FOLDER / f"{self.dataset}.txt").read_text(encoding="utf-8").splitlines()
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
        Shipped(
            "lipshiftv2_nano.cifar10_v1",
            former_sha256="40abf9fed7b03e4725d073546e48232d0ee0b90c4b0f0ca792c1afd22abec2a7",
        ),
        Shipped("lipshiftv2_nano.cifar100"),
        Shipped("lipshiftv2_nano.tiny_imagenet", side=64, arguments={"patch_size": 8}),
        Shipped("lipshift_t.cifar10"),
        Shipped(
            "lipshift_t.cifar10_v1",
            former_sha256="f6eabf5dd3d6f5bf1fd95eb644e6fa53d2eea9b0bfadbb535c6923aa7ca2270d",
        ),
        Shipped("lipshift_t.cifar100"),
        *(
            Shipped(f"lipshift_{size}.cifar10", same_as="lipshift_t.cifar10")
            for size in ("t_light", "49m", "s", "b")
        ),
    )
}


def renamed(name: str, sha256: str) -> str | None:
    """Give the present name of the weights with this digest, if `name` once stood for them."""
    for shipped in SHIPPED.values():
        variant = shipped.name.partition(".")[0]
        if shipped.former_sha256 == sha256 and name in (variant, f"{variant}.{shipped.dataset}"):
            return shipped.name
    return None


def nearest(name: str) -> str:
    """Give the shipped name to use for one without weights: first its data set, then its family and size."""
    variant, _, tag = name.partition(".")
    dataset = tag if tag in {shipped.dataset for shipped in SHIPPED.values()} else DEFAULT_TAG
    family = variant.partition("_")[0]
    return min(
        (key for key, shipped in SHIPPED.items() if shipped.dataset == dataset),
        key=lambda key: (not key.startswith(f"{family}_"), not key.startswith(f"{variant}.")),
    )
