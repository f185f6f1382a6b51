"""Whether the backbone suits a user's images, and its weights for other channels than colour."""

import math
from typing import Any, NamedTuple, cast

import timm
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data import ImageSet
from ..layers.input_filter import damping_for
from ..models import CertifiedModel, class_names, open_model
from ..models.builder import FILTER_KEY, State
from ..models.shipped import BACKBONE, SHIPPED
from .config import ModelConfig

ARCHITECTURE = BACKBONE.partition(".")[0]

_LEAST_SIDE = 40
_PROBE_IMAGES, _PROBE_BATCH, _THUMBNAIL_SIDE = 1000, 50, 16
_RIDGES = (0.03, 0.3, 3.0)


def is_backbone(model: CertifiedModel) -> bool:
    """Copies count, under any name. One that was fine-tuned to a task has that task's classes."""
    return (
        cast(dict[str, Any], model.pretrained_cfg)["architecture"] == ARCHITECTURE
        and model.in_chans == 3
        and list(class_names(model)) == SHIPPED[BACKBONE].pretrained_cfg()["label_names"]
    )


class Probes(NamedTuple):
    """The cross-validated accuracy of a linear probe on each of two views of the training images.

    The backbone's mean over its map forgets where things are, so it loses where classes differ only in that.
    """

    features: float
    pixels: float

    @property
    def backbone_wins(self) -> bool:
        return self.features > self.pixels

    def note(self) -> str:
        scores = f"a probe on its features gets {self.features:.0%}, and one on pixels {self.pixels:.0%}"
        if not self.backbone_wins:
            return f"Not starting from {BACKBONE}: {scores}. Name it with --model to use it."
        return (
            f"Starting from {BACKBONE}: {scores}. It saw ImageNet photos, and its card gives their terms. "
            f"--model {ModelConfig().name} starts from scratch."
        )


@torch.no_grad()
def probe(train: ImageSet) -> Probes | None:
    """Give None for images that are too small for the backbone."""
    channels, *sides = train.images.shape[1:]
    if min(sides) < _LEAST_SIDE:
        return None
    with torch.random.fork_rng([]):
        trained = open_model(BACKBONE)
        built = timm.create_model(BACKBONE, in_chans=channels, num_classes=trained.num_classes)
    model, weights = cast(CertifiedModel, built.eval()), trained.state_dict()
    model.load_state_dict(weights if channels == 3 else for_channels(weights, channels))
    picked = torch.randperm(len(train), generator=torch.Generator().manual_seed(0))[:_PROBE_IMAGES]
    features, pixels = [], []
    for part in picked.split(_PROBE_BATCH):
        images = train.images[part] / 255
        features.append(model.forward_head(model.forward_features(images), pre_logits=True))
        pixels.append(F.adaptive_avg_pool2d(images, _THUMBNAIL_SIDE).flatten(1))
    return Probes(*(_probe_accuracy(torch.cat(view), train.labels[picked]) for view in (features, pixels)))


def _probe_accuracy(features: Tensor, labels: Tensor) -> float:
    """Ridge regression, for which leaving each image out in turn has a closed form."""
    centred, targets = (features - features.mean(0)).double(), F.one_hot(labels).double()
    gram = centred @ centred.T
    gram = gram / gram.diagonal().mean().clamp_min(1e-30) + 1  # the constant is the intercept
    scores = []
    for ridge in _RIDGES:
        inverse = torch.linalg.inv(gram + ridge * torch.eye(len(gram)))
        left_out = targets - inverse @ targets / inverse.diagonal()[:, None]
        scores.append(float((left_out.argmax(1) == labels).double().mean()))
    return max(scores)


def for_channels(weights: State, channels: int) -> State:
    """Let other channels stand for red, green and blue in turn, and keep the first matrix orthogonal.

    Where all channels are equal, every layer then gives about sqrt(channels / 3) of what it gave.
    """
    first, kinds = "stages.0.0.conv.weight", min(channels, 3)
    stands_for = (torch.arange(3)[:, None] % kinds == torch.arange(channels) % kinds).float()
    # Colours go to differences between channels alone, and grey goes to their mean.
    colours = stands_for - stands_for.mean(0)
    mixing = _nearest_orthogonal(colours - colours.mean(1, keepdim=True) + 1)
    kernel = torch.einsum("ocyx,cn->onyx", weights[first], mixing)
    offsets = {key: value for key, value in weights.items() if key.endswith(("bias", "running_mean"))}
    scaled = {key: value * math.sqrt(channels / 3) for key, value in offsets.items()}
    if FILTER_KEY in weights:
        scaled[FILTER_KEY] = damping_for(weights[FILTER_KEY], channels)
    return weights | scaled | {first: _nearest_orthogonal(kernel.flatten(1)).view_as(kernel)}


def _nearest_orthogonal(matrix: Tensor) -> Tensor:
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    return left @ right
