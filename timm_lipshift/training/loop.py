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
from . import checkpoint, health, kernel, runtime
from .checkpoint import Progress
from .config import TrainConfig
from .objective import Objective
from .optimizer import build_optimizer
from .schedules import eps_share, lr_share
from .stopping import Stopped, stopping_later
from .team import Team
from .validation import describe, tracker_values, validate
from .whole_batch import WholeBatch

# Unless the config names an interval: this often, but for no more than this share of the time.
_SAVE_SECONDS, _SAVE_SHARE = 30.0, 0.02


class Trainer:
    """Take a model from `progress.step` to the end of its run, with checkpoints on the way."""

    def __init__(
        self,
        config: TrainConfig,
        model: CertifiedModel,
        splits: Splits,
        generated: GeneratedSet | None,
        progress: Progress,
        output: Path,
        restore: bool = False,
    ) -> None:
        self.config, self.splits, self.progress, self.output = config, splits, progress, output
        self.notes: list[str] = []
        self.team = team = Team()
        self.accelerator = accelerator = runtime.start(config, progress.choices, output)
        # A part of the batch must hold the same images whatever the number of processes, so with
        # accumulation each process draws the whole batch, and `_parts` deals it.
        self._dealers = team.size if config.accumulation > 1 else 1
        self.batches = Batches(
            splits.train,
            batch_size=config.batch_size,
            seed=config.seed,
            crop_padding=config.data.crop_padding,
            flip=config.data.flip,
            jitter=config.data.jitter,
            erase=config.data.erase,
            generated=generated,
            generated_ratio=config.data.generated_ratio,
            device=accelerator.device,
            rank=team.rank // self._dealers,
            world_size=team.size // self._dealers,
        )
        self.total_steps = min(config.epochs * self.batches.steps_per_epoch, config.max_steps or sys.maxsize)
        self.objective = Objective(model.to(accelerator.device), config)
        self._whole_batch = WholeBatch(model, team)
        dtype = torch.bfloat16 if progress.choices["precision"] == "bf16" else torch.float32
        scales = progress.origin.get("scales") if progress.origin else None
        optimizer = build_optimizer(model, config.optimizer, dtype, scales)
        decay = config.optimizer.average_decay
        self.average = (
            AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay), use_buffers=True)
            if decay
            else None
        )
        self.state = nn.ModuleDict({"objective": self.objective, "average": self.average or nn.Identity()})
        if restore or progress.step:
            checkpoint.restore(output, self.state, optimizer)
            if accelerator.scaler and progress.scaler:
                accelerator.scaler.load_state_dict(progress.scaler)
        if progress.choices["compile"] and progress.step < self.total_steps:
            with self._whole_batch.applied():
                compiled = runtime.compiled_or_eager(model, self._parts(0)[0][0], accelerator)
            compiled = compiled if all(team.gather(compiled is not None)) else None
            self.objective.features = compiled or self.objective.features
            progress.choices["compile"] = compiled is not None
        if progress.choices.get("kernel") and progress.step < self.total_steps:
            fused = None if progress.choices["compile"] else kernel.fused_features(model, dtype)
            fused = fused if all(team.gather(fused is not None)) else None
            self.objective.features = fused or self.objective.features
            progress.choices["kernel"] = fused is not None
        self.prepared, self.optimizer = accelerator.prepare(self.objective, optimizer)
        if team.size > 2:
            # DDP regroups the gradients after its first pass, which changes the order of sums of three
            # or more. A dry pass lets a resumed run add as the unbroken one does.
            with self._whole_batch.applied(), runtime.dry_run(self.objective):
                self.prepared(*self._parts(0)[0], config.eps).backward()
        self._loss_sum = torch.tensor(progress.loss_sum, dtype=torch.float64, device=accelerator.device)
        self._clock = self._saved_at = time.monotonic()
        self._saved_step, self._save_took = progress.step, 0.0

    @property
    def model(self) -> CertifiedModel:
        """The weights that the run is judged by."""
        return self.average.module if self.average else self.objective.model  # type: ignore[return-value]

    def fit(self) -> None:
        progress, total, quiet = self.progress, self.total_steps, not self.team.is_main
        interval = 0.5 if sys.stderr.isatty() else 30
        bar = tqdm(total=total, initial=progress.step, unit="step", disable=quiet, mininterval=interval)
        self._clock = time.monotonic()
        with bar, stopping_later() as stop:
            while progress.step < total:
                self._loss_sum += self.step(progress.step)
                progress.step += 1
                bar.update()
                if progress.step % self.batches.steps_per_epoch == 0 or progress.step == total:
                    self._checkpoint(ends_epoch=True)
                # A signal may reach one process only, and their clocks differ.
                signal, due = self.team.highest(stop.signal, self._save_is_due())
                if (signal or due) and self._saved_step != progress.step:
                    self._checkpoint(ends_epoch=False)
                if signal:
                    raise Stopped(signal)
        if stop.signal:
            raise Stopped(stop.signal)

    def step(self, step: int) -> Tensor:
        """Update the weights once. Nothing here waits for the device."""
        config, accelerator, done = self.config, self.accelerator, step / self.total_steps
        _seed_dropout(hash((config.seed, step, 0)), accelerator.device)
        eps = config.eps * config.loss.eps_multiple * eps_share(done, config.loss.eps_ramp)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * lr_share(done, config.optimizer)
        losses = []
        for part, (images, labels) in enumerate(self._parts(step), 1):
            reduction = nullcontext() if part == config.accumulation else accelerator.no_sync(self.prepared)
            with reduction, self._whole_batch.applied():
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

    def save(self) -> None:
        started, scaler = time.monotonic(), self.accelerator.scaler
        self.progress.scaler = scaler.state_dict() if scaler else None
        checkpoint.save(self.output, self.progress, self.state, self.optimizer)
        self._saved_at = time.monotonic()
        self._save_took = self._saved_at - started

    def _parts(self, step: int) -> list[tuple[Tensor, Tensor]]:
        """Split a batch by stride, so that each part mixes real and generated images alike."""
        mild = self.total_steps - step <= self.config.data.mild_finish * self.total_steps
        (images, labels), count = self.batches.batch(step, mild), self.config.accumulation
        first, layout = count * (self.team.rank % self._dealers), torch.channels_last
        strides = [slice(first + part, None, count * self._dealers) for part in range(count)]
        return [(images[rows].contiguous(memory_format=layout), labels[rows]) for rows in strides]

    def _save_is_due(self) -> bool:
        interval = self.config.checkpoint_seconds
        interval = max(_SAVE_SECONDS, self._save_took / _SAVE_SHARE) if interval is None else interval
        return self.team.is_main and time.monotonic() - self._saved_at >= interval

    def _checkpoint(self, ends_epoch: bool) -> None:
        progress, per_epoch = self.progress, self.batches.steps_per_epoch
        epoch = math.ceil(progress.step / per_epoch)
        loss_sum = float(self.accelerator.reduce(self._loss_sum, "mean"))
        progress.seconds += time.monotonic() - self._clock
        progress.loss_sum = 0.0 if ends_epoch else loss_sum
        self._loss_sum.fill_(progress.loss_sum)
        with self.team.together():
            tensors = self.state.state_dict().values()
            if not (math.isfinite(loss_sum) and all(tensor.isfinite().all() for tensor in tensors)):
                raise DivergenceError(
                    f"Training diverged in epoch {epoch}: the loss or the weights are no longer finite. "
                    f"The checkpoint of step {self._saved_step:,} is kept. Start a new run with "
                    f"{health.lower_rates(self.config)}, or in runtime.precision=fp32"
                )
            if self.team.is_main and ends_epoch:
                self._end_epoch(epoch, loss_sum / (progress.step - (epoch - 1) * per_epoch))
            elif self.team.is_main:
                self.save()
        self._saved_step, self._clock = progress.step, time.monotonic()

    def _end_epoch(self, epoch: int, loss: float) -> None:
        config, progress = self.config, self.progress
        # The estimate follows the live weights, so averaged ones can only be proven.
        prove = bool(self.average or (config.prove_every and epoch % config.prove_every == 0))
        figures = {"epoch": epoch, "seconds": progress.seconds, "loss": loss}
        figures |= validate(self.model, self.objective.estimate, self.splits.validation, config, prove)
        progress.history.append(figures)
        found = health.symptoms(progress.history, progress.step, self.total_steps, self.splits, config)
        news = {kind: text for kind, text in found.items() if kind not in progress.warnings}
        # The results keep only the trouble that the run ended in.
        progress.warnings = found if progress.step == self.total_steps else progress.warnings | news
        self.save()
        for line in (describe(figures), *(f"Warning: {text}" for text in news.values())):
            tqdm.write(line, file=sys.stderr)
        self.accelerator.log(tracker_values(figures), step=progress.step)


def _seed_dropout(seed: int, device: torch.device) -> None:
    generator = torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else None
    (generator or torch.default_generator).manual_seed(seed)
