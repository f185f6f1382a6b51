"""Everything that a card states, as data, and its three sources: the model, its run, or `hub_cards`."""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from itertools import repeat
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import timm
import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from ..audit.records import Recall
from ..audit.results import Count, Name, NonNegative, RunResults, Share, unusable
from ..audit.tally import Tally
from ..data import ImageSet
from ..errors import CheckFailedError, InputError
from ..models import CertifiedModel, class_names, open_model, weights_digest
from ..models.registry import is_architecture
from ..models.shipped import SHIPPED


class Dataset(NamedTuple):
    title: str
    hub_id: str | None
    credit: str


_CIFAR_CREDIT = "by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton"

DATASETS = {
    "cifar10": Dataset("CIFAR-10", "uoft-cs/cifar10", _CIFAR_CREDIT),
    "cifar100": Dataset("CIFAR-100", "uoft-cs/cifar100", _CIFAR_CREDIT),
    "tiny-imagenet": Dataset(
        "Tiny ImageNet", "zh-plus/tiny-imagenet", "from Stanford's CS231n course and ImageNet (Deng et al.)"
    ),
    "imagenet-subsets": Dataset(
        "Tiny ImageNet and mini-ImageNet",
        None,
        "cut from ImageNet (Deng et al.) by Stanford's CS231n course and by Vinyals et al. ImageNet's terms "
        "allow its images to be used for non-commercial research and education only",
    ),
    "digits": Dataset("scikit-learn's digits", None, "by E. Alpaydin and C. Kaynak"),
}


HIDDEN_PATH = "PATH"
"""What a card shows in place of a local path."""

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes())
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}") from error
        except ValidationError as error:
            raise unusable(path, error) from None


class Certified(Part):
    """The share of images that are classified correctly, with a proven radius above `eps`."""

    eps: NonNegative
    vra: Share


class Accuracy(Part):
    split: Name
    images: Count
    clean: Share
    certified: tuple[Certified, ...]
    group_count: Count | None = None
    recall: Recall | None = None
    """At the first radius. It is kept only for lopsided data."""

    @field_validator("recall")
    @classmethod
    def _none_unless_lopsided(cls, recall: Recall | None) -> Recall | None:
        return recall if recall and recall.is_lopsided else None


class Tightness(Part):
    """Each image's proven radius, divided by the distance to the nearest adversarial example found."""

    model_config = ConfigDict(extra="ignore")

    images: Count
    median: NonNegative
    quartiles: tuple[NonNegative, NonNegative]


class Attack(Part):
    """The output of `lipshift attack --json`, less the keys that a card has no use for."""

    model_config = ConfigDict(extra="ignore")

    images: Count
    eps: NonNegative
    clean: Share
    vra: Share
    robust: Share
    broken_certificates: Annotated[int, Field(ge=0)]
    attacks: tuple[str, ...]
    certified_attacked: bool = True
    weights_sha256: Digest
    tightness: Tightness | None = None

    @field_validator("tightness", mode="before")
    @classmethod
    def _none_without_images(cls, value: Any) -> Any:
        return None if isinstance(value, dict) and value.get("images") == 0 else value


class Stage(Part):
    """One training run: a shipped recipe and what was changed in it, or else all of its settings."""

    seconds: NonNegative
    recipe: Name | None = None
    settings: dict[Name, Any] = {}


class CardRecord(Part):
    format_version: Literal[1] = 1
    name: Name
    """The architecture, with its tag if these weights ship in the package."""
    parameters: Count
    input_size: tuple[Count, Count, Count]
    value_range: tuple[float, float] | None = None
    classes: tuple[str, ...]
    license: str
    lipschitz: NonNegative
    weights_sha256: Digest
    """Of the weights as loaded: `weights_digest`."""
    file_sha256: Digest
    dataset: str | None = None
    """A key of `DATASETS`. Any other data has only a local path for a name, and that stays off the card."""
    accuracy: Accuracy | None = None
    attack: Attack | None = None
    stages: tuple[Stage, ...] = ()
    hardware: str = ""
    note: str = ""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.dataset is not None and self.dataset not in DATASETS:
            raise ValueError(f"dataset must be one of {', '.join(DATASETS)}")
        return self

    def replace(self, **changes: Any) -> Self:
        """Unlike `model_copy`, this validates."""
        return type(self)(**{**dict(self), **changes})


# Measure a loaded model for its card.

RADII = (36 / 255, 72 / 255, 108 / 255)
_BATCH = 500


def describe(model: CertifiedModel, name: str, file: Path) -> CardRecord:
    """Prove a model that was loaded from `file`, and record all that takes no images."""
    model.margin_lipschitz(classes=[0])  # refuses what has a bound but no certificates, as without a head
    licence = str(getattr(model, "pretrained_cfg", {}).get("license") or "unknown").lower()
    with file.open("rb") as stream:
        file_digest = hashlib.file_digest(stream, "sha256").hexdigest()
    return CardRecord(
        name=name,
        parameters=sum(weight.numel() for weight in model.parameters()),
        input_size=(model.in_chans, *model.img_size),
        value_range=model.value_range,
        classes=class_names(model),
        license=licence,
        lipschitz=model.lipschitz_constant(),
        weights_sha256=weights_digest(model),
        file_sha256=file_digest,
    )


def measure_accuracy(model: CertifiedModel, images: ImageSet, split: str) -> Accuracy:
    """Give clean accuracy, and VRA at each of `RADII`, from one pass."""
    size, names = (model.in_chans, *model.img_size), class_names(model)
    if not len(images) or images.images.shape[1:] != size:
        raise InputError(f"The model takes images of size {size}; got {tuple(images.images.shape)}")
    if len(images.classes) != len(names):
        raise InputError(f"The model has {len(names)} classes, and the images have {len(images.classes)}")
    if images.classes != names and set(images.classes) == set(names):
        raise InputError("The images list the model's classes in another order")
    tally = Tally(RADII, names)
    groups = repeat(None) if images.groups is None else iter(images.groups.tolist())
    for pixels, labels in zip(images.images.split(_BATCH), images.labels.split(_BATCH), strict=True):
        label, radius, _ = model.certify(pixels)
        for row in zip(labels.tolist(), (label == labels).tolist(), radius.tolist(), strict=True):
            tally.add(*row, next(groups))
    summary = tally.summary()
    certified = [row.model_dump(include={"eps", "vra"}) for row in summary.all_radii()]
    figures = summary.model_dump(include={"images", "clean", "group_count", "recall"})
    return Accuracy.model_validate({"split": split, "certified": certified, **figures})


# Take what a card may state from the folder of the run that trained a model.

_log = logging.getLogger(__name__)

# `photos` can be a path too, so text is hidden unless its key is known to hold a choice.
_CHOICES = (
    "model.activation",
    "model.form",
    "model.global_pool",
    "loss.name",
    "optimizer.name",
    "optimizer.schedule",
    "runtime.precision",
)


def with_run(record: CardRecord, export: Path) -> CardRecord:
    """Add the figures and settings of the run around an exported folder, if it ended with these weights."""
    folder = export.parent
    path = folder / "results.json"
    if not path.is_file():
        return record
    try:
        results = RunResults.read(path)
        if not results.weights_sha256:
            raise InputError(f"{path} holds no hash of its weights")
        if results.weights_sha256 != record.weights_sha256:
            raise InputError(f"{path} is about other weights")
    except InputError as error:
        _log.warning("%s, so the card gives no accuracy", error)
        return record
    certified = (Certified(eps=results.eps, vra=results.vra),)
    return record.replace(
        dataset=results.data if results.data in DATASETS else None,
        accuracy=Accuracy(
            split=results.split,
            images=results.images,
            clean=results.clean,
            certified=certified,
            group_count=results.group_count,
            recall=results.recall,
        ),
        stages=(_stage(folder / "config.yaml", results),),
        hardware=_hardware(results.runtime),
        note=" ".join(_notes(results)),
    )


def public_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Give a config under dotted keys, with `HIDDEN_PATH` for whatever could be a local path."""
    return {key: _public(key, value) for key, value in _flat(config) if key != "log_with"}


def _notes(results: RunResults) -> Iterator[str]:
    if results.fine_tuned_from:
        yield _origin(results.fine_tuned_from)
    if (teacher := results.teacher) and teacher.kept:
        name = "a local teacher model" if teacher.is_local else f"the teacher {teacher.name}"
        yield (
            f"Training also used {teacher.kept:,} extra images, model-labelled by {name}. The teacher was "
            "fitted to training labels alone, and has no part in the certificate."
        )


def _origin(origin: Mapping[str, Any]) -> str:
    source = _public("model.name", origin.get("source"))
    start = "local weights" if source == HIDDEN_PATH else source
    return f"Fine-tuned from {start}. The time and settings below are those of the fine-tuning alone."


def _stage(path: Path, results: RunResults) -> Stage:
    try:
        config = yaml.safe_load(path.read_bytes())
        started = config["model"]["name"], config["data"]["source"], config["eps"]
        if started == (results.model, results.data, results.eps):
            settings = public_settings(config)
            if results.teacher and not results.teacher.is_local:
                settings["data.teacher"] = results.teacher.name
            return Stage(seconds=results.training_seconds, settings=settings)
    except (OSError, yaml.YAMLError, LookupError, TypeError, ValueError):
        pass
    _log.warning("%s is missing or is not this run's config, so the card gives no settings", path)
    return Stage(seconds=results.training_seconds)


def _hardware(runtime: Mapping[str, Any]) -> str:
    device = str(runtime.get("device", "")).upper()
    return f"CPU, {runtime['threads']} thread(s)" if device == "CPU" and "threads" in runtime else device


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _public(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_public(key, item) for item in value]
    if value in (None, "auto", "none") or isinstance(value, int | float):
        return value
    if key == "model.name":
        is_known = str(value) in SHIPPED or is_architecture(str(value)) or str(value).startswith("hf-hub:")
    else:
        is_known = key in _CHOICES or (key == "data.source" and str(value) in DATASETS)
    return value if is_known else HIDDEN_PATH


# The checkpoints that ship in the package, and their cards.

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
