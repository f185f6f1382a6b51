"""The pretrained weights inside the package. `hub_cards/` says how each was trained and what it reaches."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_FOLDER = Path(__file__).with_name("weights")
DEFAULT_TAG = "cifar10"
BACKBONE = "lipshiftv2_photo.imagenet_subsets"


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
        return re.sub(r"(_extra)?(_v\d+)?$", "", self.name.partition(".")[2])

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


# Each size places one file into weights of its own.
_V2_DIGESTS = {
    "t_light": "0277ed6d557f50e48d29de8e5d4e81e7521aa7b6f539740ed795770f910af26a",
    "49m": "2fa1f96a9d283ee768c9b2f44d0f3f1839d4a9720c36c8babe31ddfe5eba6e19",
    "s": "3d7f75fcbbe3d41b3c8b9f0fcc238de6e5e274dffda43fe0d76fade1ab46226a",
    "b": "b900e771dc7bab6ab0a50851b9a3988f4b13f175773678d6ad6de27c1957583d",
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
        Shipped("lipshiftv2_tiny.cifar10_extra"),
        Shipped(BACKBONE, side=64),
        Shipped("lipshift_t.cifar10"),
        Shipped(
            "lipshift_t.cifar10_v1",
            former_sha256="f6eabf5dd3d6f5bf1fd95eb644e6fa53d2eea9b0bfadbb535c6923aa7ca2270d",
        ),
        Shipped(
            "lipshift_t.cifar10_v2",
            former_sha256="eebcbae07edea437885b4a60283ce8c63f2487b2f20a96e61c5914d44dfac5d6",
        ),
        Shipped("lipshift_t.cifar100"),
        Shipped(
            "lipshift_t.cifar100_v1",
            former_sha256="dc42691382d0b3dc7c44cb03f38b156f14f6478545bd992a491782561ecfe644",
        ),
        Shipped("lipshift_t.tiny_imagenet", side=64),
        *(Shipped(f"lipshift_{size}.cifar10", same_as="lipshift_t.cifar10") for size in _V2_DIGESTS),
        *(
            Shipped(f"lipshift_{size}.cifar10_v2", former_sha256=digest, same_as="lipshift_t.cifar10_v2")
            for size, digest in _V2_DIGESTS.items()
        ),
    )
}


def default_tag(variant: str) -> str:
    tags = (name.partition(".")[2] for name in SHIPPED if name.startswith(f"{variant}."))
    return next(tags, DEFAULT_TAG)


def renamed(name: str, sha256: str) -> str | None:
    """Give the present name of the weights with this digest, if `name` once stood for them."""
    for shipped in SHIPPED.values():
        variant = shipped.name.partition(".")[0]
        if shipped.former_sha256 == sha256 and name in (variant, re.sub(r"_v\d+$", "", shipped.name)):
            return shipped.name
    return None


def nearest(name: str) -> str:
    """Give the shipped name to use for one without weights: first its data set, then its family and size."""
    variant, _, tag = name.partition(".")
    if tag not in {key.partition(".")[2] for key in SHIPPED}:
        tag = default_tag(variant)
    dataset, family = Shipped(f"{variant}.{tag}").dataset, variant.partition("_")[0]
    return min(
        (key for key, shipped in SHIPPED.items() if shipped.dataset == dataset),
        key=lambda key: (
            not key.startswith(f"{family}_"),
            not key.endswith(f".{tag}"),
            not key.startswith(f"{variant}."),
        ),
    )
