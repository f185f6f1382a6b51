"""A pretrained backbone with a linear probe for the user's classes."""

import hashlib
import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode
from tqdm.auto import tqdm

from ..data.image_set import ImageSet
from ..data.pixels import LUMA, Size
from ..data.readers.download import cache_folder
from ..errors import InputError
from ..models import weights_digest
from ..proof import Certifiable
from ..utils.atomic import atomic_write
from ..utils.probe import Probe, fit_probe, held_out_logits
from .backbones import Backbone, open_backbone

DEFAULT_TEACHER = "facebook/dinov2-small"
_SAME_IN_TIMM = "vit_small_patch14_dinov2.lvd142m"

# Arithmetic for one labelling job: minutes on two cores, or on a GPU.
_FLOPS = {"cpu": 3e13, "cuda": 1e16}
_SMALLEST_SIDE = 96
_BATCH_PIXELS = {"cpu": 32 * 112 * 112, "cuda": 1024 * 224 * 224}
_LARGEST_BATCH = {"cpu": 64, "cuda": 4096}

# Raise this whenever the same teacher comes to give other features.
_FEATURES_VERSION = 2


class Verdicts(NamedTuple):
    """Each image's label, its probability, and its lead in logits over the next class."""

    labels: Tensor
    confidence: Tensor
    lead: Tensor

    @classmethod
    def of(cls, logits: Tensor) -> "Verdicts":
        best = logits.topk(2)
        lead = best.values[:, 0] - best.values[:, 1]
        return cls(best.indices[:, 0].cpu(), logits.softmax(1).amax(1).cpu(), lead.cpu())


class Teacher:
    """`source` is a timm name, a Hub repo of timm or transformers, a folder, or a certified model.

    Images are uint8 NCHW of any size and number, on any device, with 1 or 3 channels. They are resized to
    `size` on the teacher's device, where features and logits stay. Until `fit`, logits are the features.
    After it, call `label`, `logits` or `features`.
    """

    def __init__(
        self, source: str | Backbone, device: str | torch.device = "cpu", side: int | None = None
    ) -> None:
        self._backbone = open_backbone(source) if isinstance(source, str) else source
        self.device = torch.device(device)
        self._kind = "cuda" if self.device.type == "cuda" else "cpu"
        self.weights_sha256 = weights_digest(self._backbone.model)
        self.model = self._backbone.model.to(self.device).eval().requires_grad_(False)
        self.channels, height, width = self._backbone.input_size
        self.size: Size = (height, width)
        self._mean, self._std = (
            torch.tensor(values, device=self.device)[:, None, None]
            for values in (self._backbone.mean, self._backbone.std)
        )
        self._in_bfloat16 = (
            self._kind == "cuda"
            and torch.cuda.is_bf16_supported(including_emulation=False)
            and not isinstance(self.model, Certifiable)
        )
        self._batch_limit = _LARGEST_BATCH[self._kind]
        self.probe: Probe | None = None
        self.classes: tuple[str, ...] = ()
        self.held_out_accuracy: float | None = None
        if side is not None:
            self.set_side(side)

    def set_side(self, side: int) -> None:
        """Call it before `fit`: a probe holds only for the size that it was fitted at."""
        if (side, side) == self.size:
            return
        if self._backbone.stride is None:
            raise InputError(f"This teacher takes only images of {self.size[0]}x{self.size[1]}, not {side}")
        before, weights = self.size, self.model.state_dict()
        try:
            self._resize((side, side))
            self.features(torch.zeros(1, 1, 1, 1, dtype=torch.uint8))
        except (AssertionError, RuntimeError, ValueError) as error:
            self._resize(before)
            self.model.load_state_dict(weights)  # resampling position embeddings loses detail
            raise InputError(f"This teacher cannot take images of {side}x{side}: {error}") from error

    def afford(self, images: int) -> None:
        """Shrink the input, if the model allows it, until this many images are a job of minutes."""
        stride, (height, width) = self._backbone.stride, self.size
        if stride is None:
            return
        with FlopCounterMode(display=False) as counter:
            self.features(torch.zeros(1, 1, 1, 1, dtype=torch.uint8))
        share = _FLOPS[self._kind] / max(images * counter.get_total_flops(), 1)
        side = stride * max(int(math.sqrt(share * height * width) / stride), -(-_SMALLEST_SIDE // stride))
        if share < 1 and side < min(height, width):
            with suppress(InputError):  # at its own size it is slow, but it works
                self.set_side(side)

    def identity(self) -> tuple[object, ...]:
        """All that the features depend on."""
        return (
            self.weights_sha256,
            type(self.model).__name__,
            self.size,
            self._backbone.mean,
            self._backbone.std,
            self._backbone.is_bgr,
        )

    @torch.no_grad()
    def features(self, images: Tensor, description: str | None = None) -> Tensor:
        """Float32, one row for each image. With a `description`, a long job shows a progress bar."""
        if images.dtype != torch.uint8 or images.ndim != 4 or not len(images):
            raise InputError(f"A teacher takes uint8 NCHW images, not {images.dtype} {tuple(images.shape)}")
        pixels = max(math.prod(self.size), math.prod(images.shape[2:]))
        parts, start = [], 0
        hidden = None if description else True
        with tqdm(desc=description, total=len(images), delay=2, leave=False, disable=hidden) as progress:
            while start < len(images):
                count = max(min(_BATCH_PIXELS[self._kind] // pixels, self._batch_limit), 1)
                try:
                    batch = images[start : start + count].to(self.device) / 255
                    with torch.autocast("cuda", torch.bfloat16, enabled=self._in_bfloat16):
                        parts.append(self._features(batch))
                except torch.OutOfMemoryError:
                    if count == 1:
                        raise
                    self._batch_limit = count // 2
                    continue
                start += count
                progress.update(len(parts[-1]))
        return torch.cat(parts)

    def fit(self, real: ImageSet) -> float:
        """Fit the probe to all of `real`, and give its accuracy by five-fold cross-validation."""
        self.fit_features(self.features(real.images, "Fitting the teacher"), real.labels, real.classes)
        assert self.held_out_accuracy is not None
        return self.held_out_accuracy

    def fit_features(self, features: Tensor, labels: Tensor, classes: Sequence[str]) -> Tensor:
        """As `fit`, but give each image's logits from a probe that did not see it."""
        if len(labels.unique()) < 2:
            raise InputError("A teacher needs labelled images of at least 2 classes")
        if not features.isfinite().all():
            raise InputError("This teacher's features are not finite. Its weights may be damaged")
        features, labels = features.to(self.device).float(), labels.to(self.device)
        logits = held_out_logits(features, labels, len(classes))
        self.probe, self.classes = fit_probe(features, labels, len(classes)), tuple(classes)
        self.held_out_accuracy = int((logits.argmax(1) == labels).sum()) / len(labels)
        return logits

    def logits(self, images: Tensor, description: str | None = None) -> Tensor:
        return self.classify(self.features(images, description))

    def label(self, images: Tensor, description: str | None = None) -> Verdicts:
        """The verdicts are on the host."""
        return Verdicts.of(self.logits(images, description))

    def __call__(self, pixels: Tensor) -> Tensor:
        """Logits for one batch of floats in [0, 1] on the device, with gradients, as an attack needs."""
        return self.classify(self._features(pixels))

    def classify(self, features: Tensor) -> Tensor:
        return features if self.probe is None else self.probe(features)

    def _features(self, x: Tensor) -> Tensor:
        if (x.shape[1], self.channels) == (3, 1):
            x = (x * x.new_tensor(LUMA)[:, None, None]).sum(1, keepdim=True)
        elif x.shape[1] != self.channels:
            x = x.mean(1, keepdim=True).expand(-1, self.channels, -1, -1)
        x = x.flip(1) if self._backbone.is_bgr else x
        x = (x - self._mean) / self._std  # before enlarging, while there are few pixels
        if x.shape[2:] != self.size:
            shrinks = x.shape[2] > self.size[0] or x.shape[3] > self.size[1]
            x = F.interpolate(x, self.size, mode="bilinear", antialias=shrinks)
        return self._backbone.run(x).float()

    def _resize(self, size: Size) -> None:
        if hasattr(self.model, "set_input_size"):  # timm's transformers
            self.model.set_input_size(img_size=size)
            self.model.to(self.device).requires_grad_(False)
        self.size = size


def default_teacher() -> str:
    """DINOv2's small model: strong with a linear probe, Apache-2.0, and trained without labels."""
    return DEFAULT_TEACHER if find_spec("transformers") else _SAME_IN_TIMM


def first_of_each_class(labels: Tensor, most: int) -> Tensor:
    """The positions of up to `most` images a class, ascending."""
    return torch.cat([(labels == label).nonzero()[:most, 0] for label in labels.unique()]).sort().values


def features_folder() -> Path:
    return cache_folder() / "teacher"


def cached_features(teacher: Teacher, images: Tensor) -> Tensor:
    """What `teacher.features` gives. A file is named by all that went into it, so none can be stale."""
    digest = hashlib.sha256(repr((_FEATURES_VERSION, teacher.identity(), tuple(images.shape))).encode())
    digest.update(images.contiguous().numpy().data)
    path = features_folder() / teacher.weights_sha256[:16] / f"{digest.hexdigest()}.npz"
    # Absent or damaged, in any of the ways that a zip can be. Its checksum covers the values.
    with suppress(Exception), path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
        return torch.from_numpy(stored["features"]).to(teacher.device)
    features = teacher.features(images)
    try:
        with atomic_write(path) as draft:
            np.savez(draft, features=features.cpu().numpy())
    except OSError as error:
        warnings.warn(
            f"The teacher's work cannot be cached in {features_folder()} ({error.strerror}), so a stopped "
            "run would repeat it. Set LIPSHIFT_DATA to a folder with room.",
            stacklevel=1,
        )
    return features
