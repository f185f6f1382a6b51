"""Label generated images with a certified classifier, or with a linear head on a pretrained backbone."""

from typing import Any

import timm
import torch
import torch.nn.functional as F
from timm.data import resolve_model_data_config
from torch import Tensor
from tqdm.auto import tqdm

from ...errors import InputError
from ...models import class_names, open_model
from ..image_set import ImageSet
from ..loading import load_splits
from ..pixels import LUMA

_FITTED_PER_CLASS = 200
_BATCH = 64


class Labeller:
    """With `data`, any pretrained timm model gives features, and a head is fitted to those real images."""

    def __init__(
        self, source: str, data: str | None, device: torch.device, labels: str | None = None
    ) -> None:
        self.model: Any = _backbone(source) if data else _classifier(source)
        self.model.to(device).eval()
        self.device, self.config, self.head = device, resolve_model_data_config(self.model), None
        if data:
            real = load_splits(data, max_side=max(self.config["input_size"][1:]), labels=labels).train
            self.classes, self.head = real.classes, self._fit(real)
        else:
            self.classes = class_names(self.model)

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Give each uint8 image's label, and its lead over the next class."""
        outputs = self._outputs(images)
        if self.head is None:
            best = outputs.topk(2)
            return best.indices[:, 0], best.values[:, 0] - best.values[:, 1]
        best = torch.from_numpy(self.head.predict_log_proba(outputs.double().numpy())).topk(2)
        labels = torch.from_numpy(self.head.classes_)[best.indices[:, 0]]
        return labels, (best.values[:, 0] - best.values[:, 1]).float()

    def _fit(self, real: ImageSet) -> Any:
        from sklearn.linear_model import LogisticRegression
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler

        chosen = torch.cat(
            [(real.labels == label).nonzero()[:_FITTED_PER_CLASS, 0] for label in real.labels.unique()]
        )
        parts = tqdm(chosen.split(_BATCH), "Fitting the labeller", delay=2, leave=False)
        features = torch.cat([self._outputs(real.images[part]) for part in parts])
        head = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=1000))
        return head.fit(features.double().numpy(), real.labels[chosen].numpy())

    @torch.no_grad()
    def _outputs(self, images: Tensor) -> Tensor:
        channels, *sides = self.config["input_size"]
        x = F.interpolate(images.to(self.device) / 255, sides, mode="bilinear", antialias=True)
        if (x.shape[1], channels) == (3, 1):
            x = (x * x.new_tensor(LUMA)[:, None, None]).sum(1, keepdim=True)
        elif x.shape[1] != channels:
            x = x.mean(1, keepdim=True).expand(-1, channels, -1, -1)
        mean, std = (x.new_tensor(self.config[key])[:, None, None] for key in ("mean", "std"))
        return self.model((x - mean) / std).float().cpu()


def _classifier(source: str) -> Any:
    if timm.is_model(source) and not source.startswith("lipshift"):
        raise InputError(
            f"{source} does not know your classes. Give --data, to fit a head to your real images"
        )
    return open_model(source)


def _backbone(source: str) -> Any:
    if not (timm.is_model(source) or source.startswith(("hf-hub:", "local-dir:"))):
        return open_model(source, num_classes=0)
    try:
        return timm.create_model(source, pretrained=True, num_classes=0)
    except Exception as error:  # timm and the Hub client each raise their own kinds
        raise InputError(f"Cannot load the labeller {source}: {error}") from error
