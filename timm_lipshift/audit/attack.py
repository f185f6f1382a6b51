"""Attack a model, and check every example against its certificate."""

import hashlib
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..models import class_names, weights_digest
from ..models.loading import class_count, tensors_digest
from ..proof import Certifiable
from ..utils.atomic import atomic_write
from .adversarial import attack_names, autoattack_l2, minimum_norm_l2, require_autoattack
from .inputs import Input, Inputs
from .intervals import group_numbers, grouped_interval
from .records import counted_radius
from .tally import Tally

_CHUNK = 100
EPS_OVERSHOOT = 1 + 1e-5
"""Float32 pixels can land a hair outside eps. That counts, unless a certificate ends there."""
_SAVED_FORMAT = 1


@dataclass
class AttackedImage:
    name: str
    label: int
    correct: bool
    """Without true labels, the prediction stands in for one."""
    radius: float
    robust: bool
    upper_limit: float | None = None
    """The distance to the nearest adversarial example found."""
    broken: str | None = None
    """The file that holds an adversarial example inside the radius."""
    original_radius: float = 0.0
    true_label: int | None = None
    group: int | None = None


@dataclass
class Attack:
    """Chunks that are done are kept under `folder`, by their content, and are checked anew when read back."""

    model: Certifiable
    eps: float
    folder: Path
    skip_certified: bool = False
    images: list[AttackedImage] = field(default_factory=list)

    def run(self, inputs: Inputs) -> dict[str, Any]:
        require_autoattack()
        self.images, self._weights = [], weights_digest(self.model)
        self.folder.mkdir(parents=True, exist_ok=True)
        like = next(self.model.parameters())
        with tqdm(total=len(inputs), desc=f"Attacking on {like.device}", unit="image", leave=False) as bar:
            for batch, pixels in inputs.batches(_CHUNK):
                self.images += self._attack(batch, pixels.to(like.dtype))
                bar.update(len(batch))
        return {"split": inputs.samples.split, **self._summary(inputs.samples.labelled)}

    def _attack(self, batch: list[Input], x: Tensor) -> list[AttackedImage]:
        """`x`, its certificates and the distances stay on the CPU: MPS has no float64."""
        label, radius, certified = self.model.certify(x, self.eps, exact=True)
        pairs = zip(batch, label.tolist(), strict=True)
        correct = torch.tensor([item.true_label in (None, own) for item, own in pairs])
        correct &= radius > 0  # a tie counts as wrong, as in a certificate
        targets = correct & ~certified if self.skip_certified else correct
        found = find_examples(self.model, self._weights, self.eps, self.folder, x, label, targets)
        images = [
            AttackedImage(item.name, int(label[i]), bool(correct[i]), float(radius[i]), bool(correct[i]))
            for i, item in enumerate(batch)
        ]
        for image, item in zip(images, batch, strict=True):
            image.original_radius = item.image_map.original_radius(image.radius)
            image.true_label, image.group = item.true_label, item.group
        # Each path answers for its own arithmetic.
        for exact in (True, False):
            before = self.model.certify(x, exact=exact)
            for examples in found.values():
                distance = (examples.double() - x.double()).flatten(1).norm(dim=1)
                lost = self.model.certify(examples, exact=exact).label != before.label
                for i in lost.nonzero()[:, 0].tolist():
                    image, length = images[i], float(distance[i])
                    if exact:  # float32 can change a label by rounding, just inside the exact radius
                        image.upper_limit = min(length, image.upper_limit or length)
                    limit = self.eps if certified[i] else self.eps * EPS_OVERSHOOT
                    image.robust &= length > limit
                    if length < before.radius[i]:
                        image.broken = self._save_broken(len(self.images) + i, image, x[i], examples[i])
        return images

    def _save_broken(self, index: int, image: AttackedImage, x: Tensor, example: Tensor) -> str:
        digest = hashlib.sha256(example.cpu().contiguous().numpy().data).hexdigest()[:8]
        path = self.folder / f"broken-{index}-{digest}.safetensors"
        about = {"name": ascii(image.name), "label": str(image.label), "radius": repr(image.radius)}
        _save({"image": x.clone(), "adversarial": example.clone()}, path, about)
        return str(path)

    def _summary(self, labelled: bool) -> dict[str, Any]:
        images, count = self.images, len(self.images)
        tally, robust = Tally([self.eps], class_names(self.model)), [image.robust for image in images]
        for image in images:
            # Without labels, the prediction stands in for one.
            truth = image.true_label if labelled else image.label
            tally.add(truth, image.correct, counted_radius(image.radius, image.original_radius), image.group)
        summary = tally.summary()
        ratios = torch.tensor([image.radius / image.upper_limit for image in images if image.upper_limit])
        distances = [image.upper_limit for image in images if image.upper_limit]
        low, median, high = (
            ratios.quantile(torch.tensor([0.25, 0.5, 0.75])).tolist() if len(ratios) else [None] * 3
        )
        return {
            "images": count,
            "eps": self.eps,
            "lipschitz": self.model.lipschitz_constant(),
            "value_range": self.model.value_range,
            "labelled": labelled,
            **summary.model_dump(include={"group_count", "clean", "vra"}),
            "recall": summary.recall.model_dump() if labelled and summary.recall else None,
            "robust": sum(robust) / count,
            "robust_interval": grouped_interval(robust, group_numbers([image.group for image in images])),
            "broken_certificates": sum(image.broken is not None for image in images),
            "attacks": attack_names(class_count(self.model)),
            "certified_attacked": not self.skip_certified,
            "tightness": {"images": len(ratios), "median": median, "quartiles": [low, high]},
            "median_distance": statistics.median(distances) if distances else None,
            "weights_sha256": self._weights,
            "device": next(self.model.parameters()).device.type,
            "results": [vars(image) for image in images],
        }


def find_examples(
    model: nn.Module, weights: str, eps: float, folder: Path, x: Tensor, label: Tensor, targets: Tensor
) -> dict[str, Tensor]:
    """Give each attack's copies of a chunk, made on the model's device and handed back on that of `x`.

    AutoAttack tries only the `targets`. `weights` is the digest.
    """
    digest = hashlib.sha256(repr((_SAVED_FORMAT, weights, model, eps, x.shape)).encode())
    for tensor in (x, label, targets):
        digest.update(tensor.cpu().contiguous().numpy().data)
    path = folder / f"chunk-{digest.hexdigest()[:32]}.safetensors"
    if saved := _read_chunk(path, x.device):
        return saved
    home, device = x.device, next(model.parameters()).device
    x, label, targets = x.to(device), label.to(device), targets.to(device)
    found = {"autoattack": x.clone(), "minimum_norm": minimum_norm_l2(model, x, label).contiguous()}
    found["autoattack"][targets] = autoattack_l2(model, x[targets], label[targets], eps)
    found = {name: examples.to(home) for name, examples in found.items()}
    _save(found, path, {"sha256": tensors_digest(found)})
    return found


def _read_chunk(path: Path, device: torch.device) -> dict[str, Tensor] | None:
    """A damaged example would pass for an attack that failed. The first chunks had no sum."""
    try:
        with safe_open(path, "pt") as file:
            checksum = (file.metadata() or {}).get("sha256")
        found = load_file(path, str(device))
    except (FileNotFoundError, SafetensorError):
        return None
    return found if checksum in (None, tensors_digest(found)) else None


def _save(tensors: dict[str, Tensor], path: Path, about: dict[str, str]) -> None:
    try:
        with atomic_write(path) as draft:
            save_file(tensors, draft, {"format_version": str(_SAVED_FORMAT), **about})
    except SafetensorError as error:
        raise OSError(f"Could not write {path}: {error}") from None
