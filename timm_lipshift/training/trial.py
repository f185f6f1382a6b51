"""Short real runs, by which a recipe chooses between settings. They write nothing, and prove nothing."""

import math
from typing import NamedTuple

import torch
from accelerate import PartialState
from torch import Tensor

from ..audit.metrics import predictions
from ..data import ImageSet, Splits
from ..models import CertifiedModel
from . import finetune, kernel, runtime
from .config import TrainConfig
from .finetune import Source
from .loop import batches_for, eps_share, lr_share
from .losses import Objective
from .optimizer import create_optimizer

# A trial takes this share of the run's steps, within these numbers.
_SHARE, _STEPS, _LARGEST_BATCH = 0.05, (30, 150), 128
_LEAST_FINE_TUNING_STEPS = 10
_JUDGED, _MOST_LENT = (300, 1000), 0.25
_FALSE_ALARMS = 0.005


class Trial(NamedTuple):
    """What every candidate gets: images to learn from, others to be judged on, and the steps to take."""

    train: ImageSet
    judged: ImageSet
    steps: int
    batch_size: int

    @classmethod
    def before(cls, config: TrainConfig, splits: Splits, from_scratch: bool = True) -> "Trial":
        """A small validation split can show little, so the training split lends it images."""
        train, validation, stream = splits.train, splits.validation, torch.Generator().manual_seed(0)
        of_the_run = min(config.epochs * len(train) / config.batch_size, config.max_steps or math.inf)
        least = _STEPS[0] if from_scratch else _LEAST_FINE_TUNING_STEPS
        steps = min(max(round(_SHARE * of_the_run), least), _STEPS[1])
        batch_size = min(config.batch_size // config.accumulation, _LARGEST_BATCH)
        count = min(max(_JUDGED[0] - len(validation), 0), int(_MOST_LENT * len(train)))
        order = torch.randperm(len(train), generator=stream)
        lent, kept = train.subset(order[:count]), train.subset(order[count:][: steps * batch_size])
        own = validation.subset(torch.randperm(len(validation), generator=stream)[: _JUDGED[1]])
        images, labels = torch.cat([own.images, lent.images]), torch.cat([own.labels, lent.labels])
        return cls(kept, ImageSet(images, labels, train.classes), steps, batch_size)

    def run(self, config: TrainConfig, source: Source | None) -> CertifiedModel:
        """Train the model of `config` by its recipe, in this process alone. The run's seed has no part."""
        device, wish = PartialState().device, config.runtime
        precision = runtime.best_precision(device.type) if wish.precision == "auto" else wish.precision
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        with runtime.process_restored():
            torch.set_num_threads(runtime.threads_of(config))
            torch.manual_seed(0)
            origin = finetune.origin_of(source, self.train, config.model) if source else None
            model = finetune.create(config.model, self.train, origin)
            finetune.check_exportable(model, config.model, origin)  # it names the cause of a bad model
            finetune.initialize(model, source, origin, self.train, config)
            objective = Objective(model.to(device), config).to(device)
            if wish.kernel and device.type == "cpu":
                objective.features = kernel.fused_features(model, dtype) or objective.features
            scales = origin.get("scales", {}) if origin else {}
            optimizer = create_optimizer(model, config.optimizer, direction_dtype=dtype, scales=scales)
            batches = batches_for(config.data, self.train, batch_size=self.batch_size, seed=0, device=device)
            for step in range(self.steps):
                done = step / self.steps
                for group in optimizer.param_groups:
                    group["lr"] = group["peak_lr"] * lr_share(done, config.optimizer)
                eps = config.eps * config.loss.eps_multiple * eps_share(done, config.loss.eps_ramp)
                with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16"):
                    loss = objective(*batches.batch(step), eps)
                if not loss.isfinite():  # the run itself will say so
                    break
                loss.backward()
                if config.optimizer.clip:
                    torch.nn.utils.clip_grad_norm_(objective.parameters(), config.optimizer.clip)
                optimizer.step()
                optimizer.zero_grad()
        return model

    def right(self, model: CertifiedModel, pixels: Tensor | None = None) -> Tensor:
        """Mark the judged images that `model` gets right, as they are or as `pixels` shows them."""
        judged = self.judged if pixels is None else ImageSet(pixels, self.judged.labels, self.judged.classes)
        return torch.cat([logits.argmax(1) == labels for logits, labels in predictions(model, judged)])

    def is_clearly_worse(self, right: Tensor, than: Tensor) -> bool:
        """Compare two results of `right`, image by image: over all classes, and in each."""
        lost, gained, labels = than & ~right, right & ~than, self.judged.labels
        overall, *by_class = (
            _chance_of(int(lost[rows].sum()), int(gained[rows].sum()))
            for rows in (labels >= 0, *(labels == label for label in labels.unique()))
        )
        return min(overall, min(by_class) * len(by_class)) < _FALSE_ALARMS / 2


def _chance_of(lost: int, gained: int) -> float:
    """McNemar's exact test: how often two equally good answers would differ so much in this direction."""
    return sum(math.comb(lost + gained, count) for count in range(gained + 1)) / 2 ** (lost + gained)
