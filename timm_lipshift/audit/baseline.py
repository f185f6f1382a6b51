"""An ordinary timm model under the same attack, to show what a certificate buys."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from timm.data import resolve_model_data_config
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..errors import InputError
from ..models import class_names, weights_digest
from ..proof.devices import converted
from ..proof.inference import strict_inference
from ..utils.probe import fit_probe
from .attack import EPS_OVERSHOOT, find_examples
from .image_map import ImageMap
from .inputs import Inputs
from .intervals import group_numbers, grouped_interval

_MOST_TRAINING_IMAGES = 2000
_BASELINE_CHUNK = 32  # an ordinary model works on far larger images


class Baseline(nn.Module):
    """Takes the [0, 1] pixels that the certified model does, and resizes and normalises them inside.

    A model with these `classes` is used as it is. Any other gets a new linear head on its frozen features,
    fitted to the training images.
    """

    channels: Tensor
    mean: Tensor
    std: Tensor

    def __init__(
        self, name: str, classes: Sequence[str], inputs: Inputs, device: torch.device | str = "cpu"
    ) -> None:
        super().__init__()
        self.name, self.num_classes, self.fitted_to = name, len(classes), 0
        self.network = network = _open_baseline(name)
        config = resolve_model_data_config(self.network)
        channels, *self.sides = config["input_size"]
        self.register_buffer("channels", ImageMap((inputs.size[0], 1, 1), (channels, 1, 1)).channels.float())
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(config[key], dtype=torch.float32).view(-1, 1, 1))
        self.requires_grad_(False).eval().to(device)
        self.head: nn.Module = nn.Identity()
        self.order = _order_of(classes, self.network)
        if self.order is None:
            network.reset_classifier(0)
            self.head = self._fitted_head(inputs.training_images(_MOST_TRAINING_IMAGES, labelled=True))
        self.requires_grad_(False).eval().to(device)

    def forward(self, x: Tensor) -> Tensor:
        x = F.interpolate(x, self.sides, mode="bilinear", antialias=self.sides[0] < x.shape[2])
        x = torch.einsum("oc,nchw->nohw", self.channels, x)
        logits = self.head(self.network((x - self.mean) / self.std))
        return logits if self.order is None else logits[:, self.order]

    def _outputs(self, x: Tensor) -> Tensor:
        """In the attack's own arithmetic: TF32 would undo examples that lie just past the boundary."""
        with strict_inference(self, x.device):
            return self(x)

    def _fitted_head(self, training: Inputs | None) -> nn.Linear:
        if training is None:
            raise InputError(
                f"{self.name} has other classes, and no training images were found to fit it to these. "
                "Give data with a train split, or a baseline that has these classes"
            )
        parts, labels = [], []
        for batch, pixels in training.batches(_BASELINE_CHUNK):
            parts.append(self._outputs(converted(pixels, self.mean)).cpu())
            labels += [item.true_label for item in batch]
        self.fitted_to = len(labels)
        if len(set(labels)) < 2:
            raise InputError(f"The training images are all of one class, so {self.name} cannot be fitted")
        weight, bias = fit_probe(torch.cat(parts), torch.tensor(labels), self.num_classes)
        head = nn.Linear(*weight.shape)
        head.load_state_dict({"weight": weight.T, "bias": bias})
        return head

    def attack(self, inputs: Inputs, eps: float, folder: Path) -> dict[str, Any]:
        """Give its clean and attacked accuracy, and the median distance to the nearest example found."""
        right, robust, groups = 0, list[bool](), list[int | None]()
        distances, weights = list[float](), weights_digest(self)
        with tqdm(total=len(inputs), desc="Attacking the baseline", unit="image", leave=False) as bar:
            for batch, pixels in inputs.batches(_BASELINE_CHUNK):
                x = converted(pixels, self.mean)
                label = self._outputs(x).argmax(1)
                pairs = zip(batch, label.tolist(), strict=True)
                correct = x.new_tensor([item.true_label in (None, own) for item, own in pairs]).bool()
                nearest = torch.full_like(label, torch.inf, dtype=x.dtype)
                for examples in find_examples(self, weights, eps, folder, x, label, correct).values():
                    lost = self._outputs(examples).argmax(1) != label
                    nearest[lost] = nearest.minimum((examples - x).flatten(1).norm(dim=1))[lost]
                right += int(correct.sum())
                robust += (correct & (nearest > eps * EPS_OVERSHOOT)).tolist()
                groups += [item.group for item in batch]
                distances += nearest[nearest.isfinite()].tolist()
                bar.update(len(batch))
        return {
            "name": self.name,
            "fitted_to": self.fitted_to,
            "clean": right / len(robust),
            "robust": sum(robust) / len(robust),
            "robust_interval": grouped_interval(robust, group_numbers(groups)),
            "median_distance": statistics.median(distances) if distances else None,
        }


def _open_baseline(name: str) -> Any:
    folders = [path for path in (Path(name), Path(name, "model")) if (path / "config.json").is_file()]
    try:
        return timm.create_model(f"local-dir:{folders[0]}" if folders else name, pretrained=True)
    except Exception as error:  # timm, the Hub client and safetensors each raise their own kinds
        raise InputError(f"Cannot load the baseline {name}: {' '.join(str(error).split())}") from error


def _order_of(classes: Sequence[str], network: Any) -> list[int] | None:
    """Give each class's place among the network's logits. One without names is taken to share their order."""
    if network.num_classes != len(classes):
        return None
    if not network.pretrained_cfg.get("label_names"):
        return list(range(len(classes)))
    own = class_names(network)
    return [own.index(name) for name in classes] if set(own) == set(classes) else None
