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


_FILTER = {"input_filter": True}
_SKIP_GAINS = {"skip_gains": True}
_OTHER_SIZES = ("t_light", "49m", "s", "b")

# A variant's first entry is its default.
SHIPPED = {
    shipped.name: shipped
    for shipped in (
        Shipped("lipshiftv2_nano.cifar10", arguments=_FILTER),
        Shipped("lipshiftv2_nano.cifar10_v1"),
        Shipped("lipshiftv2_nano.cifar10_v2"),
        Shipped("lipshiftv2_nano.cifar100"),
        Shipped("lipshiftv2_nano.tiny_imagenet", side=64, arguments={"patch_size": 8}),
        Shipped("lipshiftv2_tiny.cifar10_extra"),
        Shipped(BACKBONE, side=64, arguments=_FILTER),
        Shipped(f"{BACKBONE}_v1", side=64),
        Shipped("lipshift_t.cifar10", arguments=_SKIP_GAINS | _FILTER),
        Shipped("lipshift_t.cifar10_v1"),
        Shipped("lipshift_t.cifar10_v2"),
        Shipped("lipshift_t.cifar10_v3"),
        Shipped("lipshift_t.cifar100", arguments=_SKIP_GAINS | _FILTER),
        Shipped("lipshift_t.cifar100_v1"),
        Shipped("lipshift_t.cifar100_v2"),
        Shipped("lipshift_t.tiny_imagenet", side=64, arguments=_SKIP_GAINS | _FILTER),
        Shipped("lipshift_t.tiny_imagenet_v1", side=64, same_as="lipshift_t.tiny_imagenet_v2"),
        Shipped("lipshift_t.tiny_imagenet_v2", side=64, arguments=_SKIP_GAINS),
        *(
            shipped
            for size in _OTHER_SIZES
            for shipped in (
                Shipped(
                    f"lipshift_{size}.cifar10", arguments=_SKIP_GAINS | _FILTER, same_as="lipshift_t.cifar10"
                ),
                Shipped(f"lipshift_{size}.cifar10_v2", same_as="lipshift_t.cifar10_v2"),
                Shipped(f"lipshift_{size}.cifar10_v3", same_as="lipshift_t.cifar10_v3"),
            )
        ),
    )
}

# Weights that gave up their name to better ones, by their `weights_digest`, which stored files know them by.
_REPLACED = {
    "2fa1f96a9d283ee768c9b2f44d0f3f1839d4a9720c36c8babe31ddfe5eba6e19": "lipshift_49m.cifar10_v2",
    "d35a815a9038322d45e1eb186456ef26c2edba0d116f9056dc634ffc0b77265e": "lipshift_49m.cifar10_v3",
    "b900e771dc7bab6ab0a50851b9a3988f4b13f175773678d6ad6de27c1957583d": "lipshift_b.cifar10_v2",
    "6ff7a5e9c4681712a5714bbcf19a45b1846168b3c77d99f40efb614d10461cee": "lipshift_b.cifar10_v3",
    "3d7f75fcbbe3d41b3c8b9f0fcc238de6e5e274dffda43fe0d76fade1ab46226a": "lipshift_s.cifar10_v2",
    "2dc16ac392883edaddf7b45de0f60c6cd9b3de32f88c342df96f17cda59b6eeb": "lipshift_s.cifar10_v3",
    "dc42691382d0b3dc7c44cb03f38b156f14f6478545bd992a491782561ecfe644": "lipshift_t.cifar100_v1",
    "a1e178f0be270f54d0617eaa31d37c6f1a0526fdfffc7af5f628b46e85972015": "lipshift_t.cifar100_v2",
    "f6eabf5dd3d6f5bf1fd95eb644e6fa53d2eea9b0bfadbb535c6923aa7ca2270d": "lipshift_t.cifar10_v1",
    "eebcbae07edea437885b4a60283ce8c63f2487b2f20a96e61c5914d44dfac5d6": "lipshift_t.cifar10_v2",
    "2807323b6f0892492ace59cd74445ba8f3872f8b2333109863081bc5d21d6afc": "lipshift_t.cifar10_v3",
    "80c2c2378caf3756bb662a12713844e8be64ccba492270200d04a8d0c63be68d": "lipshift_t.tiny_imagenet_v1",
    "2fee07f5255d5578037e907507620800be7927c2ac2c3dc5b6b60a5a5eeb3af8": "lipshift_t.tiny_imagenet_v2",
    "0277ed6d557f50e48d29de8e5d4e81e7521aa7b6f539740ed795770f910af26a": "lipshift_t_light.cifar10_v2",
    "1478b2cf089c3e40818bcfcaca0b841b8bef19d2bb5173af2a5410e00ee12c1b": "lipshift_t_light.cifar10_v3",
    "40abf9fed7b03e4725d073546e48232d0ee0b90c4b0f0ca792c1afd22abec2a7": "lipshiftv2_nano.cifar10_v1",
    "f0b20790fa6d1f8b652abe6052b81fc2f1f0fed01748b13fb1a77515cd7c4995": "lipshiftv2_nano.cifar10_v2",
    "81c36440d630f258cfe64b45aca89dd94c3be281470e36adf54ba6772e93e9b1": f"{BACKBONE}_v1",
}


def default_tag(variant: str) -> str:
    tags = (name.partition(".")[2] for name in SHIPPED if name.startswith(f"{variant}."))
    return next(tags, DEFAULT_TAG)


def renamed(name: str, sha256: str) -> str | None:
    """Give the present name of the weights with this digest, if `name` once stood for them."""
    kept = _REPLACED.get(sha256)
    return kept if kept and name in (kept.partition(".")[0], re.sub(r"_v\d+$", "", kept)) else None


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
