"""The training loop."""

import math
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from tqdm.auto import tqdm

from ..data import Batches, GeneratedSet, Splits
from ..errors import DivergenceError
from ..models import CertifiedModel
from . import checkpoint, runtime
from .checkpoint import Progress
from .config import TrainConfig
from .objective import Objective
from .optimizer import build_optimizer
from .schedules import eps_share, lr_share
from .validation import describe, tracker_values, validate


class Trainer:
    """Take a model from `progress.step` to the end of its run, with a checkpoint after each epoch."""

    def __init__(
        self,
        config: TrainConfig,
        model: CertifiedModel,
        splits: Splits,
        generated: GeneratedSet | None,
        progress: Progress,
        output: Path,
    ) -> None:
        self.config, self.splits, self.progress, self.output = config, splits, progress, output
        self.accelerator = accelerator = runtime.start(config, progress.choices, output)
        self.batches = Batches(
            splits.train,
            batch_size=config.batch_size,
            seed=config.seed,
            crop_padding=config.data.crop_padding,
            flip=config.data.flip,
            generated=generated,
            generated_ratio=config.data.generated_ratio,
            device=accelerator.device,
            rank=accelerator.process_index,
            world_size=accelerator.num_processes,
        )
        self.total_steps = min(config.epochs * self.batches.steps_per_epoch, config.max_steps or sys.maxsize)
        self.objective = Objective(model.to(accelerator.device), config)
        direction_dtype = torch.bfloat16 if progress.choices["precision"] == "bf16" else torch.float32
        optimizer = build_optimizer(model, config.optimizer, direction_dtype)
        decay = config.optimizer.average_decay
        self.average = (
            AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay), use_buffers=True)
            if decay
            else None
        )
        self.state = nn.ModuleDict({"objective": self.objective, "average": self.average or nn.Identity()})
        if progress.step:
            checkpoint.restore(output, self.state, optimizer)
            if accelerator.scaler and progress.scaler:
                accelerator.scaler.load_state_dict(progress.scaler)
        if progress.choices["compile"] and progress.step < self.total_steps:
            compiled = runtime.compiled_or_eager(model, self._parts(0)[0][0], accelerator)
            self.objective.features = compiled or self.objective.features
            progress.choices["compile"] = compiled is not None
        self.prepared, self.optimizer = accelerator.prepare(self.objective, optimizer)

    @property
    def model(self) -> CertifiedModel:
        """The weights that the run is judged by."""
        return self.average.module if self.average else self.objective.model  # type: ignore[return-value]

    def fit(self) -> None:
        progress, per_epoch = self.progress, self.batches.steps_per_epoch
        quiet = not self.accelerator.is_main_process
        interval = 0.5 if sys.stderr.isatty() else 30
        with tqdm(
            total=self.total_steps, initial=progress.step, unit="step", disable=quiet, mininterval=interval
        ) as bar:
            while progress.step < self.total_steps:
                started, total = time.monotonic(), torch.zeros((), device=self.accelerator.device)
                steps = range(progress.step, min(progress.step + per_epoch, self.total_steps))
                for step in steps:
                    total += self.step(step)
                    bar.update()
                loss = float(self.accelerator.reduce(total, "mean")) / len(steps)
                progress.step, progress.seconds = steps.stop, progress.seconds + time.monotonic() - started
                self._end_epoch(math.ceil(steps.stop / per_epoch), loss)

    def step(self, step: int) -> Tensor:
        """Update the weights once. Nothing here waits for the device."""
        config, accelerator, done = self.config, self.accelerator, step / self.total_steps
        _seed_dropout(hash((config.seed, step, accelerator.process_index)), accelerator.device)
        eps = config.eps * config.loss.eps_multiple * eps_share(done, config.loss.eps_ramp)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * lr_share(done, config.optimizer)
        losses = []
        for part, (images, labels) in enumerate(self._parts(step), 1):
            with nullcontext() if part == config.accumulation else accelerator.no_sync(self.prepared):
                loss = self.prepared(images, labels, eps) / config.accumulation
                # accelerate divides by the launcher's accumulation steps, which this loop does not use.
                accelerator.backward(loss * accelerator.gradient_accumulation_steps)
            losses.append(loss.detach())
        if config.optimizer.clip:
            accelerator.clip_grad_norm_(self.objective.parameters(), config.optimizer.clip)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.average:
            self.average.update_parameters(self.objective.model)
        return torch.stack(losses).sum()

    def _parts(self, step: int) -> list[tuple[Tensor, Tensor]]:
        """Split a batch by stride, so that each part mixes real and generated images alike."""
        (images, labels), count = self.batches.batch(step), self.config.accumulation
        layout = torch.channels_last
        return [(images[i::count].contiguous(memory_format=layout), labels[i::count]) for i in range(count)]

    def _end_epoch(self, epoch: int, loss: float) -> None:
        config, progress, accelerator = self.config, self.progress, self.accelerator
        if not (math.isfinite(loss) and all(weight.isfinite().all() for weight in self.model.parameters())):
            raise DivergenceError(
                f"Training diverged in epoch {epoch}: the loss or the weights are no longer finite. "
                "The checkpoint of any earlier epoch is kept. Lower the learning rates, or use fp32"
            )
        if accelerator.is_main_process:
            # The estimate follows the live weights, so averaged ones can only be proven.
            prove = bool(self.average or (config.prove_every and epoch % config.prove_every == 0))
            figures = {"epoch": epoch, "seconds": progress.seconds, "loss": loss}
            figures |= validate(self.model, self.objective.estimate, self.splits.validation, config, prove)
            progress.history.append(figures)
            progress.scaler = accelerator.scaler.state_dict() if accelerator.scaler else None
            checkpoint.save(self.output, progress, self.state, self.optimizer)
            tqdm.write(describe(figures), file=sys.stderr)
            accelerator.log(tracker_values(figures), step=progress.step)
        accelerator.wait_for_everyone()


def _seed_dropout(seed: int, device: torch.device) -> None:
    generator = torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else None
    (generator or torch.default_generator).manual_seed(seed)
