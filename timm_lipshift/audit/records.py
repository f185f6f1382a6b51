"""The parts of a certificate file. `docs/certificates.md` explains each."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError
from torch import Tensor

from ..data.loading import LOPSIDED_RATIO
from ..errors import InputError
from ..models.value_range import ValueRange, range_text, unit_text
from .places import Places

FORMAT = 1
KIND = "timm_lipshift certificate"
IN_MEMORY = "(in memory)"
"""The source of a model that was in no file when it was certified."""

Interval = Annotated[list[float], Field(min_length=2, max_length=2)]


def counted_radius(radius: Any, original_radius: Any, original_pixels: bool | None = False) -> Any:
    """Give the radius, or radii, to compare with `eps`. None stands for a stored file that names no rule."""
    if original_pixels is None:
        return radius
    if original_pixels:
        return original_radius
    return radius.minimum(original_radius) if isinstance(radius, Tensor) else min(radius, original_radius)


class Record(BaseModel):
    # Before 2.10, pydantic warns of every field named `model_*`.
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, protected_namespaces=())


class ThreatModel(Record):
    input_size: list[int]
    norm: str = "l2"
    pixels: str = "[0, 1]"
    arithmetic: str = "real or float64"
    resize: str = "antialiased bilinear, not rounded"
    value_range: Interval | None = None
    eps_in: Literal["resized and original pixels", "original pixels"] | None = None
    """Where the radius must be above `eps`. In a file without it, that is the resized pixels alone."""

    @classmethod
    def of(
        cls, input_size: Sequence[int], value_range: ValueRange | None, original_pixels: bool = False
    ) -> Self:
        threat = cls(input_size=list(input_size))
        threat.eps_in = "original pixels" if original_pixels else "resized and original pixels"
        if value_range is not None:
            threat.pixels = f"[0, 1], for the values {range_text(value_range)}, clipped"
            threat.value_range = list(value_range)
        return threat

    @property
    def original_pixels(self) -> bool | None:
        return self.eps_in == "original pixels" if self.eps_in else None

    @property
    def unit(self) -> str:
        """A sentence on what radii are measured in, unless that is plain pixels."""
        return unit_text((self.value_range[0], self.value_range[1])) if self.value_range else ""


class ModelRecord(Record):
    source: str
    architecture: str
    arguments: dict[str, JsonValue]
    """The weights alone do not fix the network: an activation has none."""
    sha256: str
    classes: list[str]

    def moved(self, places: Places) -> Self:
        return self.model_copy(update={"source": places.model(self.source)})


class LayerRecord(Record):
    name: str
    lipschitz: float
    share: float
    method: str


class ImageRecord(Record):
    name: str
    sha256: str
    size: list[int]
    true_label: int | None
    label: int | None
    """None for a tie, which machines may break differently."""
    radius: float
    original_radius: float
    certified: bool
    group: Annotated[int, Field(ge=0, lt=2**53)] | None = None
    """Images with one number show one part or patient, or are copies. None stands alone."""
    top_k_radius: float | None = None
    """Within it fewer than k classes can reach the true one. It is in the pixels that `eps` is about."""

    @property
    def correct(self) -> bool:
        return self.label is not None and self.label == self.true_label

    def radius_in(self, original_pixels: bool | None) -> float:
        return counted_radius(self.radius, self.original_radius, original_pixels)


class DataRecord(Record):
    source: str
    split: str
    whole: bool
    limit: Annotated[int, Field(ge=1)] | None
    skipped: list[str]
    sha256: str
    labels: str | None = None
    groups: str | None = None
    """The `groups` option. A file without it has the cut of the release that wrote it."""
    seen: Annotated[int, Field(ge=0)] = 0
    """So many images were left out because the model saw them in training."""

    def moved(self, places: Places) -> Self:
        return self.model_copy(
            update={"source": places.data(self.source), "labels": places.labels(self.labels)}
        )


class ClassRecall(Record):
    """The shares of one class's images that are classified correctly, and also certified."""

    name: str
    images: Annotated[int, Field(ge=1)]
    group_count: int | None
    clean: float
    clean_interval: Interval
    vra: float
    vra_interval: Interval


class Recall(Record):
    """Each class that has images, and their means, at the main radius."""

    clean: float
    vra: float
    classes: Annotated[list[ClassRecall], Field(min_length=1)]

    @property
    def is_lopsided(self) -> bool:
        """If so, an accuracy over all images can hide that the rare classes are missed."""
        counts = [row.images for row in self.classes]
        return max(counts) >= LOPSIDED_RATIO * min(counts)


class AtRadius(Record):
    eps: Annotated[float, Field(ge=0)]
    certified: float
    vra: float | None
    vra_interval: Interval | None
    top_k_vra: float | None = None
    top_k_vra_interval: Interval | None = None


class Summary(AtRadius):
    images: int
    group_count: int | None = None
    """None where every image stands alone."""
    clean: float | None
    clean_interval: Interval | None
    recall: Recall | None = None
    top_k: int | None = None
    top_k_clean: float | None = None
    top_k_clean_interval: Interval | None = None
    other_radii: list[AtRadius]

    def all_radii(self) -> list[AtRadius]:
        return [self, *self.other_radii]


class Header(Record):
    """All that is known before the first image."""

    kind: Literal["timm_lipshift certificate"]
    format_version: Literal[1]
    versions: dict[str, str]
    threat_model: ThreatModel
    model: ModelRecord
    trusted_rules: list[str] | None = None
    """Users' own rules and layers, whose bounds the proof takes on trust. Earlier files do not say."""
    lipschitz: float
    layers: list[LayerRecord]


class Footer(Record):
    """All that is known after the last."""

    data: DataRecord
    summary: Summary


class CertificateFile(Header, Footer):
    """A file's claims. Nothing in it is proven until `verify` has passed."""

    results: Annotated[list[ImageRecord], Field(min_length=1)]


def read_certificate(path: str | Path) -> CertificateFile:
    try:
        content = json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a JSON certificate, or is cut short: {error}") from None
    if not isinstance(content, dict) or content.get("kind") != KIND:
        raise InputError(f"{path} is not a certificate. Make one with `lipshift certify --output FILE.json`")
    if content.get("format_version") != FORMAT:
        raise InputError(f"{path} has format {content.get('format_version')!r}; upgrade timm-lipshift")
    try:
        certificate = CertificateFile.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"{path} is damaged at {'.'.join(map(str, problem['loc']))}: {problem['msg']}"
        ) from None
    places = Places(path, is_writing=False)
    certificate.model, certificate.data = certificate.model.moved(places), certificate.data.moved(places)
    return certificate


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Of two equal keys a reader might see the first, while the last is checked."""
    values = dict(pairs)
    if len(values) != len(pairs):
        raise ValueError("a key appears twice")
    return values
